//! How a task goes from waiting to its end: render, inspect, perhaps wait for a slot, start, result, and perhaps again.

use std::time::Duration;

use stoker_model::Backoff;
use stoker_model::job::Job;
use stoker_model::names::{GroupName, NodeName};
use stoker_model::protocol::{Finding, Outcome, Report, ToNode};
use stoker_plan::{Member, Rendered};

use super::{Lane, Phase, Run};
use crate::layout::{Assignment, TaskId};
use crate::policy::Initiator;
use crate::records::{AttemptKey, Record, TaskRecord, TaskState, Verdict};
use crate::{Now, World, abilities, bounded};

/// How long a task waits for its node to come back.
pub const OFFLINE_LIMIT: Duration = Duration::from_secs(5 * 60);

const RETRIES: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(30) };

pub(crate) fn result_of(report: Report, now: Now) -> TaskRecord {
    TaskRecord {
        state: match report.outcome {
            Outcome::Changed => TaskState::Changed,
            Outcome::Failed => TaskState::Failed,
            Outcome::Cancelled => TaskState::Cancelled,
            Outcome::Interrupted => TaskState::Interrupted,
        },
        message: bounded(report.message),
        exit_status: report.exit_status,
        signal: report.signal,
        tail: bounded(report.tail),
        outputs: report.outputs,
        ended_at: Some(now.wall),
        ..TaskRecord::default()
    }
}

fn ending(state: TaskState, message: impl Into<String>) -> TaskRecord {
    TaskRecord { state, message: message.into(), ..TaskRecord::default() }
}

impl Run {
    /// The first step that this one waits for and that has not finished.
    pub(crate) fn blocker(&self, step: usize) -> Option<usize> {
        self.layout.stages[step].waits_for.iter().copied().find(|earlier| self.steps[*earlier].open > 0)
    }

    fn current(&self, node: &NodeName) -> Option<TaskId> {
        self.lanes.get(node)?.tasks.front().copied()
    }

    /// The attempt that the task is in, or that it would start next.
    fn key(&self, id: TaskId) -> AttemptKey {
        let record = &self.task(id).record;
        let number = record.attempts + u32::from(record.state != TaskState::Running);
        AttemptKey { node: self.node(id).clone(), run: self.record.id.clone(), step: id.step as u32, number }
    }

    fn task_of(&self, key: &AttemptKey) -> Option<TaskId> {
        self.current(&key.node).filter(|id| self.key(*id) == *key)
    }

    pub(crate) fn is_running(&self, key: &AttemptKey) -> bool {
        self.task_of(key).is_some_and(|id| self.task(id).record.state == TaskState::Running)
    }

    pub(crate) fn has_sent(&self, node: &NodeName, digest: &str) -> bool {
        let Some(Phase::Running(work, _)) = self.current(node).map(|id| &self.task(id).phase) else { return false };
        work.job.work.step().is_some_and(|step| step.blobs().any(|(_, blob)| blob.digest == digest))
    }

    pub(crate) fn is_resuming(&self, node: &NodeName) -> bool {
        self.current(node).is_some_and(|id| matches!(self.task(id).phase, Phase::Resuming))
    }

    /// Goes on with [`Self::take_rendered`]: at once if the rehearsal has rendered the task, and otherwise later.
    pub(crate) fn render(&mut self, id: TaskId, world: &mut World) {
        match self.layout.target(id).rendered.clone() {
            Some(rendered) => self.take_rendered(id, Ok(&rendered), world),
            None => self.rendering.tasks.entry(id.step).or_default().push(id.target),
        }
    }

    pub(crate) fn take_rendered(&mut self, id: TaskId, rendered: Result<&Rendered, String>, world: &mut World) {
        let is_resuming = matches!(self.task(id).phase, Phase::Resuming);
        match rendered.and_then(|rendered| self.make_work(id, rendered, world)) {
            Ok(Some(work)) if is_resuming => {
                self.task_mut(id).phase = Phase::Running(work, String::new());
                self.dispatch(id, world);
            }
            _ if is_resuming => {
                let message = "the restarted controller renders this step differently";
                self.end_task(id, ending(TaskState::Interrupted, message), world);
            }
            Err(message) => self.end_task(id, ending(TaskState::Failed, message), world),
            Ok(None) => self.end_task(id, ending(TaskState::Skipped, ""), world),
            Ok(Some(work)) => {
                self.task_mut(id).phase = Phase::Inspecting(work);
                self.lanes.entry(self.node(id).clone()).or_default().ready_since = world.now.steady;
                self.dispatch(id, world);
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
            self.layout.stages[id.step].meant_for.clone_from(&rendered.meant_for);
            self.guard_removal(id, world)?;
        }
        let work = self.layout.work(id, rendered, self.placement(id, world))?;
        self.layout.settle_claims(id, work.as_ref(), world)?;
        Ok(work.map(Box::new))
    }

    /// Has the node's next task inspected, if nothing stands in its way.
    pub(crate) fn advance(&mut self, node: &NodeName, world: &mut World) {
        let Some(id) = self.current(node) else { return };
        let is_ready = self.rendering.rehearsal.is_none() && self.blocker(id.step).is_none();
        if !is_ready || !matches!(self.task(id).phase, Phase::Idle) {
            return;
        }
        if self.record.removed.contains(node) {
            return self.end_task(id, ending(TaskState::Skipped, "the node was removed"), world);
        }
        if self.lanes.get(node).is_some_and(|lane| lane.missed)
            || (self.skips_offline(id) && world.fleet.is_unreachable(node, world.now))
        {
            return self.miss(id, world);
        }
        if self.would_take_back_lost_run(id) {
            let outputs = self.placement(id, world).map(|placement| placement.outputs.clone()).unwrap_or_default();
            let message =
                "the node has had a later run than the restored controller knows, so the step is left as it is";
            return self.end_task(
                id,
                TaskRecord { uses_last_result: true, outputs, ..ending(TaskState::Skipped, message) },
                world,
            );
        }
        self.task_mut(id).phase = Phase::Rendering;
        self.render(id, world);
    }

    /// After a restore, the last good revision may be older than what a node was running. An automatic rollback then
    /// takes back only what the failed run has done there.
    fn would_take_back_lost_run(&self, id: TaskId) -> bool {
        let started = self.record.inputs.ahead.get(self.node(id));
        self.policy.initiator == Initiator::RollbackAfterFailure
            && started.is_some_and(|steps| !steps.contains(&self.layout.stages[id.step].id))
    }

    /// Whether the task does not wait for a node that is offline. A deployment still waits for one that it has
    /// changed, since that change may be why the node is gone.
    pub(crate) fn skips_offline(&self, id: TaskId) -> bool {
        let touched = self.lanes.get(self.node(id)).is_some_and(|lane| lane.touched);
        self.never_waits(id) || (self.record.skip_offline && !touched)
    }

    fn never_waits(&self, id: TaskId) -> bool {
        self.layout.stages[id.step].is_removal || !self.policy.waits_for_offline_nodes
    }

    fn miss(&mut self, id: TaskId, world: &mut World) {
        let node = self.node(id).clone();
        let lane = self.lanes.entry(node.clone()).or_default();
        lane.missed = true;
        let message = match self.record.subject.stack() {
            _ if lane.failed => "an earlier step has failed on the node",
            _ if world.fleet.is_online(&node) => "the node has missed an earlier step, and catches up later",
            Some(_) => "the node is offline, and catches up when it returns",
            None => "the node is offline",
        };
        self.mark_pending_removal(id, world);
        // Otherwise a database that is out of reach for a moment would be taken out of its clients' settings by an automatic run.
        let declared = &self.layout.stages[id.step].outputs;
        let last = self.placement(id, world).filter(|placement| {
            self.policy.is_automatic()
                && placement.succeeded
                && declared.iter().all(|output| placement.outputs.contains_key(&output.name))
        });
        let uses_last_result = last.is_some();
        let outputs = last.map(|placement| placement.outputs.clone()).unwrap_or_default();
        self.end_task(
            id,
            TaskRecord { missed: true, uses_last_result, outputs, ..ending(TaskState::Skipped, message) },
            world,
        );
    }

    /// In an automatic run, a newcomer fails by itself, unless the others may be counting on its outputs. So does a
    /// replaced node, which is likely to be broken.
    fn fails_alone(&self, id: TaskId, world: &World) -> bool {
        let stage = &self.layout.stages[id.step];
        let is_new = self.stack(world).is_some_and(|stack| stack.record.reconcile.newcomers.contains(self.node(id)));
        let mut rest = self
            .layout
            .lanes
            .get(self.node(id))
            .into_iter()
            .flatten()
            .filter(|task| task.step >= id.step)
            .map(|task| &self.layout.stages[task.step]);
        stage.only_stops
            || (self.policy.is_automatic() && is_new && rest.all(|stage| stage.is_elastic || stage.outputs.is_empty()))
    }

    /// Tells the node what the task's phase asks of it. Saying it twice does no harm.
    pub(crate) fn dispatch(&self, id: TaskId, world: &mut World) {
        let attempt = self.key(id).attempt();
        if !world.fleet.is_online(self.node(id)) {
            return;
        }
        let generation = self.stack(world).map_or(0, |stack| stack.record.generation);
        let job = |assignment: &Assignment, digest| {
            Box::new(Job { generation, digest, allow_removal: self.record.allow_removal, ..assignment.job.clone() })
        };
        let message = match &self.task(id).phase {
            Phase::Running(..) | Phase::Resuming if self.is_stopping() => ToNode::Cancel(attempt),
            Phase::Idle | Phase::Resting(_) | Phase::Rendering | Phase::Resuming | Phase::Held(_) => return,
            Phase::Inspecting(work) => ToNode::Inspect(attempt, job(work, String::new())),
            Phase::Running(work, _) => ToNode::Start(attempt, job(work, self.task(id).record.job_digest.clone())),
        };
        world.send(self.node(id), message);
    }

    pub(crate) fn node_connected(&mut self, node: &NodeName, world: &mut World) {
        if let Some(id) = self.current(node) {
            self.set_waiting_reason(&self.key(id), String::new());
            self.dispatch(id, world);
        }
    }

    /// Its other tasks are skipped as their turns come, so that no step finishes before those that it needs.
    pub(crate) fn node_removed(&mut self, node: &NodeName, world: &mut World) {
        if !self.lanes.contains_key(node) {
            return;
        }
        self.record.removed.insert(node.clone());
        world.store(Record::Run(self.record.clone()));
        if let Some(group) = self.emptied_group(node) {
            let message = format!("the group {group} has lost its last member: {node} was removed");
            self.halt(Verdict::Failed, message, world);
        }
        let Some(id) = self.current(node) else { return };
        if self.task(id).record.state == TaskState::Running {
            let message = "the node was removed, and how its attempt ended is not known";
            self.end_task(id, ending(TaskState::Interrupted, message), world);
        } else {
            self.task_mut(id).phase = Phase::Idle;
            self.woken.push_back(node.clone());
        }
    }

    /// A group that must have a member, and whose last one the removed node was.
    fn emptied_group(&self, node: &NodeName) -> Option<&GroupName> {
        let mut groups = self.plan.groups.iter().zip(self.record.members.iter().flatten());
        let is_emptied = |members: &[Member]| {
            members.iter().all(|member| self.record.removed.contains(&member.name))
                && members.iter().any(|member| member.name == *node)
        };
        groups.find(|(rule, members)| !rule.optional && is_emptied(members)).map(|(rule, _)| &rule.name)
    }

    /// After a restart: the attempts that were running are rendered again, to be sent again.
    pub(crate) fn resume_tasks(&mut self, world: &mut World) {
        for id in self.current_tasks() {
            if self.task(id).record.state == TaskState::Running {
                self.mark_disruption(id, self.task(id).record.disrupts, world);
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
            && let Err(message) = abilities::check(&work.job, &node.record.facts)
        {
            self.end_task(id, ending(TaskState::Failed, message), world);
        } else if finding.unchanged {
            // If an earlier attempt left the node so, the task did change it.
            let state = if self.task(id).record.attempts > 0 { TaskState::Changed } else { TaskState::Unchanged };
            self.end_task(id, TaskRecord { outputs: finding.outputs, ..ending(state, "") }, world);
        } else if finding.only_drift && self.leaves_drift(id, world) {
            self.task_mut(id).phase = Phase::Idle;
            self.end_task(
                id,
                TaskRecord {
                    outputs: finding.outputs,
                    ..ending(TaskState::Unchanged, "it has drifted; a deploy would repair that")
                },
                world,
            );
        } else {
            self.request_slot(id, &finding, world);
        }
    }

    /// A run for another purpose that nobody asked for does not repair drift, unless the stack asks for repairs.
    fn leaves_drift(&self, id: TaskId, world: &World) -> bool {
        let node = self.node(id);
        self.policy.is_automatic()
            // Services that Stoker has stopped itself have not drifted.
            && !self.placement(id, world).is_some_and(|placement| placement.stopped || placement.kept)
            && !self.plan.repairs_drift
            && !self.stack(world).is_some_and(|stack| stack.record.behind.contains(node))
    }

    /// Starts a task that has been inspected. `admitted` says that it has a slot in the batch.
    pub(crate) fn start_attempt(&mut self, id: TaskId, disrupts: bool, admitted: bool, world: &mut World) {
        let key = self.key(id);
        let (Phase::Inspecting(work) | Phase::Held(work)) =
            std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle)
        else {
            return;
        };
        self.place(id, &work, None, world);
        self.mark_disruption(id, disrupts, world);
        self.lanes.entry(key.node.clone()).or_default().touched = true;
        let job_digest = work.digest();
        let task = self.task_mut(id);
        task.phase = Phase::Running(work, String::new());
        let started_at = task.record.started_at.or(Some(world.now.wall));
        let admitted = admitted || task.record.admitted;
        task.record = TaskRecord {
            state: TaskState::Running,
            attempts: key.number,
            started_at,
            job_digest,
            disrupts,
            admitted,
            ..TaskRecord::default()
        };
        self.store_task(id, world);

        let stage = &self.layout.stages[id.step];
        let withheld = stage.outputs.iter().any(|output| output.secret);
        world.store(Record::Attempt { key: key.clone(), step_name: stage.title.clone(), withheld });
        world.open.insert(key, crate::OpenAttempt { log_length: 0, received: 0, withheld });
        self.dispatch(id, world);
    }

    pub(crate) fn set_waiting_reason(&mut self, key: &AttemptKey, reason: String) {
        if let Some(Phase::Running(_, known)) = self.task_of(key).map(|id| &mut self.task_mut(id).phase) {
            *known = bounded(reason);
        }
    }

    /// Whether a result that names this digest is of another job than the one that the attempt has.
    pub(crate) fn is_of_another_job(&self, key: &AttemptKey, digest: &str) -> bool {
        let Some(id) = self.task_of(key) else { return false };
        let started = &self.task(id).record.job_digest;
        !digest.is_empty() && !started.is_empty() && digest != started
    }

    pub(crate) fn attempt_ended(&mut self, key: &AttemptKey, mut result: TaskRecord, world: &mut World) {
        let Some(id) = self.task_of(key) else { return };
        let Phase::Running(work, _) = &self.task(id).phase else { return };
        if result.state == TaskState::Cancelled && !self.is_stopping() {
            // Nobody asked for that, so it must not pass for a task that had its turn.
            result.state = TaskState::Interrupted;
        }
        if result.state.failed() && key.number <= work.retries && self.record.verdict.is_none() {
            let pause = RETRIES.delay(key.number - 1);
            let interrupted = result.state == TaskState::Interrupted;
            self.record_result(
                id,
                TaskRecord { state: TaskState::Waiting, interrupted, ended_at: None, ..result },
                world,
            );
            self.task_mut(id).phase = Phase::Resting(world.now.steady + pause);
        } else {
            self.end_task(id, result, world);
        }
    }

    pub(crate) fn fire_task_timers(&mut self, world: &mut World) {
        let now = world.now.steady;
        let has_timer = |(node, lane): &(&NodeName, &Lane)| {
            lane.tasks.front().is_some_and(|id| match self.task(*id).phase {
                Phase::Idle | Phase::Rendering | Phase::Resuming => false,
                Phase::Resting(_) => true,
                _ => !world.fleet.is_online(node),
            })
        };
        for node in self.lanes.iter().filter(has_timer).map(|(node, _)| node.clone()).collect::<Vec<_>>() {
            let Some(id) = self.current(&node) else { continue };
            let offline_since = world.fleet.node(&node).map_or(Some(Duration::ZERO), |node| node.offline_since);
            let ready_since = self.lanes.get(&node).map_or(now, |lane| lane.ready_since);
            let offline_for = offline_since.map(|since| now.saturating_sub(since.max(ready_since))).unwrap_or_default();
            // A server can take longer than the usual limit to boot.
            let rebooting = match &self.task(id).phase {
                Phase::Running(work, _) if work.job.reboot => Some(work.job.timeout),
                _ => None,
            };
            let limit = OFFLINE_LIMIT.max(rebooting.unwrap_or_default());
            let gone_for_now = offline_for >= world.fleet.redial();
            let gone = || format!("{node} has been offline for {}", humantime::format_duration(limit));
            let unknown =
                "how its attempt ended is not known; if that is still running when the node returns, it is stopped";
            match self.task(id).phase {
                Phase::Resting(until) if until <= now => {
                    self.task_mut(id).phase = Phase::Idle;
                    self.woken.push_back(node);
                }
                Phase::Inspecting(_) | Phase::Held(_)
                    if self.skips_offline(id) && world.fleet.is_unreachable(&node, world.now) =>
                {
                    self.miss(id, world)
                }
                Phase::Inspecting(_) | Phase::Held(_) if offline_for >= limit => {
                    self.end_task(id, ending(TaskState::Failed, gone()), world)
                }
                Phase::Running(..) if self.is_stopping() && gone_for_now => {
                    self.end_task(
                        id,
                        ending(TaskState::Interrupted, format!("{node} is offline, and {unknown}")),
                        world,
                    );
                }
                Phase::Running(..) if self.never_waits(id) && gone_for_now && rebooting.is_none() => {
                    self.miss(id, world)
                }
                Phase::Running(..) if offline_for >= limit => {
                    self.end_task(id, ending(TaskState::Interrupted, format!("{}, and {unknown}", gone())), world)
                }
                _ => {}
            }
        }
    }

    /// Ends a task that the run will not get to. One that waited for a retry ends as its last attempt did.
    pub(crate) fn drop_waiting(&mut self, id: TaskId, world: &mut World) {
        let record = self.task(id).record.clone();
        let result = if record.attempts > 0 {
            TaskRecord { state: if record.interrupted { TaskState::Interrupted } else { TaskState::Failed }, ..record }
        } else {
            ending(TaskState::Cancelled, "not started")
        };
        self.end_task(id, result, world);
    }

    fn end_task(&mut self, id: TaskId, mut result: TaskRecord, world: &mut World) {
        let node = self.node(id).clone();
        let phase = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle);
        if result.state.succeeded()
            && let Phase::Inspecting(work) | Phase::Running(work, _) = &phase
        {
            self.place(id, work, Some(&result.outputs), world);
        }
        if result.state.failed() && self.fails_alone(id, world) {
            let lane = self.lanes.entry(node.clone()).or_default();
            result.missed = true;
            lane.missed = true;
            lane.failed = !self.layout.stages[id.step].only_stops;
        }
        result.absent = self.layout.target(id).absent;
        if result.absent && result.state == TaskState::Unchanged {
            result.state = TaskState::Skipped;
        }
        self.record_result(id, TaskRecord { ended_at: Some(world.now.wall), ..result }, world);
        let stage = &self.layout.stages[id.step];
        let record = &self.task(id).record;
        let failed = record.state.failed() && !record.missed;
        let tolerated = stage.rollout.max_failures.of(stage.targets.len());
        if record.admitted && record.state.succeeded() {
            self.task_mut(id).phase = Phase::Resting(world.now.steady + stage.rollout.pause);
        }

        let lane = self.lanes.entry(node.clone()).or_default();
        if let Some(position) = lane.tasks.iter().position(|task| *task == id) {
            lane.tasks.remove(position);
        }
        self.woken.push_back(node.clone());
        self.steps[id.step].failures += usize::from(failed);
        if self.steps[id.step].open == 1 {
            self.keep_secret_outputs(id.step, world);
        }
        self.close_one(id.step, world);
        if failed && (self.steps[id.step].failures > tolerated || self.is_canary(id)) {
            self.halt(Verdict::Failed, format!("the step {} failed on {node}", self.record.steps[id.step]), world);
        }
    }

    /// Stores how an attempt, or a task without one, has ended.
    fn record_result(&mut self, id: TaskId, result: TaskRecord, world: &mut World) {
        if !result.state.succeeded() {
            self.place_secret_outputs(id, &result.outputs, world);
        }
        let record = &mut self.task_mut(id).record;
        let was_running = record.state == TaskState::Running;
        *record = TaskRecord {
            attempts: record.attempts,
            started_at: record.started_at,
            admitted: record.admitted,
            ..result
        };
        self.store_task(id, world);
        self.mark_disruption(id, false, world);
        self.node_changed(id, was_running);
    }

    fn store_task(&self, id: TaskId, world: &mut World) {
        world.store(Record::Task {
            run: self.record.id.clone(),
            step: id.step as u32,
            node: self.node(id).clone(),
            task: self.task(id).record.clone(),
        });
    }
}
