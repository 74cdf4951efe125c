//! How the node names a step.

use std::fmt;

use serde::{Deserialize, Serialize};
use stoker_model::job::{Job, Recurrence};

/// A step's name on the node: `stack/step`.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct StepKey(String);

impl StepKey {
    pub fn new(stack: &str, step: &str) -> Self {
        Self(format!("{stack}/{step}"))
    }

    /// A one-off step is kept apart from an ordinary one that has had its name.
    pub fn of(job: &Job) -> Self {
        match job.recurrence {
            Recurrence::OneOff => Self::new(&job.stack, &format!("{} (one-off)", job.step)),
            Recurrence::OnChange | Recurrence::Rerun => Self::new(&job.stack, &job.step),
        }
    }

    pub fn stack(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().0
    }

    pub fn step(&self) -> &str {
        self.0.split_once('/').unwrap_or_default().1
    }
}

impl From<String> for StepKey {
    fn from(shown: String) -> Self {
        Self(shown)
    }
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
