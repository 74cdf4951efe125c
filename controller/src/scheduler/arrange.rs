//! Works out a run before it touches a node: its members, its tasks and its removals, and whether it may go ahead.

use std::collections::{BTreeSet, HashSet};

use super::guard::{self, Destination, Loss, StepsByNode};
use super::layout::{Fate, Layout};
use super::records::{Cause, Placement, RunRecord, Seats, Standing};
use super::rehearsals::Rehearsals;
use super::stack::Stack;
use super::{Node, Refusal, World, coverage, seating};
use crate::names::NodeName;
use crate::plan::{GroupRule, Plan, RenderContext};

pub(super) struct Arrangement {
    /// Or what the groups lack. The run then waits for nodes to enrol.
    pub layout: Result<Layout, Vec<String>>,
    /// Why an operator's run must not go ahead. `plan` shows the changes all the same.
    pub objection: Option<Refusal>,
}

impl Arrangement {
    pub fn approved(self) -> Result<Result<Layout, Vec<String>>, Refusal> {
        self.objection.map_or(Ok(self.layout), Err)
    }
}

/// Fills in the record's members, removals and steps, if the groups are full and nothing is objected to.
pub(super) fn arrange(
    record: &mut RunRecord,
    plan: &Plan,
    stack: Option<&Stack>,
    world: &World,
    rehearsals: &Rehearsals,
) -> Result<Arrangement, Refusal> {
    let none = <(Seats, Standing)>::default();
    let (previous, standing) = stack.map_or((&none.0, &none.1), |stack| (&stack.record.seats, &stack.record.standing));
    let cause = record.subject.cause().cloned();
    let is_operators = matches!(cause, Some(Cause::Deploy { .. } | Cause::Rollback));

    // A group with `grow` takes several runs from the seats of this one to those that are wanted in the end.
    let (wanted, short) = match &record.seats {
        Some(given) => (given.clone(), Vec::new()),
        None => pick_members(record, plan, previous, standing, world, rehearsals)?,
    };
    let losses = |absent: StepsByNode| {
        let to = Destination { plan, ids: &record.ids, seats: &wanted, absent };
        stack.map(|stack| guard::losses(stack, &to)).unwrap_or_default()
    };
    let refuse = |losses: &[Loss]| {
        let losses = Vec::from_iter(losses.iter().filter(|loss| !loss.is_excused_by(&record.shift.dismissed)).cloned());
        (is_operators && !record.allow_removal && !losses.is_empty()).then(|| guard::refusal(&losses, &record.ids))
    };
    if !short.is_empty() {
        return Ok(Arrangement { layout: Err(short), objection: refuse(&losses(StepsByNode::new())) });
    }
    let mut seats = wanted.clone();
    let partial = match record.seats {
        Some(_) => record.shift.partial,
        None => seating::pace(&plan.groups, standing, &mut seats, &world.fleet),
    };
    let leavers: BTreeSet<_> = seating::beyond(previous, &seats).map(|(_, node)| node).collect();
    let context = RenderContext {
        source: plan.source.clone(),
        members: seating::members(&plan.groups, &seats, &world.fleet),
        former_members: standing.former_members_with(leavers.iter().copied()),
        sole_members: standing.sole_members.clone(),
        ids: record.ids.clone(),
        feeds: world.documents(&record.shift.feeds),
    };
    let rehearsed = rehearsals.find(plan, context)?;
    let (context, rehearsal) = (rehearsed.context, rehearsed.result?);

    let losses = losses(guard::absent_steps(plan, &record.ids, &context.members, &rehearsal));
    let mut objection = refuse(&losses);
    let losses = guard::by_node(&losses);
    let is_replaced = |node: &NodeName| {
        standing.retired.contains(node) || record.shift.replacement.as_ref().is_some_and(|(member, _)| member == node)
    };
    let fate = |node: &NodeName, id: &str, placement: &Placement, is_absent: bool| match &cause {
        Some(Cause::AutomaticRollback { of }) => (placement.added_by.as_ref() == Some(of)).then_some(Fate::Remove),
        Some(cause) if cause.is_unasked() && !placement.doomed => {
            let is_leaving = is_absent || leavers.contains(node) || placement.kept;
            let is_forbidden = guard::holds(&losses, node, id) && !guard::holds(&standing.allowed_losses, node, id);
            if is_replaced(node) {
                (!placement.stopped).then_some(Fate::Stop)
            } else if !is_leaving {
                // Only an operator's own command removes what an earlier run has left.
                None
            } else if is_forbidden {
                (!placement.stopped).then_some(Fate::Keep)
            } else {
                Some(Fate::Remove)
            }
        }
        _ => Some(Fate::Remove),
    };
    let mut layout = Layout::new(stack, plan, context.clone());
    layout.take_rehearsal(&rehearsal);
    let removals = stack.map(|stack| layout.removals(stack, fate)).unwrap_or_default();
    let layout = layout.with_removals(&removals);
    layout.check_claims(world).map_err(Refusal::Invalid)?;

    if let Some(cause) = cause.as_ref().filter(|_| is_operators) {
        let is_missed = |id| record.skip_offline && world.fleet.is_away(&layout.seat(id).node, world.now);
        let gap = (0..plan.steps.len()).find_map(|step| coverage::gap(&layout, step, cause, is_missed));
        objection = objection.or(gap.map(Refusal::NotNow));
    }
    if objection.is_none() {
        record.steps = layout.stages.iter().map(|stage| stage.title.clone()).collect();
        record.members = Some(context.members.clone());
        record.seats = None;
        record.removals = removals;
        record.shift.partial = partial;
        record.shift.allowed_losses = if is_operators { losses } else { StepsByNode::new() };
    }
    Ok(Arrangement { layout: Ok(layout), objection })
}

/// The seats that an operator's run is to reach, and a line for each group that is not full.
fn pick_members(
    record: &RunRecord,
    plan: &Plan,
    previous: &Seats,
    standing: &Standing,
    world: &World,
    rehearsals: &Rehearsals,
) -> Result<(Seats, Vec<String>), Refusal> {
    // A node that has enrolled since the rehearsal joins by an automatic run. Otherwise a fleet that is growing fast
    // would outdate every rehearsal.
    let rehearsed: Option<HashSet<_>> =
        rehearsals.latest().map(|context| context.members.iter().flatten().map(|member| &member.name).collect());
    let is_late = |rule: &GroupRule, node: &NodeName| {
        rule.count.is_none() && rule.grow.is_none() && rehearsed.as_ref().is_some_and(|nodes| !nodes.contains(node))
    };
    let seat = |standing: &Standing| {
        let admits = |rule: &_, node: &Node| {
            standing.admits(rule, &node.record.name, &record.shift.dismissed) && !is_late(rule, &node.record.name)
        };
        seating::seat(&plan.groups, previous, world, admits)
    };
    let mut seating = seat(standing);
    // A replaced node is a last resort. Otherwise the run that would clean it could not start without it.
    if !seating.short(&plan.groups).is_ok_and(|short| short.is_empty()) {
        seating = seat(&Standing::default());
    }
    let short = seating.short(&plan.groups)?;
    Ok((seating.seats, short))
}
