//! A step's *disruption budget*: its batch, and which of its nodes are unavailable. Pure.

use foldhash::HashMap;
use stoker_model::names::NodeName;

/// How many unavailable nodes a message names.
const NAMED: usize = 3;

pub(super) struct Budget {
    batch: usize,
    /// In the order in which they became known.
    nodes: Vec<NodeName>,
    unavailable: HashMap<NodeName, Unavailable>,
}

#[derive(Clone)]
pub(super) struct Unavailable {
    /// Completes a sentence about the node.
    pub why: String,
    /// The step itself is not up there, so a disruption cannot make it less available.
    pub is_down: bool,
    /// Only an operator can end that.
    pub is_drained: bool,
}

impl Unavailable {
    pub fn because(why: impl Into<String>) -> Self {
        Self { why: why.into(), is_down: false, is_drained: false }
    }

    pub fn down(why: impl Into<String>) -> Self {
        Self { why: why.into(), is_down: true, is_drained: false }
    }

    pub fn drained(is_down: bool) -> Self {
        Self { why: "is drained".into(), is_down, is_drained: true }
    }
}

impl Budget {
    pub fn new(batch: usize, unavailable: impl Iterator<Item = (NodeName, Unavailable)>) -> Self {
        let mut budget = Self { batch, nodes: Vec::new(), unavailable: HashMap::default() };
        unavailable.for_each(|(node, why)| budget.take(&node, why));
        budget
    }

    pub fn batch(&self) -> usize {
        self.batch
    }

    pub fn is_down(&self, node: &str) -> bool {
        self.unavailable.get(node).is_some_and(|unavailable| unavailable.is_down)
    }

    pub fn is_unavailable(&self, node: &str) -> bool {
        self.unavailable.contains_key(node)
    }

    /// A node that is down needs no slot, and those that are down may need each other to come up.
    pub fn has_room_for(&self, node: &str) -> bool {
        self.is_down(node) || self.nodes.len() - usize::from(self.is_unavailable(node)) < self.batch
    }

    /// The drained nodes beside this one, if they fill the batch by themselves.
    pub fn filled_by_drained(&self, node: &str) -> Option<Vec<&str>> {
        let drained = self.nodes.iter().filter(|other| ***other != *node && self.unavailable[*other].is_drained);
        Some(Vec::from_iter(drained.map(|other| &**other))).filter(|drained| drained.len() >= self.batch)
    }

    pub fn take(&mut self, node: &NodeName, why: Unavailable) {
        if self.unavailable.insert(node.clone(), why).is_none() {
            self.nodes.push(node.clone());
        }
    }

    pub fn unavailable_nodes(&self) -> &[NodeName] {
        &self.nodes
    }

    /// Such as "n1 is offline; n2 is being updated".
    pub fn describe(&self) -> String {
        let named = self.nodes.iter().take(NAMED).map(|node| format!("{node} {}", self.unavailable[node].why));
        let more = self.nodes.len().saturating_sub(NAMED);
        Vec::from_iter(named.chain((more > 0).then(|| format!("{more} more are unavailable")))).join("; ")
    }
}
