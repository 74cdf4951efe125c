//! Keeps a copy of a managed file that somebody else has changed, before Stoker overwrites or deletes it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fmt, io};

use stoker_io::durable;
use stoker_model::digest;

use super::place::Place;
use super::restore::copy_of;
use super::{Wanted, block};
use crate::ledger::{Content, Ledger, Original, OwnedPath, Role};
use crate::state::StateDir;

const KEPT_DAYS: u64 = 30;
const KEPT_FOR: Duration = Duration::from_secs(KEPT_DAYS * 24 * 60 * 60);
const PRUNE_EVERY: Duration = Duration::from_secs(60 * 60);

/// A copy that is due. Its path holds the time of the file's last change, so a plan can name it.
pub struct Backup {
    file: File,
    folder: PathBuf,
    path: PathBuf,
    /// What it is a copy of, for messages.
    subject: String,
}

/// Completes a sentence that starts with "keep" or "kept".
impl fmt::Display for Backup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a copy of {} for {KEPT_DAYS} days as {}", self.subject, self.path.display())
    }
}

impl Backup {
    fn of(file: File, path: &Path, subject: String, state: &StateDir) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let since_epoch = Duration::from_secs(metadata.ctime().unsigned_abs())
            + Duration::from_nanos(metadata.ctime_nsec().unsigned_abs());
        let folder = state.backups().join(humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch).to_string());
        Ok(Self { file, path: folder.join(path.strip_prefix("/").unwrap_or(path)), folder, subject })
    }

    /// What writing the file would destroy. A file that no step owns yet is kept as the path's original.
    pub fn before_write(wanted: &Wanted, ledger: &Ledger, state: &StateDir) -> io::Result<Option<Self>> {
        if !ledger.originals.contains_key(&wanted.owned.path) {
            return Ok(None);
        }
        let is_own = |content: &Content| wanted.previous_contents.contains(content) || wanted.content() == *content;
        Self::of_changed(&wanted.owned, is_own, ledger, state)
    }

    /// What releasing the path would destroy.
    pub fn before_release(owned: &OwnedPath, ledger: &Ledger, state: &StateDir) -> io::Result<Option<Self>> {
        if !ledger.originals.contains_key(&owned.path) || owned.role == Role::Initial {
            return Ok(None);
        }
        let changed = Self::of_changed(owned, |content| owned.contents.contains(content), ledger, state)?;
        if !super::restore::has_appeared(owned)? {
            return Ok(changed);
        }
        // What has appeared stays, so it is the original that would be lost.
        let is_replaced = changed.is_some() || !owned.path.is_file();
        if is_replaced { Self::of_original(&owned.path, ledger, state) } else { Ok(None) }
    }

    /// Of the file that was at the path before Stoker, if there was one.
    pub fn of_original(path: &Path, ledger: &Ledger, state: &StateDir) -> io::Result<Option<Self>> {
        let Some(Original::File(_)) = ledger.originals.get(path) else { return Ok(None) };
        let subject = format!("the original {}", path.display());
        Self::of(File::open(copy_of(path, state))?, path, subject, state).map(Some)
    }

    fn of_changed(
        owned: &OwnedPath,
        is_own: impl Fn(&Content) -> bool,
        ledger: &Ledger,
        state: &StateDir,
    ) -> io::Result<Option<Self>> {
        let Some(place) = Place::find(&owned.path, owned.follows_link)? else { return Ok(None) };
        if !place.metadata()?.is_some_and(|metadata| metadata.is_file()) {
            return Ok(None);
        }
        let found = match &owned.block {
            None => digest::of_reader(place.open()?)?,
            Some(markers) => match block::section(&place.read()?, markers) {
                // A block that is not there loses nothing, and one whose markers are amiss is not touched.
                Ok([]) | Err(_) => return Ok(None),
                Ok(section) => digest::of(section),
            },
        };
        let content = Content::Digest(found.clone());
        let is_original = || match (&owned.block, ledger.originals.get(&owned.path)) {
            (None, Some(Original::File(_))) => {
                Ok(digest::of_reader(File::open(copy_of(&owned.path, state))?)? == found)
            }
            _ => io::Result::Ok(false),
        };
        let is_other_steps =
            || ledger.owned_paths().any(|other| other.same_place(owned) && other.contents.contains(&content));
        if is_own(&content) || is_original()? || is_other_steps() {
            return Ok(None);
        }
        Self::of_foreign(&place, &owned.path, state).map(Some)
    }

    /// Of the regular file at the place, whose content is known not to be Stoker's.
    pub fn of_foreign(place: &Place, path: &Path, state: &StateDir) -> io::Result<Self> {
        Self::of(place.open()?, path, format!("{}, which was changed outside Stoker,", path.display()), state)
    }

    pub fn keep(&self) -> io::Result<()> {
        fs::create_dir_all(durable::parent(&self.path))?;
        durable::write(&self.path, &self.file)?;
        // The folder's time tells when the copy may go.
        File::open(&self.folder)?.set_modified(SystemTime::now())?;
        let made = self.path.ancestors().skip(1).take_while(|folder| folder.starts_with(&self.folder));
        made.into_iter().try_for_each(durable::sync_parent)
    }
}

/// Removes the copies whose time is up, for as long as the agent runs.
pub async fn keep_pruning(state: StateDir) {
    loop {
        if let Err(error) = prune(&state) {
            tracing::warn!("cannot remove old copies from {}: {error}", state.backups().display());
        }
        tokio::time::sleep(PRUNE_EVERY).await;
    }
}

fn prune(state: &StateDir) -> io::Result<()> {
    for entry in fs::read_dir(state.backups())? {
        let entry = entry?;
        if entry.metadata()?.modified()?.elapsed().is_ok_and(|age| age > KEPT_FOR) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}
