//! Finds each node's next task, renders it, and has it inspected. [`super::inspection`] goes on from the node's answer.

use stoker_model::names::NodeName;
use stoker_plan::Rendered;

use super::{Lane, Phase, Run};
use crate::World;
use crate::planning::layout::{Assignment, RunStepKind, TaskId};
use crate::policy::Initiator;
use crate::records::{AttemptKey, Ending, Skip, TaskState};

impl Run {
    /// The first step that this one waits for and that has not finished.
    pub(super) fn blocker(&self, step: usize) -> Option<usize> {
        self.layout.steps[step].waits_for.iter().copied().find(|earlier| self.steps[*earlier].open > 0)
    }

    pub(super) fn current(&self, node: &NodeName) -> Option<TaskId> {
        self.lanes.get(node)?.tasks.front().copied()
    }

    /// The attempt that the task is in, or that it would start next.
    pub(super) fn key(&self, id: TaskId) -> AttemptKey {
        let record = &self.task(id).record;
        let number = record.attempts + u32::from(!record.state.is_running());
        AttemptKey { node: self.node(id).clone(), run: self.record.id.clone(), step: id.step as u32, number }
    }

    pub(super) fn task_of(&self, key: &AttemptKey) -> Option<TaskId> {
        self.lanes.get(&key.node)?.active().find(|id| self.key(*id) == *key)
    }

    /// The tasks that the node is at: those that settle, and then the next.
    pub(super) fn active_on(&self, node: &NodeName) -> Vec<TaskId> {
        self.lanes.get(node).into_iter().flat_map(Lane::active).collect()
    }

    pub(crate) fn is_running(&self, key: &AttemptKey) -> bool {
        self.task_of(key).is_some_and(|id| self.task(id).record.state.is_running())
    }

    /// The names of a running attempt's secret outputs.
    pub fn secret_outputs(&self, key: &AttemptKey) -> Option<Vec<String>> {
        let declared = self.is_running(key).then(|| &self.layout.steps[key.step as usize].outputs)?;
        Some(declared.iter().filter(|output| output.secret).map(|output| output.name.clone()).collect())
    }

    /// The digests of the `source` files that the node's running attempt names.
    pub(crate) fn sent_blobs(&self, node: &NodeName) -> impl Iterator<Item = &str> {
        let step = match self.current(node).map(|id| &self.task(id).phase) {
            Some(Phase::Running(work, _)) => work.job.work.step(),
            _ => None,
        };
        step.into_iter().flat_map(|step| step.blobs().map(|(_, blob)| blob.digest.as_str()))
    }

    pub(crate) fn is_resuming(&self, node: &NodeName) -> bool {
        self.lanes.get(node).into_iter().flat_map(Lane::active).any(|id| matches!(self.task(id).phase, Phase::Resuming))
    }

    /// Goes on with [`Self::take_rendered`]: at once if the rehearsal has rendered the task, and otherwise later.
    pub(super) fn render(&mut self, id: TaskId, world: &mut World) {
        match self.layout.target(id).rendered.clone() {
            Some(rendered) => self.take_rendered(id, Ok(&rendered), world),
            None => self.rendering.tasks.entry(id.step).or_default().push(id.target),
        }
    }

    pub(super) fn take_rendered(&mut self, id: TaskId, rendered: Result<&Rendered, String>, world: &mut World) {
        let is_resuming = matches!(self.task(id).phase, Phase::Resuming);
        match rendered.and_then(|rendered| self.make_work(id, rendered, world)) {
            Ok(Some(work)) if is_resuming => {
                self.keep_traffic_scripts_off(id, &work.job, world);
                self.task_mut(id).phase = Phase::Running(work, String::new());
                self.dispatch(id, world);
            }
            _ if is_resuming => {
                let message = "the restarted controller renders this step differently";
                self.end_task(id, Ending::new(TaskState::INTERRUPTED, message), world);
            }
            // It may read an output that a deferred task has yet to produce.
            Err(_) if self.is_deferred(id) => self.defer(id, world),
            Err(message) => self.end_task(id, Ending::new(TaskState::FAILED, message), world),
            Ok(None) => self.end_task(id, Ending::new(TaskState::Skipped(Skip::NothingToDo), ""), world),
            Ok(Some(work)) => {
                self.task_mut(id).phase = Phase::Inspecting(work);
                self.lanes.get_or_default(&self.layout.target(id).node).ready_since = world.now.steady;
                self.inspect(id, world);
            }
        }
    }

    /// Gives `None` for a task that is skipped.
    fn make_work(
        &mut self,
        id: TaskId,
        rendered: &Rendered,
        world: &mut World,
    ) -> Result<Option<Box<Assignment>>, String> {
        if self.layout.removes_in_turn(id, rendered) {
            self.layout.steps[id.step].meant_for.clone_from(&rendered.meant_for);
            self.guard_removal(id, world)?;
        }
        let work = self.layout.assignment(id, rendered, self.placement(id, world))?;
        self.layout.settle_claims(id, work.as_ref(), world)?;
        Ok(work.map(Box::new))
    }

    /// Has the node's next task inspected, if nothing stands in its way.
    pub(super) fn advance(&mut self, node: &NodeName, world: &mut World) {
        let Some(id) = self.current(node) else { return };
        if let Phase::LeavingTraffic(_) = self.task(id).phase {
            return self.continue_leaving_traffic(id, world);
        }
        let awaits_settling = self.lanes.get(node).is_some_and(|lane| lane.awaits_settling);
        let is_ready = self.rendering.rehearsal.is_none()
            && self.blocker(id.step).is_none()
            && !awaits_settling
            && !self.awaits_verification(id.step);
        if !is_ready || !matches!(self.task(id).phase, Phase::Idle) || self.awaits_command_batch(id) {
            return;
        }
        if let Some(ending) = self.once_per_ending(id, world) {
            return self.end_task(id, ending, world);
        }
        if self.record.removed.contains(node) {
            return self.end_task(
                id,
                Ending::new(TaskState::Skipped(Skip::NothingToDo), "the node was removed"),
                world,
            );
        }
        if self.lanes.get(node).is_some_and(|lane| lane.is_left_out())
            || self.leaves_out_drained(id, world)
            || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now))
        {
            return self.miss(id, world);
        }
        if self.needs_no_inspection(id, world) {
            return self.defer(id, world);
        }
        if let Some(message) = self.why_newer_on_node(id, world) {
            let outputs = self.placement(id, world).map(|placement| placement.outputs.clone()).unwrap_or_default();
            return self.end_task(
                id,
                Ending::new(TaskState::Skipped(Skip::NewerOnNode), message).with_outputs(outputs),
                world,
            );
        }
        self.task_mut(id).phase = Phase::Rendering;
        self.render(id, world);
    }

    /// Says why the node has a later version of the step than this run, if the run must leave that as it is.
    fn why_newer_on_node(&self, id: TaskId, world: &World) -> Option<&'static str> {
        let run_step = &self.layout.steps[id.step];
        let is_canary_step = self.stack(world).is_some_and(|stack| stack.is_canary_step(self.node(id), &run_step.id));
        if self.would_take_back_lost_run(id) {
            Some("the node has had a later run than the restored controller knows, so the step is left as it is")
        } else if is_canary_step && run_step.kind == RunStepKind::Planned {
            Some("the node has the step from the revision that awaits promotion")
        } else {
            None
        }
    }

    /// After a restore, the last good revision may be older than what a node was running. An automatic rollback then
    /// takes back only what the failed run has done there.
    fn would_take_back_lost_run(&self, id: TaskId) -> bool {
        let started = self.record.inputs.ahead.get(self.node(id));
        self.policy.initiator == Initiator::RollbackAfterFailure
            && started.is_some_and(|steps| !steps.contains(&self.layout.steps[id.step].id))
    }

    pub(crate) fn node_connected(&mut self, node: &NodeName, world: &mut World) {
        self.rounds.ask_again(node, world);
        self.forget_ahead(node);
        self.forget_health(node);
        if self.lanes.contains_key(node) {
            self.woken.push_back(node.clone());
            self.verification.hasten_if_it_awaits(node);
        }
        for id in self.active_on(node) {
            self.set_waiting_reason(&self.key(id), String::new());
            self.dispatch(id, world);
        }
    }

    /// After a restart: the attempts that were running are rendered again, to be sent again.
    pub(super) fn resume_tasks(&mut self, world: &mut World) {
        for id in self.current_tasks() {
            if let TaskState::Running { disrupts, .. } = self.task(id).record.state {
                if disrupts {
                    world.disruptions.begin(self.node(id), self.rollout_id(id.step), self.title_for_others(id.step));
                }
                self.task_mut(id).phase = Phase::Resuming;
            }
        }
    }
}
