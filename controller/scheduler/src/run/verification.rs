//! The end of a run: it succeeds only once a round of probes has found everything up.
//!
//! A removal may be beyond any rollback. So an earlier round, before the first removal, looks at what the run may have broken.

use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_model::protocol::Health;

use super::probing::Purpose;
use super::suspects::{Suspect, Suspects};
use super::{OFFLINE_LIMIT, Run};
use crate::planning::layout::TaskId;
use crate::policy::Verified;
use crate::probes::{Answers, BETWEEN_ROUNDS, Question, Subject};
use crate::records::{StepRef, TaskState};
use crate::{World, traffic};

/// In a run that has changed nothing, an inspection counts as a probe for this long.
const FRESH: Duration = Duration::from_secs(5);
/// How long the balancers have to put a healthy member back.
const RETURN_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Verification {
    pub has_passed: bool,
    /// The round before the removals has passed.
    allows_removals: bool,
    /// What is not up yet.
    pub waits: Vec<String>,
    /// What is not up, and is allowed for.
    pub tolerated: Option<String>,
    /// The subjects of the round that is out.
    asked: Option<Vec<Subject>>,
    is_before_removals: bool,
    /// On the steady clock.
    next_round: Duration,
    /// Those that were healthy when they last answered.
    confirmed: HashSet<Subject>,
    suspects: Suspects,
    awaits_traffic: bool,
    /// The nodes that were offline in the last round, and still are.
    absent: HashSet<NodeName>,
}

impl Verification {
    /// For a node that has connected.
    pub fn hasten_if_it_awaits(&mut self, node: &NodeName) {
        if self.absent.remove(node) && self.absent.is_empty() {
            self.next_round = Duration::ZERO;
        }
    }

    pub fn hasten_if_it_awaits_traffic(&mut self) {
        if self.awaits_traffic {
            self.next_round = Duration::ZERO;
        }
    }
}

impl Run {
    /// Does nothing until all tasks are over and a round is due.
    pub(super) fn begin_verification_round(&mut self, world: &mut World) {
        let Verification { has_passed, asked, next_round, .. } = &self.verification;
        let is_due = !has_passed && asked.is_none() && *next_round <= world.now.steady;
        if !is_due || self.record.verdict.is_some() {
            return;
        }
        let verified = match self.open {
            0 if !self.awaits_last_render() => self.policy.verifies,
            _ if self.rendering.rehearsal.is_none() && self.removals_await_verification() => {
                Verified::WhatItMayHaveBroken
            }
            _ => return,
        };
        let questions = self.what_must_be_up(verified, world);
        self.verification.asked = Some(questions.iter().map(|question| question.subject.clone()).collect());
        self.verification.is_before_removals = self.open > 0;
        self.verification.next_round = world.now.steady + BETWEEN_ROUNDS;
        self.begin_round(Purpose::Verification, questions, Duration::ZERO, world);
    }

    /// Whether the step is a removal that must not begin yet. One that does not wait for the other steps never is.
    pub(super) fn awaits_verification(&self, step: usize) -> bool {
        let run_step = &self.layout.steps[step];
        let follows_the_plan = run_step.is_removal && !self.plan.steps.is_empty() && run_step.waits_for.contains(&0);
        follows_the_plan && self.policy.verifies_before_removals && !self.verification.allows_removals
    }

    fn removals_await_verification(&self) -> bool {
        let removals = self.plan.steps.len()..self.steps.len();
        let first_open = removals.into_iter().find(|step| self.steps[*step].open > 0);
        first_open.is_some_and(|step| self.awaits_verification(step) && self.blocker(step).is_none())
    }

    fn has_changed_a_node(&self) -> bool {
        self.lanes.values().any(|lane| lane.touched)
    }

    fn what_must_be_up(&self, verified: Verified, world: &World) -> Vec<Question> {
        let has_changed_a_node = self.has_changed_a_node();
        let is_proved = |id: TaskId| {
            let is_fresh = self.task(id).proved_at.is_some_and(|proved| world.now.steady < proved + FRESH);
            let is_out =
                || self.step_ref(id.step).is_some_and(|step| traffic::why_out(self.node(id), &step, world).is_some());
            !has_changed_a_node && is_fresh && !is_out()
        };
        let earlier = self.stack(world).filter(|_| verified == Verified::AllStepsAndEarlierNeighbours);
        let earlier = earlier.into_iter().flat_map(|stack| &stack.record.neighbours);
        let mut questions = Vec::new();
        let mut neighbours = BTreeSet::new();
        for (node, steps) in self.neighbours().chain(earlier.map(|(node, steps)| (node, steps.as_slice()))) {
            neighbours.extend(steps.iter().map(|step| Subject { node: node.clone(), step: step.clone() }));
        }
        for (node, tasks) in &self.layout.lanes {
            let Some(lane) = self.lanes.get(node).filter(|lane| !lane.missed) else { continue };
            let is_verified = |id: &TaskId| match verified {
                Verified::AllSteps | Verified::AllStepsAndEarlierNeighbours => self.task(*id).record.state.succeeded(),
                Verified::WhatItMayHaveBroken => lane.touched && self.has_been_healthy(*id),
            };
            let tasks = tasks.iter().copied().filter(is_verified).filter(|id| !is_proved(*id));
            questions.extend(tasks.filter_map(|id| self.question_about(id, world)));
        }
        // A failure that `max_failures` allows may have taken a neighbour with it.
        let has_failed = |subject: &Subject| {
            self.layout.lanes.get(&subject.node).into_iter().flatten().any(|id| self.task(*id).record.state.failed())
        };
        let neighbours = neighbours
            .into_iter()
            .filter(|subject| is_in_service(&subject.node, &subject.step, world) && !has_failed(subject));
        questions.extend(neighbours.map(|subject| Question { subject, updated: false }));
        questions.retain(|question| !self.is_left_out_of_verification(&question.subject, world));
        questions
    }

    /// Whether the task has left its step healthy, or has found it so.
    pub(super) fn has_been_healthy(&self, id: TaskId) -> bool {
        self.task(id).record.state == TaskState::Changed || self.task(id).was_healthy
    }

    /// Gives `None` if the task has left nothing on its node that could be down.
    pub(super) fn question_about(&self, id: TaskId, world: &World) -> Option<Question> {
        let subject =
            self.subject(id).filter(|_| !self.layout.steps[id.step].is_removal && !self.layout.target(id).absent)?;
        let is_asked = is_in_service(&subject.node, &subject.step, world);
        is_asked.then(|| Question { subject, updated: self.task(id).record.state == TaskState::Changed })
    }

    /// A run that does not wait for offline nodes still gives one that it has changed the time to dial again.
    fn is_left_out_of_verification(&self, Subject { node, .. }: &Subject, world: &World) -> bool {
        let Some(known) = world.fleet.node(node).filter(|_| !self.record.removed.contains(node)) else { return true };
        let Some(offline_since) = known.offline_since else { return false };
        if self.lanes.get(node).is_some_and(|lane| lane.touched) {
            !self.policy.waits_for_offline_nodes && world.now.steady >= offline_since + world.fleet.redial()
        } else {
            (!self.policy.waits_for_offline_nodes || self.record.skip_offline)
                && world.fleet.is_unreachable(node, world.now)
        }
    }

    pub(super) fn end_verification_round(&mut self, answers: &Answers, world: &mut World) {
        let has_changed_a_node = self.has_changed_a_node();
        let mut suspects = Suspects::new();
        self.verification.awaits_traffic = false;
        self.verification.absent.clear();
        for subject in self.verification.asked.take().unwrap_or_default() {
            let Subject { node, step } = &subject;
            let is_at_work =
                || self.is_at_work_on(&subject, answers, world) || world.traffic.awaits_busy_balancer(node);
            let suspect = |state: &str, reason: &str, grace: Duration| {
                Suspect::new(
                    state,
                    reason,
                    (!is_at_work()).then_some(grace),
                    self.verification.suspects.get(&subject),
                    world,
                )
            };
            let was_confirmed = self.verification.confirmed.contains(&subject);
            let is_own = self.record.subject.stack() == Some(&step.stack);
            let out_of_traffic = traffic::why_out(node, step, world).filter(|_| !world.disruptions.has(node));
            let found = match answers.said(node, step) {
                Some(Health::Healthy) => out_of_traffic.as_ref().map(|state| suspect(state, "", RETURN_LIMIT)),
                Some(Health::New) if !is_own => None,
                // Another run has taken the node down since it was seen to be up.
                _ if was_confirmed && (world.disruptions.has(node) || answers.is_outdated(node)) => None,
                Some(Health::New) => {
                    Some(suspect("is not healthy", "the node has no record of its success", Duration::ZERO))
                }
                // Only a change could be about to put it right.
                Some(Health::Unhealthy { reason, .. }) if !has_changed_a_node => {
                    Some(suspect("is not healthy", reason, Duration::ZERO))
                }
                Some(Health::Unhealthy { reason, grace }) => Some(suspect("is not healthy", reason, *grace)),
                None if world.fleet.is_online(node) => {
                    Some(suspect("is not known to be healthy", "the node has not answered", OFFLINE_LIMIT))
                }
                None => Some(suspect("is not known to be healthy", "the node is offline", OFFLINE_LIMIT)),
            };
            match found {
                Some(found) => {
                    self.verification.awaits_traffic |= out_of_traffic.is_some();
                    self.verification.absent.extend((!world.fleet.is_online(node)).then(|| node.clone()));
                    self.verification.confirmed.remove(&subject);
                    suspects.insert(subject, found);
                }
                None => {
                    self.verification.confirmed.insert(subject);
                }
            }
        }
        let intolerable = self.intolerable(&suspects);
        if intolerable.is_empty() && self.verification.is_before_removals {
            self.verification = Verification { allows_removals: true, ..Verification::default() };
            return self.woken.extend(self.lanes.keys().cloned());
        }
        self.verification.has_passed = intolerable.is_empty();
        self.verification.waits = self.describe(&intolerable, world);
        self.verification.tolerated =
            (!suspects.is_empty()).then(|| self.describe(&Vec::from_iter(&suspects), world).join("; "));
        self.fail_for_overdue(&intolerable, world);
        self.verification.suspects = suspects;
    }
}

/// Whether the step is on the node, has succeeded there, and could be down or out of traffic.
pub(super) fn is_in_service(node: &NodeName, step: &StepRef, world: &World) -> bool {
    world.placement(node, step).is_some_and(|placement| {
        placement.state.has_succeeded() && (placement.has_health() || traffic::why_out(node, step, world).is_some())
    })
}
