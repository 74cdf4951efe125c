//! Applies one step: packages, what has left it, files, script, a reboot, services and check, in that
//! order. Removing a step is applying an empty one, with its `undo`.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use stoker_proto::file::Form;
use stoker_proto::{Job, Outcome, Shell, Step, job};

use super::failure::Failure;
use super::services::Services;
use super::{Bench, bookkeeping, check, images, install, reboot};
use crate::files::{self, Backup, Digests, Labels};
use crate::journal::Reboot;
use crate::ledger::{Ledger, StepKey, UnitRecord};
use crate::survey::{self, Action, Leaving, Observed, Work};
use crate::systemd::{Bus, Enablement, Verb};
use crate::{applied, facts, packages};

/// Gives the reboot that must come before the step's services, if one must. [`after_boot`] then does the rest.
pub async fn apply(job: &Job, bench: &mut Bench) -> Result<Option<Reboot>, Failure> {
    with_step(job, bench, async |applying| {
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
pub async fn after_boot(job: &Job, reboot: &Reboot, bench: &mut Bench) -> Result<(), Failure> {
    bench.log.note("the node has booted");
    with_step(job, bench, async |applying| {
        // Those that do not outlast a boot.
        applying.write_files()?;
        applying.await_boot().await?;
        applying.run_services().await?;
        reboot::await_return(reboot, applying.bench).await?;
        Ok(applying.succeed()?)
    })
    .await
}

/// Compares the step with the node, and keeps the ledger around `act`.
async fn with_step<T>(
    job: &Job,
    bench: &mut Bench,
    act: impl AsyncFnOnce(&mut Applying) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let step = survey::declared(job).context("this agent does not know that kind of job; upgrade it")?;
    let key = StepKey::of(job);
    let ledger = survey::load_ledger(&bench.state)?.for_job(job).into_owned();
    let bus = Bus::default();
    files::recover(&bench.state)?;
    let observed = Observed {
        files: survey::observe_files(&key, &step, &ledger, &mut Digests::default()),
        units: survey::observe_units(&step, &bus).await?,
        missing: packages::missing(&step.packages).await?,
    };
    let work = survey::decide(&job.stack, &key, &step, &ledger, &observed);
    // After its own reboot, an attempt's script is still due by the ledger, and asks for no second one.
    let resumed = bench.entry.reboot().map_err(anyhow::Error::from)?.is_some();
    let reboots = !resumed && work.reboots(job, &ledger, &facts::boot()?);
    let shell = step.shell.clone().unwrap_or_default();
    let mut applying =
        Applying { job, key, step: &step, shell, work, ledger, bench, bus: &bus, reboots, drained: resumed };
    applying.begin(&observed)?;
    let done = act(&mut applying).await;
    let saved = files::forget_originals(&mut applying.ledger, &applying.bench.state);
    done.and_then(|done| Ok(saved.map(|()| done)?))
}

struct Applying<'a> {
    job: &'a Job,
    key: StepKey,
    step: &'a Step,
    shell: Shell,
    work: Work,
    ledger: Ledger,
    bench: &'a mut Bench,
    bus: &'a Bus,
    reboots: bool,
    drained: bool,
}

impl Applying<'_> {
    /// Records what is there and what is about to change.
    fn begin(&mut self, observed: &Observed) -> anyhow::Result<()> {
        for wanted in files::wanted(&self.key, self.step, &self.ledger) {
            files::refuse_tightening(&wanted, &self.ledger)?;
        }
        if self.ledger.steps.get(&self.key).is_some_and(|record| record.applied.is_none()) {
            files::remove_drafts(&self.ledger.step(&self.key).slots);
        }
        if !self.clears_the_way() {
            self.remember_originals()?;
        }
        for (service, status) in self.step.services.iter().zip(&observed.units) {
            let found = UnitRecord {
                was_running: status.running(),
                was_enabled: status.enablement == Enablement::Enabled,
                ..UnitRecord::default()
            };
            self.ledger.units.entry(service.unit.clone()).or_insert(found);
        }
        bookkeeping::begin(&mut self.ledger, &self.key, self.step, &self.work);
        self.ledger.note_generation(self.job);
        if self.reboots {
            self.ledger.step(&self.key).reboot_owed = Some(facts::boot()?);
        }
        self.save()
    }

    /// Whether what is at the step's paths changes before its files are written: by a package that brings its
    /// own, or by the release of a link that they led through.
    fn clears_the_way(&self) -> bool {
        !self.work.release.is_empty() || !self.work.install.is_empty()
    }

    fn remember_originals(&mut self) -> anyhow::Result<()> {
        for wanted in files::wanted(&self.key, self.step, &self.ledger) {
            files::remember_original(&wanted, &mut self.ledger, &self.bench.state)
                .with_context(|| format!("cannot take over {}", wanted.file.path))?;
        }
        Ok(())
    }

    async fn run(&mut self) -> Result<(), Failure> {
        self.install_packages().await?;
        // A script may be what builds or loads the image. Otherwise nothing changes unless the image is there.
        if !self.work.script {
            images::pull_missing(self.step, self.bench).await?;
        }
        self.stop_what_left().await?;
        self.undo().await?;
        self.release_files()?;
        self.revive_what_stays().await?;
        bookkeeping::retired(&mut self.ledger, &self.key, &self.work);
        if self.clears_the_way() {
            self.remember_originals()?;
            self.save()?;
        }
        self.write_files()?;
        self.run_script().await?;
        if self.work.script {
            images::pull_missing(self.step, self.bench).await?;
        }
        Ok(())
    }

    /// Leaves the services for the boot to start, with all that the step has written.
    async fn prepare_reboot(&mut self) -> Result<Reboot, Failure> {
        let reboot = reboot::prepare(&self.key, &self.ledger, self.bench).await?;
        self.reload_if_stale().await?;
        for service in &self.step.services {
            let status = self.bus.status(&service.unit).await?;
            if status.running() {
                self.drain(&service.unit).await?;
            }
            Services::new(self.bus).set_boot(&service.unit, &status, !service.stopped).await?;
        }
        self.bench.log.note("rebooting");
        Ok(reboot)
    }

    async fn await_boot(&mut self) -> Result<(), Failure> {
        for service in &self.step.services {
            while self.bus.call(|systemd| async move { systemd.has_job(&service.unit).await }).await? {
                self.bench.stop.pause(Duration::from_millis(100)).await?;
            }
            // A service that has read a file which the boot lost is restarted like any other.
            if self.work.write.is_empty() {
                bookkeeping::booted(&mut self.ledger, &self.work.inputs, service);
            }
        }
        Ok(())
    }

    fn succeed(&mut self) -> anyhow::Result<()> {
        if survey::is_removal(self.job) {
            applied::forget(&self.bench.state, &self.key)?;
            bookkeeping::removed(&mut self.ledger, self.job);
        } else {
            applied::save(&self.bench.state, self.job).context("cannot record the step as applied")?;
            bookkeeping::succeed(&mut self.ledger, &self.key, self.step, &self.work);
            self.bench.outputs = self.ledger.step(&self.key).outputs.clone().unwrap_or_default();
        }
        Ok(())
    }

    fn save(&self) -> anyhow::Result<()> {
        self.ledger.save(&self.bench.state)
    }

    async fn run_hook(&mut self, subject: &str, text: &str) -> Result<(), Failure> {
        self.bench.log.note(format_args!("running {subject}"));
        let script = self.bench.scripts.command(text, &self.shell)?;
        script.command.run(subject, Some(&mut self.bench.log), self.bench.stop.arrived()).await
    }

    /// Runs `drain`, once, before the first running service is stopped or restarted.
    async fn drain(&mut self, unit: &str) -> Result<(), Failure> {
        if self.job.drain.is_empty() || std::mem::replace(&mut self.drained, true) {
            return Ok(());
        }
        match self.run_hook("the drain script", &self.job.drain).await {
            // A broken service may be past draining, and that must not keep its fix or its rollback out.
            Err(failure) if failure.has_exit() && self.is_broken(unit).await => {
                self.bench.log.note(format_args!("{}; going on, since {unit} is not healthy", failure.message()));
                Ok(())
            }
            drained => drained,
        }
    }

    /// Whether the unit never became healthy, or fails the check that it last passed.
    async fn is_broken(&self, unit: &str) -> bool {
        let unproven = self.ledger.units.get(unit).is_some_and(|unit| unit.unproven);
        match applied::load(&self.bench.state, &self.key) {
            Ok(Some(Job { work: Some(job::Work::Apply(last)), .. })) if !unproven => {
                check::once(&last, &self.bench.scripts).await.is_err()
            }
            _ => unproven,
        }
    }

    async fn install_packages(&mut self) -> Result<(), Failure> {
        if self.work.install.is_empty() {
            return Ok(());
        }
        install::prepare(&self.work.install, self.job.allow_removal, self.bench).await?;
        // A package's own scripts may restart its service.
        for service in &self.step.services {
            if self.bus.status(&service.unit).await?.running() {
                self.drain(&service.unit).await?;
            }
        }
        install::packages(&self.work.install, self.job.allow_removal, self.bench).await?;
        let same = survey::observe_files(&self.key, self.step, &self.ledger, &mut Digests::default());
        let write: BTreeSet<_> =
            (0..same.len()).filter(|at| !same[*at]).chain(self.work.write.iter().copied()).collect();
        self.work.write = write.into_iter().collect();
        Ok(())
    }

    async fn stop_what_left(&mut self) -> Result<(), Failure> {
        let services = Services::new(self.bus);
        for (unit, leaving) in self.work.retire.clone() {
            let status = self.bus.status(&unit).await?;
            if leaving != Leaving::Stay && status.running() {
                self.drain(&unit).await?;
            }
            if let Some(record) = self
                .ledger
                .units
                .get(&unit)
                .filter(|_| self.is_last_owner(&unit) && status.enablement != Enablement::Masked)
            {
                services.set_boot(&unit, &status, record.was_enabled && status.loaded).await?;
            }
            if leaving == Leaving::Stop {
                self.bench.log.note(format_args!("stopping {unit}, which has left the step"));
                self.bench.stop.or(async { Ok(services.run(Verb::Stop, &unit, &status).await?) }).await?;
            }
        }
        Ok(())
    }

    fn is_last_owner(&self, unit: &String) -> bool {
        self.ledger.steps.get(&self.key).is_some_and(|record| record.units.contains(unit))
            && !self.ledger.is_shared(unit, &self.key)
    }

    async fn undo(&mut self) -> Result<(), Failure> {
        if survey::is_removal(self.job) && !self.job.undo.is_empty() && self.ledger.step(&self.key).script_started {
            self.run_hook("the undo script", &self.job.undo).await?;
            let record = self.ledger.step(&self.key);
            (record.script_started, record.outputs) = (false, None);
            self.save()?;
        }
        Ok(())
    }

    fn release_files(&mut self) -> anyhow::Result<()> {
        let mut release = self.work.release.clone();
        release.sort_by(|a, b| b.path.cmp(&a.path));
        for slot in release {
            let cannot = || format!("cannot put back {}", slot.path.display());
            self.keep(Backup::before_release(&slot, &self.ledger, &self.bench.state).with_context(cannot)?)?;
            self.ledger.step(&self.key).slots.retain(|held| !held.same_place(&slot));
            if let Err(error) = files::release(&slot, &mut self.ledger, &self.bench.state) {
                let failure = error.context(cannot());
                self.ledger.step(&self.key).slots.push(slot);
                return Err(failure);
            }
            self.bench.log.note(format_args!("released {}", slot.input()));
        }
        Ok(())
    }

    /// A unit that ran before Stoker, or that another step has too, runs on as it would without this step.
    async fn revive_what_stays(&mut self) -> Result<(), Failure> {
        let services = Services::new(self.bus);
        for (unit, leaving) in
            self.work.retire.clone().into_iter().rev().filter(|(_, leaving)| *leaving != Leaving::Stop)
        {
            let status = self.bus.status(&unit).await?;
            let due =
                if status.running() { leaving == Leaving::Restart } else { status.loaded && self.is_last_owner(&unit) };
            if due {
                self.reload_if_owed().await?;
                self.bench.log.note(format_args!("starting {unit} again, without this step's settings"));
                if !self.bench.stop.or(async { Ok(services.run(Verb::Restart, &unit, &status).await?) }).await? {
                    return Err(Failure::failed(format!("{unit} did not start without this step's settings")));
                }
            }
        }
        Ok(())
    }

    fn write_files(&mut self) -> anyhow::Result<()> {
        let wanted = files::wanted(&self.key, self.step, &self.ledger);
        let differing: Vec<_> = self.work.write.iter().filter_map(|at| wanted.get(*at)).collect();
        let labels = Labels::for_new_paths(differing.iter().copied())?;
        for wanted in &differing {
            let (verb, done) =
                if let Some(Form::Absent(_)) = wanted.file.form { ("remove", "removed") } else { ("write", "wrote") };
            let cannot = || format!("cannot {verb} {}", wanted.file.path);
            self.keep(Backup::before_write(wanted, &self.ledger, &self.bench.state).with_context(cannot)?)?;
            self.ledger.reload_owed |= self.work.calls_for_reload(&wanted.slot.path);
            files::write(wanted, &labels, &mut self.ledger, &self.bench.state).with_context(cannot)?;
            self.bench.log.note(format_args!("{done} {}", wanted.slot.input()));
        }
        if differing.iter().any(|wanted| files::has_several_links(wanted)) {
            files::verify_links(&wanted, &self.ledger)?;
        }
        self.ledger.step(&self.key).slots = wanted.into_iter().map(files::Wanted::into_slot).collect();
        Ok(())
    }

    fn keep(&mut self, backup: Option<Backup>) -> anyhow::Result<()> {
        if let Some(backup) = backup {
            backup.keep().with_context(|| format!("cannot keep {backup}"))?;
            self.bench.log.note(format_args!("kept {backup}"));
        }
        Ok(())
    }

    async fn run_script(&mut self) -> Result<(), Failure> {
        if !survey::is_removal(self.job) {
            let record = self.ledger.step(&self.key);
            record.once = self.step.once;
            record.outputs = record.outputs.take().filter(|_| !self.step.run.is_empty());
        }
        if !self.work.script {
            let known = self.ledger.step(&self.key).outputs.clone().unwrap_or_default();
            return match self.step.outputs.iter().find(|output| !known.contains_key(*output)) {
                Some(output) => Err(Failure::failed(format!(
                    "the script is marked `once`, and ran before it had the output {output}"
                ))),
                None => Ok(()),
            };
        }
        // The script may start a unit that the step has just written.
        self.reload_if_owed().await?;
        let script = self.bench.scripts.command(&self.step.run, &self.shell)?;
        if !std::mem::replace(&mut self.ledger.step(&self.key).script_started, true) {
            self.save()?;
        }
        let ran = script.command.run("the script", Some(&mut self.bench.log), self.bench.stop.arrived()).await;
        let collected = script.collect(&self.step.outputs, &mut self.bench.outputs);
        ran?;
        collected?;
        self.ledger.step(&self.key).outputs = Some(self.bench.outputs.clone());
        Ok(if self.step.once { self.save() } else { Ok(()) }?)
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
            let units = survey::observe_units(self.step, self.bus).await?;
            self.ledger.reload_owed = units.iter().any(|unit| unit.stale || !unit.loaded);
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

    async fn start_services(&mut self) -> Result<(), Failure> {
        self.reload_if_stale().await?;
        let (step, mut services, mut acted) = (self.step, Services::new(self.bus), false);
        for service in &step.services {
            let status = self.bus.status(&service.unit).await?;
            if self.work.due && service.has_directives {
                super::services::verify_directives(service)?;
            }
            let action = self.work.inputs.action(service, &status, &self.ledger);
            if matches!(action, Action::Restart(_) | Action::Stop) {
                self.drain(&service.unit).await?;
            }
            bookkeeping::starting(&mut self.ledger, &self.work.inputs, service, &action);
            if action != Action::Keep {
                self.save()?;
            }
            let invocation = self.bench.stop.or(services.act(service, &status, &action, &mut self.bench.log)).await?;
            bookkeeping::started(&mut self.ledger, service, &invocation);
            // What the script started is as new as what Stoker did, and a service in a crash loop is up now and then.
            acted |= !service.stopped && (action != Action::Keep || self.work.due);
        }

        let proof = async {
            let settled = tokio::time::sleep(Duration::from_millis(if acted { self.job.settle_ms } else { 0 }));
            check::pass(step, &self.bench.scripts).await?;
            settled.await;
            Ok(())
        };
        self.bench.stop.or(services.stay_up_through(proof)).await
    }
}
