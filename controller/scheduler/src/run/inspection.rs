//! What follows from a node's inspection of a task: the task is unchanged, waits for a slot, or may start.

use stoker_model::protocol::{Finding, Health};

use super::{Phase, Run, abilities};
use crate::World;
use crate::planning::layout::TaskId;
use crate::records::{AttemptKey, Ending, SyncState, TaskState};

impl Run {
    pub(crate) fn inspected(&mut self, key: &AttemptKey, finding: Finding, world: &mut World) {
        let Some(id) = self.task_of(key).filter(|id| matches!(self.task(*id).phase, Phase::Inspecting(_))) else {
            return;
        };
        let task = self.task_mut(id);
        task.was_there = task.record.attempts == 0 && (finding.established || finding.script_started);
        // Only now are the facts surely those of the agent that will run it: an earlier step may have upgraded it.
        if let (Phase::Inspecting(work), Some(node)) = (&self.task(id).phase, world.fleet.node(&key.node))
            && !self.is_deferred(id)
            && let Err(message) = abilities::check(&work.job, &node.record.facts)
        {
            self.end_task(id, Ending::new(TaskState::FAILED, message), world);
        } else if let Some(ending) = self.too_late(world.now) {
            self.end_task(id, ending, world);
        } else if finding.unchanged {
            self.note_health(id, &finding, world);
            // If an earlier attempt left the node so, the task did change it.
            let state = if self.task(id).record.attempts > 0 { TaskState::Changed } else { TaskState::Unchanged };
            self.end_task(id, Ending::new(state, "").with_outputs(finding.outputs), world);
        } else if self.is_deferred(id) {
            self.defer(id, world);
        } else if finding.only_drift && self.leaves_drift(id, world) {
            self.task_mut(id).phase = Phase::Idle;
            self.end_task(
                id,
                Ending::new(TaskState::Unchanged, "it has drifted; a deploy would repair that")
                    .with_outputs(finding.outputs),
                world,
            );
        } else {
            self.choose_runner(id, world);
            if let Some(finding) = self.learn_neighbours(id, finding, world) {
                self.prepare_change(id, &finding, world);
            }
        }
    }

    /// For a step that is unchanged.
    fn note_health(&mut self, id: TaskId, finding: &Finding, world: &World) {
        let is_proved = finding.health == Some(Health::Healthy);
        let reported = self
            .stack(world)
            .and_then(|stack| stack.is_reported_unhealthy(self.node(id), &self.layout.steps[id.step].id, &world.fleet));
        let task = self.task_mut(id);
        task.proved_at = is_proved.then_some(world.now.steady);
        task.was_healthy = is_proved || reported == Some(false);
    }

    /// For a task that would change its node.
    fn prepare_change(&mut self, id: TaskId, finding: &Finding, world: &mut World) {
        let Phase::Inspecting(work) = &self.task(id).phase else { return };
        self.task_mut(id).impact = self.impact(id, &work.job.work, finding, world);
        if matches!(&self.task(id).phase, Phase::Inspecting(work) if self.must_await_settling(id, work, finding, world))
        {
            // It is inspected again afterwards.
            self.task_mut(id).phase = Phase::Idle;
            self.lanes.get_or_default(&self.layout.target(id).node).awaits_settling = true;
        } else if self.lanes.get(self.node(id)).is_some_and(|lane| lane.is_left_out()) {
            // An earlier step has failed while it settled.
            self.miss(id, world);
        } else {
            self.request_slot(id, finding, world);
        }
    }

    /// An automatic run for another purpose does not repair drift, unless the stack asks for repairs.
    fn leaves_drift(&self, id: TaskId, world: &World) -> bool {
        let node = self.node(id);
        self.policy.is_automatic()
            // Services that Stoker has stopped itself have not drifted.
            && !self.placement(id, world).is_some_and(|placement| placement.state.is_stopped() || placement.state.is_kept())
            && !self.plan.repairs_drift
            && !self.stack(world).is_some_and(|stack| stack.members.sync(node) == SyncState::Behind)
    }
}
