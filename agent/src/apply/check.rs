//! Repeats a step's check until it passes or its time is up.

use std::time::Duration;

use anyhow::Context;
use stoker_model::Backoff;
use stoker_proto::Step;
use stoker_proto::check::Probe;
use tokio::time::{Instant, sleep};

use super::failure::Failure;
use super::script::Scripts;
use crate::probe;

const BETWEEN_TRIES: Backoff = Backoff { initial: Duration::from_millis(20), max: Duration::from_secs(1) };

/// A script that starts just before the time is up still gets this long.
const LAST_CHANCE: Duration = Duration::from_secs(1);

pub async fn pass(step: &Step, scripts: &Scripts) -> Result<(), Failure> {
    let Some(check) = &step.check else { return Ok(()) };
    let probe = check.probe.as_ref().context("this agent does not know that kind of check; upgrade it")?;
    let started = Instant::now();
    let timeout = Duration::from_millis(check.timeout_ms);
    let left = || timeout.saturating_sub(started.elapsed());
    let mut script = None;
    let mut failures = 0;
    // A service that is still starting may never answer an early try. Later tries wait longer, for one that is slow.
    let mut patience = probe::SHORTEST_TRY;
    loop {
        let began = Instant::now();
        let limit = patience.min(left().max(probe::SHORTEST_TRY));
        let tried = match probe {
            Probe::Tcp(address) => probe::tcp(address, limit).await.map_err(Failure::from),
            Probe::Http(url) => probe::http(url, limit).await.map_err(Failure::from),
            Probe::Run(text) => {
                let command = script.take().map_or_else(
                    || scripts.command(text, &step.shell.clone().unwrap_or_default()).map(|script| script.command),
                    Ok,
                )?;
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
    let Some(Probe::Run(text)) = step.check.as_ref().and_then(|check| check.probe.as_ref()) else {
        return Ok(probe::network(step, limit).await?);
    };
    let overdue = async {
        sleep(limit).await;
        Failure::failed(format!("its script did not end within {}", humantime::format_duration(limit)))
    };
    scripts.command(text, &step.shell.clone().unwrap_or_default())?.command.run("its script", None, overdue).await
}
