//! Sees that each path, unit or account has one owner on a node.

use std::collections::BTreeMap;

use stoker_model::job::Work;
use stoker_model::names::NodeName;
use stoker_model::step::Claim;

use super::{Assignment, Layout, TaskId};
use crate::World;
use crate::placement::claims::{Owner, Register};

impl Layout {
    /// Refuses a path or a unit that has two owners on a node.
    pub(crate) fn check_claims(&self, world: &World) -> Result<(), String> {
        self.lanes.keys().try_for_each(|node| self.check_claims_on(node, world))
    }

    fn check_claims_on(&self, node: &NodeName, world: &World) -> Result<(), String> {
        let Some(name) = &self.stack else { return Ok(()) };
        let mut register = Register::default();
        for (stack, other) in world.stacks.iter().filter(|(other, _)| *other != name) {
            let placed = other.placements.on(node).map(|placement| (&placement.name, &placement.claims));
            let intended = other.intents.get(node).into_iter().flatten().map(|(step, claims)| (step, claims));
            placed.chain(intended).for_each(|(step, claims)| register.grant(Owner { stack, step }, claims));
        }
        let mut certain = self.lanes.get(node).into_iter().flatten().filter(|id| !self.target(**id).provisional);
        certain.try_for_each(|id| {
            register.apply(Owner { stack: name, step: &self.steps[id.step].title }, &self.target(*id).claims, node)
        })
    }

    /// Takes in a rendered task's claims. Those that waited for outputs are checked now.
    pub(crate) fn settle_claims(&mut self, id: TaskId, work: Option<&Assignment>, world: &World) -> Result<(), String> {
        let is_removal = self.steps[id.step].is_removal();
        let target = &mut self.steps[id.step].targets[id.target];
        let claims = work.map_or(&[][..], |work| &work.claims);
        let applies =
            work.is_some_and(|work| matches!(work.job.work, Work::Apply(_) | Work::Command(_) | Work::Services(_)));
        target.absent = !is_removal && !applies;
        if !target.provisional && target.claims == claims {
            return Ok(());
        }
        target.claims = claims.into();
        target.provisional = false;
        self.check_claims_on(&self.target(id).node, world)
    }

    /// By node and step, what is going to be claimed.
    pub(crate) fn intents(&self) -> BTreeMap<NodeName, Vec<(String, Vec<Claim>)>> {
        let intent = |id: &TaskId| {
            Some(self.target(*id))
                .filter(|target| !target.provisional && !target.claims.is_empty())
                .map(|target| (self.steps[id.step].title.clone(), target.claims.clone()))
        };
        self.lanes.iter().map(|(node, lane)| (node.clone(), lane.iter().filter_map(intent).collect())).collect()
    }
}
