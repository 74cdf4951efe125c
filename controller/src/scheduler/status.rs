//! A run as the operator's API shows it, with what each task waits for.

use stoker_proto::{RunState, RunStatus, RunSummary};

use super::records::{RunRecord, Subject, TaskRecord, TaskState, Verdict};
use super::run::{Phase, Run, TaskId};
use super::{Fleet, Scheduler};
use crate::names::{NodeName, RunId};

impl Scheduler {
    /// Gives `None` once the run has ended; the store has it then.
    pub fn status(&self, id: &RunId) -> Option<RunStatus> {
        let run = self.runs.get(id)?;
        let ids = run
            .steps
            .iter()
            .enumerate()
            .flat_map(|(step, state)| (0..state.tasks.len()).map(move |seat| TaskId { step, seat }));
        let tasks = ids.map(|id| run.show_task(id, &self.world.fleet)).collect();
        Some(RunStatus {
            summary: Some(summary(&run.record)),
            waits: run.short.clone(),
            steps: run.record.steps.clone(),
            tasks,
        })
    }
}

impl Run {
    fn show_task(&self, id: TaskId, fleet: &Fleet) -> stoker_proto::Task {
        let (task, steps) = (self.task(id), &self.record.steps);
        let node = &task.member.name;
        let shown = show(id.step as u32, node, &task.record);
        if task.record.state.is_over() {
            return shown;
        }
        let earlier = self.lanes.get(node).and_then(|lane| lane.tasks.front()).filter(|current| **current != id);
        let message = match (earlier, self.blocker(id.step), &task.phase) {
            (Some(earlier), ..) => format!("comes after the step {}", steps[earlier.step]),
            (_, Some(needed), _) => format!("needs the step {} on all of its nodes", steps[needed]),
            _ if !fleet.is_online(node) => "the node is offline".into(),
            (.., Phase::Resting(_)) => {
                format!("will try again; attempt {} failed: {}", task.record.attempts, task.record.message)
            }
            (.., Phase::Running(_, reason)) => reason.clone(),
            (.., Phase::Idle | Phase::Inspecting(_)) => String::new(),
        };
        stoker_proto::Task { message, queued: earlier.is_some(), ..shown }
    }
}

/// A run that has ended, from its records.
pub fn ended(record: &RunRecord, mut tasks: Vec<(u32, NodeName, TaskRecord)>) -> RunStatus {
    tasks.sort_by(|a, b| (a.0, a.1.natural()).cmp(&(b.0, b.1.natural())));
    let tasks = tasks.iter().map(|(step, node, task)| show(*step, node, task)).collect();
    RunStatus { summary: Some(summary(record)), waits: Vec::new(), steps: record.steps.clone(), tasks }
}

pub fn summary(record: &RunRecord) -> RunSummary {
    let state = match record.verdict.filter(|_| record.ended_at.is_some()) {
        None => RunState::Running,
        Some(Verdict::Succeeded) => RunState::Succeeded,
        Some(Verdict::Failed) => RunState::Failed,
        Some(Verdict::Cancelled) => RunState::Cancelled,
        Some(Verdict::TimedOut) => RunState::TimedOut,
    };
    let (stack, revision) = match &record.subject {
        Subject::Stack { name, revision } => (name.to_string(), *revision),
        Subject::Command { .. } => (String::new(), 0),
    };
    RunSummary {
        id: record.id.to_string(),
        stack,
        revision,
        state: state.into(),
        message: record.message.clone(),
        operator: record.operator.clone(),
        started_at: record.started_at,
        ended_at: record.ended_at,
    }
}

fn show(step: u32, node: &NodeName, task: &TaskRecord) -> stoker_proto::Task {
    let state = match task.state {
        TaskState::Waiting => stoker_proto::TaskState::Waiting,
        TaskState::Running => stoker_proto::TaskState::Running,
        TaskState::Changed => stoker_proto::TaskState::Changed,
        TaskState::Unchanged => stoker_proto::TaskState::Unchanged,
        TaskState::Skipped => stoker_proto::TaskState::Skipped,
        TaskState::Failed => stoker_proto::TaskState::Failed,
        TaskState::Interrupted => stoker_proto::TaskState::Interrupted,
        TaskState::Cancelled => stoker_proto::TaskState::Cancelled,
    };
    stoker_proto::Task {
        step,
        node: node.to_string(),
        state: state.into(),
        message: task.message.clone(),
        attempt: task.attempts,
        exit_status: task.exit_status,
        signal: task.signal,
        tail: task.tail.clone(),
        started_at: task.started_at,
        ended_at: task.ended_at,
        queued: false,
    }
}
