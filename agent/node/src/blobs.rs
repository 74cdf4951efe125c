//! The node's copies of `source` files and downloads, by their digests. The agent fetches a `source` file before the step's
//! unit starts, so that `apply` needs no controller.

use std::collections::BTreeSet;
use std::fs::{self};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use stoker_model::job::Job;
use stoker_model::step::{Blob, Step};

use crate::applied;
use crate::ledger::StepKey;
use crate::state::StateDir;

pub fn path(state: &StateDir, digest: &str) -> anyhow::Result<PathBuf> {
    ensure!(digest.len() == 64 && digest.bytes().all(|byte| byte.is_ascii_hexdigit()), "a file's digest is malformed");
    Ok(state.blobs().join(digest))
}

/// The blobs that a job names, each with a path that it is for.
pub fn of(job: &Job) -> impl Iterator<Item = (&str, &Blob)> {
    job.work.step().into_iter().flat_map(Step::blobs)
}

/// The digests of all that the node keeps a copy of for the step.
pub fn digests(step: &Step) -> impl Iterator<Item = &str> {
    step.forms().filter_map(|(_, form)| form.stored_digest())
}

/// The large blobs that a step had when it last succeeded, each with its path. A new blob is fetched as its difference
/// from one of them.
pub struct Bases(Vec<(String, Blob)>);

impl Bases {
    /// If the last job cannot be read, there are none.
    pub fn for_job(job: &Job, state: &StateDir) -> Self {
        let earlier = applied::step(state, &StepKey::of(job)).unwrap_or_default().unwrap_or_default();
        let is_here = |blob: &Blob| path(state, &blob.digest).is_ok_and(|path| path.exists());
        let large = earlier.blobs().filter(|(_, blob)| !blob.is_small() && is_here(blob));
        Self(large.map(|(path, blob)| (path.to_owned(), blob.clone())).collect())
    }

    /// The digest of the one at the same path. A release's path often holds its version, so the next best has the same
    /// file name, and then the nearest size.
    pub fn pick(&self, path: &str, blob: &Blob) -> Option<&str> {
        let distance = |(other_path, other): &&(String, Blob)| {
            let has_other_name = Path::new(other_path).file_name() != Path::new(path).file_name();
            (other_path != path, has_other_name, other.size.abs_diff(blob.size))
        };
        self.0.iter().min_by_key(distance).map(|(_, base)| base.digest.as_str())
    }
}

/// Removes every copy but those in `keep`. What belongs to a copy has its name, with an extension.
pub fn prune(state: &StateDir, keep: &BTreeSet<&str>) -> std::io::Result<()> {
    for entry in fs::read_dir(state.blobs())? {
        let path = entry?.path();
        if !path.file_stem().and_then(|stem| stem.to_str()).is_some_and(|digest| keep.contains(digest)) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_base_is_at_the_same_path_or_has_the_same_name_or_the_nearest_size() {
        let had = [("/opt/1/app", 10), ("/opt/1/tool", 20), ("/usr/bin/app", 90)];
        let bases = Bases(had.map(|(path, size)| (path.into(), Blob { digest: path.into(), size })).into());
        let picked = ["/usr/bin/app", "/opt/2/app", "/opt/2/other"]
            .map(|path| bases.pick(path, &Blob { digest: String::new(), size: 21 }).unwrap());
        assert_eq!(picked, ["/usr/bin/app", "/opt/1/app", "/opt/1/tool"]);
    }
}
