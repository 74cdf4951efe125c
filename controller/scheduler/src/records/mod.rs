//! What the scheduler asks to have stored. The JSON form of these types is the database's format.

mod condition;
mod event;
mod feed;
mod operator;
mod placed_secrets;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::bundle::Bundle;
use stoker_model::facts::Facts;
use stoker_model::names::{FeedName, GroupName, Labels, NodeName, RunId, StackName, StepName, WebhookName};
use stoker_model::protocol::{AttemptId, Outputs};
use stoker_model::step::Claim;
use stoker_plan::feed::Document;
use stoker_plan::{Member, Members, StackOutput};
use stoker_redaction::SecretSet;

pub use self::condition::{Condition, Health};
pub(crate) use self::event::covers;
pub use self::event::{Event, Webhook};
pub use self::feed::Feed;
pub use self::operator::{Operator, Role};
pub use self::placed_secrets::PlacedSecrets;

#[derive(Clone, Debug)]
pub enum Record {
    Token(TokenRecord),
    /// By its digest.
    TokenDropped(String),
    Node(NodeRecord),
    /// Its attempts are from then on those of a former node, and none of them is open.
    NodeRemoved(NodeName),
    Stack(StackRecord),
    Revision {
        stack: StackName,
        number: u32,
        revision: Revision,
    },
    RevisionDropped {
        stack: StackName,
        number: u32,
    },
    Run(RunRecord),
    Task {
        run: RunId,
        step: u32,
        node: NodeName,
        task: TaskRecord,
    },
    /// `None` once the step has left the node.
    Placement {
        stack: StackName,
        node: NodeName,
        step: String,
        placement: Option<Placement>,
    },
    Event(Event),
    /// In each of these, `None` deletes.
    Condition(StackName, NodeName, Option<Condition>),
    Operator(String, Option<Operator>),
    Webhook(WebhookName, Option<Webhook>),
    Feed(FeedName, Option<Feed>),
    /// By its id.
    Secrets(String, Option<Arc<SecretSet>>),
    /// By its digest.
    Document(String, Option<Arc<Document>>),
    /// Stored before the attempt is started. A `withheld` log may hold a secret output, so it is not stored
    /// until that is known.
    Attempt {
        key: AttemptKey,
        step_name: String,
        withheld: bool,
    },
    Log {
        key: AttemptKey,
        offset: u64,
        data: Vec<u8>,
        /// How many of the node's bytes the log stands for with this chunk.
        received: u64,
    },
    /// How an attempt ended, even if its task had been given up by then.
    Ended {
        key: AttemptKey,
        result: TaskRecord,
    },
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct TokenRecord {
    /// Of the secret, which is not kept.
    pub digest: String,
    pub labels: Labels,
    pub uses: Option<u32>,
    pub used: u32,
    pub expires_at: i64,
    pub revoked: bool,
}

impl TokenRecord {
    pub fn id(&self) -> &str {
        self.digest.get(..12).unwrap_or(&self.digest)
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct NodeRecord {
    pub name: NodeName,
    pub labels: Labels,
    /// The digest of its public key.
    pub key: String,
    /// As in the facts that it enrolled with.
    pub machine: String,
    /// The ids of boots that dialled as this node while it was connected from another.
    #[serde(rename = "copies")]
    pub clones: Vec<String>,
    /// The id of the boot before the one in its facts.
    pub previous_boot: String,
    /// The digest of the token that enrolled it.
    pub token: String,
    pub address: String,
    pub facts: Facts,
}

/// Steps on nodes: for each node, what it calls them.
pub type StepsByNode = BTreeMap<NodeName, BTreeSet<String>>;

/// The revision of a stack that is new or destroyed. It has no steps.
pub const NO_REVISION: u32 = 0;

/// For each group, its members and their indexes.
pub type Membership = BTreeMap<GroupName, BTreeMap<NodeName, u32>>;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct StackRecord {
    pub name: StackName,
    /// The id of its first run since it was last destroyed.
    pub incarnation: RunId,
    /// Those that are kept, by number.
    pub revisions: BTreeMap<u32, RevisionRecord>,
    /// As in a job.
    pub generation: i64,
    /// The nodes that have had a later generation, with that. While there are any, nothing is done automatically.
    pub ahead: BTreeMap<NodeName, i64>,
    /// The revision of the last run; 0 if that was `destroy`.
    pub current: u32,
    /// The good revisions that led to the last one, which is the last here.
    #[serde(rename = "trail")]
    pub good_revisions: Vec<u32>,
    #[serde(rename = "seats")]
    pub membership: Membership,
    /// As they were at the last good revision.
    #[serde(rename = "good_seats")]
    pub good_membership: Membership,
    /// What the nodes call each step that the stack has had.
    pub ids: BTreeMap<StepName, String>,
    /// The last run that an operator started, or its rollback, succeeded. Only then is anything done automatically.
    pub steady: bool,
    /// The nodes that missed the last good run.
    pub behind: BTreeSet<NodeName>,
    pub last_run: RunId,
    /// Of the last run that succeeded.
    pub outputs: Option<Vec<StackOutput>>,
    #[serde(rename = "standing")]
    pub reconcile: ReconcileState,
    /// That of its last run.
    pub scope: Labels,
}

/// What a stack's automatic runs go by.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct ReconcileState {
    /// For each group, the membership that all of its members have last been given.
    pub agreed: Membership,
    /// For each group, the step away from that membership that some of its members may have been given.
    pub proposed: Membership,
    /// An automatic run made them members, and they have yet to finish a run.
    pub newcomers: BTreeSet<NodeName>,
    /// Spares that have taken a place, and have not been healthy for long yet.
    #[serde(rename = "on_trial")]
    pub on_probation: BTreeSet<NodeName>,
    /// Members that an operator wants replaced.
    #[serde(rename = "condemned")]
    pub pending_replacement: BTreeSet<NodeName>,
    /// Replaced members. They join no group until an operator's run has taken the stack off them.
    #[serde(rename = "retired")]
    pub replaced: BTreeSet<NodeName>,
    /// The last deploy has told these to leave their counted groups.
    pub dismissed: BTreeSet<NodeName>,
    /// The digests of the documents that the last run rendered with.
    pub feeds: BTreeMap<FeedName, String>,
    /// Those of the last run that succeeded.
    pub good_feeds: BTreeMap<FeedName, String>,
    /// As in [`RunInputs`], until the nodes have those documents.
    pub spread: Duration,
    /// The fingerprints of the pauses that have passed, by step.
    pub pauses: BTreeMap<String, String>,
    /// What has changed about the members since the last run began.
    pub stale: Option<String>,
    /// The last run was automatic, and did not succeed.
    pub unfinished: bool,
    /// Why a member is not replaced, or a place not filled.
    pub notices: BTreeSet<String>,
    /// What an operator has allowed to be removed, and automatic runs have yet to remove.
    pub allowed_losses: StepsByNode,
    /// The latest nodes to have left a group, the oldest first. A step's condition may still name one.
    pub former_members: Vec<NodeName>,
    /// As in a [`stoker_plan::RenderContext`]. It has only steps with scripts.
    pub sole_members: BTreeMap<String, Member>,
    /// By what the nodes call a step, the id of the set of its latest secret outputs on all of them.
    pub secret_outputs: BTreeMap<String, String>,
    /// Who last started a run of the stack. Its renders count against that operator's share of the workers.
    pub operator: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RevisionRecord {
    pub digest: String,
    /// The steps that the nodes know by another name.
    pub renamed: BTreeMap<StepName, String>,
    /// The id of the set of its secret parameters and files, and of what its last run rendered from those.
    #[serde(default)]
    pub secrets: Option<String>,
    /// That of the run that last deployed it.
    pub scope: Labels,
}

/// A step that is, or may be, on a node. It has all that it takes to remove the step.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Placement {
    pub name: String,
    pub position: usize,
    pub revision: u32,
    /// Its last task succeeded.
    pub succeeded: bool,
    /// The run that brought the step to the node. `None` if the step was found there, as after a restore.
    pub added_by: Option<RunId>,
    pub claims: Vec<Claim>,
    pub once: bool,
    pub undo: String,
    pub drain: String,
    /// What those two run with.
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub timeout_ms: u64,
    pub lingers: bool,
    /// As in [`stoker_plan::Rendered`].
    pub expendable: bool,
    /// Its removal is due and has passed the guard, so an automatic run may carry it out.
    #[serde(rename = "doomed")]
    pub pending_removal: bool,
    /// It no longer belongs on the node, and only an operator may remove it.
    #[serde(default)]
    pub kept: bool,
    /// Its services are stopped, since its node has been replaced or since it is kept.
    pub stopped: bool,
    #[serde(default)]
    pub secrets: PlacedSecrets,
    /// What its script gave when it last succeeded.
    pub outputs: Outputs,
}

impl std::fmt::Debug for Placement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Placement").field("name", &self.name).finish_non_exhaustive()
    }
}

/// All that it takes to compile a stack again.
#[derive(Clone)]
pub struct Revision {
    pub bundle: Bundle,
    pub params: serde_json::Map<String, serde_json::Value>,
}

impl std::fmt::Debug for Revision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Revision").finish_non_exhaustive()
    }
}

impl Revision {
    /// The digests of its `source` files.
    pub fn blobs(&self) -> BTreeSet<&str> {
        self.bundle.blobs().map(|blob| blob.digest.as_str()).collect()
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct RunRecord {
    pub id: RunId,
    /// Orders all runs.
    pub sequence: i64,
    pub subject: Subject,
    pub operator: String,
    pub started_at: i64,
    pub timeout: Option<Duration>,
    /// How much of the timeout is known to be used. It is measured on the steady clock, so the time of day is not trusted.
    pub spent: Duration,
    pub skip_offline: bool,
    #[serde(default)]
    pub allow_removal: bool,
    /// What was different from the revision before, or what the run is for.
    pub what: String,
    /// The plan's steps and then the removals, as they are shown.
    pub steps: Vec<String>,
    /// What the nodes call each of the plan's steps.
    pub ids: Vec<String>,
    pub removals: Vec<Removal>,
    /// The members that the controller has chosen for a run of its own, until the run has been rehearsed.
    #[serde(default, rename = "seats")]
    pub membership: Option<Membership>,
    /// `None` until the groups are full and the run has been rehearsed.
    pub members: Option<Members>,
    /// The members that were removed from the fleet meanwhile. A machine that takes such a name gets none of the run.
    pub removed: BTreeSet<NodeName>,
    /// Set as soon as it is known. The run ends when its running tasks have.
    pub verdict: Option<Verdict>,
    pub message: String,
    pub ended_at: Option<i64>,
    pub rolled_back_by: Option<RunId>,
    pub continued_by: Option<RunId>,
    #[serde(rename = "shift")]
    pub inputs: RunInputs,
    /// The labels that all of its groups select. It decides which confined operators see the run.
    pub scope: Labels,
}

/// What a run changes apart from the revision.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct RunInputs {
    /// As in [`ReconcileState`].
    pub dismissed: BTreeSet<NodeName>,
    pub feeds: BTreeMap<FeedName, String>,
    /// A member, and the spare that takes its place.
    pub replacement: Option<(NodeName, NodeName)>,
    /// A group with `grow` needs a further run to reach its size.
    pub partial: bool,
    /// Each node takes the steps that read feeds after a random part of this.
    pub spread: Duration,
    /// As in [`ReconcileState`].
    pub allowed_losses: StepsByNode,
    /// The nodes that were ahead of a restored controller when an operator's run began. In that run's automatic
    /// rollback, each has the steps that the run had started there. Its others are newer than any known revision.
    pub ahead: StepsByNode,
}

/// A step that leaves some nodes.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Removal {
    pub id: String,
    pub name: String,
    pub nodes: Vec<NodeName>,
    /// Only the step's services are stopped.
    pub only_stops: bool,
    /// That is because removing the step needs `--allow-removal`, and not because the nodes have been replaced.
    #[serde(default)]
    pub keeps: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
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

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    /// Revision 0 has no steps: it is that of a destroyed stack.
    Stack {
        name: StackName,
        revision: u32,
        cause: Cause,
    },
    Command {
        select: Labels,
        arguments: Vec<String>,
        timeout: Duration,
    },
}

impl Subject {
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Stack { cause, .. } => Some(cause),
            Self::Command { .. } => None,
        }
    }

    pub fn stack(&self) -> Option<&StackName> {
        match self {
            Self::Stack { name, .. } => Some(name),
            Self::Command { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskState {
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

impl TaskState {
    pub fn is_over(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }

    pub fn succeeded(self) -> bool {
        matches!(self, Self::Changed | Self::Unchanged)
    }

    pub fn failed(self) -> bool {
        matches!(self, Self::Failed | Self::Interrupted)
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct TaskRecord {
    pub state: TaskState,
    /// How many attempts have been started.
    pub attempts: u32,
    pub message: String,
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    pub tail: String,
    pub outputs: Outputs,
    /// It waits for a retry of an attempt that was interrupted.
    pub interrupted: bool,
    /// The step's condition was false.
    pub absent: bool,
    /// The run goes on without its node, which was offline, or has failed by itself.
    pub missed: bool,
    /// It was missed, and the step's last success there counts in its place, with its outputs.
    #[serde(rename = "stands")]
    pub uses_last_result: bool,
    /// That of the job of its running attempt.
    #[serde(default)]
    pub job_digest: String,
    /// Its latest attempt makes the node unavailable while it runs.
    pub disrupts: bool,
    /// It has had a slot in the batch.
    pub admitted: bool,
    pub started_at: Option<i64>,
    pub ended_at: Option<i64>,
}

/// Names an attempt in the whole fleet. The node always comes from a certificate.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct AttemptKey {
    pub node: NodeName,
    pub run: RunId,
    pub step: u32,
    pub number: u32,
}

impl AttemptKey {
    pub fn new(node: &NodeName, AttemptId { run, step, number }: AttemptId) -> Self {
        Self { node: node.clone(), run, step, number }
    }

    pub fn attempt(&self) -> AttemptId {
        AttemptId { run: self.run.clone(), step: self.step, number: self.number }
    }
}
