//! A node that a stack has had as a whole machine is *reserved* once it has left the stack: its disk may still hold the
//! stack's secrets. No other stack's counted group takes it until an operator releases it, or it enrols anew.

use stoker_model::names::{NodeName, StackName};

use crate::World;
use crate::effects::Refusal;
use crate::fleet::Node;
use crate::runs::Runs;

/// Call it before each run of the stack, since any run may be the one in which a node leaves.
pub(crate) fn note_machines(name: &StackName, world: &mut World) {
    let Some(stack) = world.stacks.get(name) else { return };
    for rule in stack.current_plan().into_iter().flat_map(|plan| plan.machine_groups()) {
        for node in stack.members.group(&rule.name).keys() {
            world.fleet.set_used_by(node, Some(name), &mut world.effects);
        }
    }
}

pub(crate) fn reserved_for<'a>(node: &'a Node, world: &World) -> Option<&'a StackName> {
    let has_left =
        |stack: &&StackName| !world.stacks.get(*stack).is_some_and(|stack| stack.is_member(&node.record.name));
    node.record.used_by.as_ref().filter(has_left)
}

pub(crate) fn is_reserved_for_another(node: &Node, stack: Option<&StackName>, world: &World) -> bool {
    reserved_for(node, world).is_some_and(|other| Some(other) != stack)
}

pub(crate) fn release(name: &NodeName, runs: &mut Runs, world: &mut World) -> Result<(), Refusal> {
    let Some(stack) = reserved_for(world.fleet.enrolled(name)?, world) else {
        return Err(Refusal::NotNow(format!("{name} is not reserved for a stack that it has left")));
    };
    if world.stacks.get(stack).is_some_and(|stack| stack.has(name)) {
        return Err(Refusal::NotNow(format!("{name} still has steps of {stack}; deploy or destroy {stack} first")));
    }
    world.fleet.set_used_by(name, None, &mut world.effects);
    // To a run that waits for nodes, it is a newcomer.
    let labels = world.fleet.enrolled(name)?.record.labels.clone();
    runs.each(world, |run, world| run.node_enrolled(&labels, world));
    Ok(())
}
