//! Whether each member of a stack is healthy, unhealthy or offline, and since when.

use std::time::Duration;

use stoker_model::names::{NodeName, StackName};

use super::Stack;
use crate::records::{Condition, EventKind, Health, MemberEvent, MemberState, Placement, Record, RemovalState};
use crate::{Now, World};

/// A spare that has taken a place is on probation until it has been healthy for this long.
const PROBATION: Duration = Duration::from_secs(10 * 60);

impl Condition {
    pub(crate) fn failing_for(&self, now: Now) -> Option<Duration> {
        if !self.health.is_failing() {
            return None;
        }
        self.seen_since.map(|since| now.steady.saturating_sub(since))
    }
}

/// `is_running` says whether the stack has a run.
pub(crate) fn update_health(name: &StackName, is_running: bool, world: &mut World) {
    let Some(stack) = world.stacks.get(name) else { return };
    let members = stack.members.such_that(MemberState::is_member);
    let observed = members.filter_map(|node| Some((node, observe(stack, node, is_running, world)?)));
    let is_known = |node: &NodeName, (health, trouble): &(Health, String)| {
        let known = stack.conditions.get(node);
        known.is_some_and(|known| known.health == *health && known.trouble == *trouble && known.seen_since.is_some())
    };
    let observed = observed.filter(|(node, seen)| !is_known(node, seen));
    let observed: Vec<_> = observed.map(|(node, seen)| (node.clone(), seen)).collect();
    let Some(stack) = world.stacks.get_mut(name) else { return };
    for (node, _) in stack.conditions.extract_if(.., |node, _| !stack.members.state(node).is_member()) {
        world.effects.store(Record::Condition(name.clone(), node, None));
    }

    let mut news = Vec::new();
    for (node, (health, trouble)) in observed {
        let began = world.fleet.node(&node).and_then(|node| node.offline_since).unwrap_or(world.now.steady);
        let before = stack.conditions.remove(&node);
        let condition = next_condition(before.as_ref(), health, trouble, began, world.now);
        let health_before = before.map(|before| before.health);
        if health_before != Some(health) {
            world.effects.store(Record::Condition(name.clone(), node.clone(), Some(condition.clone())));
        }
        // That a new member is healthy is no news.
        if health_before.unwrap_or(Health::Healthy) != health {
            news.push((node.clone(), condition.clone()));
        }
        stack.conditions.insert(node, condition);
    }

    let has_proved_itself = |node: &&NodeName| {
        let healthy = stack.conditions.get(*node).filter(|condition| condition.health == Health::Healthy);
        healthy.and_then(|condition| condition.seen_since).is_some_and(|since| world.now.steady >= since + PROBATION)
    };
    let proved = stack.members.such_that(MemberState::is_on_probation).find(has_proved_itself).cloned();
    if let Some(node) = proved {
        stack.members.apply(&node, MemberEvent::PassedProbation);
        stack.store(&mut world.effects);
    }
    for (node, Condition { health, trouble, .. }) in news {
        let (kind, cause) = match health {
            Health::Healthy => (EventKind::MemberHealthy, String::new()),
            Health::Unhealthy => (EventKind::MemberUnhealthy, format!(": {trouble}")),
            Health::Offline => (EventKind::MemberOffline, String::new()),
            // The node has had an event of its own.
            Health::Drained => continue,
        };
        world.emit(kind, &[("stack", name), ("node", &node)], format!("{name}: {node} is {health}{cause}"));
    }
}

/// `began` is when the member came to have this health, if that is new. A member that goes from unhealthy to offline
/// has been failing all along.
fn next_condition(before: Option<&Condition>, health: Health, trouble: String, began: Duration, now: Now) -> Condition {
    let since = match before {
        Some(before) if before.health == health => before.since,
        _ => now.wall - now.steady.saturating_sub(began).as_millis() as i64,
    };
    let seen_since = match before {
        Some(before) if before.health.is_failing() == health.is_failing() => before.seen_since.unwrap_or(began),
        _ => began,
    };
    Condition { health, since, trouble, seen_since: Some(seen_since) }
}

/// Gives `None` while it cannot be told: just after a start, or while a run is at work on the node.
fn observe(stack: &Stack, node: &NodeName, is_running: bool, world: &World) -> Option<(Health, String)> {
    if world.fleet.is_drained(node) {
        return Some((Health::Drained, String::new()));
    }
    if !world.fleet.is_online(node) {
        return world.fleet.is_unreachable(node, world.now).then(|| (Health::Offline, String::new()));
    }
    let is_unfinished =
        |placement: &&Placement| !placement.state.has_succeeded() && placement.state.removal == RemovalState::NotDue;
    let unfinished = stack.placements.on(node).find(is_unfinished);
    let is_new = !stack.placements.has_node(node) || stack.members.state(node).is_newcomer();
    let is_resuming = stack.conditions.get(node).is_some_and(|condition| condition.health == Health::Drained);
    if world.disruptions.has(node) || (is_running && (is_new || is_resuming || unfinished.is_some())) {
        return None;
    }
    let named = |(step, what): &(String, String)| Some(format!("{}: {what}", stack.placements.get(node, step)?.name));
    let reported = stack.troubles_on(node, &world.fleet)?.iter().find_map(named);
    let trouble = reported.or(unfinished.map(|placement| format!("{} has not succeeded", placement.name)));
    Some(trouble.map_or((Health::Healthy, String::new()), |trouble| (Health::Unhealthy, trouble)))
}
