//! Lost and unhealthy members are replaced, on real nodes.

use std::time::{Duration, SystemTime};

use serde_json::Value as Json;

use crate::harness::{Lab, example, until};
use crate::scaling::zookeeper;

fn member(lab: &Lab, stack: &str, node: &str) -> Json {
    let status = lab.run(&format!("status {stack} --json")).json();
    status["nodes"].as_array().unwrap().iter().find(|listed| listed["name"] == node).cloned().unwrap_or_default()
}

/// Each line has a request's time, and its answer.
const REQUESTS: &str =
    "until [ -e /stop ]; do answer=$(curl -s -m 30 127.0.0.1); echo $(date +%s%3N) $answer; sleep 0.1; done";

#[test]
fn a_web_server_loses_its_power_and_a_spare_serves_through_haproxy() {
    let lab = Lab::labelled(&["role=web", "role=web", "role=web", "role=balancer"]);
    let deploy = format!("deploy {} -p replace_after=20s", example("web"));
    let limit = Duration::from_secs(20);
    lab.run(&deploy).ok();
    let requests = lab.spawn(lab.node(4).command(&["sh", "-c", REQUESTS]).unwrap());
    requests.await_text("10.77.0.11::");
    // So that nothing tells the controller, as with a real machine.
    lab.node(1).set_silenced(true).unwrap();
    let cut = SystemTime::now();
    lab.node(1).cut_power().unwrap();
    requests.await_text("10.77.0.13::");
    lab.sh(4, "touch /stop");

    let answers = requests.wait().stdout;
    assert!(answers.lines().all(|line| line.ends_with("::v1.0.0")), "a request failed:\n{answers}");
    let first = answers.lines().find(|line| line.contains("10.77.0.13::")).unwrap().split(' ').next().unwrap();
    let after = (SystemTime::UNIX_EPOCH + Duration::from_millis(first.parse().unwrap())).duration_since(cut).unwrap();
    println!("the spare served {after:.1?} after the cut, with a replace_after of {limit:?}");
    assert!(after < limit + Duration::from_secs(15), "{after:?}");
    lab.await_runs("web", &["deploy succeeded", "replace succeeded"]);
    lab.run("events").never_says("unhealthy");
    assert_eq!(member(&lab, "web", "n3")["groups"]["web"], 0);

    lab.node(1).set_silenced(false).unwrap();
    lab.node(1).power_on().unwrap();
    lab.await_runs("web", &["deploy succeeded", "replace succeeded", "catch_up succeeded"]);
    assert!(
        lab.holds(1, "! systemctl is-active nginx && ! systemctl is-enabled nginx && grep v1 /var/www/html/index.html")
    );
    lab.run("status web").says("replaced");
    lab.run(&deploy).ok();
    assert!(!lab.holds(1, "grep v1 /var/www/html/index.html"));
}

#[test]
fn zookeepers_first_member_is_replaced_and_the_data_is_still_there() {
    let lab = Lab::labelled(&["role=zookeeper"; 4]);
    lab.run(&format!("deploy {} -p replace_after=20s", example("zookeeper"))).ok();
    zookeeper(&lab, 1, "create /kept precious");
    lab.node(1).cut_power().unwrap();
    lab.await_event("n4 replaces n1: it was offline for 20s");
    lab.run("status zookeeper --wait").ok().says("connect = 10.77.0.14:2181,10.77.0.12:2181,10.77.0.13:2181");
    assert_eq!(lab.sh(4, "cat /var/lib/zookeeper/myid"), "1\n");
    // With only the spare and one other, the spare's vote counts.
    lab.sh(3, "systemctl stop zookeeper");
    lab.await_that(4, "/usr/share/zookeeper/bin/zkCli.sh -server 127.0.0.1 create /later");
    assert!(zookeeper(&lab, 4, "get /kept").contains("precious"));
}

/// A node with `/sick` fails the check, and says what is in that file.
const CHECKED: &str = r#"
name: app
params: {password: {secret: true, default: hunter2hunter2}}
groups: {all: {select: {}, count: 3, replace_after: 12s}}
steps:
  serve:
    nodes: all
    settle: 0s
    env: {PASSWORD: "{{ params.password }}"}
    services: {serve: {exec: [sleep, infinity]}}
    check: {run: 'if [ -e /sick ]; then echo "sick of $PASSWORD"; exit 1; fi', timeout: 1s}
    run: 'true'
    undo: touch /undone
"#;

#[test]
fn the_check_keeps_running_and_the_replacement_limits_hold() {
    let lab = Lab::new(5);
    lab.file("stack.yaml", CHECKED);
    lab.run("deploy .").ok();
    let health = |node| member(&lab, "app", node)["health"].clone();
    until("all to be healthy", || ["n1", "n2", "n3"].map(health) == ["healthy"; 3]);

    lab.sh(1, "touch /sick");
    lab.stop_agent(2);
    lab.await_event("more than half of the group all has failed");
    lab.run("status app")
        .says("unhealthy  since")
        .says("offline    since")
        .says("so no member is replaced")
        .never_says("hunter2");
    lab.run("events").never_says("hunter2");
    let outlast_the_limit = || std::thread::sleep(Duration::from_secs(15));
    outlast_the_limit();
    assert_eq!(lab.history("app"), ["deploy succeeded"]);

    lab.on_controller("systemctl stop stoker-controller");
    lab.sh(2, "systemctl start stoker-agent");
    lab.sh(4, "touch /sick");
    outlast_the_limit();
    lab.on_controller("systemctl start stoker-controller");
    let started = SystemTime::now();
    lab.await_event("n4 replaces n1: it was unhealthy for 12s");
    assert!(started.elapsed().unwrap() > Duration::from_secs(11), "the time that the controller was down has counted");

    lab.await_event("n4 is new to the group all and has failed");
    assert!(!lab.holds(5, "systemctl cat serve") && lab.holds(1, "! systemctl is-active serve && test ! -e /undone"));
    lab.run("node replace n4").ok().says("n5 takes the place of n4");
    until("the second spare to be healthy", || health("n5") == "healthy");
    lab.run("deploy .").exits(2).says("run the `undo` script of the step serve on n1, n4");
    lab.run("deploy . --allow-removal").ok();
    assert!(lab.holds(1, "test -e /undone"));
}

#[test]
fn a_failed_run_that_is_left_in_place_pauses_scaling_until_the_next_deploy() {
    let lab = Lab::labelled(&["role=test", ""]);
    lab.deploy("steps: {a: {nodes: all, run: 'true'}}").ok();
    lab.stack("steps: {a: {nodes: all, run: 'false'}}");
    lab.run("deploy . --no-rollback").exits(1);
    lab.enrol(2, "role=test");
    lab.run("status app").says("nothing is done automatically");
    lab.run("status").says("paused");
    lab.deploy("steps: {a: {nodes: all, run: 'true'}}").ok();
    lab.run("status app").never_says("nothing is done automatically");
}

#[test]
fn a_step_that_is_only_stopped_leaves_a_unit_to_the_other_step_that_has_it() {
    let lab = Lab::new(1);
    lab.cluster.enrol(&lab.cluster.nodes, &["role=test", "extra=yes"]).unwrap();
    lab.deploy(
        "steps:
  stays: {nodes: all, settle: 0s, services: [nginx]}
  goes: {nodes: all, when: node.labels.extra is defined, settle: 0s, run: 'true', undo: 'true', services: [nginx]}",
    )
    .ok();
    lab.enrol(1, "role=test");
    lab.await_runs("app", &["deploy succeeded", "scale succeeded"]);
    lab.run("status app").says("goes should leave n1");
    assert!(lab.holds(1, "systemctl is-active nginx"));
}
