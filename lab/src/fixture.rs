//! `cargo lab fixture`: the state of a controller and a node in the middle of a run, as this version stores it.

use std::fs;
use std::path::Path;

use anyhow::Context;

use crate::cluster::Cluster;
use crate::command::{self, until};
use crate::machine::Machine;

const STACK: &str = r#"name: app
params: {version: {}, password: {secret: true}}
groups: {all: {select: {role: web}, count: 1}}
steps:
  first:
    nodes: all
    once: true
    env: {PASSWORD: "{{ params.password }}"}
    run: echo first >>/srv/runs; echo "made with $PASSWORD"; echo 42 >"$STOKER_OUTPUTS/answer"
    undo: echo undone >>/srv/runs
    outputs: [answer]
  serve:
    nodes: all
    files:
      /srv/app/data: {source: data}
      /srv/app/version: {content: "{{ params.version }}"}
      /srv/shared: {block: added}
    services: {app: {exec: [sleep, infinity]}}
    settle: 0s
  last:
    nodes: all
    env: {VERSION: "{{ params.version }}"}
    run: echo "last $VERSION" >>/srv/runs; until [ -e /srv/go ]; do sleep 0.05; done; echo finished
outputs: {answer: "{{ steps.first.outputs.answer[0] }}", password: "{{ params.password }}"}
"#;

/// Revision 1 has succeeded. Revision 2 has had its last script end on the node while the controller was down.
pub fn record(folder: &Path, programs: &Path) -> anyhow::Result<()> {
    fs::create_dir(folder)
        .with_context(|| format!("cannot make {}; a fixture is never recorded again", folder.display()))?;
    fs::write(folder.join("stack.yaml"), STACK)?;
    fs::write(folder.join("data"), "from a source file\n")?;
    let cluster = Cluster::boot(&format!("fixture-{}", std::process::id()), 1, programs)?;
    cluster.enrol(&cluster.nodes, &["role=web"])?;
    let node = &cluster.nodes[0];
    let operate = |arguments: &str| command::output(cluster.operator().args(arguments.split(' ')).current_dir(folder));
    let await_that = |script| until(script, || node.sh(script).ok());

    cluster.controller.write("/etc/feed.json", br#"{"colour": "teal"}"#)?;
    let kept = [
        ("operator add vera --role viewer --select role=web", "operator list", "vera"),
        ("feed add colours /etc/feed.json", "feed show colours", "teal"),
        ("webhook add hook http://127.0.0.1:1/ --event node.removed", "webhook list", "node.removed"),
        ("node label n1 rack=7 --yes", "events --audit", "node label n1: rack=7"),
    ];
    kept.iter().try_for_each(|(making, ..)| operate(making).map(drop))?;
    // Each line has a command, and what it must still say.
    fs::write(
        folder.join("answers"),
        String::from_iter(kept.map(|(_, asking, answer)| format!("{asking}\t{answer}\n"))),
    )?;
    node.sh("echo original >/srv/shared; touch /srv/go")?;
    operate("deploy . -p version=1 -p password=not-a-real-one")?;
    node.sh("rm /srv/go")?;
    operate("deploy . -p version=2 --reuse-params --detach")?;
    await_that("grep 'last 2' /srv/runs")?;
    operate("backup backup --unencrypted")?;
    cluster.controller.sh("systemctl stop stoker-controller")?;
    node.sh("touch /srv/go")?;
    await_that("ls /var/lib/stoker-agent/attempts/*/result")?;
    node.sh("systemctl stop stoker-agent")?;

    let pack = |machine: &Machine, name: &str, paths: &str| {
        machine.sh(&format!("cd /; tar -czf /fixture.tar.gz {paths}"))?;
        anyhow::Ok(fs::copy(machine.on_disk("/fixture.tar.gz"), folder.join(name)).map(drop)?)
    };
    pack(&cluster.controller, "controller.tar.gz", "var/lib/stoker-controller")?;
    let units = "etc/systemd/system/app.service etc/systemd/system/multi-user.target.wants/app.service";
    pack(node, "node.tar.gz", &format!("var/lib/stoker-agent etc/machine-id srv {units}"))
}
