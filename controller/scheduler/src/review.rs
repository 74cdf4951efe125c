//! The review: from time to time each stack is held against the fleet and the feeds, and what differs starts an
//! automatic run of its current revision. So nothing is queued, and nothing can be lost.

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::names::{NodeName, StackName};
use stoker_model::problem::Problem;
use stoker_plan::{Plan, RenderReply};

use super::records::Cause;
use super::rehearsals::Rehearsals;
use super::runs::{Runs, Start};
use super::stack::RunProposal;
use super::{Now, World, membership, reconcile, stack};

/// A review looks at every node, so a large fleet is reviewed less often.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const INTERVAL_PER_NODE: Duration = Duration::from_micros(500);

/// If a review is later than this, the controller was as good as down.
const MAX_LATENESS: Duration = Duration::from_secs(10);

pub(crate) struct Reviewer {
    /// On the steady clock.
    last_review: Duration,
}

impl Reviewer {
    pub fn new(now: Now) -> Self {
        Self { last_review: now.steady }
    }

    /// Does nothing until a review is due.
    pub fn review(&mut self, runs: &mut Runs, world: &mut World) {
        let now = world.now;
        let interval = MIN_INTERVAL.max(INTERVAL_PER_NODE * world.fleet.nodes().len() as u32);
        let Some(lateness) = now.steady.checked_sub(self.last_review + interval) else { return };
        self.last_review = now.steady;
        for name in Vec::from_iter(world.stacks.keys().cloned()) {
            runs.finish_drains(&name, world);
            let is_running = world.stacks.get(&name).is_some_and(|stack| runs.of_stack(stack).is_some());
            stack::update_health(&name, is_running, world);
            let Some(stack) = world.stacks.get_mut(&name) else { continue };
            let Some(plan) = stack.plan(stack.record.current) else { continue };
            let is_excused = |node: &NodeName| lateness > MAX_LATENESS || world.disruptions.has(node);
            reconcile::hold_timers(stack, &plan, &world.fleet, is_excused, now);
            stack.pacing.forget_old_refusals(now);
            if !is_running && stack.may_reconcile(now) && stack.pacing.rehearsing.is_none() {
                review_stack(&name, &plan, runs, world);
            }
        }
    }
}

fn review_stack(name: &StackName, plan: &Plan, runs: &mut Runs, world: &mut World) {
    let Some(stack) = world.stacks.get(name) else { return };
    let mut notices = Vec::new();
    let mut proposals = reconcile::proposals(stack, plan, world, &mut notices);
    // Just after a start, neither the members' failures nor the spares are known.
    if world.fleet.has_had_time_to_dial(world.now) {
        publish_notices(name, notices, world);
    }
    let Some(stack) = world.stacks.get_mut(name) else { return };
    let scaling = proposals.iter().find(|proposal| proposal.cause == Cause::Scale);
    let newcomers =
        scaling.map_or(0, |proposal| membership::difference(&proposal.membership, stack.members.current()).count());
    let has_gathered = stack.pacing.has_gathered(newcomers, world.now.steady);
    proposals.retain(|proposal| {
        (has_gathered || proposal.cause != Cause::Scale) && !stack.pacing.refused.contains_key(&proposal.what)
    });
    if let Some(proposal) = proposals.into_iter().next() {
        runs.start_proposed(name, proposal, Start::AfterRehearsal, Rehearsals::default(), world);
    }
}

/// Starts the run that has been rehearsed, if it is still due.
pub(crate) fn proposal_rehearsed(
    name: &StackName,
    reply: Result<RenderReply, Problem>,
    runs: &mut Runs,
    world: &mut World,
) {
    let rehearsing = world.stacks.get_mut(name).and_then(|stack| stack.pacing.rehearsing.take());
    let Some((_, context, proposal)) = rehearsing else { return };
    let Some(stack) = world.stacks.get(name) else { return };
    let Some(plan) = stack.plan(stack.record.current) else { return };
    // Further nodes may have come meanwhile. But a member that is to stay after all must not lose its steps.
    let leavers = BTreeSet::from_iter(membership::difference(stack.members.current(), &proposal.membership));
    let is_same = |due: &RunProposal| {
        due.cause == proposal.cause
            && due.inputs.replacement == proposal.inputs.replacement
            && membership::difference(&due.membership, &proposal.membership).all(|member| !leavers.contains(&member))
    };
    if stack.may_reconcile(world.now) && reconcile::proposals(stack, &plan, world, &mut Vec::new()).iter().any(is_same)
    {
        let mut rehearsals = Rehearsals::default();
        rehearsals.add(context, reply);
        runs.start_proposed(name, proposal, Start::AfterRehearsal, rehearsals, world);
    }
}

/// Stores the notices for `status`. Each that is new is an event.
fn publish_notices(name: &StackName, notices: Vec<reconcile::Notice>, world: &mut World) {
    let Some(known) = world.stacks.get(name).map(|stack| stack.record.reconcile.notices.clone()) else { return };
    let messages: BTreeSet<_> = notices.iter().map(|notice| notice.message.clone()).collect();
    if messages != known {
        world.update_stack(Some(name), |stack| stack.record.reconcile.notices = messages);
    }
    for notice in notices.into_iter().filter(|notice| !known.contains(&notice.message)) {
        let mut about: Vec<_> = notice.about.iter().map(|(key, value)| (*key, value.as_str())).collect();
        about.push(("stack", name));
        world.emit(notice.kind, &about, format!("{name}: {}", notice.message));
    }
}
