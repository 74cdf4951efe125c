//! How scripts run, end and run again.

use crate::harness::Lab;

/// Starts children that ignore SIGTERM, leave the session and lose their parent.
const TREE: &str = "
    run: |
      trap '' TERM
      setsid sleep 4001 &
      (nohup sleep 4002 &)
      echo started
      touch /started
      sleep 4003
";

#[test]
fn a_timeout_ends_the_whole_process_tree() {
    let lab = Lab::new(1);
    lab.deploy(&format!("steps:\n  slow:\n    nodes: all\n    timeout: 3s{TREE}"))
        .exits(1)
        .says("slow failed on n1: timed out after 3s")
        .says("| started");
    assert!(!lab.holds(1, "pgrep -x sleep"));
}

#[test]
fn cancel_ends_the_whole_process_tree_and_starts_nothing_more() {
    let lab = Lab::new(1);
    lab.stack(&format!("steps:\n  slow:\n    nodes: all{TREE}  next: {{nodes: all, run: touch /next}}"));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /started");
    lab.run("cancel app").ok();
    assert!(!lab.holds(1, "pgrep -x sleep || test -e /next"));
    deploy.wait().exits(1).says("cancelled by admin");
    assert_eq!(lab.states(), ["cancelled", "cancelled"]);
}

#[test]
fn a_child_that_a_script_leaves_is_ended_and_the_log_says_so() {
    let lab = Lab::new(1);
    lab.deploy("steps: {daemon: {nodes: all, run: 'setsid sleep 4001 & until pgrep -x sleep; do :; done'}}").ok();
    assert!(!lab.holds(1, "pgrep -x sleep"));
    lab.run("logs app").says("ended the child process").says("(sleep), which the script left behind");
}

#[test]
fn a_script_runs_as_its_user_in_a_unit_of_its_own() {
    let lab = Lab::new(1);
    lab.sh(1, "useradd --create-home --groups adm app; mount -o remount,noexec /run");
    let deployed = lab.deploy(
        r#"
steps:
  who:
    nodes: all
    user: app
    outputs: [who, unit]
    run: |
      #!/usr/bin/env bash
      echo first; echo second >/dev/stderr; echo third
      echo "$(id -un) $(id -Gn) $HOME $PWD" >"$STOKER_OUTPUTS/who"
      grep -om1 'stoker-step-.*service' /proc/self/cgroup >"$STOKER_OUTPUTS/unit"
outputs:
  who: "{{ steps.who.outputs.who }}"
  unit: "{{ steps.who.outputs.unit[0] }}"
"#,
    );
    deployed.ok();
    let outputs = lab.run("outputs app --json").json();
    assert_eq!(outputs["who"][0], "app app adm /home/app /home/app");
    assert!(outputs["unit"].as_str().unwrap().starts_with("stoker-step-"));
    assert_eq!(lab.run("logs app --step who --node n1").stdout, "first\nsecond\nthird\n");
}

#[test]
fn a_failure_names_the_signal_or_the_missing_output() {
    let lab = Lab::new(1);
    lab.deploy("steps: {a: {nodes: all, run: 'echo dying; kill -TERM 0'}}")
        .exits(1)
        .says("was killed by signal 15 (SIGTERM)")
        .says("| dying");
    lab.deploy("steps: {a: {nodes: all, run: 'false; true'}}").exits(1).says("exited with status 1");
    lab.deploy("steps: {a: {nodes: all, run: 'true', outputs: [id]}}")
        .exits(1)
        .says("did not write its output to $STOKER_OUTPUTS/id");
    lab.deploy("steps: {a: {nodes: all, run: 'true', user: nobody-here}}")
        .exits(1)
        .says("there is no user nobody-here");
    assert_eq!(lab.sh(1, "systemctl --failed --no-legend"), "");
}

#[test]
fn only_what_changed_or_needs_a_change_runs_again() {
    let lab = Lab::new(2);
    lab.stack(
        r#"
params: {version: {}}
steps:
  seed: {nodes: all, once: true, env: {V: "{{ params.version }}"}, outputs: [v], run: 'echo seed >>/ran; echo $V >$STOKER_OUTPUTS/v'}
  config: {nodes: all, files: {/etc/version: {content: "{{ params.version }}"}}}
  follower: {nodes: all, needs: [config], run: echo follower >>/ran}
  loner: {nodes: all, run: echo loner >>/ran}
  first-only: {nodes: all, when: node.index == 0, run: echo first >>/ran}
  flaky: {nodes: all, retries: 1, run: 'echo flaky >>/ran; test -e /tried || { touch /tried; exit 1; }'}
outputs: {seeded: "{{ steps.seed.outputs.v }}"}
"#,
    );
    let ran = |node| lab.sh(node, "xargs </ran; : >/ran");
    lab.run("deploy . -p version=1").ok();
    assert_eq!([ran(1), ran(2)], ["seed follower loner first flaky flaky\n", "seed follower loner flaky flaky\n"]);
    lab.run("deploy . -p version=1").ok().says("11 unchanged, 1 skipped");
    assert_eq!(ran(1), "\n");
    lab.run("deploy . -p version=2").ok().says(r#"seeded = ["1","1"]"#);
    assert_eq!(ran(1), "follower\n");
}
