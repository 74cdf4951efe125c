//! Applies one step: packages, what has left it, files, script, a reboot, services and check, in that
//! order. Removing a step is applying an empty one, with its `undo`.

mod files;
mod leaving;
mod packages;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use stoker_model::job::Job;
use stoker_model::protocol::Outcome;
use stoker_model::step::{Service, Shell, Step};

use super::failure::Failure;
use super::services::{Services, in_start_order};
use super::{AttemptContext, check, directives, hold, images, reboot, units};
use crate::files::{Digests, forget_originals, recover, refuse_tightening, remove_drafts, wanted};
use crate::inspect::{self, Action, Diff, Observed, bookkeeping};
use crate::journal::Reboot;
use crate::ledger::{Ledger, StepKey};
use crate::systemd::{Bus, Enablement, UnitStatus, init_script_starts_at_boot};
use crate::{applied, facts, needrestart};

/// Gives the reboot that must come before the step's services, if one must. [`after_boot`] then does the rest.
pub async fn apply(job: &Job, context: &mut AttemptContext) -> Result<Option<Reboot>, Failure> {
    with_step(job, context, async |applying| {
        applying.run().await?;
        if applying.reboots {
            return applying.prepare_reboot().await.map(Some);
        }
        applying.run_services().await?;
        Ok(applying.succeed().map(|()| None)?)
    })
    .await
}

/// It runs no script but the check, so it can be repeated.
pub async fn after_boot(job: &Job, reboot: &Reboot, context: &mut AttemptContext) -> Result<(), Failure> {
    context.log.note("the node has booted");
    with_step(job, context, async |applying| {
        // Those that do not outlast a boot.
        applying.write_files()?;
        applying.await_boot().await?;
        applying.run_services().await?;
        reboot::await_return(reboot, applying.context).await?;
        Ok(applying.succeed()?)
    })
    .await
}

/// Compares the step with the node, and keeps the ledger around `act`.
async fn with_step<T>(
    job: &Job,
    context: &mut AttemptContext,
    act: impl AsyncFnOnce(&mut Applying) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let step = inspect::declared(job).context("this agent does not know that kind of job; upgrade it")?;
    let key = StepKey::of(job);
    let mut ledger = inspect::load_ledger(&context.state)?;
    hold::end(&mut ledger, &context.state)?;
    let mut ledger = ledger.for_job(job).into_owned();
    let bus = Bus::default();
    migrate_units(&mut ledger, &bus).await?;
    directives::verify_environments(&step, &bus).await?;
    recover(&context.state)?;
    let observed = Observed {
        files: inspect::observe_files(&key, &step, &ledger, &mut Digests::default()),
        units: inspect::units::observe(&step, &ledger, &bus).await?,
        missing: crate::packages::missing(&step.packages).await?,
    };
    let work = inspect::decide(&key, &step, &ledger, &observed);
    // After its own reboot, an attempt's script is still due by the ledger, and asks for no second one.
    let resumed = context.entry.reboot().map_err(anyhow::Error::from)?.is_some();
    let reboots = !resumed && work.reboots(job, &ledger, &facts::boot()?);
    let shell = step.shell.clone();
    let mut applying =
        Applying { job, key, step: &step, shell, work, ledger, context, bus: &bus, reboots, drained: resumed };
    applying.begin(&observed)?;
    needrestart::configure(&applying.ledger);
    let done = act(&mut applying).await;
    needrestart::configure(&applying.ledger);
    let saved = forget_originals(&mut applying.ledger, &applying.context.state);
    done.and_then(|done| Ok(saved.map(|()| done)?))
}

/// Fills in the real names of the units that the first release recorded. That release neither read nor changed whether
/// an alias or an init script starts at boot, so what it is now is what it was before Stoker.
async fn migrate_units(ledger: &mut Ledger, bus: &Bus) -> anyhow::Result<()> {
    if ledger.aliases.is_some() {
        return Ok(());
    }
    let mut aliases = BTreeMap::new();
    for (unit, record) in &mut ledger.units {
        let status = bus.status(unit).await?;
        record.was_enabled |= status.is_init_script && init_script_starts_at_boot(unit);
        if status.name != *unit {
            record.was_enabled |= status.enablement == Enablement::Enabled;
            aliases.insert(unit.clone(), status.name);
        }
    }
    ledger.aliases = Some(aliases);
    Ok(())
}

struct Applying<'a> {
    job: &'a Job,
    key: StepKey,
    step: &'a Step,
    shell: Shell,
    work: Diff,
    ledger: Ledger,
    context: &'a mut AttemptContext,
    bus: &'a Bus,
    reboots: bool,
    drained: bool,
}

impl Applying<'_> {
    /// Records what is there and what is about to change.
    fn begin(&mut self, observed: &Observed) -> anyhow::Result<()> {
        for wanted in wanted(&self.key, self.step, &self.ledger) {
            refuse_tightening(&wanted, &self.ledger)?;
        }
        inspect::units::refuse_conflicts(self.job, self.step, &observed.units, &self.ledger, &self.context.state)?;
        if self.ledger.steps.get(&self.key).is_some_and(|record| record.applied.is_none()) {
            remove_drafts(&self.ledger.step(&self.key).slots);
        }
        if !self.clears_the_way() {
            self.remember_originals()?;
        }
        for (service, status) in self.step.services.iter().zip(&observed.units) {
            bookkeeping::found(&mut self.ledger, &service.unit, status);
        }
        bookkeeping::begin(&mut self.ledger, &self.key, self.step, &self.work);
        self.ledger.note_generation(self.job);
        if self.reboots {
            self.ledger.step(&self.key).reboot_owed = Some(facts::boot()?);
        }
        self.save()
    }

    async fn run(&mut self) -> Result<(), Failure> {
        self.install_packages().await?;
        // A script may be what builds or loads the image. Otherwise nothing changes unless the image is there.
        if !self.work.script {
            images::pull_missing(self.step, self.context).await?;
        }
        self.stop_what_left().await?;
        self.undo().await?;
        self.release_files()?;
        if self.clears_the_way() {
            self.remember_originals()?;
            self.save()?;
        }
        self.write_files()?;
        self.settle_what_left().await?;
        bookkeeping::retired(&mut self.ledger, &self.key, &self.work);
        self.restart_failed_units().await?;
        self.run_script().await?;
        if self.work.script {
            images::pull_missing(self.step, self.context).await?;
        }
        Ok(())
    }

    /// Leaves the services for the boot to start, with all that the step has written.
    async fn prepare_reboot(&mut self) -> Result<Reboot, Failure> {
        let reboot = reboot::prepare(&self.key, &self.ledger, self.context).await?;
        self.reload_if_stale().await?;
        for service in &self.step.services {
            let status = self.status(&service.unit).await?;
            if status.running() {
                self.drain(&service.unit).await?;
            }
            units::set_boot(self.bus, &status, !service.stopped).await?;
        }
        self.context.log.note("rebooting");
        Ok(reboot)
    }

    async fn await_boot(&mut self) -> Result<(), Failure> {
        for service in &self.step.services {
            while self.bus.has_job(self.ledger.real_name(&service.unit)).await? {
                self.context.stop.pause(Duration::from_millis(100)).await?;
            }
            // A service that has read a file which the boot lost is restarted like any other.
            if self.work.write.is_empty() {
                bookkeeping::booted(&mut self.ledger, &self.work.inputs, service);
            }
        }
        Ok(())
    }

    fn succeed(&mut self) -> anyhow::Result<()> {
        if inspect::is_removal(self.job) {
            applied::forget(&self.context.state, &self.key)?;
            bookkeeping::removed(&mut self.ledger, self.job);
        } else {
            applied::save(&self.context.state, self.job).context("cannot record the step as applied")?;
            bookkeeping::succeed(&mut self.ledger, &self.key, self.step, &self.work);
            self.context.outputs = self.ledger.step(&self.key).outputs.clone().unwrap_or_default();
        }
        Ok(())
    }

    async fn status(&self, unit: &str) -> anyhow::Result<UnitStatus> {
        inspect::units::status(unit, &self.ledger, self.bus).await
    }

    fn save(&self) -> anyhow::Result<()> {
        self.ledger.save(&self.context.state)
    }

    async fn run_hook(&mut self, subject: &str, text: &str) -> Result<(), Failure> {
        self.context.log.note(format_args!("running {subject}"));
        let script = self.context.scripts.command(text, &self.shell)?;
        script.command.run(subject, Some(&mut self.context.log), self.context.stop.arrived()).await
    }

    /// Runs `drain`, once, before the first running service is stopped or restarted.
    async fn drain(&mut self, unit: &str) -> Result<(), Failure> {
        if self.job.drain.is_empty() || std::mem::replace(&mut self.drained, true) {
            return Ok(());
        }
        match self.run_hook("the drain script", &self.job.drain).await {
            // A broken service may be past draining, and that must not keep its fix or its rollback out.
            Err(failure) if failure.has_exit() && self.is_broken(unit).await => {
                self.context.log.note(format_args!("{}; going on, since {unit} is not healthy", failure.message()));
                Ok(())
            }
            drained => drained,
        }
    }

    /// Whether the unit never became healthy, or fails the check that it last passed.
    async fn is_broken(&self, unit: &str) -> bool {
        let unproven = self.ledger.units.get(unit).is_some_and(|unit| unit.unproven);
        match applied::step(&self.context.state, &self.key) {
            Ok(Some(last)) if !unproven => {
                check::once(&last, crate::probe::time_limit(&last), &self.context.scripts).await.is_err()
            }
            _ => unproven,
        }
    }

    async fn undo(&mut self) -> Result<(), Failure> {
        if inspect::is_removal(self.job) && !self.job.undo.is_empty() && self.ledger.step(&self.key).script_started {
            self.run_hook("the undo script", &self.job.undo).await?;
            let record = self.ledger.step(&self.key);
            record.script_started = false;
            record.outputs = None;
            self.save()?;
        }
        Ok(())
    }

    async fn run_script(&mut self) -> Result<(), Failure> {
        if !inspect::is_removal(self.job) {
            let record = self.ledger.step(&self.key);
            record.once = self.step.script.once;
            if self.step.script.run.is_empty() {
                record.outputs = None;
            }
        }
        if !self.work.script {
            let known = self.ledger.step(&self.key).outputs.clone().unwrap_or_default();
            return match self.step.script.outputs.iter().find(|output| !known.contains_key(*output)) {
                Some(output) => Err(Failure::failed(format!(
                    "the script is marked `once`, and ran before it had the output {output}"
                ))),
                None => Ok(()),
            };
        }
        // The script may start a unit that the step has just written.
        self.reload_if_owed().await?;
        let script = self.context.scripts.command(&self.step.script.run, &self.shell)?;
        if !std::mem::replace(&mut self.ledger.step(&self.key).script_started, true) {
            self.save()?;
        }
        let ran = script.command.run("the script", Some(&mut self.context.log), self.context.stop.arrived()).await;
        let collected = script.collect(&self.step.script.outputs, &mut self.context.outputs);
        ran?;
        collected?;
        self.ledger.step(&self.key).outputs = Some(self.context.outputs.clone());
        Ok(if self.step.script.once { self.save() } else { Ok(()) }?)
    }

    async fn reload_if_owed(&mut self) -> anyhow::Result<()> {
        if self.ledger.reload_owed {
            self.bus.call(|systemd| async move { systemd.reload().await }).await?;
            self.ledger.reload_owed = false;
        }
        Ok(())
    }

    /// The script may have installed or changed a unit.
    async fn reload_if_stale(&mut self) -> anyhow::Result<()> {
        if !self.ledger.reload_owed {
            let units = inspect::units::observe(self.step, &self.ledger, self.bus).await?;
            self.ledger.reload_owed = units.iter().any(|unit| {
                unit.stale || !unit.loaded || unit.companions.iter().any(|it| it.status.stale || !it.status.loaded)
            });
        }
        self.reload_if_owed().await
    }

    /// A shutdown may stop the services before it stops this unit, and that is no failure of theirs.
    async fn run_services(&mut self) -> Result<(), Failure> {
        let Err(failure) = self.start_services().await else { return Ok(()) };
        let state = self.bus.call(|systemd| async move { systemd.is_shutting_down().await });
        let shutting_down =
            failure.is_failed() && matches!(tokio::time::timeout(Duration::from_secs(1), state).await, Ok(Ok(true)));
        Err(if shutting_down {
            Failure::new(Outcome::Interrupted, "the node was shut down before the step had finished".into())
        } else {
            failure
        })
    }

    async fn is_in_same_start(&self, before: &UnitStatus) -> bool {
        let Ok(now) = self.bus.status(&before.name).await else { return false };
        before.running()
            && now.running()
            && now.invocation == before.invocation
            && !matches!(self.bus.has_job(&before.name).await, Ok(true))
    }

    /// Gives the service's status. Enabling a unit makes its aliases anew, and systemd reads an alias's drop-ins only
    /// after a reload.
    async fn restore_alias(&mut self, service: &Service) -> anyhow::Result<UnitStatus> {
        let status = self.status(&service.unit).await?;
        if status.name == service.unit || service.stopped || !status.boot_differs(true) {
            return Ok(status);
        }
        units::set_boot(self.bus, &status, true).await?;
        self.ledger.reload_owed = true;
        self.reload_if_owed().await?;
        self.status(&service.unit).await
    }

    async fn start_services(&mut self) -> Result<(), Failure> {
        self.reload_if_stale().await?;
        let step = self.step;
        // A package or the script may have brought a unit, or made its name an alias.
        if self.work.script || !self.work.install.is_empty() {
            let observed = inspect::units::observe(step, &self.ledger, self.bus).await?;
            inspect::units::refuse_conflicts(self.job, step, &observed, &self.ledger, &self.context.state)?;
        }
        let mut services = Services::new(self.bus, step);
        let mut acted = false;
        for service in in_start_order(step) {
            let status = self.restore_alias(service).await?;
            if self.work.due && service.has_directives {
                directives::verify_directives(service)?;
            }
            let action = self.work.inputs.action(service, &status, &self.ledger);
            if action.halts() {
                self.drain(&service.unit).await?;
            }
            bookkeeping::found(&mut self.ledger, &service.unit, &status);
            let record_before = self.ledger.units.get(&service.unit).cloned().unwrap_or_default();
            bookkeeping::starting(&mut self.ledger, &self.work.inputs, service, &action);
            if action != Action::Keep {
                self.save()?;
            }
            let act = services.act(service, status.clone(), &action, &self.ledger, &mut self.context.log);
            let acted_on = self.context.stop.or(act).await;
            if acted_on.is_err() && matches!(action, Action::Restart(_)) && self.is_in_same_start(&status).await {
                // It could not be stopped, as a busy mount cannot, so a rollback has nothing to restart.
                self.ledger.units.insert(service.unit.clone(), record_before);
            }
            let invocation = acted_on?;
            bookkeeping::started(&mut self.ledger, service, &invocation);
            // What the script started is as new as what Stoker did, and a service in a crash loop is up now and then.
            acted |= !service.stopped && (action != Action::Keep || self.work.due);
        }

        let proof = async {
            let settled = tokio::time::sleep(if acted { self.job.settle } else { Duration::ZERO });
            check::pass(step, &self.context.scripts).await?;
            settled.await;
            Ok(())
        };
        self.context.stop.or(services.stay_up_through(&self.ledger, proof)).await
    }
}
