//! An operator moves a node: by its labels, or by having it replaced.

use std::collections::BTreeSet;

use super::records::{Record, Seats};
use super::stack::Stack;
use super::{Refusal, Scheduler, World, seating};
use crate::names::{GroupName, Labels, NodeName, show_labels};
use crate::plan::Plan;

impl World {
    /// Templates read labels, so each stack that has the node is rendered again.
    pub(super) fn relabelled(&mut self, node: &NodeName) {
        for stack in self.stacks.values_mut().filter(|stack| stack.is_member(node)) {
            stack.record.standing.stale = Some(format!("{node} has other labels"));
            self.effects.records.push(Record::Stack(stack.record.clone()));
        }
        let labels = self.fleet.node(node).map(|node| show_labels(&node.record.labels)).unwrap_or_default();
        self.emit("node.labelled", &[("node", node)], format!("{node} has the labels {labels}"));
    }

    fn deployed(&self) -> impl Iterator<Item = (&Stack, Plan)> {
        self.stacks.values().filter_map(|stack| Some((stack, stack.plan(stack.record.current)?)))
    }
}

/// The steps that a node has with these seats.
fn steps_of<'a>(node: &NodeName, seats: &Seats, plan: &'a Plan) -> Vec<&'a str> {
    let is_in = |group: &usize| seats.get(&plan.groups[*group].name).is_some_and(|seats| seats.contains_key(node));
    plan.steps.iter().filter(|step| step.groups.iter().any(is_in)).map(|step| &*step.name).collect()
}

fn moves(plan: &Plan, before: &Seats, after: &Seats) -> Vec<String> {
    let line = |(group, node): (&GroupName, &NodeName), from: &Seats, to: &Seats, verb: &str, fate: &str| {
        let (had, mut steps) = (steps_of(node, to, plan), steps_of(node, from, plan));
        steps.retain(|step| !had.contains(step));
        format!(
            "{node} {verb} the group {group}{}",
            if steps.is_empty() { String::new() } else { format!(", and {fate}: {}", steps.join(", ")) }
        )
    };
    let leaves = seating::beyond(before, after)
        .map(|seat| line(seat, before, after, "leaves", "these steps are removed from it"));
    leaves
        .chain(seating::beyond(after, before).map(|seat| line(seat, after, before, "joins", "gets these steps")))
        .collect()
}

fn of_stack(stack: &Stack, line: String) -> String {
    let later = if stack.is_paused() { " (once a deploy has succeeded)" } else { "" };
    format!("{}: {line}{later}", stack.record.name)
}

impl Scheduler {
    /// Says what the stacks will do about it. With `dry_run`, nothing changes.
    pub fn label(
        &mut self,
        node: &NodeName,
        set: Labels,
        unset: &[String],
        dry_run: bool,
    ) -> Result<Vec<String>, Refusal> {
        let old = self.world.fleet.enrolled(node)?.record.labels.clone();
        let new: Labels = old.clone().into_iter().filter(|(key, _)| !unset.contains(key)).chain(set).collect();
        if new == old {
            return Ok(Vec::new());
        }
        let wanted = |world: &World| {
            Vec::from_iter(world.deployed().map(|(stack, plan)| stack.wanted_seats(&plan, world, |_| true).seats))
        };
        let before = wanted(&self.world);
        self.world.fleet.set_labels(node, new);
        let mut lines = Vec::new();
        for (((stack, plan), before), after) in self.world.deployed().zip(before).zip(wanted(&self.world)) {
            let mut moves = moves(&plan, &before, &after);
            moves.extend(
                (moves.is_empty() && stack.is_member(node))
                    .then(|| format!("the steps that read the labels of {node} are updated")),
            );
            lines.extend(moves.into_iter().map(|line| of_stack(stack, line)));
        }
        if dry_run {
            self.world.fleet.set_labels(node, old);
        } else {
            self.world.store(Record::Node(self.world.fleet.enrolled(node)?.record.clone()));
            self.world.relabelled(node);
            self.each_run(super::run::Run::form_groups);
        }
        Ok(lines)
    }

    pub fn cancel_replacement(&mut self, node: &NodeName) -> Result<Vec<String>, Refusal> {
        let waiting = self.stacks().filter(|stack| stack.record.standing.condemned.contains(node));
        let stacks: Vec<_> = waiting.map(|stack| stack.record.name.clone()).collect();
        for name in &stacks {
            self.world.update_stack(Some(name), |stack| stack.record.standing.condemned.retain(|other| other != node));
        }
        let lines: Vec<_> = stacks.iter().map(|stack| format!("{stack}: {node} keeps its place")).collect();
        Some(lines)
            .filter(|lines| !lines.is_empty())
            .ok_or_else(|| Refusal::NotNow(format!("no replacement of {node} is waiting")))
    }

    /// Says what each stack will do.
    pub fn replace(&mut self, node: &NodeName) -> Result<Vec<String>, Refusal> {
        self.world.fleet.enrolled(node)?;
        let (mut lines, mut stacks) = (Vec::new(), BTreeSet::new());
        for (stack, plan) in self.world.deployed() {
            let is_in = |name| stack.record.seats.get(name).is_some_and(|seats| seats.contains_key(node));
            if let Some(rule) = plan.groups.iter().find(|rule| rule.count.is_some() && is_in(&rule.name)) {
                let spare = stack.spares(rule, &plan, &self.world).first().map(|spare| spare.record.name.to_string());
                let spare = spare.unwrap_or("there is no spare, so the next matching node to enrol".into());
                lines.push(of_stack(stack, format!("{spare} takes the place of {node} in the group {}", rule.name)));
                stacks.insert(stack.record.name.clone());
            }
        }
        for name in &stacks {
            self.world.update_stack(Some(name), |stack| stack.record.standing.condemned.extend([node.clone()]));
        }
        let none = || Refusal::NotNow(format!("{node} is in no group with a `count`, so there is no place to take"));
        Some(lines).filter(|lines| !lines.is_empty()).ok_or_else(none)
    }
}
