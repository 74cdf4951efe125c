//! Tries one check of a step that has been deployed.

use std::time::{Duration, Instant};

use stoker_model::protocol::ScriptEnding;
use stoker_model::step::{Check, Probe, Shell};

use super::trouble::Trouble;
use crate::standalone;

/// A node that is not healthy is disrupted without waiting its turn, so one failed try is not enough to say so.
const SECOND_TRY: Duration = Duration::from_millis(200);

#[derive(Clone, Debug)]
pub struct CheckFailure {
    pub trouble: Trouble,
    /// It used up its time.
    pub hangs: bool,
}

/// `limit` is for each try. A check that hangs gets no second one.
pub async fn run(check: &Check, shell: &Shell, limit: Duration) -> Result<(), CheckFailure> {
    let attempt = async || {
        let began = Instant::now();
        once(check, shell, limit).await.map_err(|error| CheckFailure {
            trouble: Trouble { reason: format!("its check fails: {error:#}"), grace: check.timeout },
            hangs: began.elapsed() >= limit,
        })
    };
    match attempt().await {
        Err(failure) if !failure.hangs => {
            tokio::time::sleep(SECOND_TRY).await;
            attempt().await
        }
        first => first,
    }
}

async fn once(check: &Check, shell: &Shell, limit: Duration) -> anyhow::Result<()> {
    let Probe::Run(text) = &check.probe else { return crate::probe::network(&check.probe, limit).await };
    let request = standalone::Request { subject: "its script".into(), text: text.clone(), shell: shell.clone(), limit };
    match standalone::run(&request).await {
        ScriptEnding::Succeeded => Ok(()),
        ScriptEnding::Failed(reason) | ScriptEnding::TimedOut(reason) => anyhow::bail!("{reason}"),
    }
}
