//! `storage-key rotate`. The new key is on the disk before the database has it, so a rotation that is cut short can be
//! repeated.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use stoker_io::durable::{self, write_private};
use stoker_pki::Authority;
use stoker_store::{ResealError, Server, Store};

use super::state::{STORAGE_KEY, StateDir, new_storage_key, seal_of};

/// The name starts as the key's does, so that a restore puts it aside.
fn next_key(state: &StateDir) -> PathBuf {
    state.root().join(STORAGE_KEY).with_added_extension("next")
}

pub fn refuse_half_rotated(state: &StateDir) -> anyhow::Result<()> {
    ensure!(!next_key(state).try_exists()?, "`controller storage-key rotate` was cut short; run it again");
    Ok(())
}

/// Gives the path of the key.
pub async fn rotate(root: PathBuf, server: Option<Server>) -> anyhow::Result<PathBuf> {
    let path = root.join(STORAGE_KEY);
    fs::metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
    let state = StateDir::claim(root)?;
    super::backup::refuse_half_restored(&state)?;
    let database = state.database(server)?;
    let pin = Authority::from_pem(&state.authority()?, Duration::ZERO)?.pin();

    let next = next_key(&state);
    let is_repeated = next.try_exists()?;
    if !is_repeated {
        write_private(&next, &new_storage_key()?)?;
    }
    let key = fs::read_to_string(&next)?;
    match Store::reseal(&database, state.seal()?, seal_of(&key)?, &pin).await {
        Ok(()) => write_private(&path, &key)?,
        Err(ResealError::Unknown(error)) => return Err(error.context("run the command again")),
        // The earlier try may have committed.
        Err(ResealError::NotBegun(error)) if is_repeated => return Err(error),
        Err(ResealError::NotBegun(error) | ResealError::RolledBack(error)) => {
            fs::remove_file(next)?;
            return Err(error);
        }
    }
    fs::remove_file(next)?;
    durable::sync_folder(state.root())?;
    Ok(path)
}
