//! Takes members out of their balancers' traffic, and puts them back.
//!
//! A run only ever takes a member out. Putting it back belongs to no run: any member that is out, is not being
//! disrupted and answers a probe as healthy is put back. So it comes back after a failure, a cancel or a crash too.
//!
//! A balancer's scripts never run while its own step is applied or its node reboots, since a reload could lose their effect.

mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use stoker_model::job::TRAFFIC;
use stoker_model::names::{NodeName, StackName, some_of};
use stoker_model::protocol::{Health, ScriptEnding, ToNode, TrafficScript};

pub(crate) use self::routes::{Balancer, Traffic};
use self::routes::{DUE, State};
use crate::probes::{BETWEEN_ROUNDS, Question, Round, StepOnNode};
use crate::records::{self, Drain, Placement, RemovalState, StepRef};
use crate::stack::Stack;
use crate::{World, bounded};

/// A balancer gets new scripts with its own step, which may come after the step that waits for them.
pub(crate) const HOW_TO_FIX: &str = "to correct the script, deploy that change alone";
/// While a stack has more members than this out of traffic, it forgets those that were removed from the fleet.
const REMEMBERED_MEMBERS: usize = 1000;

/// How far taking a member out has got.
pub(crate) enum TakeOut {
    Done,
    /// The script has reached its timeout, so requests may still be in flight.
    TimedOut,
    /// The balancer is being changed.
    NotBegun,
    Running,
    Failed(String),
}

fn rule<'a>(balancer: &Balancer, world: &'a World) -> Option<&'a stoker_plan::Traffic> {
    world.placement(&balancer.node, &balancer.step)?.traffic.as_ref()
}

/// Whether the balancer's scripts can run: its node is online, and its services have not been stopped.
fn is_up(balancer: &Balancer, world: &World) -> bool {
    let is_stopped = world.placement(&balancer.node, &balancer.step).is_some_and(|it| it.state.is_stopped());
    world.fleet.is_online(&balancer.node) && !is_stopped
}

/// What is kept of a `traffic` that has left its step, for as long as a member has to be put back.
pub(crate) fn leaving(rule: stoker_plan::Traffic) -> stoker_plan::Traffic {
    stoker_plan::Traffic { drain: String::new(), ..rule }
}

fn is_leaving(rule: &stoker_plan::Traffic) -> bool {
    rule.drain.is_empty()
}

/// The balancers of a step, without those whose agent is too old.
pub(crate) fn balancers_of<'a>(step: &'a StepRef, world: &'a World) -> impl Iterator<Item = Balancer> {
    let placed = world.stacks.get(&step.stack).into_iter().flat_map(|stack| stack.placements.balancers());
    placed
        .filter(|(.., placement)| {
            placement.traffic.as_ref().is_some_and(|traffic| !is_leaving(traffic) && traffic.steps.contains(&step.id))
        })
        .filter(|(node, ..)| world.fleet.has_ability(node, TRAFFIC))
        .map(|(node, id, _)| Balancer {
            node: node.clone(),
            step: StepRef { stack: step.stack.clone(), id: id.clone() },
        })
}

/// Says which balancer has the member of the step out of traffic, if one that is online has.
pub(crate) fn why_out(member: &NodeName, step: &StepRef, world: &World) -> Option<String> {
    let serves = |balancer: &Balancer| {
        balancer.step.stack == step.stack && rule(balancer, world).is_some_and(|rule| rule.steps.contains(&step.id))
    };
    let mut routes = world.traffic.routes.get(member)?.iter();
    let (balancer, state) = routes.find(|(balancer, _)| serves(balancer) && is_up(balancer, world))?;
    let cause =
        state.resume_failure().map(|failure| format!(": `resume` failed: {failure}; {HOW_TO_FIX}")).unwrap_or_default();
    Some(format!("is not back in the traffic of {}{cause}", balancer.node))
}

/// Says which of the stack's balancers have the member out of traffic, if any has.
pub(crate) fn describe(member: &NodeName, stack: &StackName, world: &World) -> Option<String> {
    let routes = world.traffic.routes.get(member)?.iter().filter(|(balancer, _)| balancer.step.stack == *stack);
    let routes: Vec<_> =
        routes.filter(|(balancer, _)| served_steps(member, balancer, world).next().is_some()).collect();
    let failure = routes.iter().find_map(|(_, state)| state.resume_failure());
    let cause = failure.map(|failure| format!(": `resume` failed: {failure}")).unwrap_or_default();
    (!routes.is_empty()).then(|| {
        format!("out of the traffic of {}{cause}", some_of(routes.iter().map(|(balancer, _)| &*balancer.node)))
    })
}

/// Whether the balancer has yet to put back a node that the stack is still on.
pub(crate) fn has_members_out(balancer: &Balancer, world: &World) -> bool {
    let is_placed = |member: &NodeName| {
        world.stacks.get(&balancer.step.stack).is_some_and(|stack| stack.placements.has_node(member))
    };
    world.traffic.routes.iter().any(|(member, routes)| routes.contains_key(balancer) && is_placed(member))
}

/// Call it, for a balancer that is online, until it is done. The member stays out for as long as it is disrupted.
pub(crate) fn take_out(member: &NodeName, balancer: &Balancer, world: &mut World) -> TakeOut {
    match world.traffic.routes.get(member).and_then(|routes| routes.get(balancer)) {
        Some(State::Drained { in_time: true }) => return TakeOut::Done,
        Some(State::Drained { in_time: false }) => return TakeOut::TimedOut,
        Some(State::DrainFailed(failure)) => return TakeOut::Failed(failure.clone()),
        Some(State::Draining | State::Resuming { .. }) => return TakeOut::Running,
        _ if world.traffic.busy.contains_key(&balancer.node) => return TakeOut::NotBegun,
        Some(State::InDoubt | State::Waiting { .. } | State::Probing { .. }) => {}
        None => {
            let address = world.fleet.node(member).map(|node| node.record.address.clone()).unwrap_or_default();
            let drain = Drain { balancer: balancer.node.clone(), step: balancer.step.id.clone(), address };
            update_drains(member, balancer, world, |drains| drains.push(drain));
        }
    }
    run_script(member, balancer, |rule| &rule.drain, world);
    world.traffic.set(member, balancer, State::Draining);
    TakeOut::Running
}

fn update_drains(member: &NodeName, balancer: &Balancer, world: &mut World, update: impl FnOnce(&mut Vec<Drain>)) {
    if let Some(stack) = world.stacks.get_mut(&balancer.step.stack) {
        stack.members.update_drains(member, update);
        stack.store_members(&mut world.effects);
    }
}

fn is_by(drain: &Drain, balancer: &Balancer) -> bool {
    drain.balancer == balancer.node && drain.step == balancer.step.id
}

fn run_script(member: &NodeName, balancer: &Balancer, pick: fn(&stoker_plan::Traffic) -> &String, world: &mut World) {
    let id = world.traffic.next_id();
    let script = || {
        let placement = world.placement(&balancer.node, &balancer.step)?;
        let rule = placement.traffic.as_ref()?;
        let drains = world.stacks.get(&balancer.step.stack)?.members.drains().get(member)?;
        let address = &drains.iter().find(|drain| is_by(drain, balancer))?.address;
        let mut shell = placement.shell.clone();
        shell.env.insert("STOKER_MEMBER_NAME".into(), member.to_string());
        shell.env.insert("STOKER_MEMBER_ADDRESS".into(), address.clone());
        Some(TrafficScript { id, member: member.to_string(), text: pick(rule).clone(), shell, timeout: rule.timeout })
    };
    if let Some(script) = script() {
        world.effects.send(&balancer.node, ToNode::TrafficScript(Box::new(script)));
        world.traffic.scripts.insert(id, (member.clone(), balancer.clone()));
    }
}

pub(crate) fn script_ended(node: &NodeName, id: u64, ending: ScriptEnding, world: &mut World) {
    let Some((member, balancer)) =
        world.traffic.scripts.get(&id).filter(|(_, balancer)| balancer.node == *node).cloned()
    else {
        return;
    };
    let has_left_its_step = rule(&balancer, world).is_some_and(is_leaving);
    let traffic = &mut world.traffic;
    traffic.scripts.remove(&id);
    traffic.woken.insert(member.clone());
    traffic.news.extend([member.clone(), node.clone()]);
    let was_drain =
        matches!(traffic.routes.get(&member).and_then(|routes| routes.get(&balancer)), Some(State::Draining));
    let state = match (was_drain, ending) {
        // The timeout is the limit on waiting for the requests in flight.
        (true, ScriptEnding::TimedOut(_)) => State::Drained { in_time: false },
        (true, ScriptEnding::Succeeded) => State::Drained { in_time: true },
        (true, ScriptEnding::Failed(failure)) => State::DrainFailed(bounded(failure)),
        (false, ScriptEnding::Succeeded) => return forget(&member, &balancer, world),
        // What the script needs may have left the node with it.
        (false, _) if has_left_its_step => return forget(&member, &balancer, world),
        (false, ScriptEnding::Failed(failure) | ScriptEnding::TimedOut(failure)) => {
            State::Waiting { until: world.now.steady + BETWEEN_ROUNDS, failure: Some(bounded(failure)) }
        }
    };
    traffic.set(&member, &balancer, state);
}

fn forget(member: &NodeName, balancer: &Balancer, world: &mut World) {
    update_drains(member, balancer, world, |drains| drains.retain(|drain| !is_by(drain, balancer)));
    let traffic = &mut world.traffic;
    traffic.scripts.retain(|_, route| (&route.0, &route.1) != (member, balancer));
    if let Some(mut routes) = traffic.routes.remove(member) {
        routes.remove(balancer);
        traffic.routes.extend((!routes.is_empty()).then(|| (member.clone(), routes)));
    }
    traffic.news.insert(member.clone());
}

/// Moves on the routes that can. `undisrupted` are the nodes on which a disruption has ended. Gives the nodes whose
/// tasks may now be able to start.
pub(crate) fn work(undisrupted: &BTreeSet<NodeName>, world: &mut World) -> BTreeSet<NodeName> {
    undisrupted.iter().for_each(|member| world.traffic.wake(member));
    for member in std::mem::take(&mut world.traffic.woken) {
        let balancers = world.traffic.routes.get(&member).into_iter().flat_map(BTreeMap::keys);
        for balancer in Vec::from_iter(balancers.cloned()) {
            let is_crowded = world
                .stacks
                .get(&balancer.step.stack)
                .is_some_and(|stack| stack.members.drains().len() > REMEMBERED_MEMBERS);
            if rule(&balancer, world).is_none() || (is_crowded && world.fleet.node(&member).is_none()) {
                forget(&member, &balancer, world);
            } else if let Some(state) =
                world.traffic.routes.get_mut(&member).and_then(|routes| routes.remove(&balancer))
            {
                let state = next_state(state, &member, &balancer, world);
                world.traffic.set(&member, &balancer, state);
            }
        }
    }
    std::mem::take(&mut world.traffic.news)
}

fn next_state(state: State, member: &NodeName, balancer: &Balancer, world: &mut World) -> State {
    let is_disrupted = world.disruptions.has(member);
    let is_ready = is_up(balancer, world) && !world.traffic.busy.contains_key(&balancer.node);
    let can_resume = is_ready && !is_disrupted && !world.fleet.is_drained(member);
    match state {
        State::InDoubt if is_ready => {
            if rule(balancer, world).is_some_and(is_leaving) || served_steps(member, balancer, world).next().is_none() {
                return next_state(DUE, member, balancer, world);
            }
            run_script(member, balancer, |rule| &rule.drain, world);
            State::Draining
        }
        State::Drained { .. } | State::DrainFailed(_) if !is_disrupted => next_state(DUE, member, balancer, world),
        State::Waiting { until, failure }
            if can_resume && until <= world.now.steady && world.fleet.is_online(member) =>
        {
            let questions: Vec<_> =
                served_steps(member, balancer, world).map(|subject| Question { subject, updated: false }).collect();
            if questions.is_empty() {
                return State::Waiting { until, failure };
            }
            // No run has this id.
            let round = Round::begin([0; 6].into(), world.traffic.next_id() as u32, questions, Duration::ZERO, world);
            State::Probing { round: Box::new(round), failure, is_repeat: !until.is_zero() }
        }
        State::Probing { mut round, failure, is_repeat } => {
            round.give_up_on_silent_nodes(world);
            if can_resume && !round.is_complete() {
                return State::Probing { round, failure, is_repeat };
            }
            world.traffic.news.insert(balancer.node.clone());
            let answers = round.into_answers(world);
            let health: Vec<_> =
                served_steps(member, balancer, world).map(|it| answers.get(member, &it.step)).collect();
            let is_healthy = !health.is_empty() && health.iter().all(|health| *health == Some(&Health::Healthy));
            if can_resume && is_healthy && !is_still_resuming(member, world) {
                run_script(member, balancer, |rule| &rule.resume, world);
                return State::Resuming { failure };
            }
            State::Waiting { until: world.now.steady + BETWEEN_ROUNDS, failure }
        }
        other => other,
    }
}

/// Whether `node resume` has yet to start a step on the member. Its requests may need any service there.
fn is_still_resuming(member: &NodeName, world: &World) -> bool {
    let is_due = |placement: &Placement| {
        placement.state.removal == RemovalState::NotDue
            && (placement.state.is_stopped() || !placement.state.has_succeeded())
    };
    // A member counts as drained until the run that resumes it has ended.
    let counts_as_drained =
        |stack: &&Stack| stack.conditions.get(member).is_some_and(|it| it.health == records::Health::Drained);
    world.stacks.values().filter(counts_as_drained).any(|stack| stack.placements.on(member).any(is_due))
}

/// Those of the balancer's steps that are on the member. A member that has left has none, and stays out.
fn served_steps(member: &NodeName, balancer: &Balancer, world: &World) -> impl Iterator<Item = StepOnNode> {
    let ids = rule(balancer, world).into_iter().flat_map(|rule| &rule.steps);
    let steps = ids.map(|id| StepRef { stack: balancer.step.stack.clone(), id: id.clone() });
    let is_placed = |step: &StepRef| world.is_meant_to_run(member, step);
    steps.filter(is_placed).map(|step| StepOnNode { node: member.clone(), step })
}
