//! Events, and the webhooks that get them.

use serde_json::Value as Json;

use crate::harness::{Lab, kill, until};

/// Keeps each request in `/got`, as a line of its three headers and its body. It refuses them while `/down` is there.
const RECEIVER: &str = r#"#!/bin/sh
body=$(head -c "$CONTENT_LENGTH")
if [ -e /down ]; then printf 'Status: 503 Down\r\n\r\n'; exit; fi
printf '%s %s %s %s\n' "$HTTP_WEBHOOK_SIGNATURE" "$HTTP_WEBHOOK_ID" "$HTTP_WEBHOOK_TIMESTAMP" "$body" >>/got
printf 'Status: 200 OK\r\n\r\n'
"#;

#[test]
fn a_webhook_gets_its_events_signed_and_in_order_through_its_own_outage_and_a_restart() {
    let lab = Lab::labelled(&["role=test", "", ""]);
    lab.node(1).write("/www/cgi-bin/hook", RECEIVER.as_bytes()).unwrap();
    lab.sh(1, "chmod +x /www/cgi-bin/hook; touch /got /down; systemd-run busybox httpd -f -p 81 -h /www");
    lab.run("webhook add cloud ftp://10.77.0.11/").exits(2).says("http://");
    lab.run("webhook add cloud http://10.77.0.11/ --event node.enroled").exits(2).says("node.enrolled");
    let secret = lab.run("webhook add cloud http://user:sesame@10.77.0.11:81/cgi-bin/hook --event node").ok().stdout;
    let followed = lab.start("events -f --json");

    lab.enrol(2, "role=a");
    lab.run("exec --all -- true").ok();
    until("the failure to show", || lab.run("webhook list").never_says("sesame").stdout.contains("503"));
    kill(&lab.cluster.controller, "stoker-controller");
    lab.cluster.await_state(lab.node(2), "online").unwrap();
    lab.run("node remove n2").ok();
    lab.sh(1, "rm /down");
    lab.await_that(1, "grep node.removed /got");
    followed.await_text(r#""kind":"node.removed""#);

    let key =
        format!("$(echo {} | base64 -d | od -An -tx1 | tr -d ' \\n')", secret.trim().strip_prefix("whsec_").unwrap());
    let got = lab.sh(1, "cat /got");
    let events = got.lines().map(|line| {
        let [signature, id, time, body] = line.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        lab.node(1).write("/signed", format!("{id}.{time}.{body}").as_bytes()).unwrap();
        let expected =
            lab.sh(1, &format!("openssl dgst -sha256 -mac HMAC -macopt hexkey:{key} -binary /signed | base64"));
        assert_eq!(signature, format!("v1,{}", expected.trim()));
        let event: Json = serde_json::from_str(body).unwrap();
        format!("{} {}", event["kind"], event["node"]).replace('"', "")
    });
    assert_eq!(events.collect::<Vec<_>>(), ["node.enrolled n2", "node.removed n2"]);

    lab.run("webhook add other http://10.77.0.11:81/cgi-bin/hook").ok();
    lab.run("webhook remove cloud").ok();
    lab.enrol(3, "role=b");
    lab.await_that(1, "grep role=b /got");
    lab.run("node label n3 role=c").ok();
    lab.await_that(1, "grep role=c /got");
    assert_eq!(lab.sh(1, "wc -l </got"), "4\n");
}
