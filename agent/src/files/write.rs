//! Makes a path as declared. A reader sees the old file or the new one, with its mode and owner, never a part.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, fchown, lchown, symlink};
use std::path::Path;

use anyhow::Context;
use stoker_proto::file::Form;

use super::compare::due_attributes;
use super::place::Place;
use super::{Wanted, block};
use crate::blobs;
use crate::ledger::{Attributes, Ledger, Slot};
use crate::state::StateDir;

/// Starts the name of a file that is being written. The dot hides it from programs that read all of a `.d` folder.
const DRAFT: &str = ".stoker-draft-";

pub fn write(wanted: &Wanted, ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<()> {
    let form = wanted.file.form.as_ref().context("this agent does not know the file's form; upgrade it")?;
    if let Form::Absent(_) = form {
        return Ok(Place::find(&wanted.slot.path, false)?.as_ref().map_or(Ok(()), remove)?);
    }
    let mut made = Vec::new();
    let place = Place::prepare(&wanted.slot.path, wanted.slot.follows_link, &mut made);
    ledger.folders.extend(made);
    let place = place?;
    let attributes = due_attributes(wanted, ledger, place.metadata()?.as_ref())?;
    match form {
        Form::Content(content) => put_file(&place, content.as_slice(), attributes)?,
        Form::Blob(blob) => put_file(&place, File::open(blobs::path(state, blob)?)?, attributes)?,
        Form::Block(declared) => {
            let markers = wanted.slot.block.as_ref().context("the block has no markers")?;
            put_file(&place, block::with(&place.read()?, markers, &declared.text)?.as_slice(), attributes)?;
        }
        Form::Link(target) => put_link(&place, Path::new(target), attributes)?,
        Form::Directory(_) => put_folder(&place, attributes)?,
        Form::Absent(_) => {}
    }
    Ok(())
}

pub fn put_file(place: &Place, mut content: impl Read, attributes: Attributes) -> io::Result<()> {
    let mut file = temporary().tempfile_in(place.folder_path())?;
    io::copy(&mut content, file.as_file_mut())?;
    set_attributes(file.as_file(), attributes)?;
    make_room(place)?;
    file.persist(place.path())?;
    place.sync()
}

pub fn put_link(place: &Place, target: &Path, attributes: Attributes) -> io::Result<()> {
    let link = temporary().make_in(place.folder_path(), |path| symlink(target, path))?;
    lchown(link.path(), Some(attributes.uid), Some(attributes.gid))?;
    make_room(place)?;
    link.persist(place.path())?;
    place.sync()
}

pub fn put_folder(place: &Place, attributes: Attributes) -> io::Result<()> {
    if !place.metadata()?.is_some_and(|metadata| metadata.is_dir()) {
        remove(place)?;
        fs::DirBuilder::new().mode(0o700).create(place.path())?;
    }
    set_attributes(&place.open_folder()?, attributes)?;
    place.sync()
}

/// Removes a file, a link or an empty folder.
pub fn remove(place: &Place) -> io::Result<()> {
    match place.metadata()? {
        None => return Ok(()),
        Some(metadata) if metadata.is_dir() => fs::remove_dir(place.path()).map_err(|error| match error.kind() {
            io::ErrorKind::DirectoryNotEmpty => {
                io::Error::new(error.kind(), "it is a folder with files in it, which Stoker never deletes")
            }
            _ => error,
        })?,
        Some(_) => fs::remove_file(place.path())?,
    }
    place.sync()
}

/// A rename replaces anything but a folder.
fn make_room(place: &Place) -> io::Result<()> {
    if place.metadata()?.is_some_and(|metadata| metadata.is_dir()) { remove(place) } else { Ok(()) }
}

/// Removes what a power cut has left of files that were being written there. It is only about room, so it cannot fail.
pub fn remove_drafts(slots: &[Slot]) {
    let one_in_each_folder: BTreeMap<_, _> = slots.iter().map(|slot| (slot.path.parent(), slot)).collect();
    for place in one_in_each_folder.values().flat_map(|slot| Place::find(&slot.path, slot.follows_link)).flatten() {
        let entries = fs::read_dir(place.folder_path()).into_iter().flatten().flatten();
        for draft in entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(DRAFT)) {
            let _ = fs::remove_file(draft.path());
        }
    }
}

fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT);
    builder
}

fn set_attributes(file: &File, attributes: Attributes) -> io::Result<()> {
    // In this order, because a change of owner clears the set-user-ID bit.
    fchown(file, Some(attributes.uid), Some(attributes.gid))?;
    file.set_permissions(Permissions::from_mode(attributes.mode))?;
    file.sync_all()
}
