//! How far a run has got, with what each task waits for.

use stoker_model::names::NodeName;

use super::{Phase, Run};
use crate::fleet::Fleet;
use crate::planning::layout::TaskId;
use crate::records::{RunRecord, TaskRecord};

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
        Self { step, node, record, message: record.report.message.clone(), is_queued: false }
    }
}

impl Run {
    pub fn status(&self, fleet: &Fleet) -> RunStatus<'_> {
        let ids = (0..self.steps.len()).flat_map(|step| self.tasks_of(step));
        let waits =
            self.shortfall.lines.iter().cloned().chain(self.passing()).chain(self.verification.waits.iter().cloned());
        RunStatus {
            record: &self.record,
            waits: if self.record.ended_at.is_some() { Vec::new() } else { waits.collect() },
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
        let lane = self.lanes.get(node);
        let settling = lane.filter(|lane| lane.awaits_settling).and_then(|lane| lane.settling.last());
        let earlier = lane.and_then(|lane| lane.tasks.front()).filter(|current| **current != id).or(settling);
        let earlier = if task.record.state.is_running() { None } else { earlier };
        let message = match (earlier, self.blocker(id.step), &task.phase) {
            (Some(earlier), ..) => format!("comes after the step {}", steps[earlier.step]),
            (_, Some(needed), _) => format!("needs the step {} on all of its nodes", steps[needed]),
            (.., Phase::Running(work, _)) if work.job.reboot && !fleet.is_online(node) => {
                "the node is offline, probably for its reboot".into()
            }
            _ if !fleet.is_online(node) => "the node is offline".into(),
            _ if self.awaits_command_batch(id) => return TaskStatus { is_queued: true, ..shown },
            (.., Phase::Resting(_)) if task.record.attempts == 0 => {
                "the node waits for a random part of the feed's --max-random-wait".into()
            }
            (.., Phase::Resting(_)) => {
                format!("will try again; attempt {} failed: {}", task.record.attempts, task.record.report.message)
            }
            (.., Phase::Held(_)) => {
                let gate = &self.steps[id.step].gate;
                gate.reasons.get(&id.target).map_or_else(|| gate.waits_for.clone(), ToString::to_string)
            }
            (.., Phase::LeavingTraffic(leaving)) => leaving.waits_for.clone(),
            (.., Phase::Running(_, reason)) => reason.clone(),
            (.., Phase::Idle | Phase::Rendering | Phase::Resuming | Phase::Inspecting(_)) => String::new(),
        };
        TaskStatus { message, is_queued: earlier.is_some(), ..shown }
    }
}
