//! For which values a stack's `once_per` scripts have run.

use std::collections::BTreeMap;

use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{Outcome, Outputs, Report};

use super::AttemptKey;

/// Of each step, so many values are remembered.
const VALUES_KEPT: usize = 200;

/// By what the nodes call the step, with the oldest value first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OncePerRecord(pub BTreeMap<String, Vec<Execution>>);

#[derive(Clone, Debug, PartialEq)]
pub struct Execution {
    pub value: String,
    pub state: ExecutionState,
}

#[derive(Clone, PartialEq)]
pub enum ExecutionState {
    /// It is stored before the attempt is sent, and stays if the script's outcome is never known.
    Started {
        run: RunId,
        step: u32,
        node: NodeName,
    },
    Succeeded(Outputs),
}

impl OncePerRecord {
    /// Gives `None` if the script has never run for the value, or has only failed.
    pub fn get(&self, step: &str, value: &str) -> Option<&ExecutionState> {
        self.0.get(step)?.iter().find(|execution| execution.value == value).map(|execution| &execution.state)
    }

    pub fn outputs(&self, step: &str, value: &str) -> Option<&Outputs> {
        match self.get(step, value)? {
            ExecutionState::Succeeded(outputs) => Some(outputs),
            ExecutionState::Started { .. } => None,
        }
    }

    pub(crate) fn start(&mut self, step: &str, value: &str, attempt: &AttemptKey) {
        let executions = self.0.entry(step.into()).or_default();
        executions.retain(|execution| execution.value != value);
        executions.push(Execution { value: value.into(), state: ExecutionState::of(attempt) });
        executions.drain(..executions.len().saturating_sub(VALUES_KEPT));
    }

    /// Takes in the result of any attempt, even one that its run has given up. Tells whether the record has changed.
    pub(crate) fn end(&mut self, attempt: &AttemptKey, report: &Report) -> bool {
        for executions in self.0.values_mut() {
            let started = ExecutionState::of(attempt);
            let Some(position) = executions.iter().rposition(|execution| execution.state == started) else { continue };
            let has_not_begun = report.job_digest.is_empty() && report.outcome != Outcome::Interrupted;
            if report.outcome == Outcome::Changed {
                executions[position].state = ExecutionState::Succeeded(report.outputs.clone());
            } else if has_not_begun || (report.outcome == Outcome::Failed && report.exit_status.is_some()) {
                executions.remove(position);
            }
            return true;
        }
        false
    }
}

impl ExecutionState {
    fn of(AttemptKey { node, run, step, .. }: &AttemptKey) -> Self {
        Self::Started { run: run.clone(), step: *step, node: node.clone() }
    }
}

/// It shows no output, since one may be secret.
impl std::fmt::Debug for ExecutionState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if let Self::Succeeded(_) = self { "Succeeded" } else { "Started" })
    }
}
