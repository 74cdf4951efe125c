//! Fetches a step's `source` files from the controller.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use stoker_io::durable;
use stoker_model::digest::{self, Hasher};
use stoker_model::step::Blob;
use stoker_node::blobs;
use stoker_node::state::StateDir;
use stoker_patch::Decoder;
use stoker_proto::agent_client::AgentClient;
use stoker_proto::{Chunk, FetchRequest, FetchSmallRequest};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tonic::Streaming;
use tonic::transport::Channel;

/// How many digests fit in a request, with room to spare.
pub const SMALL_AT_ONCE: usize = 20_000;

/// How many chunks may wait to be written.
const BACKLOG: usize = 16;

/// Fetches small blobs in one stream. If that breaks, those that have arrived are kept.
pub async fn fetch_small(state: &StateDir, channel: Channel, digests: &[String]) -> anyhow::Result<()> {
    let paths = digests.iter().map(|digest| Ok((digest.clone(), blobs::path(state, digest)?)));
    let paths = paths.collect::<anyhow::Result<Vec<_>>>()?;
    let request = FetchSmallRequest { digests: digests.into() };
    let chunks = AgentClient::new(channel).fetch_small(request).await?.into_inner();
    let folder = state.blobs();
    receive(chunks, move |arrived| store_small(&folder, &paths, arrived)).await
}

/// `blobs` are their digests and paths, in the order in which they arrive.
fn store_small(folder: &Path, blobs: &[(String, PathBuf)], mut arrived: mpsc::Receiver<Chunk>) -> anyhow::Result<()> {
    let folder = File::open(folder)?;
    let are_many = blobs.len() >= durable::MANY_FILES;
    let mut drafts = Vec::new();
    for ((digest, path), Chunk { data: content, .. }) in
        blobs.iter().zip(std::iter::from_fn(|| arrived.blocking_recv()))
    {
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
///
/// The controller may send the blob as its difference from `base`, which the node must have.
pub async fn fetch(state: &StateDir, channel: Channel, blob: &Blob, base: Option<&str>) -> anyhow::Result<()> {
    let whole = blobs::path(state, &blob.digest)?;
    let mut decoder = Decoder::new(base.map(|base| anyhow::Ok(File::open(blobs::path(state, base)?)?)).transpose()?);
    let mut partial = spawn_blocking(move || Partial::open(whole)).await??;
    let request = FetchRequest {
        digest: blob.digest.clone(),
        offset: partial.resumed_at,
        takes_patches: true,
        base: base.unwrap_or_default().into(),
    };
    let chunks = AgentClient::new(channel).fetch(request).await?.into_inner();
    let store = move |mut arrived: mpsc::Receiver<Chunk>| {
        while let Some(chunk) = arrived.blocking_recv() {
            partial.append(&decoder.decode(chunk)?)?;
        }
        Ok(partial)
    };
    let partial = receive(chunks, store).await?;
    let expected = blob.digest.clone();
    spawn_blocking(move || partial.finish(&expected)).await?
}

/// Has another thread `store` the chunks. If the stream breaks, those that have arrived are stored all the same.
async fn receive<T: Send + 'static>(
    mut chunks: Streaming<Chunk>,
    store: impl FnOnce(mpsc::Receiver<Chunk>) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, arrived) = mpsc::channel(BACKLOG);
    let storing = spawn_blocking(move || store(arrived));
    let pass_on = async move {
        while let Some(chunk) = chunks.message().await? {
            sender.send(chunk).await?;
        }
        anyhow::Ok(())
    };
    let passed_on = pass_on.await;
    let stored = storing.await??;
    passed_on.map(|()| stored)
}

/// The start of a blob, with its hash so far.
struct Partial {
    file: File,
    path: PathBuf,
    whole: PathBuf,
    hasher: Hasher,
    resumed_at: u64,
}

impl Partial {
    fn open(whole: PathBuf) -> io::Result<Self> {
        let path = whole.with_extension("part");
        let file = File::options().create(true).read(true).append(true).open(&path)?;
        // The thread of a cancelled attempt may still be writing.
        file.lock()?;
        let mut hasher = Hasher::new();
        let resumed_at = io::copy(&mut &file, &mut hasher)?;
        Ok(Self { file, path, whole, hasher, resumed_at })
    }

    fn append(&mut self, data: &[u8]) -> io::Result<()> {
        self.hasher.update(data);
        // A part that fills the disk is not left there.
        self.file.write_all(data).inspect_err(|_| drop(fs::remove_file(&self.path)))
    }

    fn finish(self, expected: &str) -> anyhow::Result<()> {
        if self.hasher.finish() != expected {
            fs::remove_file(&self.path)?;
            ensure!(self.resumed_at > 0, "what arrived does not have the expected digest");
            return Ok(());
        }
        self.file.sync_all()?;
        fs::rename(&self.path, &self.whole)?;
        Ok(durable::sync_parent(&self.whole)?)
    }
}
