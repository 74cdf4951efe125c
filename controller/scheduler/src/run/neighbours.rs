//! *Neighbours*: the other stacks' steps on a node. Those that are healthy just before the run first changes the node
//! must still be healthy afterwards.

use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_model::protocol::{Finding, Health};

use super::Run;
use super::probing::Purpose;
use crate::World;
use crate::planning::layout::TaskId;
use crate::policy::Verified;
use crate::probes::{Answers, Question, StepOnNode};
use crate::records::StepRef;

#[derive(Default)]
pub(super) enum Neighbours {
    #[default]
    Unknown,
    /// They are being probed. The node's task goes on with this finding afterwards.
    Asked(Box<Finding>),
    Healthy(Vec<StepRef>),
}

impl Neighbours {
    pub fn healthy(&self) -> &[StepRef] {
        match self {
            Self::Healthy(steps) => steps,
            Self::Unknown | Self::Asked(_) => &[],
        }
    }
}

impl Run {
    /// For a task that would change its node. Gives the finding back once the node's neighbours are known. Until then it
    /// keeps the finding, for [`Self::end_neighbours_round`] to go on with.
    pub(super) fn learn_neighbours(&mut self, id: TaskId, finding: Finding, world: &mut World) -> Option<Finding> {
        let node = self.node(id).clone();
        let known = match self.lanes.get(&node)?.neighbours {
            Neighbours::Healthy(_) => return Some(finding),
            Neighbours::Asked(_) => Neighbours::Asked(Box::new(finding)),
            Neighbours::Unknown => {
                // A service that has just crashed may be at the start of a loop, which is none of this run's doing.
                let question = |step| Question { subject: StepOnNode { node: node.clone(), step }, updated: true };
                let questions: Vec<_> = self.possible_neighbours(&node, world).map(question).collect();
                if questions.is_empty() {
                    self.lanes.get_mut(&node)?.neighbours = Neighbours::Healthy(Vec::new());
                    return Some(finding);
                }
                self.begin_round(Purpose::Neighbours(node.clone()), questions, Duration::ZERO, world);
                Neighbours::Asked(Box::new(finding))
            }
        };
        self.lanes.get_mut(&node)?.neighbours = known;
        None
    }

    /// A command has no neighbours, nor has a run that verifies nothing.
    fn possible_neighbours<'a>(&'a self, node: &'a NodeName, world: &'a World) -> impl Iterator<Item = StepRef> {
        let own = if self.policy.verifies != Verified::Nothing { self.record.subject.stack() } else { None };
        let others = world.stacks.iter().filter(move |(name, _)| own.is_some_and(|own| own != *name));
        others.flat_map(move |(name, stack)| {
            let steps = stack
                .placements
                .steps_on(node)
                .filter(|(_, placement)| placement.state.has_succeeded() && placement.has_health());
            steps.map(|(id, _)| StepRef { stack: name.clone(), id: id.clone() })
        })
    }

    pub(super) fn end_neighbours_round(&mut self, node: &NodeName, answers: &Answers, world: &mut World) {
        let is_healthy = |step: &StepRef| match answers.get(node, step) {
            Some(health) => *health == Health::Healthy,
            None => {
                world
                    .stacks
                    .get(&step.stack)
                    .and_then(|stack| stack.is_reported_unhealthy(node, &step.id, &world.fleet))
                    != Some(true)
            }
        };
        let healthy = Neighbours::Healthy(self.possible_neighbours(node, world).filter(is_healthy).collect());
        let Some(lane) = self.lanes.get_mut(node) else { return };
        if let Neighbours::Asked(finding) = std::mem::replace(&mut lane.neighbours, healthy)
            && let Some(id) = self.current(node)
        {
            self.inspected(&self.key(id), *finding, world);
        }
    }

    /// For each node that the run has changed and that has any, its neighbours that were healthy before.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = (&NodeName, &[StepRef])> {
        let changed = self.lanes.iter().filter(|(node, lane)| lane.touched && !self.record.removed.contains(*node));
        changed.map(|(node, lane)| (node, lane.neighbours.healthy())).filter(|(_, steps)| !steps.is_empty())
    }
}
