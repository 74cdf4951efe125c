//! Keeps the probes of a rollout linear in its nodes.
//!
//! A node reports by itself when a step stops being healthy. So its last answer stands while it has reported nothing,
//! has kept its stream and has not been changed. Those reports can lag by a check's interval, so each round still asks
//! the nodes that were updated last, and those that it has asked longest ago. A small rollout thus asks every node.

use std::cmp::Reverse;

use foldhash::{HashMap, HashSet};
use stoker_model::names::NodeName;
use stoker_model::protocol::Health;

use super::Run;
use crate::World;
use crate::disruptions::Mark;
use crate::probes::{Answers, Question, StepOnNode};
use crate::records::StepRef;

/// How many nodes of each of the two kinds a round asks although their answers stand.
const ASKED_ANYWAY: usize = 8;

#[derive(Default)]
pub(super) struct KnownHealth {
    healthy: HashMap<NodeName, Healthy>,
    rounds: u64,
    /// What the round that is out has asked, and what it has not.
    asked: Vec<StepOnNode>,
    spared: Vec<StepOnNode>,
}

/// A node that has found all that it was last asked about healthy.
struct Healthy {
    steps: Vec<StepRef>,
    /// When it was asked, among the disruptions and among the rounds.
    mark: Mark,
    last_round: u64,
    /// The first of the rounds in which it has answered so since it was last changed.
    first_round: u64,
}

impl KnownHealth {
    /// Gives the questions that the next round must ask.
    pub fn narrow(&mut self, mut questions: Vec<Question>, world: &World) -> Vec<Question> {
        self.rounds += 1;
        for Question { subject, .. } in &questions {
            if !self.stands(subject, world) {
                self.healthy.remove(&subject.node);
            }
        }
        let nodes: HashSet<_> = questions.iter().map(|question| &question.subject.node).collect();
        self.healthy.retain(|node, _| nodes.contains(node));
        let mut spared: Vec<_> = self.healthy.iter().collect();
        spared.sort_by_key(|(node, healthy)| (Reverse(healthy.first_round), *node));
        spared.drain(..ASKED_ANYWAY.min(spared.len()));
        spared.sort_by_key(|(_, healthy)| healthy.last_round);
        let spared: HashSet<_> = spared.into_iter().skip(ASKED_ANYWAY).map(|(node, _)| node).collect();

        let left_out = questions.extract_if(.., |question| spared.contains(&question.subject.node));
        self.spared = left_out.map(|question| question.subject).collect();
        self.asked = questions.iter().map(|question| question.subject.clone()).collect();
        questions
    }

    /// Takes in a round's answers, and adds those that still stand.
    pub fn complete(&mut self, answers: &mut Answers, world: &World) {
        let mut by_node = HashMap::<_, Vec<_>>::default();
        self.asked.drain(..).for_each(|StepOnNode { node, step }| by_node.entry(node).or_default().push(step));
        for (node, steps) in by_node {
            let first_round = self.healthy.remove(&node).map_or(self.rounds, |before| before.first_round);
            if steps.iter().all(|step| answers.get(&node, step) == Some(&Health::Healthy)) {
                self.healthy.insert(node, Healthy { steps, mark: answers.mark, last_round: self.rounds, first_round });
            }
        }
        for subject in std::mem::take(&mut self.spared) {
            if self.stands(&subject, world) {
                answers.add(subject, Health::Healthy);
            }
        }
    }

    fn stands(&self, StepOnNode { node, step }: &StepOnNode, world: &World) -> bool {
        let Some(healthy) = self.healthy.get(node).filter(|healthy| healthy.steps.contains(step)) else { return false };
        let reported =
            world.stacks.get(&step.stack).and_then(|stack| stack.is_reported_unhealthy(node, &step.id, &world.fleet));
        reported == Some(false)
            && world.fleet.is_online(node)
            && !world.disruptions.has_had(node, healthy.mark)
            && !world.disruptions.has_had_result(node, healthy.mark)
    }
}

impl Run {
    /// For a node with a new stream.
    pub(super) fn forget_health(&mut self, node: &NodeName) {
        for step in &mut self.steps {
            step.gate.known_health.healthy.remove(node);
        }
    }
}
