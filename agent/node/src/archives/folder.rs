//! The folder that an archive is unpacked into. It may belong to an ordinary user, so each path in it is reached
//! through a [`Place`].

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use super::extract::Owner;
use super::manifest::{Entry, Manifest};
use crate::files::{Backup, Digests, Place, attributes};
use crate::state::StateDir;

/// Gives `None` also where a link of an ordinary user's is in the way.
fn find(path: &Path) -> Option<(Place, Metadata)> {
    let place = Place::find(path, false).ok()??;
    let metadata = place.metadata().ok()??;
    Some((place, metadata))
}

/// The paths of the manifest that are not as it says. Those that `is_declared` are another resource's to judge.
pub fn differences(
    folder: &Path,
    manifest: &Manifest,
    owner: Owner,
    is_declared: impl Fn(&Path) -> bool,
    digests: &mut Digests,
) -> Vec<PathBuf> {
    let mut matches = |path: &Path, entry: &Entry| {
        let (place, metadata) = find(path)?;
        let found = attributes(&metadata);
        let is_same = match entry {
            Entry::Folder { mode } => metadata.is_dir() && found.mode & 0o777 == *mode,
            Entry::File { mode, digest } => found.mode == *mode && digests.of(path, &place).ok()? == *digest,
            Entry::Link { target } => fs::read_link(place.path()).ok()? == *target,
        };
        Some(is_same && found.uid == owner.uid && found.gid == owner.gid)
    };
    let entries = manifest.0.iter().map(|(below, entry)| (folder.join(below), entry));
    entries
        .filter(|(path, entry)| !is_declared(path) && matches(path, entry) != Some(true))
        .map(|(path, _)| path)
        .collect()
}

/// Whether nothing is at the path but, at most, an empty folder.
pub fn is_free(folder: &Path) -> io::Result<bool> {
    let Some(place) = Place::find(folder, false)? else { return Ok(true) };
    Ok(match place.metadata()? {
        Some(metadata) => metadata.is_dir() && place.list()?.is_empty(),
        None => true,
    })
}

/// The copies that are due of files which one of the manifests lists, and which have a content that none of them gives.
pub fn keep_changed(
    folder: &Path,
    manifests: &[Manifest],
    is_declared: impl Fn(&Path) -> bool,
    state: &StateDir,
    mut keep: impl FnMut(Backup) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let listed: BTreeSet<_> = manifests.iter().flat_map(|manifest| manifest.0.keys()).collect();
    for below in listed {
        let path = folder.join(below);
        let Some((place, _)) = find(&path).filter(|(_, metadata)| metadata.is_file() && !is_declared(&path)) else {
            continue;
        };
        let found = Digests::default().of(&path, &place)?;
        if !manifests.iter().any(|manifest| manifest.has_file(below, &found)) {
            keep(Backup::of_foreign(&place, &path, state)?)?;
        }
    }
    Ok(())
}

/// Removes what the manifests list. A folder with anything else in it stays.
pub fn remove_unpacked(folder: &Path, manifests: &[Manifest], is_declared: impl Fn(&Path) -> bool) -> io::Result<()> {
    let listed: BTreeSet<_> = manifests.iter().flat_map(|manifest| manifest.0.keys()).collect();
    for path in listed.into_iter().rev().map(|below| folder.join(below)).filter(|path| !is_declared(path)) {
        match find(&path) {
            Some((place, metadata)) if !metadata.is_dir() => fs::remove_file(place.path())?,
            Some((place, _)) if place.list()?.is_empty() => fs::remove_dir(place.path())?,
            _ => {}
        }
    }
    find(folder).map_or(Ok(()), |(place, _)| Ok(nix::unistd::syncfs(place.folder())?))
}
