//! A run as a whole: its groups, its verdict and its end. [`self::progress`] moves its tasks.

mod pauses;
mod placing;
pub(crate) mod progress;
mod rendering;
pub(crate) mod rollout;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{AttemptId, Report};
use stoker_plan::{Plan, RenderContext, StepKind};

use self::pauses::Passing;
use self::rendering::Rendering;
use self::rollout::Gate;
use crate::arrange::arrange;
use crate::layout::{Assignment, Layout, TaskId};
use crate::policy::RunPolicy;
use crate::records::{Record, RunRecord, StepsByNode, TaskRecord, TaskState, Verdict};
use crate::rehearsals::{Rehearsals, Rehearsed};
use crate::stack::Stack;
use crate::{Now, Refusal, UnfinishedRun, World, coverage, membership};

/// How often in its course the used part of a run's timeout is stored.
const TIMEOUT_MARKS: u32 = 20;

pub struct Run {
    pub(crate) record: RunRecord,
    pub(crate) plan: Plan,
    pub(crate) policy: RunPolicy,
    /// On the steady clock.
    deadline: Option<Duration>,
    /// What the groups lack, until they are full.
    pub(crate) shortfalls: Vec<String>,
    /// It has no stages until the groups are full.
    pub(crate) layout: Layout,
    pub(crate) steps: Vec<StepState>,
    pub(crate) lanes: BTreeMap<NodeName, Lane>,
    /// Nodes whose next task may be able to start.
    pub(crate) woken: VecDeque<NodeName>,
    /// The steps that may have a task waiting for a slot in the batch.
    pub(crate) gating: BTreeSet<usize>,
    /// The pauses that are not over, by step.
    pub(crate) pauses: BTreeMap<usize, Option<Passing>>,
    /// The number of pauses and tasks that are not over.
    pub(crate) open: usize,
    pub(crate) rendering: Rendering,
    /// Results for tasks that are [`Phase::Resuming`]. They are neither stored nor acknowledged yet.
    pub(crate) held_results: BTreeMap<NodeName, (AttemptId, Report)>,
}

pub(crate) struct StepState {
    /// One for each of the stage's nodes.
    pub tasks: Vec<Task>,
    pub open: usize,
    pub failures: usize,
    pub gate: Gate,
}

/// One node's way through the run.
#[derive(Default)]
pub(crate) struct Lane {
    /// Its tasks that are not over, in order.
    pub tasks: VecDeque<TaskId>,
    /// When its first task last had nothing else to wait for. Time offline counts from then at the earliest.
    pub ready_since: Duration,
    /// It has missed a task, so it must not get the later ones.
    pub missed: bool,
    /// That task failed.
    pub failed: bool,
    /// An attempt has been started on it.
    pub touched: bool,
}

pub(crate) struct Task {
    pub record: TaskRecord,
    pub phase: Phase,
    /// The node has said that it had the step before this run, as it may after a restore.
    pub was_there: bool,
}

pub(crate) enum Phase {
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

/// A part of `whole` that is as good as random, and the same for all of a node's tasks in a run.
fn jitter(whole: Duration, run: &RunId, node: &NodeName) -> Duration {
    let chance = || u32::from_str_radix(&stoker_model::digest::of(format!("{run} {node}"))[..8], 16).unwrap_or(0);
    if whole.is_zero() { whole } else { whole.mul_f64(f64::from(chance()) / f64::from(u32::MAX)) }
}

impl Run {
    /// Makes a run, or says what is wrong with it. It has no effects until [`Self::begin`].
    pub(crate) fn accept(
        mut record: RunRecord,
        plan: Plan,
        stack: Option<&Stack>,
        world: &World,
        rehearsals: &Rehearsals,
    ) -> Result<Self, Refusal> {
        let arranged = arrange(&mut record, &plan, stack, world, rehearsals)?.approved()?;
        let mut run = Self::new(record, plan, world);
        run.take(arranged, world);
        Ok(run)
    }

    /// A run that must be stored before it can be rehearsed. [`Self::form_groups`] goes on with it.
    pub(crate) fn unrehearsed(record: RunRecord, plan: Plan, world: &World) -> Self {
        Self::new(record, plan, world)
    }

    pub(crate) fn restore(UnfinishedRun { record, plan, tasks }: UnfinishedRun, world: &mut World) -> Self {
        let mut run = Self::new(record, plan.clone().unwrap_or_else(|_| Plan::empty()), world);
        if let Err(cause) = plan {
            run.cannot_resume(&cause, world);
        } else if let Some(members) = run.record.members.clone() {
            let stack = run.stack(world);
            let context = Arc::new(RenderContext {
                source: run.plan.source.clone(),
                members,
                former_members: stack.map(|stack| stack.record.reconcile.former_members.clone()).unwrap_or_default(),
                sole_members: stack.map(|stack| stack.record.reconcile.sole_members.clone()).unwrap_or_default(),
                ids: run.record.ids.clone(),
                feeds: world.documents(&run.record.inputs.feeds),
            });
            let layout = Layout::new(stack, &run.plan, context.clone()).with_removals(&run.record.removals);
            let tasks = tasks.into_iter().map(|(step, node, task)| ((step as usize, node), task));
            run.lay_out(layout, tasks.collect(), world);
            run.resume_tasks(world);
            match Rehearsed::of_fixed(&run.plan, &context) {
                Some(rehearsed) => run.take_rehearsal(rehearsed, world),
                None => run.rendering.rehearsal = Some(context),
            }
        }
        run
    }

    fn cannot_resume(&mut self, cause: &str, world: &mut World) {
        self.halt(Verdict::Failed, format!("the restarted controller cannot resume the run: {cause}"), world);
    }

    /// The rehearsal is for picking the members or, after a restart, for the members that the run has.
    pub(crate) fn take_rehearsal(&mut self, rehearsed: Rehearsed, world: &mut World) {
        if self.record.members.is_none() {
            return self.arrange_with(&rehearsed.into(), world);
        }
        match &rehearsed.result {
            Ok(rehearsal) => {
                self.layout.take_rehearsal(rehearsal);
                self.declare_intents(world);
            }
            Err(problem) => self.cannot_resume(&problem.to_string(), world),
        }
        for id in self.current_tasks() {
            if matches!(self.task(id).phase, Phase::Resuming) {
                self.render(id, world);
            }
        }
        self.woken.extend(self.lanes.keys().cloned());
    }

    fn new(record: RunRecord, plan: Plan, world: &World) -> Self {
        let deadline =
            record.timeout.map(|timeout| world.now.steady.saturating_add(timeout.saturating_sub(record.spent)));
        Self {
            policy: RunPolicy::of(&record.subject),
            record,
            plan,
            deadline,
            shortfalls: Vec::new(),
            layout: Layout::empty(),
            steps: Vec::new(),
            lanes: BTreeMap::new(),
            woken: VecDeque::new(),
            gating: BTreeSet::new(),
            pauses: BTreeMap::new(),
            open: 0,
            rendering: Rendering::default(),
            held_results: BTreeMap::new(),
        }
    }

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
            tasks.map(|id| self.layout.stages[id.step].id.clone()).collect()
        };
        self.record.inputs.ahead.keys().map(|node| (node.clone(), started(node))).collect()
    }

    /// The nodes that have not finished all of their tasks.
    pub(crate) fn left_out(&self) -> BTreeSet<NodeName> {
        let has_finished =
            |record: &TaskRecord| !record.missed && (record.state.succeeded() || record.state == TaskState::Skipped);
        let lanes =
            self.layout.lanes.iter().filter(|(_, lane)| !lane.iter().all(|id| has_finished(&self.task(*id).record)));
        lanes.map(|(node, _)| node.clone()).collect()
    }

    /// Stores the run, and the membership if its groups are full.
    pub(crate) fn begin(&mut self, world: &mut World) {
        if let Some(members) = &self.record.members {
            self.keep_revision_secrets(world);
            let membership = membership::of_members(&self.plan.groups, members);
            world.update_stack(self.record.subject.stack(), |stack| stack.set_membership(membership, self));
        }
        // The membership no longer says who has left, so a later run must be told, should this one not get that far.
        if self.policy.is_automatic() {
            for id in self.layout.lanes.values().flatten() {
                self.mark_pending_removal(*id, world);
            }
        }
        self.keep_forbidden_removals(world);
        self.declare_intents(world);
        world.store(Record::Run(self.record.clone()));
    }

    fn declare_intents(&self, world: &mut World) {
        if let Some(stack) = self.record.subject.stack().and_then(|name| world.stacks.get_mut(name)) {
            stack.intents = self.layout.intents();
        }
    }

    /// Tries again to fill the groups, if they are not full.
    pub(crate) fn form_groups(&mut self, world: &mut World) {
        if self.rendering.rehearsal.is_none() {
            self.arrange_with(&Rehearsals::default(), world);
        }
    }

    fn arrange_with(&mut self, rehearsals: &Rehearsals, world: &mut World) {
        if self.record.members.is_some() || self.record.verdict.is_some() {
            return;
        }
        let stack = self.stack(world);
        match arrange(&mut self.record, &self.plan, stack, world, rehearsals).and_then(|arranged| arranged.approved()) {
            Ok(arranged) => self.take(arranged, world),
            Err(Refusal::Unrehearsed(context)) => {
                self.shortfalls.clear();
                self.rendering.rehearsal = Some(context);
            }
            Err(refusal) => self.halt(Verdict::Failed, refusal.to_string(), world),
        }
        if self.record.members.is_some() {
            self.begin(world);
        }
    }

    fn take(&mut self, arranged: Result<Layout, Vec<String>>, world: &World) {
        match arranged {
            Ok(layout) => self.lay_out(layout, BTreeMap::new(), world),
            Err(short) => self.shortfalls = short,
        }
    }

    /// Gives the run its tasks. After a restart, `stored` has those that had begun, by step and node.
    fn lay_out(&mut self, layout: Layout, mut stored: BTreeMap<(usize, NodeName), TaskRecord>, world: &World) {
        self.layout = layout;
        self.shortfalls.clear();
        self.choose_rollouts(world);
        for step in 0..self.layout.stages.len() {
            self.steps.push(StepState { tasks: Vec::new(), open: 0, failures: 0, gate: Gate::default() });
            let is_pause = self.plan.steps.get(step).is_some_and(|planned| matches!(planned.kind, StepKind::Pause));
            if is_pause && self.record.verdict.is_none() {
                self.pauses.insert(step, None);
                self.steps[step].open += 1;
            }
            for target in 0..self.layout.stages[step].targets.len() {
                let id = TaskId { step, target };
                let record = stored.remove(&(step, self.node(id).clone())).unwrap_or_default();
                self.add_task(id, record, world.now);
            }
            self.open += self.steps[step].open;
            self.learn_if_finished(step);
        }
        self.woken = self.lanes.keys().cloned().collect();
    }

    /// A step may have other rollout rules for as long as no earlier run has put it on any node.
    fn choose_rollouts(&mut self, world: &World) {
        let placements = self.stack(world).into_iter().flat_map(|stack| stack.placements.values().flatten());
        let from_earlier_runs =
            placements.filter(|(_, placement)| placement.added_by.as_ref() != Some(&self.record.id));
        let established: BTreeSet<_> = from_earlier_runs.map(|(id, _)| id).collect();
        for (planned, stage) in self.plan.steps.iter().zip(&mut self.layout.stages) {
            if let StepKind::Tasks { install_rollout: Some(rollout), .. } = planned.kind
                && !established.contains(&stage.id)
            {
                stage.rollout = rollout;
            }
        }
    }

    /// Adds the next task of a step, and counts what its record says has happened already.
    fn add_task(&mut self, id: TaskId, record: TaskRecord, now: Now) {
        let stage = &mut self.layout.stages[id.step];
        let target = &mut stage.targets[id.target];
        target.absent |= record.absent;

        let lane = self.lanes.entry(target.node.clone()).or_default();
        lane.missed |= record.missed;
        lane.failed |= record.missed && record.state.failed() && !stage.only_stops;
        lane.touched |= record.attempts > 0;

        let step = &mut self.steps[id.step];
        if record.state.failed() && !record.missed {
            step.failures += 1;
        }
        if !record.state.is_over() {
            step.open += 1;
            lane.tasks.push_back(id);
        }

        let delay = if record.state == TaskState::Waiting && stage.reads_feeds {
            // So that the nodes do not all take a new document of a feed at once.
            jitter(self.record.inputs.spread, &self.record.id, &target.node)
        } else if record.admitted && record.state.succeeded() {
            // How much of the rollout's pause had passed before a restart is not known, so it begins again.
            stage.rollout.pause
        } else {
            Duration::ZERO
        };
        let phase = if delay.is_zero() { Phase::Idle } else { Phase::Resting(now.steady + delay) };
        step.tasks.push(Task { record, phase, was_there: false });
    }

    /// Counts a task or a pause as over, and wakes what has waited for its step.
    pub(crate) fn close_one(&mut self, step: usize, world: &mut World) {
        self.open -= 1;
        self.steps[step].open -= 1;
        if self.learn_if_finished(step) {
            if let Some(gap) = self.gap(step, world) {
                return self.halt(Verdict::Failed, gap, world);
            }
            let waiting = self.layout.stages.iter().filter(|stage| stage.waits_for.contains(&step));
            self.woken.extend(waiting.flat_map(|stage| &stage.targets).map(|target| target.node.clone()));
        }
    }

    /// Says why the run cannot go on past a step that has finished, if that has run nowhere.
    fn gap(&self, step: usize, world: &World) -> Option<String> {
        if self.record.verdict.is_some() {
            return None;
        }
        let is_missed = |id| {
            let record = &self.task(id).record;
            let node = self.node(id);
            let is_removed = self.record.removed.contains(node);
            match record.state {
                TaskState::Skipped => is_removed || (record.missed && !record.uses_last_result),
                TaskState::Waiting => {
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
            self.layout.learn(
                step,
                state.tasks.iter().map(|task| {
                    (task.record.state.succeeded() || task.record.uses_last_result).then_some(&task.record.outputs)
                }),
            );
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
                world.store(Record::Run(self.record.clone()));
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
        world.store(Record::Run(self.record.clone()));
        self.open -= std::mem::take(&mut self.pauses).len();
        for id in self.lanes.values().flat_map(|lane| lane.tasks.iter().copied()).collect::<Vec<_>>() {
            match self.task(id).record.state {
                TaskState::Running if self.is_stopping() => self.dispatch(id, world),
                TaskState::Running => {}
                _ => self.drop_waiting(id, world),
            }
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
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
    pub(crate) fn current_tasks(&self) -> Vec<TaskId> {
        self.lanes.values().filter_map(|lane| lane.tasks.front().copied()).collect()
    }

    pub(crate) fn task(&self, id: TaskId) -> &Task {
        &self.steps[id.step].tasks[id.target]
    }

    pub(crate) fn task_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.steps[id.step].tasks[id.target]
    }

    pub(crate) fn node(&self, id: TaskId) -> &NodeName {
        &self.layout.target(id).node
    }
}
