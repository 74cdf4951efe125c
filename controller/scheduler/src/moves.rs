//! A node changes its place: by its labels, by its facts, or because an operator has it replaced.

use std::collections::BTreeSet;

use stoker_model::names::{GroupName, Labels, NodeName, StackName, show_labels};
use stoker_plan::{Plan, RenderContext};

use super::guard::{self, Destination, Loss};
use super::records::{Membership, NodeRecord, Record, StepsByNode};
use super::stack::Stack;
use super::{Refusal, Rehearsals, Scheduler, World, membership};

#[derive(Clone)]
pub struct Relabelling {
    pub node: NodeName,
    pub set: Labels,
    pub unset: Vec<String>,
    pub allow_removal: bool,
}

#[derive(Default)]
pub struct LabelEffects {
    /// What the stacks would do.
    pub lines: Vec<String>,
    /// By stack, what needs `--allow-removal`.
    losses: Vec<(StackName, Vec<Loss>)>,
    /// By stack, what its automatic runs may remove once the change is made.
    allowed: Vec<(StackName, StepsByNode)>,
}

impl LabelEffects {
    pub fn needs_allow_removal(&self) -> bool {
        !self.losses.is_empty()
    }
}

impl World {
    /// Templates read labels, so each stack that has the node is rendered again.
    pub(super) fn relabelled(&mut self, node: &NodeName) {
        for stack in self.stacks.values_mut().filter(|stack| stack.is_member(node)) {
            stack.record.reconcile.stale = Some(format!("{node} has other labels"));
            // What was allowed for the node's earlier labels does not hold for these.
            stack.record.reconcile.allowed_losses.remove(node);
            self.effects.records.push(Record::Stack(stack.record.clone()));
        }
        let labels = self.fleet.node(node).map(|node| show_labels(&node.record.labels)).unwrap_or_default();
        self.emit("node.labelled", &[("node", node)], format!("{node} has the labels {labels}"));
    }

    /// Has each stack rendered again that reads a fact which differs from the node's record `before`.
    pub(super) fn compare_facts(&mut self, before: Option<NodeRecord>) {
        let Some((before, node)) = before.and_then(|before| self.fleet.node(&before.name).map(|node| (before, node)))
        else {
            return;
        };
        let mut changed = before.facts.differences(&node.record.facts);
        if before.address != node.record.address {
            changed.push("address".into());
        }
        if changed.is_empty() {
            return;
        }
        for stack in self.stacks.values_mut().filter(|stack| stack.is_member(&before.name)) {
            let plan = stack.plans.get(&stack.record.current);
            if let Some(fact) = changed.iter().rev().find(|fact| plan.is_some_and(|plan| plan.reads_fact(fact))) {
                stack.record.reconcile.stale = Some(format!("the fact `{fact}` of {} has changed", before.name));
                self.effects.records.push(Record::Stack(stack.record.clone()));
            }
        }
    }

    /// What moving to this membership would destroy. The error is that a rehearsal must show which conditions turn false.
    fn losses(
        &self,
        stack: &Stack,
        plan: &Plan,
        membership: &Membership,
        rehearsals: Option<&Rehearsals>,
    ) -> Result<Vec<Loss>, Refusal> {
        let reconcile = &stack.record.reconcile;
        let ids = stack.ids_of(stack.record.current, plan);
        let mut absent = StepsByNode::new();
        if let Some(rehearsals) = rehearsals
            && plan.steps.iter().any(|step| step.picks_nodes)
        {
            let context = RenderContext {
                source: plan.source.clone(),
                members: membership::members(&plan.groups, membership, &self.fleet),
                former_members: Vec::new(),
                sole_members: Default::default(),
                ids: ids.clone(),
                feeds: self.documents(&reconcile.feeds),
            };
            let rehearsed = rehearsals.find(plan, context)?;
            // A stack that cannot be rendered starts no run, and so loses nothing by its conditions.
            if let Ok(rehearsal) = &rehearsed.result {
                absent = guard::absent_steps(plan, &ids, &rehearsed.context.members, rehearsal);
            }
        }
        Ok(guard::losses(stack, &Destination { plan, ids: &ids, membership, absent }))
    }

    fn wanted_membership(&self) -> Vec<Membership> {
        self.deployed().map(|(stack, plan)| stack.wanted_membership(&plan, self, |_| true).membership).collect()
    }

    /// `before` has the membership that each stack wanted while the node had its earlier labels.
    fn label_effects(
        &self,
        node: &NodeName,
        before: Vec<Membership>,
        rehearsals: &Rehearsals,
    ) -> Result<LabelEffects, Refusal> {
        let mut effects = LabelEffects::default();
        for (((stack, plan), before), after) in self.deployed().zip(before).zip(self.wanted_membership()) {
            let mut lines = moves(&plan, &before, &after);
            if lines.is_empty() && stack.is_member(node) {
                lines.push(format!("the steps that read the labels of {node} are updated"));
            }
            if lines.is_empty() {
                continue;
            }
            // What is lost anyway, or has been kept already, is not this change's doing.
            let anyway = BTreeSet::from_iter(self.losses(stack, &plan, &before, None)?);
            let is_kept = |loss: &Loss| stack.placement(&loss.node, &loss.id).is_some_and(|placement| placement.kept);
            let (losses, mut allowed): (Vec<_>, Vec<_>) = self
                .losses(stack, &plan, &after, Some(rehearsals))?
                .into_iter()
                .partition(|loss| !anyway.contains(loss) && !is_kept(loss));
            // What an earlier command has allowed stays allowed only for as long as it is still due.
            allowed.retain(|loss| guard::holds(&stack.record.reconcile.allowed_losses, &loss.node, &loss.id));
            allowed.extend(losses.iter().cloned());
            effects.allowed.push((stack.record.name.clone(), guard::by_node(&allowed)));
            lines.extend(guard::describe(&losses).into_iter().map(|loss| format!("this would {loss}")));
            effects.lines.extend(lines.into_iter().map(|line| of_stack(stack, line)));
            if !losses.is_empty() {
                effects.losses.push((stack.record.name.clone(), losses));
            }
        }
        Ok(effects)
    }

    fn deployed(&self) -> impl Iterator<Item = (&Stack, Plan)> {
        self.stacks.values().filter_map(|stack| Some((stack, stack.plan(stack.record.current)?)))
    }
}

/// The steps that a node has with this membership.
fn steps_of<'a>(node: &NodeName, membership: &Membership, plan: &'a Plan) -> Vec<&'a str> {
    let is_in =
        |group: &usize| membership.get(&plan.groups[*group].name).is_some_and(|members| members.contains_key(node));
    plan.steps.iter().filter(|step| step.groups.iter().any(is_in)).map(|step| &*step.name).collect()
}

fn moves(plan: &Plan, before: &Membership, after: &Membership) -> Vec<String> {
    let line = |(group, node): (&GroupName, &NodeName), from: &Membership, to: &Membership, verb: &str, fate: &str| {
        let had = steps_of(node, to, plan);
        let mut steps = steps_of(node, from, plan);
        steps.retain(|step| !had.contains(step));
        format!(
            "{node} {verb} the group {group}{}",
            if steps.is_empty() { String::new() } else { format!(", and {fate}: {}", steps.join(", ")) }
        )
    };
    let leaves = membership::difference(before, after)
        .map(|target| line(target, before, after, "leaves", "these steps are removed from it"));
    leaves
        .chain(
            membership::difference(after, before)
                .map(|target| line(target, after, before, "joins", "gets these steps")),
        )
        .collect()
}

fn of_stack(stack: &Stack, line: String) -> String {
    let later = if stack.is_paused() { " (once a deploy has succeeded)" } else { "" };
    format!("{}: {line}{later}", stack.record.name)
}

impl Scheduler {
    /// The node's labels before and after.
    fn labels(&self, Relabelling { node, set, unset, .. }: &Relabelling) -> Result<(Labels, Labels), Refusal> {
        let old = self.world.fleet.enrolled(node)?.record.labels.clone();
        let new = old.clone().into_iter().filter(|(key, _)| !unset.contains(key)).chain(set.clone()).collect();
        Ok((old, new))
    }

    /// Says what the stacks would do about the new labels, and changes nothing.
    pub fn preview_labels(&mut self, change: &Relabelling, rehearsals: &Rehearsals) -> Result<LabelEffects, Refusal> {
        let (old, new) = self.labels(change)?;
        if new == old {
            return Ok(LabelEffects::default());
        }
        let before = self.world.wanted_membership();
        self.world.fleet.set_labels(&change.node, new);
        let effects = self.world.label_effects(&change.node, before, rehearsals);
        self.world.fleet.set_labels(&change.node, old);
        effects
    }

    pub fn label(&mut self, change: &Relabelling, rehearsals: &Rehearsals) -> Result<LabelEffects, Refusal> {
        let effects = self.preview_labels(change, rehearsals)?;
        if effects.needs_allow_removal() && !change.allow_removal {
            let of_stack = |(name, losses): &(StackName, Vec<Loss>)| {
                Vec::from_iter(guard::describe(losses).into_iter().map(|loss| format!("in {name}, {loss}")))
            };
            return Err(guard::refuse(&Vec::from_iter(effects.losses.iter().flat_map(of_stack)), ""));
        }
        let (old, new) = self.labels(change)?;
        if new == old {
            return Ok(effects);
        }
        self.world.fleet.set_labels(&change.node, new);
        self.world.store(Record::Node(self.world.fleet.enrolled(&change.node)?.record.clone()));
        self.world.relabelled(&change.node);
        for (name, allowed) in &effects.allowed {
            self.world.update_stack(Some(name), |stack| stack.record.reconcile.allowed_losses.clone_from(allowed));
        }
        self.each_run(super::run::Run::form_groups);
        Ok(effects)
    }

    pub fn cancel_replacement(&mut self, node: &NodeName) -> Result<Vec<String>, Refusal> {
        let waiting = self.stacks().filter(|stack| stack.record.reconcile.pending_replacement.contains(node));
        let stacks: Vec<_> = waiting.map(|stack| stack.record.name.clone()).collect();
        for name in &stacks {
            self.world.update_stack(Some(name), |stack| {
                stack.record.reconcile.pending_replacement.retain(|other| other != node)
            });
        }
        let lines: Vec<_> = stacks.iter().map(|stack| format!("{stack}: {node} keeps its place")).collect();
        Some(lines)
            .filter(|lines| !lines.is_empty())
            .ok_or_else(|| Refusal::NotNow(format!("no replacement of {node} is waiting")))
    }

    /// Says what each stack will do.
    pub fn replace(&mut self, node: &NodeName) -> Result<Vec<String>, Refusal> {
        self.world.fleet.enrolled(node)?;
        let mut lines = Vec::new();
        let mut stacks = BTreeSet::new();
        for (stack, plan) in self.world.deployed() {
            let is_in = |name| stack.record.membership.get(name).is_some_and(|members| members.contains_key(node));
            if let Some(rule) = plan.groups.iter().find(|rule| rule.count.is_some() && is_in(&rule.name)) {
                let spare = stack.spares(rule, &plan, &self.world).first().map(|spare| spare.record.name.to_string());
                let spare = spare.unwrap_or("there is no spare, so the next matching node to enrol".into());
                lines.push(of_stack(stack, format!("{spare} takes the place of {node} in the group {}", rule.name)));
                stacks.insert(stack.record.name.clone());
            }
        }
        for name in &stacks {
            self.world
                .update_stack(Some(name), |stack| stack.record.reconcile.pending_replacement.extend([node.clone()]));
        }
        let none = || Refusal::NotNow(format!("{node} is in no group with a `count`, so there is no place to take"));
        Some(lines).filter(|lines| !lines.is_empty()).ok_or_else(none)
    }
}
