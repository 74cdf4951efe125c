//! Feeds, from a real web server to the nodes' files.

use serde_json::{Value as Json, json};
use stoker_proto::operator_client::OperatorClient;
use stoker_proto::{TranslateRequest, WatchProfilesRequest};

use crate::harness::{Lab, kill, until};
use crate::trust::{admin, connect, on_network};

const URL: &str = "http://10.77.0.11:81/feed";

fn serve(lab: &Lab, document: impl ToString) {
    lab.node(1).write("/next", document.to_string().as_bytes()).unwrap();
    lab.sh(1, "mkdir -p /www; mv /next /www/feed; systemctl is-active www || systemd-run -u www busybox httpd -f -p 81 -h /www");
    lab.await_that(1, &format!("curl -sfI {URL}"));
}

/// Each profile has a name, a plugin type and a number of stripes.
fn matrix(profiles: &[(&str, &str, &str)]) -> Json {
    let profile = |(name, plugin, stripes): &(&str, &str, &str)| {
        let profile = json!({
            "csi_plugin_type_selector": {"plugin_type": plugin},
            "volume_capabilities": {"block": {}, "access_mode": {"mode": "SINGLE_NODE_WRITER"}},
            "create_parameters": {"stripes": stripes},
        });
        (name.to_string(), profile)
    };
    json!({"profile_matrix": Json::Object(profiles.iter().map(profile).collect())})
}

#[test]
fn a_feed_goes_through_good_broken_altered_and_restored_documents() {
    let lab = Lab::labelled(&["csi_plugin_type=lvm", "csi_plugin_type=nfs"]);
    let [fast, shared, slow] = [("fast", "lvm", "3"), ("shared", "nfs", "1"), ("slow", "lvm", "1")];
    let on = |node| serde_json::from_str::<Json>(&lab.sh(node, "cat /etc/mesos/disk-profiles.json")).unwrap();
    let says = |text: &str| until(text, || lab.run("feed show disks").stdout.contains(text));
    serve(&lab, matrix(&[fast, shared]));
    let stack = "steps: {disks: {nodes: all, use: disk-profiles, with: {profiles: '{{ feeds.disks }}'}}}";
    lab.deploy(stack).exits(2).says("controller feed add");
    lab.run(&format!("feed add disks {URL} --poll 200ms --max-random-wait 1s --format disk-profiles")).ok();
    lab.deploy(stack).ok();
    assert_eq!([on(1), on(2)], [matrix(&[fast]), matrix(&[shared])]);

    serve(&lab, "{\"profile_matrix\": {");
    says("keeps its last good document: it is not valid JSON");
    serve(&lab, " ".repeat(5 << 20));
    says("it is over 4 MiB");
    serve(&lab, matrix(&[("fast", "lvm", "4"), shared, slow]));
    says("it changes the profile \"fast\"");
    lab.sh(1, "systemctl stop www");
    kill(&lab.cluster.controller, "stoker-controller");
    says("refused");
    lab.run("feed refresh disks").exits(1);
    assert_eq!(lab.run("feed show disks --node n2 --json").json()["document"], matrix(&[shared]));
    serve(&lab, format!("{:#}", matrix(&[shared, fast])));
    until("the feed to be good", || lab.run("feed list --json").json()[0]["error"].is_null());

    serve(&lab, matrix(&[shared, slow]));
    until("the profile to go", || on(1) == matrix(&[slow]));
    assert_eq!(lab.run("feed show disks --json").json()["inactive"], json!(["fast"]));
    serve(&lab, matrix(&[fast, shared, slow]));
    until("the profile to come back", || on(1) == matrix(&[fast, slow]));
    until("the run to end", || lab.run("status app --json").json()["state"] == "succeeded");
    assert_eq!(lab.history("app").iter().filter(|run| run.starts_with("feed")).count(), 2);
    assert_eq!(on(2), matrix(&[shared]));
}

#[test]
fn the_api_translates_a_profile_for_a_node_and_watches_for_a_change() {
    let lab = Lab::labelled(&["csi_plugin_type=lvm"]);
    let [fast, shared, slow] = [("fast", "lvm", "3"), ("shared", "nfs", "1"), ("slow", "lvm", "1")];
    serve(&lab, matrix(&[fast]));
    lab.run(&format!("feed add disks {URL} --format disk-profiles")).ok();
    on_network(&lab, async || {
        let api = OperatorClient::new(connect(&lab, Some(admin(&lab))).await);
        let translate = async |profile: &str| {
            let request = TranslateRequest { feed: "disks".into(), node: "n1".into(), profile: profile.into() };
            api.clone().translate_profile(request).await.map(tonic::Response::into_inner)
        };
        let watch = |known: &[&str]| {
            let known = known.iter().map(ToString::to_string).collect();
            let mut api = api.clone();
            let request = WatchProfilesRequest { feed: "disks".into(), node: "n1".into(), known };
            tokio::spawn(async move { api.watch_profiles(request).await.unwrap().into_inner().profiles })
        };
        assert_eq!(watch(&[]).await.unwrap(), ["fast"]);
        let watching = watch(&["fast"]);
        let profile = translate("fast").await.unwrap();
        assert!(
            profile.create_parameters["stripes"] == "3" && profile.volume_capabilities.contains("SINGLE_NODE_WRITER")
        );

        for document in [matrix(&[fast, shared]), matrix(&[shared, slow])] {
            serve(&lab, document);
            lab.run("feed refresh disks").ok();
            assert_eq!(translate("shared").await.unwrap_err().code(), tonic::Code::NotFound);
        }
        assert_eq!(watching.await.unwrap(), ["slow"]);
        assert_eq!(translate("fast").await.unwrap_err().code(), tonic::Code::NotFound);
    });
}

#[test]
fn a_file_is_read_once_as_data_and_a_bad_uri_or_poll_time_is_refused() {
    let lab = Lab::new(1);
    for wrong in ["ftp://10.77.0.11/feed", "relative/path", "file://relative", "/a --poll 0s", "/a --poll -5s"] {
        lab.run(&format!("feed add f {wrong}")).exits(2);
    }
    assert_eq!(lab.run("feed list --json").json(), json!([]));
    let write = |text: &str| lab.cluster.controller.write("/srv/flags.yaml", text.as_bytes()).unwrap();
    write("greeting: '{{ 6 * 7 }}'");
    lab.run("feed add flags /srv/flags.yaml").ok();
    write("greeting: NO");
    kill(&lab.cluster.controller, "stoker-controller");
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    lab.deploy("steps: {a: {nodes: all, files: {/greeting: {content: '{{ feeds.flags.greeting }}'}}}}").ok();
    assert_eq!(lab.sh(1, "cat /greeting"), "{{ 6 * 7 }}");
    lab.run("feed refresh flags").ok();
    lab.await_that(1, "grep -x NO /greeting");
    lab.run("feed remove flags").ok().says("app reads it, and keeps its last document");
}

#[test]
fn an_https_feed_is_read_only_from_a_server_that_the_machine_trusts() {
    let lab = Lab::new(1);
    let rcgen::CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed(["10.77.0.11".into()]).unwrap();
    lab.node(1).write("/etc/site.pem", (cert.pem() + &signing_key.serialize_pem()).as_bytes()).unwrap();
    let site = "server { listen 443 ssl; ssl_certificate /etc/site.pem; ssl_certificate_key /etc/site.pem; return 200 'a: 1'; }";
    lab.node(1).write("/etc/nginx/conf.d/site.conf", site.as_bytes()).unwrap();
    lab.sh(1, "systemctl start nginx");
    lab.run("feed add f https://10.77.0.11/").exits(1).says("certificate");
    lab.cluster.controller.write("/usr/local/share/ca-certificates/site.crt", cert.pem().as_bytes()).unwrap();
    lab.on_controller("update-ca-certificates");
    lab.run("feed refresh f").ok();
    assert_eq!(lab.run("feed show f --json").json()["document"], json!({"a": 1}));
}

#[test]
fn a_confined_deployer_reads_only_a_feed_that_is_shared_with_her() {
    let lab = Lab::labelled(&["team=a"]);
    lab.cluster.controller.write("/srv/flags.yaml", b"greeting: private").unwrap();
    lab.run("feed add flags /srv/flags.yaml").ok();
    lab.add_operator("ann", "--role deployer --select team=a");
    let steps = "steps: {a: {nodes: own, files: {/greeting: {content: '{{ feeds.flags.greeting }}'}}}}";
    lab.file("stack.yaml", format!("name: app\ngroups: {{own: {{select: {{team: a}}}}}}\n{steps}"));
    let assert_refused = || {
        for command in ["plan .", "deploy ."] {
            let refused = lab.run_as("ann", command).says("no feed flags is shared with you").never_says("private");
            assert_ne!(refused.status, Some(0));
        }
    };
    assert_refused();
    for command in ["feed show flags", "feed share flags --all"] {
        assert_ne!(lab.run_as("ann", command).never_says("private").status, Some(0));
    }
    lab.run("feed share flags team=b").ok();
    assert_refused();

    lab.run("feed share flags team=a").ok();
    lab.run_as("ann", "deploy .").ok();
    assert_eq!(lab.sh(1, "cat /greeting"), "private");
    lab.run("feed share flags --none").ok();
    assert_refused();
}
