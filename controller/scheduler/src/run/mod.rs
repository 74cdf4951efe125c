//! One run: its state, its verdict and its end.
//!
//! [`start`] fills its groups and lays out its tasks. [`progress`] moves each task, [`rollout`] gives out slots, [`offline`]
//! deals with nodes that are unreachable, and [`placing`] keeps the stack's placements in step.

mod abilities;
mod offline;
mod pauses;
mod placing;
mod progress;
mod rendering;
mod rollout;
mod start;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_plan::Plan;

pub use self::offline::OFFLINE_LIMIT;
use self::pauses::Passing;
use self::rendering::Rendering;
use self::rollout::Gate;
pub use self::rollout::STALL_LIMIT;
pub use self::status::{RunStatus, TaskStatus};
use crate::World;
use crate::planning::coverage;
use crate::planning::layout::{Assignment, Layout, TaskId};
use crate::policy::RunPolicy;
use crate::records::{Record, RunRecord, Skip, StepsByNode, TaskRecord, TaskState, Verdict};
use crate::stack::Stack;

/// How often in its course the used part of a run's timeout is stored.
const TIMEOUT_MARKS: u32 = 20;

pub struct Run {
    pub(crate) record: RunRecord,
    pub(crate) plan: Plan,
    pub(crate) policy: RunPolicy,
    /// On the steady clock.
    deadline: Option<Duration>,
    /// What the groups lack, until they are full.
    shortfalls: Vec<String>,
    /// It has no steps until the groups are full.
    layout: Layout,
    steps: Vec<StepState>,
    lanes: BTreeMap<NodeName, Lane>,
    /// Nodes whose next task may be able to start.
    woken: VecDeque<NodeName>,
    /// The steps that may have a task waiting for a slot in the batch.
    gating: BTreeSet<usize>,
    /// The pauses that are not over, by step.
    pauses: BTreeMap<usize, Option<Passing>>,
    /// The number of pauses and tasks that are not over.
    open: usize,
    rendering: Rendering,
}

struct StepState {
    /// One for each of the step's nodes.
    tasks: Vec<Task>,
    open: usize,
    failures: usize,
    gate: Gate,
}

/// One node's way through the run.
#[derive(Default)]
struct Lane {
    /// Its tasks that are not over, in order.
    tasks: VecDeque<TaskId>,
    /// When its first task last had nothing else to wait for. Time offline counts from then at the earliest.
    ready_since: Duration,
    /// It has missed a task, so it must not get the later ones.
    missed: bool,
    /// That task failed.
    failed: bool,
    /// An attempt has been started on it.
    touched: bool,
}

struct Task {
    record: TaskRecord,
    phase: Phase,
    /// The node has said that it had the step before this run, as it may after a restore.
    was_there: bool,
}

enum Phase {
    Idle,
    /// Until this moment on the steady clock: before a retry, or in the rollout's pause after success.
    Resting(Duration),
    /// A worker is rendering it.
    Rendering,
    /// Its attempt was running when the controller stopped, and it is being rendered again.
    Resuming,
    Inspecting(Box<Assignment>),
    /// It would disrupt the node, and waits for a slot in the batch.
    Held(Box<Assignment>),
    /// With what the node says holds it up.
    Running(Box<Assignment>, String),
}

impl Run {
    pub fn record(&self) -> &RunRecord {
        &self.record
    }

    pub(crate) fn stack<'a>(&self, world: &'a World) -> Option<&'a Stack> {
        world.stacks.get(self.record.subject.stack()?)
    }

    /// The nodes that have to catch up.
    pub(crate) fn missed(&self) -> BTreeSet<NodeName> {
        let missed = self.lanes.iter().filter(|(node, lane)| lane.missed && !self.record.removed.contains(*node));
        missed.map(|(node, _)| node.clone()).collect()
    }

    /// For each node that was ahead of a restored controller, the steps that this run has started there.
    pub(crate) fn started_on_nodes_ahead(&self) -> StepsByNode {
        let started = |node: &NodeName| {
            let tasks =
                self.layout.lanes.get(node).into_iter().flatten().filter(|id| self.task(**id).record.attempts > 0);
            tasks.map(|id| self.layout.steps[id.step].id.clone()).collect()
        };
        self.record.inputs.ahead.keys().map(|node| (node.clone(), started(node))).collect()
    }

    /// The nodes that have not finished all of their tasks.
    pub(crate) fn left_out(&self) -> BTreeSet<NodeName> {
        let has_finished = |record: &TaskRecord| {
            record.state.succeeded()
                || matches!(record.state, TaskState::Skipped(Skip::NothingToDo | Skip::NewerOnNode))
        };
        let lanes =
            self.layout.lanes.iter().filter(|(_, lane)| !lane.iter().all(|id| has_finished(&self.task(*id).record)));
        lanes.map(|(node, _)| node.clone()).collect()
    }

    /// Counts a task or a pause as over, and wakes what has waited for its step.
    fn close_one(&mut self, step: usize, world: &mut World) {
        self.open -= 1;
        self.steps[step].open -= 1;
        if self.learn_if_finished(step) {
            if let Some(gap) = self.gap(step, world) {
                return self.halt(Verdict::Failed, gap, world);
            }
            let waiting = self.layout.steps.iter().filter(|run_step| run_step.waits_for.contains(&step));
            self.woken.extend(waiting.flat_map(|run_step| &run_step.targets).map(|target| target.node.clone()));
        }
    }

    /// Says why the run cannot go on past a step that has finished, if that has run nowhere.
    fn gap(&self, step: usize, world: &World) -> Option<String> {
        if self.record.verdict.is_some() {
            return None;
        }
        let is_missed = |id| {
            let node = self.node(id);
            let is_removed = self.record.removed.contains(node);
            match self.task(id).record.state {
                TaskState::Skipped(skip) => is_removed || skip == Skip::Missed,
                TaskState::Waiting | TaskState::Retrying { .. } => {
                    is_removed || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now))
                }
                _ => false,
            }
        };
        coverage::gap(&self.layout, step, self.policy.coverage, is_missed)
    }

    /// Hands a step's results to the templates once none of its tasks is open.
    fn learn_if_finished(&mut self, step: usize) -> bool {
        let state = &self.steps[step];
        if state.open == 0 {
            self.layout.learn(step, state.tasks.iter().map(|task| task.record.outputs()));
        }
        state.open == 0
    }

    pub(crate) fn tick(&mut self, world: &mut World) {
        if !self.is_stopping()
            && let Some((timeout, deadline)) = self.record.timeout.zip(self.deadline)
        {
            let spent = timeout.saturating_sub(deadline.saturating_sub(world.now.steady));
            if spent == timeout {
                let gate = self.gating.first().map(|step| &self.steps[*step].gate.waits_for);
                let cause = self.shortfalls.first().or(gate).filter(|cause| !cause.is_empty());
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                self.halt(
                    Verdict::TimedOut,
                    format!("the run timed out after {}{cause}", humantime::format_duration(timeout)),
                    world,
                );
            } else if spent >= self.record.spent + timeout / TIMEOUT_MARKS {
                self.record.spent = spent;
                world.effects.store(Record::Run(self.record.clone()));
            }
        }
        self.fire_task_timers(world);
        self.fire_gate_timers(world);
    }

    /// Starts no more tasks. After a failure the running ones finish; otherwise they are stopped.
    pub(crate) fn halt(&mut self, verdict: Verdict, message: String, world: &mut World) {
        if self.is_stopping() || (self.record.verdict.is_some() && verdict == Verdict::Failed) {
            return;
        }
        self.record.verdict = Some(verdict);
        self.record.message = message;
        world.effects.store(Record::Run(self.record.clone()));
        self.open -= std::mem::take(&mut self.pauses).len();
        for id in self.lanes.values().flat_map(|lane| lane.tasks.iter().copied()).collect::<Vec<_>>() {
            match self.task(id).record.state {
                TaskState::Running { .. } if self.is_stopping() => self.dispatch(id, world),
                TaskState::Running { .. } => {}
                _ => self.drop_waiting(id, world),
            }
        }
    }

    fn is_stopping(&self) -> bool {
        matches!(self.record.verdict, Some(Verdict::Cancelled | Verdict::TimedOut))
    }

    /// Starts what can start, and ends the run if nothing is left.
    pub(crate) fn proceed(&mut self, world: &mut World) {
        while self.work_pauses(world) || !self.woken.is_empty() {
            while let Some(node) = self.woken.pop_front() {
                self.advance(&node, world);
            }
        }
        self.work_gates(world);
        let awaits_render = self.record.members.is_none()
            || self.rendering.rehearsal.is_some()
            || (self.plan.has_outputs && self.rendering.outputs.is_none());
        if self.open > 0 || (awaits_render && self.record.verdict.is_none()) {
            return self.request_render(world);
        }
        if self.record.verdict.is_none() {
            self.record.verdict = Some(match self.conclude(world) {
                Ok(()) => Verdict::Succeeded,
                Err(message) => {
                    self.record.message = message;
                    Verdict::Failed
                }
            });
        }
        self.record.ended_at = Some(world.now.wall);
    }

    /// Judges a run whose tasks all had their turn.
    fn conclude(&mut self, world: &mut World) -> Result<(), String> {
        let failures: usize = self.steps.iter().map(|step| step.failures).sum();
        if self.record.subject.stack().is_none() && failures > 0 {
            return Err(format!("the command failed on {failures} of {} nodes", self.lanes.len()));
        }
        if failures > 0 {
            self.record.message = format!("{failures} of its tasks failed, as `max_failures` allows");
        }
        let outputs = self.rendering.outputs.take().unwrap_or(Ok(Vec::new())).map_err(|problem| problem.to_string())?;
        world.update_stack(self.record.subject.stack(), |stack| stack.record.outputs = Some(outputs));
        let failed: Vec<_> =
            self.lanes.iter().filter(|(_, lane)| lane.failed).map(|(node, _)| &**node).take(5).collect();
        if failed.is_empty() {
            Ok(())
        } else {
            Err(format!("it failed only on what is new to the stack: {}", failed.join(", ")))
        }
    }

    /// The task that each node is at.
    fn current_tasks(&self) -> Vec<TaskId> {
        self.lanes.values().filter_map(|lane| lane.tasks.front().copied()).collect()
    }

    fn task(&self, id: TaskId) -> &Task {
        &self.steps[id.step].tasks[id.target]
    }

    fn task_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.steps[id.step].tasks[id.target]
    }

    fn node(&self, id: TaskId) -> &NodeName {
        &self.layout.target(id).node
    }
}
