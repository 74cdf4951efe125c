//! The client's picture of a run.

use std::collections::HashMap;

use stoker_proto::{Cause, RunState, RunStatus, RunSummary, Task};

use super::{Failure, Outcome};

/// The exit status.
const AWAITS_PROMOTION: u8 = 4;

/// A run as it now is, put together from the updates.
#[derive(Default)]
pub struct Run {
    pub summary: RunSummary,
    pub waits: Vec<String>,
    pub steps: Vec<String>,
    pub tasks: Vec<Task>,
    positions: HashMap<(u32, String), usize>,
}

impl Run {
    /// Takes an update in, and gives the tasks that are not as they were.
    pub fn update(&mut self, status: RunStatus) -> Vec<Task> {
        self.summary = status.summary.unwrap_or_default();
        self.waits = status.waits;
        self.steps = status.steps;
        let mut changed = status.tasks;
        changed.retain(|task| {
            let position = *self.positions.entry((task.step, task.node.clone())).or_insert(self.tasks.len());
            match self.tasks.get_mut(position) {
                Some(known) => std::mem::replace(known, task.clone()) != *task,
                None => {
                    self.tasks.push(task.clone());
                    true
                }
            }
        });
        changed
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.summary.state(), RunState::Running | RunState::Unspecified)
    }

    pub fn step_name(&self, task: &Task) -> &str {
        self.steps.get(task.step as usize).map_or("", String::as_str)
    }

    /// Each step's name and tasks.
    pub fn by_step(&self) -> Vec<(&str, Vec<&Task>)> {
        let mut steps: Vec<_> = self.steps.iter().map(|name| (name.as_str(), Vec::new())).collect();
        for task in &self.tasks {
            if let Some((_, tasks)) = steps.get_mut(task.step as usize) {
                tasks.push(task);
            }
        }
        steps
    }

    /// What `deploy` exits with. A rollback that it set off is its failure, however well that went.
    pub fn outcome(&self) -> Outcome {
        match self.summary.state() {
            RunState::Succeeded if self.summary.cause() != Cause::AutomaticRollback => Ok(()),
            RunState::AwaitingPromotion => Err(Failure::Exit(AWAITS_PROMOTION)),
            _ => Err(Failure::Exit(1)),
        }
    }

    /// Whether it brings a stack's nodes to a revision.
    pub fn applies_revision(&self) -> bool {
        !matches!(self.summary.cause(), Cause::Command | Cause::Job | Cause::Restart | Cause::Drain | Cause::Resume)
    }
}
