//! Whether time and memory grow faster than a stack, or than its history.

use std::fs;

use lab::cluster::Cluster;

use crate::measure::{in_proc, median, memory, operate, row, seconds};

const HEAD: &str = "name: big\ngroups: {all: {select: {}}}\nsteps:\n";

fn peaks(cluster: &Cluster) -> anyhow::Result<String> {
    let peak = |machine, unit| anyhow::Ok(memory(&in_proc(machine, unit, "cat status")?, "VmHWM")? / 1024.0);
    Ok(format!(
        "peaks: controller {:.0} MiB, agent {:.0} MiB",
        peak(&cluster.controller, "stoker-controller")?,
        peak(&cluster.nodes[0], "stoker-agent")?
    ))
}

/// `boot` gives a new lab of one node, so that each peak is its own.
pub fn run(boot: impl Fn() -> anyhow::Result<Cluster>) -> anyhow::Result<()> {
    let file = |number: usize| format!("/srv/big/{number}: {{content: '{{{{ node.name }}}} {number}'}}");
    for (steps, files) in [(50, 1), (500, 1), (1, 200), (1, 2000)] {
        let step = |step| {
            format!(
                "  s{step}: {{nodes: all, files: {{{}}}}}\n",
                Vec::from_iter((step * files..).take(files).map(file)).join(", ")
            )
        };
        let cluster = boot()?;
        fs::write(
            cluster.site.folder().join("stack.yaml"),
            String::from_iter([HEAD.into()].into_iter().chain((0..steps).map(step))),
        )?;
        let first = operate(&cluster, "deploy .", &format!("{steps} changed"))?;
        cluster.nodes[0].sh(&format!("test $(cat /srv/big/* | grep -o n1 | wc -l) = {}", steps * files))?;
        let unchanged = median(3, || operate(&cluster, "deploy .", &format!("{steps} unchanged")))?;
        row(
            &format!("{steps} × {files}, in steps × files"),
            format_args!("first {}, unchanged {}; {}", seconds(first), seconds(unchanged), peaks(&cluster)?),
        );
    }

    let cluster = boot()?;
    let deploy = |revision: usize| {
        fs::write(
            cluster.site.folder().join("stack.yaml"),
            format!("{HEAD}  s: {{nodes: all, files: {{{}}}}}", file(revision)),
        )?;
        operate(&cluster, "deploy .", &format!("revision {revision} succeeded"))
    };
    let mut revisions = 1..;
    for length in [100, 900] {
        let mut next = || deploy(revisions.next().unwrap_or_default());
        (12..length).try_for_each(|_| next().map(drop))?;
        let deployed = median(11, next)?;
        let listed = median(5, || operate(&cluster, "history big", "succeeded"))?;
        let figures = format!("a deploy {}, `history` {}; {}", seconds(deployed), seconds(listed), peaks(&cluster)?);
        row(&format!("a history of {} revisions", revisions.start - 1), figures);
    }
    rotations(&boot()?)
}

/// Each deploy has a new secret of the size of a private key, and a log to mask it in.
fn rotations(cluster: &Cluster) -> anyhow::Result<()> {
    let step = "  s: {nodes: all, env: {KEY: '{{ params.key }}'}, run: 'echo \"key=$KEY\"'}";
    fs::write(cluster.site.folder().join("stack.yaml"), format!("{HEAD}{step}\nparams: {{key: {{secret: true}}}}"))?;
    let mut rotations = 1..;
    for length in [100, 900] {
        let mut rotate = || {
            let key = String::from_iter(std::iter::repeat_with(fastrand::alphanumeric).take(1700));
            let revision = rotations.next().unwrap_or_default();
            operate(cluster, &format!("deploy . -p key={key}"), &format!("revision {revision} succeeded"))
        };
        (12..length).try_for_each(|_| rotate().map(drop))?;
        let deployed = median(11, rotate)?;
        operate(cluster, "logs big", "key=***")?;
        let figures = format!("a deploy {}; {}", seconds(deployed), peaks(cluster)?);
        row(&format!("{} rotations of a secret", rotations.start - 1), figures);
    }
    Ok(())
}
