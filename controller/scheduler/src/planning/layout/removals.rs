//! The steps that a run takes off nodes, and their place after the plan's steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use stoker_model::names::NodeName;
use stoker_plan::Rendered;

use super::{Layout, RunStep, RunStepKind, Target};
use crate::records::{Placement, Removal};
use crate::stack::Stack;

/// What a run does about a step on a node that is no longer to have it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fate {
    /// Its services are stopped, since the node has been replaced.
    Stop,
    /// Its services are stopped, and the rest waits for an operator.
    StopAndKeep,
    Remove,
}

impl Layout {
    /// The steps that leave nodes, last first: the placements that have no task, each by its `fate`. That is also told
    /// whether the step leaves only because its condition is false.
    pub fn removals(
        &self,
        stack: &Stack,
        fate: impl Fn(&NodeName, &str, &Placement, bool) -> Option<Fate>,
    ) -> Vec<Removal> {
        let targets: HashMap<_, _> = self
            .steps
            .iter()
            .filter(|run_step| run_step.once_per.is_none())
            .flat_map(|run_step| run_step.targets.iter().map(move |target| ((&target.node, &run_step.id), target)))
            .collect();
        let mut removals: BTreeMap<(Fate, &String), (usize, Removal)> = BTreeMap::new();
        for (node, id, placement) in stack.placements.iter() {
            let target = targets.get(&(node, id));
            if target.is_some_and(|target| !target.absent) {
                continue;
            }
            let Some(fate) = fate(node, id, placement, target.is_some()) else { continue };
            // A step whose condition has turned false is removed in its own turn, unless it has an `undo`. No
            // rollback can take that back, so it waits until all else has succeeded.
            if target.is_some() && fate == Fate::Remove && placement.undo.is_empty() && !placement.state.is_kept() {
                continue;
            }
            let removal = Removal {
                id: id.clone(),
                name: placement.name.clone(),
                nodes: Vec::new(),
                only_stops: fate != Fate::Remove,
                keeps: fate == Fate::StopAndKeep,
            };
            let first = (placement.position, removal);
            removals.entry((fate, id)).or_insert(first).1.nodes.push(node.clone());
        }
        let mut removals: Vec<_> = removals.into_values().collect();
        removals.sort_by_key(|(position, removal)| (!removal.only_stops, std::cmp::Reverse(*position)));
        removals.into_iter().map(|(_, removal)| removal).collect()
    }

    /// Nothing is removed until all that stays is up, and then one step at a time across the fleet. But a quorum's
    /// replaced member is stopped at once, since its spare has the same index.
    pub fn with_removals(mut self, removals: &[Removal]) -> Self {
        let steps = self.steps.len();
        let is_quorum = |id: &String| self.steps.iter().any(|run_step| run_step.is_quorum && run_step.id == *id);
        let stops_at_once =
            removals.iter().any(|removal| removal.only_stops && !removal.keeps && is_quorum(&removal.id));
        for (number, removal) in removals.iter().enumerate() {
            let nothing = Arc::new(Rendered::default());
            let target = |node| Target::new(node, Some(nothing.clone()));
            let starts_at_once = removal.only_stops && stops_at_once;
            let mut waits_for = if starts_at_once { Vec::new() } else { Vec::from_iter(0..steps) };
            waits_for.extend(number.checked_sub(1).map(|before| steps + before));
            self.push(RunStep {
                title: format!("{} {}", if removal.only_stops { "stop" } else { "remove" }, removal.name),
                id: removal.id.clone(),
                kind: if removal.only_stops { RunStepKind::Stop } else { RunStepKind::Removal },
                waits_for,
                targets: removal.nodes.iter().map(target).collect(),
                ..RunStep::default()
            });
        }
        self
    }
}
