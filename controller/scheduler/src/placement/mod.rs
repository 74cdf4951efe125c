//! Which of a stack's steps are, or may be, on which nodes. Every change is stored as it is made.

pub(crate) mod claims;

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::{NodeName, StackName};

use crate::effects::Effects;
use crate::node_map::NodeMap;
use crate::records::{Placement, PlacementEvent, Record};

/// A `step` here is what the node calls the step, which stays the same when the step is renamed.
#[derive(Clone)]
pub struct Placements {
    stack: StackName,
    /// A node without steps has no entry.
    by_node: NodeMap<BTreeMap<String, Placement>>,
    /// The placements that have `traffic`, by node and step.
    balancers: BTreeSet<(NodeName, String)>,
}

impl Placements {
    pub(crate) fn new(stack: StackName) -> Self {
        Self { stack, by_node: NodeMap::default(), balancers: BTreeSet::new() }
    }

    pub(crate) fn restore(&mut self, node: NodeName, step: String, placement: Placement) {
        if placement.traffic.is_some() {
            self.balancers.insert((node.clone(), step.clone()));
        }
        self.by_node.get_or_default(&node).insert(step, placement);
    }

    pub fn is_empty(&self) -> bool {
        self.by_node.is_empty()
    }

    pub fn get(&self, node: &str, step: &str) -> Option<&Placement> {
        self.by_node.get(node)?.get(step)
    }

    /// Whether any step is on the node.
    pub fn has_node(&self, node: &str) -> bool {
        self.by_node.contains_key(node)
    }

    /// Whether the step is on any node.
    pub(crate) fn has_step(&self, step: &str) -> bool {
        self.by_node.values().any(|steps| steps.contains_key(step))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.by_node.keys()
    }

    pub fn on(&self, node: &str) -> impl Iterator<Item = &Placement> + use<'_> {
        self.by_node.get(node).into_iter().flat_map(BTreeMap::values)
    }

    /// Each with its step.
    pub(crate) fn steps_on(&self, node: &str) -> impl Iterator<Item = (&String, &Placement)> + use<'_> {
        self.by_node.get(node).into_iter().flatten()
    }

    /// Those that have `traffic` and are not stopped, each with its node and its step.
    pub(crate) fn balancers(&self) -> impl Iterator<Item = (&NodeName, &String, &Placement)> {
        let placed = self.balancers.iter().filter_map(|(node, step)| Some((node, step, self.get(node, step)?)));
        placed.filter(|(.., placement)| !placement.state.is_stopped())
    }

    /// Each with its node and its step.
    pub fn iter(&self) -> impl Iterator<Item = (&NodeName, &String, &Placement)> {
        self.by_node.iter().flat_map(|(node, steps)| steps.iter().map(move |(step, placement)| (node, step, placement)))
    }

    /// `None` is for a step that has left the node.
    pub(crate) fn put(&mut self, node: &NodeName, step: &str, placement: Option<Placement>, effects: &mut Effects) {
        if self.get(node, step) == placement.as_ref() {
            return;
        }
        if placement.as_ref().is_some_and(|placement| placement.traffic.is_some()) {
            self.balancers.insert((node.clone(), step.into()));
        } else if !self.balancers.is_empty() {
            self.balancers.remove(&(node.clone(), step.into()));
        }
        let steps = self.by_node.get_or_default(node);
        match &placement {
            Some(placement) => steps.insert(step.into(), placement.clone()),
            None => steps.remove(step),
        };
        if steps.is_empty() {
            self.by_node.remove(node);
        }
        effects.store(Record::Placement {
            stack: self.stack.clone(),
            node: node.clone(),
            step: step.into(),
            placement,
        });
    }

    /// Does nothing if the step is not on the node.
    pub(crate) fn apply(&mut self, node: &NodeName, step: &str, event: PlacementEvent, effects: &mut Effects) {
        if let Some(placement) = self.get(node, step) {
            let changed = Placement { state: placement.state.after(event), ..placement.clone() };
            self.put(node, step, Some(changed), effects);
        }
    }

    /// Puts what `change` gives in the place of each of the node's placements.
    pub(crate) fn update_node(
        &mut self,
        node: &NodeName,
        effects: &mut Effects,
        change: impl Fn(Placement) -> Option<Placement>,
    ) {
        for (step, placement) in self.by_node.get(node).cloned().unwrap_or_default() {
            self.put(node, &step, change(placement), effects);
        }
    }
}
