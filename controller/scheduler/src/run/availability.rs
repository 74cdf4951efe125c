//! Which nodes count towards a step's [`Budget`], and which of them are unavailable.

use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::Health;

use super::budget::{Budget, Unavailable};
use super::{Participation, Phase, Run};
use crate::planning::layout::TaskId;
use crate::policy::Applies;
use crate::probes::Answers;
use crate::records::StepRef;
use crate::{World, traffic};

impl Run {
    /// Whether the node is one of those that the run's step must keep available.
    pub(super) fn counts(&self, id: TaskId, world: &World) -> bool {
        let record = &self.task(id).record;
        let node = self.node(id);
        let run_step = &self.layout.steps[id.step];
        let lane = self.lanes.get(node);
        let leaving = self.layout.target(id).absent || run_step.is_removal();
        let left_out = match lane {
            _ if world.fleet.is_drained(node) => self.policy.goes_back && !run_step.is_quorum,
            Some(lane) if lane.participation == Participation::Failed => run_step.is_elastic,
            _ if run_step.is_quorum && self.policy.counts_offline_quorum_members => false,
            Some(lane) if lane.touched => false,
            _ => record.state.is_missed() || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now)),
        };
        !left_out
            && !self.record.removed.contains(node)
            && (!leaving || (!record.state.is_over() && self.placement(id, world).is_some()))
    }

    /// Why the task's node is unavailable for its step, if it is. With `new_is_available`, a node is available where the
    /// step has yet to be tried.
    pub(super) fn unavailability(
        &self,
        id: TaskId,
        step: &StepRef,
        answers: &Answers,
        new_is_available: bool,
        world: &World,
    ) -> Option<Unavailable> {
        let node = self.node(id);
        let task = self.task(id);
        match (&task.phase, answers.get(node, step)) {
            _ if world.disruptions.has(node) => unavailability(node, step, &self.record.id, answers, world),
            (Phase::Resting(until), _) if *until > world.now.steady && task.record.state.succeeded() => {
                Some(Unavailable::because("is in its pause"))
            }
            _ if !self.counts(id, world) => None,
            _ if world.fleet.is_drained(node) => unavailability(node, step, &self.record.id, answers, world),
            // The node keeps no record of a job's step.
            (_, Some(Health::New)) if self.policy.applies == Applies::OneOffSteps && world.fleet.is_online(node) => {
                None
            }
            (_, Some(Health::New)) if new_is_available && task.record.attempts == 0 && world.fleet.is_online(node) => {
                None
            }
            _ => unavailability(node, step, &self.record.id, answers, world),
        }
    }

    /// That of a step of this run.
    pub(super) fn own_budget(&self, step: usize, answers: &Answers, new_is_available: bool, world: &World) -> Budget {
        let own = self.step_ref(step);
        let unavailable = |id| {
            Some((self.node(id).clone(), self.unavailability(id, own.as_ref()?, answers, new_is_available, world)?))
        };
        let batch = if self.policy.batches {
            self.layout.steps[step].rollout.batch.of(self.size(step, world)).max(1)
        } else {
            usize::MAX
        };
        Budget::new(batch, self.tasks_of(step).filter_map(unavailable))
    }

    /// How many nodes the step's percentages are of.
    pub(super) fn size(&self, step: usize, world: &World) -> usize {
        self.tasks_of(step).filter(|id| self.counts(*id, world) || self.has_had_slot(*id)).count()
    }

    /// Whether the step on the node must be kept available. What this run has brought there need not be yet, and in a
    /// run without batches nothing of its own stack must.
    pub(super) fn is_protected(&self, node: &str, step: &StepRef, world: &World) -> bool {
        let is_own = self.record.subject.stack() == Some(&step.stack);
        (self.policy.batches || !is_own)
            && world.placement(node, step).is_some_and(|placement| placement.added_by.as_ref() != Some(&self.record.id))
            && world.is_meant_to_run(node, step)
    }

    /// The nodes of another step that this run takes down. A run that leaves offline nodes out does so here too, unless
    /// the step's members cannot do without each other.
    pub(super) fn nodes_of_other(&self, step: &StepRef, world: &World) -> Vec<NodeName> {
        let Some(stack) = world.stacks.get(&step.stack) else { return Vec::new() };
        let is_elastic = stack.is_elastic(&step.id);
        let skips_offline = is_elastic && (self.record.skip_offline || !self.policy.waits_for_offline_nodes);
        let is_left_out = |node: &NodeName| {
            let is_in_use = world.disruptions.has(node) || self.lanes.get(node).is_some_and(|lane| lane.touched);
            match world.fleet.is_drained(node) {
                true => self.policy.goes_back && !stack.is_quorum(&step.id),
                false => skips_offline && !is_in_use && world.fleet.is_unreachable(node, world.now),
            }
        };
        let is_wanted = |node: &NodeName| stack.is_member(node) || world.fleet.is_online(node);
        let nodes = stack.placements.nodes().filter(|node| self.is_protected(node, step, world));
        nodes.filter(|node| is_wanted(node) && !is_left_out(node)).cloned().collect()
    }

    pub(super) fn budget_of_other(&self, step: &StepRef, answers: &Answers, world: &World) -> Budget {
        let nodes = self.nodes_of_other(step, world);
        let rollout = world.stacks.get(&step.stack).map(|stack| stack.rollout_of(&step.id)).unwrap_or_default();
        let batch = rollout.batch.of(nodes.len()).max(1);
        let unavailable = |node: &NodeName| match unavailability(node, step, &self.record.id, answers, world)? {
            Unavailable { is_down: true, .. } if self.may_be_coming_up(node, step, answers, world) => {
                Some(being_updated())
            }
            other => Some(other),
        };
        Budget::new(batch, nodes.iter().filter_map(|node| Some((node.clone(), unavailable(node)?))))
    }

    /// Whether the step's own run may be starting it on the node, or may just have. A reboot that went ahead because the
    /// step is down would then take it down again, and on several nodes at once.
    pub(super) fn may_be_coming_up(&self, node: &NodeName, step: &StepRef, answers: &Answers, world: &World) -> bool {
        let its_run =
            world.stacks.get(&step.stack).map(|stack| &stack.record.last_run).filter(|run| **run != self.record.id);
        let is_at_work = |run: &RunId| {
            world.open_attempts_on(node).any(|key| key.run == *run)
                || world.disruptions.has_had_result(node, answers.mark)
        };
        world.fleet.is_online(node) && its_run.is_some_and(is_at_work)
    }
}

pub(super) fn being_updated() -> Unavailable {
    Unavailable::because("is being updated")
}

/// For a rollout of that `run`.
fn unavailability(
    node: &NodeName,
    step: &StepRef,
    run: &RunId,
    answers: &Answers,
    world: &World,
) -> Option<Unavailable> {
    if let Some(other) = world.disruptions.of_other_run(node, run) {
        return Some(Unavailable::because(format!("is being updated by {other}")));
    }
    match answers.get(node, step) {
        _ if world.disruptions.has(node) => Some(being_updated()),
        _ if world.fleet.is_drained(node) => Some(Unavailable::drained(
            world.placement(node, step).is_some_and(|placement| placement.state.is_stopped()),
        )),
        _ if !world.fleet.is_online(node) => Some(Unavailable::because("is offline")),
        None => Some(Unavailable::because("has not answered its health probe")),
        Some(Health::Unhealthy { reason, .. }) => Some(Unavailable::down(format!("is not healthy: {reason}"))),
        Some(Health::New) => Some(Unavailable::down("has not completed the step yet")),
        Some(Health::Healthy) => traffic::why_out(node, step, world).map(Unavailable::because),
    }
}
