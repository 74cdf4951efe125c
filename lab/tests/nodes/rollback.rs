//! Revisions, and going back to one.

use crate::harness::Lab;
use crate::rollouts::{starts, web};

#[test]
fn a_service_that_stays_up_and_fails_its_check_is_restarted_by_the_rollback() {
    let lab = Lab::new(1);
    lab.stack(&web(""));
    lab.run("deploy . -p version=deaf").exits(1).never_says("rollback").says("n1: web left unfinished at revision 1");
    assert!(lab.holds(1, "systemctl is-active web"), "a failed first deployment stays for inspection");
    lab.run("deploy . -p version=v1").ok();
    let report = lab.run("deploy . -p version=deaf --json").exits(1).says("the check did not pass").json();
    assert_eq!([&report["state"], &report["rollback"]["state"]], ["failed", "succeeded"]);
    assert_eq!((starts(&lab, 1), lab.sh(1, "curl -s 127.0.0.1:8080")), ("deaf v1 deaf v1".into(), "v1\n".into()));
    lab.run(&format!("logs {} --step web", report["run"].as_str().unwrap())).says("the check did not pass");
}

const SPLIT: &str = r#"
params: {version: {}}
steps:
  config: {nodes: all, files: {/etc/version: {content: "{{ params.version }}\n"}}}
  migrate: {nodes: all, needs: config, run: test ! -e /broken}
  serve:
    nodes: all
    needs: config
    settle: 0s
    services:
      one: {exec: [sh, -c, 'cat /etc/version >>/one; exec sleep infinity']}
      two: {exec: [sh, -c, 'cat /etc/version >>/two; exec sleep infinity']}
    check: {run: 'test "$(pgrep -cxf "sleep infinity")" = 2'}
"#;

#[test]
fn a_restart_that_a_failed_run_left_owing_happens_exactly_once() {
    let lab = Lab::new(2);
    lab.stack(SPLIT);
    let started = || [1, 2].map(|node| lab.sh(node, "cat /one /two | xargs"));
    lab.run("deploy . -p version=1").ok();
    for node in [1, 2] {
        lab.sh(node, "touch /broken");
    }
    lab.run("deploy . -p version=2 --no-rollback").exits(1).never_says("rollback").says("config at revision 2");
    assert_eq!(started(), ["1 1\n"; 2]);
    for node in [1, 2] {
        lab.sh(node, "rm /broken");
    }
    for _ in 0..2 {
        lab.run("deploy . -p version=2").ok();
        assert_eq!(started(), ["1 2 1 2\n"; 2]);
    }
}

#[test]
fn a_rollback_that_fails_stops_and_says_where_each_node_is() {
    let lab = Lab::new(2);
    lab.stack(SPLIT);
    lab.run("deploy . -p version=1").ok();
    lab.sh(2, "touch /broken");
    // Nothing of the bad revision may reach a service, whichever node is faster.
    lab.stack(&SPLIT.replace("    needs: config\n", "    needs: [config, migrate]\n"));
    let failed = lab.run("deploy . -p version=2").exits(1).says("the rollback of app to revision 1 failed");
    failed
        .says("n2: config at revision 1; migrate left unfinished at revision 1; serve at revision 1")
        .says("\nn1: config");
    assert_eq!(lab.run("history app --json").json().as_array().unwrap().len(), 3);

    lab.sh(2, "rm /broken");
    lab.run("rollback app").ok().says("to revision 1 succeeded");
    assert_eq!(lab.sh(2, "cat /one"), "1\n", "the change never reached the service, so neither did the rollback");
}

#[test]
fn a_rollback_deploys_the_earlier_revisions_own_files_and_parameters() {
    let lab = Lab::new(1);
    lab.stack("params: {port: {}}\nsteps: {a: {nodes: all, files: {/etc/app.conf: {template: app.j2}, /opt/app: {source: app}}}}");
    for number in 1..=3 {
        lab.file("app.j2", format!("template-{number} {{{{ params.port }}}} "));
        lab.file("app", format!("binary-{number}"));
        lab.run(&format!("deploy . -p port=808{number}")).ok();
    }
    std::fs::remove_file(lab.folder().join("app")).unwrap();
    lab.cluster.controller.sh("systemctl restart stoker-controller").unwrap();
    lab.cluster.await_state(lab.node(1), "online").unwrap();

    let state = || lab.sh(1, "cat /etc/app.conf /opt/app");
    lab.run("rollback app").ok();
    assert_eq!(state(), "template-2 8082 binary-2");
    lab.run("rollback app 1").ok();
    assert_eq!(state(), "template-1 8081 binary-1");
    lab.run("rollback app").exits(2).says("no earlier good revision");
    lab.run("rollback app 9").exits(2).says("no revision 9");

    let history = lab.run("history app --json").json();
    let line = |run: &serde_json::Value| {
        format!("{} {} {} {}: {}", run["revision"], run["cause"], run["operator"], run["state"], run["what"])
            .replace('"', "")
    };
    assert_eq!(
        history.as_array().unwrap().iter().map(line).collect::<Vec<_>>(),
        [
            "1 deploy admin succeeded: first deployment",
            "2 deploy admin succeeded: port=8082, app.j2, app",
            "3 deploy admin succeeded: port=8083, app.j2, app",
            "2 rollback admin succeeded: from revision 3",
            "1 rollback admin succeeded: from revision 2",
        ]
    );
}

#[test]
fn a_parameter_that_is_left_out_is_never_silently_reset() {
    let lab = Lab::new(1);
    lab.file("big", "big ");
    lab.file("small", "small ");
    lab.stack("params: {size: {default: small}, key: {secret: true, default: none}}\nsteps: {a: {nodes: all, files: {/a: {source: '{{ params.size }}'}, /b: {content: '{{ params.key }}'}}}}");
    lab.run("deploy . -p size=big -p key=hunter2").ok();
    lab.run("deploy .").exits(2).says("`key`, `size`").says("--reuse-params").says("--reset-params");
    lab.run("plan . -p key=hunter2").exits(2).says("`size`");
    lab.run("deploy . --reuse-params").ok().says("revision 1 succeeded").says("1 unchanged");
    assert_eq!(lab.sh(1, "cat /a /b"), "big hunter2");
    lab.run("deploy . --reset-params").ok();
    assert_eq!(lab.sh(1, "cat /a /b"), "small none");
    lab.run("deploy .").ok();
}
