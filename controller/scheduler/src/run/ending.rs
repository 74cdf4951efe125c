//! A task's end, and what that means for its node's later tasks and for the run.

use super::{Participation, Phase, Run};
use crate::World;
use crate::planning::layout::TaskId;
use crate::records::{Ending, Record, TaskEvent, TaskState, Verdict};

impl Run {
    /// Ends a task that the run will not get to. One that waited for a retry ends as its last attempt did.
    pub(super) fn drop_waiting(&mut self, id: TaskId, world: &mut World) {
        let record = &self.task(id).record;
        let ending = match record.state {
            TaskState::Retrying { was_interrupted } => {
                let state = if was_interrupted { TaskState::INTERRUPTED } else { TaskState::FAILED };
                Ending { state, report: record.report.clone() }
            }
            _ => Ending::new(TaskState::Cancelled, "not started"),
        };
        self.end_task(id, ending, world);
    }

    pub(super) fn end_task(&mut self, id: TaskId, mut ending: Ending, world: &mut World) {
        let node = self.node(id).clone();
        let phase = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle);
        if ending.state.succeeded()
            && let Phase::Inspecting(work) | Phase::Running(work, _) = &phase
        {
            self.place(id, work, Some(&ending.report.outputs), world);
        }
        if let TaskState::Failed { alone } | TaskState::Interrupted { alone } = &mut ending.state
            && self.fails_alone(id, world)
        {
            let lane = self.lanes.get_or_default(&node);
            *alone = true;
            lane.leave_out(if self.layout.steps[id.step].only_stops() {
                Participation::Missed
            } else {
                Participation::Failed
            });
        }
        let is_absent = self.layout.target(id).absent;
        self.record_result(id, TaskEvent::Ended { ending, is_absent }, world);
        let run_step = &self.layout.steps[id.step];
        let record = &self.task(id).record;
        let failed = record.state.failed() && !record.state.is_missed();
        let tolerated = run_step.rollout.max_failures.of(run_step.targets.len());
        if record.has_had_slot && record.state.succeeded() {
            self.task_mut(id).phase = Phase::Resting(world.now.steady + run_step.rollout.pause);
        }

        let lane = self.lanes.get_or_default(&node);
        lane.settling.retain(|task| *task != id);
        lane.awaits_settling &= !lane.settling.is_empty();
        if let Some(position) = lane.tasks.iter().position(|task| *task == id) {
            lane.tasks.remove(position);
        }
        self.woken.push_back(node.clone());
        self.steps[id.step].failures += usize::from(failed);
        if self.steps[id.step].open == 1 {
            self.keep_secret_outputs(id.step, world);
        }
        self.close_one(id.step, world);
        self.wake_next_in_command_batch();
        if failed && (self.steps[id.step].failures > tolerated || self.is_canary(id)) {
            let step = &self.record.steps[id.step];
            let message = if self.has_unknown_outcome(id.step, world) {
                format!(
                    "the outcome of the step {step} on {node} is not known; find out what it has done, and then deploy with `--rerun {step}`"
                )
            } else {
                format!("the step {step} failed on {node}")
            };
            self.halt(Verdict::Failed, message, world);
        }
    }

    /// In an automatic run, a newcomer fails by itself, unless the others may be counting on its outputs. So does a
    /// replaced node, which is likely to be broken.
    fn fails_alone(&self, id: TaskId, world: &World) -> bool {
        let run_step = &self.layout.steps[id.step];
        let is_new = self.stack(world).is_some_and(|stack| stack.members.state(self.node(id)).is_newcomer());
        let mut rest = self
            .layout
            .lanes
            .get(self.node(id))
            .into_iter()
            .flatten()
            .filter(|task| task.step >= id.step)
            .map(|task| &self.layout.steps[task.step]);
        run_step.only_stops()
            || (self.policy.is_automatic()
                && is_new
                && rest.all(|run_step| run_step.is_elastic || run_step.outputs.is_empty()))
    }

    /// Stores how an attempt, or a task without one, has ended.
    pub(super) fn record_result(&mut self, id: TaskId, event: TaskEvent, world: &mut World) {
        let record = &mut self.task_mut(id).record;
        let was_running = record.state.is_running();
        record.apply(event, world.now.wall);
        let record = &self.task(id).record;
        if !record.state.succeeded() {
            self.place_secret_outputs(id, &record.report.outputs, world);
        }
        self.store_task(id, world);
        let rollout = self.rollout_id(id.step);
        world.disruptions.end(self.node(id), &rollout);
        world.traffic.end_change(self.node(id), &rollout);
        world.traffic.wake(self.node(id));
        self.node_changed(id, was_running);
    }

    pub(super) fn store_task(&self, id: TaskId, world: &mut World) {
        world.effects.store(Record::Task {
            run: self.record.id.clone(),
            step: id.step as u32,
            node: self.node(id).clone(),
            task: self.task(id).record.clone(),
        });
    }
}
