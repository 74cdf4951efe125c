//! The step that a job declares, under its name on the node.

use std::borrow::Cow;

use anyhow::Context;
use stoker_model::job::{Job, Recurrence, Work};
use stoker_model::step::Step;

use crate::ledger::StepKey;

pub struct Declared<'a> {
    pub job: &'a Job,
    pub key: StepKey,
    /// A step that is being removed declares nothing. So removing a step is applying an empty one.
    pub step: Cow<'a, Step>,
}

impl<'a> Declared<'a> {
    pub fn by(job: &'a Job) -> anyhow::Result<Self> {
        let step = match &job.work {
            Work::Apply(step) => Some(Cow::Borrowed(step)),
            Work::Remove(shell) => Some(Cow::Owned(Step { shell: shell.clone(), ..Step::default() })),
            Work::Command(_) | Work::Retire | Work::Services(_) | Work::Unknown => None,
        };
        let step = step.context("this agent does not know that kind of job; upgrade it")?;
        Ok(Self { job, key: StepKey::of(job), step })
    }

    pub fn is_one_off(&self) -> bool {
        self.job.recurrence == Recurrence::OneOff
    }

    pub fn is_rerun(&self) -> bool {
        self.job.recurrence == Recurrence::Rerun
    }

    pub fn is_removal(&self) -> bool {
        matches!(self.job.work, Work::Remove(_))
    }
}
