//! `node replace`: an operator has a spare take a member's place. The next review starts the run.

use stoker_model::names::NodeName;

use super::access_scope::AccessScope;
use super::command::Consequences;
use super::effects::Refusal;
use super::records::MemberEvent;
use super::runs::Runs;
use super::stack::Stack;
use super::{World, reconcile};

pub(crate) fn request(
    node: &NodeName,
    access: &AccessScope,
    runs: &Runs,
    world: &mut World,
) -> Result<Consequences, Refusal> {
    check_access(node, access, runs, world)?;
    let mut lines = Vec::new();
    let mut stacks = Vec::new();
    for (stack, plan) in world.deployed() {
        let Some(rule) = stack.counted_group_of(node) else { continue };
        let spare = match reconcile::spares(stack, rule, &plan, world).first() {
            Some(spare) => &spare.record.name,
            None => "there is no spare, so the next matching node to enrol",
        };
        lines.push(stack.consequence(&format!("{spare} takes the place of {node} in the group {}", rule.name)));
        stacks.push(stack.record.name.clone());
    }
    if stacks.is_empty() {
        return Err(Refusal::NotNow(format!("{node} is in no group with a `count`, so there is no place to take")));
    }
    for name in &stacks {
        world.update_stack(Some(name), |stack| stack.members.apply(node, MemberEvent::ReplacementRequested));
    }
    Ok(Consequences { lines, ..Consequences::default() })
}

pub(crate) fn cancel(
    node: &NodeName,
    access: &AccessScope,
    runs: &Runs,
    world: &mut World,
) -> Result<Consequences, Refusal> {
    check_access(node, access, runs, world)?;
    let mut lines = Vec::new();
    for stack in world.stacks.values_mut().filter(|stack| stack.members.state(node).awaits_replacement()) {
        stack.members.apply(node, MemberEvent::ReplacementCancelled);
        stack.store(&mut world.effects);
        lines.push(format!("{}: {node} keeps its place", stack.record.name));
    }
    if lines.is_empty() {
        return Err(Refusal::NotNow(format!("no replacement of {node} is waiting")));
    }
    Ok(Consequences { lines, ..Consequences::default() })
}

/// Replacing a node starts a run of each stack that counts it.
fn check_access(node: &NodeName, access: &AccessScope, runs: &Runs, world: &World) -> Result<(), Refusal> {
    access.sees_node(world.fleet.enrolled(node)?)?;
    let is_affected =
        |stack: &&Stack| stack.counted_group_of(node).is_some() || stack.members.state(node).awaits_replacement();
    world.stacks.values().filter(is_affected).try_for_each(|stack| runs.may_change(access, &stack.record.name, world))
}
