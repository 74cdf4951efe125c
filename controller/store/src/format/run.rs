//! The rows of `runs`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName};
use stoker_plan::Members;
use stoker_scheduler::records::{Cause, Membership, Removal, RunInputs, RunRecord, StepsByNode, Subject, Verdict};

use super::nested;

stored_as!(RunRecord, RunRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "RunRecord")]
struct RunRow {
    id: RunId,
    sequence: i64,
    #[serde(with = "nested")]
    subject: Subject,
    operator: String,
    started_at: i64,
    timeout: Option<Duration>,
    spent: Duration,
    skip_offline: bool,
    #[serde(default)]
    allow_removal: bool,
    what: String,
    steps: Vec<String>,
    ids: Vec<String>,
    #[serde(with = "nested")]
    removals: Vec<Removal>,
    #[serde(default, rename = "seats")]
    membership: Option<Membership>,
    members: Option<Members>,
    removed: BTreeSet<NodeName>,
    #[serde(with = "nested")]
    verdict: Option<Verdict>,
    message: String,
    ended_at: Option<i64>,
    rolled_back_by: Option<RunId>,
    continued_by: Option<RunId>,
    #[serde(rename = "shift", with = "nested")]
    inputs: RunInputs,
    scope: Labels,
}

stored_as!(RunInputs, RunInputsRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "RunInputs")]
struct RunInputsRow {
    #[serde(default)]
    dismissed: BTreeSet<NodeName>,
    #[serde(default)]
    feeds: BTreeMap<FeedName, String>,
    #[serde(default)]
    replacement: Option<(NodeName, NodeName)>,
    #[serde(default)]
    partial: bool,
    #[serde(default)]
    spread: Duration,
    #[serde(default)]
    allowed_losses: StepsByNode,
    #[serde(default)]
    ahead: StepsByNode,
}

stored_as!(Removal, RemovalRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Removal")]
struct RemovalRow {
    id: String,
    name: String,
    nodes: Vec<NodeName>,
    only_stops: bool,
    #[serde(default)]
    keeps: bool,
}

stored_as!(Subject, SubjectRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Subject", rename_all = "snake_case")]
enum SubjectRow {
    Stack {
        name: StackName,
        revision: u32,
        #[serde(with = "nested")]
        cause: Cause,
    },
    Command {
        select: Labels,
        arguments: Vec<String>,
        timeout: Duration,
    },
}

stored_as!(Cause, CauseRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Cause", rename_all = "snake_case")]
enum CauseRow {
    Deploy { roll_back: bool },
    Rollback,
    AutomaticRollback { of: RunId },
    Destroy,
    CatchUp,
    Repair,
    Scale,
    Replace,
    Feed,
}

stored_as!(Verdict, VerdictRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Verdict", rename_all = "snake_case")]
enum VerdictRow {
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
}
