//! Works out a run before it touches a node: its members, its tasks and its removals, and whether it may go ahead.

use std::collections::BTreeSet;

use foldhash::HashSet;
use stoker_model::names::NodeName;
use stoker_plan::{GroupRule, Plan, RenderContext};

use super::coverage::{self, Absence};
use super::guard::{self, Destination, Loss};
use super::layout::{Fate, Layout};
use super::once_per::{self, Need};
use super::{drained, limit, lines};
use crate::World;
use crate::effects::Refusal;
use crate::fleet::Node;
use crate::membership::selection::{self, Shortfall};
use crate::membership::{self, Members, quorum};
use crate::policy::{Applies, Initiator, Removals, RunPolicy};
use crate::records::{MemberState, Membership, Placement, ReconcileState, RunRecord, StepsByNode};
use crate::rehearsals::Rehearsals;
use crate::stack::Stack;

pub(crate) struct Arrangement {
    pub readiness: Readiness,
    /// Why an operator's run must not go ahead. `plan` shows the changes all the same.
    pub objection: Option<Refusal>,
}

pub(crate) enum Readiness {
    LaidOut(Box<Layout>),
    WaitsForNodes(Shortfall),
}

impl Arrangement {
    pub fn approved(self) -> Result<Readiness, Refusal> {
        self.objection.map_or(Ok(self.readiness), Err)
    }
}

/// Fills in the record's members, removals and steps, if the groups are full and nothing is objected to.
pub(crate) fn arrange(
    record: &mut RunRecord,
    plan: &Plan,
    stack: Option<&Stack>,
    world: &World,
    rehearsals: &Rehearsals,
) -> Result<Arrangement, Refusal> {
    // A command has no stack, and so starts with no members.
    let no_members = Members::default();
    let no_state = ReconcileState::default();
    let members = stack.map_or(&no_members, |stack| &stack.members);
    let reconcile = stack.map_or(&no_state, |stack| &stack.record.reconcile);
    let policy = RunPolicy::of(&record.subject);
    let is_guarded = policy.removals == Removals::Guarded;

    // A group with `grow` takes several runs from the membership of this one to the one that is wanted in the end.
    let (wanted, short) = match &record.membership {
        Some(given) => (given.clone(), Shortfall::default()),
        None => pick_members(record, plan, members, world, rehearsals)?,
    };
    let find_losses = |absent: StepsByNode| {
        let to = Destination { plan, ids: &record.ids, membership: &wanted, absent };
        stack.map(|stack| guard::losses(stack, &to)).unwrap_or_default()
    };
    let objection_to = |losses: &[Loss]| {
        let losses =
            Vec::from_iter(losses.iter().filter(|loss| !loss.is_excused_by(&record.inputs.dismissed)).cloned());
        (is_guarded && !record.allow_removal && !losses.is_empty()).then(|| guard::refusal(&losses, &record.ids))
    };
    if short.nodes > 0 {
        return Ok(Arrangement {
            readiness: Readiness::WaitsForNodes(short),
            objection: objection_to(&find_losses(StepsByNode::new())),
        });
    }
    let mut membership = wanted.clone();
    let partial = match record.membership {
        Some(_) => record.inputs.partial,
        None => quorum::limit_step(&plan.groups, members, &mut membership, &world.fleet),
    };
    let leavers: BTreeSet<_> = membership::difference(members.current(), &membership).map(|(_, node)| node).collect();
    let context = RenderContext {
        source: plan.source.clone(),
        members: membership::members(&plan.groups, &membership, &world.fleet),
        former_members: stack.map(|stack| stack.former_members_with(leavers.iter().copied())).unwrap_or_default(),
        sole_members: reconcile.sole_members.clone(),
        ids: record.ids.clone(),
        feeds: world.feeds.documents(&record.inputs.feeds),
        shared: record.inputs.shared.clone(),
    };
    let rehearsed = rehearsals.find(plan, context)?;
    let context = rehearsed.context;
    let rehearsal = rehearsed.result?;

    let losses = find_losses(guard::absent_steps(plan, &record.ids, &context.members, &rehearsal));
    let mut objection = objection_to(&losses);
    let losses_by_node = guard::by_node(&losses);
    let rules = RemovalRules {
        policy: &policy.removals,
        has_machines: plan.machine_groups().next().is_some(),
        record,
        stack,
        members,
        reconcile,
        leavers: &leavers,
        losses: &losses_by_node,
    };
    let fate = |node: &NodeName, id: &str, placement: &Placement, is_absent| rules.fate(node, id, placement, is_absent);
    let mut layout = Layout::new(stack, plan, context.clone());
    layout.take_rehearsal(&rehearsal);
    let removals = stack.map(|stack| layout.removals(stack, fate)).unwrap_or_default();
    let layout = layout.with_removals(&removals).for_run(record, stack);
    layout.check_claims(world).map_err(Refusal::Invalid)?;

    if let Some(limit) = &record.inputs.limit {
        limit::check(limit, &layout)?;
    }
    check_reruns(record, &layout)?;
    if policy.initiator == Initiator::Operator {
        let obstacle = (0..plan.steps.len()).find_map(|step| obstacle(step, &layout, record, stack, world));
        objection = objection.or(obstacle.map(Refusal::NotNow));
    }
    if policy.is_release && policy.applies == Applies::Revision {
        if let Some(conflict) = lines::conflict(&layout) {
            return Err(Refusal::Invalid(conflict));
        }
        let obstacle = || drained::obstacle(&layout, record, stack?, &world.fleet).map(Refusal::NotNow);
        objection = objection.or_else(obstacle);
    }
    if objection.is_none() {
        record.steps = layout.steps.iter().map(|run_step| run_step.title.clone()).collect();
        record.members = Some(context.members.clone());
        // The membership that the controller chose is needed only until the run has its members.
        record.membership = None;
        record.removals = removals;
        record.inputs.partial = partial;
        if policy.awaits_manual_promotion && record.inputs.limit.is_none() {
            record.inputs.limit = stack.and_then(|stack| limit::canaries(&layout, stack, &world.fleet));
        }
        record.inputs.allowed_losses = if is_guarded { losses_by_node } else { StepsByNode::new() };
    }
    Ok(Arrangement { readiness: Readiness::LaidOut(Box::new(layout)), objection })
}

/// A `once` script never runs again, so `--rerun` must name more than that.
fn check_reruns(record: &RunRecord, layout: &Layout) -> Result<(), Refusal> {
    let mut reruns = layout.steps.iter().filter(|step| !step.is_removal() && record.inputs.rerun.contains(&step.id));
    match reruns.clone().next() {
        Some(first) if reruns.all(|step| step.is_once) => Err(Refusal::Invalid(format!(
            "--rerun: the step {} has `once`, so its script never runs again on a node",
            first.title
        ))),
        _ => Ok(()),
    }
}

/// Says why an operator's run would not get past the step, if that is known before it starts.
fn obstacle(step: usize, layout: &Layout, record: &RunRecord, stack: Option<&Stack>, world: &World) -> Option<String> {
    match stack.and_then(|stack| once_per::need(&layout.steps[step], record, stack)) {
        Some(Need::Unknown(question)) => return Some(question),
        Some(Need::Done(_) | Need::NotNow) => return None,
        Some(Need::Due) | None => {}
    }
    let policy = RunPolicy::of(&record.subject);
    let is_drained = |node: &NodeName| policy.applies == Applies::Revision && world.fleet.is_drained(node);
    let is_missed = |id| {
        let node = &layout.target(id).node;
        is_drained(node) || (record.skip_offline && world.fleet.is_unreachable(node, world.now))
    };
    let has_drained = layout.steps[step].targets.iter().any(|target| is_drained(&target.node));
    coverage::gap(
        layout,
        step,
        policy.coverage,
        is_missed,
        if has_drained { Absence::Drained } else { Absence::Offline },
    )
}

/// Decides what becomes of each step that is on a node where the run does not put it.
struct RemovalRules<'a> {
    policy: &'a Removals,
    /// The stack's members are whole machines. Their services are not declared, so only a removal stops them.
    has_machines: bool,
    record: &'a RunRecord,
    stack: Option<&'a Stack>,
    members: &'a Members,
    reconcile: &'a ReconcileState,
    /// The nodes that leave a group in this run.
    leavers: &'a BTreeSet<&'a NodeName>,
    /// The removals that would destroy data.
    losses: &'a StepsByNode,
}

impl RemovalRules<'_> {
    /// `is_absent` says that the node is still one of the step's, and the step's condition is false there. Gives
    /// `None` for a step that is left as it is.
    fn fate(&self, node: &NodeName, step: &str, placement: &Placement, is_absent: bool) -> Option<Fate> {
        match self.policy {
            Removals::All | Removals::Guarded => Some(Fate::Remove),
            Removals::AddedBy(run) => (placement.added_by.as_ref() == Some(run)).then_some(Fate::Remove),
            Removals::OnlyDue if placement.state.is_removal_due() => Some(Fate::Remove),
            Removals::OnlyDue => self.automatic_fate(node, step, placement, is_absent),
        }
    }

    fn automatic_fate(&self, node: &NodeName, step: &str, placement: &Placement, is_absent: bool) -> Option<Fate> {
        let is_being_replaced = self.record.inputs.replacement.as_ref().is_some_and(|(member, _)| member == node);
        if is_being_replaced || self.members.state(node) == MemberState::Replaced {
            if self.has_machines && placement.loss().is_none() {
                return Some(Fate::Remove);
            }
            return (!placement.state.is_stopped()).then_some(Fate::Stop);
        }
        if self.stack.is_some_and(|stack| stack.is_canary_step(node, step)) && !self.leavers.contains(node) {
            return None;
        }
        // A kept step was due for removal before, so it is judged again. Any other leftover waits for an operator's run.
        let is_leaving = is_absent || self.leavers.contains(node) || placement.state.is_kept();
        if !is_leaving {
            return None;
        }
        let is_allowed = guard::holds(&self.reconcile.allowed_losses, node, step);
        if guard::holds(self.losses, node, step) && !is_allowed {
            return (!placement.state.is_stopped()).then_some(Fate::StopAndKeep);
        }
        Some(Fate::Remove)
    }
}

/// The membership that an operator's run is to reach, and what its groups lack.
fn pick_members(
    record: &RunRecord,
    plan: &Plan,
    members: &Members,
    world: &World,
    rehearsals: &Rehearsals,
) -> Result<(Membership, Shortfall), Refusal> {
    // A node that has enrolled since the rehearsal joins by an automatic run. Otherwise a fleet that is growing fast
    // would outdate every rehearsal.
    let rehearsed: Option<HashSet<_>> =
        rehearsals.latest().map(|context| context.members.iter().flatten().map(|member| &member.name).collect());
    let is_late = |rule: &GroupRule, node: &NodeName| {
        rule.count.is_none() && rule.grow.is_none() && rehearsed.as_ref().is_some_and(|nodes| !nodes.contains(node))
    };
    let admits = |rule: &GroupRule, node: &Node| {
        let is_dismissed = rule.count.is_some() && record.inputs.dismissed.contains(&node.record.name);
        !is_dismissed && !is_late(rule, &node.record.name)
    };
    let is_replaced = |node: &Node| members.state(&node.record.name) == MemberState::Replaced;
    let mut selection =
        selection::choose(record.subject.stack(), &plan.groups, members.current(), world, |rule, node| {
            admits(rule, node) && !is_replaced(node)
        });
    // A replaced node is a last resort. Otherwise the run that would clean it could not start without it.
    let has_replaced_nodes = members.such_that(|state| state == MemberState::Replaced).next().is_some();
    if has_replaced_nodes && !selection.short(&plan.groups).is_ok_and(|short| short.nodes == 0) {
        selection = selection::choose(record.subject.stack(), &plan.groups, members.current(), world, admits);
    }
    let short = selection.short(&plan.groups)?;
    Ok((selection.membership, short))
}
