//! Which secrets the controller knows, and which of them may turn up in the text that a node sends.
//!
//! A set of secrets is known for as long as one of the scheduler's records names it: a kept revision, a step's latest
//! secret outputs, or a placement. Text is masked before it is stored, so a set that nothing names can be forgotten.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use stoker_model::names::{NodeName, RunId};
use stoker_redaction::{SecretSet, Secrets};
use stoker_scheduler::{Scheduler, Stack};

/// What it takes to mask an open attempt's log.
pub struct OpenLog {
    pub secrets: Secrets,
    /// How many of the node's bytes have been stored.
    pub received: u64,
    pub secret_outputs: SecretOutputs,
}

/// Which of an attempt's outputs are secret. If any is, the log must wait for them.
pub enum SecretOutputs {
    None,
    Named(Vec<String>),
    /// The run that knew has given the attempt up.
    All,
}

/// By id.
pub struct SecretSets(BTreeMap<String, Arc<SecretSet>>);

impl SecretSets {
    pub(crate) fn new(stored: Vec<Arc<SecretSet>>) -> Self {
        Self(stored.into_iter().map(|set| (set.id().into(), set)).collect())
    }

    /// Tells whether the set is new, and so must be stored.
    pub(crate) fn keep(&mut self, set: &Arc<SecretSet>) -> bool {
        !self.0.contains_key(set.id()) && self.0.insert(set.id().into(), set.clone()).is_none()
    }

    /// Gives the ids of the sets that it has forgotten.
    pub(crate) fn forget_unused(&mut self, scheduler: &Scheduler) -> Vec<String> {
        if self.0.is_empty() {
            return Vec::new();
        }
        let mut used = HashSet::new();
        for stack in scheduler.stacks() {
            used.extend(stack.own_secrets());
            used.extend(stack.placements.iter().flat_map(|(.., placement)| placement.secrets.ids()));
        }
        self.0.extract_if(.., |id, _| !used.contains(id)).map(|(id, _)| id).collect()
    }

    pub fn of_stack(&self, name: &str, scheduler: &Scheduler) -> Secrets {
        let Some(stack) = scheduler.stacks().find(|stack| *stack.record.name == *name) else {
            return Secrets::default();
        };
        // A `once` script's outputs may hold a secret that is older than every kept revision.
        let older = stack.placements.iter().flat_map(|(.., placement)| &placement.secrets.of_once_script);
        Secrets { sets: self.sets(stack.own_secrets().chain(older).collect()), public_names: Vec::new() }
    }

    /// For what a node says about a stack. With an empty name, it is only what the node has.
    pub fn on_node(&self, node: &NodeName, stack: &str, scheduler: &Scheduler) -> Secrets {
        self.gather(node, |other| *other.record.name == *stack, scheduler)
    }

    /// For what a node says in a run. Once the run has ended, it may have been of any stack on the node.
    pub fn in_run(&self, node: &NodeName, run: &RunId, scheduler: &Scheduler) -> Secrets {
        match scheduler.run(run) {
            Some(run) => self.on_node(node, run.record().subject.stack().map_or("", |name| name), scheduler),
            None => {
                self.gather(node, |stack| stack.placements.has_node(node) || stack.record.last_run == *run, scheduler)
            }
        }
    }

    /// The secrets of the stacks that `is_own` picks, and those that any stack has put on the node.
    fn gather(&self, node: &NodeName, is_own: impl Fn(&Stack) -> bool, scheduler: &Scheduler) -> Secrets {
        if self.0.is_empty() {
            return Secrets::default();
        }
        let mut ids =
            BTreeSet::from_iter(scheduler.stacks().filter(|stack| is_own(stack)).flat_map(Stack::own_secrets));
        let on_node = || scheduler.stacks().flat_map(|stack| stack.placements.on(node).map(move |it| (stack, it)));
        ids.extend(on_node().flat_map(|(_, placement)| placement.secrets.ids()));
        if ids.is_empty() {
            return Secrets::default();
        }
        let mut public_names = vec![node.to_string()];
        for (stack, placement) in on_node() {
            public_names.extend([stack.record.name.to_string(), placement.name.clone()]);
            public_names.extend(placement.claims.iter().map(|claim| claim.subject().to_owned()));
        }
        Secrets { sets: self.sets(ids), public_names }
    }

    fn sets(&self, ids: BTreeSet<&String>) -> Vec<Arc<SecretSet>> {
        ids.into_iter().filter_map(|id| self.0.get(id).cloned()).collect()
    }
}
