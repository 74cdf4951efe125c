//! Which member a spare replaces, and what holds that back.

use std::time::Duration;

use stoker_model::names::{NodeName, show_labels};
use stoker_plan::{GroupRule, Plan};

use crate::fleet::{Fleet, Node};
use crate::membership::machines::Machines;
use crate::records::{Condition, EventKind, Health, SyncState};
use crate::stack::Stack;
use crate::{Now, World, reservation};

/// Why a group is not made whole. It is shown by `status`, and is an event when it is new.
pub(crate) struct Notice {
    pub kind: EventKind,
    pub about: Vec<(&'static str, String)>,
    pub message: String,
}

impl Notice {
    fn held(rule: &GroupRule, message: String) -> Self {
        Self { kind: EventKind::GroupHeld, about: vec![("group", rule.name.to_string())], message }
    }

    pub fn needs_spare(rule: &GroupRule, node: Option<&NodeName>, message: String) -> Self {
        let mut about = vec![("group", rule.name.to_string()), ("select", show_labels(&rule.select))];
        about.extend(node.map(|node| ("node", node.to_string())));
        Self { kind: EventKind::GroupNeedsSpare, about, message }
    }
}

pub(crate) struct Replacement {
    pub member: NodeName,
    pub spare: NodeName,
    /// Such as "n1 was offline".
    pub reason: String,
}

/// Whether an automatic run may add the node to the group.
pub(super) fn may_join(stack: &Stack, rule: &GroupRule, node: &Node) -> bool {
    let name = &node.record.name;
    node.is_in_service()
        && stack.admits(rule, name)
        && !stack.members.state(name).awaits_replacement()
        && !stack.pacing.unfit.contains_key(name)
}

fn conditions_in<'a>(
    stack: &'a Stack,
    rule: &GroupRule,
) -> impl Iterator<Item = (&'a NodeName, Option<&'a Condition>)> + use<'a> {
    stack.members.group(&rule.name).keys().map(|node| (node, stack.conditions.get(node)))
}

/// So many failures at once are more likely the network's, or the stack's own, than the machines'.
fn mostly_fails(stack: &Stack, rule: &GroupRule) -> bool {
    let failing = conditions_in(stack, rule)
        .filter_map(|(_, condition)| condition)
        .filter(|condition| condition.health.is_failing());
    let size = conditions_in(stack, rule).count();
    size >= 3 && failing.count() * 2 > size
}

/// Whether the member is unhealthy only because it has failed an automatic update, such as to a feed's bad document. Its
/// services and checks are fine, and a spare would get the same update. One that is behind fails what others have taken.
fn has_only_failed_an_update(stack: &Stack, node: &NodeName, fleet: &Fleet) -> bool {
    stack.conditions.get(node).is_some_and(|condition| condition.health == Health::Unhealthy)
        && stack.record.reconcile.unfinished
        && stack.troubles_on(node, fleet).is_some_and(<[_]>::is_empty)
        && stack.members.sync(node) != SyncState::Behind
        && !stack.members.state(node).is_newcomer()
}

/// Members come back one by one, so those of a group that has mostly failed get their whole time afterwards. So
/// do those that have only failed an update, and those that are `excused`.
pub(crate) fn hold_timers(
    stack: &mut Stack,
    plan: &Plan,
    fleet: &Fleet,
    excused: impl Fn(&NodeName) -> bool,
    now: Now,
) {
    let failed = plan.groups.iter().filter(|rule| mostly_fails(stack, rule));
    let held = failed.flat_map(|rule| conditions_in(stack, rule)).map(|(node, _)| node);
    let spared = stack.conditions.keys().filter(|node| excused(node) || has_only_failed_an_update(stack, node, fleet));
    for node in held.chain(spared).cloned().collect::<Vec<_>>() {
        if let Some(condition) = stack.conditions.get_mut(&node).filter(|condition| condition.health.is_failing()) {
            condition.seen_since = Some(now.steady);
        }
    }
}

/// The nodes that could take a place in the group, the first choice first.
pub(crate) fn spares<'a>(stack: &Stack, rule: &GroupRule, plan: &Plan, world: &'a World) -> Vec<&'a Node> {
    let is_taken = |node: &Node| {
        let mut counted = plan.groups.iter().filter(|rule| rule.count.is_some());
        counted.any(|rule| stack.members.group(&rule.name).contains_key(&node.record.name))
    };
    let is_reserved = |node: &Node| reservation::is_reserved_for_another(node, Some(&stack.record.name), world);
    let fits = |node: &&Node| may_join(stack, rule, node) && !is_taken(node) && !is_reserved(node);
    let mut spares: Vec<_> = world.fleet.selected(&rule.select).filter(fits).collect();
    spares.sort_by_key(|node| node.record.name.natural());
    Machines::new(&plan.groups, stack.members.current(), world).narrow(rule, spares)
}

/// A member that a spare should replace.
struct Due<'a> {
    member: &'a NodeName,
    reason: String,
    /// How long the spare must have been online.
    spare_online_for: Duration,
}

/// The next replacement in the group, if one is due and nothing holds it back.
pub(super) fn replacement(
    stack: &Stack,
    rule: &GroupRule,
    plan: &Plan,
    world: &World,
    notices: &mut Vec<Notice>,
) -> Option<Replacement> {
    let mut due = Vec::new();
    for member in stack.members.group(&rule.name).keys() {
        if rule.count.is_some() && stack.members.state(member).awaits_replacement() {
            due.push(Due { member, reason: "an operator asked for it".into(), spare_online_for: Duration::ZERO });
        }
    }
    if let Some(limit) = rule.replace_after {
        due.extend(failed_members(stack, rule, limit, world, notices));
    }
    if due.is_empty() {
        return None;
    }
    let spares = spares(stack, rule, plan, world);
    let sure = spares.iter().filter(|spare| !stack.pacing.doubtful.contains(&spare.record.name));
    for Due { member, .. } in due.iter().skip(sure.count()) {
        let message = format!("{member} waits for a spare to take its place in the group {}", rule.name);
        notices.push(Notice::needs_spare(rule, Some(member), message));
    }
    let Due { member, reason, spare_online_for } = due.into_iter().next()?;
    let spare = spares.into_iter().find(|spare| world.now.steady >= spare.online_since + spare_online_for)?;
    Some(Replacement { member: member.clone(), spare: spare.record.name.clone(), reason })
}

/// The members that have been failing for `limit`. While a new member of the group has failed, none is due: a bad
/// release would otherwise use up every spare.
fn failed_members<'a>(
    stack: &'a Stack,
    rule: &GroupRule,
    limit: Duration,
    world: &World,
    notices: &mut Vec<Notice>,
) -> Vec<Due<'a>> {
    let group = &rule.name;
    if mostly_fails(stack, rule) {
        let message = format!("more than half of the group {group} has failed, so no member is replaced");
        notices.push(Notice::held(rule, message));
    }
    let newcomer = stack.members.group(group).keys().find(|node| stack.members.state(node).is_newcomer());
    let mut due = Vec::new();
    for (member, condition) in conditions_in(stack, rule) {
        let state = stack.members.state(member);
        if has_only_failed_an_update(stack, member, &world.fleet) && !state.awaits_replacement() {
            notices.push(Notice::held(
                rule,
                format!("{member} is not replaced, since it still works and a spare would get the update that it has failed; fix the cause, or run `controller node replace {member}`"),
            ));
            continue;
        }
        let Some(Condition { health, .. }) = condition.filter(|it| it.failing_for(world.now) >= Some(limit)) else {
            continue;
        };
        if state.awaits_replacement() {
            continue;
        }
        let has_failed_probation = *health == Health::Unhealthy && state.is_on_probation();
        if let Some(spare) = newcomer.or(has_failed_probation.then_some(member)) {
            notices.push(Notice::held(
                rule,
                format!("{member} is not replaced, since {spare} is new to the group {group} and has failed; fix it, or run `controller node replace {spare}`"),
            ));
        } else {
            let reason = format!("it was {health} for {}", humantime::format_duration(limit));
            // When the controller's own network returns, a spare may dial a moment before the member does.
            due.push(Due { member, reason, spare_online_for: world.fleet.redial() });
        }
    }
    due
}
