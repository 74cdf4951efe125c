//! What the handle puts into the driver's inbox.

use std::sync::Arc;
use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::names::NodeName;
use stoker_model::protocol::{Finding, FromNode, Hello, PreviewId};
use stoker_scheduler::Consequences;
use tokio::sync::oneshot;

use super::command::Command;
use super::error::Error;
use super::logs::MaskedLog;
use super::state::State;
use super::streams::Outbox;

/// What a node has sent, with its secrets masked.
pub enum NodeMessage {
    Log(MaskedLog),
    Other(FromNode),
}

/// An answer waits for the commit of its batch, so it tells only of what is stored.
pub(crate) type Reply<T> = oneshot::Sender<Result<T, Error>>;

pub(crate) type Previews = Vec<(NodeName, oneshot::Receiver<Finding>)>;

pub(crate) enum Request {
    Command(Box<Command>, Reply<Consequences>),
    /// A question. It can change nothing, so it need not be data.
    Look(Box<dyn FnOnce(&State) -> Answer + Send>),
    Attach {
        node: NodeName,
        key: String,
        hello: Box<Hello>,
        stream: Outbox,
        reply: Reply<()>,
    },
    /// The reply tells whether the stream is still the node's current one.
    Receive {
        node: NodeName,
        stream: Outbox,
        messages: Vec<NodeMessage>,
        reply: Reply<bool>,
    },
    Detach {
        node: NodeName,
        stream: Outbox,
        silent: Duration,
    },
    Preview(Vec<(NodeName, PreviewId, Job)>, Reply<Previews>),
}

/// How a batch's commit has gone.
#[derive(Clone)]
pub(crate) enum Commit {
    Stored,
    NotStored(Arc<anyhow::Error>),
    MayBeStored(String),
}

/// Replies to one request, once its batch has been committed or has failed to be.
pub(crate) type Answer = Box<dyn FnOnce(Commit) + Send>;

pub(crate) fn answer<T: Send + 'static>(reply: Reply<T>, result: Result<T, Error>) -> Answer {
    Box::new(|commit| {
        // A caller that has gone needs no answer.
        let _ = reply.send(match commit {
            Commit::Stored => result,
            Commit::NotStored(cause) => Err(Error::NotStored(cause)),
            Commit::MayBeStored(cause) => Err(Error::MayBeStored(cause)),
        });
    })
}
