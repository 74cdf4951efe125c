//! What an agent costs its node while it watches the job, and whether that grows with its runs.

use std::time::Duration;

use crate::job;
use crate::measure::{in_proc, memory, operate, row};
use lab::cluster::Cluster;

const WATCHED: Duration = Duration::from_secs(60);

pub fn run(cluster: &Cluster) -> anyhow::Result<()> {
    let of_agent = |script| in_proc(&cluster.nodes[0], "stoker-agent", script);
    let resident = || {
        let status = of_agent("cat status")?;
        anyhow::Ok(format!(
            "{:.1} MiB resident, {:.2} MiB of it not from its program's file",
            memory(&status, "VmRSS")? / 1024.0,
            memory(&status, "RssAnon")? / 1024.0
        ))
    };
    let nanoseconds = || {
        of_agent("cut -d' ' -f1 task/*/schedstat")?
            .lines()
            .map(|time| Ok(time.parse::<f64>()?))
            .sum::<anyhow::Result<f64>>()
    };
    job::write_files(cluster)?;
    operate(cluster, "deploy .", "4 changed")?;
    std::thread::sleep(Duration::from_secs(15));
    let before = nanoseconds()?;
    std::thread::sleep(WATCHED);
    let share = (nanoseconds()? - before) / WATCHED.as_nanos() as f64;
    row("an idle agent", format_args!("{:.3}% of a core; {}", share * 100.0, resident()?));

    for run in 1..=1100 {
        std::fs::write(cluster.site.folder().join("proxy"), run.to_string())?;
        operate(cluster, "deploy .", "1 changed")?;
        if run % 1000 == 100 {
            row(&format!("  after {run} runs that each change a file"), resident()?);
        }
    }
    Ok(())
}
