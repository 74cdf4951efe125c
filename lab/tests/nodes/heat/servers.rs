//! Servers, their user data, and waiting.

use serde_json::json;

use super::{deploy, noted};
use crate::harness::{Lab, kill};

#[test]
fn a_server_takes_the_node_of_its_name_or_a_free_one_that_fits_and_keeps_it() {
    let lab = Lab::labelled(&["flavor=large", "flavor=small", "role=any", "role=any", ""]);
    let sections = |flavor: &str| {
        format!(
            "resources:
  a: {{type: OS::Nova::Server, properties: {{flavor: {flavor}}}}}
  b: {{type: OS::Nova::Server, properties: {{flavor: medium}}}}
  c: {{type: OS::Nova::Server, properties: {{name: n3}}}}
outputs: {{o: {{value: [{{get_attr: [a, name]}}, {{get_attr: [b, first_address]}}, {{get_attr: [c, networks, private, 0]}}]}}}}"
        )
    };
    for flavor in ["small", "large"] {
        assert_eq!(
            deploy(&lab, &sections(flavor), "--json").ok().json()["outputs"]["o"],
            json!(["n2", "10.77.0.14", "10.77.0.13"])
        );
    }
    lab.file("other.yaml", "heat_template_version: pike\nresources: {s: {type: OS::Nova::Server}}\noutputs: {o: {value: {get_attr: [s, name]}}}");
    let other = lab.start("deploy other.yaml --select role=any");
    other.await_text("s lacks a node; enrol one with role=any that no stack has taken");
    lab.enrol(5, "role=any");
    other.wait().ok().says("o = n5");
}

const BOOT: &str = r##"
parameters: {word: {type: string}}
resources:
  first:
    type: OS::Heat::CloudConfig
    properties:
      cloud_config:
        bootcmd: [echo boot >>/noted]
        runcmd: [[sh, -c, 'echo "run$0" >>/noted', cmd]]
        write_files: [{path: /etc/app/one, content: "it's é\n", permissions: 0600, owner: nobody}]
  more:
    type: OS::Heat::SoftwareConfig
    properties:
      config: |
        #cloud-config
        merge_how: dict(recurse_array)+list(append)
        write_files: [{path: /srv/link/two, encoding: b64, content: dHdv}, {path: /srv/link/two, append: true, content: more}]
  parts:
    type: OS::Heat::MultipartMime
    properties:
      parts:
        - config: {get_resource: first}
        - config: {list_join: ['', ["#!/bin/sh\nsleep 1000 & echo >>/noted ", {get_param: word}]]}
        - config: {get_resource: more}
  server: {type: OS::Nova::Server, properties: {user_data_format: RAW, user_data: {get_resource: parts}}}
"##;

#[test]
fn user_data_runs_once_in_cloud_inits_order_and_writes_through_no_ordinary_users_link() {
    let lab = Lab::new(1);
    lab.sh(1, "ln -s /root /srv/link; chown -h nobody /srv/link");
    deploy(&lab, BOOT, "-p word=a").exits(1).says("/srv/link is a link that an ordinary user owns");
    assert!(noted(&lab, 1) == "boot a runcmd" && !lab.holds(1, "test -e /root/two"));
    lab.sh(1, "chown -h root /srv/link");
    for word in ["b", "c"] {
        deploy(&lab, BOOT, &format!("-p word={word}")).ok();
    }
    assert_eq!(noted(&lab, 1), "boot b runcmd");
    assert_eq!(
        lab.sh(1, "stat -c '%a %U' /etc/app/one; cat /etc/app/one /root/two; pgrep -cf '^sleep 1000'"),
        "600 nobody\nit's é\ntwomore2\n"
    );
}

/// Each server runs the script, in which `notify` is the handle's command.
fn waiting(servers: usize, script: &str, properties: &str) -> String {
    let user_data = format!(
        "{{str_replace: {{template: {}, params: {{notify: {{get_attr: [handle, curl_cli]}}}}}}}}",
        json!(format!("#!/bin/sh\n{script}"))
    );
    format!(
        "resources:
  handle: {{type: OS::Heat::WaitConditionHandle}}
  servers: {{type: OS::Heat::ResourceGroup, properties: {{count: {servers}, resource_def: {{type: OS::Nova::Server, properties: {{user_data: {user_data}}}}}}}}}
  wait: {{type: OS::Heat::WaitCondition, properties: {{handle: {{get_resource: handle}}, {properties}}}}}
outputs: {{o: {{value: {{get_attr: [wait, data]}}}}}}"
    )
}

#[test]
fn a_wait_condition_counts_early_and_late_signals_from_several_servers() {
    let lab = Lab::new(2);
    let script = r#"if [ $(hostname) = n1 ]; then for data in old new; do notify -k -d "{\"id\": \"x\", \"data\": \"$data\"}"; done; fi"#;
    let late = script.replace(
        "; fi",
        "; else (until [ -e /go ]; do sleep 0.1; done; echo '{\"data\": 2}' | notify --data-binary @-) & fi",
    );
    deploy(&lab, &waiting(2, &late, "count: 2, timeout: 100"), "--detach").ok();
    lab.start("logs app -f").await_text("waiting for signals: 0 of 1");
    kill(&lab.cluster.controller, "stoker-controller");
    lab.sh(2, "touch /go");
    lab.run("status app --wait").ok().says(r#"o = {"x": "new", "2": 2}"#);
    deploy(&lab, &waiting(1, &late, "count: 2, timeout: 1"), "").ok();

    lab.run("destroy app --yes").ok();
    deploy(&lab, &waiting(2, script, "timeout: 100"), "").ok().says(r#"o = {"x": "new"}"#);
    deploy(&lab, &waiting(2, script, "count: 2, timeout: 1"), "").exits(1).says("timed out after 1s");
    lab.run("destroy app --yes").ok();
    deploy(
        &lab,
        &waiting(1, r#"notify --data-binary '{"status": "FAILURE", "reason": "no disk"}'"#, "timeout: 100"),
        "",
    )
    .exits(1)
    .says("no disk");
}

#[test]
fn a_delay_holds_back_what_depends_on_it_only_once_and_needs_no_node() {
    let lab = Lab::unenrolled(0);
    let sections = |value: &str, more: &str| {
        format!(
            "resources:
  delay: {{type: OS::Heat::Delay, properties: {{min_wait: 1}}}}
  test: {{type: OS::Heat::TestResource, depends_on: delay, properties: {{value: {value}, action_wait_secs: {{create: 2, update: 1}}, {more}}}}}"
        )
    };
    deploy(&lab, &sections("a", ""), "").ok().says("the step delay pauses for 1s").says("the step test pauses for 2s");
    deploy(&lab, &sections("a", "attr_wait_secs: 0"), "").ok().never_says("pauses");
    deploy(&lab, &sections("b", "fail: true"), "")
        .exits(1)
        .says("the step test pauses for 1s")
        .says("the step test failed");
}
