//! `restart`, `node drain` and `node resume`: runs that act on the services which the nodes have, and apply no revision.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::digest;
use stoker_model::job::ServiceAction;
use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::problem::suggestion;
use stoker_plan::Plan;

use super::Runs;
use super::launch::Start;
use crate::command::Consequences;
use crate::effects::Refusal;
use crate::planning::drained;
use crate::records::{Cause, EventKind, Placement, RunRecord, ServiceStep, StepRef, Subject, SyncState};
use crate::request::{RunRequest, names_step};
use crate::run::Run;
use crate::stack::Stack;
use crate::{World, reconcile, traffic};

impl Runs {
    pub(super) fn restart(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        named: &[String],
        world: &mut World,
    ) -> Result<(), Refusal> {
        self.take_turn(request, name, world, |runs, world| {
            let steps = to_restart(world.stack(name)?, named, request, world)?;
            runs.launch_services(request, name, Cause::Restart, steps, world)
        })
    }

    pub fn drain(&mut self, node: &NodeName, request: &RunRequest, world: &mut World) -> Result<Consequences, Refusal> {
        let stacks = self.stacks_to_change(node, request, world)?;
        for name in &stacks {
            let stack = world.stack(name)?;
            for step in to_stop(stack, node, world) {
                let batch = stack.rollout_of(&step.id).batch;
                let has_step = |node: &&NodeName| {
                    stack.placements.get(node, &step.id).is_some_and(|it| stack.is_meant_to_run(node, it))
                };
                let nodes = Vec::from_iter(stack.placements.nodes().filter(has_step));
                if let Some(cause) = drained::full_batch(stack, &step.id, batch, &nodes, node, &world.fleet) {
                    return Err(Refusal::NotNow(cause));
                }
            }
        }
        self.make_way_for_all(&stacks, request, world)?;
        set_drained(node, true, world);
        let mut consequences = Consequences::default();
        for name in &stacks {
            let steps = to_stop(world.stack(name)?, node, world);
            if steps.is_empty() {
                continue;
            }
            if world.fleet.is_online(node) {
                let request = request_for(name, request, format!("{node} is drained"));
                self.launch_services(&request, name, Cause::Drain { by_operator: true }, steps, world)?;
                consequences.runs.push(request.id);
            } else {
                consequences
                    .lines
                    .push(format!("{name}: {node} is offline, so its services are stopped when it returns"));
            }
        }
        Ok(consequences)
    }

    /// Stops what still runs on a drained node, as on one that was offline when it was drained.
    pub fn finish_drains(&mut self, name: &StackName, world: &mut World) {
        let Some(stack) = world.stacks.get(name).filter(|stack| self.of_stack(stack).is_none()) else { return };
        if world.now.steady < stack.pacing.quiet_until.max(stack.pacing.yields_until) {
            return;
        }
        let online = world.fleet.drained().iter().filter(|node| world.fleet.is_online(node));
        if let Some((node, steps)) =
            online.map(|node| (node, to_stop(stack, node, world))).find(|(_, steps)| !steps.is_empty())
        {
            let request = RunRequest::after(&stack.record.last_run, format!("{node} is drained"), world);
            // Only another run could refuse it, and there is none.
            let _ = self.launch_services(&request, name, Cause::Drain { by_operator: false }, steps, world);
        }
    }

    pub fn resume(
        &mut self,
        node: &NodeName,
        request: &RunRequest,
        world: &mut World,
    ) -> Result<Consequences, Refusal> {
        let stacks = self.stacks_to_change(node, request, world)?;
        let has_stopped_steps = |name| {
            let is_stopped = |stack: &Stack| {
                stack.placements.on(node).any(|it| it.state.is_stopped() && stack.is_meant_to_run(node, it))
            };
            world.stacks.get(name).is_some_and(is_stopped)
        };
        if !world.fleet.is_drained(node) && !stacks.iter().any(has_stopped_steps) {
            return Ok(Consequences { lines: vec![format!("{node} is not drained")], ..Consequences::default() });
        }
        if !world.fleet.is_online(node) {
            return Err(Refusal::NotNow(format!("{node} is offline; resume it when it is back")));
        }
        self.make_way_for_all(&stacks, request, world)?;
        set_drained(node, false, world);
        world.traffic.wake(node);
        let mut consequences = Consequences::default();
        for name in &stacks {
            let request = request_for(name, request, format!("{node} is resumed"));
            match self.resume_stack(node, name, &request, world) {
                Ok(true) => consequences.runs.push(request.id),
                Ok(false) => {}
                Err(refusal) => consequences.lines.push(format!("{name}: {refusal}")),
            }
        }
        Ok(consequences)
    }

    /// Tells whether it has started a run. A paused stack has no revision to catch up to, and a canary keeps its own.
    fn resume_stack(
        &mut self,
        node: &NodeName,
        name: &StackName,
        request: &RunRequest,
        world: &mut World,
    ) -> Result<bool, Refusal> {
        let stack = world.stack(name)?;
        if stack.members.sync(node) == SyncState::Behind && !stack.is_paused() && stack.canary_steps(node).is_none() {
            let proposal = reconcile::proposal(stack, Cause::Resume { catches_up: true }, request.what.clone());
            self.launch_again(request, name, stack.record.current, proposal, Start::BeforeRehearsal, world)?;
            return Ok(true);
        }
        let steps = to_start(stack, node);
        if steps.is_empty() {
            return Ok(false);
        }
        self.launch_services(request, name, Cause::Resume { catches_up: false }, steps, world).map(|()| true)
    }

    /// The stacks that have the node, if the operator may start a run of each.
    fn stacks_to_change(
        &self,
        node: &NodeName,
        request: &RunRequest,
        world: &World,
    ) -> Result<Vec<StackName>, Refusal> {
        request.access.sees_node(world.fleet.enrolled(node)?)?;
        let stacks = world.stacks.values().filter(|stack| stack.has(node));
        let names: Vec<_> = stacks.map(|stack| stack.record.name.clone()).collect();
        names.iter().try_for_each(|name| self.may_change(&request.access, name, world))?;
        names.iter().try_for_each(|name| self.refuse_beside_operators_run(name, world))?;
        Ok(names)
    }

    /// Every automatic run is told to stop, even if an earlier one still has tasks to finish.
    fn make_way_for_all(
        &mut self,
        stacks: &[StackName],
        request: &RunRequest,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let answers: Vec<_> = stacks.iter().map(|name| self.make_way(name, &request.operator, world)).collect();
        answers.into_iter().collect()
    }

    fn launch_services(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        cause: Cause,
        service_steps: Vec<ServiceStep>,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let stack = world.stack(name)?;
        let subject = Subject::Stack { name: name.clone(), revision: stack.record.current, cause };
        let record = self.run_record(request, subject, &Plan::empty(), Vec::new(), world.now);
        let record = RunRecord { service_steps, scope: stack.record.scope.clone(), ..record };
        self.accept(Run::of_services(record, stack, world), name, world)
    }
}

fn set_drained(node: &NodeName, is_drained: bool, world: &mut World) {
    if world.fleet.is_drained(node) != is_drained {
        world.fleet.set_drained(node, is_drained, &mut world.effects);
        let (kind, state) =
            if is_drained { (EventKind::NodeDrained, "drained") } else { (EventKind::NodeResumed, "resumed") };
        world.emit(kind, &[("node", node)], format!("{node} is {state}"));
    }
}

/// The request for one stack's part in a command about a node.
fn request_for(name: &StackName, request: &RunRequest, what: String) -> RunRequest {
    let id: Option<RunId> = digest::of(format!("{} {name}", request.id))[..12].parse().ok();
    RunRequest { id: id.unwrap_or_else(|| request.id.clone()), what, ..request.clone() }
}

/// Gathers placements into steps, in the order of the stack file.
fn service_steps<'a>(
    action: ServiceAction,
    placed: impl Iterator<Item = (&'a NodeName, &'a String, &'a Placement)>,
) -> Vec<ServiceStep> {
    let mut steps = BTreeMap::new();
    for (node, id, placement) in placed {
        let step = || ServiceStep { id: id.clone(), name: placement.name.clone(), action, nodes: Vec::new() };
        steps.entry(id).or_insert_with(|| (placement.position, step())).1.nodes.push(node.clone());
    }
    let mut steps: Vec<_> = steps.into_values().collect();
    steps.sort_by_key(|(position, _)| *position);
    for (_, step) in &mut steps {
        step.nodes.sort_by(|one, other| one.natural().cmp(&other.natural()));
    }
    steps.into_iter().map(|(_, step)| step).collect()
}

/// The node's steps that serve, last first.
fn to_stop(stack: &Stack, node: &NodeName, world: &World) -> Vec<ServiceStep> {
    let serves = |(id, placement): &(&String, &Placement)| {
        let step = StepRef { stack: stack.record.name.clone(), id: String::clone(id) };
        !placement.state.is_stopped()
            && (placement.has_services() || traffic::balancers_of(&step, world).next().is_some())
    };
    let placed = stack.placements.steps_on(node).filter(serves).map(|(id, placement)| (node, id, placement));
    service_steps(ServiceAction::Stop, placed).into_iter().rev().collect()
}

/// A drain that was cut short may have stopped a step in part, so each step with services is asked.
fn to_start(stack: &Stack, node: &NodeName) -> Vec<ServiceStep> {
    let may_be_stopped = |(_, placement): &(&String, &Placement)| {
        (placement.state.is_stopped() || placement.has_services()) && stack.is_meant_to_run(node, placement)
    };
    let placed = stack.placements.steps_on(node).filter(may_be_stopped).map(|(id, placement)| (node, id, placement));
    service_steps(ServiceAction::Start, placed)
}

fn to_restart(
    stack: &Stack,
    named: &[String],
    request: &RunRequest,
    world: &World,
) -> Result<Vec<ServiceStep>, Refusal> {
    let name = &stack.record.name;
    let serving = stack.placements.iter().filter(|(node, _, it)| it.has_services() && stack.is_meant_to_run(node, it));
    let serving: Vec<_> = serving.collect();
    let step_names: BTreeSet<_> = serving.iter().map(|(.., placement)| placement.name.as_str()).collect();
    if let Some(unknown) = named.iter().find(|given| !step_names.iter().any(|step| names_step(given, step))) {
        let hint = suggestion(unknown, step_names);
        return Err(Refusal::Unknown(format!("{name} has no step {unknown} with services{hint}")));
    }
    let nodes = request.limit.resolve(&request.access, &world.fleet)?;
    if let Some(drained) = request.limit.names.iter().find(|node| world.fleet.is_drained(node)) {
        return Err(Refusal::NotNow(format!(
            "{drained} is drained; `controller node resume {drained}` starts its services"
        )));
    }
    let is_picked = |(node, _, placement): &(&NodeName, &String, &Placement)| {
        (named.is_empty() || named.iter().any(|given| names_step(given, &placement.name)))
            && nodes.as_ref().is_none_or(|nodes| nodes.contains(*node))
            && !world.fleet.is_drained(node)
    };
    // The node would hold the new files to the checks of the old ones.
    if stack.is_paused()
        && let Some((node, _, placement)) =
            serving.iter().copied().filter(is_picked).find(|(.., it)| !it.state.has_succeeded())
    {
        return Err(Refusal::NotNow(format!(
            "the step {} has not succeeded on {node}; deploy or roll back first",
            placement.name
        )));
    }
    let steps = service_steps(ServiceAction::Restart, serving.into_iter().filter(is_picked));
    if steps.is_empty() {
        let there = if nodes.is_some() { " there" } else { "" };
        return Err(Refusal::NotNow(format!("{name} has no service to restart{there}")));
    }
    Ok(steps)
}
