//! The service that nodes call. Who they are comes from the certificate alone.

use futures_util::stream::{self, BoxStream, StreamExt};
use stoker_proto::agent_server::Agent;
use stoker_proto::{Chunk, FetchRequest, FromAgent, Nothing, PackageRequest, ToAgent, from_agent};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, internal, invalid, tls};
use crate::names::NodeName;

fn node<T>(request: &Request<T>) -> Result<(NodeName, String), Status> {
    let caller = tls::caller(request)?;
    Ok((caller.name.parse().map_err(invalid)?, caller.key))
}

#[tonic::async_trait]
impl Agent for Api {
    type AttachStream = UnboundedReceiverStream<Result<ToAgent, Status>>;
    type FetchPackageStream = BoxStream<'static, Result<Chunk, Status>>;
    type FetchStream = BoxStream<'static, Result<Chunk, Status>>;

    async fn attach(&self, request: Request<Streaming<FromAgent>>) -> Result<Response<Self::AttachStream>, Status> {
        let (node, key) = node(&request)?;
        let mut incoming = request.into_inner();
        let Some(from_agent::Message::Hello(hello)) = incoming.message().await?.and_then(|first| first.message) else {
            return Err(invalid("a stream must open with Hello"));
        };
        // Unbounded, so that a slow node never holds the engine up. It gets one message for each that it sends.
        let (outbox, outgoing) = mpsc::unbounded_channel();
        let engine = self.engine.clone();
        // A task of its own, so that a node that is attached is detached, whenever its call is dropped.
        tokio::spawn(async move {
            if let Err(refusal) = engine.attach(node.clone(), key, hello, outbox.clone()).await {
                return drop(outbox.send(Err(refusal)));
            }
            tracing::debug!("{node} is online");
            while let Ok(Some(FromAgent { message })) = incoming.message().await {
                // A kind of message that this controller does not know is from a newer agent.
                let Some(message) = message else { continue };
                if !engine.receive(node.clone(), outbox.clone(), message).await.unwrap_or(false) {
                    break;
                }
            }
            tracing::info!("the stream of {node} has ended");
            // It fails only if the engine has started over, and then no node is attached.
            let _ = engine.detach(node, outbox).await;
        });
        Ok(Response::new(UnboundedReceiverStream::new(outgoing)))
    }

    async fn ping(&self, _: Request<Nothing>) -> Result<Response<Nothing>, Status> {
        Ok(Response::new(Nothing {}))
    }

    async fn leave(&self, request: Request<Nothing>) -> Result<Response<Nothing>, Status> {
        let (node, key) = node(&request)?;
        self.engine.leave(node.clone(), key).await?;
        tracing::info!("{node} has left");
        Ok(Response::new(Nothing {}))
    }

    async fn fetch_package(
        &self,
        request: Request<PackageRequest>,
    ) -> Result<Response<Self::FetchPackageStream>, Status> {
        let content = self.shelf.matching(request.get_ref()).await?;
        Ok(Response::new(content.map(|data| Ok(Chunk { data: data?.into() })).boxed()))
    }

    async fn fetch(&self, request: Request<FetchRequest>) -> Result<Response<Self::FetchStream>, Status> {
        let (node, key) = node(&request)?;
        let FetchRequest { digest, offset } = request.into_inner();
        let wanted = digest.clone();
        if !self.engine.call(move |scheduler| scheduler.may_fetch(&node, &key, &wanted)).await? {
            return Err(Status::permission_denied("no running task of this node has that file"));
        }
        let chunks = stream::try_unfold((self.store.clone(), digest, offset), |(store, digest, offset)| async move {
            let data = store.blob_chunk(&digest, offset).await.map_err(internal)?;
            let next = offset + data.len() as u64;
            Ok((next > offset).then_some((Chunk { data }, (store, digest, next))))
        });
        Ok(Response::new(chunks.boxed()))
    }
}
