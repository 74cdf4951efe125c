//! What earlier versions stored. `cargo lab fixture` records a folder in `fixtures`, and none is ever changed.

use std::fs;
use std::path::{Path, PathBuf};

use lab::machine::Machine;
use serde_json::json;

use crate::harness::Lab;

/// Each fixture, with its node in place and its controller stopped.
fn fixtures() -> impl Iterator<Item = (Lab, PathBuf)> {
    let folders: Vec<_> = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")).unwrap().collect();
    assert!(!folders.is_empty());
    folders.into_iter().map(|folder| {
        let lab = Lab::unenrolled(1);
        let folder = folder.unwrap().path();
        for file in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
            lab.file(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
        }
        lab.on_controller("systemctl stop stoker-controller; rm -r /var/lib/stoker-controller/*");
        lab.sh(1, "systemctl stop stoker-agent");
        if let Ok(setup) = fs::read_to_string(folder.join("setup")) {
            lab.sh(1, &setup);
        }
        unpack(lab.node(1), &folder.join("node.tar.gz"));
        lab.sh(1, "systemctl daemon-reload; systemctl start app stoker-agent");
        (lab, folder)
    })
}

fn unpack(machine: &Machine, archive: &Path) {
    machine.sh(&format!("tar -C / -xzf {}", machine.copy(archive, "/tmp").unwrap())).unwrap();
}

/// Every part of the two states is needed for this.
fn carry_on(lab: &Lab, folder: &Path) {
    lab.on_controller("systemctl start stoker-controller");
    lab.run("status app --wait").ok().says("app revision 2 succeeded");
    lab.run("logs app").ok().says("n1 first | made with ***").says("n1 last | finished");
    assert_eq!(lab.run("outputs app --reveal --json").json(), json!({"answer": "42", "password": "not-a-real-one"}));
    assert_eq!(lab.run("token list --json").json()[0]["labels"], json!({"role": "web"}));
    for line in fs::read_to_string(folder.join("answers")).unwrap().lines() {
        let (asking, answer) = line.split_once('\t').unwrap();
        lab.run(asking).ok().says(answer);
    }
    lab.run("deploy . --reuse-params").ok().says("3 unchanged");

    lab.sh(1, "rm /srv/app/data /var/lib/stoker-agent/blobs/*");
    lab.run("rollback app").ok();
    assert_eq!(lab.sh(1, "cat /srv/app/data /srv/app/version"), "from a source file\n1");
    lab.run("destroy app --yes").ok();
    assert_eq!(
        lab.sh(1, "cat /srv/shared /srv/runs; test ! -e /srv/app"),
        "original\nfirst\nlast 1\nlast 2\nlast 1\nundone\n"
    );
}

#[test]
fn a_stored_database_and_a_stored_node_carry_on() {
    for (lab, folder) in fixtures() {
        unpack(&lab.cluster.controller, &folder.join("controller.tar.gz"));
        carry_on(&lab, &folder);
    }
}

#[test]
fn a_stored_backup_can_be_restored() {
    for (lab, folder) in fixtures() {
        lab.on_controller(&format!(
            "controller restore {}",
            lab.cluster.controller.copy(&folder.join("backup"), "/tmp").unwrap()
        ));
        carry_on(&lab, &folder);
    }
}

#[test]
fn a_stored_backup_can_be_restored_into_postgres() {
    for (mut lab, folder) in fixtures() {
        let options = lab.cluster.add_database().unwrap();
        let backup = lab.cluster.controller.copy(&folder.join("backup"), "/tmp").unwrap();
        lab.on_controller(&format!("controller restore {backup} {options}"));
        carry_on(&lab, &folder);
    }
}
