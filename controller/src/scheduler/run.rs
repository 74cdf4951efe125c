//! A run as a whole: its groups, its verdict and its end. [`super::progress`] moves its tasks.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use stoker_proto::Job;

use super::records::{Record, RunRecord, Seats, TaskRecord, TaskState, Verdict};
use super::seating::{self, Seating};
use super::{UnfinishedRun, World};
use crate::names::NodeName;
use crate::plan::{Member, Members, Plan, Render};
use crate::problem::Problem;

pub struct Run {
    pub(super) record: RunRecord,
    pub(super) plan: Plan,
    /// On the steady clock.
    deadline: Option<Duration>,
    /// What the groups lack, until they are full.
    pub(super) short: Vec<String>,
    /// `None` until the groups are full.
    pub(super) render: Option<Box<dyn Render>>,
    pub(super) steps: Vec<StepState>,
    pub(super) lanes: BTreeMap<NodeName, Lane>,
    /// Nodes whose next task may be able to start.
    pub(super) woken: VecDeque<NodeName>,
    /// Tasks that are not over.
    pub(super) open: usize,
}

pub(super) struct StepState {
    /// In the order of the step's nodes.
    pub tasks: Vec<Task>,
    pub open: usize,
    pub failures: usize,
}

/// One node's way through the run.
#[derive(Default)]
pub(super) struct Lane {
    /// Its tasks that are not over, in order.
    pub tasks: VecDeque<TaskId>,
    /// When its first task last had nothing else to wait for. Time offline counts from then at the earliest.
    pub ready_since: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TaskId {
    pub step: usize,
    pub seat: usize,
}

pub(super) struct Task {
    pub member: Member,
    pub record: TaskRecord,
    pub phase: Phase,
}

pub(super) enum Phase {
    Idle,
    /// Until this moment on the steady clock, before a retry.
    Resting(Duration),
    Inspecting(Box<Work>),
    /// With what the node says holds it up.
    Running(Box<Work>, String),
}

pub(super) struct Work {
    pub job: Job,
    pub retries: u32,
}

impl Run {
    /// Makes a run, or says what is wrong with it. It has no effects until [`Self::begin`].
    pub(super) fn accept(mut record: RunRecord, plan: Plan, seats: &Seats, world: &World) -> Result<Self, Problem> {
        record.steps = plan.steps.iter().map(|step| step.name.to_string()).collect();
        let mut run = Self::new(record, plan, world);
        run.seat(seats, world)?;
        Ok(run)
    }

    pub(super) fn restore(UnfinishedRun { record, plan, tasks }: UnfinishedRun, world: &mut World) -> Self {
        let mut run = Self::new(record, plan, world);
        if let Some(members) = run.record.members.clone() {
            run.lay_out(&members, tasks.into_iter().map(|(step, node, task)| ((step as usize, node), task)).collect());
            run.resume_tasks(world);
        }
        run
    }

    fn new(record: RunRecord, plan: Plan, world: &World) -> Self {
        let elapsed = Duration::from_millis(u64::try_from(world.now.wall - record.started_at).unwrap_or(0));
        let deadline = record.timeout.map(|timeout| world.now.steady.saturating_add(timeout.saturating_sub(elapsed)));
        Self {
            record,
            plan,
            deadline,
            short: Vec::new(),
            render: None,
            steps: Vec::new(),
            lanes: BTreeMap::new(),
            woken: VecDeque::new(),
            open: 0,
        }
    }

    pub fn record(&self) -> &RunRecord {
        &self.record
    }

    /// Stores the run, and the seats if its groups are full.
    pub(super) fn begin(&mut self, world: &mut World) {
        if let Some(members) = &self.record.members {
            world.update_stack(self.record.subject.stack(), |stack| {
                stack.seats = seating::seats(&self.plan.groups, members)
            });
        }
        world.store(Record::Run(self.record.clone()));
    }

    /// Tries again to fill the groups, if they are not full.
    pub(super) fn form_groups(&mut self, world: &mut World) {
        if self.render.is_some() || self.record.verdict.is_some() {
            return;
        }
        let seats =
            self.record.subject.stack().and_then(|name| world.stacks.get(name)).map(|stack| stack.seats.clone());
        match self.seat(&seats.unwrap_or_default(), world) {
            Ok(()) if self.render.is_some() => self.begin(world),
            Ok(()) => {}
            Err(problem) => self.halt(Verdict::Failed, problem.to_string(), world),
        }
    }

    fn seat(&mut self, seats: &Seats, world: &World) -> Result<(), Problem> {
        match seating::seat(&self.plan.groups, seats, &world.fleet)? {
            Seating::Short(short) => self.short = short,
            Seating::Full(members) => {
                self.rehearse(&members)?;
                self.lay_out(&members, BTreeMap::new());
                self.record.members = Some(members);
            }
        }
        Ok(())
    }

    /// Renders every task as far as it can be without outputs, so that a mistake shows before any node is touched.
    fn rehearse(&self, members: &Members) -> Result<(), Problem> {
        let render = self.plan.recipe.clone().bind(members);
        for (position, step) in self.plan.steps.iter().enumerate() {
            for member in step.nodes(members) {
                let on_node = |problem: Problem| {
                    problem.at.problem(format!("{} (for the node {})", problem.message, member.name))
                };
                render.step(position, member).map_err(on_node)?;
            }
        }
        render.outputs().map(drop)
    }

    fn lay_out(&mut self, members: &Members, mut stored: BTreeMap<(usize, NodeName), TaskRecord>) {
        self.short.clear();
        self.render = Some(self.plan.recipe.clone().bind(members));
        for step in 0..self.plan.steps.len() {
            let mut state = StepState { tasks: Vec::new(), open: 0, failures: 0 };
            for (seat, member) in self.plan.steps[step].nodes(members).into_iter().enumerate() {
                let record = stored.remove(&(step, member.name.clone())).unwrap_or_default();
                state.failures += usize::from(record.state.failed());
                if !record.state.is_over() {
                    state.open += 1;
                    self.lanes.entry(member.name.clone()).or_default().tasks.push_back(TaskId { step, seat });
                }
                state.tasks.push(Task { member: member.clone(), record, phase: Phase::Idle });
            }
            self.open += state.open;
            self.steps.push(state);
            self.learn_if_through(step);
        }
        self.woken = self.lanes.keys().cloned().collect();
    }

    /// Hands a step's results to the templates once none of its tasks is open.
    pub(super) fn learn_if_through(&mut self, step: usize) -> bool {
        let state = &self.steps[step];
        if let Some(render) = self.render.as_mut().filter(|_| state.open == 0) {
            let results = state
                .tasks
                .iter()
                .map(|task| (&task.member, task.record.state.succeeded().then_some(&task.record.outputs)));
            render.learn(step, &results.collect::<Vec<_>>());
        }
        state.open == 0
    }

    pub(super) fn tick(&mut self, world: &mut World) {
        if let Some(timeout) =
            self.record.timeout.filter(|_| self.deadline.is_some_and(|deadline| deadline <= world.now.steady))
        {
            let lacking = self.short.first().map(|short| format!(": {short}")).unwrap_or_default();
            self.halt(
                Verdict::TimedOut,
                format!("the run timed out after {}{lacking}", humantime::format_duration(timeout)),
                world,
            );
        }
        self.fire_task_timers(world);
    }

    /// Starts no more tasks. After a failure the running ones finish; otherwise they are stopped.
    pub(super) fn halt(&mut self, verdict: Verdict, message: String, world: &mut World) {
        if self.is_stopping() || (self.record.verdict.is_some() && verdict == Verdict::Failed) {
            return;
        }
        (self.record.verdict, self.record.message) = (Some(verdict), message);
        world.store(Record::Run(self.record.clone()));
        for id in self.lanes.values().flat_map(|lane| lane.tasks.iter().copied()).collect::<Vec<_>>() {
            match self.task(id).record.state {
                TaskState::Running if self.is_stopping() => self.remind(id, world),
                TaskState::Running => {}
                _ => self.drop_waiting(id, world),
            }
        }
    }

    pub(super) fn is_stopping(&self) -> bool {
        matches!(self.record.verdict, Some(Verdict::Cancelled | Verdict::TimedOut))
    }

    /// Starts what can start, and ends the run if nothing is left.
    pub(super) fn proceed(&mut self, world: &mut World) {
        while let Some(node) = self.woken.pop_front() {
            self.advance(&node, world);
        }
        if self.open > 0 || (self.render.is_none() && self.record.verdict.is_none()) {
            return;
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
        world.store(Record::Run(self.record.clone()));
    }

    /// Judges a run whose tasks all had their turn.
    fn conclude(&mut self, world: &mut World) -> Result<(), String> {
        let failures: usize = self.steps.iter().map(|step| step.failures).sum();
        if self.record.subject.stack().is_none() && failures > 0 {
            return Err(format!(
                "the command failed on {failures} of {} nodes",
                self.steps.iter().map(|step| step.tasks.len()).sum::<usize>()
            ));
        }
        let outputs =
            self.render.as_ref().map(|render| render.outputs()).transpose().map_err(|problem| problem.to_string())?;
        world.update_stack(self.record.subject.stack(), |stack| stack.outputs = outputs);
        Ok(())
    }

    pub(super) fn task(&self, id: TaskId) -> &Task {
        &self.steps[id.step].tasks[id.seat]
    }

    pub(super) fn task_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.steps[id.step].tasks[id.seat]
    }
}
