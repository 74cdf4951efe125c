//! What the resources of a step share while they apply.

use std::collections::BTreeSet;
use std::path::PathBuf;

use stoker_io::durable;
use stoker_model::job::Job;
use stoker_model::step::{Shell, Step};

use super::impact::Impact;
use crate::archives::OldContent;
use crate::attempt::{AttemptContext, Command, Failure};
use crate::files::{Draft, ReplacedOriginal};
use crate::ledger::{Ledger, LineRecord, StepKey, StepRecord, UnpackedFolder};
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
    pub unvalidated: Unvalidated,
}

/// What must be taken back if the step's files are rejected, and the ledger does not tell.
#[derive(Default)]
pub struct Unvalidated {
    /// The initial files that the attempt has written.
    pub initial_files: Vec<PathBuf>,
    pub switches: Vec<Switch>,
    /// The package manager has set to work, which cannot be taken back.
    pub has_changed_packages: bool,
}

/// A folder that has been switched over to a new archive.
pub struct Switch {
    pub folder: PathBuf,
    pub old_content: OldContent,
    /// The folder's record with that content.
    pub before: UnpackedFolder,
    /// What the ledger knew of the old content's files.
    pub originals: Vec<ReplacedOriginal>,
    pub lines: Vec<LineRecord>,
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

    /// Runs a program as root. Its output goes into the log.
    pub async fn run_program(&mut self, subject: &str, arguments: Vec<String>) -> Result<(), Failure> {
        let command = Command::new(arguments, &Shell::default())?;
        command.run(subject, Some(&mut self.context.log), self.context.stop.arrived()).await
    }

    /// Has a file's `validate` command judge the file's new content.
    pub async fn validate(&mut self, command: &[String], draft: Draft, path: &str) -> Result<(), Failure> {
        let draft_path = draft.path().map_err(anyhow::Error::from)?;
        let arguments = command.iter().map(|word| word.replace("%s", &draft_path.to_string_lossy())).collect();
        self.context.log.note(format_args!("validating the new {path}"));
        let program = command.first().map_or("", String::as_str);
        let validated = self.run_program(program, arguments).await;
        validated.map_err(|failure| failure.context(&format!("the new {path} did not pass its `validate`")))
    }

    pub async fn reload_if_owed(&mut self) -> anyhow::Result<()> {
        if self.ledger.node.reload_owed {
            self.bus.daemon_reload().await?;
            self.ledger.node.reload_owed = false;
        }
        Ok(())
    }
}

/// For long work that blocks, so that the attempt can still time out or be cancelled. Its process then ends, and with it
/// the work.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Failure> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)??)
}
