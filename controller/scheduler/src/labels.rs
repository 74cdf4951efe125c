//! `node label`: changes a node's labels, and says what the stacks will do about that.

use std::collections::BTreeSet;

use stoker_model::names::{GroupName, Labels, NodeName, StackName, show_labels};
use stoker_model::problem::Problem;
use stoker_plan::{Plan, RenderContext};

use super::command::{Consequences, Relabelling};
use super::effects::Refusal;
use super::planning::guard::{self, Destination, Loss};
use super::records::{EventKind, Membership, Record, StepsByNode};
use super::rehearsals::{Rehearsals, Rehearsed};
use super::run::Run;
use super::runs::Runs;
use super::stack::Stack;
use super::{World, membership, reconcile};

/// What new labels would lead to.
#[derive(Default)]
struct Outlook {
    lines: Vec<String>,
    /// By stack, what needs `--allow-removal`.
    losses: Vec<(StackName, Vec<Loss>)>,
    /// By stack, what its automatic runs may remove once the change is made.
    allowed: Vec<(StackName, StepsByNode)>,
}

impl From<Outlook> for Consequences {
    fn from(outlook: Outlook) -> Self {
        Self { lines: outlook.lines, needs_allow_removal: !outlook.losses.is_empty(), runs: Vec::new() }
    }
}

pub(crate) fn preview(change: &Relabelling, world: &mut World) -> Result<Consequences, Refusal> {
    let Some(new) = new_labels(change, world)? else { return Ok(Consequences::default()) };
    outlook(change, new, world).map(Consequences::from)
}

pub(crate) fn change(change: &Relabelling, runs: &mut Runs, world: &mut World) -> Result<Consequences, Refusal> {
    let Some(new) = new_labels(change, world)? else { return Ok(Consequences::default()) };
    let outlook = outlook(change, new.clone(), world)?;
    if !outlook.losses.is_empty() && !change.allow_removal {
        let of_stack = |(name, losses): &(StackName, Vec<Loss>)| {
            Vec::from_iter(guard::describe(losses).into_iter().map(|loss| format!("in {name}, {loss}")))
        };
        return Err(guard::refuse(&Vec::from_iter(outlook.losses.iter().flat_map(of_stack)), ""));
    }
    world.fleet.set_labels(&change.node, new);
    world.effects.store(Record::Node(world.fleet.enrolled(&change.node)?.record.clone()));
    note_change(&change.node, world);
    for (name, allowed) in &outlook.allowed {
        world.update_stack(Some(name), |stack| stack.record.reconcile.allowed_losses.clone_from(allowed));
    }
    runs.each(world, Run::form_groups);
    Ok(outlook.into())
}

/// After a node's labels have changed. Templates read labels, so each stack that has the node is rendered again.
pub(crate) fn note_change(node: &NodeName, world: &mut World) {
    for stack in world.stacks.values_mut().filter(|stack| stack.is_member(node)) {
        stack.record.reconcile.stale = Some(format!("{node} has other labels"));
        stack.pacing.forget_refusals();
        // What was allowed for the node's earlier labels does not hold for these.
        stack.record.reconcile.allowed_losses.remove(node);
        stack.store(&mut world.effects);
    }
    let labels = world.fleet.node(node).map(|node| show_labels(&node.record.labels)).unwrap_or_default();
    world.emit(EventKind::NodeLabelled, &[("node", node)], format!("{node} has the labels {labels}"));
}

/// Gives `None` if they are those that the node has.
fn new_labels(Relabelling { node, set, unset, .. }: &Relabelling, world: &World) -> Result<Option<Labels>, Refusal> {
    let old = &world.fleet.enrolled(node)?.record.labels;
    let new: Labels = old.clone().into_iter().filter(|(key, _)| !unset.contains(key)).chain(set.clone()).collect();
    Ok((new != *old).then_some(new))
}

/// It gives the node the new labels for a moment, and then the old ones again. Meanwhile no newcomer is unfit, as after
/// [`note_change`].
fn outlook(change: &Relabelling, new: Labels, world: &mut World) -> Result<Outlook, Refusal> {
    let old = world.fleet.enrolled(&change.node)?.record.labels.clone();
    let own_stacks = world.stacks.values_mut().filter(|stack| stack.is_member(&change.node));
    let unfit =
        Vec::from_iter(own_stacks.map(|stack| (stack.record.name.clone(), std::mem::take(&mut stack.pacing.unfit))));
    let before = wanted_memberships(world);
    world.fleet.set_labels(&change.node, new);
    let outlook = compare(change, before, world);
    world.fleet.set_labels(&change.node, old);
    for (name, unfit) in unfit {
        if let Some(stack) = world.stacks.get_mut(&name) {
            stack.pacing.unfit = unfit;
        }
    }
    outlook
}

/// One for each of [`World::deployed`].
fn wanted_memberships(world: &World) -> Vec<Membership> {
    let wanted = |(stack, plan)| reconcile::wanted_membership(stack, &plan, world, |_| true).membership;
    world.deployed().map(wanted).collect()
}

/// `before` has the membership that each stack wanted while the node had its earlier labels.
fn compare(
    Relabelling { node, force, rehearsals, .. }: &Relabelling,
    before: Vec<Membership>,
    world: &World,
) -> Result<Outlook, Refusal> {
    let mut outlook = Outlook::default();
    for (((stack, plan), before), after) in world.deployed().zip(before).zip(wanted_memberships(world)) {
        let mut lines = moves(&plan, &before, &after);
        if lines.is_empty() && stack.is_member(node) {
            lines.push(format!("any step that reads the labels of {node} is updated"));
        }
        if lines.is_empty() {
            continue;
        }
        let ids = stack.ids_of(stack.record.current, &plan);
        let absent = match absent_steps(stack, &plan, &after, rehearsals, world)? {
            Ok(absent) => absent,
            // It would have no more automatic runs, so the node would keep its steps, and no other would heal.
            Err(problem) if stack.is_member(node) && !stack.is_paused() && !force => {
                let name = &stack.record.name;
                return Err(Refusal::NotNow(format!(
                    "with these labels, {name} could not be rendered, and would have no automatic runs: {problem}; \
                     change or destroy {name} first, or pass --force if a further change follows"
                )));
            }
            // No run starts, so nothing is lost by a condition.
            Err(problem) => {
                lines.push(format!("that has to wait until the stack can be rendered: {problem}"));
                StepsByNode::new()
            }
        };
        let losses =
            |membership, absent| guard::losses(stack, &Destination { plan: &plan, ids: &ids, membership, absent });
        // What is lost anyway, or has been kept already, is not this change's doing.
        let anyway = BTreeSet::from_iter(losses(&before, StepsByNode::new()));
        let is_kept =
            |loss: &Loss| stack.placements.get(&loss.node, &loss.id).is_some_and(|placement| placement.state.is_kept());
        let (new_losses, mut allowed): (Vec<_>, Vec<_>) =
            losses(&after, absent).into_iter().partition(|loss| !anyway.contains(loss) && !is_kept(loss));
        // What an earlier command has allowed stays allowed only for as long as it is still due.
        allowed.retain(|loss| guard::holds(&stack.record.reconcile.allowed_losses, &loss.node, &loss.id));
        allowed.extend(new_losses.iter().cloned());
        outlook.allowed.push((stack.record.name.clone(), guard::by_node(&allowed)));
        lines.extend(guard::describe(&new_losses).into_iter().map(|loss| format!("this would {loss}")));
        outlook.lines.extend(lines.iter().map(|line| stack.consequence(line)));
        if !new_losses.is_empty() {
            outlook.losses.push((stack.record.name.clone(), new_losses));
        }
    }
    Ok(outlook)
}

/// The steps whose conditions would be false with this membership, or why the stack could not be rendered. The outer
/// error is that a rehearsal must show that.
fn absent_steps(
    stack: &Stack,
    plan: &Plan,
    membership: &Membership,
    rehearsals: &Rehearsals,
    world: &World,
) -> Result<Result<StepsByNode, Problem>, Refusal> {
    let reconcile = &stack.record.reconcile;
    let ids = stack.ids_of(stack.record.current, plan);
    let leavers = membership::difference(stack.members.current(), membership).map(|(_, node)| node);
    let context = RenderContext {
        source: plan.source.clone(),
        members: membership::members(&plan.groups, membership, &world.fleet),
        former_members: stack.former_members_with(leavers),
        sole_members: reconcile.sole_members.clone(),
        ids: ids.clone(),
        feeds: world.feeds.documents(&reconcile.feeds),
        shared: reconcile.shared.clone(),
    };
    let Rehearsed { context, result } = rehearsals.find(plan, context)?;
    Ok(result.map(|rehearsal| guard::absent_steps(plan, &ids, &context.members, &rehearsal)))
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
