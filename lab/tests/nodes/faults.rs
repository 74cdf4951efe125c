//! Processes that are killed and nodes that are away.

use crate::harness::{Lab, kill, programs};

/// Counts its runs, prints, waits for `/go`, prints more and fails.
const GATED: &str = "
steps:
  work:
    nodes: all
    run: |
      echo ran >>/runs
      seq 1 20000
      until [ -e /go ]; do sleep 0.05; done
      seq 20001 40000
      touch /done
      exit 7
";

const MARK: &str = "steps: {mark: {nodes: all, run: 'echo ran >>/runs'}}";

/// Runs the gated script with `disturb` in its middle, and checks that nothing was repeated or lost.
fn script_survives(disturb: impl Fn(&Lab)) {
    let lab = Lab::new(1);
    lab.stack(GATED);
    let deploy = lab.start("deploy .");
    deploy.await_text("running");
    let following = lab.start("logs app --step work --node n1 -f");
    following.await_text("\n20000\n");
    disturb(&lab);

    deploy.wait().exits(1).says("work failed on n1: the script exited with status 7").says("| 40000");
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");
    let whole: String =
        (1..=40000).map(|line| format!("{line}\n")).collect::<String>() + "stoker: the script exited with status 7\n";
    assert!(lab.run("logs app --step work --node n1").ok().stdout == whole, "the stored log is not whole");
    assert!(following.wait().ok().stdout == whole, "the followed log is not whole");
}

fn finish_script(lab: &Lab) {
    lab.sh(1, "touch /go");
    lab.await_that(1, "test -e /done");
}

#[test]
fn a_script_outlives_a_killed_agent() {
    script_survives(|lab| {
        kill(lab.node(1), "stoker-agent");
        finish_script(lab);
    });
}

#[test]
fn a_script_outlives_a_killed_controller() {
    script_survives(|lab| {
        kill(&lab.cluster.controller, "stoker-controller");
        lab.cluster.await_state(lab.node(1), "online").unwrap();
        finish_script(lab);
    });
}

#[test]
fn a_script_that_ends_while_both_are_down_is_reported_when_they_return() {
    script_survives(|lab| {
        lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
        lab.sh(1, "systemctl stop stoker-agent");
        finish_script(lab);
        lab.sh(1, "systemctl start stoker-agent");
        lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();
    });
}

#[test]
fn a_power_cut_makes_the_task_interrupted_and_does_not_repeat_it() {
    let lab = Lab::new(1);
    lab.stack(GATED);
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    deploy.wait().exits(1).says("work was interrupted on n1");
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");
}

#[test]
fn an_offline_node_gets_its_task_when_it_returns() {
    let lab = Lab::new(2);
    lab.sh(2, "systemctl stop stoker-agent");
    lab.stack(MARK);
    let deploy = lab.start("deploy .");
    deploy.await_text("mark on n2: waiting: the node is offline").await_text("mark on n1: changed");
    lab.run("status app").ok().says("n2: the node is offline");
    lab.sh(2, "systemctl start stoker-agent");
    deploy.wait().ok();
    assert_eq!(lab.sh(2, "cat /runs"), "ran\n");
}

#[test]
fn a_task_that_was_cancelled_or_timed_out_does_not_reach_a_node_that_returns() {
    let lab = Lab::new(1);
    lab.stack(MARK);
    // The controller does not know yet that the link is down, so its message waits in the connection.
    lab.node(1).set_link(false).unwrap();
    lab.run("deploy . --detach").ok();
    lab.run("cancel app").ok().says("was cancelled");
    lab.run("deploy . --timeout 1s").exits(1).says("timed out");
    lab.node(1).set_link(true).unwrap();
    // The node takes its messages in order, so it has had the others by the time that this one is done.
    lab.run("exec --all -- true").ok();
    assert!(!lab.holds(1, "test -e /runs"));
}

#[test]
fn a_step_goes_on_while_the_bus_restarts_and_systemd_executes_itself_again() {
    let lab = Lab::new(1);
    let slow_start =
        "{Service: {ExecStartPre: \"/bin/sh -c 'echo start >>/starts; until [ -e /go ]; do sleep 0.05; done'\"}}";
    lab.stack(&format!(
        "steps: {{a: {{nodes: all, settle: 0s, services: {{app: {{exec: [sleep, infinity], unit: {slow_start}}}}}}}}}"
    ));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /starts");
    // The start ends while nobody can hear of it.
    lab.sh(1, "systemctl daemon-reexec; systemctl stop dbus.socket dbus.service; touch /go");
    lab.await_that(1, "systemctl is-active app");
    lab.sh(1, "systemctl start dbus");
    deploy.wait().ok();
    assert_eq!(lab.sh(1, "cat /starts"), "start\n");
}

#[test]
fn the_promise_holds_in_a_short_run_of_chaos() {
    let report = lab::chaos::run(&format!("test-{}-chaos", std::process::id()), 1, 18, false, programs()).unwrap();
    assert!(report.contains("2 power cuts") && report.contains("deploy succeeded"), "{report}");
}
