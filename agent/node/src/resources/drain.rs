//! Runs `drain` scripts: the step's own, and those of the other steps that it takes down. Each runs once in an attempt.

use std::collections::BTreeSet;

use stoker_model::job::{ServiceAction, Work};
use stoker_model::step::{Shell, Step};

use super::applying::Applying;
use crate::applied;
use crate::attempt::{Failure, check};
use crate::ledger::StepKey;

impl Applying<'_> {
    /// Before a running service is stopped or restarted.
    pub async fn drain(&mut self, unit: &str) -> Result<(), Failure> {
        let reason = match self.job.work {
            Work::Remove(_) => "removal",
            Work::Services(ServiceAction::Stop) => "maintenance",
            _ => "restart",
        };
        self.drain_own(reason).await?;
        if self.job.other_drains.is_empty() {
            return Ok(());
        }
        // Its members and its server go down with it, even those that another step declares.
        let companions = self.bus.status(self.ledger.real_name(unit)).await?.companions;
        let units = companions.iter().map(|companion| companion.status.name.as_str()).chain([unit]);
        let owners: BTreeSet<_> = units.flat_map(|unit| self.ledger.owners(unit)).cloned().collect();
        for key in owners {
            self.drain_other(key, "restart").await?;
        }
        Ok(())
    }

    /// A step without services has its `drain` for its own reboot, so it has no part in another step's.
    pub async fn drain_for_reboot(&mut self) -> Result<(), Failure> {
        if self.step.services.is_empty() || self.has_running_service(self.step).await? {
            self.drain_own("reboot").await?;
        }
        for key in self.job.other_drains.keys() {
            self.drain_other(key.clone().into(), "reboot").await?;
        }
        Ok(())
    }

    async fn drain_own(&mut self, reason: &str) -> Result<(), Failure> {
        if self.job.drain.is_empty() || !self.drained.insert(self.key.clone()) {
            return Ok(());
        }
        let ran = self.run_hook("the drain script", &self.job.drain, &with_reason(&self.step.shell, reason)).await;
        self.excuse_if_broken(ran, self.key).await
    }

    async fn drain_other(&mut self, key: StepKey, reason: &str) -> Result<(), Failure> {
        let Some(script) = self.job.other_drains.get(&key.to_string()) else { return Ok(()) };
        let Some(step) = applied::step(&self.context.state, &key).map_err(anyhow::Error::from)? else { return Ok(()) };
        if !self.has_running_service(&step).await? || !self.drained.insert(key.clone()) {
            return Ok(());
        }
        let subject = format!("the drain script of {key}");
        let shell = with_reason(&step.shell, reason);
        let ran = match key.stack() == self.key.stack() {
            true => self.run_hook(&subject, script, &shell).await,
            false => self.run_unseen(&subject, script, &shell).await,
        };
        self.excuse_if_broken(ran, &key).await
    }

    /// Whoever reads this stack's log may not be allowed to see the other stack.  And the journal is no place for
    /// output that nothing has masked.
    async fn run_unseen(&mut self, subject: &str, text: &str, shell: &Shell) -> Result<(), Failure> {
        self.context.log.note(format_args!("running {subject}"));
        let script = self.context.scripts.command(text, shell)?;
        script
            .command
            .run(subject, None, self.context.stop.arrived())
            .await
            .map_err(|failure| failure.with_tail(String::new()))
    }

    async fn has_running_service(&self, step: &Step) -> anyhow::Result<bool> {
        for service in &step.services {
            if self.status(&service.unit).await?.running() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A broken service may be past draining, and that must not keep its fix or its rollback out.
    async fn excuse_if_broken(&mut self, ran: Result<(), Failure>, key: &StepKey) -> Result<(), Failure> {
        match ran {
            Err(failure) if failure.has_exit() && self.is_broken(key).await => {
                self.context.log.note(format_args!("{}; going on, since {key} is not healthy", failure.message()));
                Ok(())
            }
            ran => ran,
        }
    }

    /// Whether a unit of the step never became healthy, or the step fails a check that it last passed.
    async fn is_broken(&self, key: &StepKey) -> bool {
        let mut units = self.ledger.steps.get(key).into_iter().flat_map(|record| &record.units);
        if units.any(|unit| self.ledger.units.get(unit).is_some_and(|unit| unit.unproven)) {
            return true;
        }
        let Ok(Some(last)) = applied::step(&self.context.state, key) else { return false };
        for check in &last.checks {
            if check::once(check, &last.shell, check.try_limit(), &self.context.scripts).await.is_err() {
                return true;
            }
        }
        false
    }
}

fn with_reason(shell: &Shell, reason: &str) -> Shell {
    let mut shell = shell.clone();
    shell.env.insert("STOKER_DRAIN_REASON".into(), reason.into());
    shell
}
