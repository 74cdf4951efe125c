//! Tells when a step's files may have changed, so that an idle agent need not compare them again and again.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use inotify::{Inotify, WatchMask};

use crate::ledger::OwnedPath;

/// So many paths cost too little for inotify to be worth it.
const FEW: usize = 64;

/// Root's watches are limited, and systemd needs some too.
const MAX_FOLDERS: usize = 1024;

/// How often watched paths are read all the same. inotify misses mounts, and another machine's write to a share.
const UNNOTIFIED: Duration = Duration::from_secs(60);

/// A file's owner is declared by a name, which these turn into a number.
const ACCOUNTS: [&str; 2] = ["/etc/passwd", "/etc/group"];

/// Sums up the metadata of some paths. It differs after any change to one of them.
type Stamp = u64;

/// One for each step.
#[derive(Default)]
pub struct Watch {
    /// `None` if the files must be compared whatever the next stamp is.
    stamp: Option<(Stamp, Instant)>,
    /// `None` if the paths are few, or some change to them would not be notified.
    inotify: Option<Inotify>,
}

impl Watch {
    /// Whether anything may have happened to the paths since the last call. It may read them all, so it blocks.
    pub fn may_have_changed(&mut self, paths: &[OwnedPath]) -> bool {
        if self.is_quiet() {
            return false;
        }
        let before = self.stamp.take().map(|(stamp, _)| stamp);
        let mut stamp = stamp_of(paths);
        if before.is_none() || stamp != before {
            // A folder may have been replaced. Only what is read after its watch has begun counts.
            self.inotify = (paths.len() > FEW).then(|| watch(paths)).flatten();
            stamp = if self.inotify.is_some() { stamp_of(paths) } else { stamp };
        }
        self.stamp = stamp.map(|stamp| (stamp, Instant::now()));
        before.is_none() || stamp != before
    }

    /// Takes the events that have come.
    fn is_quiet(&mut self) -> bool {
        let Some(inotify) = &mut self.inotify else { return false };
        let mut buffer = [0; 4096];
        // It fails once no event is left.
        let reads = std::iter::from_fn(|| inotify.read_events(&mut buffer).ok().map(drop)).take(1024).count();
        reads == 0 && self.stamp.is_some_and(|(_, at)| at.elapsed() < UNNOTIFIED)
    }
}

fn all(paths: &[OwnedPath]) -> impl Iterator<Item = (&Path, bool)> {
    paths
        .iter()
        .map(|owned| (owned.path.as_path(), owned.follows_link))
        .chain(ACCOUNTS.map(|path| (Path::new(path), true)))
}

fn metadata((path, follows_link): (&Path, bool)) -> Option<Metadata> {
    if follows_link { fs::metadata(path).ok() } else { fs::symlink_metadata(path).ok() }
}

/// Gives `None` if a file has changed so lately that it could change again without its time stamp moving.
fn stamp_of(paths: &[OwnedPath]) -> Option<Stamp> {
    let now = stoker_model::wall_clock() / 1000;
    let mut hasher = DefaultHasher::new();
    for found in all(paths).map(metadata) {
        // A folder's time moves with what is in it.
        let changed = found.as_ref().filter(|it| !it.is_dir()).map(|it| (it.len(), it.ctime(), it.ctime_nsec()));
        if changed.is_some_and(|(_, seconds, _)| now.abs_diff(seconds) <= 2) {
            return None;
        }
        (found.map(|it| (it.dev(), it.ino(), it.mode(), it.uid(), it.gid())), changed).hash(&mut hasher);
    }
    Some(hasher.finish())
}

/// Watches every folder on the way to each path.
fn watch(paths: &[OwnedPath]) -> Option<Inotify> {
    let mut folders = BTreeSet::<PathBuf>::new();
    for (path, follows_link) in all(paths) {
        let real = follows_link.then(|| fs::canonicalize(path).ok()).flatten();
        let parent = real.as_deref().unwrap_or(path).parent()?;
        if !folders.contains(parent) {
            let real_parent = fs::canonicalize(parent).unwrap_or_default();
            folders.extend(parent.ancestors().chain(real_parent.ancestors()).map(Into::into));
        }
        folders.extend(real.iter().flat_map(|_| path.ancestors().skip(1)).map(Into::into));
        // A write through another hard link is not notified in this folder.
        let is_reached_elsewhere = |file: Metadata| file.is_file() && file.nlink() > 1;
        if metadata((path, follows_link)).is_some_and(is_reached_elsewhere) || folders.len() > MAX_FOLDERS {
            return None;
        }
    }
    let inotify = Inotify::init().ok()?;
    let changes = WatchMask::MODIFY | WatchMask::ATTRIB | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
    for folder in folders.iter().filter(|folder| folder.is_dir()) {
        inotify.watches().add(folder, changes | WatchMask::CLOSE_WRITE).ok()?;
    }
    Some(inotify)
}
