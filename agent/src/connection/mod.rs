//! `stoker-agent run`: keeps one stream to the controller, dialling again whenever it ends.

mod ahead;
mod credentials;
mod moving;
mod relay;
mod session;
mod transfer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use sd_notify::NotifyState;
use stoker_model::protocol::ToNode;
use stoker_node::journal::Journal;
use stoker_node::state::StateDir;
use stoker_node::{facts, files, needrestart};
use stoker_proto::agent_client::AgentClient;
use stoker_proto::{FromAgent, MAX_MESSAGE, ToAgent};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

use self::credentials::Credentials;
use self::moving::Move;
pub use self::session::Session;
use crate::identity::Identity;
use crate::worker::{Node, Worker};
use crate::{dial, enrol, redial, status, watch};

/// How many messages may wait to be sent. With the size of a log chunk, it bounds the memory of a talkative step.
const BACKLOG: usize = 8;

/// How often an agent that has not joined looks for its identity.
const AWAIT_JOIN: Duration = Duration::from_millis(250);

/// A stream that lasted this long was a good one: after it, the backoff starts over.
const STEADY: Duration = Duration::from_secs(1);

struct OpenStream {
    session: Session<Node>,
    incoming: Streaming<ToAgent>,
}

/// What lasts from one stream to the next.
struct Dialler<'a> {
    state: &'a StateDir,
    worker: Arc<Worker<Node>>,
    status: status::Line<'a>,
    /// How many tries in a row have failed.
    failures: u32,
    /// As the last controller gave it.
    spread: Duration,
    /// The controllers that have answered and were unable to serve, the latest last.
    refusing: Vec<String>,
    /// The stream that the node is leaving. It stays open until the next has taken its place, so the node is never offline.
    leaving: Option<OpenStream>,
    /// When the controller took the present stream.
    welcomed_at: Option<Instant>,
}

pub async fn run(state: StateDir) -> anyhow::Result<()> {
    state.create()?;
    let _claim =
        state.claim()?.with_context(|| format!("another agent is already running on {}", state.root().display()))?;
    // Before dialling, since the torn file may be /etc/hosts.
    if let Err(error) = files::recover(&state) {
        tracing::warn!("{error:#}");
    }
    if let Ok(ledger) = stoker_node::load::ledger(&state) {
        needrestart::configure(&ledger);
    }
    tokio::spawn(files::backup::keep_pruning(state.clone()));
    let status = status::Line::new(&state);
    let worker = Worker::new(Journal::new(&state), Node::new(&state)?).context("cannot read the journal")?;
    sd_notify::notify(&[NotifyState::Ready])?;

    let mut dialler = Dialler {
        state: &state,
        worker,
        status,
        failures: 0,
        spread: Duration::ZERO,
        refusing: Vec::new(),
        leaving: None,
        welcomed_at: None,
    };
    loop {
        let joined = enrol::use_token_file(&state).await;
        match Identity::load(&state)? {
            Some(identity) => dialler.dial(identity, joined.err()).await,
            None => dialler.await_join(joined.err()).await,
        }
    }
}

impl Dialler<'_> {
    /// `token_error` is why a token file has not enrolled the node.
    async fn await_join(&mut self, token_error: Option<anyhow::Error>) {
        let Some(error) = token_error else {
            self.status.set("not enrolled: run `stoker-agent join TOKEN`".into());
            return tokio::time::sleep(AWAIT_JOIN).await;
        };
        self.status.set(format!("not enrolled: {error:#}"));
        self.failures += 1;
        self.back_off().await;
    }

    /// Returns when the next stream is due.
    async fn dial(&mut self, mut identity: Identity, token_error: Option<anyhow::Error>) {
        identity.controllers.sort_by_key(|address| self.refusing.iter().position(|refused| refused == address));
        self.welcomed_at = None;
        let remark = token_error.map(|error| format!("; {error:#}")).unwrap_or_default();
        let error = match self.connect(&identity, &remark).await {
            Ok(stream) => {
                self.leaving = Some(stream);
                return;
            }
            Err(error) => error,
        };
        self.leaving = None;
        self.worker.host.channel.send_replace(None);
        self.status.set(format!("not connected: {error:#}"));
        let was_steady = self.welcomed_at.is_some_and(|since| since.elapsed() > STEADY);
        self.failures = if was_steady { 0 } else { self.failures + 1 };
        self.back_off().await;
    }

    async fn back_off(&self) {
        tokio::time::sleep(redial::pause(self.failures, self.spread, fastrand::f64())).await;
    }

    /// Serves one stream until it breaks, or until the node is to leave it. `remark` is for the status line.
    async fn connect(&mut self, identity: &Identity, remark: &str) -> anyhow::Result<OpenStream> {
        let state = self.state;
        let mut credentials = Credentials::new(state, identity.key(state)?);
        let reached = dial::as_node(state, identity).await?;
        let mut stream = self.attach(&reached, identity).await?;
        let dial::Reached { channel, address, .. } = reached;
        let mut next_move = Move::from(address.clone());
        let learn_addresses = |given: &[String]| {
            Identity::amend(state, |identity| {
                identity.learn_addresses(&address, given);
                Ok(())
            })
        };
        loop {
            let message = tokio::select! {
                message = stream.incoming.message() => message.map_err(dial::refused)?.context("the controller closed the stream")?,
                () = next_move.due() => return Ok(stream),
                () = credentials.stored_new_certificate() => {
                    next_move.certificate_changed();
                    continue;
                }
            };
            // A kind of message that this agent does not know is from a newer controller.
            let Some(message) = message.into_model() else { continue };
            match &message {
                ToNode::Welcome(welcome) => {
                    self.worker.host.channel.send_replace(Some(channel.clone()));
                    learn_addresses(&welcome.addresses);
                    next_move.welcomed(welcome);
                    self.leaving = None;
                    self.refusing.clear();
                    self.welcomed_at = Some(Instant::now());
                    self.spread = welcome.spread;
                    let version = &welcome.controller_version;
                    let name = &identity.name;
                    self.status
                        .set(format!("{} {address} (controller {version}) as {name}{remark}", status::CONNECTED));
                }
                ToNode::Addresses(given) => {
                    learn_addresses(given);
                    next_move.addresses_changed(given);
                }
                ToNode::Certificate(pem) => credentials.store_certificate(pem),
                ToNode::Authorities { pem, certificate } => {
                    credentials.take_authorities(pem.clone(), certificate.clone())
                }
                _ => {}
            }
            stream.session.receive(message);
        }
    }

    /// Opens the stream, and starts the node's own reports on it.
    async fn attach(&mut self, reached: &dial::Reached, identity: &Identity) -> anyhow::Result<OpenStream> {
        let source = reached.address_source(identity.address).await?;
        let (out, outgoing) = mpsc::channel(BACKLOG);
        let first_facts = facts::gather(&source)?;
        let mut session = Session::open(self.worker.clone(), first_facts.clone(), out.clone())?;
        let outgoing = ReceiverStream::new(outgoing).map(FromAgent::from);
        let mut client = AgentClient::new(reached.channel.clone()).max_decoding_message_size(MAX_MESSAGE);
        let attached = client.attach(outgoing).await;
        if attached.as_ref().is_err_and(|status| status.code() == Code::Unavailable) {
            self.refusing.retain(|refused| *refused != reached.address);
            self.refusing.push(reached.address.clone());
        }
        let incoming = attached.map_err(dial::refused)?.into_inner();

        session.spawn(facts::report_changes(source, first_facts, out.clone()));
        session.spawn(watch::drift(self.worker.clone(), out.clone()));
        session.spawn(watch::health(self.worker.clone(), out));
        Ok(OpenStream { session, incoming })
    }
}
