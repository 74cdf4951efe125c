//! Whether each member of a stack is healthy, unhealthy or offline, and since when.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use stoker_model::names::{NodeName, StackName};

use super::records::Record;
pub use super::records::{Condition, Health};
use super::stack::Stack;
use super::{Now, World};

/// A spare that has taken a place is on probation until it has been healthy for this long.
const PROBATION: Duration = Duration::from_secs(10 * 60);

impl Condition {
    pub(super) fn failing_for(&self, now: Now) -> Option<Duration> {
        self.seen_since.filter(|_| self.health != Health::Healthy).map(|since| now.steady.saturating_sub(since))
    }
}

impl Stack {
    /// Gives `None` while it cannot be told: just after a start, or while a run is at work on the node.
    fn observe(&self, node: &NodeName, running: bool, world: &World) -> Option<(Health, String)> {
        if !world.fleet.is_online(node) {
            return world.fleet.is_unreachable(node, world.now).then(|| (Health::Offline, String::new()));
        }
        let mut placements = self.placements.get(node).into_iter().flat_map(BTreeMap::values);
        let unfinished =
            placements.find(|placement| !placement.succeeded && !placement.pending_removal && !placement.kept);
        let is_new = !self.placements.contains_key(node) || self.record.reconcile.newcomers.contains(node);
        if world.disrupted.contains_key(node) || (running && (is_new || unfinished.is_some())) {
            return None;
        }
        let named = |(step, what): &(String, String)| Some(format!("{}: {what}", self.placement(node, step)?.name));
        let reported = self.troubles.get(node)?.iter().find_map(named);
        let trouble = reported.or(unfinished.map(|placement| format!("{} has not succeeded", placement.name)));
        Some(trouble.map_or((Health::Healthy, String::new()), |trouble| (Health::Unhealthy, trouble)))
    }
}

impl World {
    /// `running` says whether the stack has a run.
    pub(super) fn update_health(&mut self, name: &StackName, running: bool) {
        let now = self.now;
        let mut changes = Vec::new();
        let Some(stack) = self.stacks.get(name) else { return };
        let members: BTreeSet<_> = stack.record.membership.values().flat_map(BTreeMap::keys).cloned().collect();
        let observed: Vec<_> =
            members.iter().filter_map(|node| Some((node.clone(), stack.observe(node, running, self)?))).collect();
        let Some(stack) = self.stacks.get_mut(name) else { return };
        let former = stack.conditions.extract_if(.., |node, _| !members.contains(node));
        self.effects.records.extend(former.map(|(node, _)| Record::Condition(name.clone(), node, None)));

        for (node, (health, trouble)) in observed {
            let began = self.fleet.node(&node).and_then(|node| node.offline_since).unwrap_or(now.steady);
            let before = stack.conditions.remove(&node);
            let goes_on =
                before.as_ref().filter(|before| (before.health == Health::Healthy) == (health == Health::Healthy));
            let same = before.as_ref().filter(|before| before.health == health);
            let condition = Condition {
                health,
                since: same.map_or(now.wall - now.steady.saturating_sub(began).as_millis() as i64, |same| same.since),
                trouble,
                seen_since: goes_on.and_then(|before| before.seen_since).or(Some(began)),
            };
            if same.is_none() {
                self.effects.records.push(Record::Condition(name.clone(), node.clone(), Some(condition.clone())));
                changes
                    .extend((before.is_some() || health != Health::Healthy).then(|| (node.clone(), condition.clone())));
            }
            stack.conditions.insert(node, condition);
        }

        let proved = |node: &&NodeName| {
            let healthy = stack.conditions.get(*node).filter(|condition| condition.health == Health::Healthy);
            healthy.and_then(|condition| condition.seen_since).is_some_and(|since| now.steady >= since + PROBATION)
        };
        if let Some(node) = stack.record.reconcile.on_probation.iter().find(proved).cloned() {
            self.update_stack(Some(name), |stack| stack.record.reconcile.on_probation.retain(|other| *other != node));
        }
        for (node, Condition { health, trouble, .. }) in changes {
            let (kind, cause) = match health {
                Health::Healthy => ("member.healthy", String::new()),
                Health::Unhealthy => ("member.unhealthy", format!(": {trouble}")),
                Health::Offline => ("member.offline", String::new()),
            };
            self.emit(kind, &[("stack", name), ("node", &node)], format!("{name}: {node} is {}{cause}", health.word()));
        }
    }
}
