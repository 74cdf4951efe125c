//! Makes a path as declared. A reader sees the old file or the new one, with its mode and owner, never a part. The
//! exception is a file that must be written [in place](super::in_place).

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use stoker_model::step::Form;
use tempfile::NamedTempFile;

use super::compare::{due_attributes, due_extended, refuse_tightening};
use super::place::{Place, set_attributes};
use super::selinux::{Labels, set_label};
use super::{Batch, Wanted, block, in_place};
use crate::blobs;
use crate::ledger::{Attributes, ExtendedAttributes, Ledger, OwnedPath, SavedAttributes};
use crate::state::StateDir;

/// Starts the name of a file that is being written. The dot hides it from programs that read all of a `.d` folder.
pub const DRAFT: &str = ".stoker-draft-";

/// All that a file, folder or link is given beside its content.
pub struct Properties<'a> {
    pub attributes: Attributes,
    /// `None` for those that a new file gets from its folder.
    pub extended: Option<ExtendedAttributes>,
    /// The SELinux label of a new path.
    pub label: Option<&'a str>,
}

impl From<SavedAttributes> for Properties<'_> {
    fn from(saved: SavedAttributes) -> Self {
        Self { attributes: saved.basic, extended: saved.extended, label: None }
    }
}

pub fn write(
    wanted: &Wanted,
    labels: &Labels,
    batch: &mut Batch,
    ledger: &mut Ledger,
    state: &StateDir,
) -> anyhow::Result<()> {
    let form = &wanted.file.form;
    ensure!(*form != Form::Unknown, "this agent does not know the file's form; upgrade it");
    // A link may lead to the files that wait, and a block or an initial file depends on what is there now.
    let may_wait = (form.is_whole_file() || *form == Form::Directory) && !wanted.file.initial;
    if !may_wait {
        batch.put_drafts_in_place()?;
    }
    if let Form::Absent = form {
        return Ok(Place::find(&wanted.owned.path, false)?.as_ref().map_or(Ok(()), remove)?);
    }
    refuse_tightening(wanted, ledger)?;
    let place = prepare(&wanted.owned, labels, ledger)?;
    let attributes = due_attributes(wanted, ledger, &place)?;
    let extended = match form {
        Form::Content(_) | Form::Blob(_) | Form::Download(_) | Form::Block(_) => {
            due_extended(wanted, ledger, &place, attributes)?
        }
        Form::Link(_) | Form::Directory | Form::Absent | Form::Unknown => None,
    };
    let properties = Properties { attributes, extended, label: labels.of(&wanted.owned.path) };
    match form {
        Form::Content(_) | Form::Blob(_) | Form::Download(_)
            if may_wait && !in_place::is_needed(&place, attributes)? =>
        {
            let draft = match form {
                Form::Content(content) => draft_file(&place, content.as_slice(), &properties)?,
                // From one file to another the kernel copies by itself, or shares the blocks.
                _ => draft_file(&place, stored_copy(form, state)?, &properties)?,
            };
            batch.put(draft, place)?
        }
        Form::Content(_) | Form::Blob(_) | Form::Download(_) | Form::Block(_) => {
            put_file(&place, new_content(wanted, &place, state)?, &properties, state)?
        }
        Form::Link(target) => put_link(&place, Path::new(target), &properties)?,
        Form::Directory => {
            batch.written(&make_folder(&place, &properties)?)?;
            batch.changed(&place)?
        }
        Form::Absent | Form::Unknown => {}
    }
    Ok(())
}

/// What a regular file is to hold.
fn new_content<'a>(wanted: &Wanted<'a>, place: &Place, state: &StateDir) -> anyhow::Result<Box<dyn Read + 'a>> {
    Ok(match (&wanted.file.form, &wanted.owned.block) {
        (Form::Content(content), _) => Box::new(content.as_slice()),
        (Form::Block(declared), Some(markers)) => {
            Box::new(io::Cursor::new(block::with(&place.read()?, markers, &declared.text)?))
        }
        (form, _) => Box::new(stored_copy(form, state)?),
    })
}

fn stored_copy(form: &Form, state: &StateDir) -> anyhow::Result<File> {
    Ok(File::open(blobs::path(state, form.stored_digest().context("it is no regular file")?)?)?)
}

/// A file's new content beside the file, for a command to validate. There its relative includes resolve, and its name
/// has the same ending. Dropping the draft deletes it.
pub struct Draft(Place);

impl Draft {
    pub(super) fn new(
        beside: &Place,
        content: impl Read,
        attributes: Attributes,
        state: &StateDir,
    ) -> io::Result<Self> {
        let draft = Self(beside.with_prefix(DRAFT)?);
        remove(&draft.0)?;
        put_file(&draft.0, content, &Properties { attributes, extended: None, label: None }, state)?;
        Ok(draft)
    }

    pub fn path(&self) -> io::Result<PathBuf> {
        self.0.real_path()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // One that stays is removed before the step's next attempt.
        let _ = fs::remove_file(self.0.path());
    }
}

pub fn draft(wanted: &Wanted, labels: &Labels, ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<Draft> {
    let place = prepare(&wanted.owned, labels, ledger)?;
    Ok(Draft::new(&place, new_content(wanted, &place, state)?, due_attributes(wanted, ledger, &place)?, state)?)
}

/// Makes the missing folders above the path.
fn prepare(owned: &OwnedPath, labels: &Labels, ledger: &mut Ledger) -> io::Result<Place> {
    let mut made = Vec::new();
    let place = Place::prepare(&owned.path, owned.follows_link, &mut made);
    ledger.node.folders.extend(made.iter().cloned());
    for folder in made.iter().filter(|folder| labels.of(folder).is_some()) {
        if let Some(place) = Place::find(folder, false)? {
            set_label(&place.path(), labels.of(folder))?;
        }
    }
    place
}

pub fn put_file(place: &Place, content: impl Read, properties: &Properties, state: &StateDir) -> io::Result<()> {
    let Properties { attributes, extended, .. } = properties;
    if in_place::is_needed(place, *attributes)? {
        return in_place::overwrite(place, content, *attributes, &extended.clone().unwrap_or_default(), state);
    }
    let draft = draft_file(place, content, properties)?;
    draft.as_file().sync_all()?;
    make_room(place)?;
    draft.persist(place.path())?;
    place.sync()
}

/// It is in the place's folder, and is not synced.
fn draft_file(place: &Place, mut content: impl Read, properties: &Properties) -> io::Result<NamedTempFile> {
    let mut file = temporary().tempfile_in(place.folder_path())?;
    set_label(file.path(), properties.label)?;
    io::copy(&mut content, file.as_file_mut())?;
    set_attributes(file.as_file(), properties.attributes, properties.extended.as_ref())?;
    Ok(file)
}

pub fn put_link(place: &Place, target: &Path, properties: &Properties) -> io::Result<()> {
    let link = temporary().make_in(place.folder_path(), |path| symlink(target, path))?;
    lchown(link.path(), Some(properties.attributes.uid), Some(properties.attributes.gid))?;
    set_label(link.path(), properties.label)?;
    make_room(place)?;
    link.persist(place.path())?;
    place.sync()
}

/// A folder that is there already keeps its extended attributes.
pub fn put_folder(place: &Place, properties: &Properties) -> io::Result<()> {
    make_folder(place, properties)?.sync_all()?;
    place.sync()
}

/// Gives the folder, which is not synced.
fn make_folder(place: &Place, properties: &Properties) -> io::Result<File> {
    let mut extended = None;
    if !place.metadata()?.is_some_and(|metadata| metadata.is_dir()) {
        remove(place)?;
        fs::DirBuilder::new().mode(0o700).create(place.path())?;
        set_label(&place.path(), properties.label)?;
        extended = properties.extended.as_ref();
    }
    let folder = place.open_folder()?;
    set_attributes(&folder, properties.attributes, extended).map(|()| folder)
}

/// Removes a file, a link or an empty folder.
pub fn remove(place: &Place) -> io::Result<()> {
    remove_in(&mut Batch::for_paths(1), place)
}

pub(super) fn remove_in(batch: &mut Batch, place: &Place) -> io::Result<()> {
    match place.metadata()? {
        None => return Ok(()),
        Some(metadata) if metadata.is_dir() => fs::remove_dir(place.path()).map_err(|error| match error.kind() {
            io::ErrorKind::DirectoryNotEmpty => {
                io::Error::new(error.kind(), "it is a folder with files in it, which Stoker never deletes")
            }
            _ => error,
        })?,
        Some(_) => fs::remove_file(place.path()).map_err(|error| match error.kind() {
            io::ErrorKind::ResourceBusy => io::Error::new(error.kind(), "it is a mount point; unmount it first"),
            _ => error,
        })?,
    }
    batch.changed(place)
}

/// A rename replaces anything but a folder.
pub(super) fn make_room(place: &Place) -> io::Result<()> {
    if place.metadata()?.is_some_and(|metadata| metadata.is_dir()) { remove(place) } else { Ok(()) }
}

/// Removes what a power cut has left of files that were being written there. It is only about room, so it cannot fail.
pub fn remove_drafts(paths: &[OwnedPath]) {
    let one_in_each_folder: BTreeMap<_, _> = paths.iter().map(|owned| (owned.path.parent(), owned)).collect();
    for place in one_in_each_folder.values().flat_map(|owned| Place::find(&owned.path, owned.follows_link)).flatten() {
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
