//! The list of what an archive has put into its folder. It is kept beside the node's copy of the archive.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stoker_io::durable;

use crate::blobs;
use crate::state::StateDir;

/// By their paths below the folder, so a folder comes before what is in it.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Manifest(pub BTreeMap<PathBuf, Entry>);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Folder { mode: u32 },
    File { mode: u32, digest: String },
    Link { target: PathBuf },
}

impl Manifest {
    pub fn has_file(&self, below: &Path, content: &str) -> bool {
        matches!(self.0.get(below), Some(Entry::File { digest, .. }) if digest == content)
    }

    fn path(digest: &str, strip: u32, state: &StateDir) -> anyhow::Result<PathBuf> {
        Ok(blobs::path(state, digest)?.with_extension(format!("manifest-{strip}")))
    }

    /// Gives `None` if the node has never unpacked that archive in that way.
    pub fn load(digest: &str, strip: u32, state: &StateDir) -> anyhow::Result<Option<Self>> {
        let stored = durable::read(&Self::path(digest, strip, state)?)?;
        Ok(stored.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
    }

    pub fn save(&self, digest: &str, strip: u32, state: &StateDir) -> anyhow::Result<()> {
        Ok(durable::write(&Self::path(digest, strip, state)?, serde_json::to_vec(self)?.as_slice())?)
    }
}
