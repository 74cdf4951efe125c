//! How far a run has got, with what each task waits for.

use stoker_model::names::{NodeName, RunId};

use super::guard::some_of;
use super::layout::TaskId;
use super::records::{RunRecord, TaskRecord};
use super::run::{Phase, Run};
use super::{Fleet, Scheduler, Stack};

pub struct RunStatus<'a> {
    pub record: &'a RunRecord,
    /// What the run as a whole waits for.
    pub waits: Vec<String>,
    /// By step, and then in the order of the step's nodes.
    pub tasks: Vec<TaskStatus<'a>>,
}

pub struct TaskStatus<'a> {
    pub step: u32,
    pub node: &'a NodeName,
    pub record: &'a TaskRecord,
    /// What it waits for, or why it ended as it did.
    pub message: String,
    /// It waits only for an earlier step on its own node.
    pub is_queued: bool,
}

impl<'a> TaskStatus<'a> {
    /// For a task that is over.
    pub fn of_record(step: u32, node: &'a NodeName, record: &'a TaskRecord) -> Self {
        Self { step, node, record, message: record.message.clone(), is_queued: false }
    }
}

impl Scheduler {
    /// Gives `None` once the run has ended; the store has it then.
    pub fn status(&self, id: &RunId) -> Option<RunStatus<'_>> {
        Some(self.runs.get(id)?.status(&self.world.fleet))
    }
}

impl Run {
    fn status(&self, fleet: &Fleet) -> RunStatus<'_> {
        let ids = (0..self.steps.len()).flat_map(|step| self.tasks_of(step));
        RunStatus {
            record: &self.record,
            waits: self.shortfalls.iter().cloned().chain(self.passing()).collect(),
            tasks: ids.map(|id| self.task_status(id, fleet)).collect(),
        }
    }

    fn task_status(&self, id: TaskId, fleet: &Fleet) -> TaskStatus<'_> {
        let task = self.task(id);
        let steps = &self.record.steps;
        let node = self.node(id);
        let shown = TaskStatus::of_record(id.step as u32, node, &task.record);
        if task.record.state.is_over() {
            return shown;
        }
        let earlier = self.lanes.get(node).and_then(|lane| lane.tasks.front()).filter(|current| **current != id);
        let message = match (earlier, self.blocker(id.step), &task.phase) {
            (Some(earlier), ..) => format!("comes after the step {}", steps[earlier.step]),
            (_, Some(needed), _) => format!("needs the step {} on all of its nodes", steps[needed]),
            (.., Phase::Running(work, _)) if work.job.reboot && !fleet.is_online(node) => {
                "the node is offline, as for its reboot".into()
            }
            _ if !fleet.is_online(node) => "the node is offline".into(),
            (.., Phase::Resting(_)) if task.record.attempts == 0 => {
                "the node waits for its random turn at the feed".into()
            }
            (.., Phase::Resting(_)) => {
                format!("will try again; attempt {} failed: {}", task.record.attempts, task.record.message)
            }
            (.., Phase::Held(_)) => self.steps[id.step].gate.waits_for.clone(),
            (.., Phase::Running(_, reason)) => reason.clone(),
            (.., Phase::Idle | Phase::Rendering | Phase::Resuming | Phase::Inspecting(_)) => String::new(),
        };
        TaskStatus { message, is_queued: earlier.is_some(), ..shown }
    }
}

impl Stack {
    /// Why a member is not replaced or a place not filled, and what waits for an operator.
    pub fn notices(&self) -> Vec<String> {
        self.record.reconcile.notices.iter().cloned().chain(kept_steps(self)).collect()
    }
}

/// A line for the steps that automatic runs have kept for an operator, if there are any.
fn kept_steps(stack: &Stack) -> Option<String> {
    let mut kept = Vec::new();
    for (node, placements) in &stack.placements {
        let steps = placements.values().filter(|placement| placement.kept && !placement.pending_removal);
        kept.extend(steps.map(|placement| (&**node, placement.name.as_str())));
    }
    let steps = some_of(kept.iter().map(|(_, step)| *step));
    let nodes = some_of(kept.iter().map(|(node, _)| *node));
    (!kept.is_empty()).then(|| {
        format!("waiting for an operator: {steps} should leave {nodes}; the services are stopped and the rest is kept until a deploy with --allow-removal")
    })
}
