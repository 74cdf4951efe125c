//! Finds the nodes that have a label, so that a small stack costs the same in a fleet of any size.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::{Labels, NodeName};

static NOBODY: BTreeSet<NodeName> = BTreeSet::new();

/// By key and value.
#[derive(Default)]
pub(super) struct LabelIndex(BTreeMap<(String, String), BTreeSet<NodeName>>);

impl LabelIndex {
    pub fn add(&mut self, node: &NodeName, labels: &Labels) {
        for label in labels.clone() {
            self.0.entry(label).or_default().insert(node.clone());
        }
    }

    pub fn remove(&mut self, node: &NodeName, labels: &Labels) {
        for label in labels.clone() {
            let nodes = self.0.entry(label.clone()).or_default();
            nodes.remove(node);
            if nodes.is_empty() {
                self.0.remove(&label);
            }
        }
    }

    /// The nodes that have the rarest of the labels. Gives `None` if there are no labels.
    pub fn with_rarest(&self, labels: &Labels) -> Option<&BTreeSet<NodeName>> {
        labels.clone().into_iter().map(|label| self.0.get(&label).unwrap_or(&NOBODY)).min_by_key(|nodes| nodes.len())
    }
}
