//! Repeats a step's check until it passes or its time is up.

use std::time::Duration;

use stoker_model::Backoff;
use stoker_model::step::{Probe, Step};
use tokio::time::{Instant, sleep};

use super::failure::Failure;
use super::scripts::Scripts;
use crate::probe;

const BETWEEN_TRIES: Backoff = Backoff { initial: Duration::from_millis(20), max: Duration::from_secs(1) };

/// A script that starts just before the time is up still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(1);

pub async fn pass(step: &Step, scripts: &Scripts) -> Result<(), Failure> {
    let Some(check) = &step.check else { return Ok(()) };
    let started = Instant::now();
    let timeout = check.timeout;
    let left = || timeout.saturating_sub(started.elapsed());
    let mut script = None;
    let mut failures = 0;
    // A service that is still starting may never answer an early try. Later tries wait longer, for one that is slow.
    let mut patience = probe::SHORTEST_TRY;
    loop {
        let began = Instant::now();
        let limit = patience.min(left().max(probe::SHORTEST_TRY));
        let tried = match &check.probe {
            Probe::Unknown => {
                return Err(Failure::failed("this agent does not know that kind of check; upgrade it".into()));
            }
            Probe::Tcp(address) => probe::tcp(address, limit).await.map_err(Failure::from),
            Probe::Http(url) => probe::http(url, limit).await.map_err(Failure::from),
            Probe::Run(text) => {
                let command = script
                    .take()
                    .map_or_else(|| scripts.command(text, &step.shell.clone()).map(|script| script.command), Ok)?;
                let overdue = async {
                    sleep(left().max(LAST_CHANCE)).await;
                    Failure::failed("its script was still running".into())
                };
                script.insert(command).run("its script", None, overdue).await
            }
        };
        if began.elapsed() >= patience {
            patience *= 3;
        }
        match tried {
            Ok(()) => return Ok(()),
            Err(failure) if left().is_zero() => {
                return Err(
                    failure.context(&format!("the check did not pass within {}", humantime::format_duration(timeout)))
                );
            }
            Err(_) => sleep(BETWEEN_TRIES.delay(failures).min(left())).await,
        }
        failures += 1;
    }
}

/// One try at the step's check.
pub async fn once(step: &Step, limit: Duration, scripts: &Scripts) -> Result<(), Failure> {
    let Some(Probe::Run(text)) = step.check.as_ref().map(|check| &check.probe) else {
        return Ok(probe::network(step, limit).await?);
    };
    let overdue = async {
        sleep(limit).await;
        Failure::failed(format!("its script did not end within {}", humantime::format_duration(limit)))
    };
    scripts.command(text, &step.shell.clone())?.command.run("its script", None, overdue).await
}
