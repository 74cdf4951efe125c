//! Keeps what was at a path before Stoker, and puts it back when no step owns the path any more.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::bail;
use stoker_io::durable;
use stoker_model::digest;

use super::place::{Place, attributes};
use super::write::{Properties, put_file, put_folder, put_link, remove, remove_in};
use super::{Batch, Wanted, block, public};
use crate::ledger::{
    Attributes, Content, ExtendedAttributes, Ledger, Markers, Original, OwnedPath, Role, SavedAttributes, Sets,
};
use crate::state::StateDir;

pub(super) fn copy_of(path: &Path, state: &StateDir) -> PathBuf {
    state.originals().join(digest::of(path.as_os_str().as_encoded_bytes()))
}

/// Notes what is at the path, unless that is known. Save the ledger before changing the path.
pub fn remember_original(wanted: &Wanted, ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<()> {
    let path = &wanted.owned.path;
    if ledger.originals.contains_key(path) || wanted.owned.role == Role::Initial {
        return Ok(());
    }
    let place = Place::find(path, wanted.owned.follows_link)?;
    let original = match &place {
        Some(place) if !ledger.node.folders.contains(path) => read_original(path, place, state)?,
        _ => Original::Missing,
    };
    if let (Original::File(_), Some(place)) = (&original, &place)
        && public::everyone_can_read(place, &place.open()?)
    {
        ledger.public_originals.insert(path.clone());
    }
    ledger.originals.insert(path.clone(), original);
    Ok(())
}

/// For an owned path inside an archive, whose new release has what is at `new` there. That is what a release of the path
/// must bring back from now on.
pub fn replace_original(
    path: &Path,
    new: Option<&Place>,
    ledger: &mut Ledger,
    state: &StateDir,
) -> anyhow::Result<ReplacedOriginal> {
    let copy = durable::found(File::open(copy_of(path, state)))?;
    let mut original = new.map_or(Ok(Original::Missing), |place| read_original(path, place, state))?;
    // A draft does not have the labels of its path yet.
    if let Original::File(saved) | Original::Folder(saved) = &mut original {
        saved.extended = None;
    }
    ledger.public_originals.remove(path);
    Ok(ReplacedOriginal { path: path.into(), original: ledger.originals.insert(path.into(), original), copy })
}

/// What [`replace_original`] has replaced.
pub struct ReplacedOriginal {
    path: PathBuf,
    original: Option<Original>,
    /// It has no name any more.
    copy: Option<File>,
}

impl ReplacedOriginal {
    pub fn put_back(self, ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<()> {
        let kept_at = copy_of(&self.path, state);
        match self.copy {
            Some(copy) => durable::write(&kept_at, copy)?,
            None => drop(durable::found(fs::remove_file(kept_at))?),
        }
        match self.original {
            Some(original) => ledger.originals.insert(self.path, original),
            None => ledger.originals.remove(&self.path),
        };
        Ok(())
    }
}

/// A file's content is copied, as the original of `path`.
fn read_original(path: &Path, place: &Place, state: &StateDir) -> anyhow::Result<Original> {
    let Some(metadata) = place.metadata()? else { return Ok(Original::Missing) };
    Ok(match attributes(&metadata) {
        attributes if metadata.is_dir() => Original::Folder(save(attributes, &place.open_folder()?)?),
        attributes if metadata.is_symlink() => Original::Link { target: fs::read_link(place.path())?, attributes },
        attributes if metadata.is_file() => {
            let file = place.open()?;
            durable::write(&copy_of(path, state), &file)?;
            Original::File(save(attributes, &file)?)
        }
        _ => bail!("a device, socket or pipe is there"),
    })
}

fn save(basic: Attributes, file: &File) -> std::io::Result<SavedAttributes> {
    Ok(SavedAttributes { basic, extended: Some(ExtendedAttributes::of(file)?) })
}

/// Whether the step keeps the path absent, and somebody has put something there. That is not Stoker's to delete.
pub(super) fn has_appeared(owned: &OwnedPath) -> std::io::Result<bool> {
    if owned.contents != BTreeSet::from([Content::Absent]) {
        return Ok(false);
    }
    Ok(Place::find(&owned.path, false)?.map(|place| place.metadata()).transpose()?.flatten().is_some())
}

/// Puts back a path that no step's record has any more. Repeating it does no harm.
pub fn release(owned: &OwnedPath, batch: &mut Batch, ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<()> {
    let path = &owned.path;
    if owned.role == Role::Initial || has_appeared(owned)? {
        return Ok(());
    }

    let Some(original) = ledger.originals.get(path).cloned() else { return Ok(()) };
    match (&owned.block, original) {
        (Some(markers), original) => release_block(owned, markers, &original, ledger, state)?,
        (None, Original::Missing) => {
            match Place::find(path, false)?.as_ref().map_or(Ok(()), |place| remove_in(batch, place)) {
                Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                    ledger.node.folders.insert(path.clone());
                }
                other => other?,
            }
        }
        (None, Original::File(mut saved)) => {
            let place = Place::prepare(path, false, &mut Vec::new())?;
            if saved.extended.is_none() {
                saved.extended = place.extended_attributes()?.map(ExtendedAttributes::for_new_content);
            }
            put_file(&place, File::open(copy_of(path, state))?, &saved.into(), state)?;
        }
        (None, Original::Link { target, attributes }) => {
            let properties = Properties { attributes, extended: None, label: None };
            put_link(&Place::prepare(path, false, &mut Vec::new())?, &target, &properties)?
        }
        (None, Original::Folder(saved)) => put_folder(&Place::prepare(path, true, &mut Vec::new())?, &saved.into())?,
    }
    prune_folders(durable::parent(path), ledger)
}

/// Takes a block out, and with it the attributes that no other block of the file sets.
fn release_block(
    owned: &OwnedPath,
    markers: &Markers,
    original: &Original,
    ledger: &Ledger,
    state: &StateDir,
) -> anyhow::Result<()> {
    let Some(place) = Place::find(&owned.path, true)? else { return Ok(()) };
    let Some(metadata) = place.metadata()? else { return Ok(()) };
    let others: Vec<_> =
        ledger.owned_paths().filter(|other| other.path == owned.path).map(|other| other.sets).collect();
    let mut rest = block::without(&place.read()?, markers)?;
    let now = attributes(&metadata);
    let before = match original {
        Original::Missing if others.is_empty() && rest.is_empty() => return Ok(remove(&place)?),
        Original::File(before) => {
            // The first block ended the file's last line, if that was open.
            if others.is_empty() && rest.strip_suffix(b"\n") == Some(&fs::read(copy_of(&owned.path, state))?) {
                rest.pop();
            }
            before.basic
        }
        _ => place.new_file()?,
    };
    let pick = |sets: fn(&Sets) -> bool| if sets(&owned.sets) && !others.iter().any(sets) { before } else { now };
    let attributes = Attributes {
        mode: pick(|sets| sets.mode).mode,
        uid: pick(|sets| sets.owner).uid,
        gid: pick(|sets| sets.group).gid,
    };
    let extended = place.extended_attributes()?.map(ExtendedAttributes::for_new_content);
    Ok(put_file(&place, rest.as_slice(), &Properties { attributes, extended, label: None }, state)?)
}

/// Removes `folder` and those above it that Stoker made, as far as they are empty and no step declares them.
pub fn prune_folders(folder: &Path, ledger: &mut Ledger) -> anyhow::Result<()> {
    for folder in folder.ancestors() {
        if !ledger.node.folders.contains(folder) || ledger.owned_paths().any(|owned| owned.path == folder) {
            break;
        }
        if let Some(place) = Place::find(folder, false)?
            && durable::found(fs::remove_dir(place.path())).is_err()
        {
            break;
        }
        ledger.node.folders.remove(folder);
    }
    Ok(())
}

/// Drops the originals of paths that no step owns. Gives their copies, which may go once the ledger is saved.
pub fn forget_originals(ledger: &mut Ledger, state: &StateDir) -> Vec<PathBuf> {
    let restorable = ledger.owned_paths().filter(|owned| owned.role != Role::Initial);
    let owned: BTreeSet<_> = restorable.map(|owned| owned.path.clone()).collect();
    ledger.public_originals.retain(|path| owned.contains(path));
    let released = ledger.originals.extract_if(.., |path, _| !owned.contains(path));
    released.map(|(path, _)| copy_of(&path, state)).collect()
}
