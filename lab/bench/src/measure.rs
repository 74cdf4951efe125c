//! Times, memory, and how they are printed.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use lab::cluster::Cluster;
use lab::command;
use lab::machine::Machine;

pub fn timed(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<Duration> {
    let began = Instant::now();
    work().map(|()| began.elapsed())
}

/// Of so many rounds, after one that does not count.
pub fn median(rounds: usize, mut round: impl FnMut() -> anyhow::Result<Duration>) -> anyhow::Result<Duration> {
    let mut times = (0..=rounds).map(|_| round()).collect::<anyhow::Result<Vec<_>>>()?.split_off(1);
    times.sort();
    Ok(times[rounds / 2])
}

/// How long the command takes. Its standard output must hold `says`.
pub fn time(command: &mut Command, says: &str) -> anyhow::Result<Duration> {
    timed(|| {
        let output = command::output(command.stdin(Stdio::null()))?;
        ensure!(output.contains(says), "{command:?} did not say {says:?}:\n{output}");
        Ok(())
    })
}

/// Runs `controller` in the lab's folder. The arguments hold no spaces.
pub fn operate(cluster: &Cluster, arguments: &str, says: &str) -> anyhow::Result<Duration> {
    time(cluster.operator().args(arguments.split(' ')).current_dir(cluster.site.folder()), says)
}

/// Runs a script under `sh -e` on all of the machines at once, and gives how long that took.
pub fn on_all(machines: &[Machine], script: &str) -> anyhow::Result<Duration> {
    let commands =
        machines.iter().map(|machine| machine.command(&["sh", "-ec", script])).collect::<anyhow::Result<Vec<_>>>()?;
    timed(|| {
        let children = commands
            .into_iter()
            .map(|mut command| command.stdin(Stdio::null()).spawn())
            .collect::<Result<Vec<_>, _>>()?;
        let statuses = children.into_iter().map(|mut child| child.wait()).collect::<Result<Vec<_>, _>>()?;
        ensure!(statuses.iter().all(|status| status.success()), "this failed on a node: {script}");
        Ok(())
    })
}

/// A field of `/proc/PID/status`, in KiB.
pub fn memory(status: &str, field: &str) -> anyhow::Result<f64> {
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
        .with_context(|| format!("no {field} in {status}"))?;
    Ok(line.trim().trim_end_matches(" kB").parse()?)
}

/// Runs a script in the `/proc` folder of a unit's main process.
pub fn in_proc(machine: &Machine, unit: &str, script: &str) -> anyhow::Result<String> {
    machine.sh(&format!("cd /proc/$(systemctl show --value --property MainPID {unit}); {script}"))
}

pub fn seconds(time: Duration) -> String {
    format!("{:.3} s", time.as_secs_f64())
}

pub fn row(what: &str, figures: impl std::fmt::Display) {
    println!("{what:<58} {figures}");
}
