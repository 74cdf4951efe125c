//! Renewal, removal, and clones of a node.

use std::fs;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{GATED, Lab, until};

const STATE: &str = "/var/lib/stoker-agent";
const LIFETIME: Duration = Duration::from_secs(12);

/// Returns once every certificate that there is now has expired.
fn outlive_certificates(mut meanwhile: impl FnMut()) {
    let from = Instant::now();
    until("the certificates to expire", || {
        meanwhile();
        from.elapsed() > LIFETIME + Duration::from_secs(1)
    });
}

#[test]
fn certificates_are_renewed_during_a_run_and_a_node_that_was_off_too_long_returns_unless_it_was_removed() {
    let lab = Lab::unenrolled(3);
    let serve = "/usr/bin/controller serve --state-dir /var/lib/stoker-controller";
    lab.cluster
        .reconfigure(&format!("ExecStart=\nExecStart={serve} --certificate-lifetime {}s", LIFETIME.as_secs()))
        .unwrap();
    lab.cluster.enrol(&lab.cluster.nodes[..1], &["role=busy"]).unwrap();
    lab.cluster.enrol(&lab.cluster.nodes[1..], &[]).unwrap();
    [2, 3].into_iter().for_each(|node| lab.stop_agent(node));
    lab.run("node remove n3").ok();
    lab.on_controller("rm /var/lib/stoker-controller/admin.toml; systemctl restart stoker-controller");
    let admin = fs::read_to_string(lab.cluster.admin_file()).unwrap();
    ["used.toml", "idle.toml"].into_iter().for_each(|name| lab.file(name, &admin));

    lab.file("stack.yaml", format!("name: app\ngroups: {{all: {{select: {{role: busy}}}}}}\nsteps: {{{GATED}}}"));
    let deploy = lab.start("--config used.toml deploy .");
    lab.await_that(1, "test -e /runs");
    let identity = |node| lab.sh(node, &format!("cat {STATE}/identity.json"));
    let streams = || lab.sh(1, "ss -Htn state established dport 7470 | tr -s ' ' | cut -d' ' -f3");
    let first = identity(1);
    let off = identity(2);
    let stream = streams();
    // Each command verifies the server's certificate too.
    outlive_certificates(|| drop(lab.run("--config used.toml nodes").ok()));
    assert!(identity(1) != first && streams() == stream);
    lab.sh(1, "touch /go");
    deploy.wait().ok().never_says("waiting for the controller");
    lab.run("--config idle.toml nodes").exits(1).says("the certificate of admin expired on");

    [2, 3].iter().for_each(|node| drop(lab.sh(*node, "systemctl start stoker-agent")));
    lab.await_agent(3, "n3 is not enrolled with this key");
    lab.cluster.await_state(lab.node(2), "online").unwrap();
    until("n2 to have a new certificate", || identity(2) != off);
    lab.run("exec --all -- true").ok();
}

#[test]
fn removing_a_node_cuts_it_off_and_a_machine_that_takes_its_name_inherits_nothing() {
    let lab = Lab::unenrolled(3);
    lab.cluster.enrol(&lab.cluster.nodes[..2], &[]).unwrap();
    let steps = "steps: {first: {nodes: all, once: true, run: 'echo set up; echo ran >>/once', undo: 'touch /undone'}";
    lab.deploy(&format!("{steps}}}")).ok();

    // The node is hanging on to a run, and says nothing.
    lab.sh(1, "kill -STOP $(systemctl show --value --property MainPID stoker-agent)");
    lab.stack(&format!("{steps}, second: {{nodes: all, run: 'touch /second'}}}}"));
    let deploy = lab.start("deploy .");
    deploy.await_text("second on n2: changed");
    lab.run("node remove n1").ok();
    deploy.wait().ok().says("n1: the node was removed");
    lab.sh(1, "kill -CONT $(systemctl show --value --property MainPID stoker-agent)");
    lab.await_agent(1, "n1 is not enrolled with this key");
    assert!(lab.holds(1, "journalctl -u stoker-agent | grep -q 'not connected: this node has been removed'"));
    lab.run("node remove n1").exits(2).says("there is no node n1");
    lab.try_on(lab.node(1), "stoker-agent download 1.0.0").exits(1).says("not enrolled with this key");

    lab.sh(3, &format!("stoker-agent join {} --name n1", lab.cluster.token(&["role=new"]).unwrap()));
    assert_eq!(lab.run("status app --json").json()["nodes"].as_array().unwrap().len(), 1);
    assert_eq!(lab.run("logs app --node n1").ok().stdout, "");
    lab.run("deploy .").ok().says("2 changed, 2 unchanged");
    assert_eq!(lab.sh(3, "cat /once; test ! -e /undone"), "ran\n");
    assert!(!lab.holds(1, "test -e /second"));
}

/// Gives node 2 the state of node 1.
fn copy_state(lab: &Lab, also: &str) {
    lab.sh(1, &format!("tar -C / -cf /copy.tar {STATE} {also}"));
    lab.node(2).copy(&lab.node(1).on_disk("/copy.tar"), "/tmp").unwrap();
    lab.sh(2, "systemctl stop stoker-agent; tar -C / -xf /tmp/copy.tar; systemctl start stoker-agent");
}

fn assert_copy_gets_no_work(lab: &Lab) {
    until("the copy to be flagged", || lab.run("nodes --json").json()[0]["copies"] == json!(["10.77.0.12"]));
    lab.run("nodes").ok().says("n1: a clone of it dials from 10.77.0.12");
    lab.stop_agent(1);
    lab.sh(2, "systemctl restart stoker-agent");
    lab.await_agent(2, "gets no work");
    lab.run("exec --all --skip-offline -- touch /worked").ok().says("the node is offline");
    lab.sh(1, "systemctl start stoker-agent");
    assert_eq!(lab.run("exec --all -- hostname").ok().stdout, "n1 | n1\n");
}

#[test]
fn a_copy_of_a_nodes_state_gets_no_work_and_becomes_a_node_of_its_own_by_joining() {
    let lab = Lab::unenrolled(2);
    lab.cluster.enrol(&lab.cluster.nodes[..1], &[]).unwrap();
    copy_state(&lab, "");
    assert_copy_gets_no_work(&lab);
    lab.cluster.enrol(&lab.cluster.nodes[1..], &[]).unwrap();
    let both = lab.run("exec --all -- hostname").ok().says("n1 | n1").says("n2 | n2");
    assert_eq!(both.stdout.lines().count(), 2);
}

#[test]
fn a_copy_with_the_machines_id_too_is_known_by_running_beside_it_and_cannot_make_it_leave() {
    let lab = Lab::unenrolled(2);
    lab.cluster.enrol(&lab.cluster.nodes[..1], &[]).unwrap();
    copy_state(&lab, "/etc/machine-id");
    lab.await_agent(2, "this machine has a copy of the state of n1, and gets no work");
    lab.on_controller("systemctl restart stoker-controller");
    assert_copy_gets_no_work(&lab);
    lab.sh(2, "stoker-agent leave");
    lab.run("exec --all -- true").ok();
}

#[test]
fn a_copy_that_has_slipped_in_while_the_node_was_away_gives_way_when_it_returns() {
    let lab = Lab::unenrolled(2);
    lab.cluster.enrol(&lab.cluster.nodes[..1], &[]).unwrap();
    lab.stop_agent(1);
    copy_state(&lab, "/etc/machine-id");
    lab.await_agent(2, "connected to");
    lab.sh(1, "systemctl start stoker-agent");
    lab.await_agent(2, "gets no work");
    assert_copy_gets_no_work(&lab);
}

#[test]
fn a_node_whose_disk_has_moved_to_other_hardware_takes_its_own_place_with_a_token() {
    let lab = Lab::new(1);
    lab.deploy("steps: {a: {nodes: all, once: true, run: 'echo ran >>/runs'}}").ok();
    lab.sh(1, "systemd-id128 new >/etc/machine-id; systemctl restart stoker-agent");
    lab.await_agent(1, "gets no work");
    let join = format!("stoker-agent join {}", lab.cluster.token(&[]).unwrap());
    lab.try_on(lab.node(1), &join).exits(1).says("pass `--name n1` if it takes that machine's place");
    lab.sh(1, &format!("{join} --name n1"));
    assert_eq!(lab.run("status app --json").json()["nodes"][0]["steps"][0]["name"], "a");
    lab.run("deploy .").ok().says("1 unchanged");
}
