//! The scheduler's state, as the operator's API shows it.

use std::collections::BTreeSet;
use std::sync::Arc;

use stoker_model::facts::ReportedFacts;
use stoker_model::names::NodeName;
use stoker_proto::{RunState, RunStatus, RunSummary, StackNodeList, stack_node_list};
use stoker_scheduler::records::{
    Cause, MemberState, Placement, RunRecord, Subject, SyncState, TaskRecord, TaskState, Verdict,
};
use stoker_scheduler::{Node, Scheduler, Stack, TaskStatus};

pub fn node(node: &Node, scheduler: &Scheduler) -> stoker_proto::Node {
    let record = node.record.clone();
    stoker_proto::Node {
        name: record.name.to_string(),
        labels: record.labels,
        facts: Some(
            ReportedFacts {
                address: record.address,
                machine: record.machine,
                facts: Arc::unwrap_or_clone(record.facts),
            }
            .into(),
        ),
        online: node.offline_since.is_none(),
        drained: record.drained,
        copies: node.clones(scheduler.now()).into_iter().map(Into::into).collect(),
        reserved_for: scheduler.reserved_for(node).map(ToString::to_string).unwrap_or_default(),
    }
}

pub fn stack_nodes(stack: &Stack, scheduler: &Scheduler) -> StackNodeList {
    StackNodeList {
        nodes: nodes(stack, scheduler),
        paused: stack.is_paused() && scheduler.run(&stack.record.last_run).is_none(),
        notices: scheduler.notices_of(stack),
        awaits_health: stack.conditions.values().any(|condition| condition.seen_since.is_none()),
        awaiting_promotion: awaiting_promotion(stack),
        live_revision: live_revision(stack),
        unmanaged: stack.current_plan().map(stoker_client::shown::unmanaged).unwrap_or_default(),
    }
}

pub fn live_revision(stack: &Stack) -> Option<u32> {
    stack.record.good_revisions.last().copied()
}

pub fn awaiting_promotion(stack: &Stack) -> Option<u32> {
    stack.record.candidate.as_ref().map(|candidate| candidate.run.subject.revision())
}

/// A step that a run finds unchanged counts as being of that run's revision, even on a node that is held back.
fn revision_on(node: &NodeName, stack: &Stack) -> u32 {
    let revisions = || stack.placements.on(node).map(|placement| placement.revision);
    match (stack.canary_steps(node), stack.record.good_revisions.last()) {
        (Some(steps), _) => {
            let of_canary = steps.iter().filter_map(|step| stack.placements.get(node, step)).map(|it| it.revision);
            of_canary.max().or(revisions().min()).unwrap_or_default()
        }
        (None, Some(good)) if stack.record.candidate.is_some() => {
            revisions().min().map_or(0, |oldest| oldest.min(*good))
        }
        (None, _) => revisions().min().unwrap_or_default(),
    }
}

pub fn run(stoker_scheduler::RunStatus { record, waits, tasks }: stoker_scheduler::RunStatus) -> RunStatus {
    let tasks = tasks.into_iter().map(task).collect();
    RunStatus { summary: Some(summary(record)), waits, steps: record.steps.clone(), tasks }
}

/// What a stack has on each node.
fn nodes(stack: &Stack, scheduler: &Scheduler) -> Vec<stack_node_list::Node> {
    let names: BTreeSet<_> = stack
        .placements
        .nodes()
        .chain(stack.conditions.keys())
        .chain(stack.members.behind())
        .chain(stack.members.ahead().map(|(node, _)| node))
        .collect();
    let mut names = Vec::from_iter(names);
    names.sort_by_key(|name| name.natural());
    let node = |name: &NodeName| {
        let mut placements: Vec<_> = stack.placements.on(name).collect();
        placements.sort_by_key(|placement| placement.position);
        let step = |placement: &Placement| stack_node_list::Step {
            name: placement.name.clone(),
            revision: placement.revision,
            succeeded: placement.state.has_succeeded(),
        };
        let drift = stack
            .drift
            .get(name)
            .into_iter()
            .flatten()
            .filter_map(|(step, what)| Some(format!("{}: {what}", stack.placements.get(name, step)?.name)));
        let groups = stack
            .members
            .current()
            .iter()
            .filter_map(|(group, members)| Some((group.to_string(), *members.get(name)?)));
        let condition = stack.conditions.get(name);
        stack_node_list::Node {
            groups: groups.collect(),
            health: condition.map(|condition| condition.health.to_string()).unwrap_or_default(),
            since: condition.map_or(0, |condition| condition.since),
            trouble: condition.map(|condition| condition.trouble.clone()).unwrap_or_default(),
            replaced: stack.members.state(name) == MemberState::Replaced,
            revision: revision_on(name, stack),
            name: name.to_string(),
            online: scheduler.fleet().is_online(name),
            traffic: scheduler.traffic_of(name, &stack.record.name).unwrap_or_default(),
            behind: stack.members.sync(name) == SyncState::Behind,
            ahead: matches!(stack.members.sync(name), SyncState::Ahead { .. }),
            steps: placements.into_iter().map(step).collect(),
            drift: drift.collect(),
        }
    };
    names.into_iter().map(node).collect()
}

/// A run that has ended, from its records.
pub fn ended_run(record: &RunRecord, mut tasks: Vec<(u32, NodeName, TaskRecord)>) -> RunStatus {
    tasks.sort_by(|a, b| (a.0, a.1.natural()).cmp(&(b.0, b.1.natural())));
    let tasks = tasks.iter().map(|(step, node, task)| TaskStatus::of_record(*step, node, task)).collect();
    run(stoker_scheduler::RunStatus { record, waits: Vec::new(), tasks })
}

pub fn summary(record: &RunRecord) -> RunSummary {
    let state = match record.ended_at.and(record.verdict) {
        None => RunState::Running,
        Some(Verdict::Succeeded) => RunState::Succeeded,
        Some(Verdict::Failed) => RunState::Failed,
        Some(Verdict::Cancelled) => RunState::Cancelled,
        Some(Verdict::TimedOut) => RunState::TimedOut,
        Some(Verdict::AwaitingPromotion) => RunState::AwaitingPromotion,
    };
    let (stack, revision) = match &record.subject {
        Subject::Stack { name, revision, .. } => (name.to_string(), *revision),
        Subject::Command(_) => (String::new(), 0),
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
            Some(Cause::Promote { .. }) => stoker_proto::Cause::Promote,
            Some(Cause::SharedOutputs) => stoker_proto::Cause::SharedOutputs,
            Some(Cause::Restart) => stoker_proto::Cause::Restart,
            Some(Cause::Drain { .. }) => stoker_proto::Cause::Drain,
            Some(Cause::Resume { .. }) => stoker_proto::Cause::Resume,
            Some(Cause::Job) => stoker_proto::Cause::Job,
            None => stoker_proto::Cause::Command,
        }
        .into(),
        what: record.what.clone(),
        rolls_back: match record.subject.cause() {
            Some(Cause::AutomaticRollback { of }) => of.to_string(),
            _ => String::new(),
        },
        continued_by: record.continued_by.as_ref().map(ToString::to_string).unwrap_or_default(),
        rolled_back_by: record.rolled_back_by.as_ref().map(ToString::to_string).unwrap_or_default(),
    }
}

fn task(TaskStatus { step, node, record, message, is_queued }: TaskStatus) -> stoker_proto::Task {
    stoker_proto::Task {
        step,
        node: node.to_string(),
        state: task_state(&record.state).into(),
        message,
        attempt: record.attempts,
        exit_status: record.report.exit_status,
        signal: record.report.signal,
        tail: record.report.tail.clone(),
        started_at: record.started_at,
        ended_at: record.ended_at,
        queued: is_queued,
    }
}

pub fn task_state(state: &TaskState) -> stoker_proto::TaskState {
    use stoker_proto::TaskState as Shown;
    match state {
        TaskState::Waiting | TaskState::Retrying { .. } => Shown::Waiting,
        TaskState::Running { .. } => Shown::Running,
        TaskState::Changed => Shown::Changed,
        TaskState::Unchanged => Shown::Unchanged,
        TaskState::Skipped(_) => Shown::Skipped,
        TaskState::Failed { .. } => Shown::Failed,
        TaskState::Interrupted { .. } => Shown::Interrupted,
        TaskState::Cancelled => Shown::Cancelled,
    }
}
