//! The rows of `stacks`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName, StepName};
use stoker_model::protocol::Outputs;
use stoker_plan::{Member, SharedOutputs, StackOutput};
use stoker_scheduler::records::{
    Candidate, Execution, ExecutionState, OncePerRecord, ReconcileState, RevisionRecord, RunRecord, StackRecord,
    StepRef, StepsByNode,
};

use super::nested;

stored_as!(StackRecord, StackRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "StackRecord")]
struct StackRow {
    name: StackName,
    incarnation: RunId,
    #[serde(with = "nested")]
    revisions: BTreeMap<u32, RevisionRecord>,
    generation: i64,
    current: u32,
    #[serde(default, with = "nested", skip_serializing_if = "Option::is_none")]
    candidate: Option<Box<Candidate>>,
    #[serde(default, with = "OncePerRow")]
    once_per: OncePerRecord,
    #[serde(rename = "trail")]
    good_revisions: Vec<u32>,
    ids: BTreeMap<StepName, String>,
    #[serde(rename = "steady")]
    allows_automatic_runs: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_unfinished_rollback: bool,
    last_run: RunId,
    outputs: Option<Vec<StackOutput>>,
    #[serde(default, with = "nested")]
    neighbours: BTreeMap<NodeName, Vec<StepRef>>,
    #[serde(rename = "standing", with = "nested")]
    reconcile: ReconcileState,
    scope: Labels,
}

stored_as!(ReconcileState, ReconcileStateRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "ReconcileState")]
struct ReconcileStateRow {
    #[serde(default)]
    dismissed: BTreeSet<NodeName>,
    #[serde(default)]
    feeds: BTreeMap<FeedName, String>,
    #[serde(default)]
    good_feeds: BTreeMap<FeedName, String>,
    #[serde(default)]
    shared: SharedOutputs,
    #[serde(default)]
    spread: Duration,
    #[serde(default)]
    pauses: BTreeMap<String, String>,
    #[serde(default)]
    stale: Option<String>,
    #[serde(default)]
    unfinished: bool,
    #[serde(default)]
    notices: BTreeSet<String>,
    #[serde(default)]
    allowed_losses: StepsByNode,
    #[serde(default)]
    former_members: Vec<NodeName>,
    #[serde(default)]
    sole_members: BTreeMap<String, Member>,
    #[serde(default)]
    secret_outputs: BTreeMap<String, String>,
    #[serde(default)]
    one_off_secrets: BTreeSet<String>,
    #[serde(default)]
    operator: String,
}

stored_as!(RevisionRecord, RevisionRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "RevisionRecord")]
struct RevisionRow {
    digest: String,
    renamed: BTreeMap<StepName, String>,
    #[serde(default)]
    secrets: Option<String>,
    scope: Labels,
    #[serde(default)]
    is_job: bool,
}

stored_as!(Candidate, CandidateRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Candidate")]
struct CandidateRow {
    #[serde(with = "nested")]
    run: RunRecord,
    canary_steps: StepsByNode,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "OncePerRecord")]
struct OncePerRow(#[serde(with = "nested")] BTreeMap<String, Vec<Execution>>);

stored_as!(Execution, ExecutionRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Execution")]
struct ExecutionRow {
    value: String,
    #[serde(with = "ExecutionStateRow")]
    state: ExecutionState,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "ExecutionState", rename_all = "snake_case")]
enum ExecutionStateRow {
    Started { run: RunId, step: u32, node: NodeName },
    Succeeded(Outputs),
}
