//! Tries the check of a step that has been deployed.

use std::fmt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::ensure;
use stoker_model::step::{Probe, Step};
use tokio::time::Instant;

use crate::ledger::StepKey;
use crate::state::StateDir;

/// A node that is not healthy is disrupted without waiting its turn, so one failed try is not enough to say so.
const SECOND_TRY: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct CheckFailure {
    reason: String,
    /// It used up its time.
    pub hangs: bool,
}

impl fmt::Display for CheckFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its check fails: {}", self.reason)
    }
}

impl std::error::Error for CheckFailure {}

/// `limit` is for each try. A check that hangs gets no second one.
pub async fn run(state: &StateDir, key: &StepKey, step: &Step, limit: Duration) -> Result<(), CheckFailure> {
    let attempt = async || {
        let began = Instant::now();
        let tried = once(state, key, step, limit).await;
        tried.map_err(|error| CheckFailure { reason: format!("{error:#}"), hangs: began.elapsed() >= limit })
    };
    match attempt().await {
        Err(failure) if !failure.hangs => {
            tokio::time::sleep(SECOND_TRY).await;
            attempt().await
        }
        first => first,
    }
}

async fn once(state: &StateDir, key: &StepKey, step: &Step, limit: Duration) -> anyhow::Result<()> {
    if !matches!(step.check.as_ref().map(|check| &check.probe), Some(Probe::Run(_))) {
        return crate::probe::network(step, limit).await;
    }
    // In a process of its own, which answers for all that the script starts.
    let limit = humantime::format_duration(limit).to_string();
    let mut probe = tokio::process::Command::new("/proc/self/exe");
    probe
        .arg("--state-dir")
        .arg(state.root())
        .args(["probe", "--", key.stack(), key.step(), &limit])
        .env_remove("NOTIFY_SOCKET");
    let output = probe.stdin(Stdio::null()).output().await?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", complaint.trim().trim_start_matches("error: "));
    Ok(())
}
