//! The rows of `runs`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::job::ServiceAction;
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName};
use stoker_plan::{Members, SharedOutputs};
use stoker_scheduler::records::{
    Cause, CommandLine, Limit, Membership, Removal, RunInputs, RunRecord, ServiceStep, StepsByNode, Subject, Verdict,
};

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
    #[serde(default, with = "nested", skip_serializing_if = "Vec::is_empty")]
    service_steps: Vec<ServiceStep>,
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
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    shared: SharedOutputs,
    #[serde(default, with = "nested", skip_serializing_if = "Option::is_none")]
    limit: Option<Limit>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    rerun: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    canary_steps: StepsByNode,
}

stored_as!(Limit, LimitRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Limit", rename_all = "snake_case")]
enum LimitRow {
    Nodes(BTreeSet<NodeName>),
    Canaries(BTreeSet<NodeName>),
}

stored_as!(ServiceStep, ServiceStepRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "ServiceStep")]
struct ServiceStepRow {
    id: String,
    name: String,
    #[serde(with = "ServiceActionRow")]
    action: ServiceAction,
    nodes: Vec<NodeName>,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "ServiceAction", rename_all = "snake_case")]
enum ServiceActionRow {
    Restart,
    Stop,
    Start,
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
    Command(#[serde(with = "CommandLineRow")] CommandLine),
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "CommandLine")]
struct CommandLineRow {
    select: Labels,
    arguments: Vec<String>,
    timeout: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    batch: Option<u32>,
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
    Promote { roll_back: bool },
    SharedOutputs,
    Restart,
    Drain { by_operator: bool },
    Resume { catches_up: bool },
    Job,
}

stored_as!(Verdict, VerdictRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Verdict", rename_all = "snake_case")]
enum VerdictRow {
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    AwaitingPromotion,
}
