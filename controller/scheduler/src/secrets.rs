//! Which secrets the controller knows, and which of them may turn up in the text that a node sends.
//!
//! A set of secrets is known for as long as a record names it: a kept revision, a step's latest secret outputs, or a
//! placement. Text is masked before it is stored, so a set that nothing names can be forgotten.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::Outputs;
use stoker_plan::OutputPlan;
use stoker_redaction::{Secret, SecretSet};

use super::records::{AttemptKey, Record};
use super::stack::Stack;
use super::{Scheduler, World};

/// What to mask in some text.
#[derive(Clone, Default)]
pub struct Secrets {
    pub sets: Vec<Arc<SecretSet>>,
    /// Paths, units and names that are no secret, though one may be a part of them.
    pub public_names: Vec<String>,
}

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

/// The values of those outputs that are declared secret.
pub(super) fn secret_values<'a>(declared: &'a [OutputPlan], outputs: &'a Outputs) -> impl Iterator<Item = Secret> + 'a {
    let values = declared.iter().filter(|output| output.secret).filter_map(|output| outputs.get(&output.name));
    values.cloned().map(Secret::Text)
}

impl Stack {
    /// The ids of the stack's own sets, apart from what only some node has.
    pub(super) fn own_secrets(&self) -> impl Iterator<Item = &String> {
        let of_revisions = self.record.revisions.values().filter_map(|revision| revision.secrets.as_ref());
        of_revisions.chain(self.record.reconcile.secret_outputs.values())
    }
}

impl World {
    /// Gives the id, which the caller must put into a record.
    pub(super) fn keep_secrets(&mut self, set: &Arc<SecretSet>) -> String {
        if !self.secrets.contains_key(set.id()) {
            self.secrets.insert(set.id().into(), set.clone());
            self.store(Record::Secrets(set.id().into(), Some(set.clone())));
        }
        set.id().into()
    }

    /// For an attempt whose run no longer knows its step. That is one of those that have not succeeded on the node.
    pub(super) fn keep_late_outputs(&mut self, node: &NodeName, outputs: &Outputs) {
        let Some(set) = SecretSet::new(outputs.values().cloned().map(Secret::Text)) else { return };
        let id = self.keep_secrets(&set);
        for stack in self.stacks.values_mut() {
            for (step, mut placement) in stack.placements.get(node).cloned().unwrap_or_default() {
                if !placement.succeeded {
                    placement.secrets.failed(id.clone());
                    stack.place(node, &step, Some(placement), &mut self.effects);
                }
            }
        }
    }

    pub(super) fn forget_unused_secrets(&mut self) {
        if self.secrets.is_empty() {
            return;
        }
        let mut used = HashSet::new();
        for stack in self.stacks.values() {
            used.extend(stack.own_secrets());
            used.extend(
                stack.placements.values().flat_map(BTreeMap::values).flat_map(|placement| placement.secrets.ids()),
            );
        }
        let unused = self.secrets.extract_if(.., |id, _| !used.contains(id));
        self.effects.records.extend(unused.map(|(id, _)| Record::Secrets(id, None)));
    }

    /// The secrets of the stacks that `is_own` picks, and those that any stack has put on the node.
    fn secrets(&self, node: Option<&NodeName>, is_own: impl Fn(&Stack) -> bool) -> Secrets {
        if self.secrets.is_empty() {
            return Secrets::default();
        }
        let mut ids =
            BTreeSet::from_iter(self.stacks.values().filter(|stack| is_own(stack)).flat_map(Stack::own_secrets));
        let mut on_node = Vec::new();
        for stack in self.stacks.values() {
            let placed = node.and_then(|node| stack.placements.get(node)).into_iter().flat_map(BTreeMap::values);
            on_node.extend(placed.map(|placement| (&stack.record.name, placement)));
        }
        ids.extend(on_node.iter().flat_map(|(_, placement)| placement.secrets.ids()));
        if ids.is_empty() {
            return Secrets::default();
        }
        let mut public_names = Vec::from_iter(node.map(ToString::to_string));
        for (stack, placement) in on_node {
            public_names.extend([stack.to_string(), placement.name.clone()]);
            public_names.extend(placement.claims.iter().map(|claim| claim.place().0.to_owned()));
        }
        Secrets { sets: ids.into_iter().filter_map(|id| self.secrets.get(id).cloned()).collect(), public_names }
    }
}

impl Scheduler {
    pub fn secrets_of_stack(&self, stack: &str) -> Secrets {
        let mut secrets = self.world.secrets(None, |other| *other.record.name == *stack);
        // A `once` script's outputs may hold a secret that is older than every kept revision.
        let placements = self.world.stacks.get(stack).into_iter().flat_map(|stack| stack.placements.values().flatten());
        let older = BTreeSet::from_iter(placements.flat_map(|(_, placement)| &placement.secrets.of_once_script));
        secrets.sets.extend(older.into_iter().filter_map(|id| self.world.secrets.get(id).cloned()));
        secrets
    }

    /// For what a node says about a stack. With an empty name, it is only what the node has.
    pub fn secrets_on(&self, node: &NodeName, stack: &str) -> Secrets {
        self.world.secrets(Some(node), |other| *other.record.name == *stack)
    }

    /// For what a node says in a run. Once the run has ended, it may have been of any stack on the node.
    pub fn secrets_in_run(&self, node: &NodeName, run: &RunId) -> Secrets {
        match self.runs.get(run) {
            Some(run) => self.secrets_on(node, run.record().subject.stack().map_or("", |name| name)),
            None => self.world.secrets(Some(node), |stack| stack.placements.contains_key(node)),
        }
    }

    /// Gives `None` unless the attempt is open.
    pub fn open_log(&self, key: &AttemptKey) -> Option<OpenLog> {
        let open = self.world.open.get(key)?;
        let run = self.runs.get(&key.run).filter(|run| run.is_running(key));
        let secret_outputs = match run.map(|run| &run.layout.stages[key.step as usize].outputs) {
            _ if !open.withheld => SecretOutputs::None,
            Some(declared) => {
                let secret = declared.iter().filter(|output| output.secret);
                SecretOutputs::Named(secret.map(|output| output.name.clone()).collect())
            }
            None => SecretOutputs::All,
        };
        Some(OpenLog { secrets: self.secrets_in_run(&key.node, &key.run), received: open.received, secret_outputs })
    }
}
