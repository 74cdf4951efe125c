//! Compares steps with the node for the running agent: before a task, for a plan, and for drift. It changes nothing.

mod preview;

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use stoker_io::durable;
use stoker_model::job::{Job, ServiceAction, Work};
use stoker_model::protocol::{Finding, Health};
use stoker_model::step::{Check, Step};
use stoker_model::timeouts::PLAN_CHECK;

use self::preview::Extras;
use crate::files::Written;
use crate::ledger::{Ledger, StepKey};
use crate::resources::{Cache, Declared, Diff, Inspecting, Observer, change};
use crate::stamp::Stamp;
use crate::state::StateDir;
use crate::systemd::Bus;
use crate::{applied, facts, load, probe, units};

/// The running agent's view of the node. It rereads only what has changed.
pub struct Inspector {
    pub(crate) state: StateDir,
    pub(crate) bus: Arc<Bus>,
    ledger: Mutex<CachedLedger>,
    cache: Cache,
    outlines: applied::Outlines,
}

#[derive(Default)]
struct CachedLedger {
    ledger: Arc<Ledger>,
    /// That of the ledger's index, if it has one. `None` if the ledger must be read again.
    stamp: Option<Option<Stamp>>,
}

struct Inspection {
    finding: Finding,
    diff: Diff,
    extras: Extras,
}

impl Inspector {
    pub fn new(state: StateDir, bus: Arc<Bus>) -> Self {
        Self { state, bus, ledger: Mutex::default(), cache: Cache::default(), outlines: Default::default() }
    }

    pub fn ledger(&self) -> anyhow::Result<Arc<Ledger>> {
        let metadata = durable::found(std::fs::metadata(self.state.ledger_index()))?;
        let stamp = metadata.as_ref().map(Stamp::of);
        let mut cached = self.ledger.lock();
        if cached.stamp != Some(stamp) {
            cached.ledger = Arc::new(load::ledger_again(&self.state, &cached.ledger.files)?);
            cached.stamp = Some(stamp);
            self.outlines.retain(|key| cached.ledger.steps.contains_key(key));
        }
        Ok(cached.ledger.clone())
    }

    /// Makes the next reading come from the disk.
    pub fn forget_ledger(&self) {
        self.ledger.lock().stamp = None;
    }

    /// Tells whether the node is as the job declares. If that cannot be told, it is not: the attempt that follows
    /// then fails with the reason.
    pub async fn inspect(&self, job: &Job) -> Finding {
        self.try_inspect(job).await.unwrap_or_else(|error| {
            tracing::warn!("cannot inspect {}: {error:#}", StepKey::of(job));
            // If the ledger cannot tell, the safe answer is the one that keeps a rollback from running `undo`.
            let script_started = self.ledger().map_or(true, |ledger| has_started_script(job, &ledger.for_job(job)));
            Finding { disrupts: true, reboots: job.reboot, script_started, ..Finding::default() }
        })
    }

    async fn try_inspect(&self, job: &Job) -> anyhow::Result<Finding> {
        match job.work {
            Work::Apply(_) | Work::Remove(_) => {
                let ledger = prepared_for(job, self.ledger()?);
                Ok(self.examine(&Declared::by(job)?, &ledger).await?.finding)
            }
            Work::Retire => {
                let live = units::to_retire(job, &*self.ledger()?, &self.bus).await?;
                Ok(Finding { unchanged: live.is_empty(), ..Finding::default() })
            }
            Work::Services(action) => self.inspect_services(action, job).await,
            Work::Command(_) | Work::Unknown => Ok(Finding::default()),
        }
    }

    async fn inspect_services(&self, action: ServiceAction, job: &Job) -> anyhow::Result<Finding> {
        let key = StepKey::of(job);
        let ledger = self.ledger()?;
        let Some(record) = ledger.steps.get(&key) else { return Ok(Finding { unchanged: true, ..Finding::default() }) };
        let step = applied::step(&self.state, &key)?.unwrap_or_default();
        let statuses = match action {
            ServiceAction::Restart => units::observe(&step, &ledger, &self.bus).await?,
            ServiceAction::Stop => {
                units::to_drain(job, &ledger, &self.bus).await?.into_iter().map(|(_, status)| status).collect()
            }
            ServiceAction::Start => Vec::new(),
        };
        let running = statuses.iter().filter(|status| status.running());
        let disrupted: Vec<_> = running.map(|status| status.name.clone()).collect();
        Ok(Finding {
            unchanged: match action {
                ServiceAction::Restart => statuses.is_empty(),
                ServiceAction::Stop => record.drained && statuses.is_empty(),
                ServiceAction::Start => !record.drained,
            },
            disrupts: !disrupted.is_empty(),
            disrupts_steps: other_steps_with(&disrupted, &key, &ledger),
            established: record.succeeded_at > 0,
            check_limit: step.check_limit(),
            ..Finding::default()
        })
    }

    /// As [`Self::inspect`], with a list of the changes. `rehearsal` is the ledger as earlier previews would leave it,
    /// and this one's effect is added.
    pub async fn preview(&self, job: &Job, rehearsal: &mut Option<Ledger>) -> Finding {
        self.try_preview(job, rehearsal).await.unwrap_or_else(|error| Finding {
            changes: vec![change(format!("fail: {error:#}"))],
            runs_script: true,
            ..Finding::default()
        })
    }

    async fn try_preview(&self, job: &Job, rehearsal: &mut Option<Ledger>) -> anyhow::Result<Finding> {
        let declared = Declared::by(job)?;
        let stored = self.ledger()?;
        let ledger = prepared_for(job, rehearsal.take().map_or_else(|| stored.clone(), Arc::new));
        let inspection = self.examine(&declared, &ledger).await;
        let ledger = rehearsal.insert(Arc::unwrap_or_clone(ledger));
        let Inspection { mut finding, diff, extras } = inspection?;
        if !finding.unchanged {
            let inspecting = Inspecting { declared: &declared, ledger, state: &self.state, bus: &self.bus };
            let written = Written::new(&job.stack, &stored, &self.state);
            finding.changes = preview::changes(&diff, &extras, &inspecting, &written).await?;
            diff.rehearse(&declared, ledger);
        }
        Ok(finding)
    }

    fn observer(&self) -> Observer<'_> {
        Observer { state: &self.state, bus: &self.bus, cache: &self.cache }
    }

    async fn examine(&self, declared: &Declared<'_>, ledger: &Arc<Ledger>) -> anyhow::Result<Inspection> {
        let Declared { job, key, step } = declared;
        let observed = self.observer().observe(declared, ledger).await?;
        let diff = Diff::new(declared, ledger, observed);
        let impact = &diff.impact;
        let record = ledger.steps.get(key);

        let mut extras = Extras { reboots: false, failing_check: None };
        let mut check_limit = Duration::ZERO;
        if diff.is_empty() {
            extras.failing_check = try_network_checks(step).await.err();
        } else {
            extras.reboots = diff.reboots(declared, ledger, &facts::boot()?);
            check_limit = self.check_limit(key, step);
        }
        let is_as_declared = diff.is_empty() && extras.failing_check.is_none();
        let has_seen_all = !impact.has_crashed_service && !step.checks.iter().any(Check::is_script);
        let finding = Finding {
            health: (is_as_declared && has_seen_all).then_some(Health::Healthy),
            check_limit,
            reboots: extras.reboots,
            unchanged: if declared.is_removal() { record.is_none() } else { is_as_declared },
            outputs: record.and_then(|record| record.script.outputs.clone()).unwrap_or_default(),
            disrupts: extras.reboots || impact.installs || !impact.disrupted_units.is_empty(),
            only_reloads: !impact.disrupted_units.is_empty()
                && !impact.halts_a_service
                && !impact.installs
                && !extras.reboots,
            disrupts_steps: other_steps_with(&impact.disrupted_units, key, ledger),
            established: record.is_some_and(|record| record.succeeded_at > 0),
            only_drift: !impact.is_due,
            runs_script: impact.runs_script,
            script_started: has_started_script(job, ledger),
            ..Finding::default()
        };
        Ok(Inspection { finding, diff, extras })
    }

    /// How long a probe's try at the checks may take, before the job or after it.
    fn check_limit(&self, key: &StepKey, step: &Step) -> Duration {
        let before = applied::step(&self.state, key).ok().flatten();
        before.iter().chain([step]).map(Step::check_limit).max().unwrap_or_default()
    }

    /// The step as it last succeeded, without its files.
    pub(crate) fn outline(&self, key: &StepKey) -> std::io::Result<Option<Arc<Step>>> {
        self.outlines.of(&self.state, key)
    }

    /// How the node differs from a step as that last succeeded.
    pub async fn drift(&self, key: &StepKey, ledger: &Arc<Ledger>) -> anyhow::Result<Vec<String>> {
        match self.outline(key)? {
            Some(step) => self.observer().drift(key, &step, ledger).await,
            None => Ok(Vec::new()),
        }
    }
}

/// A `run` check is left to the probe at the end of the run.
async fn try_network_checks(step: &Step) -> anyhow::Result<()> {
    let tries = step.checks.iter().map(|check| probe::network(&check.probe, check.try_limit().min(PLAN_CHECK)));
    futures_util::future::try_join_all(tries).await.map(drop)
}

fn prepared_for(job: &Job, ledger: Arc<Ledger>) -> Arc<Ledger> {
    match ledger.for_job(job) {
        Cow::Owned(prepared) => Arc::new(prepared),
        Cow::Borrowed(_) => ledger,
    }
}

fn has_started_script(job: &Job, ledger: &Ledger) -> bool {
    ledger.steps.get(&StepKey::of(job)).is_some_and(|record| record.script.has_ever_started())
}

/// The steps other than `key` that have succeeded here, and have one of the units.
fn other_steps_with(units: &[String], key: &StepKey, ledger: &Ledger) -> Vec<String> {
    let owners: BTreeSet<_> = units.iter().flat_map(|unit| ledger.owners(unit)).collect();
    let has_succeeded = |owner: &StepKey| ledger.steps.get(owner).is_some_and(|record| record.succeeded_at > 0);
    owners.into_iter().filter(|owner| *owner != key && has_succeeded(owner)).map(ToString::to_string).collect()
}
