//! The rows of `stacks`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName, StepName};
use stoker_plan::{Member, StackOutput};
use stoker_scheduler::records::{ReconcileState, RevisionRecord, StackRecord, StepRef, StepsByNode};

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
    #[serde(rename = "trail")]
    good_revisions: Vec<u32>,
    ids: BTreeMap<StepName, String>,
    #[serde(rename = "steady")]
    allows_automatic_runs: bool,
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
}
