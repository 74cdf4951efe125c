//! The rows of `tasks`, and the `result` of an attempt, which has the same form.

use serde::{Deserialize, Serialize};
use stoker_model::protocol::Outputs;
use stoker_scheduler::records::{Skip, StepRef, TaskRecord, TaskReport, TaskState};

use super::nested;

converted_to!(TaskRecord, TaskRow);

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct TaskRow {
    state: State,
    #[serde(skip_serializing_if = "is_default")]
    attempts: u32,
    #[serde(skip_serializing_if = "is_default")]
    message: String,
    #[serde(skip_serializing_if = "is_default")]
    exit_status: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    signal: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    tail: String,
    #[serde(skip_serializing_if = "is_default")]
    outputs: Outputs,
    /// With `waiting`: its last attempt was interrupted.
    #[serde(skip_serializing_if = "is_default")]
    interrupted: bool,
    #[serde(skip_serializing_if = "is_default")]
    absent: bool,
    /// The run goes on without its node.
    #[serde(skip_serializing_if = "is_default")]
    missed: bool,
    /// With `skipped`: an earlier success counts in its place.
    #[serde(skip_serializing_if = "is_default")]
    stands: bool,
    /// With `skipped`: it waits for promotion.
    #[serde(skip_serializing_if = "is_default")]
    deferred: bool,
    /// These two are for `running`.
    #[serde(skip_serializing_if = "is_default")]
    disrupts: bool,
    #[serde(skip_serializing_if = "is_default")]
    job_digest: String,
    /// It has had a slot.
    #[serde(skip_serializing_if = "is_default")]
    admitted: bool,
    #[serde(with = "nested", skip_serializing_if = "Vec::is_empty")]
    neighbours: Vec<StepRef>,
    #[serde(skip_serializing_if = "is_default")]
    started_at: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    ended_at: Option<i64>,
}

/// A run has thousands of rows, and most of their fields say nothing.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    Waiting,
    Running,
    Changed,
    Unchanged,
    Skipped,
    Failed,
    Interrupted,
    Cancelled,
}

impl From<TaskRecord> for TaskRow {
    fn from(task: TaskRecord) -> Self {
        let TaskRecord { state, report, attempts, has_had_slot, neighbours, is_absent, started_at, ended_at } = task;
        let TaskReport { message, exit_status, signal, tail, outputs } = report;
        let row = Self {
            attempts,
            message,
            exit_status,
            signal,
            tail,
            outputs,
            absent: is_absent,
            missed: state.is_missed(),
            admitted: has_had_slot,
            neighbours,
            started_at,
            ended_at,
            ..Self::default()
        };
        match state {
            TaskState::Waiting => row,
            TaskState::Retrying { was_interrupted } => Self { interrupted: was_interrupted, ..row },
            TaskState::Running { job_digest, disrupts } => Self { state: State::Running, job_digest, disrupts, ..row },
            TaskState::Changed => Self { state: State::Changed, ..row },
            TaskState::Unchanged => Self { state: State::Unchanged, ..row },
            TaskState::Skipped(Skip::NothingToDo | Skip::Missed) => Self { state: State::Skipped, ..row },
            TaskState::Skipped(Skip::MissedAfterSuccess | Skip::NewerOnNode) => {
                Self { state: State::Skipped, stands: true, ..row }
            }
            TaskState::Skipped(Skip::Deferred { has_succeeded }) => {
                Self { state: State::Skipped, stands: has_succeeded, deferred: true, ..row }
            }
            TaskState::Failed { .. } => Self { state: State::Failed, ..row },
            TaskState::Interrupted { .. } => Self { state: State::Interrupted, ..row },
            TaskState::Cancelled => Self { state: State::Cancelled, ..row },
        }
    }
}

impl From<TaskRow> for TaskRecord {
    fn from(row: TaskRow) -> Self {
        let state = match row.state {
            State::Waiting if row.attempts == 0 => TaskState::Waiting,
            State::Waiting => TaskState::Retrying { was_interrupted: row.interrupted },
            State::Running => TaskState::Running { job_digest: row.job_digest, disrupts: row.disrupts },
            State::Changed => TaskState::Changed,
            State::Unchanged => TaskState::Unchanged,
            State::Skipped => TaskState::Skipped(match (row.missed, row.stands) {
                (_, has_succeeded) if row.deferred => Skip::Deferred { has_succeeded },
                (false, false) => Skip::NothingToDo,
                (true, false) => Skip::Missed,
                (true, true) => Skip::MissedAfterSuccess,
                (false, true) => Skip::NewerOnNode,
            }),
            State::Failed => TaskState::Failed { alone: row.missed },
            State::Interrupted => TaskState::Interrupted { alone: row.missed },
            State::Cancelled => TaskState::Cancelled,
        };
        let report = TaskReport {
            message: row.message,
            exit_status: row.exit_status,
            signal: row.signal,
            tail: row.tail,
            outputs: row.outputs,
        };
        Self {
            state,
            report,
            attempts: row.attempts,
            has_had_slot: row.admitted,
            neighbours: row.neighbours,
            is_absent: row.absent,
            started_at: row.started_at,
            ended_at: row.ended_at,
        }
    }
}
