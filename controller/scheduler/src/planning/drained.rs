//! Foresees that drained nodes leave a run no slot, so that it is refused before it has run a migration or changed a node.

use std::collections::BTreeSet;

use stoker_model::job::{Recurrence, Work};
use stoker_model::names::{NodeName, some_of};
use stoker_plan::Amount;

use super::layout::{Layout, RunStep, Target};
use super::once_per::{self, Need};
use crate::fleet::Fleet;
use crate::records::{Limit, RunRecord};
use crate::stack::Stack;

/// Says why no further node of the step can be taken down, if the drained nodes beside `node` fill its batch. `nodes` are
/// those that the step is for.
pub(crate) fn full_batch(
    stack: &Stack,
    id: &str,
    batch: Amount,
    nodes: &[&NodeName],
    node: &NodeName,
    fleet: &Fleet,
) -> Option<String> {
    let step = format!("the step {} of the stack {}", stack.placements.get(node, id)?.name, stack.record.name);
    let batch = batch.of(nodes.len()).max(1);
    let drained =
        Vec::from_iter(nodes.iter().filter(|other| **other != node && fleet.is_drained(other)).map(|other| &***other));
    (drained.len() >= batch).then(|| full_batch_message(&step, batch, drained))
}

pub(crate) fn full_batch_message(step: &str, batch: usize, drained: Vec<&str>) -> String {
    let drained = some_of(drained);
    format!(
        "{step} has a batch of {batch}, which is full while {drained} is drained; run `controller node resume` first"
    )
}

/// The first step that would have to disrupt a node, and has no slot for that. Only a node can tell whether a change
/// disrupts it, so every change to a step with services is expected to.
pub(crate) fn obstacle(layout: &Layout, record: &RunRecord, stack: &Stack, fleet: &Fleet) -> Option<String> {
    if fleet.drained().is_empty() {
        return None;
    }
    let migrates =
        layout.steps.iter().any(|run_step| matches!(once_per::need(run_step, record, stack), Some(Need::Due)));
    let may_change = |target: &&Target| {
        let is_held_back = matches!(&record.inputs.limit, Some(Limit::Nodes(nodes)) if !nodes.contains(&target.node));
        !target.absent && !is_held_back && !fleet.is_drained(&target.node)
    };
    let mut changing = BTreeSet::new();
    for run_step in layout.steps.iter().filter(|run_step| !run_step.is_removal() && run_step.once_per.is_none()) {
        let has_changed_on_a_canary = stack.placements.nodes().any(|node| stack.is_canary_step(node, &run_step.id));
        let mut disrupted = None;
        for target in run_step.targets.iter().filter(may_change) {
            let Some(placement) = stack.placements.get(&target.node, &run_step.id) else { continue };
            let changes = match &target.rendered {
                Some(rendered) => {
                    let mut needs = rendered.work.iter().filter_map(Work::step).flat_map(|step| &step.needs);
                    (!placement.work_digest.is_empty() && rendered.work_digest != placement.work_digest)
                        || needs.any(|needed| changing.contains(&(&target.node, needed)))
                }
                // It reads outputs, so there is only the rest of the release to go by.
                None => (migrates || has_changed_on_a_canary) && !stack.is_canary_step(&target.node, &run_step.id),
            };
            if changes || target.recurrence == Recurrence::Rerun {
                changing.insert((&target.node, &run_step.id));
                let disrupts = placement.has_services() || run_step.rollout.every_change;
                if disrupts && placement.state.has_succeeded() && !is_failing(stack, &target.node, run_step) {
                    disrupted.get_or_insert(&target.node);
                }
            }
        }
        let nodes = Vec::from_iter(run_step.targets.iter().filter(|target| !target.absent).map(|target| &target.node));
        let cause =
            disrupted.and_then(|node| full_batch(stack, &run_step.id, run_step.rollout.batch, &nodes, node, fleet));
        if cause.is_some() {
            return cause;
        }
    }
    None
}

/// A step that is down needs no slot.
fn is_failing(stack: &Stack, node: &NodeName, run_step: &RunStep) -> bool {
    stack.troubles.get(node).is_some_and(|troubles| troubles.iter().any(|(step, _)| *step == run_step.id))
}
