//! Replacing the authority, a node's key and the storage key.

use std::fs;

use crate::controllers::only_at;
use crate::harness::{GATED, Lab, until};

const AGENT: &str = "/var/lib/stoker-agent";
const CONTROLLER: &str = "/var/lib/stoker-controller";

/// Each as its kind and its name.
fn on_old_authority(lab: &Lab) -> Vec<String> {
    let status = lab.run("authority status --json").ok().json();
    let holders = status["on_old_authority"].as_array().unwrap().iter();
    holders.map(|holder| format!("{} {}", holder["kind"], holder["name"]).replace('"', "")).collect()
}

fn revoke_tokens(lab: &Lab) {
    for token in lab.run("token list --json").json().as_array().unwrap() {
        lab.run(&format!("token revoke {}", token["id"].as_str().unwrap())).ok();
    }
}

fn authorities_on(lab: &Lab, node: usize) -> usize {
    let identity: serde_json::Value =
        serde_json::from_str(&lab.sh(node, &format!("cat {AGENT}/identity.json"))).unwrap();
    identity["authority"].as_str().unwrap().matches("BEGIN").count()
}

#[test]
fn the_authority_is_replaced_during_a_run_and_whoever_was_away_catches_up_or_is_locked_out() {
    let lab = Lab::unenrolled(4);
    lab.cluster.enrol(&lab.cluster.nodes[..1], &["role=busy"]).unwrap();
    lab.cluster.enrol(&lab.cluster.nodes[1..3], &["role=away"]).unwrap();
    for operator in ["vera", "ci"] {
        lab.add_operator(operator, "--role viewer");
    }
    lab.shell("cp vera.toml stale.toml").ok();
    [2, 3].into_iter().for_each(|node| lab.stop_agent(node));
    lab.file("stack.yaml", format!("name: app\ngroups: {{all: {{select: {{role: busy}}}}}}\nsteps: {{{GATED}}}"));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    let old_key = lab.on_controller(&format!("tail -n 2 {CONTROLLER}/authority.pem | head -n 1"));

    lab.cluster.enrol(&lab.cluster.nodes[..1], &["role=busy"]).unwrap();
    lab.run("authority retire").exits(2).says("there is no old authority");
    lab.run_as("vera", "authority rotate").exits(1).says("vera is a viewer");
    lab.run("authority rotate").ok().says("n2").says("it is offline").says("revoke this one").never_says("n1");
    lab.run("authority rotate").exits(2).says("under way");
    lab.sh(1, "touch /go");
    deploy.wait().ok();
    lab.run("events").never_says("n1 is offline");
    revoke_tokens(&lab);
    let token = lab.cluster.token(&[]).unwrap();
    lab.on_controller("systemctl restart stoker-controller");
    let in_ci = "unset STOKER_CONFIG; STOKER_CONFIG_TEXT=$(cat ci.toml) controller nodes";
    lab.shell(in_ci).ok().says("it is in $STOKER_CONFIG_TEXT, so put a new one there");
    assert_eq!(on_old_authority(&lab), ["operator ci", "operator vera", "node n2", "node n3"]);

    let metrics =
        |file: &str| lab.shell(&format!("curl -fsS --cacert {file} --cert {file} https://10.77.0.2:7470/metrics"));
    metrics("stale.toml").ok();
    lab.run_as("vera", "nodes").ok();
    metrics("vera.toml").ok();
    lab.sh(2, &format!("mkdir {AGENT}/identity.json.new; systemctl start stoker-agent"));
    lab.await_that(2, "journalctl -u stoker-agent | grep 'cannot update'");
    lab.sh(2, &format!("rmdir {AGENT}/identity.json.new"));
    until("n2 to move", || on_old_authority(&lab) == ["operator ci", "node n3"]);
    lab.run("authority retire").exits(2).says("that would lock out ci, n3");
    let following = lab.spawn({
        let mut grpcurl = lab.cluster.site.in_hub(&lab::conda::CLIENTS.prefix().join("bin/grpcurl"));
        grpcurl.args(["-cacert", "ci.toml", "-cert", "ci.toml", "-key", "ci.toml", "-d", r#"{"follow": true}"#]);
        grpcurl.args(["10.77.0.2:7470", "stoker.v1.Operator/Events"]).current_dir(lab.folder());
        grpcurl
    });
    following.await_text("run.ended");
    lab.run("authority retire --force").ok().says("there is no other");

    following.wait().says("has been retired");
    lab.run("events --audit").says("authority retire").says("without ci, n3");
    lab.run_as("ci", "nodes").exits(1).says("has been retired");
    // It trusts the new authority, and shows the old one's certificate.
    lab.shell("! curl -sS --cacert vera.toml --cert stale.toml https://10.77.0.2:7470/metrics").ok();
    metrics("vera.toml").ok();
    lab.run_as("vera", "nodes").ok();
    assert_eq!(fs::read_to_string(lab.folder().join("vera.toml")).unwrap().matches("BEGIN CERTIFICATE").count(), 2);
    until("the nodes to drop the old authority", || [1, 2].map(|node| authorities_on(&lab, node)) == [1, 1]);
    assert!(!lab.on_controller(&format!("cat {CONTROLLER}/authority.pem")).contains(&old_key));

    lab.sh(4, &format!("stoker-agent join {token}"));
    lab.sh(3, "systemctl start stoker-agent");
    lab.await_agent(3, "--new-authority");
    let token = lab.cluster.token(&[]).unwrap();
    lab.try_on(lab.node(3), &format!("stoker-agent join {token}")).exits(1).says("--new-authority");
    lab.sh(3, &format!("stoker-agent join {token} --new-authority"));
    lab.run("backup saved --unencrypted").ok();
    let saved = lab.cluster.controller.copy(&lab.folder().join("saved"), "/root").unwrap();
    lab.on_controller(&format!(
        "systemctl stop stoker-controller; controller restore {saved}; systemctl start stoker-controller"
    ));
    assert_eq!(lab.run("exec --all -- hostname").ok().stdout.lines().count(), 4);
}

#[test]
fn controllers_on_postgresql_move_to_a_new_authority_and_a_new_storage_key_even_one_that_was_stopped() {
    let mut lab = Lab::unenrolled(3);
    lab.cluster.share().unwrap();
    lab.cluster.add_controller().unwrap();
    let [relaying, stopped] = &lab.cluster.others[..] else { panic!("there are three controllers") };
    stopped.sh("systemctl stop stoker-controller").unwrap();
    lab.cluster.enrol(&lab.cluster.nodes, &[]).unwrap();
    lab.file("data", vec![7; 1 << 20]);
    lab.deploy("steps: {a: {nodes: all, files: {/data: {source: data}}}}").ok();
    revoke_tokens(&lab);

    only_at(&lab, "relayed", relaying);
    lab.run_as("relayed", "authority rotate").ok().says("All have moved");
    lab.run_as("relayed", "authority retire").ok();
    lab.run_as("relayed", "exec --all -- true").ok();
    lab.run("events").never_says("offline");
    stopped.sh("systemctl start stoker-controller; controller exec --all -- true").unwrap();
    let files = |name: &str| {
        Vec::from_iter(lab.cluster.controllers().map(|it| it.sh(&format!("cat {CONTROLLER}/{name}")).unwrap()))
    };
    until("each to have the new authority", || files("authority.pem").windows(2).all(|pair| pair[0] == pair[1]));

    lab.on_controller("systemctl stop stoker-controller");
    lab.try_on(&lab.cluster.controller, "controller storage-key rotate").exits(1).says("stop every controller");
    lab.cluster.others.iter().for_each(|other| drop(other.sh("systemctl stop stoker-controller").unwrap()));
    lab.on_controller("controller storage-key rotate; systemctl start stoker-controller");
    lab.try_on(relaying, "controller serve").exits(1).says("other keys");
    relaying.write(&format!("{CONTROLLER}/storage.key"), files("storage.key")[0].as_bytes()).unwrap();
    relaying.sh(&format!("chown stoker: {CONTROLLER}/*; systemctl start stoker-controller")).unwrap();
    lab.sh(1, &format!("rm /data {AGENT}/blobs/*"));
    lab.run_as("relayed", "deploy .").ok().says("1 changed").never_says("sending");
}

#[test]
fn a_node_replaces_its_key_and_the_old_one_is_refused() {
    let lab = Lab::new(1);
    lab.deploy("steps: {a: {nodes: all, once: true, run: 'echo ran >>/runs'}}").ok();
    lab.sh(1, &format!("mkdir /old; cp {AGENT}/key.pem {AGENT}/identity.json /old"));
    let with_old_key = || lab.try_on(lab.node(1), "stoker-agent --state-dir /old download 9.9");
    with_old_key().says("the controller has no deb");

    lab.run("exec --all -- stoker-agent rotate-key").ok().says("the controller refuses the old one");
    assert!(lab.holds(1, &format!("! cmp /old/key.pem {AGENT}/key.pem && ! grep PRIVATE {AGENT}/identity.json")));
    lab.on_controller("systemctl restart stoker-controller");
    with_old_key().says("not enrolled with this key");
    lab.run("deploy .").ok().says("1 unchanged");

    // The controller has stored a new key that the node then fails to keep.
    lab.try_on(lab.node(1), &format!("mkdir {AGENT}/identity.json.new; stoker-agent rotate-key"))
        .exits(1)
        .says("cannot write");
    // The node keeps the next one, and is cut short before the key is in its file.
    lab.try_on(lab.node(1), &format!("mv {AGENT}/identity.json.new {AGENT}/key.pem.new; stoker-agent rotate-key"))
        .exits(1);
    lab.sh(
        1,
        &format!("rmdir {AGENT}/key.pem.new; grep PRIVATE {AGENT}/identity.json; systemctl restart stoker-agent"),
    );
    lab.run("exec --all -- stoker-agent rotate-key").ok();
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");
}

#[test]
fn the_storage_key_is_replaced_and_all_that_was_stored_is_still_there() {
    let lab = Lab::new(1);
    lab.file("data", vec![7; 1 << 20]);
    lab.stack("params: {key: {secret: true}}\nsteps: {a: {nodes: all, files: {/data: {source: data}}, env: {K: '{{ params.key }}'}, run: 'echo key=$K'}}");
    lab.run("deploy . -p key=first-secret").ok();
    lab.file("data", "second");
    lab.run("deploy . -p key=second-secret").ok();
    let rotate = || lab.try_on(&lab.cluster.controller, "controller storage-key rotate");
    rotate().exits(1).says("stop it first");
    lab.on_controller(&format!("systemctl stop stoker-controller; cp -p {CONTROLLER}/storage.key /old.key"));
    rotate().ok();

    // As if it had been cut short after the commit.
    lab.on_controller(&format!(
        "cd {CONTROLLER}; cmp -s storage.key /old.key && exit 1; mv storage.key storage.key.next; cp -p /old.key storage.key"
    ));
    lab.try_on(&lab.cluster.controller, "controller serve").exits(1).says("was cut short");
    rotate().ok();
    lab.on_controller("systemctl start stoker-controller");
    lab.run("logs app").ok().says("key=***");
    lab.sh(1, &format!("rm {AGENT}/blobs/*"));
    lab.run("rollback app").ok();
    assert_eq!(lab.sh(1, "wc -c </data"), "1048576\n");
    lab.run("exec --all -- echo second-secret").ok().never_says("second-secret");
    lab.run("backup saved --unencrypted").ok();

    // As if it had been cut short before the commit, and then met a damaged record.
    lab.on_controller(&format!("systemctl stop stoker-controller; cp /old.key {CONTROLLER}/storage.key.next"));
    let damage = "import sqlite3; db = sqlite3.connect('stoker.db'); db.execute('UPDATE log_chunks SET data = zeroblob(40)'); db.commit(); db.close()";
    lab.on_controller(&format!("cd {CONTROLLER}; python3 -c \"{damage}\""));
    rotate().exits(1).says("damaged");
    lab.on_controller("systemctl start stoker-controller");

    lab.on_controller(&format!("systemctl stop stoker-controller; cp -p /old.key {CONTROLLER}/storage.key"));
    lab.try_on(&lab.cluster.controller, "controller serve").exits(1).says("storage.key is not this database's");
    rotate().exits(1).says("storage.key is not this database's");
    assert!(!lab.on_controller(&format!("ls {CONTROLLER}")).contains("next"));
}
