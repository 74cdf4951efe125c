//! The layout of the agent's state folder. Only root can enter it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::durable;

#[derive(Clone, Debug)]
pub struct StateDir(PathBuf);

impl StateDir {
    pub fn new(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn create(&self) -> anyhow::Result<()> {
        let create = || {
            fs::create_dir_all(&self.0)?;
            fs::set_permissions(&self.0, Permissions::from_mode(0o700))?;
            for folder in [self.attempts(), self.settled(), self.blobs(), self.originals(), self.applied()] {
                fs::create_dir_all(folder)?;
            }
            durable::sync_folder(&self.0)?;
            durable::sync_parent(&self.0)
        };
        create().with_context(|| format!("cannot set up {}; the agent must run as root", self.0.display()))
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// The node's private key, made before enrolment so that a repeated join proves the same key.
    pub fn key(&self) -> PathBuf {
        self.0.join("key.pem")
    }

    pub fn identity(&self) -> PathBuf {
        self.0.join("identity.json")
    }

    pub fn ledger(&self) -> PathBuf {
        self.0.join("ledger.json")
    }

    /// A folder for each attempt that the controller has not acknowledged.
    pub fn attempts(&self) -> PathBuf {
        self.0.join("attempts")
    }

    /// The results of acknowledged attempts.
    pub fn settled(&self) -> PathBuf {
        self.0.join("settled")
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    /// Copies of the files that steps replaced.
    pub fn originals(&self) -> PathBuf {
        self.0.join("originals")
    }

    /// For each step, the job that last succeeded.
    pub fn applied(&self) -> PathBuf {
        self.0.join("applied")
    }

    /// Held by the running agent, so that two never share a journal.
    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }
}
