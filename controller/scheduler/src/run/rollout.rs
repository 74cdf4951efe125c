//! Rollouts: a healthy node is disrupted only while fewer than `batch` of the step's nodes are unavailable.
//!
//! Slots are given out only at the end of a round of probes to all of the step's nodes. So a node frees its slot
//! by being seen healthy, and never by its task having ended.

use std::collections::HashMap;
use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_model::protocol::{Finding, Health, HealthProbe, RoundId, ToNode};
use stoker_plan::Order;

use super::{Phase, Run};
use crate::planning::layout::TaskId;
use crate::records::{TaskState, Verdict};
use crate::{World, bounded};

/// How often the nodes are asked again while nothing has changed.
const BETWEEN_ROUNDS: Duration = Duration::from_secs(2);

/// A node has this long to answer, beside the time for two tries at its check. After that it is silent.
const ANSWER_LIMIT: Duration = Duration::from_secs(15);

/// How long a run waits for a slot while none of its tasks is running.
pub const STALL_LIMIT: Duration = Duration::from_secs(5 * 60);

/// An automatic run gives up sooner. It is tried again, and a replacement may be waiting for its end.
const AUTOMATIC_STALL_LIMIT: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(super) struct Gate {
    rounds: u32,
    round: Option<Round>,
    /// On the steady clock.
    next_round: Duration,
    /// The step is new to the nodes and reboots them or restarts what another step has running, so it waits like an update.
    intrudes: bool,
    past_canary: bool,
    /// How long one try at the step's check may take on a node.
    check_limit: Duration,
    stalled_since: Option<Duration>,
    /// When the last round that has ended began.
    last_asked: Duration,
    /// Why the held tasks got no slot in the last round.
    pub waits_for: String,
}

struct Round {
    began: Duration,
    /// The nodes that have yet to answer, with their positions in the step.
    awaited: HashMap<NodeName, usize>,
    /// By position in the step.
    answers: HashMap<usize, Health>,
}

impl Run {
    /// Starts a task that would change its node, or holds it if that would be a disruption.
    pub(super) fn request_slot(&mut self, id: TaskId, finding: &Finding, world: &mut World) {
        let rollout = self.layout.steps[id.step].rollout;
        let older = |other: &String| {
            let placement = other
                .split_once('/')
                .and_then(|(stack, step)| world.stacks.get(stack)?.placements.get(self.node(id), step));
            placement.is_some_and(|placement| placement.added_by.as_ref() != Some(&self.record.id))
        };
        let intrudes = !finding.established && (finding.reboots || finding.disrupts_steps.iter().any(older));
        let gate = &mut self.steps[id.step].gate;
        gate.intrudes |= intrudes;
        gate.check_limit = gate.check_limit.max(finding.check_limit);

        let disrupts = finding.disrupts || rollout.every_change;
        let first_install = !finding.established && !rollout.first && !intrudes;
        if !disrupts || first_install || !self.policy.batches {
            return self.start_attempt(id, finding.disrupts, false, world);
        }
        gate.next_round = Duration::ZERO;
        self.gating.insert(id.step);
        let task = self.task_mut(id);
        if let Phase::Inspecting(work) = std::mem::replace(&mut task.phase, Phase::Idle) {
            task.phase = Phase::Held(work);
        }
    }

    /// Tells every run's rollouts that the task has made its node unavailable, or no longer does.
    pub(super) fn mark_disruption(&self, id: TaskId, disrupts: bool, world: &mut World) {
        let runs = world.disrupted.entry(self.node(id).clone()).or_default();
        let task = (self.record.id.clone(), id.step);
        if disrupts {
            runs.insert(task);
        } else {
            runs.remove(&task);
        }
        if runs.is_empty() {
            world.disrupted.remove(self.node(id));
        }
    }

    /// A task has ended, so a slot may be free. If it `ran`, what its node has said in a round is out of date.
    pub(super) fn node_changed(&mut self, id: TaskId, ran: bool) {
        let node = self.node(id).clone();
        for step in &self.gating {
            let gate = &mut self.steps[*step].gate;
            gate.next_round = Duration::ZERO;
            if ran && let Some(round) = &mut gate.round {
                round.awaited.remove(&node);
                if let Some(task) =
                    self.layout.lanes.get(&node).and_then(|lane| lane.iter().find(|task| task.step == *step))
                {
                    round.answers.remove(&task.target);
                }
            }
        }
    }

    pub(crate) fn health_reported(&mut self, node: &NodeName, id: &RoundId, health: Health) {
        let Some(gate) = self.steps.get_mut(id.step as usize).map(|step| &mut step.gate) else { return };
        if gate.rounds == id.round
            && let Some(round) = &mut gate.round
            && let Some(target) = round.awaited.remove(node)
        {
            let health = if let Health::Unhealthy { reason, grace } = health {
                Health::Unhealthy { reason: bounded(reason), grace }
            } else {
                health
            };
            round.answers.insert(target, health);
        }
    }

    /// Ends the rounds that are complete, and begins those that are due.
    pub(super) fn work_gates(&mut self, world: &mut World) {
        for step in self.gating.clone() {
            if let Some(round) = self.steps[step].gate.round.take_if(|round| round.awaited.is_empty()) {
                self.steps[step].gate.last_asked = round.began;
                self.assign_slots(step, &round.answers, world);
            }
            let gate = &self.steps[step].gate;
            if gate.round.is_none() && gate.next_round <= world.now.steady {
                self.begin_round(step, world);
            }
        }
    }

    pub(super) fn fire_gate_timers(&mut self, world: &mut World) {
        let now = world.now.steady;
        let limit = if self.policy.is_automatic() { AUTOMATIC_STALL_LIMIT } else { STALL_LIMIT };
        for step in self.gating.clone() {
            let resting = |phase: &Phase| matches!(phase, Phase::Resting(until) if *until > now);
            let busy = self
                .steps
                .iter()
                .flat_map(|step| &step.tasks)
                .any(|task| task.record.state.is_running() || resting(&task.phase));
            let gate = &mut self.steps[step].gate;
            if let Some(round) = &mut gate.round {
                let deadline = round.began + ANSWER_LIMIT + 2 * gate.check_limit;
                round.awaited.retain(|node, _| world.fleet.is_online(node) && now < deadline);
            }
            gate.stalled_since = if busy { None } else { gate.stalled_since.or(Some(now)) };
            // With a slow check, one round can take longer than the limit.
            if gate.stalled_since.is_some_and(|since| now >= since + limit && gate.last_asked >= since) {
                let waited = humantime::format_duration(limit);
                let message =
                    format!("the step {} waited {waited} in vain: {}", self.record.steps[step], gate.waits_for);
                self.halt(Verdict::Failed, message, world);
            }
        }
    }

    pub(super) fn tasks_of(&self, step: usize) -> impl Iterator<Item = TaskId> + use<> {
        (0..self.steps[step].tasks.len()).map(move |target| TaskId { step, target })
    }

    fn is_held(&self, id: TaskId) -> bool {
        matches!(self.task(id).phase, Phase::Held(_))
    }

    /// Whether the node is one of those that the step must keep available.
    fn counts(&self, id: TaskId, world: &World) -> bool {
        let record = &self.task(id).record;
        let node = self.node(id);
        let run_step = &self.layout.steps[id.step];
        let lane = self.lanes.get(node);
        let leaving = self.layout.target(id).absent || run_step.is_removal;
        let left_out = match lane {
            Some(lane) if lane.failed => run_step.is_elastic,
            _ if run_step.is_quorum && self.policy.counts_offline_quorum_members => false,
            Some(lane) if lane.touched => false,
            _ => record.state.is_missed() || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now)),
        };
        !left_out
            && !self.record.removed.contains(node)
            && (!leaving || (!record.state.is_over() && self.placement(id, world).is_some()))
    }

    fn begin_round(&mut self, step: usize, world: &mut World) {
        if !self.tasks_of(step).any(|id| self.is_held(id)) {
            self.gating.remove(&step);
            self.steps[step].gate.stalled_since = None;
            return;
        }
        let asked = |id: &TaskId| {
            self.counts(*id, world)
                && world.fleet.is_online(self.node(*id))
                && !world.disrupted.contains_key(self.node(*id))
        };
        let awaited: HashMap<_, _> =
            self.tasks_of(step).filter(asked).map(|id| (self.node(id).clone(), id.target)).collect();
        let gate = &mut self.steps[step].gate;
        gate.rounds += 1;
        // A round that finds nothing new need not be followed at once; `node_changed` says when one should.
        gate.next_round = world.now.steady + BETWEEN_ROUNDS;
        let round = RoundId { run: self.record.id.clone(), step: step as u32, round: gate.rounds };
        let stack = self.record.subject.stack().map(ToString::to_string).unwrap_or_default();
        for (target, task) in self.layout.steps[step]
            .targets
            .iter()
            .zip(&self.steps[step].tasks)
            .filter(|(target, _)| awaited.contains_key(&target.node))
        {
            let updated = task.record.state == TaskState::Changed;
            world.effects.send(
                &target.node,
                ToNode::Probe(HealthProbe {
                    round: round.clone(),
                    stack: stack.clone(),
                    step: self.layout.steps[step].id.clone(),
                    updated,
                }),
            );
        }
        self.steps[step].gate.round = Some(Round { began: world.now.steady, awaited, answers: HashMap::new() });
    }

    /// Why a node is unavailable, if it is.
    fn trouble(&self, id: TaskId, answer: Option<&Health>, first: bool, world: &World) -> Option<String> {
        let node = self.node(id);
        match (&self.task(id).phase, answer) {
            _ if world.disrupted.contains_key(node) => Some("is being updated".into()),
            (Phase::Resting(until), _) if *until > world.now.steady && self.task(id).record.state.succeeded() => {
                Some("is in its pause".into())
            }
            _ if !self.counts(id, world) => None,
            _ if !world.fleet.is_online(node) => Some("is offline".into()),
            (_, None) => Some("has not said that it is healthy".into()),
            (_, Some(Health::Unhealthy { reason, .. })) => Some(format!("is not healthy: {reason}")),
            (_, Some(Health::New)) if !first || self.task(id).record.attempts > 0 => {
                Some("has not had the step succeed yet".into())
            }
            (_, Some(Health::New | Health::Healthy)) => None,
        }
    }

    fn assign_slots(&mut self, step: usize, answers: &HashMap<usize, Health>, world: &mut World) {
        let rollout = self.layout.steps[step].rollout;
        let first = rollout.first || self.steps[step].gate.intrudes;
        let can_start = |run: &Self, id: TaskId, world: &World| {
            run.is_held(id) && answers.contains_key(&id.target) && world.fleet.is_online(run.node(id))
        };
        // A node that is down already cannot be made less available, and those that are down may need each other.
        for id in self.tasks_of(step) {
            if can_start(self, id, world)
                && !world.disrupted.contains_key(self.node(id))
                && self.trouble(id, answers.get(&id.target), first, world).is_some()
            {
                self.start_attempt(id, true, false, world);
            }
        }

        let trouble = |id: TaskId| {
            Some(format!("{} {}", self.node(id), self.trouble(id, answers.get(&id.target), first, world)?))
        };
        let mut unavailable: Vec<_> = self.tasks_of(step).filter_map(trouble).collect();
        let size =
            self.tasks_of(step).filter(|id| self.counts(*id, world) || self.task(*id).record.has_had_slot).count();
        let batch = rollout.batch.of(size).max(1);
        let mut allowed = batch.saturating_sub(unavailable.len());
        let canaries = self.canaries_allowed(step, size, answers, world);
        self.steps[step].gate.past_canary |= canaries.is_none();
        allowed = allowed.min(canaries.unwrap_or(usize::MAX));

        // A node that is still being inspected keeps its turn, so that the order does not depend on who answers first.
        let keeps_its_turn = |id: TaskId| {
            matches!(self.task(id).phase, Phase::Inspecting(_))
                && answers.contains_key(&id.target)
                && self.trouble(id, answers.get(&id.target), first, world).is_none()
        };
        let mut queue: Vec<_> = self
            .tasks_of(step)
            .filter(|id| can_start(self, *id, world) || keeps_its_turn(*id))
            .filter(|id| !world.disrupted.contains_key(self.node(*id)))
            .collect();
        if rollout.order == Order::Descending {
            queue.reverse();
        }
        for id in queue.into_iter().take(allowed) {
            if self.is_held(id) {
                self.start_attempt(id, true, true, world);
                unavailable.push(format!("{} is being updated", self.node(id)));
            } else {
                unavailable.push(format!("{} is next, and is being inspected", self.node(id)));
            }
        }
        let more = unavailable.drain(unavailable.len().min(3)..).count();
        let more = if more > 0 { format!("; {more} more are unavailable") } else { String::new() };
        let limit =
            if canaries.is_some() { "the canary goes first".into() } else { format!("the batch of {batch} is full") };
        self.steps[step].gate.waits_for =
            if unavailable.is_empty() { String::new() } else { format!("{limit}: {}{more}", unavailable.join("; ")) };
    }

    /// A canary's failure stops the run, whatever `max_failures` says.
    pub(super) fn is_canary(&self, id: TaskId) -> bool {
        self.layout.steps[id.step].rollout.canary.is_some()
            && self.task(id).record.has_had_slot
            && !self.steps[id.step].gate.past_canary
    }

    /// How many more canaries may start, or `None` once enough have succeeded and are healthy.
    fn canaries_allowed(
        &self,
        step: usize,
        size: usize,
        answers: &HashMap<usize, Health>,
        world: &World,
    ) -> Option<usize> {
        let wanted = self.layout.steps[step].rollout.canary?.of(size).max(1);
        let tried: Vec<_> = self
            .tasks_of(step)
            .filter(|id| self.task(*id).record.has_had_slot && !self.task(*id).record.state.failed())
            .collect();
        let proved = tried.iter().filter(|id| {
            self.task(**id).record.state.succeeded()
                && self.trouble(**id, answers.get(&id.target), true, world).is_none()
        });
        (proved.count() < wanted).then(|| wanted.saturating_sub(tried.len()))
    }
}
