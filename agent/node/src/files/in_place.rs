//! Overwrites a file that cannot be replaced by a rename: one with several hard links, or a bind mount.
//!
//! The old and the new content go to the state folder first. If the write fails or is cut short, [`recover`] puts the
//! old content back.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, ErrorKind, Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use stoker_io::durable;

use super::place::{Place, attributes, set_attributes};
use crate::ledger::{Attributes, ExtendedAttributes};
use crate::state::StateDir;

/// The names in the state folder's `overwriting`. `UNDO` is there exactly while the file may be torn.
const OLD: &str = "old";
const NEW: &str = "new";
const UNDO: &str = "undo.json";

#[derive(Deserialize, Serialize)]
struct Undo {
    path: PathBuf,
    attributes: Attributes,
    extended: ExtendedAttributes,
}

/// Whether a rename would fail here, or would part the file from its other names. `due` are its new attributes.
pub fn is_needed(place: &Place, due: Attributes) -> io::Result<bool> {
    let Some(file) = place.metadata()?.filter(Metadata::is_file) else { return Ok(false) };
    if file.nlink() > 1 && is_trusted_link(&file, &place.folder().metadata()?, due) && !is_running_program(place) {
        return Ok(true);
    }
    Ok(mount_id(&place.open()?)? != mount_id(place.folder())?)
}

/// The kernel lets nobody write to one, so it can only be replaced.
fn is_running_program(place: &Place) -> bool {
    place.open_to_write().is_err_and(|error| error.kind() == ErrorKind::ExecutableFileBusy)
}

/// A user who can write to the folder could have linked any file there, to have root overwrite it or hand it over.
fn is_trusted_link(file: &Metadata, folder: &Metadata, due: Attributes) -> bool {
    let only_owner_writes = folder.mode() & 0o022 == 0;
    only_owner_writes && (folder.uid() == 0 || (folder.uid() == file.uid() && file.uid() == due.uid))
}

/// Unlike the device number, it tells a bind mount within one file system. Kernels before 5.8 give it only here.
fn mount_id(file: &File) -> io::Result<Option<String>> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    Ok(info.lines().find_map(|line| line.strip_prefix("mnt_id:")).map(Into::into))
}

pub fn overwrite(
    place: &Place,
    content: impl Read,
    due: Attributes,
    extended: &ExtendedAttributes,
    state: &StateDir,
) -> io::Result<()> {
    let _lock = lock(state)?;
    let folder = state.overwriting();
    let file = place.open_to_write()?;
    let undo = Undo {
        path: place.real_path()?,
        attributes: attributes(&file.metadata()?),
        extended: ExtendedAttributes::of(&file)?,
    };
    durable::write(&folder.join(OLD), &file)?;
    durable::write(&folder.join(NEW), content)?;
    durable::write(&folder.join(UNDO), serde_json::to_vec(&undo)?.as_slice())?;

    let written = fill(&file, File::open(folder.join(NEW))?, due, extended);
    if written.is_err() {
        fill(&file, File::open(folder.join(OLD))?, undo.attributes, &undo.extended)?;
    }
    clear(state)?;
    written
}

fn fill(mut file: &File, mut content: File, due: Attributes, extended: &ExtendedAttributes) -> io::Result<()> {
    // Neither content may be readable under the other's mode or owner.
    if attributes(&file.metadata()?) != due {
        file.set_len(0)?;
        set_attributes(file, due, None)?;
        file.sync_all()?;
    }
    file.rewind()?;
    file.set_len(io::copy(&mut content, &mut file)?)?;
    set_attributes(file, due, Some(extended))?;
    file.sync_all()
}

/// Puts back the old content of a file that a crash has left half written.
pub fn recover(state: &StateDir) -> anyhow::Result<()> {
    let folder = state.overwriting();
    if !folder.join(UNDO).exists() {
        return Ok(());
    }
    let _lock = lock(state)?;
    let Some(json) = durable::read(&folder.join(UNDO))? else { return Ok(()) };
    let undo: Undo = serde_json::from_slice(&json)?;
    let put_back = || {
        let place = Place::find(&undo.path, false)?;
        if let Some(file) = place.map(|place| durable::found(place.open_to_write())).transpose()?.flatten()
            && is_mixture(&file, File::open(folder.join(OLD))?, File::open(folder.join(NEW))?)?
        {
            fill(&file, File::open(folder.join(OLD))?, undo.attributes, &undo.extended)?;
        }
        clear(state)
    };
    put_back().with_context(|| {
        format!("cannot repair the half-written {} from {}", undo.path.display(), folder.join(OLD).display())
    })
}

/// Whether each byte is the old one, the new one, or the zero of a block that never reached the disk. If not, somebody
/// has written the file since the crash, and their content stays.
fn is_mixture(file: &File, old: File, new: File) -> io::Result<bool> {
    let mut old = BufReader::new(old).bytes();
    let mut new = BufReader::new(new).bytes();
    for byte in BufReader::new(file).bytes() {
        if ![old.next().transpose()?, new.next().transpose()?, Some(0)].contains(&Some(byte?)) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The agent may start, and recover, while an attempt is writing.
fn lock(state: &StateDir) -> io::Result<File> {
    let folder = File::open(state.overwriting())?;
    folder.lock().map(|()| folder)
}

fn clear(state: &StateDir) -> io::Result<()> {
    let folder = state.overwriting();
    fs::remove_file(folder.join(UNDO))?;
    durable::sync_folder(&folder)?;
    [OLD, NEW].into_iter().try_for_each(|name| fs::remove_file(folder.join(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a file holds after a crash has left `torn` in it, on the way from `old content` to `new`.
    fn recovered(torn: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        let state = StateDir::new(root.path().join("state"));
        state.create().unwrap();
        let path = root.path().join("hosts");
        fs::write(&path, torn).unwrap();
        let undo = Undo {
            path: path.clone(),
            attributes: attributes(&path.metadata().unwrap()),
            extended: ExtendedAttributes::default(),
        };
        fs::write(state.overwriting().join(OLD), "old content").unwrap();
        fs::write(state.overwriting().join(NEW), "new").unwrap();
        fs::write(state.overwriting().join(UNDO), serde_json::to_vec(&undo).unwrap()).unwrap();
        recover(&state).unwrap();
        assert_eq!(fs::read_dir(state.overwriting()).unwrap().count(), 0);
        fs::read_to_string(path).unwrap()
    }

    #[test]
    fn a_torn_file_gets_its_old_content_back() {
        for torn in ["", "ne", "new content", "ned content", "\0\0\0"] {
            assert_eq!(recovered(torn), "old content", "{torn:?}");
        }
    }

    #[test]
    fn a_file_that_somebody_has_written_since_the_crash_stays() {
        assert_eq!(recovered("repaired by hand"), "repaired by hand");
    }
}
