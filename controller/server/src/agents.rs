//! The service that nodes call. Who they are comes from the certificate alone.

use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use rcgen::PublicKeyData;
use stoker_engine::{Outbox, StreamEnd};
use stoker_model::digest;
use stoker_model::job::AUTHORITIES;
use stoker_model::names::NodeName;
use stoker_model::protocol::{FromNode, ToNode};
use stoker_pki::{Caller, Party};
use stoker_proto::agent_server::Agent;
use stoker_proto::{
    Chunk, Facts, FetchRequest, FetchSmallRequest, FromAgent, Nothing, PackageRequest, ReplaceKeyRequest,
    ReplaceKeyResponse, ToAgent,
};
use stoker_scheduler::{Command, KeyChange};
use stoker_store::Store;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Response, Status, Streaming};

use super::access::{Audit, Entry, Refused, Relayed};
use super::authorities::Authorities;
use super::cluster::{self, Roster};
use super::engine::Engine;
use super::metrics::Metrics;
use super::node_certificate::NodeCertificate;
use super::package_repository::PackageRepository;
use super::patches::Patches;
use super::redaction::Redactor;
use super::status::{internal, invalid, of_engine, of_stream_end, refused};
use super::transfers::Links;
use super::{blob_reader, tls};

/// How many are read in one query, and held in memory for one node.
const SMALL_BLOBS_AT_ONCE: usize = 32;

fn node<T>(request: &Request<T>) -> Result<(NodeName, Caller), Status> {
    let caller = tls::caller(request)?;
    Ok((caller.name.parse().map_err(invalid)?, caller))
}

fn plain(data: Vec<u8>) -> Chunk {
    Chunk { data: data.into(), patch: None }
}

#[derive(Clone)]
pub struct AgentService {
    pub engine: Engine,
    pub store: Store,
    pub audit: Audit,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
    pub metrics: Metrics,
    pub packages: PackageRepository,
    pub links: Links,
    pub patches: Patches,
}

impl AgentService {
    /// A removed node's certificate is as good as ever, so every call is held against the fleet.
    async fn require_enrolled(&self, (node, Caller { key, .. }): (NodeName, Caller)) -> Result<(), Status> {
        self.engine.look(move |scheduler| scheduler.fleet().verify(&node, &key)).await?.map_err(refused)
    }

    /// If it cannot be stored, the engine ends the stream once it can store again.
    async fn note_authority(&self, node: &NodeName, caller: &Caller) {
        if self.authorities.trust().outgoing.is_some() {
            let note = Command::NoteAuthority { node: node.clone(), authority: caller.authority.clone() };
            drop(self.engine.command(note).await);
        }
    }

    /// Passes a node's messages to the engine, and sends it a new certificate or new addresses whenever those are
    /// due. If the stream was relayed, it gives how long the node had been silent at the end.
    async fn serve_stream(
        &self,
        node: &NodeName,
        mut certificate: NodeCertificate,
        mut incoming: Streaming<FromAgent>,
        outbox: &Outbox,
        mut roster: watch::Receiver<Roster>,
    ) -> Option<Duration> {
        let shown_authority = certificate.latest.authority.clone();
        let mut authorities = self.authorities.changes();
        let mut renewal_checks = tokio::time::interval(self.authorities.trust().current.check_interval());
        let mut redactor = Redactor::new(&self.engine, node);
        let mut _counted = self.metrics.count_certificate(certificate.latest.expires);
        loop {
            tokio::select! {
                biased;
                _ = renewal_checks.tick() => {
                    if let Err(retired) = self.authorities.require(&shown_authority) {
                        drop(outbox.send(Err(StreamEnd::Failed(retired.into()))));
                        return None;
                    }
                    let trust = self.authorities.trust();
                    let accepts_current = roster.borrow().others_unaware_of(&trust.current.name).next().is_none();
                    if let Ok(Some(message)) = certificate.next_message(&trust, accepts_current).map_err(internal) {
                        _counted = self.metrics.count_certificate(certificate.latest.expires);
                        drop(outbox.send(Ok(message.into())));
                    }
                }
                Ok(()) = authorities.changed() => renewal_checks.reset_immediately(),
                Ok(()) = roster.changed(), if self.store.is_shared() => {
                    let addresses = roster.borrow_and_update().addresses_for(node);
                    drop(outbox.send(Ok(ToNode::Addresses(addresses).into())));
                    renewal_checks.reset_immediately();
                }
                received = incoming.message() => {
                    let Some(message) = received.ok()? else { return cluster::silence(&incoming.trailers().await.ok()??) };
                    // A kind of message that this controller does not know is from a newer agent.
                    let Some(message) = message.into_model() else { continue };
                    if let FromNode::Transfer(id, reply) = message {
                        self.links.receive(node, id, reply);
                        continue;
                    }
                    // If that fails, the node sends it again on its next stream.
                    // The future is boxed, since every idle stream would otherwise hold room for it.
                    let messages = Box::pin(redactor.redact(message)).await.map_err(|status| outbox.send(Err(StreamEnd::Failed(status.into())))).ok()?;
                    if messages.is_empty() {
                        continue;
                    }
                    // After a commit that failed, the engine ends the stream itself once it can store again.
                    if matches!(self.engine.inner.receive(node.clone(), outbox.clone(), messages).await, Ok(false)) {
                        return None;
                    }
                }
            }
        }
    }
}

#[tonic::async_trait]
impl Agent for AgentService {
    type AttachStream = BoxStream<'static, Result<ToAgent, Status>>;
    type FetchPackageStream = BoxStream<'static, Result<Chunk, Status>>;
    type FetchSmallStream = BoxStream<'static, Result<Chunk, Status>>;
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn attach(&self, request: Request<Streaming<FromAgent>>) -> Result<Response<Self::AttachStream>, Status> {
        let (node, caller) = node(&request)?;
        let peer = tls::peer(&request)?.clone();
        let is_relayed = request.extensions().get::<Relayed>().is_some();
        let mut incoming = request.into_inner();
        let Some(FromNode::Hello(hello)) = incoming.message().await?.and_then(FromAgent::into_model) else {
            return Err(invalid("a stream must open with Hello"));
        };
        let can_move = hello.facts.facts.abilities.iter().any(|ability| ability == AUTHORITIES);
        let trust = self.authorities.trust();
        let known = (!self.authorities.have_been_rotated()).then_some(trust);
        // Unbounded, so that a slow node never holds the engine up. It gets one message for each that it sends.
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let service = self.clone();
        // A task of its own, so that a node that is attached is detached, whenever its call is dropped.
        let mut roster = self.roster.clone();
        roster.mark_unchanged();
        let name = node.clone();
        tokio::spawn(async move {
            let mut silence = None;
            match service
                .engine
                .inner
                .attach(node.clone(), caller.key.clone(), hello, outbox.clone())
                .await
                .map_err(of_engine)
            {
                Err(refusal) => {
                    if refusal.code() == Code::PermissionDenied {
                        let entry = Entry { address: peer.address, action: "agent", target: node.to_string() };
                        service.audit.note_refusal(Refused::Other(String::new()), entry, &refusal).await;
                    }
                    drop(outbox.send(Err(StreamEnd::Failed(refusal.into()))))
                }
                Ok(()) => {
                    service.links.attach(&node, &outbox);
                    service.note_authority(&node, &caller).await;
                    let certificate = NodeCertificate::new(caller, can_move, known);
                    silence = service.serve_stream(&node, certificate, incoming, &outbox, roster).await;
                    service.links.detach(&node, &outbox);
                    tracing::info!(node = &*node, "the stream of {node} has ended");
                }
            }
            // If the controller that relayed has gone, nothing is known against the node.
            let silence = if is_relayed { silence.unwrap_or_default() } else { peer.silence() };
            // A node that is well may be silent until it is pinged.
            service.engine.inner.detach(node, outbox, silence.saturating_sub(super::PING)).await;
        });
        let service = self.clone();
        let introduce = move |mut message: Box<ToNode>| {
            if let ToNode::Welcome(welcome) = &mut *message {
                welcome.controller_version = env!("CARGO_PKG_VERSION").into();
                welcome.addresses = service.roster.borrow().addresses_for(&name);
            }
            ToAgent::from(*message)
        };
        Ok(Response::new(UnboundedReceiverStream::new(outgoing).map_ok(introduce).map_err(of_stream_end).boxed()))
    }

    async fn ping(&self, request: Request<Nothing>) -> Result<Response<Nothing>, Status> {
        self.require_enrolled(node(&request)?).await?;
        Ok(Response::new(Nothing {}))
    }

    async fn leave(&self, request: Request<Facts>) -> Result<Response<Nothing>, Status> {
        let (node, caller) = node(&request)?;
        let facts = Box::new(request.into_inner().into());
        self.engine.command(Command::Leave { node: node.clone(), key: caller.key, facts }).await?;
        tracing::info!(node = &*node, "{node} has left");
        Ok(Response::new(Nothing {}))
    }

    async fn replace_key(&self, request: Request<ReplaceKeyRequest>) -> Result<Response<ReplaceKeyResponse>, Status> {
        let (node, caller) = node(&request)?;
        let ReplaceKeyRequest { signing_request, facts } = request.into_inner();
        let key = tls::requested_key(&signing_request)?;
        let trust = self.authorities.trust();
        let certificate = trust.current.certify(Party::Node, &node, "", &key).map_err(internal)?;
        let facts = facts.unwrap_or_default().into();
        let change = KeyChange { node: node.clone(), key: caller.key, next_key: digest::of(key.der_bytes()), facts };
        self.engine.command(Command::AnnounceKey(Box::new(change))).await?;
        tracing::info!(node = &*node, "{node} has a new key");
        Ok(Response::new(ReplaceKeyResponse { certificate, authority: trust.pem() }))
    }

    async fn fetch_package(
        &self,
        request: Request<PackageRequest>,
    ) -> Result<Response<Self::FetchPackageStream>, Status> {
        self.require_enrolled(node(&request)?).await?;
        let content = self.packages.matching(request.get_ref()).await?;
        Ok(Response::new(content.map(|data| Ok(Chunk { data: data?, patch: None })).boxed()))
    }

    async fn fetch_small(
        &self,
        request: Request<FetchSmallRequest>,
    ) -> Result<Response<Self::FetchSmallStream>, Status> {
        let (node, Caller { key, .. }) = node(&request)?;
        let digests = request.into_inner().digests;
        let wanted = digests.clone();
        self.engine.look(move |scheduler| scheduler.may_fetch(&node, &key, &wanted)).await?.map_err(refused)?;
        let store = self.store.clone();
        let groups = stream::iter(digests).chunks(SMALL_BLOBS_AT_ONCE).then(move |digests| {
            let store = store.clone();
            async move { store.first_chunks(&digests).await.map_err(internal) }
        });
        let chunks = groups.map_ok(|blobs| stream::iter(blobs).map(|data| Ok(plain(data)))).try_flatten();
        Ok(Response::new(chunks.boxed()))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<Self::FetchStream>, Status> {
        let (node, Caller { key, .. }) = node(&request)?;
        let FetchRequest { digest, offset, takes_patches, base } = request.into_inner();
        let wanted = [digest.clone()];
        let stacks =
            self.engine.look(move |scheduler| scheduler.may_fetch(&node, &key, &wanted)).await?.map_err(refused)?;
        if takes_patches {
            let blob = blob_reader::drop_if_damaged(&self.store, &digest, self.store.blob(&digest).await).await?;
            let blob = blob.ok_or_else(|| Status::data_loss("the controller no longer has the file; deploy again"))?;
            // A patch tells what two blobs have in common, so the node cannot name just any as its base.
            let base = self.store.blob_of_stacks(&base, &stacks).await.unwrap_or_default();
            return Ok(Response::new(self.patches.clone().chunks(blob, base, offset).boxed()));
        }
        let chunks = stream::try_unfold((self.store.clone(), digest, offset), |(store, digest, offset)| async move {
            let data = blob_reader::stored_chunk(&store, &digest, offset).await?;
            let next = offset + data.len() as u64;
            Ok((next > offset).then_some((plain(data), (store, digest, next))))
        });
        Ok(Response::new(chunks.boxed()))
    }
}
