//! Compares a step with the node. It reads and decides; it changes nothing.

mod decide;
mod restart;

use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, PoisonError};

use stoker_proto::{Finding, Job, Step, check, job};

pub use self::decide::{Observed, Work, decide};
pub use self::restart::{Action, Inputs};
use crate::files::{self, Digests};
use crate::ledger::{Ledger, StepKey};
use crate::state::StateDir;
use crate::systemd::{Bus, UnitStatus};
use crate::{durable, probe};

/// For each of the step's wanted files, whether it is as declared.
pub(crate) fn observe_files(step: &Step, ledger: &Ledger, digests: &mut Digests) -> Vec<bool> {
    files::wanted(step, ledger).iter().map(|wanted| files::matches(wanted, ledger, digests)).collect()
}

pub(crate) async fn observe_units(step: &Step, bus: &Bus) -> anyhow::Result<Vec<UnitStatus>> {
    let mut units = Vec::new();
    for service in &step.services {
        units.push(bus.status(&service.unit).await?);
    }
    Ok(units)
}

/// The running agent's view of the node. It rereads only what has changed.
pub struct Surveyor {
    state: StateDir,
    bus: Arc<Bus>,
    ledger: Mutex<Option<(Stamp, Arc<Ledger>)>>,
    digests: Mutex<Digests>,
}

/// Tells one version of the ledger's file from the next, each being a new file.
type Stamp = Option<(u64, u64, i64, i64)>;

impl Surveyor {
    pub(crate) fn new(state: StateDir, bus: Arc<Bus>) -> Self {
        Self { state, bus, ledger: Mutex::default(), digests: Mutex::default() }
    }

    pub fn ledger(&self) -> anyhow::Result<Arc<Ledger>> {
        let metadata = durable::found(std::fs::metadata(self.state.ledger()))?;
        let stamp = metadata.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        let mut cached = self.ledger.lock().unwrap_or_else(PoisonError::into_inner);
        match &*cached {
            Some((known, ledger)) if *known == stamp => Ok(ledger.clone()),
            _ => Ok(cached.insert((stamp, Arc::new(Ledger::load(&self.state)?))).1.clone()),
        }
    }

    /// Makes the next reading come from the disk.
    pub fn forget_ledger(&self) {
        *self.ledger.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// Tells whether the node is as the job declares. If that cannot be told, it is not: the attempt
    /// that follows then fails with the reason.
    pub async fn inspect(self: Arc<Self>, job: Job) -> Finding {
        let Some(job::Work::Apply(step)) = job.work else { return Finding::default() };
        let key = StepKey::new(&job.stack, &job.step);
        self.inspect_step(&job.stack, &key, Arc::new(step)).await.unwrap_or_else(|error| {
            tracing::warn!("cannot inspect {key}: {error:#}");
            Finding::default()
        })
    }

    async fn inspect_step(self: Arc<Self>, stack: &str, key: &StepKey, step: Arc<Step>) -> anyhow::Result<Finding> {
        let ledger = self.ledger()?;
        let units = observe_units(&step, &self.bus).await?;
        let files = tokio::task::spawn_blocking({
            let (step, ledger) = (step.clone(), ledger.clone());
            move || observe_files(&step, &ledger, &mut self.digests.lock().unwrap_or_else(PoisonError::into_inner))
        });
        let work = decide(stack, key, &step, &ledger, &Observed { files: files.await?, units });
        let unchanged = work.is_empty() && answers(&step).await;
        let outputs = ledger.steps.get(key).and_then(|record| record.outputs.clone());
        Ok(Finding { attempt: None, unchanged, outputs: outputs.filter(|_| unchanged).unwrap_or_default() })
    }
}

/// Tries a `tcp` or `http` check once. A `run` check is a script, and an unchanged step runs none.
async fn answers(step: &Step) -> bool {
    match step.check.as_ref().and_then(|check| check.probe.as_ref()) {
        Some(check::Probe::Tcp(address)) => probe::tcp(address).await.is_ok(),
        Some(check::Probe::Http(url)) => probe::http(url).await.is_ok(),
        Some(check::Probe::Run(_)) | None => true,
    }
}

#[cfg(test)]
mod tests;
