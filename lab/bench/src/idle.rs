//! What an agent costs its node while it watches its steps, and whether that grows with its runs.

use std::time::Duration;

use lab::cluster::Cluster;
use lab::command;

use crate::measure::{in_proc, memory, operate, row, seconds, timed};
use crate::{job, tree};

const WATCHED: Duration = Duration::from_secs(60);
const STACKS: usize = 200;

fn resident(cluster: &Cluster) -> anyhow::Result<String> {
    let status = in_proc(&cluster.nodes[0], "stoker-agent", "cat status")?;
    Ok(format!(
        "{:.1} MiB resident, {:.2} MiB of it not from its program's file",
        memory(&status, "VmRSS")? / 1024.0,
        memory(&status, "RssAnon")? / 1024.0
    ))
}

/// The time is by the process's own clock, so threads that have ended count too.
fn watch(cluster: &Cluster, what: &str) -> anyhow::Result<()> {
    let pid = cluster.nodes[0].sh("systemctl show --value --property MainPID stoker-agent")?;
    let clock = format!("python3 -c 'import time; print(time.clock_gettime((~{} << 3) | 2))'", pid.trim());
    let used = || anyhow::Ok(cluster.nodes[0].sh(&clock)?.trim().parse::<f64>()?);
    std::thread::sleep(Duration::from_secs(15));
    let before = used()?;
    std::thread::sleep(WATCHED);
    let share = (used()? - before) / WATCHED.as_secs_f64();
    row(what, format_args!("{:.3}% of a core; {}", share * 100.0, resident(cluster)?));
    Ok(())
}

/// `boot` gives a new lab of one node.
pub fn run(boot: impl Fn() -> anyhow::Result<Cluster>) -> anyhow::Result<()> {
    with_many_files(&boot()?)?;
    with_many_checks(&boot()?)?;
    with_the_job(&boot()?)
}

fn with_many_files(cluster: &Cluster) -> anyhow::Result<()> {
    tree::write_files(cluster)?;
    operate(cluster, "deploy tree.yaml", "1 changed")?;
    watch(cluster, &format!("an idle agent with {} files", tree::FILES))?;
    cluster.nodes[0].sh("echo >>/srv/tree/7/47")?;
    let has_drifted = || operate(cluster, "status tree", "/srv/tree/7/47 was changed").ok();
    row("  a changed file is reported after", seconds(timed(|| command::until("the drift", has_drifted).map(drop))?));
    Ok(())
}

fn with_many_checks(cluster: &Cluster) -> anyhow::Result<()> {
    cluster.nodes[0].sh("systemctl start nginx")?;
    for number in 0..STACKS {
        let check = if number % 2 == 0 { "tcp: '127.0.0.1:80'" } else { "http: 'http://127.0.0.1/'" };
        let step = format!("{{nodes: all, files: {{/srv/{number}: {{content: a}}}}, check: {{{check}}}}}");
        let stack = format!("name: s{number}\ngroups: {{all: {{select: {{}}}}}}\nsteps: {{site: {step}}}");
        std::fs::write(cluster.site.folder().join("stack.yaml"), stack)?;
        operate(cluster, "deploy .", "1 changed")?;
    }
    watch(cluster, &format!("an idle agent with {STACKS} stacks, each with a check"))
}

fn with_the_job(cluster: &Cluster) -> anyhow::Result<()> {
    job::write_files(cluster)?;
    operate(cluster, "deploy .", "4 changed")?;
    watch(cluster, "an idle agent with the job")?;

    for run in 1..=1100 {
        std::fs::write(cluster.site.folder().join("proxy"), run.to_string())?;
        operate(cluster, "deploy .", "1 changed")?;
        if run % 1000 == 100 {
            row(&format!("  after {run} runs that each change a file"), resident(cluster)?);
        }
    }
    Ok(())
}
