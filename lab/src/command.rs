//! Runs the host's programs.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

/// Gives the command's standard output, or an error with all that it printed.
pub fn output(command: &mut Command) -> anyhow::Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} ended with {}\n{stdout}{stderr}", output.status);
    Ok(stdout.into())
}

/// Runs the command on this terminal.
pub fn show(command: &mut Command) -> anyhow::Result<()> {
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(status.success(), "a command ended with {status}");
    Ok(())
}

pub fn ip(arguments: &str) -> anyhow::Result<()> {
    output(Command::new("ip").args(arguments.split(' ')).stdin(Stdio::null())).map(drop)
}

/// The variable that multiplies the limit of [`until`], for machines that are emulated.
pub const SLOWDOWN: &str = "STOKER_LAB_SLOWDOWN";

/// Waits until `look` gives something. The limit is generous: it turns a hang into an error, and measures nothing.
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> anyhow::Result<T> {
    let started = Instant::now();
    let slowdown = std::env::var(SLOWDOWN).map_or(Ok(1), |factor| factor.parse())?;
    while started.elapsed() < Duration::from_secs(120) * slowdown {
        if let Some(found) = look() {
            return Ok(found);
        }
        std::thread::sleep(Duration::from_millis(50).max(started.elapsed() / 20));
    }
    bail!("gave up waiting for {what}")
}
