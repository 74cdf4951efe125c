//! Which steps a run must see healthy: during a rollout, and at its end.

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::names::NodeName;

use super::Run;
use crate::planning::layout::TaskId;
use crate::policy::Verified;
use crate::probes::{Question, StepOnNode};
use crate::records::{StepRef, TaskState};
use crate::{World, traffic};

/// In a run that has changed nothing, an inspection counts as a probe for this long.
const FRESH: Duration = Duration::from_secs(5);

impl Run {
    /// What must stay healthy on the nodes that the step has updated: the step, the earlier ones, and the neighbours.
    pub(super) fn watched(&self, step: usize, world: &World) -> Vec<Question> {
        let mut watched = Vec::new();
        for id in self.tasks_of(step).filter(|id| self.task(*id).record.state == TaskState::Changed) {
            let node = self.node(id);
            let tasks = self.layout.lanes.get(node).into_iter().flatten().take_while(|task| task.step <= step);
            watched.extend(
                tasks.filter(|task| self.has_been_healthy(**task)).filter_map(|task| self.question_about(*task, world)),
            );
            let neighbours = self.lanes.get(node).into_iter().flat_map(|lane| lane.neighbours.healthy());
            let neighbours = neighbours.filter(|step| can_be_down(node, step, world));
            watched.extend(neighbours.map(|step| Question {
                subject: StepOnNode { node: node.clone(), step: step.clone() },
                updated: false,
            }));
        }
        watched
    }

    pub(super) fn what_must_be_up(&self, verified: Verified, world: &World) -> Vec<Question> {
        let has_changed_a_node = self.has_changed_a_node;
        let is_proved = |id: TaskId| {
            let is_fresh = self.task(id).proved_at.is_some_and(|proved| world.now.steady < proved + FRESH);
            let is_out =
                || self.step_ref(id.step).is_some_and(|step| traffic::why_out(self.node(id), &step, world).is_some());
            !has_changed_a_node && is_fresh && !is_out()
        };
        let earlier = if verified == Verified::AllStepsAndEarlierNeighbours { self.stack(world) } else { None };
        let earlier = earlier.into_iter().flat_map(|stack| &stack.record.neighbours);
        let mut questions = Vec::new();
        let mut neighbours = BTreeSet::new();
        for (node, steps) in self.neighbours().chain(earlier.map(|(node, steps)| (node, steps.as_slice()))) {
            neighbours.extend(steps.iter().map(|step| StepOnNode { node: node.clone(), step: step.clone() }));
        }
        for (node, tasks) in self.layout.lanes.iter() {
            let Some(lane) = self.lanes.get(node).filter(|lane| !lane.is_left_out()) else { continue };
            let is_verified = |id: &TaskId| match verified {
                Verified::AllSteps | Verified::AllStepsAndEarlierNeighbours => self.task(*id).record.state.succeeded(),
                Verified::WhatItMayHaveBroken => lane.touched && self.has_been_healthy(*id),
                Verified::Nothing => false,
            };
            let tasks = tasks.iter().copied().filter(is_verified).filter(|id| !is_proved(*id));
            questions.extend(tasks.filter_map(|id| self.question_about(id, world)));
        }
        // A failure that `max_failures` allows may have taken a neighbour with it.
        let has_failed = |subject: &StepOnNode| {
            self.layout.lanes.get(&subject.node).into_iter().flatten().any(|id| self.task(*id).record.state.failed())
        };
        let neighbours = neighbours
            .into_iter()
            .filter(|subject| can_be_down(&subject.node, &subject.step, world) && !has_failed(subject));
        questions.extend(neighbours.map(|subject| Question { subject, updated: false }));
        questions.retain(|question| !self.is_left_out_of_verification(&question.subject, world));
        questions
    }

    /// Whether the task has left its step healthy, or has found it so.
    fn has_been_healthy(&self, id: TaskId) -> bool {
        self.task(id).record.state == TaskState::Changed || self.task(id).was_healthy
    }

    /// Gives `None` if the task has left nothing on its node that could be down.
    fn question_about(&self, id: TaskId, world: &World) -> Option<Question> {
        if self.layout.steps[id.step].is_removal() || self.layout.target(id).absent {
            return None;
        }
        let subject = self.subject(id)?;
        let is_asked = can_be_down(&subject.node, &subject.step, world);
        is_asked.then(|| Question { subject, updated: self.task(id).record.state == TaskState::Changed })
    }

    /// A run that does not wait for offline nodes still gives one that it has changed the time to dial again.
    fn is_left_out_of_verification(&self, StepOnNode { node, .. }: &StepOnNode, world: &World) -> bool {
        if self.record.removed.contains(node) {
            return true;
        }
        let Some(known) = world.fleet.node(node) else { return true };
        let Some(offline_since) = known.offline_since else { return false };
        if self.lanes.get(node).is_some_and(|lane| lane.touched) {
            !self.policy.waits_for_offline_nodes && world.now.steady >= offline_since + world.fleet.redial()
        } else {
            (!self.policy.waits_for_offline_nodes || self.record.skip_offline)
                && world.fleet.is_unreachable(node, world.now)
        }
    }
}

/// Whether the step is on the node, has succeeded there, and could be down or out of traffic.
fn can_be_down(node: &NodeName, step: &StepRef, world: &World) -> bool {
    world.placement(node, step).is_some_and(|placement| {
        placement.state.has_succeeded()
            && !placement.state.is_stopped()
            && !world.fleet.is_drained(node)
            && (placement.has_health() || traffic::why_out(node, step, world).is_some())
    })
}
