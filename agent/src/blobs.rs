//! The node's copies of `source` files, fetched before a step's unit starts so that `apply` needs no network.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use stoker_model::digest;
use stoker_model::job::Job;
use stoker_model::step::{Blob, Step};
use stoker_proto::FetchRequest;
use stoker_proto::agent_client::AgentClient;
use tonic::transport::Channel;

use crate::durable;
use crate::state::StateDir;

pub fn path(state: &StateDir, blob: &Blob) -> anyhow::Result<PathBuf> {
    ensure!(
        blob.digest.len() == 64 && blob.digest.bytes().all(|byte| byte.is_ascii_hexdigit()),
        "a file's digest is malformed"
    );
    Ok(state.blobs().join(&blob.digest))
}

/// The blobs that a job names, each with a path that it is for.
pub fn of(job: &Job) -> impl Iterator<Item = (&str, &Blob)> {
    job.work.step().into_iter().flat_map(Step::blobs)
}

/// Fetches a blob, going on from where an earlier try stopped. If that part turns out wrong, as after a power
/// cut, it is dropped, and the blob is still missing. A failure of the connection is a [`tonic::Status`].
pub async fn fetch(state: &StateDir, channel: Channel, blob: &Blob) -> anyhow::Result<()> {
    let whole = path(state, blob)?;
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

/// Removes every blob but those in `keep`.
pub fn prune(state: &StateDir, keep: &BTreeSet<&str>) -> std::io::Result<()> {
    for entry in fs::read_dir(state.blobs())? {
        let path = entry?.path();
        if !path.file_stem().and_then(|stem| stem.to_str()).is_some_and(|digest| keep.contains(digest)) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
