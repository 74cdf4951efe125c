//! Works out which automatic runs a stack is due for. It changes nothing; the review starts them.

mod healing;

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::NodeName;
use stoker_plan::{GroupRule, Plan};

pub(crate) use self::healing::{Notice, hold_timers, spares};
use self::healing::{Replacement, may_join};
use crate::membership::{self, quorum, selection};
use crate::records::{Cause, MemberState, RunInputs};
use crate::stack::{RunProposal, Stack};
use crate::{World, sharing};

/// The runs that are due, the most urgent first.
pub(crate) fn proposals(stack: &Stack, plan: &Plan, world: &World, notices: &mut Vec<Notice>) -> Vec<RunProposal> {
    let mut proposals = Vec::new();
    for rule in &plan.groups {
        let replacement = healing::replacement(stack, rule, plan, world, notices);
        proposals.extend(replacement.map(|replacement| propose_replacement(stack, rule, replacement)));
    }
    proposals.extend(
        [
            propose_scaling(stack, plan, world, notices),
            propose_feed_update(stack, world),
            propose_shared_outputs(stack, plan, world),
            propose_repeat(stack, plan, world),
        ]
        .into_iter()
        .flatten(),
    );
    proposals
}

/// The membership that the fleet calls for, before any `grow`. Only the newcomers that `may_come` are thought of.
pub(crate) fn wanted_membership(
    stack: &Stack,
    plan: &Plan,
    world: &World,
    may_come: impl Fn(&NodeName) -> bool,
) -> selection::Selection {
    selection::choose(Some(&stack.record.name), &plan.groups, stack.members.current(), world, |rule, node| {
        let name = &node.record.name;
        match stack.members.group(&rule.name).contains_key(name) {
            true => stack.admits(rule, name),
            false => may_join(stack, rule, node) && may_come(name),
        }
    })
}

pub(crate) fn proposal(stack: &Stack, cause: Cause, what: String) -> RunProposal {
    let reconcile = &stack.record.reconcile;
    let inputs =
        RunInputs { dismissed: reconcile.dismissed.clone(), feeds: reconcile.feeds.clone(), ..RunInputs::default() };
    RunProposal { cause, what, membership: stack.members.current().clone(), inputs }
}

fn propose_replacement(
    stack: &Stack,
    rule: &GroupRule,
    Replacement { member, spare, reason }: Replacement,
) -> RunProposal {
    let mut due = proposal(stack, Cause::Replace, format!("{spare} replaces {member}: {reason}"));
    for (name, group) in &mut due.membership {
        if let Some(index) = group.remove(&member)
            && *name == rule.name
        {
            group.insert(spare.clone(), index);
        }
    }
    due.inputs.replacement = Some((member, spare));
    due
}

pub(crate) fn propose_scaling(
    stack: &Stack,
    plan: &Plan,
    world: &World,
    notices: &mut Vec<Notice>,
) -> Option<RunProposal> {
    let current = stack.members.current();
    let mut wanted = wanted_membership(stack, plan, world, |_| true);
    for (rule, lacking) in plan.groups.iter().zip(&wanted.lacking).filter(|(rule, _)| rule.count.is_some()) {
        let members = wanted.membership.get(&rule.name).into_iter().flat_map(BTreeMap::keys);
        let lacking = lacking + members.filter(|node| stack.pacing.doubtful.contains(*node)).count();
        if lacking > 0 {
            notices.push(Notice::needs_spare(
                rule,
                None,
                format!("the group {} lacks {lacking} of its nodes", rule.name),
            ));
        }
    }
    if let Some(count) = stack.pacing.admitted {
        let first: BTreeSet<_> =
            membership::difference(&wanted.membership, current).map(|(_, node)| node.clone()).take(count).collect();
        wanted = wanted_membership(stack, plan, world, |node| first.contains(node));
    }
    let mut membership = wanted.membership;
    let partial = quorum::limit_step(&plan.groups, &stack.members, &mut membership, &world.fleet);
    // A quorum does not change while a member that stays could not be told.
    for (group, present) in
        plan.groups.iter().filter(|rule| rule.grow.is_some()).filter_map(|rule| current.get_key_value(&rule.name))
    {
        let stays = |node: &&NodeName| membership.get(group).is_some_and(|members| members.contains_key(*node));
        if present
            .keys()
            .filter(stays)
            .any(|node| !world.fleet.is_in_service(node) || stack.canary_steps(node).is_some())
        {
            membership.insert(group.clone(), present.clone());
        }
    }
    let joins = membership::difference(&membership, current).map(|(group, node)| format!("{node} joins {group}"));
    let mut moves: Vec<_> = joins
        .chain(membership::difference(current, &membership).map(|(group, node)| format!("{node} leaves {group}")))
        .collect();
    let more = moves.drain(moves.len().min(5)..).count();
    if more > 0 {
        moves.push(format!("and {more} more"));
    }
    let what: Vec<_> = stack.record.reconcile.stale.iter().cloned().chain(moves).collect();
    let due = proposal(stack, Cause::Scale, what.join(", "));
    (!what.is_empty()).then_some(RunProposal { membership, inputs: RunInputs { partial, ..due.inputs }, ..due })
}

fn propose_feed_update(stack: &Stack, world: &World) -> Option<RunProposal> {
    let mut due = proposal(stack, Cause::Feed, String::new());
    let mut news = Vec::new();
    for (name, pinned) in &mut due.inputs.feeds {
        if let Ok(feed) = world.feeds.get(name)
            && let Some((latest, _)) = feed.good.as_ref().filter(|(latest, _)| latest != pinned)
        {
            pinned.clone_from(latest);
            due.inputs.spread = due.inputs.spread.max(feed.max_random_wait);
            news.push(format!("the feed {name} changed to {}", &latest[..8]));
        }
    }
    (!news.is_empty()).then(|| RunProposal { what: news.join(", "), ..due })
}

fn propose_shared_outputs(stack: &Stack, plan: &Plan, world: &World) -> Option<RunProposal> {
    let news = sharing::news(stack, plan, world);
    (!news.is_empty()).then(|| proposal(stack, Cause::SharedOutputs, news.join(", ")))
}

/// A run that only does again what an earlier one did: another try, a catch-up or a repair.
fn propose_repeat(stack: &Stack, plan: &Plan, world: &World) -> Option<RunProposal> {
    let is_in_service = |node: &&NodeName| world.fleet.is_in_service(node);
    let runs_on = |node: &&NodeName| stack.placements.on(node).any(|placement| !placement.state.is_stopped());
    let replaced = stack.members.such_that(|state| state == MemberState::Replaced).filter(is_in_service).find(runs_on);
    // A replaced node that has just returned has the same index as its spare.
    let is_urgent = replaced
        .and_then(|node| world.fleet.node(node))
        .is_some_and(|node| node.online_since > stack.pacing.quiet_since);
    if world.now.steady < stack.pacing.quiet_until && !is_urgent {
        return None;
    }
    if stack.record.reconcile.unfinished {
        let mut retry = proposal(stack, Cause::CatchUp, format!("another try after the run {}", stack.record.last_run));
        retry.inputs.spread = stack.record.reconcile.spread;
        return Some(retry);
    }
    if let Some(node) = replaced.or_else(|| stack.members.behind().find(is_in_service)) {
        return Some(proposal(stack, Cause::CatchUp, format!("{node} returned")));
    }
    if !plan.repairs_drift {
        return None;
    }
    let drifted = stack.drift.iter().filter(|(node, _)| is_in_service(node) && stack.is_member(node));
    let mut drift = drifted.flat_map(|(node, drift)| drift.iter().map(move |(step, what)| (node, step, what)));
    let (node, _, what) = drift.find(|(node, step, _)| !stack.is_canary_step(node, step))?;
    Some(proposal(stack, Cause::Repair, format!("on {node}, {what}")))
}
