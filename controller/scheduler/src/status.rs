//! A run as the operator's API shows it, with what each task waits for.

use std::collections::BTreeSet;

use stoker_model::names::{NodeName, RunId};
use stoker_proto::{RunState, RunStatus, RunSummary, StackNodeList, stack_node_list};

use super::guard::some_of;
use super::layout::TaskId;
use super::records::{Cause, Placement, RunRecord, Subject, TaskRecord, TaskState, Verdict};
use super::run::{Phase, Run};
use super::{AccessScope, Fleet, Refusal, Scheduler, Stack};

impl Scheduler {
    /// Gives `None` once the run has ended; the store has it then.
    pub fn status(&self, id: &RunId) -> Option<RunStatus> {
        let run = self.runs.get(id)?;
        let ids = run
            .steps
            .iter()
            .enumerate()
            .flat_map(|(step, state)| (0..state.tasks.len()).map(move |target| TaskId { step, target }));
        let tasks = ids.map(|id| run.show_task(id, &self.world.fleet)).collect();
        Some(RunStatus {
            summary: Some(summary(&run.record)),
            waits: run.shortfalls.iter().cloned().chain(run.passing()).collect(),
            steps: run.record.steps.clone(),
            tasks,
        })
    }

    pub fn stack_nodes(&self, access: &AccessScope, name: &str) -> Result<StackNodeList, Refusal> {
        let stack = self.stack_in(access, name)?;
        let paused = stack.is_paused() && !self.is_running(&stack.record.last_run);
        Ok(StackNodeList {
            nodes: nodes(stack, self.fleet()),
            paused,
            notices: stack.record.reconcile.notices.iter().cloned().chain(kept_steps(stack)).collect(),
        })
    }
}

impl Run {
    fn show_task(&self, id: TaskId, fleet: &Fleet) -> stoker_proto::Task {
        let task = self.task(id);
        let steps = &self.record.steps;
        let node = self.node(id);
        let shown = show(id.step as u32, node, &task.record);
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
        stoker_proto::Task { message, queued: earlier.is_some(), ..shown }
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

/// What a stack has on each node.
fn nodes(stack: &Stack, fleet: &Fleet) -> Vec<stack_node_list::Node> {
    let names: BTreeSet<_> = stack
        .placements
        .keys()
        .chain(stack.conditions.keys())
        .chain(&stack.record.behind)
        .chain(stack.record.ahead.keys())
        .collect();
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| name.natural());
    let node = |name: &NodeName| {
        let mut placements: Vec<_> =
            stack.placements.get(name).into_iter().flat_map(|placements| placements.values()).collect();
        placements.sort_by_key(|placement| placement.position);
        let step = |placement: &Placement| stack_node_list::Step {
            name: placement.name.clone(),
            revision: placement.revision,
            succeeded: placement.succeeded,
        };
        let drift = stack
            .drift
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(|(step, what)| Some(format!("{}: {what}", stack.placement(name, step)?.name)));
        let groups = stack
            .record
            .membership
            .iter()
            .filter_map(|(group, members)| Some((group.to_string(), *members.get(name)?)));
        let condition = stack.conditions.get(name);
        stack_node_list::Node {
            groups: groups.collect(),
            health: condition.map(|condition| condition.health.word().into()).unwrap_or_default(),
            since: condition.map_or(0, |condition| condition.since),
            trouble: condition.map(|condition| condition.trouble.clone()).unwrap_or_default(),
            replaced: stack.record.reconcile.replaced.contains(name),
            name: name.to_string(),
            online: fleet.is_online(name),
            behind: stack.record.behind.contains(name),
            ahead: stack.record.ahead.contains_key(name),
            steps: placements.into_iter().map(step).collect(),
            drift: drift.collect(),
        }
    };
    names.into_iter().map(node).collect()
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
        Subject::Stack { name, revision, .. } => (name.to_string(), *revision),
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
        cause: match record.subject.cause() {
            Some(Cause::Deploy { .. }) => stoker_proto::Cause::Deploy,
            Some(Cause::Rollback) => stoker_proto::Cause::Rollback,
            Some(Cause::AutomaticRollback { .. }) => stoker_proto::Cause::AutomaticRollback,
            Some(Cause::Destroy) => stoker_proto::Cause::Destroy,
            Some(Cause::CatchUp) => stoker_proto::Cause::CatchUp,
            Some(Cause::Repair) => stoker_proto::Cause::Repair,
            Some(Cause::Scale) => stoker_proto::Cause::Scale,
            Some(Cause::Replace) => stoker_proto::Cause::Replace,
            Some(Cause::Feed) => stoker_proto::Cause::Feed,
            None => stoker_proto::Cause::Command,
        }
        .into(),
        what: record.what.clone(),
        continued_by: record.continued_by.as_ref().map(ToString::to_string).unwrap_or_default(),
        rolled_back_by: record.rolled_back_by.as_ref().map(ToString::to_string).unwrap_or_default(),
    }
}

fn show(step: u32, node: &NodeName, task: &TaskRecord) -> stoker_proto::Task {
    stoker_proto::Task {
        step,
        node: node.to_string(),
        state: stoker_proto::TaskState::from(task.state).into(),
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

impl From<TaskState> for stoker_proto::TaskState {
    fn from(state: TaskState) -> Self {
        match state {
            TaskState::Waiting => Self::Waiting,
            TaskState::Running => Self::Running,
            TaskState::Changed => Self::Changed,
            TaskState::Unchanged => Self::Unchanged,
            TaskState::Skipped => Self::Skipped,
            TaskState::Failed => Self::Failed,
            TaskState::Interrupted => Self::Interrupted,
            TaskState::Cancelled => Self::Cancelled,
        }
    }
}
