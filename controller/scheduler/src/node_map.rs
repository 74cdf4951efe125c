//! A map by node, for thousands of nodes.

use std::collections::BTreeSet;

use foldhash::HashMap;
use stoker_model::names::NodeName;

/// It iterates in the order of the names, so that the scheduler is deterministic. It finds a node by its hash, since
/// searching a tree of names would take most of the scheduler's time.
#[derive(Clone)]
pub struct NodeMap<T> {
    values: HashMap<NodeName, T>,
    names: BTreeSet<NodeName>,
}

impl<T> Default for NodeMap<T> {
    fn default() -> Self {
        Self { values: HashMap::default(), names: BTreeSet::new() }
    }
}

impl<T> NodeMap<T> {
    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    pub fn contains_key(&self, node: &str) -> bool {
        self.values.contains_key(node)
    }

    pub fn get(&self, node: &str) -> Option<&T> {
        self.values.get(node)
    }

    pub fn get_mut(&mut self, node: &str) -> Option<&mut T> {
        self.values.get_mut(node)
    }

    pub fn get_or_default(&mut self, node: &NodeName) -> &mut T
    where
        T: Default,
    {
        self.values.entry(node.clone()).or_insert_with(|| {
            self.names.insert(node.clone());
            T::default()
        })
    }

    pub fn insert(&mut self, node: NodeName, value: T) -> Option<T> {
        self.names.insert(node.clone());
        self.values.insert(node, value)
    }

    pub fn remove(&mut self, node: &str) -> Option<T> {
        self.names.remove(node);
        self.values.remove(node)
    }

    pub fn iter_mut_unordered(&mut self) -> impl Iterator<Item = (&NodeName, &mut T)> {
        self.values.iter_mut()
    }

    pub fn keys(&self) -> impl ExactSizeIterator<Item = &NodeName> + Clone {
        self.names.iter()
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = &T> + Clone {
        self.iter().map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&NodeName, &T)> + Clone {
        self.names.iter().map(|node| (node, &self.values[node]))
    }
}
