//! What ends an attempt early: its timeout, a cancellation, or somebody stopping its unit.

use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::protocol::Outcome;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::Instant;

use super::failure::Failure;
use crate::journal::Entry;

pub struct Stop {
    entry: Entry,
    started: Instant,
    timeout: Duration,
    /// The part of the timeout that had passed by then.
    spent: Duration,
    terminate: Signal,
}

impl Stop {
    pub fn new(entry: Entry) -> std::io::Result<Self> {
        Ok(Self {
            entry,
            started: Instant::now(),
            timeout: Duration::ZERO,
            spent: Duration::ZERO,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Gives what follows the job's time.
    pub fn allow(&mut self, job: &Job) {
        self.started = Instant::now();
        self.timeout = job.timeout;
        self.spent = job.spent;
    }

    pub async fn arrived(&mut self) -> Failure {
        tokio::select! {
            () = tokio::time::sleep(self.timeout.saturating_sub(self.spent + self.started.elapsed())) => {
                Failure::failed(format!("timed out after {}", humantime::format_duration(self.timeout)))
            }
            _ = self.terminate.recv() => match self.entry.cancelled() {
                Ok(true) => Failure::new(Outcome::Cancelled, "cancelled".into()),
                _ => Failure::new(Outcome::Interrupted, "its unit was stopped, as in a shutdown, before it had finished".into()),
            },
        }
    }

    pub async fn pause(&mut self, pause: Duration) -> Result<(), Failure> {
        tokio::time::timeout(pause, self.arrived()).await.map_or(Ok(()), Err)
    }

    /// Runs `work` until it ends or the attempt must.
    pub async fn or<T>(&mut self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            failure = self.arrived() => Err(failure),
            done = work => done,
        }
    }
}
