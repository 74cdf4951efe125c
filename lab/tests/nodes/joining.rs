//! How a machine becomes a node, and stops being one.

use crate::harness::{Ended, Lab, until};

fn agent(lab: &Lab, node: usize, command: &str) -> Ended {
    lab.try_on(lab.node(node), command)
}

#[test]
fn join_starts_the_service_status_says_how_it_is_and_leave_frees_the_name() {
    let lab = Lab::unenrolled(2);
    lab.sh(1, "systemctl disable --now stoker-agent");
    agent(&lab, 1, "stoker-agent status").exits(1).says("enrolled: no").says("not running");
    lab.cluster.enrol(&lab.cluster.nodes[..1], &[]).unwrap();
    assert!(lab.holds(1, "systemctl is-enabled stoker-agent"));
    lab.await_agent(1, "connected to 10.77.0.2:7470 (controller ");
    agent(&lab, 1, "stoker-agent status").ok().says("enrolled: as n1");
    lab.deploy("steps: {a: {nodes: all, settle: 0s, services: {app: {exec: [sleep, infinity]}}}}").ok();

    lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
    lab.await_agent(1, "not connected: cannot reach the controller at 10.77.0.2:7470: Connection refused");
    lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();

    lab.sh(1, "cp -a /var/lib/stoker-agent /old");
    agent(&lab, 1, "stoker-agent leave").ok().says("that name is free");
    agent(&lab, 1, "stoker-agent leave").ok().says("not enrolled");
    assert!(lab.holds(
        1,
        "systemctl is-active app && ! systemctl is-active stoker-agent && ! grep -rl PRIVATE /var/lib/stoker-agent"
    ));
    lab.sh(1, "systemd-run stoker-agent --state-dir /old run");
    until("the old key to be refused", || {
        agent(&lab, 1, "stoker-agent --state-dir /old status").stdout.contains("not enrolled with this key")
    });

    lab.run("plan .").exits(2).says("the group all is empty");
    agent(&lab, 2, &format!("stoker-agent join {} --name n1", lab.cluster.token(&["role=other"]).unwrap())).ok();
    lab.run("deploy .").ok();
    assert!(lab.holds(2, "systemctl is-active app"));
}

#[test]
fn a_token_that_was_left_is_used_once_the_controller_is_there_and_then_deleted() {
    let lab = Lab::unenrolled(1);
    let leave = |text: String| lab.node(1).write("/etc/stoker/join-token", text.as_bytes()).unwrap();
    leave(lab.run("token create --ttl 1ms").ok().stdout);
    lab.await_agent(1,
        "not enrolled: cannot use /etc/stoker/join-token: the controller at 10.77.0.2:7470 did not enrol n1: the token has expired",
    );

    let token = lab.cluster.token(&["role=left"]).unwrap();
    lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
    lab.sh(1, "hostname localhost.localdomain");
    leave(format!("\u{feff}{token}\r\n"));
    lab.await_agent(1, "has no host name of its own yet");
    lab.sh(1, "hostname n1");
    lab.await_agent(1, "cannot reach the controller at 10.77.0.2:7470");
    lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    assert!(!lab.holds(1, "test -e /etc/stoker/join-token"));
    assert_eq!(lab.run("nodes --json").json()[0]["labels"]["role"], "left");
}

#[test]
fn a_clock_that_is_hours_off_is_named_and_one_that_is_minutes_off_does_no_harm() {
    let lab = Lab::unenrolled(1);
    let token = lab.run("token create --uses 1").ok().stdout;
    let join = |skew| agent(&lab, 1, &format!("faketime --exclude-monotonic -f {skew} stoker-agent join {token}"));
    join("-5h").exits(1).says("this machine's clock is far behind the controller's");
    join("-10m").ok().never_says("clock");
    join("+10m").ok().never_says("clock");
    join("+5h").ok().says("this machine's clock is ").says(" off the controller's");
}

#[test]
fn cloud_init_needs_a_package_and_makes_no_token_without_one() {
    let lab = Lab::unenrolled(0);
    lab.run("cloud-init").exits(2).says("has no packages of the agent");
    lab.run("cloud-init --package-url http://packages.test/agent.deb").exits(2).says("needs https");
    assert_eq!(lab.run("token list --json").json(), serde_json::json!([]));
}
