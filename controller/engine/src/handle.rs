//! The server's handle on the engine. It outlasts any number of starts, one for each term as the leader.

use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::names::NodeName;
use stoker_model::protocol::{Hello, PreviewId};
use stoker_scheduler::Consequences;
use tokio::sync::{mpsc, oneshot, watch};

use super::command::Command;
use super::driver::{BATCH, Driver, Setup};
use super::error::Error;
use super::published::PublishedState;
use super::renders::Renderer;
use super::request::{NodeMessage, Previews, Reply, Request, answer};
use super::state::State;
use super::store::Store;
use super::streams::Outbox;

#[derive(Clone)]
pub struct Engine {
    /// Each start has an inbox of its own, so what was refused at the end of one is not done in the next.
    inbox: watch::Sender<mpsc::Sender<Request>>,
    published: PublishedState,
}

impl Engine {
    pub fn stopped() -> Self {
        Self { inbox: watch::Sender::new(mpsc::channel(1).0), published: PublishedState::default() }
    }

    /// Loads the state. The engine then runs while the future that this gives is polled.
    pub async fn start<S: Store, R: Renderer>(
        &self,
        setup: Setup<S, R>,
    ) -> anyhow::Result<impl Future<Output = anyhow::Result<()>> + use<S, R>> {
        let driver = Driver::load(setup, self.published.clone()).await?;
        let (sender, inbox) = mpsc::channel(BATCH * 2);
        self.inbox.send_replace(sender);
        Ok(driver.run(inbox))
    }

    pub fn published(&self) -> &PublishedState {
        &self.published
    }

    /// The answer comes once all that the command has led to is stored.
    pub async fn command(&self, command: impl Into<Command>) -> Result<Consequences, Error> {
        self.submit(|reply| Request::Command(Box::new(command.into()), reply)).await
    }

    /// Asks a question. The answer tells only of what is stored.
    pub async fn look<T: Send + 'static>(
        &self,
        look: impl FnOnce(&State) -> T + Clone + Send + 'static,
    ) -> Result<T, Error> {
        let ask = |look| self.submit(|reply| question(look, reply));
        match ask(look.clone()).await {
            // It shared its batch with a commit that failed.
            Err(_) => ask(look).await,
            answer => answer,
        }
    }

    /// Makes `stream` the node's current one. `key` is the digest of the node's public key.
    pub async fn attach(&self, node: NodeName, key: String, hello: Box<Hello>, stream: Outbox) -> Result<(), Error> {
        self.submit(|reply| Request::Attach { node, key, hello, stream, reply }).await
    }

    /// Tells whether the stream is still the node's current one. A message on any other is dropped.
    pub async fn receive(&self, node: NodeName, stream: Outbox, messages: Vec<NodeMessage>) -> Result<bool, Error> {
        self.submit(|reply| Request::Receive { node, stream, messages, reply }).await
    }

    /// The node is known to have been gone for `silent` already. This has its effect even while nothing can be stored.
    pub async fn detach(&self, node: NodeName, stream: Outbox, silent: Duration) {
        // An engine that has stopped has no streams.
        let _ = self.send(Request::Detach { node, stream, silent }).await;
    }

    /// Sends previews to the nodes that are online. An answer that will never come closes its channel.
    pub async fn preview(&self, questions: Vec<(NodeName, PreviewId, Job)>) -> Result<Previews, Error> {
        self.submit(|reply| Request::Preview(questions, reply)).await
    }

    async fn submit<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, Error> {
        let (reply, replied) = oneshot::channel();
        self.send(request(reply)).await?;
        replied.await.map_err(|_| Error::Stopped)?
    }

    async fn send(&self, request: Request) -> Result<(), Error> {
        let inbox = self.inbox.borrow().clone();
        inbox.send(request).await.map_err(|_| Error::Stopped)
    }
}

fn question<T: Send + 'static>(look: impl FnOnce(&State) -> T + Send + 'static, reply: Reply<T>) -> Request {
    Request::Look(Box::new(|state| answer(reply, Ok(look(state)))))
}
