//! Rollouts: a healthy node is disrupted only while fewer than `batch` of the step's nodes are unavailable. The same
//! holds for each other step that the disruption takes down.
//!
//! A task that would disrupt is *held* at its step's *gate*. [Slots](super::slots) are given out only at the end of a
//! round of probes. So a node frees its slot by being seen healthy, and never by its task having ended.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use stoker_model::protocol::{Finding, Health};

use super::known_health::KnownHealth;
use super::probing::Purpose;
use super::suspects::{Suspect, Suspects};
use super::{Phase, Run};
use crate::World;
use crate::disruptions::Mark;
use crate::planning::layout::{Assignment, TaskId};
use crate::policy::Applies;
use crate::probes::{Answers, BETWEEN_ROUNDS, Question, StepOnNode};
use crate::records::{StepRef, TaskState, Verdict};

/// How long a run waits for a slot while none of its tasks is running, and no other run is the cause.
pub const STALL_LIMIT: Duration = Duration::from_secs(5 * 60);
/// An automatic run gives up sooner. It is tried again, and a replacement may be waiting for its end.
const AUTOMATIC_STALL_LIMIT: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(super) struct Gate {
    /// The number of the round that is out.
    round: Option<u32>,
    /// On the steady clock.
    next_round: Duration,
    /// The step is new to the nodes and reboots them or restarts what another step has running, so it waits like an update.
    pub intrudes: bool,
    pub past_canary: bool,
    pub known_health: KnownHealth,
    /// How long one try at the step's checks may take on a node.
    check_limit: Duration,
    stalled_since: Option<Duration>,
    /// When the last round that has ended began.
    last_asked: Duration,
    /// If another run kept it from a slot in the last round: when that round began.
    contended_since: Option<Mark>,
    /// What has become unhealthy on the nodes that the step has updated.
    suspects: Suspects,
    /// Why the held tasks got no slot in the last round.
    pub waits_for: String,
    /// The same for each task that was refused, by its position in the step.
    pub reasons: BTreeMap<usize, Arc<str>>,
}

impl Run {
    /// Whether a task that would change its node must wait for a slot.
    pub(super) fn needs_slot(&self, id: TaskId, finding: &Finding) -> bool {
        let rollout = self.layout.steps[id.step].rollout;
        let is_first_install = !finding.established && !rollout.first && !finding.reboots;
        let is_batched = self.policy.batches && (finding.disrupts || rollout.every_change) && !is_first_install;
        is_batched || self.policy.applies == Applies::OneOffSteps || !self.task(id).impact.others.is_empty()
    }

    /// Starts a task that would change its node, or holds it if that would be a disruption.
    pub(super) fn request_slot(&mut self, id: TaskId, finding: &Finding, world: &mut World) {
        let needs_slot = self.needs_slot(id, finding);
        let intrudes = !finding.established && (finding.reboots || !self.task(id).impact.others.is_empty());
        let gate = &mut self.steps[id.step].gate;
        gate.intrudes |= intrudes;
        gate.check_limit = gate.check_limit.max(finding.check_limit);
        if !needs_slot {
            return self.admit(id, finding.disrupts, false, world);
        }
        if let Phase::Inspecting(work) = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle) {
            self.hold(id, work);
        }
    }

    pub(super) fn hold(&mut self, id: TaskId, work: Box<Assignment>) {
        self.task_mut(id).phase = Phase::Held(work);
        self.steps[id.step].gate.next_round = Duration::ZERO;
        self.gating.insert(id.step);
    }

    /// A task has ended, so a slot may be free. If it `ran`, what its node has said in a round is out of date.
    pub(super) fn node_changed(&mut self, id: TaskId, ran: bool) {
        let node = self.node(id).clone();
        for step in &self.gating {
            let gate = &mut self.steps[*step].gate;
            gate.next_round = Duration::ZERO;
            if ran && let Some(round) = gate.round {
                self.rounds.outdate(round, &node);
            }
        }
    }

    pub(crate) fn hasten_rounds_that_await_traffic(&mut self) {
        self.gating.iter().for_each(|step| self.steps[*step].gate.next_round = Duration::ZERO);
        self.verification.hasten_if_it_awaits_traffic();
    }

    pub(super) fn close_gates(&mut self, world: &mut World) {
        self.gating.clear();
        world.disruptions.forget_waiting(&self.record.id);
    }

    pub(super) fn fire_gate_timers(&mut self, world: &mut World) {
        let now = world.now.steady;
        let limit = if self.policy.is_automatic() { AUTOMATIC_STALL_LIMIT } else { STALL_LIMIT };
        for step in self.gating.clone() {
            let is_busy = self.steps.iter().flat_map(|step| &step.tasks).any(|task| match task.phase {
                Phase::Resting(until) => until > now,
                Phase::LeavingTraffic(_) => true,
                _ => task.record.state.is_running(),
            });
            let gate = &mut self.steps[step].gate;
            gate.stalled_since =
                if is_busy || gate.contended_since.is_some() { None } else { gate.stalled_since.or(Some(now)) };
            // With a slow check, one round can take longer than the limit.
            if gate.stalled_since.is_some_and(|since| now >= since + limit && gate.last_asked >= since) {
                let waited = humantime::format_duration(limit);
                let message =
                    format!("the step {} gave up after waiting {waited}: {}", self.record.steps[step], gate.waits_for);
                self.halt(Verdict::Failed, message, world);
            }
        }
    }

    pub(super) fn tasks_of(&self, step: usize) -> impl Iterator<Item = TaskId> + use<> {
        (0..self.steps[step].tasks.len()).map(move |target| TaskId { step, target })
    }

    pub(super) fn is_held(&self, id: TaskId) -> bool {
        matches!(self.task(id).phase, Phase::Held(_))
    }

    /// The other steps that the held tasks would take down.
    pub(super) fn others_at_gate(&self, step: usize) -> BTreeSet<&StepRef> {
        self.tasks_of(step).filter(|id| self.is_held(*id)).flat_map(|id| &self.task(id).impact.others).collect()
    }

    pub(super) fn begin_gate_rounds(&mut self, world: &mut World) {
        for step in self.gating.clone() {
            let gate = &self.steps[step].gate;
            let has_news = gate.contended_since.is_some_and(|mark| mark < world.disruptions.mark());
            if gate.round.is_some() || (gate.next_round > world.now.steady && !has_news) {
                continue;
            }
            if !self.tasks_of(step).any(|id| self.is_held(id)) {
                self.gating.remove(&step);
                let gate = &mut self.steps[step].gate;
                gate.stalled_since = None;
                gate.contended_since = None;
                world.disruptions.stop_waiting(&self.rollout_id(step));
                continue;
            }
            let questions = self.gate_questions(step, world);
            let gate = &mut self.steps[step].gate;
            let questions = gate.known_health.narrow(questions, world);
            let check_limit = gate.check_limit;
            let round = self.begin_round(Purpose::Gate(step), questions, check_limit, world);
            let gate = &mut self.steps[step].gate;
            gate.round = Some(round);
            // A round that finds nothing new need not be followed at once; `node_changed` says when one should.
            gate.next_round = world.now.steady + BETWEEN_ROUNDS;
        }
    }

    /// About the step on all of its nodes, what is watched on those that it has updated, and each step that it takes down.
    fn gate_questions(&self, step: usize, world: &World) -> Vec<Question> {
        let own = |id: TaskId| {
            Some(Question { subject: self.subject(id)?, updated: self.task(id).record.state == TaskState::Changed })
        };
        let mut questions: Vec<_> = self.tasks_of(step).filter(|id| self.counts(*id, world)).filter_map(own).collect();
        let own_step = self.step_ref(step);
        let mut asked: HashSet<_> = questions.iter().map(|question| question.subject.clone()).collect();
        let mut more = self.watched(step, world);
        more.retain(|question| Some(&question.subject.step) != own_step.as_ref());
        for other in self.others_at_gate(step) {
            let question = |node| Question { subject: StepOnNode { node, step: other.clone() }, updated: false };
            more.extend(self.nodes_of_other(other, world).into_iter().map(question));
        }
        more.retain(|question| asked.insert(question.subject.clone()));
        questions.extend(more);
        questions.retain(|question| !world.disruptions.has(&question.subject.node));
        questions
    }

    pub(super) fn end_gate_round(&mut self, step: usize, mut answers: Answers, world: &mut World) {
        self.steps[step].gate.known_health.complete(&mut answers, world);
        let answers = &answers;
        let suspects = self.gate_suspects(step, answers, world);
        let intolerable = self.intolerable(&suspects);
        self.fail_for_overdue(&intolerable, world);
        let stop = (!intolerable.is_empty()).then(|| self.describe(&intolerable, world).join("; "));
        let is_contended = self.record.verdict.is_none() && self.assign_slots(step, answers, stop, world);
        let gate = &mut self.steps[step].gate;
        gate.round = None;
        gate.last_asked = answers.began;
        gate.contended_since = is_contended.then_some(answers.mark);
        gate.suspects = suspects;
    }

    fn gate_suspects(&mut self, step: usize, answers: &Answers, world: &World) -> Suspects {
        let mut before = std::mem::take(&mut self.steps[step].gate.suspects);
        // A check may need its peers, as during a quorum's election. So its time runs only while they are all up.
        let has_peer_down = self.tasks_of(step).any(|id| world.disruptions.has_had(self.node(id), answers.mark));
        let mut suspects = Suspects::new();
        for Question { subject, .. } in self.watched(step, world) {
            let before = before.remove(&subject);
            let suspect = match answers.get(&subject.node, &subject.step) {
                Some(Health::Unhealthy { reason, grace }) => {
                    let is_excused =
                        self.is_at_work_on(&subject, answers, world) || (has_peer_down && !grace.is_zero());
                    Some(Suspect::new(
                        "is not healthy",
                        reason,
                        (!is_excused).then_some(*grace),
                        before.as_ref(),
                        world,
                    ))
                }
                Some(Health::Healthy | Health::New) => None,
                None => before.map(|before| Suspect { deadline: None, ..before }),
            };
            suspects.extend(suspect.map(|suspect| (subject, suspect)));
        }
        suspects
    }
}
