//! Each connected node's current stream, and what waits to be sent on it.

use std::collections::HashMap;

use stoker_model::job::Job;
use stoker_model::names::{NodeName, RunId};
use stoker_model::protocol::{Finding, PreviewId, ToNode};
use tokio::sync::{mpsc, oneshot};

/// The sending end of a node's stream. A message is boxed, since a channel holds room for dozens of them.
pub type Outbox = mpsc::UnboundedSender<Result<Box<ToNode>, StreamEnd>>;

/// Why the controller ends a node's stream.
#[derive(Debug, thiserror::Error)]
pub enum StreamEnd {
    #[error("a newer stream of this node has replaced this one")]
    Replaced,
    #[error("this node has been removed")]
    Removed,
    #[error("the controller can store again, and asks for a new stream")]
    Recovered,
    /// The server has failed to take the stream, or one of its messages.
    #[error(transparent)]
    Failed(anyhow::Error),
}

#[derive(Default)]
pub(crate) struct Streams {
    current: HashMap<NodeName, Outbox>,
    /// Each message is bound to the stream that it was meant for, and waits for the commit.
    outgoing: Vec<(Outbox, Box<ToNode>)>,
    /// Who waits for each node's answer to a preview, by the plan's id.
    previews: HashMap<NodeName, HashMap<RunId, oneshot::Sender<Finding>>>,
}

impl Streams {
    pub fn nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.current.keys()
    }

    pub fn is_current(&self, node: &NodeName, stream: &Outbox) -> bool {
        self.current.get(node).is_some_and(|current| current.same_channel(stream))
    }

    pub fn attach(&mut self, node: NodeName, stream: Outbox) {
        self.end(&node, StreamEnd::Replaced);
        self.current.insert(node, stream);
    }

    /// Forgets the node's stream. An answer to a preview can then no longer come.
    pub fn detach(&mut self, node: &NodeName) -> Option<Outbox> {
        self.previews.remove(node);
        self.current.remove(node)
    }

    pub fn end(&mut self, node: &NodeName, why: StreamEnd) {
        if let Some(stream) = self.detach(node) {
            // If nobody hears this, the stream is gone already.
            let _ = stream.send(Err(why));
        }
    }

    /// A message for a node without a stream is dropped. The scheduler says it again when the node connects.
    pub fn queue(&mut self, node: &NodeName, message: ToNode) {
        if let Some(stream) = self.current.get(node) {
            self.outgoing.push((stream.clone(), Box::new(message)));
        }
    }

    pub fn send_queued(&mut self) {
        for (stream, message) in self.outgoing.drain(..) {
            let _ = stream.send(Ok(message));
        }
    }

    /// For when the commit has failed.
    pub fn drop_queued(&mut self) {
        self.outgoing.clear();
        self.previews.clear();
    }

    /// Gives `None` if the node is offline.
    pub fn ask_for_preview(&mut self, node: &NodeName, id: PreviewId, job: Job) -> Option<oneshot::Receiver<Finding>> {
        self.current.get(node)?;
        let (asker, answer) = oneshot::channel();
        self.previews.entry(node.clone()).or_default().insert(id.plan.clone(), asker);
        self.queue(node, ToNode::Preview(id, Box::new(job)));
        Some(answer)
    }

    pub fn answer_preview(&mut self, node: &NodeName, id: &PreviewId, finding: Finding) {
        if let Some(asker) = self.previews.get_mut(node).and_then(|askers| askers.remove(&id.plan)) {
            let _ = asker.send(finding);
        }
    }
}
