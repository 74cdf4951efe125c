//! How a task goes from waiting to its end: render, inspect, perhaps wait for a slot and for the balancers, start,
//! result, and perhaps again.

use std::time::Duration;

use stoker_model::Backoff;
use stoker_model::job::{Job, Turn};
use stoker_model::names::NodeName;
use stoker_model::protocol::{Finding, Health, ToNode};
use stoker_plan::Rendered;

use super::draining::Draining;
use super::{Lane, Phase, Run, abilities};
use crate::planning::layout::{Assignment, TaskId};
use crate::policy::Initiator;
use crate::records::{AttemptKey, Ending, OpenAttempt, Record, Skip, SyncState, TaskEvent, TaskState, Verdict};
use crate::{BTreeMap, World, bounded};

const RETRIES: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(30) };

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
        let work = self.layout.work(id, rendered, self.placement(id, world))?;
        self.layout.settle_claims(id, work.as_ref(), world)?;
        Ok(work.map(Box::new))
    }

    /// Has the node's next task inspected, if nothing stands in its way.
    pub(super) fn advance(&mut self, node: &NodeName, world: &mut World) {
        let Some(id) = self.current(node) else { return };
        if let Phase::Draining(_) = self.task(id).phase {
            return self.continue_draining(id, world);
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
        if self.lanes.get(node).is_some_and(|lane| lane.missed)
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
        } else if is_canary_step && !run_step.is_removal && run_step.service_action.is_none() {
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
        run_step.only_stops
            || (self.policy.is_automatic()
                && is_new
                && rest.all(|run_step| run_step.is_elastic || run_step.outputs.is_empty()))
    }

    /// Tells the node what the task's phase asks of it. Saying it twice does no harm.
    pub(super) fn dispatch(&self, id: TaskId, world: &mut World) {
        let attempt = self.key(id).attempt();
        if !world.fleet.is_online(self.node(id)) {
            return;
        }
        let job = |assignment: &Assignment, digest| Job { digest, ..self.job_to_send(assignment.job.clone(), world) };
        let message = match &self.task(id).phase {
            Phase::Running(..) | Phase::Resuming if self.is_stopping() || self.too_late(world.now).is_some() => {
                ToNode::Cancel(attempt)
            }
            Phase::Idle
            | Phase::Resting(_)
            | Phase::Rendering
            | Phase::Resuming
            | Phase::Held(_)
            | Phase::Draining(_) => return,
            Phase::Inspecting(work) => ToNode::Inspect(attempt, Box::new(job(work, String::new()))),
            Phase::Running(work, _) => {
                let TaskState::Running { job_digest, disrupts } = &self.task(id).record.state else { return };
                let turn =
                    Turn { is_urgent: self.policy.is_urgent, overlaps_settling: !self.settling_before(id).is_empty() };
                let other_drains = if *disrupts { self.other_drains(id, world) } else { BTreeMap::new() };
                let spent = self.spent(world.now);
                ToNode::Start(attempt, Box::new(Job { turn, other_drains, spent, ..job(work, job_digest.clone()) }))
            }
        };
        world.effects.send(self.node(id), message);
    }

    /// With what holds for the whole run.
    pub(super) fn job_to_send(&self, job: Job, world: &World) -> Job {
        let generation = self.stack(world).map_or(0, |stack| stack.record.generation);
        Job { generation, goes_back: self.policy.goes_back, allow_removal: self.record.allow_removal, ..job }
    }

    /// Editing a `drain` script applies nothing, so the node's own record of a step may have an older one.
    fn other_drains(&self, id: TaskId, world: &World) -> BTreeMap<String, String> {
        let own = self.step_ref(id.step);
        let steps = world
            .steps_on(self.node(id))
            .filter(|(step, placement)| !placement.drain.is_empty() && Some(step) != own.as_ref());
        steps.map(|(step, placement)| (format!("{}/{}", step.stack, step.id), placement.drain.clone())).collect()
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
        } else if self.lanes.get(self.node(id)).is_some_and(|lane| lane.missed) {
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

    /// For a task that has been admitted, once the balancers have done their part.
    pub(super) fn start_attempt(&mut self, id: TaskId, world: &mut World) {
        let key = self.key(id);
        let Phase::Draining(draining) = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle) else { return };
        let Draining { work, disrupts, has_slot, .. } = *draining;
        self.place(id, &work, None, world);
        self.note_once_per_start(id, &key, world);
        self.keep_traffic_scripts_off(id, &work.job, world);
        let lane = self.lanes.get_or_default(&key.node);
        self.has_changed_a_node = true;
        if !std::mem::replace(&mut lane.touched, true) {
            self.task_mut(id).record.neighbours = lane.neighbours.healthy().to_vec();
        }
        let job_digest = work.digest();
        let task = self.task_mut(id);
        task.phase = Phase::Running(work, String::new());
        task.record.apply(TaskEvent::AttemptStarted { job_digest, disrupts, has_slot }, world.now.wall);
        self.store_task(id, world);

        let run_step = &self.layout.steps[id.step];
        let has_secret_outputs = run_step.outputs.iter().any(|output| output.secret);
        world.effects.store(Record::Attempt {
            key: key.clone(),
            step_name: run_step.title.clone(),
            has_secret_outputs,
        });
        world.open_attempts.insert(key, OpenAttempt { step_name: run_step.title.clone(), has_secret_outputs });
        self.dispatch(id, world);
        self.inspect_after(id, world);
    }

    pub(crate) fn set_waiting_reason(&mut self, key: &AttemptKey, reason: String) {
        if let Some(Phase::Running(_, known)) = self.task_of(key).map(|id| &mut self.task_mut(id).phase) {
            *known = bounded(reason);
        }
    }

    /// Whether a result that names this digest is of another job than the one that the attempt has.
    pub(crate) fn is_of_another_job(&self, key: &AttemptKey, digest: &str) -> bool {
        let Some(id) = self.task_of(key) else { return false };
        let TaskState::Running { job_digest: started, .. } = &self.task(id).record.state else { return false };
        !digest.is_empty() && !started.is_empty() && digest != started
    }

    pub(crate) fn attempt_ended(&mut self, key: &AttemptKey, mut ending: Ending, world: &mut World) {
        let Some(id) = self.task_of(key) else { return };
        let Phase::Running(work, _) = &self.task(id).phase else { return };
        if ending.state == TaskState::Cancelled
            && ending.report.tail.is_empty()
            && let Some(too_late) = self.too_late(world.now)
        {
            ending = too_late;
        } else if ending.state == TaskState::Cancelled && !self.is_stopping() {
            // Nobody asked for that, so it must not pass for a task that had its turn.
            ending.state = TaskState::INTERRUPTED;
        }
        let may_retry = key.number <= work.retries && !self.has_unknown_outcome(id.step, world);
        if ending.state.failed() && may_retry && self.record.verdict.is_none() {
            let pause = RETRIES.delay(key.number - 1);
            self.record_result(id, TaskEvent::AttemptFailed(ending), world);
            self.task_mut(id).phase = Phase::Resting(world.now.steady + pause);
        } else {
            self.end_task(id, ending, world);
        }
    }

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
            lane.missed = true;
            lane.failed = !self.layout.steps[id.step].only_stops;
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

    /// Stores how an attempt, or a task without one, has ended.
    fn record_result(&mut self, id: TaskId, event: TaskEvent, world: &mut World) {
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

    fn store_task(&self, id: TaskId, world: &mut World) {
        world.effects.store(Record::Task {
            run: self.record.id.clone(),
            step: id.step as u32,
            node: self.node(id).clone(),
            task: self.task(id).record.clone(),
        });
    }
}
