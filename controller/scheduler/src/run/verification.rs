//! The end of a run: it succeeds only once a round of probes has found everything up.
//!
//! A removal may be beyond any rollback. So an earlier round, before the first removal, looks at what the run may have broken.

use std::time::Duration;

use foldhash::HashSet;
use stoker_model::names::NodeName;
use stoker_model::protocol::Health;

use super::probing::Purpose;
use super::suspects::{Suspect, Suspects};
use super::{OFFLINE_LIMIT, Run};
use crate::policy::Verified;
use crate::probes::{Answers, BETWEEN_ROUNDS, StepOnNode};
use crate::{World, traffic};

/// How long the balancers have to put a healthy member back.
const RETURN_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Begun,
    /// The round before the removals has passed.
    RemovalsAllowed,
    Passed,
}

#[derive(Default)]
pub(super) struct Verification {
    stage: Stage,
    /// What is not up yet.
    pub waits: Vec<String>,
    /// What is not up, and is allowed for.
    pub tolerated: Option<String>,
    /// The subjects of the round that is out.
    asked: Option<Vec<StepOnNode>>,
    is_before_removals: bool,
    /// On the steady clock.
    next_round: Duration,
    /// Those that were healthy when they last answered.
    confirmed: HashSet<StepOnNode>,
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

impl Verification {
    pub fn has_passed(&self) -> bool {
        self.stage == Stage::Passed
    }
}

impl Run {
    /// Does nothing until all tasks are over and a round is due.
    pub(super) fn begin_verification_round(&mut self, world: &mut World) {
        let Verification { stage, asked, next_round, .. } = &self.verification;
        let is_due = *stage != Stage::Passed && asked.is_none() && *next_round <= world.now.steady;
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
        let follows_the_plan = run_step.is_removal() && !self.plan.steps.is_empty() && run_step.waits_for.contains(&0);
        follows_the_plan && self.policy.verifies_before_removals && self.verification.stage == Stage::Begun
    }

    fn removals_await_verification(&self) -> bool {
        let removals = self.plan.steps.len()..self.steps.len();
        let first_open = removals.into_iter().find(|step| self.steps[*step].open > 0);
        first_open.is_some_and(|step| self.awaits_verification(step) && self.blocker(step).is_none())
    }

    pub(super) fn end_verification_round(&mut self, answers: &Answers, world: &mut World) {
        let has_changed_a_node = self.has_changed_a_node;
        let mut suspects = Suspects::new();
        self.verification.awaits_traffic = false;
        self.verification.absent.clear();
        for subject in self.verification.asked.take().unwrap_or_default() {
            let Some(suspect) = self.judge(&subject, answers, has_changed_a_node, world) else {
                self.verification.confirmed.insert(subject);
                continue;
            };
            let node = &subject.node;
            self.verification.awaits_traffic |= traffic::why_out(node, &subject.step, world).is_some();
            self.verification.absent.extend((!world.fleet.is_online(node)).then(|| node.clone()));
            self.verification.confirmed.remove(&subject);
            suspects.insert(subject, suspect);
        }
        let intolerable = self.intolerable(&suspects);
        if intolerable.is_empty() && self.verification.is_before_removals {
            self.verification = Verification { stage: Stage::RemovalsAllowed, ..Verification::default() };
            return self.woken.extend(self.lanes.keys().cloned());
        }
        if intolerable.is_empty() {
            self.verification.stage = Stage::Passed;
        }
        self.verification.waits = self.describe(&intolerable, world);
        self.verification.tolerated =
            (!suspects.is_empty()).then(|| self.describe(&Vec::from_iter(&suspects), world).join("; "));
        self.fail_for_overdue(&intolerable, world);
        self.verification.suspects = suspects;
    }

    /// Gives `None` if the subject counts as up.
    fn judge(
        &self,
        subject: &StepOnNode,
        answers: &Answers,
        has_changed_a_node: bool,
        world: &World,
    ) -> Option<Suspect> {
        const UNHEALTHY: &str = "is not healthy";
        const UNKNOWN: &str = "is not known to be healthy";
        let StepOnNode { node, step } = subject;
        let suspect = |state: &str, reason: &str, grace: Duration| {
            let is_at_work = self.is_at_work_on(subject, answers, world) || world.traffic.awaits_busy_balancer(node);
            let before = self.verification.suspects.get(subject);
            Some(Suspect::new(state, reason, (!is_at_work).then_some(grace), before, world))
        };
        let is_disrupted = world.disruptions.has(node);
        match answers.said(node, step) {
            Some(Health::Healthy) if is_disrupted => None,
            Some(Health::Healthy) => suspect(&traffic::why_out(node, step, world)?, "", RETURN_LIMIT),
            // Its own stack has removed it meanwhile.
            Some(Health::New) if self.record.subject.stack() != Some(&step.stack) => None,
            // Another run has taken the node down since it was seen to be up.
            _ if self.verification.confirmed.contains(subject) && (is_disrupted || answers.is_outdated(node)) => None,
            Some(Health::New) => suspect(UNHEALTHY, "the node has no record of its success", Duration::ZERO),
            Some(Health::Unhealthy { reason, grace }) if has_changed_a_node => suspect(UNHEALTHY, reason, *grace),
            // Only a change could be about to put it right.
            Some(Health::Unhealthy { reason, .. }) => suspect(UNHEALTHY, reason, Duration::ZERO),
            None if world.fleet.is_online(node) => suspect(UNKNOWN, "the node has not answered", OFFLINE_LIMIT),
            None => suspect(UNKNOWN, "the node is offline", OFFLINE_LIMIT),
        }
    }
}
