//! A round of probes: some steps on some nodes are asked for their health together.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{Health, HealthProbe, ProbeId, ToNode};

use crate::disruptions::Mark;
use crate::records::StepRef;
use crate::{World, bounded};

/// How often the nodes are asked again while nothing has changed.
pub(crate) const BETWEEN_ROUNDS: Duration = Duration::from_secs(2);
/// A node has this long to answer, beside the time for two tries at its checks. After that it is silent.
const ANSWER_LIMIT: Duration = Duration::from_secs(15);

/// One step on one node.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct StepOnNode {
    pub node: NodeName,
    pub step: StepRef,
}

pub(crate) struct Question {
    pub subject: StepOnNode,
    /// As in a [`HealthProbe`].
    pub updated: bool,
}

pub(crate) struct Round {
    run: RunId,
    number: u32,
    began: Duration,
    deadline: Duration,
    mark: Mark,
    questions: Vec<Question>,
    answers: Vec<Option<Health>>,
    /// For each node, the positions of the questions that it has yet to answer.
    awaited: HashMap<NodeName, Vec<usize>>,
    outdated: HashSet<NodeName>,
}

/// What a round has found.
pub(crate) struct Answers {
    /// When the round began, on the steady clock and among the disruptions.
    pub began: Duration,
    pub mark: Mark,
    health: HashMap<StepRef, HashMap<NodeName, Health>>,
    /// The nodes that were being changed during the round.
    outdated: HashSet<NodeName>,
}

impl Round {
    /// Asks those of the nodes that are online. A try at the checks may take `check_limit`, or else as long as the
    /// steps' placements say.
    pub fn begin(run: RunId, number: u32, questions: Vec<Question>, check_limit: Duration, world: &mut World) -> Self {
        let placements = questions.iter().filter_map(|it| world.placement(&it.subject.node, &it.subject.step));
        let check_limit = placements.map(|placement| placement.check_limit).fold(check_limit, Duration::max);
        let mut round = Self {
            run,
            number,
            began: world.now.steady,
            deadline: (world.now.steady + ANSWER_LIMIT).saturating_add(check_limit.saturating_mul(2)),
            mark: world.disruptions.mark(),
            answers: vec![None; questions.len()],
            questions,
            awaited: HashMap::default(),
            outdated: HashSet::default(),
        };
        for position in 0..round.questions.len() {
            let node = &round.questions[position].subject.node;
            if world.fleet.is_online(node) {
                round.awaited.entry(node.clone()).or_default().push(position);
                round.ask(position, world);
            }
        }
        round
    }

    fn ask(&self, position: usize, world: &mut World) {
        let Question { subject: StepOnNode { node, step }, updated } = &self.questions[position];
        let id = ProbeId { run: self.run.clone(), round: self.number, position: position as u32 };
        let probe = HealthProbe { id, stack: step.stack.to_string(), step: step.id.clone(), updated: *updated };
        world.effects.send(node, ToNode::Probe(probe));
    }

    /// For a node with a new stream.
    pub fn ask_again(&self, node: &NodeName, world: &mut World) {
        self.awaited.get(node).into_iter().flatten().for_each(|position| self.ask(*position, world));
    }

    pub fn take_answer(&mut self, node: &NodeName, id: &ProbeId, health: Health) {
        if id.round != self.number {
            return;
        }
        let Some(awaited) = self.awaited.get_mut(node) else { return };
        let Some(index) = awaited.iter().position(|position| *position == id.position as usize) else { return };
        self.answers[awaited.swap_remove(index)] = Some(match health {
            Health::Unhealthy { reason, grace } => Health::Unhealthy { reason: bounded(reason), grace },
            other => other,
        });
        if awaited.is_empty() {
            self.awaited.remove(node);
        }
    }

    /// For a node that an attempt has changed since it was asked.
    pub fn outdate(&mut self, node: &NodeName) {
        self.awaited.remove(node);
        self.outdated.insert(node.clone());
    }

    pub fn give_up_on_silent_nodes(&mut self, world: &World) {
        self.awaited.retain(|node, _| world.fleet.is_online(node) && world.now.steady < self.deadline);
    }

    pub fn is_complete(&self) -> bool {
        self.awaited.is_empty()
    }

    pub fn into_answers(mut self, world: &World) -> Answers {
        let mut health = HashMap::<StepRef, HashMap<_, _>>::default();
        for (Question { subject: StepOnNode { node, step }, .. }, answer) in
            self.questions.into_iter().zip(self.answers)
        {
            if world.disruptions.has_had(&node, self.mark) {
                self.outdated.insert(node.clone());
            }
            health.entry(step).or_default().extend(answer.map(|answer| (node, answer)));
        }
        Answers { began: self.began, mark: self.mark, health, outdated: self.outdated }
    }
}

impl Answers {
    /// For what a node has said before the round.
    pub fn add(&mut self, StepOnNode { node, step }: StepOnNode, health: Health) {
        self.health.entry(step).or_default().insert(node, health);
    }

    /// What the node has said, even while it was being changed.
    pub fn said(&self, node: &str, step: &StepRef) -> Option<&Health> {
        self.health.get(step)?.get(node)
    }

    /// What the node has said, if that still holds.
    pub fn get(&self, node: &str, step: &StepRef) -> Option<&Health> {
        if self.is_outdated(node) { None } else { self.said(node, step) }
    }

    pub fn is_outdated(&self, node: &str) -> bool {
        self.outdated.contains(node)
    }
}
