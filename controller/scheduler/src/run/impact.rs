//! What a task would do to its node, beyond changing its own step.

use stoker_model::job::{ServiceAction, Work};
use stoker_model::protocol::Finding;

use super::{Phase, Run};
use crate::planning::layout::TaskId;
use crate::policy::Applies;
use crate::records::{Placement, StepRef};
use crate::{World, traffic};

#[derive(Default)]
pub(super) struct Impact {
    /// The other steps that it takes down, by a reboot, by a drain or through a unit that they share, and that must be
    /// kept available. An action on a step's services has that step here too.
    pub others: Vec<StepRef>,
    /// The steps for which the node must be out of traffic meanwhile. Each has a balancer.
    pub interrupted: Vec<StepRef>,
    /// What they were worked out from.
    finding: Finding,
}

impl Run {
    pub(super) fn impact(&self, id: TaskId, work: &Work, finding: &Finding, world: &World) -> Impact {
        let node = self.node(id);
        let Some(own) = self.step_ref(id.step) else { return Impact::default() };
        let mut others = Vec::new();
        let takes_node_down = finding.reboots || self.policy.applies == Applies::OneOffSteps;
        let drains_node = matches!(work, Work::Services(ServiceAction::Stop));
        if takes_node_down || drains_node || !finding.disrupts_steps.is_empty() {
            let shares_a_unit = |step: &StepRef| finding.disrupts_steps.contains(&step.key_on_node());
            let is_taken_down = |(step, placement): &(StepRef, &Placement)| {
                shares_a_unit(step)
                    || (takes_node_down && serves(step, placement, world))
                    // Its requests may need any service on the node, so it leaves traffic before the first one stops.
                    || (drains_node && takes_requests(step, placement, world))
            };
            others.extend(world.steps_on(node).filter(is_taken_down).map(|(step, _)| step).filter(|step| *step != own));
        }
        let leaves = drains_node || matches!(work, Work::Remove(_) | Work::Retire);
        // A step that says `rollout` may restart what it runs in its script.
        let may_restart_by_script = finding.runs_script && self.layout.steps[id.step].rollout.every_change;
        let stops_something =
            (finding.disrupts && !finding.only_reloads) || takes_node_down || leaves || may_restart_by_script;
        let mut interrupted = Vec::new();
        if stops_something {
            interrupted
                .extend((finding.established || leaves).then(|| own.clone()).into_iter().chain(others.iter().cloned()));
            interrupted.retain(|step| traffic::balancers_of(step, world).next().is_some());
        }
        // The run may have tasks on only some of the step's nodes, and all of them count.
        if matches!(work, Work::Services(_)) && stops_something {
            others.push(own);
        }
        others.retain(|step| self.is_protected(node, step, world));
        Impact { others, interrupted, finding: Finding { outputs: Default::default(), ..finding.clone() } }
    }

    /// Steps and balancers may have come to the nodes while their tasks were held.
    pub(super) fn refresh_impacts(&mut self, step: usize, world: &World) {
        for id in self.tasks_of(step) {
            if let Phase::Held(work) = &self.task(id).phase {
                self.task_mut(id).impact = self.impact(id, &work.job.work, &self.task(id).impact.finding, world);
            }
        }
    }
}

/// Whether a reboot takes the step down. A step without services may start its own daemon, and then it has a balancer,
/// or a check and a `rollout`.
fn serves(step: &StepRef, placement: &Placement, world: &World) -> bool {
    let says_rollout = || world.stacks.get(&step.stack).is_some_and(|stack| stack.rollout_of(&step.id).every_change);
    placement.has_services()
        || (placement.has_health() && says_rollout())
        || traffic::balancers_of(step, world).next().is_some()
}

/// Whether the step has a balancer, and has not been stopped.
fn takes_requests(step: &StepRef, placement: &Placement, world: &World) -> bool {
    !placement.state.is_stopped() && traffic::balancers_of(step, world).next().is_some()
}
