//! Independent services settle side by side.

use crate::harness::{Lab, kill};

fn service(name: &str, keys: &str) -> String {
    format!("  {name}: {{nodes: all, services: {{{name}: {{exec: [sleep, infinity]}}}}, {keys}}}\n")
}

#[test]
fn later_services_start_while_the_first_settles_and_its_dependants_and_scripts_wait() {
    let lab = Lab::new(1);
    let steps = [service("a", "settle: 20m"), service("b", "settle: 20m"), service("c", "settle: 1s")].concat();
    lab.stack(&format!("steps:\n{steps}  script: {{nodes: all, run: touch /ran}}\n{}", service("d", "needs: a")));
    let deploy = lab.start("deploy .");
    deploy.await_text("c on n1: changed");
    kill(lab.node(1), "stoker-agent");
    kill(&lab.cluster.controller, "stoker-controller");
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    assert_eq!(lab.states(), ["running", "running", "changed", "waiting", "waiting"]);

    lab.sh(1, "systemctl stop a b");
    deploy.wait().exits(1).says("a.service did not stay up").says("b.service did not stay up");
    assert!(!lab.holds(1, "test -e /ran"));
}

#[test]
fn each_step_that_settled_beside_others_is_recorded_whole() {
    let lab = Lab::new(1);
    // The first outlasts the others, and the second ends while the last still waits for its check.
    let last = service("f", "check: {run: 'test -e /go'}");
    let steps = ["6s", "2s", "1s", "1s", "1s"]
        .iter()
        .zip(["a", "b", "c", "d", "e"])
        .map(|(time, name)| service(name, &format!("settle: {time}")));
    lab.stack(&format!("steps:\n{}{last}", String::from_iter(steps)));
    let deploy = lab.start("deploy .");
    deploy.await_text("b on n1: changed");
    lab.sh(1, "touch /go");
    deploy.wait().ok().says("6 changed");
    lab.run("deploy .").ok().says("6 unchanged");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "ls /etc/systemd/system/[a-f].service 2>/dev/null | wc -l; pgrep -c sleep || true"), "0\n0\n");
}
