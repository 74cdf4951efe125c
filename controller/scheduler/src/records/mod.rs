//! What the scheduler asks to have stored. These types are its memory across a restart, and the store has its own
//! row for each.

mod condition;
mod event;
mod feed;
mod member;
mod node;
mod once_per;
mod placed_secrets;
mod placement;
mod run;
mod stack;
mod task;

use std::sync::Arc;

use stoker_model::names::{FeedName, NodeName, RunId, StackName};
use stoker_model::protocol::{AttemptId, Report};
use stoker_plan::feed::Document;

pub use self::condition::{Condition, Health};
pub use self::event::{Event, EventKind};
pub use self::feed::Feed;
pub use self::member::{Drain, Indexes, MemberEvent, MemberRecord, MemberState, Membership, SyncState, Tenure};
pub use self::node::{NodeRecord, TokenRecord};
pub use self::once_per::{Execution, ExecutionState, OncePerRecord};
pub use self::placed_secrets::PlacedSecrets;
pub use self::placement::{Placement, PlacementEvent, PlacementState, Presence, RemovalState, StepRef};
pub use self::run::{Cause, CommandLine, Limit, Removal, RunInputs, RunRecord, ServiceStep, Subject, Verdict};
pub use self::stack::{Candidate, NO_REVISION, ReconcileState, Revision, RevisionRecord, StackRecord, StepsByNode};
pub use self::task::{Ending, Skip, TaskEvent, TaskRecord, TaskReport, TaskState};

/// Where a variant has an `Option`, `None` deletes.
#[derive(Clone, Debug)]
pub enum Record {
    Token(TokenRecord),
    /// By its digest.
    TokenDropped(String),
    Node(NodeRecord),
    /// Its attempts are from then on those of a former node, and none of them is open.
    NodeRemoved(NodeName),
    Stack(StackRecord),
    Member(StackName, NodeName, Option<MemberRecord>),
    Condition(StackName, NodeName, Option<Condition>),
    Placement {
        stack: StackName,
        node: NodeName,
        step: String,
        placement: Option<Placement>,
    },
    Revision {
        stack: StackName,
        number: u32,
        revision: Option<Arc<Revision>>,
    },
    Run(RunRecord),
    /// A run that was awaiting promotion, once it has been promoted or abandoned.
    RunAmended(RunRecord),
    Task {
        run: RunId,
        step: u32,
        node: NodeName,
        task: TaskRecord,
    },
    /// Stored before the attempt is started. The log of one that `has_secret_outputs` may hold those, so it is not
    /// stored until they are known.
    Attempt {
        key: AttemptKey,
        step_name: String,
        has_secret_outputs: bool,
    },
    /// How an attempt ended, even if its task had been given up by then.
    Ended {
        key: AttemptKey,
        report: Report,
        at: i64,
    },
    Feed(FeedName, Option<Feed>),
    /// By its digest.
    Document(String, Option<Arc<Document>>),
    Event(Event),
}

/// Names an attempt in the whole fleet. The node always comes from a certificate.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct AttemptKey {
    pub node: NodeName,
    pub run: RunId,
    pub step: u32,
    pub number: u32,
}

/// An attempt that has been started, and has no result yet.
#[derive(Clone, Debug, PartialEq)]
pub struct OpenAttempt {
    pub step_name: String,
    pub has_secret_outputs: bool,
}

impl AttemptKey {
    pub fn new(node: &NodeName, AttemptId { run, step, number }: AttemptId) -> Self {
        Self { node: node.clone(), run, step, number }
    }

    pub fn attempt(&self) -> AttemptId {
        AttemptId { run: self.run.clone(), step: self.step, number: self.number }
    }
}
