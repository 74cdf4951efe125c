//! Compares a step with the node. It reads and decides; it changes nothing.

pub(crate) mod bookkeeping;
mod decide;
mod inputs;
mod preview;
mod restart;
pub(crate) mod units;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use stoker_model::job::{Job, Work};
use stoker_model::protocol::{Change, Finding};
use stoker_model::step::Step;

pub use self::decide::{Diff, Leaving, Observed, decide};
pub use self::restart::{Action, Inputs};
use crate::files::{self, Digests};
use crate::ledger::{Ledger, StepKey};
use crate::state::StateDir;
use crate::systemd::Bus;
use crate::{applied, durable, packages, probe};

/// A plan waits a minute for its nodes. A check that takes longer than this is left to an attempt.
const LONGEST_TRY: Duration = Duration::from_secs(30);

/// The step that a job declares. One that is being removed declares nothing.
pub(crate) fn declared(job: &Job) -> Option<Cow<'_, Step>> {
    match &job.work {
        Work::Apply(step) => Some(Cow::Borrowed(step)),
        Work::Remove(shell) => Some(Cow::Owned(Step { shell: shell.clone(), ..Step::default() })),
        Work::Command(_) | Work::Retire | Work::Unknown => None,
    }
}

/// The ledger, with what an earlier release left out filled in.
pub(crate) fn load_ledger(state: &StateDir) -> anyhow::Result<Ledger> {
    let mut ledger = Ledger::load(state)?;
    files::migrate_contents(&mut ledger, state);
    Ok(ledger)
}

pub(crate) fn is_removal(job: &Job) -> bool {
    matches!(job.work, Work::Remove(_))
}

/// A `once` script counts even if its step has left the node and come back, since it was not undone.
fn has_started_script(job: &Job, ledger: &Ledger) -> bool {
    let Some(record) = ledger.steps.get(&StepKey::of(job)) else { return false };
    let is_spent = record.once && record.outputs.is_some();
    record.script_started || is_spent
}

/// For each of the step's wanted files, whether it is as declared.
pub(crate) fn observe_files(key: &StepKey, step: &Step, ledger: &Ledger, digests: &mut Digests) -> Vec<bool> {
    files::wanted(key, step, ledger).iter().map(|wanted| files::matches(wanted, ledger, digests)).collect()
}

/// The running agent's view of the node. It rereads only what has changed.
pub struct Inspector {
    pub(crate) state: StateDir,
    pub(crate) bus: Arc<Bus>,
    ledger: Mutex<Option<(Stamp, Arc<Ledger>)>>,
    digests: Mutex<Digests>,
}

/// Tells one version of the ledger's file from the next, each being a new file.
type Stamp = Option<(u64, u64, i64, i64)>;

impl Inspector {
    pub(crate) fn new(state: StateDir, bus: Arc<Bus>) -> Self {
        Self { state, bus, ledger: Mutex::default(), digests: Mutex::default() }
    }

    pub fn ledger(&self) -> anyhow::Result<Arc<Ledger>> {
        let metadata = durable::found(std::fs::metadata(self.state.ledger()))?;
        let stamp = metadata.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()));
        let mut cached = self.ledger.lock();
        match &*cached {
            Some((known, ledger)) if *known == stamp => Ok(ledger.clone()),
            _ => Ok(cached.insert((stamp, Arc::new(load_ledger(&self.state)?))).1.clone()),
        }
    }

    /// Makes the next reading come from the disk.
    pub fn forget_ledger(&self) {
        *self.ledger.lock() = None;
    }

    /// Tells whether the node is as the job declares. If that cannot be told, it is not: the attempt
    /// that follows then fails with the reason.
    pub async fn inspect(self: Arc<Self>, job: Job) -> Finding {
        let inspect = async {
            if let Work::Retire = job.work {
                let live = units::to_retire(&job, &*self.ledger()?, &self.bus).await?;
                return Ok(Finding { unchanged: live.is_empty(), ..Finding::default() });
            }
            let Some(step) = declared(&job) else { return Ok(Finding::default()) };
            let ledger = self.ledger()?;
            let ledger = match ledger.for_job(&job) {
                Cow::Owned(prepared) => Arc::new(prepared),
                Cow::Borrowed(_) => ledger.clone(),
            };
            anyhow::Ok(self.examine(&job, &step, ledger).await?.finding)
        };
        inspect.await.unwrap_or_else(|error| {
            tracing::warn!("cannot inspect {}: {error:#}", StepKey::of(&job));
            // If the ledger cannot tell, the safe answer is the one that keeps a rollback from running `undo`.
            let script_started = self.ledger().map_or(true, |ledger| has_started_script(&job, &ledger.for_job(&job)));
            Finding { disrupts: true, reboots: job.reboot, script_started, ..Finding::default() }
        })
    }

    /// As [`Self::inspect`], with a list of the changes. `rehearsal` is the ledger as earlier previews would
    /// leave it, and this one's effect is added.
    pub async fn preview(self: Arc<Self>, job: Job, rehearsal: &mut Option<Ledger>) -> Finding {
        let preview = async {
            let step = declared(&job).context("this agent does not know that kind of job; upgrade it")?;
            let mut ledger = match rehearsal.take() {
                Some(ledger) => ledger,
                None => Ledger::clone(&*self.ledger()?),
            };
            if let Cow::Owned(prepared) = ledger.for_job(&job) {
                ledger = prepared;
            }
            let ledger = Arc::new(ledger);
            let mut inspection = self.examine(&job, &step, ledger.clone()).await?;
            let ledger = rehearsal.insert(Arc::unwrap_or_clone(ledger));
            if !inspection.finding.unchanged {
                let packages = preview::package_changes(&job, &inspection.work.install).await;
                inspection.finding.changes =
                    preview::rehearse(&job, &step, &inspection, packages, ledger, &self.state)?;
            }
            anyhow::Ok(inspection.finding)
        };
        let failed = |error| vec![Change { summary: format!("fail: {error:#}"), ..Change::default() }];
        preview.await.unwrap_or_else(|error| Finding {
            changes: failed(error),
            runs_script: true,
            ..Finding::default()
        })
    }

    async fn examine(self: &Arc<Self>, job: &Job, step: &Step, ledger: Arc<Ledger>) -> anyhow::Result<Inspection> {
        let key = StepKey::of(job);
        let observed = Observed {
            files: self.files(&key, step, &ledger).await?,
            units: units::observe(step, &ledger, &self.bus).await?,
            missing: packages::missing(&step.packages).await?,
        };
        let work = decide(&key, step, &ledger, &observed);
        let record = ledger.steps.get(&key);
        // A `run` check is a script, and an unchanged step runs none.
        let limit = probe::time_limit(step).min(LONGEST_TRY);
        let check = if work.is_empty() { probe::network(step, limit).await.err() } else { None };
        let disrupted: BTreeSet<_> = work.disrupted(&observed.units).flat_map(|unit| ledger.owners(unit)).collect();
        let reboots = !work.is_empty() && work.reboots(job, &ledger, &crate::facts::boot()?);
        let finding = Finding {
            check_limit: if work.is_empty() { Duration::ZERO } else { self.check_limit(&key, step) },
            reboots,
            unchanged: if is_removal(job) { record.is_none() } else { work.is_empty() && check.is_none() },
            outputs: record.and_then(|record| record.outputs.clone()).unwrap_or_default(),
            disrupts: reboots || work.disrupted(&observed.units).next().is_some() || !work.install.is_empty(),
            disrupts_steps: ledger
                .steps
                .iter()
                .filter(|(other, record)| **other != key && record.succeeded_at > 0 && disrupted.contains(other))
                .map(|(other, _)| other.to_string())
                .collect(),
            established: record.is_some_and(|record| record.succeeded_at > 0),
            only_drift: !work.due,
            runs_script: work.script,
            script_started: has_started_script(job, &ledger),
            ..Finding::default()
        };
        Ok(Inspection { finding, work, observed, check })
    }

    /// How long a probe's try at the check may take, before the job or after it.
    fn check_limit(&self, key: &StepKey, step: &Step) -> Duration {
        let before = applied::step(&self.state, key).ok().flatten();
        before.iter().chain([step]).map(probe::time_limit).max().unwrap_or_default()
    }

    /// Off the main thread, since a large file takes long to hash.
    pub(crate) async fn files(
        self: &Arc<Self>,
        key: &StepKey,
        step: &Step,
        ledger: &Arc<Ledger>,
    ) -> anyhow::Result<Vec<bool>> {
        let inspector = self.clone();
        let key = key.clone();
        let step = step.clone();
        let ledger = ledger.clone();
        let observe = move || observe_files(&key, &step, &ledger, &mut inspector.digests.lock());
        Ok(tokio::task::spawn_blocking(observe).await?)
    }
}

struct Inspection {
    finding: Finding,
    work: Diff,
    observed: Observed,
    /// Why the check fails, where nothing else differs.
    check: Option<anyhow::Error>,
}

#[cfg(test)]
mod tests;
