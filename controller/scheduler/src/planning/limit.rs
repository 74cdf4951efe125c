//! Which nodes a run may change before an operator promotes it.

use std::collections::BTreeSet;

use stoker_model::names::{NodeName, RunId};
use stoker_plan::{Amount, Promotion};

use super::layout::{Layout, RunStep};
use crate::effects::Refusal;
use crate::fleet::Fleet;
use crate::records::Limit;
use crate::stack::Stack;

fn is_manual(run_step: &RunStep) -> bool {
    run_step.rollout.promotion == Promotion::Manual
}

/// The position of the first step with `promote: manual`.
pub(crate) fn first_manual_step(layout: &Layout) -> Option<usize> {
    layout.steps.iter().position(is_manual)
}

/// Picks the canaries of each step with `promote: manual`. A stack without a good revision has nothing to protect.
pub(crate) fn canaries(layout: &Layout, stack: &Stack, fleet: &Fleet) -> Option<Limit> {
    stack.record.good_revisions.last()?;
    first_manual_step(layout)?;
    let mut canaries = BTreeSet::new();
    for run_step in layout.steps.iter().filter(|run_step| is_manual(run_step)) {
        let mut nodes: Vec<_> = run_step.targets.iter().filter(|it| !it.absent).map(|it| &it.node).collect();
        let wanted = run_step.rollout.canary.unwrap_or(Amount::Count(1)).of(nodes.len()).max(1);
        // A node that is a canary already comes first, so that a second try, or a second step, risks no further node.
        let is_canary = |node: &NodeName| canaries.contains(node) || stack.canary_steps(node).is_some();
        nodes.sort_by_key(|node| (!fleet.is_in_service(node), !is_canary(node), !stack.placements.has_node(node)));
        canaries.extend(nodes.into_iter().take(wanted).cloned());
    }
    Some(Limit::Canaries(canaries))
}

/// Refuses a `--limit` that would change no node.
pub(crate) fn check(limit: &Limit, layout: &Layout) -> Result<(), Refusal> {
    match limit {
        Limit::Nodes(nodes) if !nodes.iter().any(|node| layout.lanes.contains_key(node)) => {
            Err(Refusal::Invalid("--limit picks none of the nodes that the steps are for".into()))
        }
        _ => Ok(()),
    }
}

/// Whether the run must change nothing on the node. A node that is new to the stack is no risk to it.
pub(crate) fn holds_back(limit: &Limit, node: &NodeName, layout: &Layout, run: &RunId, stack: &Stack) -> bool {
    match limit {
        Limit::Nodes(nodes) => !nodes.contains(node),
        Limit::Canaries(canaries) => {
            let mut tasks = layout.lanes.get(node).into_iter().flatten();
            !canaries.contains(node)
                && tasks.any(|id| is_manual(&layout.steps[id.step]) && !layout.target(*id).absent)
                && stack.placements.on(node).any(|placement| placement.added_by.as_ref() != Some(run))
        }
    }
}
