//! Applies one step, or removes it: compares it with the node, and takes its resources through the phases.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Context;
use stoker_io::durable;
use stoker_model::job::{Job, Recurrence};

use super::reboot;
use crate::attempt::{AttemptContext, Failure};
use crate::journal::Reboot;
use crate::ledger::{Input, InputKey, Ledger, StepKey};
use crate::resources::{self, Applying, Cache, Declared, Diff, Inspecting, LedgerAccess, Observer, Phase, hold};
use crate::state::StateDir;
use crate::systemd::Bus;
use crate::{applied, facts, files, load, needrestart};

/// Gives the reboot that must come before the step's services, if one must. [`after_boot`] then does the rest.
pub async fn apply(job: &Job, context: &mut AttemptContext) -> Result<Option<Reboot>, Failure> {
    with_step(job, context, async |attempt| {
        for phase in Phase::UP_TO_REBOOT {
            match attempt.run(phase).await {
                Err(failure) if attempt.has_unproven_files(phase) => {
                    return Err(attempt.put_files_back(failure).await);
                }
                ran => ran?,
            }
        }
        if attempt.reboots {
            return attempt.prepare_reboot().await.map(Some);
        }
        attempt.run(Phase::Start).await?;
        attempt.succeed()?;
        Ok(None)
    })
    .await
}

/// It runs no script but the check, so it can be repeated.
pub async fn after_boot(job: &Job, reboot: &Reboot, context: &mut AttemptContext) -> Result<(), Failure> {
    context.log.note("the node has booted");
    // The boot has restarted the services already.
    let recurrence = if job.recurrence == Recurrence::Rerun { Recurrence::OnChange } else { job.recurrence };
    with_step(&Job { recurrence, ..job.clone() }, context, async |attempt| {
        attempt.run(Phase::AfterBoot).await?;
        attempt.run(Phase::Start).await?;
        reboot::await_return(reboot, attempt.applying.context).await?;
        Ok(attempt.succeed()?)
    })
    .await
}

/// After a one-off step, however that has ended.
pub fn disown(job: &Job, state: &StateDir) -> anyhow::Result<()> {
    let key = StepKey::of(job);
    let boot = facts::boot()?;
    let mut ledger = load::ledger(state)?;
    ledger.step(&key).reboot_owed.take_if(|owed_in| *owed_in != boot);
    ledger.disown(&key);
    let unused_copies = files::forget_originals(&mut ledger, state);
    ledger.save(state)?;
    needrestart::configure(&ledger);
    for copy in unused_copies {
        durable::found(std::fs::remove_file(copy))?;
    }
    Ok(())
}

/// Compares the step with the node and saves its intent. After `act`, however that ends, it saves the ledger.
async fn with_step<T>(
    job: &Job,
    context: &mut AttemptContext,
    act: impl AsyncFnOnce(&mut StepAttempt) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let declared = Declared::by(job)?;
    let bus = Bus::default();
    let mut ledger = load::ledger_to_change(&context.state, &bus).await?;
    // What a crash has left of an earlier attempt.
    hold::end(&mut ledger, &context.state)?;
    files::recover(&context.state)?;

    if let Cow::Owned(prepared) = ledger.for_job(job) {
        ledger = prepared;
    }
    let ledger = Arc::new(ledger);
    let observer = Observer { state: &context.state, bus: &bus, cache: &Cache::default() };
    let observed = context.stop.or(async { Ok(observer.observe(&declared, &ledger).await?) }).await?;
    let ledger = Arc::unwrap_or_clone(ledger);
    let diff = Diff::new(&declared, &ledger, observed);
    let impact = &diff.impact;
    diff.verify(&Inspecting { declared: &declared, ledger: &ledger, state: &context.state, bus: &bus }).await?;

    // After its own reboot, an attempt's script is still due by the ledger, and asks for no second one.
    let has_rebooted = context.entry.reboot().map_err(anyhow::Error::from)?.is_some();
    let reboots = !has_rebooted && diff.reboots(&declared, &ledger, &facts::boot()?);
    let Declared { key, step, .. } = &declared;
    let drained = if has_rebooted { ledger.steps.keys().cloned().collect() } else { BTreeSet::new() };
    let may_revert = context.entry.previous().map_err(anyhow::Error::from)?.is_some();
    let access = if has_rebooted || may_revert || declared.is_one_off() {
        LedgerAccess::Kept
    } else {
        LedgerAccess::UntilSettling
    };
    let inputs_before = ledger.steps.get(key).map(|record| record.inputs.clone()).unwrap_or_default();
    let applying = Applying {
        job,
        key,
        step,
        impact,
        ledger,
        context,
        bus: &bus,
        drained,
        access,
        unvalidated: Default::default(),
    };
    let mut attempt = StepAttempt { declared: &declared, diff: &diff, applying, reboots, inputs_before };
    attempt.begin().await?;
    let done = act(&mut attempt).await;
    let saved = attempt.end();
    let done = done?;
    saved?;
    Ok(done)
}

struct StepAttempt<'a> {
    declared: &'a Declared<'a>,
    diff: &'a Diff,
    applying: Applying<'a>,
    reboots: bool,
    /// The step's, from before the attempt.
    inputs_before: BTreeMap<InputKey, Input>,
}

impl StepAttempt<'_> {
    async fn run(&mut self, phase: Phase) -> Result<(), Failure> {
        for resource in self.diff.turns(phase) {
            resource.apply(phase, &mut self.applying).await?;
        }
        Ok(())
    }

    /// Whether a failure in the phase leaves files that must not stay. The next start of a service would read one that
    /// has not passed its validation, and one repository that cannot be read fails every `apt-get update`.
    fn has_unproven_files(&self, phase: Phase) -> bool {
        match phase {
            Phase::Fetch => self.diff.impact.changes_repositories,
            Phase::Configure => self.declared.step.validates(),
            _ => false,
        }
    }

    async fn put_files_back(&mut self, failure: Failure) -> Failure {
        match resources::put_files_back(&mut self.applying, std::mem::take(&mut self.inputs_before)).await {
            Ok(()) => failure.followed_by("the step's files were put back"),
            Err(other) => failure.followed_by(&format!("the step's files could not be put back: {}", other.message())),
        }
    }

    /// Records what is there and what is about to change.
    async fn begin(&mut self) -> Result<(), Failure> {
        self.run(Phase::Preserve).await?;
        self.diff.record_intent(self.declared, &mut self.applying.ledger);
        self.applying.ledger.note_generation(self.declared.job);
        if self.reboots {
            self.applying.record().reboot_owed = Some(facts::boot()?);
        }
        self.applying.save()?;
        needrestart::configure(&self.applying.ledger);
        Ok(())
    }

    async fn prepare_reboot(&mut self) -> Result<Reboot, Failure> {
        let reboot = reboot::prepare(&self.declared.key, &self.applying.ledger, self.applying.context).await?;
        self.run(Phase::BeforeReboot).await?;
        self.applying.context.log.note("rebooting");
        Ok(reboot)
    }

    fn succeed(&mut self) -> anyhow::Result<()> {
        let state = &self.applying.context.state;
        if self.declared.is_removal() {
            applied::forget(state, &self.declared.key)?;
        } else {
            if !self.declared.is_one_off() {
                applied::save(state, self.declared.job).context("cannot record the step as applied")?;
            }

            self.applying.context.outputs = self.applying.record().script.outputs.clone().unwrap_or_default();
        }
        let boot = facts::boot()?;
        let record_success = |ledger: &mut Ledger| {
            self.diff.record_success(self.declared, ledger);
            ledger.steps.entry(self.declared.key.clone()).and_modify(|record| record.succeeded_in = boot);
        };
        let Applying { ledger, context, access, .. } = &mut self.applying;
        if *access == LedgerAccess::Released {
            return ledger.amend(&context.state, record_success);
        }
        record_success(ledger);
        Ok(())
    }

    fn end(&mut self) -> anyhow::Result<()> {
        match self.applying.access {
            LedgerAccess::Released => Ok(()),
            LedgerAccess::Kept | LedgerAccess::UntilSettling => self.applying.save_for_good(),
        }
    }
}
