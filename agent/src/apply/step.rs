//! Applies one step: what has left it goes, then files, script, services and check, in that order.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use stoker_proto::file::Form;
use stoker_proto::{Job, Step};

use super::failure::Failure;
use super::log::Log;
use super::script::Scripts;
use super::services::Services;
use super::stop::Stop;
use super::{bookkeeping, check};
use crate::files::{self, Digests};
use crate::ledger::{Ledger, StepKey, UnitRecord};
use crate::state::StateDir;
use crate::survey::{self, Action, Observed, Work};
use crate::systemd::{Bus, Enablement, Verb};

/// Gives the step's outputs.
pub async fn apply(
    job: &Job,
    step: &Step,
    state: &StateDir,
    scripts: &Scripts,
    log: &mut Log,
    stop: &mut Stop,
) -> Result<BTreeMap<String, String>, Failure> {
    let (key, ledger, bus) = (StepKey::new(&job.stack, &job.step), Ledger::load(state)?, Bus::default());
    let observed = Observed {
        files: survey::observe_files(step, &ledger, &mut Digests::default()),
        units: survey::observe_units(step, &bus).await?,
    };
    let work = survey::decide(&job.stack, &key, step, &ledger, &observed);
    let mut applying = Applying { key, step, work, ledger, state, scripts, log, bus: &bus };
    applying.begin(&observed)?;
    let applied = applying.run(Duration::from_millis(job.settle_ms), stop).await;
    if applied.is_ok() {
        bookkeeping::succeed(&mut applying.ledger, &applying.key, step, &applying.work);
    }
    let saved = files::forget_originals(&mut applying.ledger, state);
    applied?;
    saved?;
    Ok(applying.ledger.step(&applying.key).outputs.clone().unwrap_or_default())
}

struct Applying<'a> {
    key: StepKey,
    step: &'a Step,
    work: Work,
    ledger: Ledger,
    state: &'a StateDir,
    scripts: &'a Scripts,
    log: &'a mut Log,
    bus: &'a Bus,
}

impl Applying<'_> {
    /// Records what is there and what is about to change.
    fn begin(&mut self, observed: &Observed) -> anyhow::Result<()> {
        for wanted in files::wanted(self.step, &self.ledger) {
            files::remember_original(&wanted, &mut self.ledger, self.state)
                .with_context(|| format!("cannot take over {}", wanted.file.path))?;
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
        self.ledger.save(self.state)
    }

    async fn run(&mut self, settle: Duration, stop: &mut Stop) -> Result<(), Failure> {
        stop.or(self.remove_what_left()).await?;
        self.write_files()?;
        self.run_script(stop).await?;
        stop.or(self.run_services(settle)).await
    }

    /// Stops the services that have left, puts their files and the others back, and leaves each unit as it was found.
    async fn remove_what_left(&mut self) -> Result<(), Failure> {
        let services = Services::new(self.bus);
        let mut revive = Vec::new();
        for unit in self.work.retire.iter().rev() {
            let shared = self.ledger.others(&self.key).any(|other| other.units.contains(unit));
            let record = self.ledger.units.get(unit).cloned().unwrap_or_default();
            let status = self.bus.status(unit).await?;
            if !shared {
                services.set_boot(unit, &status, record.was_enabled && status.loaded).await?;
            }
            let outdated = status.running() && !self.work.inputs.still_current(&record, &self.ledger);
            if !shared && !record.was_running {
                self.log.note(format_args!("stopping {unit}, which has left the step"));
                services.run(Verb::Stop, unit, &status).await?;
            } else if outdated || (!shared && !status.running() && status.loaded) {
                revive.push((unit, status));
            }
        }

        let mut release = self.work.release.clone();
        release.sort_by(|a, b| b.path.cmp(&a.path));
        for slot in release {
            self.ledger.step(&self.key).slots.retain(|held| !held.same_place(&slot));
            if let Err(error) = files::release(&slot, &mut self.ledger, self.state) {
                let failure = error.context(format!("cannot put back {}", slot.path.display()));
                self.ledger.step(&self.key).slots.push(slot);
                return Err(failure.into());
            }
            self.log.note(format_args!("released {}", slot.path.display()));
        }

        if !revive.is_empty() {
            self.bus.connection().await?.reload().await?;
        }
        for (unit, status) in revive.into_iter().rev() {
            self.log.note(format_args!("starting {unit} again, without this step's settings"));
            if !services.run(Verb::Restart, unit, &status).await? {
                return Err(Failure::failed(format!("{unit} did not start without this step's settings")));
            }
        }
        bookkeeping::retired(&mut self.ledger, &self.key, &self.work);
        Ok(())
    }

    fn write_files(&mut self) -> anyhow::Result<()> {
        let wanted = files::wanted(self.step, &self.ledger);
        for wanted in self.work.write.iter().filter_map(|at| wanted.get(*at)) {
            let (verb, done) =
                if let Some(Form::Absent(_)) = wanted.file.form { ("remove", "removed") } else { ("write", "wrote") };
            files::write(wanted, &mut self.ledger, self.state)
                .with_context(|| format!("cannot {verb} {}", wanted.file.path))?;
            self.log.note(format_args!("{done} {}", wanted.file.path));
        }
        self.ledger.step(&self.key).slots = wanted.into_iter().map(|wanted| wanted.slot).collect();
        Ok(())
    }

    async fn run_script(&mut self, stop: &mut Stop) -> Result<(), Failure> {
        if self.step.run.is_empty() {
            self.ledger.step(&self.key).outputs = None;
        }
        if !self.work.script {
            return Ok(());
        }
        // The script may start a unit that the step has just written.
        self.reload_if_owed().await?;
        self.scripts
            .command("run", &self.step.run, self.step)?
            .run("the script", Some(self.log), stop.arrived())
            .await?;
        self.ledger.step(&self.key).outputs = Some(self.scripts.outputs("run", &self.step.outputs)?);
        if self.step.once {
            self.ledger.save(self.state)?;
        }
        Ok(())
    }

    async fn reload_if_owed(&mut self) -> anyhow::Result<()> {
        if self.ledger.reload_owed {
            self.bus.connection().await?.reload().await?;
            self.ledger.reload_owed = false;
        }
        Ok(())
    }

    async fn run_services(&mut self, settle: Duration) -> Result<(), Failure> {
        // The script may have installed or changed a unit.
        if !self.ledger.reload_owed {
            let units = survey::observe_units(self.step, self.bus).await?;
            self.ledger.reload_owed = units.iter().any(|unit| unit.stale || !unit.loaded);
        }
        self.reload_if_owed().await?;

        let (mut services, mut acted) = (Services::new(self.bus), false);
        for service in &self.step.services {
            let status = self.bus.status(&service.unit).await?;
            let action = self.work.inputs.action(service, &status, &self.ledger);
            bookkeeping::starting(&mut self.ledger, &self.work.inputs, service, &action);
            if action != Action::Keep {
                self.ledger.save(self.state)?;
            }
            let invocation = services.act(service, &status, &action, self.log).await?;
            bookkeeping::started(&mut self.ledger, service, &invocation);
            // What the script started is as new as what Stoker did, and a service in a crash loop is up now and then.
            acted |= !service.stopped && (action != Action::Keep || self.work.due);
        }

        let proof = async {
            let settled = tokio::time::sleep(if acted { settle } else { Duration::ZERO });
            check::pass(self.step, self.scripts).await?;
            settled.await;
            Ok(())
        };
        services.stay_up_through(proof).await
    }
}
