//! One run: its state, its verdict and its end.
//!
//! | module | does |
//! |---|---|
//! | [`start`] | fills the groups and lays out the tasks |
//! | [`progress`] | brings each node's next task as far as its inspection |
//! | [`dispatch`] | tells a node what its task asks of it |
//! | [`inspection`] | acts on what the node has found |
//! | [`attempt`] | starts a task's attempts, and takes their results |
//! | [`ending`] | ends a task |
//! | [`ahead`] | has a node inspect its tasks before their turn |
//! | [`unaffected`] | spares an automatic run the inspections whose findings are known |
//! | [`settling`] | lets a node's next task begin while an earlier one settles |
//! | [`rollout`] | holds the tasks that disrupt, and probes their steps |
//! | [`known_health`] | spares most nodes of a large rollout its probes |
//! | [`slots`] | gives out slots, by the [`budget`] of each step that a task takes down |
//! | [`leaving_traffic`] | has the balancers take a node out of traffic before its attempt starts |
//! | [`verification`] | lets the run succeed only if all is up, by the [`watchlist`], which has the [`neighbours`] that were up before |
//! | [`suspects`] | decides when a step that is not healthy fails the run |
//! | [`probing`] | keeps the rounds of probes that those ask for |
//! | [`offline`] | deals with nodes that are unreachable |
//! | [`promotion`] | defers the tasks that must wait for an operator's promotion |
//! | [`once_per`] | gives a `once_per` script to one node |
//! | [`placing`] | keeps the stack's placements in step |

mod abilities;
mod ahead;
mod attempt;
mod availability;
mod budget;
mod command;
mod dispatch;
mod ending;
mod impact;
mod inspection;
mod known_health;
mod leaving_traffic;
mod neighbours;
mod offline;
mod once_per;
mod pauses;
mod placing;
mod probing;
mod progress;
mod promotion;
mod rendering;
mod rollout;
mod settling;
mod slots;
mod start;
mod status;
mod suspects;
mod unaffected;
mod verification;
mod watchlist;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::names::{NodeName, selects, some_of};
use stoker_plan::Plan;

use self::ahead::Ahead;
use self::command::CommandClock;
use self::impact::Impact;
use self::leaving_traffic::LeavingTraffic;
use self::neighbours::Neighbours;
pub use self::offline::OFFLINE_LIMIT;
use self::pauses::Passing;
use self::probing::Rounds;
use self::rendering::Rendering;
use self::rollout::Gate;
pub use self::rollout::STALL_LIMIT;
pub use self::status::{RunStatus, TaskStatus};
use self::verification::Verification;
use crate::World;
use crate::disruptions::RolloutId;
use crate::membership::selection::Shortfall;
use crate::node_map::NodeMap;
use crate::planning::coverage::{self, Absence};
use crate::planning::layout::{Assignment, Layout, TaskId};
use crate::policy::{Applies, RunPolicy};
use crate::probes::StepOnNode;
use crate::records::{Record, RunRecord, Skip, StepRef, StepsByNode, TaskRecord, TaskState, Verdict};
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
    shortfall: Shortfall,
    /// How many nodes have enrolled since then that a group may take.
    enrolled: usize,
    /// It has no steps until the groups are full.
    layout: Layout,
    steps: Vec<StepState>,
    lanes: NodeMap<Lane>,
    /// Nodes whose next task may be able to start.
    woken: VecDeque<NodeName>,
    /// The steps that may have a task waiting for a slot in the batch.
    gating: BTreeSet<usize>,
    /// The pauses that are not over, by step.
    pauses: BTreeMap<usize, Option<Passing>>,
    /// The number of pauses and tasks that are not over.
    open: usize,
    /// An attempt has been started.
    has_changed_a_node: bool,
    rendering: Rendering,
    rounds: Rounds,
    verification: Verification,
    /// The nodes that were disrupted although a balancer had not drained them.
    disrupted_in_traffic: BTreeSet<NodeName>,
    /// For `controller exec`.
    command_clock: Option<CommandClock>,
}

struct StepState {
    /// One for each of the step's nodes.
    tasks: Vec<Task>,
    open: usize,
    failures: usize,
    gate: Gate,
    /// It has finished, and it or a step that it has waited for has tasks that are deferred.
    awaits_promotion: bool,
    /// It has finished, and has left work undone on all of its nodes, so the steps that wait for it are deferred too.
    is_withheld: bool,
    /// For a step with `once_per`: the position of the node that runs the script.
    runner: Option<usize>,
}

/// One node's way through the run.
#[derive(Default)]
struct Lane {
    /// Its tasks that are not over, in order, without those that are `settling`.
    tasks: VecDeque<TaskId>,
    /// Those whose attempts only watch their services settle, so that the next may begin.
    settling: Vec<TaskId>,
    /// The next task has turned out to be one that cannot.
    awaits_settling: bool,
    neighbours: Neighbours,
    ahead: Option<Ahead>,
    /// When its first task last had nothing else to wait for. Time offline counts from then at the earliest.
    ready_since: Duration,
    participation: Participation,
    /// An attempt has been started on it.
    touched: bool,
    /// Its tasks that would change it are deferred: it is outside the run's limit, or an earlier task was deferred.
    is_held_back: bool,
}

/// A node that has missed a task must not get the later ones.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
enum Participation {
    #[default]
    TakesPart,
    Missed,
    /// The task that it has missed has failed.
    Failed,
}

impl Lane {
    fn leave_out(&mut self, why: Participation) {
        self.participation = self.participation.max(why);
    }

    fn is_left_out(&self) -> bool {
        self.participation != Participation::TakesPart
    }
}

struct Task {
    record: TaskRecord,
    phase: Phase,
    /// The node has said that it had the step before this run, as it may after a restore.
    was_there: bool,
    /// The step was unchanged, and healthy as far as was known then.
    was_healthy: bool,
    /// When the inspection showed all that a probe would, and all was well. On the steady clock.
    proved_at: Option<Duration>,
    /// As the last inspection found it.
    impact: Impact,
}

impl Lane {
    /// The tasks that the node is at.
    fn active(&self) -> impl Iterator<Item = TaskId> {
        self.settling.iter().chain(self.tasks.front()).copied()
    }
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
    /// It may start, once the balancers have done their part.
    LeavingTraffic(Box<LeavingTraffic>),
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
        let missed =
            self.lanes.iter().filter(|(node, lane)| lane.is_left_out() && !self.record.removed.contains(*node));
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
        // The promotion gives deferred tasks their turn.
        if self.record.verdict.is_some() || self.tasks_of(step).any(|id| self.task(id).record.state.is_deferred()) {
            return None;
        }
        let is_drained = |id| self.policy.is_release && self.leaves_out_drained(id, world);
        let has_lost_its_script = self.has_skipped_due_script(step, world);
        let is_missed = |id: TaskId| {
            let node = self.node(id);
            let is_out = self.record.removed.contains(node) || is_drained(id);
            match self.task(id).record.state {
                TaskState::Skipped(_) if id.step == step && has_lost_its_script => true,

                TaskState::Skipped(skip) => is_out || skip == Skip::Missed,
                TaskState::Waiting | TaskState::Retrying { .. } => {
                    is_out || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now))
                }
                _ => false,
            }
        };
        let why = if self.tasks_of(step).any(is_drained) { Absence::Drained } else { Absence::Offline };
        coverage::gap(&self.layout, step, self.policy.coverage, is_missed, why)
    }

    /// Hands a step's results to the templates once none of its tasks is open.
    fn learn_if_finished(&mut self, step: usize) -> bool {
        if self.steps[step].open > 0 {
            return false;
        }
        self.note_deferred_tasks(step);
        let outputs = self.steps[step].tasks.iter().map(|task| task.record.outputs());
        if self.layout.steps[step].once_per.is_some() {
            // Templates must not see which node has run the script, since that differs from run to run.
            let of_any = outputs.clone().flatten().next();
            self.layout.learn(step, outputs.map(|_| of_any));
        } else {
            self.layout.learn(step, outputs);
        }
        true
    }

    pub(crate) fn tick(&mut self, world: &mut World) {
        if !self.is_stopping()
            && let Some((timeout, deadline)) = self.record.timeout.zip(self.deadline)
        {
            let spent = timeout.saturating_sub(deadline.saturating_sub(world.now.steady));
            if spent == timeout {
                let gate = self.gating.first().map(|step| &self.steps[*step].gate.waits_for);
                let unverified = self.verification.waits.first();
                let cause = self.shortfall.lines.first().or(unverified).or(gate).filter(|cause| !cause.is_empty());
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
        if self.enrolled > 0 {
            self.form_groups(world);
        }
        self.fire_command_timer(world);
        self.fire_task_timers(world);
        self.rounds.give_up_on_silent_nodes(world);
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
        self.close_gates(world);
        for id in
            self.lanes.values().flat_map(|lane| lane.settling.iter().chain(&lane.tasks).copied()).collect::<Vec<_>>()
        {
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
        loop {
            while let Some(node) = self.woken.pop_front() {
                self.advance(&node, world);
            }
            if self.work_pauses(world) || self.end_complete_rounds(world) {
                continue;
            }
            self.begin_gate_rounds(world);
            self.begin_verification_round(world);
            if self.woken.is_empty() && !self.rounds.has_complete() {
                break;
            }
        }
        if self.open > 0 || (self.awaits_last_render() && self.record.verdict.is_none()) {
            return self.request_render(world);
        }
        if self.record.verdict.is_none() && !self.verification.has_passed() {
            return;
        }
        if self.record.verdict.is_none() {
            self.record.verdict = Some(match self.conclude(world) {
                Ok(()) if self.has_deferred_tasks() => Verdict::AwaitingPromotion,
                Ok(()) => Verdict::Succeeded,
                Err(message) => {
                    self.record.message = message;
                    Verdict::Failed
                }
            });
        }
        self.record.ended_at = Some(world.now.wall);
    }

    /// Whether the run has yet to be rehearsed, or to have the stack's outputs rendered.
    fn awaits_last_render(&self) -> bool {
        self.record.members.is_none()
            || self.rendering.rehearsal.is_some()
            || (self.plan.has_outputs && self.rendering.outputs.is_none())
    }

    /// For nodes whose tasks may have waited for another run or for a balancer.
    pub(crate) fn wake<'a>(&mut self, nodes: impl Iterator<Item = &'a NodeName>) {
        self.woken.extend(nodes.filter(|node| self.lanes.contains_key(node)).cloned());
    }

    /// Judges a run whose tasks all had their turn.
    fn conclude(&mut self, world: &mut World) -> Result<(), String> {
        let failures: usize = self.steps.iter().map(|step| step.failures).sum();
        if self.record.subject.stack().is_none() && failures > 0 {
            return Err(format!("the command failed on {failures} of {} nodes", self.lanes.len()));
        }
        let tolerated =
            [(failures > 0).then(|| format!("{failures} of its tasks failed")), self.verification.tolerated.take()];
        if tolerated.iter().any(Option::is_some) {
            self.record.message =
                format!("{}, as `max_failures` allows", Vec::from_iter(tolerated.into_iter().flatten()).join(", and "));
        }
        if !self.disrupted_in_traffic.is_empty() {
            let nodes = some_of(self.disrupted_in_traffic.iter().map(|node| &**node));
            let separator = if self.record.message.is_empty() { "" } else { "; " };
            self.record.message += &format!(
                "{separator}requests to {nodes} may have been lost, since a balancer was offline, or its `drain` failed or timed out"
            );
        }
        if self.policy.applies != Applies::ServiceActions && !self.has_deferred_tasks() {
            let outputs =
                self.rendering.outputs.take().unwrap_or(Ok(Vec::new())).map_err(|problem| problem.to_string())?;
            world.update_stack(self.record.subject.stack(), |stack| stack.record.outputs = Some(outputs));
        }
        let failed: Vec<_> = self
            .lanes
            .iter()
            .filter(|(_, lane)| lane.participation == Participation::Failed)
            .map(|(node, _)| &**node)
            .take(5)
            .collect();
        if failed.is_empty() {
            Ok(())
        } else {
            Err(format!("the other members were updated, and these new ones failed: {}", failed.join(", ")))
        }
    }

    /// The tasks that the nodes are at.
    fn current_tasks(&self) -> Vec<TaskId> {
        self.lanes.values().flat_map(Lane::active).collect()
    }

    fn task(&self, id: TaskId) -> &Task {
        &self.steps[id.step].tasks[id.target]
    }

    fn task_mut(&mut self, id: TaskId) -> &mut Task {
        &mut self.steps[id.step].tasks[id.target]
    }

    /// Gives `None` for a command.
    fn step_ref(&self, step: usize) -> Option<StepRef> {
        Some(StepRef { stack: self.record.subject.stack()?.clone(), id: self.layout.steps[step].id.clone() })
    }

    fn subject(&self, id: TaskId) -> Option<StepOnNode> {
        Some(StepOnNode { node: self.node(id).clone(), step: self.step_ref(id.step)? })
    }

    fn rollout_id(&self, step: usize) -> RolloutId {
        RolloutId { run: self.record.id.clone(), step }
    }

    /// Names one of the run's steps, for the messages of other runs.
    fn title_for_others(&self, step: usize) -> String {
        format!(
            "the step {} of the stack {}",
            self.record.steps[step],
            self.record.subject.stack().map_or("", |name| name)
        )
    }

    /// Whether every operator who can see this run can see the step's stack too.
    fn may_describe(&self, step: &StepRef, world: &World) -> bool {
        world.stacks.get(&step.stack).is_some_and(|stack| selects(&self.record.scope, &stack.record.scope))
    }

    /// Names a step that is on the node, for a message.
    fn title(&self, node: &str, step: &StepRef, world: &World) -> String {
        let name = world.placement(node, step).map_or(&step.id, |placement| &placement.name);
        match self.record.subject.stack() {
            Some(own) if *own == step.stack => format!("the step {name}"),
            _ => format!("the step {name} of the stack {}", step.stack),
        }
    }

    fn node(&self, id: TaskId) -> &NodeName {
        &self.layout.target(id).node
    }
}
