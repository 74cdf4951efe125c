//! Which member a spare replaces, and what holds that back.

use std::time::Duration;

use stoker_model::names::{NodeName, selects, show_labels};
use stoker_plan::{GroupRule, Plan};

use super::health::{Condition, Health};
use super::machines::Machines;
use super::stack::Stack;
use super::{Node, Now, World};

/// Why a group is not made whole. It is shown by `status`, and is an event when it is new.
pub(super) struct Notice {
    pub kind: &'static str,
    pub about: Vec<(&'static str, String)>,
    pub message: String,
}

impl Notice {
    fn held(rule: &GroupRule, message: String) -> Self {
        Self { kind: "group.held", about: vec![("group", rule.name.to_string())], message }
    }

    pub fn needs_spare(rule: &GroupRule, node: Option<&NodeName>, message: String) -> Self {
        let mut about = vec![("group", rule.name.to_string()), ("select", show_labels(&rule.select))];
        about.extend(node.map(|node| ("node", node.to_string())));
        Self { kind: "group.needs_spare", about, message }
    }
}

pub(super) struct Replacement {
    pub member: NodeName,
    pub spare: NodeName,
    /// Such as "n1 was offline".
    pub reason: String,
}

impl Stack {
    fn conditions_in<'a>(
        &'a self,
        rule: &GroupRule,
    ) -> impl Iterator<Item = (&'a NodeName, Option<&'a Condition>)> + use<'a> {
        self.record.membership.get(&rule.name).into_iter().flatten().map(|(node, _)| (node, self.conditions.get(node)))
    }

    /// So many failures at once are more likely the network's, or the stack's own, than the machines'.
    fn mostly_fails(&self, rule: &GroupRule) -> bool {
        let failing = self
            .conditions_in(rule)
            .filter_map(|(_, condition)| condition)
            .filter(|condition| condition.health != Health::Healthy);
        let size = self.conditions_in(rule).count();
        size >= 3 && failing.count() * 2 > size
    }

    /// Members come back one by one, so those of a group that has mostly failed get their whole time afterwards. So
    /// do those that are `excused`.
    pub(super) fn hold_timers(&mut self, plan: &Plan, excused: impl Fn(&NodeName) -> bool, now: Now) {
        let failed = plan.groups.iter().filter(|rule| self.mostly_fails(rule));
        let held = failed.flat_map(|rule| self.conditions_in(rule)).map(|(node, _)| node);
        for node in held.chain(self.conditions.keys().filter(|node| excused(node))).cloned().collect::<Vec<_>>() {
            if let Some(condition) =
                self.conditions.get_mut(&node).filter(|condition| condition.health != Health::Healthy)
            {
                condition.seen_since = Some(now.steady);
            }
        }
    }

    /// The nodes that could take a place in the group, the first choice first.
    pub(super) fn spares<'a>(&self, rule: &GroupRule, plan: &Plan, world: &'a World) -> Vec<&'a Node> {
        let is_taken = |node: &Node| {
            let mut counted = plan.groups.iter().filter(|rule| rule.count.is_some());
            counted.any(|rule| {
                self.record.membership.get(&rule.name).is_some_and(|members| members.contains_key(&node.record.name))
            })
        };
        let fits =
            |node: &&Node| selects(&rule.select, &node.record.labels) && self.may_join(rule, node) && !is_taken(node);
        let mut spares: Vec<_> = world.fleet.nodes().filter(fits).collect();
        spares.sort_by_key(|node| node.record.name.natural());
        Machines::new(&plan.groups, &self.record.membership, world).narrow(rule, spares)
    }

    /// The next replacement in the group, if one is due and nothing holds it back.
    pub(super) fn replacement(
        &self,
        rule: &GroupRule,
        plan: &Plan,
        world: &World,
        notices: &mut Vec<Notice>,
    ) -> Option<Replacement> {
        let reconcile = &self.record.reconcile;
        let group = &rule.name;
        let now = world.now;
        let pending_replacement = self
            .conditions_in(rule)
            .filter(|(node, _)| rule.count.is_some() && reconcile.pending_replacement.contains(*node));
        let mut due: Vec<_> = pending_replacement
            .map(|(node, _)| (node, "an operator asked for it".to_owned(), Duration::ZERO))
            .collect();
        if let Some(limit) = rule.replace_after {
            if self.mostly_fails(rule) {
                notices.push(Notice::held(
                    rule,
                    format!("more than half of the group {group} has failed, so no member is replaced"),
                ));
            }
            let newcomer =
                self.conditions_in(rule).map(|(node, _)| node).find(|node| reconcile.newcomers.contains(*node));
            for (node, condition) in
                self.conditions_in(rule).filter(|(node, _)| !reconcile.pending_replacement.contains(*node))
            {
                let Some(Condition { health, .. }) =
                    condition.filter(|condition| condition.failing_for(now) >= Some(limit))
                else {
                    continue;
                };
                let failed_spare = newcomer
                    .or(Some(node)
                        .filter(|node| *health == Health::Unhealthy && reconcile.on_probation.contains(*node)));
                match failed_spare {
                    Some(spare) => notices.push(Notice::held(
                        rule,
                        format!("{node} is not replaced, since {spare} is new to the group {group} and has failed; fix it, or run `controller node replace {spare}`"),
                    )),
                    // When the controller's own network returns, a spare may dial a moment before the member does.
                    None => due.push((node, format!("it was {} for {}", health.word(), humantime::format_duration(limit)), world.fleet.redial())),
                }
            }
        }
        let spares = if due.is_empty() { Vec::new() } else { self.spares(rule, plan, world) };
        let sure = spares.iter().filter(|spare| !self.pacing.doubtful.contains(&spare.record.name));
        for (node, ..) in due.iter().skip(sure.count()) {
            let message = format!("{node} waits for a spare to take its place in the group {group}");
            notices.push(Notice::needs_spare(rule, Some(node), message));
        }
        let (member, reason, online_for) = due.into_iter().next()?;
        let spare = spares.into_iter().find(|spare| now.steady >= spare.online_since + online_for)?;
        Some(Replacement { member: member.clone(), spare: spare.record.name.clone(), reason })
    }
}
