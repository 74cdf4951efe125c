//! *Shared outputs*: which stack may read which output of another, and the values that a run reads.

use std::collections::BTreeSet;

use stoker_model::names::{StackName, selects, show_labels, some_of};
use stoker_plan::{Plan, SharedOutputs, StackOutput};

use crate::World;
use crate::access_scope::{self, AccessScope};
use crate::effects::Refusal;
use crate::records::NO_REVISION;
use crate::stack::Stack;

/// The output's present value, if its stack shares it with the plan's nodes.
fn shared_with<'a>(plan: &Plan, stack: &StackName, name: &str, world: &'a World) -> Option<&'a StackOutput> {
    let record = &world.stacks.get(stack).filter(|stack| stack.record.current != NO_REVISION)?.record;
    let output = record.outputs.as_ref()?.iter().find(|output| output.name == name)?;
    selects(output.share.as_ref()?, &access_scope::scope(plan).unwrap_or_default()).then_some(output)
}

fn reads(plan: &Plan) -> impl Iterator<Item = (&StackName, &String)> {
    plan.stacks.iter().flat_map(|(stack, names)| names.iter().map(move |name| (stack, name)))
}

/// The refusal is the same whether or not the stack and the output exist.
fn not_shared(plan: &Plan, stack: &StackName, name: &str) -> Refusal {
    let labels = show_labels(&access_scope::scope(plan).unwrap_or_default());
    let selected = if labels.is_empty() { "have no label in common".into() } else { format!("all select {labels}") };
    Refusal::NotNow(format!(
        "no stack {stack} shares an output `{name}` with this one, whose groups {selected}; \
         deploy {stack} first, and give that output `share`"
    ))
}

/// The values for a run of the plan. An output that is no longer shared has its `kept` value.
pub(crate) fn pin(plan: &Plan, kept: &SharedOutputs, world: &World) -> Result<SharedOutputs, Refusal> {
    let mut pinned = SharedOutputs::new();
    for (stack, name) in reads(plan) {
        let output = shared_with(plan, stack, name, world).or_else(|| kept.get(stack)?.get(name));
        let output = output.ok_or_else(|| not_shared(plan, stack, name))?;
        pinned.entry(stack.clone()).or_default().insert(name.clone(), output.clone());
    }
    Ok(pinned)
}

/// For files that an operator brings: each output that they read must be shared now, and must not depend on the reader.
pub(crate) fn may_read(reader: &StackName, plan: &Plan, access: &AccessScope, world: &World) -> Result<(), Refusal> {
    for (stack, name) in reads(plan) {
        if stack == reader {
            return Err(Refusal::Invalid(format!("{reader} reads its own output `{name}`; read its steps instead")));
        }
        // A group can select labels that none of the operator's nodes has, and the stack could still print the value.
        let is_in_scope = |output: &&StackOutput| {
            let share = output.share.clone().unwrap_or_default();
            access.is_whole() || access.nodes(&world.fleet).any(|node| selects(&share, &node.record.labels))
        };
        shared_with(plan, stack, name, world).filter(is_in_scope).ok_or_else(|| not_shared(plan, stack, name))?;
    }
    refuse_cycle(reader, plan, world)
}

pub(crate) fn refuse_cycle(reader: &StackName, plan: &Plan, world: &World) -> Result<(), Refusal> {
    match plan.stacks.keys().find(|stack| depends_on(stack, reader, world)) {
        Some(stack) => Err(Refusal::Invalid(format!(
            "{reader} cannot read {stack}, whose own outputs come from {reader}: each change would start another"
        ))),
        None => Ok(()),
    }
}

/// The stacks that it reads now, or would after a rollback or a promotion.
fn providers(stack: &Stack) -> impl Iterator<Item = &StackName> {
    let of_candidate = stack.record.candidate.iter().flat_map(|candidate| candidate.run.inputs.shared.keys());
    stack.plans.values().flat_map(|plan| plan.stacks.keys()).chain(of_candidate)
}

fn depends_on(stack: &StackName, provider: &StackName, world: &World) -> bool {
    let mut seen = BTreeSet::new();
    let mut next = vec![stack];
    while let Some(name) = next.pop() {
        if seen.insert(name) {
            next.extend(world.stacks.get(name).into_iter().flat_map(providers));
        }
    }
    seen.contains(provider)
}

pub(crate) fn may_destroy(name: &StackName, world: &World) -> Result<(), Refusal> {
    let readers = world.stacks.values().filter(|stack| providers(stack).any(|provider| provider == name));
    match some_of(readers.map(|stack| &*stack.record.name)) {
        readers if readers.is_empty() => Ok(()),
        readers => Err(Refusal::NotNow(format!(
            "the outputs of {name} are read by {readers}; destroy the readers first, or deploy them without those outputs"
        ))),
    }
}

/// Says what has changed since the stack's last run, such as "the output url of db changed".
pub(crate) fn news(stack: &Stack, plan: &Plan, world: &World) -> Vec<String> {
    let kept = &stack.record.reconcile.shared;
    let has_changed = |(provider, name): &(&StackName, &String)| {
        let known = kept.get(*provider).and_then(|outputs| outputs.get(*name));
        shared_with(plan, provider, name, world).is_some_and(|output| {
            known.is_none_or(|known| (&known.value, known.secret) != (&output.value, output.secret))
        })
    };
    reads(plan).filter(has_changed).map(|(provider, name)| format!("the output {name} of {provider} changed")).collect()
}

/// A line for each output that the plan reads, and that is no longer shared.
pub(crate) fn withdrawn(plan: &Plan, world: &World) -> Vec<String> {
    let withdrawn = reads(plan).filter(|(stack, name)| shared_with(plan, stack, name, world).is_none());
    withdrawn
        .map(|(stack, name)| format!("{stack} no longer shares its output {name}, so the last value is kept"))
        .collect()
}
