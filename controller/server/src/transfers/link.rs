//! Carries the requests of transfers to the nodes' streams, and their replies back. Nothing of it is stored.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use stoker_engine::Outbox;
use stoker_model::names::NodeName;
use stoker_model::protocol::ToNode;
use stoker_model::transfer::{Reply, Request, WINDOW};
use tokio::sync::mpsc;
use tonic::Status;

#[derive(Clone, Default)]
pub struct Links(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    streams: HashMap<NodeName, Outbox>,
    /// By the transfer's id, its node and who takes its replies.
    open: HashMap<u64, (NodeName, mpsc::Sender<Reply>)>,
    last_id: u64,
}

impl Links {
    pub fn attach(&self, node: &NodeName, stream: &Outbox) {
        self.0.lock().streams.insert(node.clone(), stream.clone());
    }

    pub fn detach(&self, node: &NodeName, stream: &Outbox) {
        let mut state = self.0.lock();
        if state.streams.get(node).is_some_and(|current| current.same_channel(stream)) {
            state.streams.remove(node);
            state.open.retain(|_, (own, _)| own != node);
        }
    }

    /// A node that sends more than it was asked for has its transfer ended.
    pub fn receive(&self, node: &NodeName, id: u64, reply: Reply) {
        let mut state = self.0.lock();
        if state.open.get(&id).is_some_and(|(own, replies)| own == node && replies.try_send(reply).is_err()) {
            state.open.remove(&id);
        }
    }

    /// Starts a transfer with its first request, and gives the mode of a file that is read.
    pub async fn open(&self, node: &NodeName, first: Request) -> Result<(Link, u32), Status> {
        let mut link = {
            let mut state = self.0.lock();
            let offline = || Status::aborted(format!("{node} is offline"));
            let stream = state.streams.get(node).cloned().ok_or_else(offline)?;
            let (sender, replies) = mpsc::channel(WINDOW);
            state.last_id += 1;
            let id = state.last_id;
            state.open.insert(id, (node.clone(), sender));
            Link { links: self.clone(), node: node.clone(), id, stream, replies, unanswered: 0 }
        };
        link.send(first);
        match link.reply().await? {
            Reply::Ready(mode) => Ok((link, mode)),
            _ => Err(link.out_of_step()),
        }
    }
}

/// One transfer. Dropping it closes the transfer on the node.
pub struct Link {
    links: Links,
    node: NodeName,
    id: u64,
    stream: Outbox,
    replies: mpsc::Receiver<Reply>,
    pub unanswered: usize,
}

impl Link {
    pub fn send(&mut self, request: Request) {
        self.unanswered += 1;
        // If the stream has ended, the wait for the reply says so.
        let _ = self.stream.send(Ok(ToNode::Transfer(self.id, request).into()));
    }

    pub async fn reply(&mut self) -> Result<Reply, Status> {
        let reply = tokio::select! {
            biased;
            reply = self.replies.recv() => reply,
            () = self.stream.closed() => None,
        };
        self.unanswered = self.unanswered.saturating_sub(1);
        match reply {
            Some(Reply::Failed(cause)) => Err(Status::aborted(format!("{}: {cause}", self.node))),
            Some(reply) => Ok(reply),
            None => Err(Status::aborted(format!("the connection to {} has broken", self.node))),
        }
    }

    pub fn out_of_step(&self) -> Status {
        Status::aborted(format!("{} has given an answer that was not asked for", self.node))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.links.0.lock().open.remove(&self.id);
        self.send(Request::Close);
    }
}
