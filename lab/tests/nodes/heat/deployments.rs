//! The contract of a software deployment.

use serde_json::json;

use super::{deploy, noted};
use crate::harness::{Lab, kill};

/// The deployment `d` of a script, on one server. It has further properties, and its config does.
fn stack(script: &str, config: &str, properties: &str) -> String {
    format!(
        "resources:
  server: {{type: OS::Heat::DeployedServer}}
  config: {{type: OS::Heat::SoftwareConfig, properties: {{group: script, config: {}, {config}}}}}
  d: {{type: OS::Heat::SoftwareDeployment, properties: {{config: {{get_resource: config}}, server: {{get_resource: server}}, {properties}}}}}
outputs: {{o: {{value: {{get_attr: [d]}}}}}}
",
        json!(script)
    )
}

#[test]
fn a_script_gets_its_inputs_as_from_heats_hook_and_gives_its_outputs_and_streams() {
    let lab = Lab::new(1);
    let script = r#"#!/bin/bash
printf '%s|' "$text" "$list" "$flag" "$nothing" "$map" "$words" "$number" "$unset" "$(printenv odd-name)" "$state" "$PWD"
echo "$deploy_action $deploy_resource_name ${deploy_stack_id%/*} $deploy_signal_transport ${heat_outputs_path%/*}" >/dev/stderr
printf 'a\r\nb\n' >$heat_outputs_path.written
"#;
    let config = "inputs: [{name: map, type: Json}, {name: words, type: CommaDelimitedList, default: 'a,b'}, {name: number, type: Number}, {name: unset},
        {name: nothing, default: x}], outputs: [{name: written}, {name: unwritten}]";
    let values = r#"input_values: {text: "it's $(reboot) `x`", list: [a, 1], flag: yes, nothing: ~, map: {z: é, a: 1}, number: 2.5, odd-name: o, state: /, deploy_action: x}"#;
    let result = deploy(&lab, &stack(script, config, values), "--json").ok().json();
    let expected = json!({
        "deploy_stdout": r#"it's $(reboot) `x`|['a', 1]|True|None|{"z": "\u00e9", "a": 1}|["a", "b"]|2.5||o|/|/var/lib/heat-config/heat-config-script|"#,
        "deploy_stderr": "CREATE d app CFN_SIGNAL /var/run/heat-config/heat-config-script\n",
        "deploy_status_code": 0,
        "written": "a\nb\n",
        "unwritten": null,
    });
    assert_eq!(result["outputs"]["o"], expected);

    let later = deploy(&lab, &stack("#!/bin/sh\nyes | head -c 9000000; echo end", config, ""), "--json").ok().json();
    assert!(
        later["outputs"]["o"]["written"] == "a\nb\n"
            && later["outputs"]["o"]["deploy_stdout"].as_str().unwrap().ends_with("y\nend\n")
    );
    deploy(
        &lab,
        &stack("#!/bin/sh\n: >$heat_outputs_path.oops", "outputs: [{name: oops, error_output: true}]", ""),
        "",
    )
    .exits(1)
    .says("oops : ");
    deploy(&lab, &stack("echo hello", "", ""), "").exits(1).says("it has no #! line");
    deploy(&lab, &stack("#!/bin/sh\nexit 7", "", ""), "").exits(1).says("status 7");
    let unheard =
        deploy(&lab, &stack("#!/bin/sh\necho hello; exit 7", "", "signal_transport: NO_SIGNAL"), "--json").ok().json();
    assert!(unheard["outputs"]["o"]["deploy_stdout"].is_null());
}

#[test]
fn what_runs_again_follows_heats_rules_and_a_failed_update_stays() {
    let lab = Lab::new(1);
    let update = |actions: &str, values: &str, status| {
        let script = "#!/bin/sh\necho $deploy_action:$plain$key >>/noted; [ $plain != bad ]";
        let properties = format!("actions: [{actions}], input_values: {{{values}}}");
        deploy(&lab, &stack(script, "inputs: [{name: key, replace_on_change: true}]", &properties), "").exits(status);
        noted(&lab, 1)
    };
    let all = "CREATE, UPDATE, DELETE";
    assert_eq!(update(all, "plain: a, key: 1", 0), "CREATE:a1");
    assert_eq!(update(all, "key: 1, plain: a", 0), "");
    assert_eq!(update(all, "plain: b, key: 1", 0), "UPDATE:b1");
    assert_eq!(update(all, "plain: b, key: 2", 0), "CREATE:b2 DELETE:b1");
    assert_eq!(update(all, "plain: bad, key: 2", 1), "UPDATE:bad2");
    assert_eq!(update(all, "plain: c, key: 2", 0), "CREATE:c2");
    assert_eq!(update(all, "plain: bad, key: 3", 1), "CREATE:bad3");
    lab.run("rollback app").ok();
    assert_eq!(noted(&lab, 1), "CREATE:c2");
    assert_eq!(update("CREATE, DELETE", "plain: d, key: 2", 0), "");
    deploy(&lab, "resources: {server: {type: OS::Heat::DeployedServer}}", "")
        .exits(2)
        .says("run the `undo` script of the step d on n1");
    deploy(&lab, "", "--allow-removal").ok();
    assert_eq!(noted(&lab, 1), "DELETE:d2");

    let kept = stack("#!/bin/sh\necho $deploy_action >>/noted", "", "actions: [UPDATE, DELETE]")
        .replace("  d: {", "  d: {deletion_policy: retain, ");
    deploy(&lab, &kept, "").ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(noted(&lab, 1), "");
}

#[test]
fn a_scripts_children_live_on_its_log_is_live_and_it_outlasts_the_controller_and_the_agent() {
    let lab = Lab::new(1);
    let script = "#!/bin/sh
echo ran >>/noted; (while echo tick; do touch /alive; sleep 0.1; done) &
echo \"waiting with $password\"; until [ -e /go ]; do sleep 0.05; done";
    let sections = stack(script, "", "input_values: {password: {get_param: password}}")
        + "parameters: {password: {type: string, hidden: true}}";
    deploy(&lab, &sections, "-p password=hunter2hunter2 --detach").ok();
    lab.start("logs app -f").await_text("waiting with ***");
    kill(&lab.cluster.controller, "stoker-controller");
    kill(lab.node(1), "stoker-agent");
    lab.sh(1, "touch /go");
    lab.run("status app --wait").ok().never_says("hunter2");
    lab.await_that(1, "! systemctl list-units --state active 'stoker-step-*' | grep stoker-step");
    for _ in 0..3 {
        lab.sh(1, "rm /alive");
        lab.await_that(1, "test -e /alive");
    }
    assert_eq!(noted(&lab, 1), "ran");
}

const HOOK: &str = r#"#!/bin/sh
cat >/read; echo inputs: private >&2
if [ -e /crash ]; then echo Traceback; exit 3; fi
cat /answer
"#;

const STRUCTURED: &str = "
parameters: {port: {type: number}}
resources:
  config: {type: OS::Heat::StructuredConfig, properties: {group: my tool, outputs: [{name: got}], config: {ports: [{get_input: port}], on_: {get_input: deploy_action}, none: {get_input: no_such}}}}
  d: {type: OS::Heat::StructuredDeployment, properties: {config: {get_resource: config}, server: n1, input_values: {port: {get_param: port}}}}
outputs: {o: {value: {get_attr: [d, got, k]}}}";

#[test]
fn another_group_goes_to_its_hook_and_fails_at_once_without_one() {
    let lab = Lab::new(1);
    deploy(&lab, &STRUCTURED.replace("n1", "n9"), "-p port=1").exits(2).says("no node n9 is enrolled");
    deploy(&lab, STRUCTURED, "-p port=1").exits(1).says("no hook for the group mytool");
    lab.node(1).write("/var/lib/heat-config/hooks/mytool", HOOK.as_bytes()).unwrap();
    lab.sh(1, r#"chmod +x /var/lib/heat-config/hooks/*; echo '{"got": {"k": [5]}, "deploy_status_code": 0}' >/answer"#);
    deploy(&lab, STRUCTURED, "-p port=2").ok().says("o = [5]");
    let read: serde_json::Value = serde_json::from_str(&lab.sh(1, "cat /read")).unwrap();
    assert_eq!(read["config"], json!({"ports": [2], "on_": "CREATE", "none": null}));
    assert!(read["inputs"][0] == json!({"name": "port", "type": "String", "value": "2"}) && read["id"].is_string());
    lab.run("logs app").never_says("private");

    lab.sh(1, r#"echo '{"deploy_stdout": "\"deploy_status_code\": 1"}' >/answer"#);
    deploy(&lab, STRUCTURED, "-p port=3").ok().says("o = [5]");
    lab.sh(1, r#"echo '{"deploy_stderr": "no luck", "deploy_status_code": 2}' >/answer"#);
    deploy(&lab, STRUCTURED, "-p port=4").exits(1).says("no luck");
    lab.sh(1, "touch /crash");
    deploy(&lab, STRUCTURED, "-p port=5").exits(1).says("Traceback");
    deploy(&lab, &STRUCTURED.replace("server: n1", "server: n1, input_values_validate: STRICT"), "-p port=5")
        .exits(2)
        .says("no_such");
}

#[test]
fn a_component_runs_the_entry_of_each_action() {
    let lab = Lab::new(1);
    let entry = |actions: &str, word: &str| {
        format!(r##"{{actions: [{actions}], tool: script, config: "#!/bin/sh\necho {word} >>/noted"}}"##)
    };
    let sections = |value: u8| {
        format!(
            "resources:
  config: {{type: OS::Heat::SoftwareComponent, properties: {{configs: [{}, {}]}}}}
  d: {{type: OS::Heat::SoftwareDeployment, properties: {{config: {{get_resource: config}}, server: n1, actions: [UPDATE], input_values: {{v: {value}}}}}}}",
            entry("CREATE", "install"),
            entry("DELETE, SUSPEND", "remove")
        )
    };
    [1, 2].into_iter().for_each(|value| drop(deploy(&lab, &sections(value), "").ok()));
    lab.run("destroy app --yes").ok();
    assert_eq!(noted(&lab, 1), "install remove");
}

#[test]
fn a_group_is_created_and_updated_in_its_own_batches() {
    let lab = Lab::new(3);
    let sections = |value: u8| {
        format!(
            r##"resources:
  config: {{type: OS::Heat::SoftwareConfig, properties: {{group: script, config: "#!/bin/sh\ndate +%s%N; sleep 0.5; date +%s%N >&2"}}}}
  d:
    type: OS::Heat::SoftwareDeploymentGroup
    update_policy: {{batch_create: {{max_batch_size: 2}}, rolling_update: {{pause_time: 1}}}}
    properties: {{config: {{get_resource: config}}, servers: {{a: n1, b: n2, c: n3}}, input_values: {{v: {value}}}}}
outputs: {{began: {{value: {{get_attr: [d, deploy_stdouts]}}}}, ended: {{value: {{get_attr: [d, deploy_stderr]}}}}}}"##
        )
    };
    let times = |value| {
        let outputs = deploy(&lab, &sections(value), "--json").ok().json()["outputs"].clone();
        ["began", "ended"].map(|output| {
            ["a", "b", "c"].map(|key| outputs[output][key].as_str().unwrap().trim().parse::<u64>().unwrap())
        })
    };
    let [began, ended] = times(1);
    assert!(began.iter().max() > ended.iter().min(), "all three ran at once");
    let [began, ended] = times(2);
    assert!(began[1] > ended[2] + 1_000_000_000 && began[0] > ended[1] + 1_000_000_000, "{began:?} {ended:?}");
}

#[test]
fn only_a_delete_action_or_leaving_every_server_needs_allow_removal() {
    let lab = Lab::new(2);
    let with = |deployments: &[(&str, &str, &str)]| {
        let line = |(name, server, actions): &(&str, &str, &str)| {
            format!(
                "  {name}: {{type: OS::Heat::SoftwareDeployment, properties: {{config: {{get_resource: config}}, server: {server}, actions: [{actions}]}}}}\n"
            )
        };
        let config = r##"{group: script, config: "#!/bin/sh\necho $deploy_action >>/noted"}"##;
        let lines = String::from_iter(deployments.iter().map(line));
        format!("resources:\n  config: {{type: OS::Heat::SoftwareConfig, properties: {config}}}\n{lines}")
    };
    let stays = ("stays", "n1", "CREATE");
    let deletes = ("deletes", "n1", "CREATE, DELETE");
    deploy(&lab, &with(&[stays, deletes, ("plain", "n2", "CREATE")]), "").ok();
    deploy(&lab, &with(&[stays, deletes]), "").ok();
    deploy(&lab, &with(&[stays]), "").exits(2).says("run the `undo` script of the step deletes on n1");
    deploy(&lab, &with(&[stays]), "--allow-removal").ok();
    deploy(&lab, &with(&[("stays", "n2", "CREATE")]), "").exits(2).says("take the stack off all of its servers");
    assert_eq!([noted(&lab, 1), noted(&lab, 2)], ["CREATE CREATE DELETE", "CREATE"]);
}
