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

/// It has what a node's ledger and a stack's record keep beyond files and services.
const HOST: &str = r#"name: host
params: {key: {secret: true, generate: true}}
groups: {all: {select: {role: web}}}
steps:
  migrate: {nodes: all, once_per: "1", run: echo ran >>/srv/migrations; echo 7 >"$STOKER_OUTPUTS/schema", outputs: [schema]}
  host:
    nodes: all
    users: {keeper: {shell: /bin/dash}}
    files:
      /srv/edited: {lines: [{line: colour=teal, match: ^colour=}]}
      /srv/unpacked: {source: archive.tar, unpack: true}
outputs:
  key: "{{ params.key }}"
  schema: {value: "schema-{{ steps.migrate.outputs.schema[0] }}", share: {}}
"#;

/// Its second revision awaits promotion, while the second node is drained.
const CANARY: &str = r#"name: canary
params: {version: {}}
groups: {all: {select: {}}}
steps:
  note: {nodes: all, files: {/srv/canary: {content: "{{ params.version }} with {{ stacks.host.outputs.schema }}"}}}
"#;

/// Makes what the node's archive cannot hold.
const NODE_SETUP: &str = "useradd --uid 1500 --shell /bin/dash keeper\n";

/// Deploys the two stacks beside `app`. Gives commands, each with what it must say later.
fn record_other_stacks(
    folder: &Path,
    node: &Machine,
    operate: impl Fn(&str) -> anyhow::Result<String>,
) -> anyhow::Result<Vec<(&'static str, String)>> {
    fs::write(folder.join("host.yaml"), HOST)?;
    fs::write(folder.join("canary.yaml"), CANARY)?;
    fs::write(folder.join("setup"), NODE_SETUP)?;
    node.sh("useradd --uid 1500 --shell /bin/sh keeper; echo colour=red >/srv/edited; cd /tmp; echo packed >inner; tar -cf /archive.tar inner")?;
    fs::copy(node.on_disk("/archive.tar"), folder.join("archive.tar"))?;
    for command in
        ["deploy host.yaml", "deploy canary.yaml -p version=1", "deploy canary.yaml -p version=2 --limit n1 --detach"]
    {
        operate(command)?;
    }
    until("the canary", || operate("status canary").ok().filter(|status| status.contains("controller promote")))?;
    operate("node drain n2")?;
    operate("operator add paul --role planner")?;
    let outputs = operate("outputs host --reveal")?;
    let answers = [
        ("operator list", "planner"),
        ("node show n2", "drained"),
        ("deploy host.yaml", "2 unchanged"),
        ("outputs host --reveal", outputs.lines().next().context("the stack has no outputs")?),
        ("status canary", "n1: revision 2, which awaits promotion"),
        ("rollback canary", "succeeded"),
        ("exec --node n1 -- cat /srv/canary", "1 with schema-7"),
        ("node remove n2", "Removed"),
        ("destroy canary --yes", "succeeded"),
        ("destroy host --yes", "succeeded"),
        ("exec --node n1 -- cat /srv/edited", "colour=red"),
        ("exec --node n1 -- getent passwd keeper", "/bin/sh"),
        ("exec --node n1 -- wc -l /srv/migrations", "| 1 "),
        ("exec --node n1 -- test ! -e /srv/unpacked", ""),
    ];
    Ok(answers.map(|(asking, answer)| (asking, answer.into())).into())
}

/// Revision 1 of `app` has succeeded. Revision 2 has had its last script end on the node while the controller was down.
pub fn record(folder: &Path, programs: &Path) -> anyhow::Result<()> {
    fs::create_dir(folder)
        .with_context(|| format!("cannot make {}; a fixture is never recorded again", folder.display()))?;
    fs::write(folder.join("stack.yaml"), STACK)?;
    fs::write(folder.join("data"), "from a source file\n")?;
    let cluster = Cluster::boot(&format!("fixture-{}", std::process::id()), 2, programs)?;
    cluster.enrol(&cluster.nodes[..1], &["role=web"])?;
    cluster.enrol(&cluster.nodes[1..], &["role=other"])?;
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
    let mut answers = Vec::from(kept.map(|(_, asking, answer)| (asking, answer.to_owned())));
    answers.extend(record_other_stacks(folder, node, operate)?);
    // Each line has a command, and what it must still say.
    let lines = answers.iter().map(|(asking, answer)| format!("{asking}\t{answer}\n"));
    fs::write(folder.join("answers"), String::from_iter(lines))?;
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
