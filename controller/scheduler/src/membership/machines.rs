//! Which nodes a group may take that stands for a whole machine.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::NodeName;
use stoker_plan::GroupRule;

use crate::World;
use crate::fleet::Node;
use crate::records::Membership;

pub(crate) struct Machines<'a> {
    /// The nodes that are not free, or that a group is about to take by their name.
    taken: BTreeSet<&'a NodeName>,
}

impl<'a> Machines<'a> {
    /// A node that leaves one of the stack's groups is not free until that run is over, since its steps go last.
    pub fn new(rules: &'a [GroupRule], membership: &'a Membership, world: &'a World) -> Self {
        let mut taken = BTreeSet::new();
        if rules.iter().any(|rule| rule.machine.is_some()) {
            for stack in world.stacks.values() {
                let rules = stack.current_plan().into_iter().flat_map(|plan| &plan.groups);
                let uncounted: BTreeSet<_> = rules.filter(|rule| rule.count.is_none()).map(|rule| &rule.name).collect();
                let counted = stack.members.current().iter().filter(|(group, _)| !uncounted.contains(group));
                taken.extend(counted.flat_map(|(_, members)| members.keys()));
            }
            let unfilled = rules
                .iter()
                .filter(|rule| rule.count.is_some() && membership.get(&rule.name).is_none_or(BTreeMap::is_empty));
            taken.extend(unfilled.filter_map(|rule| rule.machine.as_ref()?.name.as_ref()));
        }
        Self { taken }
    }

    /// Of the nodes that fit its labels, those that the group may take, the first choice first.
    pub fn narrow<'n>(&self, rule: &GroupRule, mut nodes: Vec<&'n Node>) -> Vec<&'n Node> {
        let Some(machine) = &rule.machine else { return nodes };
        let is_named = |node: &Node| machine.name.as_ref() == Some(&node.record.name);
        let carried = |node: &'n Node| {
            machine.likes.iter().filter_map(move |(key, value)| Some(node.record.labels.get(key)? == value))
        };
        nodes.retain(|node| {
            is_named(node)
                || (!machine.only_by_name && !self.taken.contains(&node.record.name) && carried(node).all(|same| same))
        });
        nodes.sort_by_key(|node| {
            (!is_named(node), node.offline_since.is_some(), std::cmp::Reverse(carried(node).count()))
        });
        nodes
    }
}
