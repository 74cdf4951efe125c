//! The layout of the agent's state folder. Only root can enter it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use stoker_io::durable;

pub const DEFAULT: &str = stoker_model::folders::AGENT;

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
            for folder in [
                self.attempts(),
                self.settled(),
                self.blobs(),
                self.originals(),
                self.backups(),
                self.overwriting(),
                self.applied(),
                self.ledger_steps(),
            ] {
                fs::create_dir_all(folder)?;
            }
            durable::sync_folder(&self.0)?;
            durable::sync_parent(&self.0)
        };
        create().with_context(|| format!("cannot set up {}; the agent must run as root", self.0.display()))
    }

    /// Stands in for this folder while its disk is full, until the next boot.
    pub fn in_memory(&self) -> Self {
        Self(Path::new("/run/stoker-agent").join(self.0.strip_prefix("/").unwrap_or(&self.0)))
    }

    pub fn is_default(&self) -> bool {
        self.0 == Path::new(DEFAULT)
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

    pub fn ledger_index(&self) -> PathBuf {
        self.0.join("ledger.json")
    }

    /// The ledger's record of each step.
    pub fn ledger_steps(&self) -> PathBuf {
        self.0.join("ledger")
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

    /// Copies of managed files that somebody else had changed.
    pub fn backups(&self) -> PathBuf {
        self.0.join("backups")
    }

    /// The old and the new content of the file that is being written in place.
    pub fn overwriting(&self) -> PathBuf {
        self.0.join("overwriting")
    }

    /// While packages are being installed: the services that they were not allowed to restart.
    pub fn denied_restarts(&self) -> PathBuf {
        self.0.join("denied-restarts")
    }

    /// For each step, the job that last succeeded.
    pub fn applied(&self) -> PathBuf {
        self.0.join("applied")
    }

    /// What the running agent last said of itself.
    pub fn status(&self) -> PathBuf {
        self.0.join("status")
    }

    /// `join` and the service may both be writing the key or the identity. Each holds this meanwhile.
    pub fn lock_identity(&self) -> std::io::Result<File> {
        let folder = File::open(&self.0)?;
        folder.lock().map(|()| folder)
    }

    /// Two rotations at once could leave the node with a key that the controller has dropped.
    pub fn lock_key_rotation(&self) -> std::io::Result<File> {
        let file = File::create(self.0.join("key.lock"))?;
        file.lock().map(|()| file)
    }

    /// Keeps any other agent off this folder for as long as the file is open. Gives `None` if one is running.
    pub fn claim(&self) -> anyhow::Result<Option<File>> {
        let lock = File::create(self.0.join("lock"))
            .with_context(|| format!("cannot use {}; the agent must run as root", self.0.display()))?;
        // `status` holds it for a moment, to learn whether an agent does.
        for _ in 0..5 {
            if lock.try_lock().is_ok() {
                return Ok(Some(lock));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(None)
    }
}
