//! The node's copies of `source` files, fetched before a step's unit starts so that `apply` needs no network.

use std::collections::BTreeSet;
use std::fs::{self};
use std::path::PathBuf;

use anyhow::ensure;
use stoker_model::job::Job;
use stoker_model::step::{Blob, Step};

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
