//! What the resources of a step share while they apply.

use stoker_io::durable;
use stoker_model::job::Job;
use stoker_model::step::{Shell, Step};

use super::impact::Impact;
use crate::attempt::{AttemptContext, Failure};
use crate::ledger::{Ledger, StepKey, StepRecord};
use crate::resources::BTreeSet;
use crate::systemd::{Bus, UnitStatus};
use crate::{files, needrestart, units};

pub struct Applying<'a> {
    pub job: &'a Job,
    pub key: &'a StepKey,
    pub step: &'a Step,
    pub impact: &'a Impact,
    pub ledger: Ledger,
    pub context: &'a mut AttemptContext,
    pub bus: &'a Bus,
    /// The steps whose `drain` the attempt has run, or has no need to run.
    pub drained: BTreeSet<StepKey>,
    pub access: LedgerAccess,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LedgerAccess {
    /// The attempt keeps the ledger to its end, since it may yet revert its step or wait for others.
    Kept,
    /// It has the ledger until it only watches its services settle.
    UntilSettling,
    /// Another attempt may be at work, so the attempt's copy may be out of date.
    Released,
}

impl Applying<'_> {
    /// The step's own record.
    pub fn record(&mut self) -> &mut StepRecord {
        self.ledger.step(self.key)
    }

    pub fn save(&mut self) -> anyhow::Result<()> {
        self.ledger.save(&self.context.state)
    }

    /// Saves the ledger, without what the attempt has made unnecessary.
    pub fn save_for_good(&mut self) -> anyhow::Result<()> {
        needrestart::configure(&self.ledger);
        let unused_copies = files::forget_originals(&mut self.ledger, &self.context.state);
        self.save()?;
        for copy in unused_copies {
            durable::found(std::fs::remove_file(copy))?;
        }
        Ok(())
    }

    /// Lets the next attempt begin, if this one can do without the ledger.
    pub fn begin_settling(&mut self) -> anyhow::Result<()> {
        if self.access == LedgerAccess::UntilSettling {
            self.save_for_good()?;
            self.access = LedgerAccess::Released;
            self.context.entry.mark_settling();
        }
        Ok(())
    }

    pub async fn status(&self, unit: &str) -> anyhow::Result<UnitStatus> {
        units::status(unit, &self.ledger, self.bus).await
    }

    pub async fn run_hook(&mut self, subject: &str, text: &str, shell: &Shell) -> Result<(), Failure> {
        self.context.log.note(format_args!("running {subject}"));
        let script = self.context.scripts.command(text, shell)?;
        script.command.run(subject, Some(&mut self.context.log), self.context.stop.arrived()).await
    }

    pub async fn reload_if_owed(&mut self) -> anyhow::Result<()> {
        if self.ledger.node.reload_owed {
            self.bus.call(|systemd| async move { systemd.reload().await }).await?;
            self.ledger.node.reload_owed = false;
        }
        Ok(())
    }
}
