//! Keeps calls to systemd going while the bus restarts or systemd executes itself again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Context;
use futures_util::StreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::{ANSWER_LIMIT, Systemd, UnitStatus, Verb, tolerate};

/// How long systemd may be out of reach.
const OUTAGE_LIMIT: Duration = Duration::from_secs(60);
const BETWEEN_TRIES: Duration = Duration::from_millis(100);

/// A signal that was sent while the bus was away is lost, so a job is also looked at this often.
const LOOK_AT_JOB: Duration = Duration::from_secs(1);

/// The last names of the D-Bus errors that say nothing about the call. The last two come during a shutdown, which
/// ends the caller too.
const PASSING: [&str; 7] = [
    "NoReply",
    "Disconnected",
    "ServiceUnknown",
    "NameHasNoOwner",
    "TimedOut",
    "ShuttingDown",
    "TransactionIsDestructive",
];

/// A connection that is made when it is first needed, and again after the bus has restarted.
#[derive(Default)]
pub struct Bus(tokio::sync::Mutex<Option<Systemd>>);

fn is_passing(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(zbus::Error::MethodError(name, ..)) => {
            name.contains(".Spawn.") || name.rsplit('.').next().is_some_and(|name| PASSING.contains(&name))
        }
        Some(zbus::Error::Variant(_)) | None => false,
        Some(_) => true,
    }
}

fn is_timeout(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(zbus::Error::InputOutput(error)) if error.kind() == std::io::ErrorKind::TimedOut)
}

impl Bus {
    /// Runs calls that are safe to repeat.
    pub async fn call<T, F>(&self, calls: impl Fn(Systemd) -> F) -> anyhow::Result<T>
    where
        F: Future<Output = anyhow::Result<T>>,
    {
        let mut failing_since = None;
        loop {
            let began = Instant::now();
            let answer = match self.connection().await {
                Ok(systemd) => calls(systemd).await,
                Err(error) => Err(error),
            };
            if answer.as_ref().is_err_and(is_timeout) {
                *self.0.lock().await = None;
                let limit = humantime::format_duration(ANSWER_LIMIT);
                anyhow::bail!("systemd did not answer over the system bus within {limit}");
            }
            // A try that lasted long was waiting for a job, and all was well.
            if began.elapsed() >= OUTAGE_LIMIT / 2 {
                failing_since = None;
            }
            if !answer.as_ref().is_err_and(is_passing)
                || failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_LIMIT
            {
                return answer;
            }
            drop(answer);
            *self.0.lock().await = None;
            sleep(BETWEEN_TRIES).await;
        }
    }

    async fn connection(&self) -> anyhow::Result<Systemd> {
        let mut known = self.0.lock().await;
        match &*known {
            Some(systemd) => Ok(systemd.clone()),
            None => Ok(known.insert(Systemd::connect().await?).clone()),
        }
    }

    /// Runs a job to its end. Gives `false` if systemd said that it failed; if its word was lost, the unit's state tells.
    pub async fn run(&self, verb: Verb, before: &UnitStatus) -> anyhow::Result<bool> {
        let unit = before.name.as_str();
        let asked = &AtomicBool::new(false);
        self.call(|systemd| async move {
            // Only the answer may have been lost, and a service must not be started twice for that.
            if asked.load(Ordering::Relaxed) {
                while systemd.has_job(unit).await? {
                    sleep(BETWEEN_TRIES).await;
                }
                if !matches!(verb, Verb::Stop) && systemd.status(unit).await?.invocation != before.invocation {
                    return Ok(true);
                }
            }
            tolerate(systemd.manager.subscribe().await, &["AlreadySubscribed"])?;
            let mut removed = systemd.manager.receive_job_removed_with_args(&[(2, unit)]).await?;
            asked.store(true, Ordering::Relaxed);
            let job = systemd.enqueue(verb, unit).await?;
            loop {
                match timeout(LOOK_AT_JOB, removed.next()).await {
                    Ok(Some(signal)) if signal.args()?.job == *job => return Ok(signal.args()?.result == "done"),
                    Ok(Some(_)) => {}
                    Ok(None) | Err(_) if systemd.has_job(unit).await? => {}
                    // The signal comes before the answer to any later call.
                    _ => {
                        let late = futures_util::FutureExt::now_or_never(removed.next()).flatten();
                        return Ok(
                            late.is_none_or(|signal| signal.args().is_ok_and(|removal| removal.result == "done"))
                        );
                    }
                }
            }
        })
        .await
    }

    /// Those of the units that are services with a process. It takes one call, where a status takes three.
    pub async fn with_process(&self, units: &[&str]) -> anyhow::Result<Vec<String>> {
        if units.is_empty() {
            return Ok(Vec::new());
        }
        self.call(|systemd| async move { Ok(systemd.with_process(units).await?) }).await
    }

    /// As [`UnitStatus::restarts`], for much less than a status costs.
    pub async fn restarts(&self, service: &str) -> anyhow::Result<u32> {
        self.call(|systemd| async move { Ok(systemd.restarts(service).await?) }).await
    }

    pub async fn daemon_reload(&self) -> anyhow::Result<()> {
        self.call(|systemd| async move { systemd.reload().await }).await
    }

    pub async fn has_job(&self, unit: &str) -> anyhow::Result<bool> {
        self.call(|systemd| async move { systemd.has_job(unit).await }).await
    }

    pub async fn status(&self, unit: &str) -> anyhow::Result<UnitStatus> {
        let status = self.call(|systemd| async move { Ok(systemd.status(unit).await?) }).await;
        status.with_context(|| format!("cannot read the state of {unit}"))
    }
}
