//! What the scheduler asks to have stored. The JSON form of these types is the database's format.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_proto::{Attempt, Bundle};

use crate::names::{GroupName, Labels, NodeName, RunId, StackName};
use crate::plan::{Facts, Members, Outputs};

#[derive(Clone, Debug)]
pub enum Record {
    Token(TokenRecord),
    Node(NodeRecord),
    Stack(StackRecord),
    Revision {
        stack: StackName,
        number: u32,
        revision: Revision,
    },
    Run(RunRecord),
    Task {
        run: RunId,
        step: u32,
        node: NodeName,
        task: TaskRecord,
    },
    /// Stored before the attempt is started.
    Attempt {
        key: AttemptKey,
        step_name: String,
    },
    Log {
        key: AttemptKey,
        offset: u64,
        data: Vec<u8>,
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
    /// The digest of the token that enrolled it.
    pub token: String,
    pub address: String,
    pub facts: Facts,
}

/// For each group, its members and their indexes.
pub type Seats = BTreeMap<GroupName, BTreeMap<NodeName, u32>>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StackRecord {
    pub name: StackName,
    /// The digest of each revision; the first is revision 1.
    pub revisions: Vec<String>,
    pub seats: Seats,
    pub last_run: RunId,
    /// Of the last run that succeeded.
    pub outputs: Option<serde_json::Map<String, serde_json::Value>>,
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
    pub fn digest(&self) -> String {
        let mut hasher = crate::digest::Hasher::new();
        hasher.update(&prost::Message::encode_length_delimited_to_vec(&self.bundle));
        hasher.update(serde_json::Value::from(self.params.clone()).to_string().as_bytes());
        hasher.finish()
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
    pub steps: Vec<String>,
    /// `None` until the groups are full.
    pub members: Option<Members>,
    /// Set as soon as it is known. The run ends when its running tasks have.
    pub verdict: Option<Verdict>,
    pub message: String,
    pub ended_at: Option<i64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Stack { name: StackName, revision: u32 },
    Command { select: Labels, arguments: Vec<String>, timeout: Duration },
}

impl Subject {
    pub fn stack(&self) -> Option<&StackName> {
        match self {
            Self::Stack { name, .. } => Some(name),
            Self::Command { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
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
    pub fn new(node: &NodeName, attempt: &Attempt) -> Option<Self> {
        Some(Self { node: node.clone(), run: attempt.run.parse().ok()?, step: attempt.step, number: attempt.number })
    }

    pub fn attempt(&self) -> Attempt {
        Attempt { run: self.run.to_string(), step: self.step, number: self.number }
    }
}
