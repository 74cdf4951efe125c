//! Fetches a step's `source` files from the controller.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use stoker_io::durable;
use stoker_model::digest;
use stoker_model::step::Blob;
use stoker_node::blobs;
use stoker_node::state::StateDir;
use stoker_proto::agent_client::AgentClient;
use stoker_proto::{FetchRequest, FetchSmallRequest};
use tokio::sync::mpsc;
use tonic::transport::Channel;

/// How many digests fit in a request, with room to spare.
pub const SMALL_AT_ONCE: usize = 20_000;

/// How many small blobs may wait to be written.
const BACKLOG: usize = 16;

/// Fetches small blobs in one stream. If that breaks, those that have arrived are kept.
pub async fn fetch_small(state: &StateDir, channel: Channel, digests: &[String]) -> anyhow::Result<()> {
    let paths = digests.iter().map(|digest| Ok((digest.clone(), blobs::path(state, digest)?)));
    let paths = paths.collect::<anyhow::Result<Vec<_>>>()?;
    let request = FetchSmallRequest { digests: digests.into() };
    let mut chunks = AgentClient::new(channel).fetch_small(request).await?.into_inner();
    let (contents, arrived) = mpsc::channel(BACKLOG);
    let folder = state.blobs();
    let storing = tokio::task::spawn_blocking(move || store_small(&folder, &paths, arrived));
    let receive = async move {
        while let Some(chunk) = chunks.message().await? {
            contents.send(chunk.data).await?;
        }
        anyhow::Ok(())
    };
    let received = receive.await;
    storing.await?.and(received)
}

/// `blobs` are their digests and paths, in the order in which they arrive.
fn store_small(folder: &Path, blobs: &[(String, PathBuf)], mut arrived: mpsc::Receiver<Vec<u8>>) -> anyhow::Result<()> {
    let folder = File::open(folder)?;
    let are_many = blobs.len() >= durable::MANY_FILES;
    let mut drafts = Vec::new();
    for ((digest, path), content) in blobs.iter().zip(std::iter::from_fn(|| arrived.blocking_recv())) {
        ensure!(digest::of(&content) == *digest, "what arrived does not have the expected digest");
        let mut draft = tempfile::NamedTempFile::new_in(durable::parent(path))?;
        draft.write_all(&content)?;
        if !are_many {
            draft.as_file().sync_all()?;
        }
        drafts.push((draft.into_temp_path(), path));
    }
    if are_many {
        durable::sync_file_system(&folder)?;
    }
    drafts.into_iter().try_for_each(|(draft, path)| draft.persist(path))?;
    Ok(folder.sync_all()?)
}

/// Fetches a blob, going on from where an earlier try stopped. If that part turns out wrong, as after a power
/// cut, it is dropped, and the blob is still missing. A failure of the connection is a [`tonic::Status`].
pub async fn fetch(state: &StateDir, channel: Channel, blob: &Blob) -> anyhow::Result<()> {
    let whole = blobs::path(state, &blob.digest)?;
    let partial = whole.with_extension("part");
    let mut file = File::options().create(true).append(true).open(&partial)?;
    let offset = file.metadata()?.len();
    let request = FetchRequest { digest: blob.digest.clone(), offset };
    let mut chunks = AgentClient::new(channel).fetch(request).await?.into_inner();
    while let Some(chunk) = chunks.message().await? {
        // A part that fills the disk is not left there.
        file.write_all(&chunk.data).inspect_err(|_| drop(fs::remove_file(&partial)))?;
    }
    let expected = blob.digest.clone();
    tokio::task::spawn_blocking(move || {
        if digest::of_reader(File::open(&partial)?)? != expected {
            fs::remove_file(&partial)?;
            ensure!(offset > 0, "what arrived does not have the expected digest");
            return Ok(());
        }
        file.sync_all()?;
        fs::rename(&partial, &whole)?;
        Ok(durable::sync_parent(&whole)?)
    })
    .await
    .context("verifying it failed")?
}
