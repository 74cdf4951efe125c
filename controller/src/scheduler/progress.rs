//! How a task goes from waiting to its end: render, inspect, start, result, and perhaps again.

use std::time::Duration;

use stoker_proto::file::Form;
use stoker_proto::to_agent::Message;
use stoker_proto::{Assignment, Finding, Job, Outcome, Report, job};

use super::records::{AttemptKey, Record, TaskRecord, TaskState, Verdict};
use super::run::{Phase, Run, TaskId, Work};
use super::{Now, World};
use crate::names::NodeName;

/// How long a task waits for its node to come back.
pub const OFFLINE_LIMIT: Duration = Duration::from_secs(5 * 60);

/// How long a cancelled run waits for an offline node to say how its attempt ended. An agent dials within this.
const CANCEL_PATIENCE: Duration = Duration::from_secs(8);

/// The pause before a retry doubles from the first to the second.
const RETRY_PAUSES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

/// A node's words are kept up to this many bytes.
const MAX_TEXT: usize = 16 << 10;

fn bounded(mut text: String) -> String {
    text.truncate(text.floor_char_boundary(MAX_TEXT));
    text
}

pub(super) fn result_of(report: Report, now: Now) -> TaskRecord {
    TaskRecord {
        state: match report.outcome() {
            Outcome::Changed => TaskState::Changed,
            Outcome::Failed => TaskState::Failed,
            Outcome::Cancelled => TaskState::Cancelled,
            Outcome::Interrupted | Outcome::Unspecified => TaskState::Interrupted,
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
    /// The first step that this one waits for and that is not through.
    pub(super) fn blocker(&self, step: usize) -> Option<usize> {
        self.plan.steps[step].waits_for.iter().copied().find(|earlier| self.steps[*earlier].open > 0)
    }

    fn current(&self, node: &NodeName) -> Option<TaskId> {
        self.lanes.get(node)?.tasks.front().copied()
    }

    /// The attempt that the task is in, or that it would start next.
    fn key(&self, id: TaskId) -> AttemptKey {
        let task = self.task(id);
        let number = task.record.attempts + u32::from(task.record.state != TaskState::Running);
        AttemptKey { node: task.member.name.clone(), run: self.record.id.clone(), step: id.step as u32, number }
    }

    fn task_of(&self, key: &AttemptKey) -> Option<TaskId> {
        self.current(&key.node).filter(|id| self.key(*id) == *key)
    }

    pub(super) fn is_running(&self, key: &AttemptKey) -> bool {
        self.task_of(key).is_some_and(|id| self.task(id).record.state == TaskState::Running)
    }

    pub(super) fn has_sent(&self, node: &NodeName, digest: &str) -> bool {
        let Some(Phase::Running(work, _)) = self.current(node).map(|id| &self.task(id).phase) else { return false };
        let Some(job::Work::Apply(step)) = &work.job.work else { return false };
        step.files.iter().any(|file| matches!(&file.form, Some(Form::Blob(blob)) if blob.digest == digest))
    }

    /// Gives `None` for a task that is skipped.
    fn render_task(&self, id: TaskId) -> Result<Option<Box<Work>>, String> {
        let render = self.render.as_ref().ok_or("the groups are not full")?;
        let rendered = render.step(id.step, &self.task(id).member).map_err(|problem| problem.to_string())?;
        if rendered.incomplete {
            return Err("the step reads a step that it did not wait for".into());
        }
        let job = |work| Job {
            stack: self.record.subject.stack().map(ToString::to_string).unwrap_or_default(),
            step: self.plan.steps[id.step].name.to_string(),
            timeout_ms: rendered.timeout.as_millis() as u64,
            settle_ms: rendered.settle.as_millis() as u64,
            work: Some(work),
        };
        Ok(rendered.work.map(|work| Box::new(Work { job: job(work), retries: rendered.retries })))
    }

    /// Has the node's next task inspected, if nothing stands in its way.
    pub(super) fn advance(&mut self, node: &NodeName, world: &mut World) {
        let Some(id) = self.current(node) else { return };
        if !matches!(self.task(id).phase, Phase::Idle) || self.blocker(id.step).is_some() {
            return;
        }
        match self.render_task(id) {
            Err(message) => self.end_task(id, ending(TaskState::Failed, message), world),
            Ok(None) => self.end_task(id, ending(TaskState::Skipped, ""), world),
            Ok(Some(work)) => {
                self.task_mut(id).phase = Phase::Inspecting(work);
                self.lanes.entry(node.clone()).or_default().ready_since = Some(world.now.steady);
                self.remind(id, world);
            }
        }
    }

    /// Tells the node what the task's phase asks of it. Saying it twice does no harm.
    pub(super) fn remind(&self, id: TaskId, world: &mut World) {
        let (task, attempt) = (self.task(id), self.key(id).attempt());
        if !world.fleet.is_online(&task.member.name) {
            return;
        }
        let assignment = |work: &Work| Assignment { attempt: Some(attempt.clone()), job: Some(work.job.clone()) };
        let message = match &task.phase {
            Phase::Idle | Phase::Resting(_) => return,
            Phase::Inspecting(work) => Message::Inspect(assignment(work)),
            Phase::Running(..) if self.is_stopping() => Message::Cancel(attempt),
            Phase::Running(work, _) => Message::Start(assignment(work)),
        };
        world.send(&task.member.name, message);
    }

    pub(super) fn node_connected(&mut self, node: &NodeName, world: &mut World) {
        if let Some(id) = self.current(node) {
            self.held_up(&self.key(id), String::new());
            self.remind(id, world);
        }
    }

    /// After a restart: the attempts that were running are rendered again, to be sent again.
    pub(super) fn resume_tasks(&mut self, world: &mut World) {
        for id in self.lanes.values().filter_map(|lane| lane.tasks.front().copied()).collect::<Vec<_>>() {
            if self.task(id).record.state == TaskState::Running {
                match self.render_task(id) {
                    Ok(Some(work)) => self.task_mut(id).phase = Phase::Running(work, String::new()),
                    _ => self.end_task(
                        id,
                        ending(TaskState::Interrupted, "the restarted controller renders this step differently"),
                        world,
                    ),
                }
            }
        }
    }

    pub(super) fn found(&mut self, key: &AttemptKey, finding: Finding, world: &mut World) {
        let Some(id) = self.task_of(key).filter(|id| matches!(self.task(*id).phase, Phase::Inspecting(_))) else {
            return;
        };
        if finding.unchanged {
            // If an earlier attempt left the node so, the task did change it.
            let state = if self.task(id).record.attempts > 0 { TaskState::Changed } else { TaskState::Unchanged };
            self.end_task(id, TaskRecord { outputs: finding.outputs, ..ending(state, "") }, world);
        } else {
            self.start_attempt(id, world);
        }
    }

    fn start_attempt(&mut self, id: TaskId, world: &mut World) {
        let key = self.key(id);
        let task = self.task_mut(id);
        let Phase::Inspecting(work) = std::mem::replace(&mut task.phase, Phase::Idle) else { return };
        task.phase = Phase::Running(work, String::new());
        let started_at = task.record.started_at.or(Some(world.now.wall));
        task.record =
            TaskRecord { state: TaskState::Running, attempts: key.number, started_at, ..TaskRecord::default() };
        self.store_task(id, world);
        world.open.insert(key.clone(), 0);
        world.store(Record::Attempt { key, step_name: self.record.steps[id.step].clone() });
        self.remind(id, world);
    }

    pub(super) fn held_up(&mut self, key: &AttemptKey, reason: String) {
        if let Some(Phase::Running(_, known)) = self.task_of(key).map(|id| &mut self.task_mut(id).phase) {
            *known = bounded(reason);
        }
    }

    pub(super) fn attempt_ended(&mut self, key: &AttemptKey, mut result: TaskRecord, world: &mut World) {
        let Some(id) = self.task_of(key) else { return };
        let Phase::Running(work, _) = &self.task(id).phase else { return };
        if result.state == TaskState::Cancelled && !self.is_stopping() {
            // Nobody asked for that, so it must not pass for a task that had its turn.
            result.state = TaskState::Interrupted;
        }
        if result.state.failed() && key.number <= work.retries && self.record.verdict.is_none() {
            let pause = RETRY_PAUSES.0.saturating_mul(2_u32.saturating_pow(key.number - 1)).min(RETRY_PAUSES.1);
            let task = self.task_mut(id);
            task.phase = Phase::Resting(world.now.steady + pause);
            task.record = TaskRecord {
                state: TaskState::Waiting,
                attempts: key.number,
                started_at: task.record.started_at,
                ended_at: None,
                ..result
            };
            self.store_task(id, world);
        } else {
            self.end_task(id, result, world);
        }
    }

    pub(super) fn fire_task_timers(&mut self, world: &mut World) {
        let now = world.now.steady;
        for node in self.lanes.keys().cloned().collect::<Vec<_>>() {
            let Some(id) = self.current(&node) else { continue };
            let offline_since = world.fleet.node(&node).map_or(Some(Duration::ZERO), |node| node.offline_since);
            let ready_since = self.lanes.get(&node).and_then(|lane| lane.ready_since).unwrap_or_default();
            let away = offline_since.map(|since| now.saturating_sub(since.max(ready_since))).unwrap_or_default();
            let gone = || format!("{node} has been offline for {}", humantime::format_duration(OFFLINE_LIMIT));
            let unknown =
                "how its attempt ended is not known; if that is still running when the node returns, it is stopped";
            match self.task(id).phase {
                Phase::Resting(until) if until <= now => {
                    self.task_mut(id).phase = Phase::Idle;
                    self.woken.push_back(node);
                }
                Phase::Inspecting(_) if away >= OFFLINE_LIMIT => {
                    self.end_task(id, ending(TaskState::Failed, gone()), world)
                }
                Phase::Running(..) if away >= OFFLINE_LIMIT => {
                    self.end_task(id, ending(TaskState::Interrupted, format!("{}, and {unknown}", gone())), world)
                }
                Phase::Running(..) if self.is_stopping() && away >= CANCEL_PATIENCE => {
                    self.end_task(
                        id,
                        ending(TaskState::Interrupted, format!("{node} is offline, and {unknown}")),
                        world,
                    );
                }
                _ => {}
            }
        }
    }

    /// Ends a task that the run will not get to. One that waited for a retry has failed.
    pub(super) fn drop_waiting(&mut self, id: TaskId, world: &mut World) {
        let record = self.task(id).record.clone();
        let result = if record.attempts > 0 {
            TaskRecord { state: TaskState::Failed, ..record }
        } else {
            ending(TaskState::Cancelled, "not started")
        };
        self.end_task(id, result, world);
    }

    fn end_task(&mut self, id: TaskId, result: TaskRecord, world: &mut World) {
        let task = self.task_mut(id);
        task.phase = Phase::Idle;
        task.record = TaskRecord {
            attempts: task.record.attempts,
            started_at: task.record.started_at,
            ended_at: Some(world.now.wall),
            ..result
        };
        let (node, failed) = (task.member.name.clone(), task.record.state.failed());
        self.store_task(id, world);

        let lane = self.lanes.entry(node.clone()).or_default();
        if let Some(position) = lane.tasks.iter().position(|task| *task == id) {
            lane.tasks.remove(position);
        }
        self.open -= 1;
        self.steps[id.step].open -= 1;
        self.steps[id.step].failures += usize::from(failed);
        if failed && self.steps[id.step].failures > self.plan.steps[id.step].max_failures {
            self.halt(Verdict::Failed, format!("the step {} failed on {node}", self.record.steps[id.step]), world);
        }
        self.woken.push_back(node);
        if self.learn_if_through(id.step) {
            let waiting = self.plan.steps.iter().zip(&self.steps).filter(|(plan, _)| plan.waits_for.contains(&id.step));
            self.woken.extend(waiting.flat_map(|(_, state)| &state.tasks).map(|task| task.member.name.clone()));
        }
    }

    fn store_task(&self, id: TaskId, world: &mut World) {
        let task = self.task(id);
        world.store(Record::Task {
            run: self.record.id.clone(),
            step: id.step as u32,
            node: task.member.name.clone(),
            task: task.record.clone(),
        });
    }
}
