//! Everything that can happen to the scheduler.

use std::time::Duration;

use stoker_model::facts::ReportedFacts;
use stoker_model::names::{Labels, NodeName, RunId};
use stoker_model::problem::Problem;
use stoker_model::protocol::{FromNode, Hello};
use stoker_plan::RenderReply;

use super::access_scope::AccessScope;
use super::effects::Ticket;
use super::feeds::Fetch;
use super::fleet::{Applicant, KeyChange};
use super::records::{Feed, TokenRecord};
use super::rehearsals::Rehearsals;
use super::request::{RunGoal, RunRequest};

/// A `key` is the digest of the public key that the node has proved to hold.
#[derive(strum::IntoStaticStr)]
pub enum Command {
    /// Changes nothing but the time, for the questions that follow.
    SetTime,
    /// Fires the timers that are due.
    Tick,
    /// The reply to one of [`crate::Effects::renders`].
    Rendered {
        ticket: Ticket,
        reply: Result<RenderReply, Problem>,
    },

    Enrol(Box<Applicant>),
    /// A node has opened a stream, which replaces any that it had.
    Connect {
        node: NodeName,
        key: String,
        hello: Box<Hello>,
    },
    /// For a stream that outlives the scheduler which accepted it. The node is shown as online, and is told nothing.
    AssumeOnline(NodeName),
    /// The node is known to have been gone for `silent` already.
    Disconnect {
        node: NodeName,
        silent: Duration,
    },
    /// A message on the node's current stream. Logs and previews are not the scheduler's, and it passes over them.
    Receive {
        node: NodeName,
        message: FromNode,
    },
    AnnounceKey(Box<KeyChange>),
    /// The node has shown a certificate from the authority of that name.
    NoteAuthority {
        node: NodeName,
        authority: String,
    },
    /// The node removes itself. The facts show that it is no clone.
    Leave {
        node: NodeName,
        key: String,
        facts: Box<ReportedFacts>,
    },

    AddToken(TokenRecord),
    /// By its id or its whole digest.
    RevokeToken(String),
    /// Forgets the node everywhere, so that a machine that takes its name inherits nothing.
    RemoveNode(NodeName),
    /// Lets other stacks take a node that is reserved for the stack which it has left.
    ReleaseNode(NodeName),
    /// Says what [`Self::Label`] would lead to, and changes nothing.
    PreviewLabels(Relabelling),
    Label(Relabelling),
    /// Has a spare take the node's place in each counted group that it is in, as soon as there is one.
    Replace {
        node: NodeName,
        access: AccessScope,
    },
    CancelReplacement {
        node: NodeName,
        access: AccessScope,
    },

    /// Takes the node out of service. It starts a run of each stack that has services there, with ids that follow from the
    /// request's.
    Drain {
        node: NodeName,
        request: Box<RunRequest>,
    },
    /// Takes [`Self::Drain`] back, with runs in the same way.
    Resume {
        node: NodeName,
        request: Box<RunRequest>,
    },
    /// Starts an operator's run. Giving it again while the run lasts starts no second one.
    Start {
        request: Box<RunRequest>,
        goal: RunGoal,
    },
    /// Stops the run's running tasks, and starts no other.
    Cancel {
        run: RunId,
        operator: String,
        access: AccessScope,
    },

    AddFeed(Box<Feed>),
    ShareFeed {
        name: String,
        share: Option<Labels>,
    },
    /// The stacks that read it keep the document that they have.
    RemoveFeed(String),
    FeedFetched(Fetch),
}

#[derive(Clone)]
pub struct Relabelling {
    /// The labels change even if one of the node's stacks cannot be rendered afterwards.
    pub force: bool,
    pub node: NodeName,
    pub set: Labels,
    pub unset: Vec<String>,
    pub allow_removal: bool,
    pub rehearsals: Rehearsals,
}

/// What the stacks will do about a command. It is empty for all but labels, replacements and maintenance.
#[derive(Debug, Default)]
pub struct Consequences {
    /// Each starts with a stack's name.
    pub lines: Vec<String>,
    pub needs_allow_removal: bool,
    /// Those that the command has started.
    pub runs: Vec<RunId>,
}
