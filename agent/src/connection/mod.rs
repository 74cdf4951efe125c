//! `stoker-agent run`: keeps one stream to the controller, dialling again whenever it ends.

mod ahead;
mod relay;
mod session;
mod transfer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use sd_notify::NotifyState;
use stoker_model::protocol::{ToNode, Welcome};
use stoker_node::journal::Journal;
use stoker_node::state::StateDir;
use stoker_node::{facts, files, needrestart};
use stoker_proto::agent_client::AgentClient;
use stoker_proto::{FromAgent, MAX_MESSAGE, ToAgent};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Streaming};

pub use self::session::Session;
use crate::identity::Identity;
use crate::worker::{Node, Worker};
use crate::{dial, enrol, redial, status, watch};

/// How many messages may wait to be sent. With the size of a log chunk, it bounds the memory of a talkative step.
const BACKLOG: usize = 8;

/// How often an agent that has not joined looks for its identity.
const AWAIT_JOIN: Duration = Duration::from_millis(250);

/// How often new authorities are offered to a disk that has refused them.
const STORE_AGAIN: Duration = Duration::from_secs(2);

/// A stream that lasted this long was a good one: after it, the backoff starts over.
const STEADY: Duration = Duration::from_secs(1);

/// A stream that the node is leaving, for another controller or to show a new certificate. It stays open until the next has taken its place, so the
/// node is never offline.
type Left = (Session<Node>, Streaming<ToAgent>);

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
    let mut status = status::Line::new(&state);
    let mut failures = 0;
    let mut spread = Duration::ZERO;
    let worker = Worker::new(Journal::new(&state), Node::new(&state)?).context("cannot read the journal")?;
    sd_notify::notify(&[NotifyState::Ready])?;

    let mut left = None;
    let mut refusing = Vec::new();
    loop {
        let left_token = enrol::use_left_token(&state).await;
        let Some(mut identity) = Identity::load(&state)? else {
            let (line, pause) = match left_token {
                Ok(()) => ("run `stoker-agent join TOKEN`".into(), AWAIT_JOIN),
                Err(error) => {
                    failures += 1;
                    (format!("{error:#}"), redial::pause(failures, spread, fastrand::f64()))
                }
            };
            status.set(format!("not enrolled: {line}"));
            tokio::time::sleep(pause).await;
            continue;
        };
        let ignored = left_token.err().map(|error| format!("; {error:#}")).unwrap_or_default();
        // A controller may answer and be unable to serve. Those that were go last, and the latest last of all.
        identity.controllers.sort_by_key(|address| refusing.iter().position(|refused| refused == address));
        let mut attached = None;
        let connected = connect(&state, &identity, &worker, left.take(), &mut refusing, |address, welcome| {
            attached = Some(Instant::now());
            spread = welcome.spread;
            let version = &welcome.controller_version;
            status.set(format!("{} {address} (controller {version}) as {}{ignored}", status::CONNECTED, identity.name));
        })
        .await;
        let error = match connected {
            Ok(stream) => {
                left = Some(stream);
                continue;
            }
            Err(error) => error,
        };
        worker.host.channel.send_replace(None);
        status.set(format!("not connected: {error:#}"));
        failures = if attached.is_some_and(|since| since.elapsed() > STEADY) { 0 } else { failures + 1 };
        tokio::time::sleep(redial::pause(failures, spread, fastrand::f64())).await;
    }
}

async fn connect(
    state: &StateDir,
    identity: &Identity,
    worker: &Arc<Worker<Node>>,
    mut left: Option<Left>,
    refusing: &mut Vec<String>,
    mut on_welcome: impl FnMut(&str, &Welcome),
) -> anyhow::Result<Left> {
    let key = identity.key(state)?;
    let reached = dial::as_node(state, identity).await?;
    let source = reached.address_source(identity.address).await?;
    let dial::Reached { channel, address, .. } = reached;
    let (out, outgoing) = mpsc::channel(BACKLOG);
    let first_facts = facts::gather(&source)?;
    let mut session = Session::open(worker.clone(), first_facts.clone(), out.clone())?;
    let outgoing = ReceiverStream::new(outgoing).map(FromAgent::from);
    let mut client = AgentClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE);
    let attached = client.attach(outgoing).await;
    if attached.as_ref().is_err_and(|status| status.code() == Code::Unavailable) {
        refusing.retain(|refused| *refused != address);
        refusing.push(address.clone());
    }
    let mut incoming = attached.map_err(dial::refused)?.into_inner();

    session.spawn(facts::report_changes(source, first_facts, out.clone()));
    session.spawn(watch::drift(worker.clone(), out.clone()));
    session.spawn(watch::health(worker.clone(), out));
    let learn_addresses = |given: &[String]| {
        Identity::amend(state, |identity| {
            identity.learn_addresses(&address, given);
            Ok(())
        })
    };
    let store_credentials = |certificate: Option<&String>, authority: Option<&String>| {
        Identity::amend(state, |identity| {
            ensure!(identity.key(state)? == key, "it has another key than this stream");
            identity.certificate = certificate.unwrap_or(&identity.certificate).clone();
            identity.authority = authority.unwrap_or(&identity.authority).clone();
            Ok(())
        })
    };
    // The controller sends them once on each stream.
    let mut unstored_authorities = None::<(String, Option<String>)>;
    let mut tries_to_store = tokio::time::interval(STORE_AGAIN);
    let mut first = None;
    let mut spread = Duration::ZERO;
    let mut moves_at = None;
    let mut has_new_authority = false;
    loop {
        let message = tokio::select! {
            message = incoming.message() => message.map_err(dial::refused)?.context("the controller closed the stream")?,
            () = tokio::time::sleep_until(moves_at.unwrap_or_else(tokio::time::Instant::now)), if moves_at.is_some() => return Ok((session, incoming)),
            _ = tries_to_store.tick(), if unstored_authorities.is_some() => {
                let stored = unstored_authorities.take_if(|(pem, certificate)| store_credentials(certificate.as_ref(), Some(pem)));
                if let Some((_, Some(_))) = stored {
                    has_new_authority = true;
                    moves_at = Some(some_time_within(spread));
                }
                continue;
            }
        };
        // A kind of message that this agent does not know is from a newer controller.
        let Some(message) = message.into_model() else { continue };
        match &message {
            ToNode::Welcome(welcome) => {
                worker.host.channel.send_replace(Some(channel.clone()));
                learn_addresses(&welcome.addresses);
                first = welcome.addresses.first().cloned();
                spread = welcome.spread;
                drop(left.take());
                refusing.clear();
                on_welcome(&address, welcome);
            }
            ToNode::Addresses(given) => {
                learn_addresses(given);
                // Only when the first changes, so that a node which cannot reach it does not try without end.
                if std::mem::replace(&mut first, given.first().cloned()) != first {
                    let must_move = first.as_ref() != Some(&address) || has_new_authority;
                    moves_at = must_move.then(|| some_time_within(spread));
                }
            }
            ToNode::Certificate(pem) => drop(store_credentials(Some(pem), None)),
            ToNode::Authorities { pem, certificate } => {
                let unstored_certificate = unstored_authorities.take().and_then(|(_, certificate)| certificate);
                unstored_authorities = Some((pem.clone(), certificate.clone().or(unstored_certificate)));
                tries_to_store.reset_immediately();
            }
            _ => {}
        }
        session.receive(message);
    }
}

fn some_time_within(spread: Duration) -> tokio::time::Instant {
    tokio::time::Instant::now() + spread.mul_f64(fastrand::f64())
}
