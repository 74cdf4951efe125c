//! A task: one step on one node in one run.

use stoker_model::protocol::{Outcome, Outputs, Report};

use super::placement::StepRef;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskRecord {
    pub state: TaskState,
    /// Of its last attempt, or of its end if it has had none.
    pub report: TaskReport,
    /// How many attempts have been started.
    pub attempts: u32,
    /// One of them has had a slot in the step's batch.
    pub has_had_slot: bool,
    /// In the node's first task that has had an attempt: the other stacks' steps that were healthy there just before.
    pub neighbours: Vec<StepRef>,
    /// It has ended, and the step's condition was false on the node.
    pub is_absent: bool,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum TaskState {
    /// No attempt has been started.
    #[default]
    Waiting,
    Running {
        /// The node gives it back with the result.
        job_digest: String,
        /// The attempt makes the node unavailable.
        disrupts: bool,
    },
    /// Its last attempt has not succeeded, and it waits for the next.
    Retrying {
        was_interrupted: bool,
    },
    Changed,
    Unchanged,
    Skipped(Skip),
    /// One that has failed `alone` does not stop the run, which goes on without its node.
    Failed {
        alone: bool,
    },
    /// How its attempt ended is not known. It counts as a failure.
    Interrupted {
        alone: bool,
    },
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Skip {
    /// The step's condition is false, or the node has been removed.
    NothingToDo,
    /// The node was offline, or had failed by itself. It catches up later.
    Missed,
    /// As [`Self::Missed`], and the step's last success on the node counts in the task's place, with its outputs.
    MissedAfterSuccess,
    /// The node has the step from a run that a restore has lost, or from a revision that awaits promotion. That counts in
    /// the task's place too.
    NewerOnNode,
    /// It would change the node, and waits for promotion. If the step has succeeded there, that counts in its place.
    Deferred { has_succeeded: bool },
}

#[derive(Clone, Default, PartialEq)]
pub struct TaskReport {
    pub message: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    pub tail: String,
    pub outputs: Outputs,
}

/// How a task, or one of its attempts, has ended.
pub struct Ending {
    pub state: TaskState,
    pub report: TaskReport,
}

pub enum TaskEvent {
    AttemptStarted {
        job_digest: String,
        disrupts: bool,
        has_slot: bool,
    },
    /// The attempt has not succeeded, and there will be another.
    AttemptFailed(Ending),
    Ended {
        ending: Ending,
        is_absent: bool,
    },
}

impl TaskRecord {
    /// `now` is the time of day.
    pub fn apply(&mut self, event: TaskEvent, now: i64) {
        match event {
            TaskEvent::AttemptStarted { job_digest, disrupts, has_slot } => {
                self.state = TaskState::Running { job_digest, disrupts };
                self.report = TaskReport::default();
                self.attempts += 1;
                self.has_had_slot |= has_slot;
                self.started_at.get_or_insert(now);
            }
            TaskEvent::AttemptFailed(Ending { state, report }) => {
                self.state = TaskState::Retrying { was_interrupted: matches!(state, TaskState::Interrupted { .. }) };
                self.report = report;
            }
            TaskEvent::Ended { ending: Ending { state, report }, is_absent } => {
                let has_done_nothing = is_absent && state == TaskState::Unchanged;
                self.state = if has_done_nothing { TaskState::Skipped(Skip::NothingToDo) } else { state };
                self.report = report;
                self.is_absent = is_absent;
                self.ended_at = Some(now);
            }
        }
    }

    /// The outputs that later steps read, if the task counts as having succeeded.
    pub fn outputs(&self) -> Option<&Outputs> {
        (self.state.succeeded() || self.state.uses_last_result()).then_some(&self.report.outputs)
    }
}

impl TaskState {
    pub const FAILED: Self = Self::Failed { alone: false };
    pub const INTERRUPTED: Self = Self::Interrupted { alone: false };

    pub fn is_running(&self) -> bool {
        matches!(self, Self::Running { .. })
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self, Self::Waiting | Self::Retrying { .. })
    }

    pub fn is_over(&self) -> bool {
        !self.is_waiting() && !self.is_running()
    }

    pub fn succeeded(&self) -> bool {
        matches!(self, Self::Changed | Self::Unchanged)
    }

    pub fn failed(&self) -> bool {
        matches!(self, Self::Failed { .. } | Self::Interrupted { .. })
    }

    /// Whether the run goes on without the task's node.
    pub fn is_missed(&self) -> bool {
        matches!(
            self,
            Self::Skipped(Skip::Missed | Skip::MissedAfterSuccess)
                | Self::Failed { alone: true }
                | Self::Interrupted { alone: true }
        )
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self, Self::Skipped(Skip::Deferred { .. }))
    }

    fn uses_last_result(&self) -> bool {
        matches!(
            self,
            Self::Skipped(Skip::MissedAfterSuccess | Skip::NewerOnNode | Skip::Deferred { has_succeeded: true })
        )
    }
}

impl Ending {
    pub fn new(state: TaskState, message: impl Into<String>) -> Self {
        Self { state, report: TaskReport { message: message.into(), ..TaskReport::default() } }
    }

    pub fn with_outputs(mut self, outputs: Outputs) -> Self {
        self.report.outputs = outputs;
        self
    }
}

impl From<Report> for Ending {
    fn from(Report { outcome, message, exit_status, signal, tail, outputs, job_digest: _ }: Report) -> Self {
        let state = match outcome {
            Outcome::Changed => TaskState::Changed,
            Outcome::Failed => TaskState::FAILED,
            Outcome::Interrupted => TaskState::INTERRUPTED,
            Outcome::Cancelled => TaskState::Cancelled,
        };
        Self { state, report: TaskReport { message, exit_status, signal, tail, outputs } }
    }
}

/// It shows no output, since one may be secret.
impl std::fmt::Debug for TaskReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TaskReport").field("message", &self.message).finish_non_exhaustive()
    }
}
