//! What the resources of a step share while they apply.

use stoker_model::job::Job;
use stoker_model::step::Step;

use super::impact::Impact;
use crate::attempt::{AttemptContext, Failure, check};
use crate::ledger::{Ledger, StepKey, StepRecord};
use crate::systemd::{Bus, UnitStatus};
use crate::{applied, units};

pub struct Applying<'a> {
    pub job: &'a Job,
    pub key: &'a StepKey,
    pub step: &'a Step,
    pub impact: &'a Impact,
    pub ledger: Ledger,
    pub context: &'a mut AttemptContext,
    pub bus: &'a Bus,
    /// The attempt has run `drain`, or is past the point where it would.
    pub drained: bool,
}

impl Applying<'_> {
    /// The step's own record.
    pub fn record(&mut self) -> &mut StepRecord {
        self.ledger.step(self.key)
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        self.ledger.save(&self.context.state)
    }

    pub async fn status(&self, unit: &str) -> anyhow::Result<UnitStatus> {
        units::status(unit, &self.ledger, self.bus).await
    }

    pub async fn run_hook(&mut self, subject: &str, text: &str) -> Result<(), Failure> {
        self.context.log.note(format_args!("running {subject}"));
        let script = self.context.scripts.command(text, &self.step.shell)?;
        script.command.run(subject, Some(&mut self.context.log), self.context.stop.arrived()).await
    }

    /// Runs `drain`, once, before the first running service is stopped or restarted.
    pub async fn drain(&mut self, unit: &str) -> Result<(), Failure> {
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

    /// Whether the unit never became healthy, or fails a check that it last passed.
    async fn is_broken(&self, unit: &str) -> bool {
        if self.ledger.units.get(unit).is_some_and(|unit| unit.unproven) {
            return true;
        }
        let Ok(Some(last)) = applied::step(&self.context.state, self.key) else { return false };
        for check in &last.checks {
            if check::once(check, &last.shell, check.try_limit(), &self.context.scripts).await.is_err() {
                return true;
            }
        }
        false
    }

    pub async fn reload_if_owed(&mut self) -> anyhow::Result<()> {
        if self.ledger.node.reload_owed {
            self.bus.call(|systemd| async move { systemd.reload().await }).await?;
            self.ledger.node.reload_owed = false;
        }
        Ok(())
    }
}
