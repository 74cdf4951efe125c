//! Writes that survive a power cut, whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Replaces `path` with a file that only its owner can read. A path has one writer at a time.
pub fn write(path: &Path, mut content: impl Read) -> io::Result<()> {
    let draft = tempfile::TempPath::try_from_path(draft_of(path))?;
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    io::copy(&mut content, &mut file)?;
    file.sync_all()?;
    draft.persist(path)?;
    sync_parent(path)
}

/// A hidden file beside `path` with this content and mode, on the disk and ready to be renamed to it.
pub fn draft_with_mode(path: &Path, content: &str, mode: u32) -> io::Result<tempfile::NamedTempFile> {
    let mut draft = tempfile::Builder::new().prefix(".stoker-").tempfile_in(parent(path))?;
    draft.write_all(content.as_bytes())?;
    draft.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    draft.as_file().sync_all()?;
    Ok(draft)
}

/// Always the same name, so that what crashes leave does not pile up.
pub fn draft_of(path: &Path) -> PathBuf {
    path.with_added_extension("new")
}

/// Reads a file, or gives `None` if there is none. Any other failure is an error, never "empty".
pub fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    found(fs::read(path))
}

/// Turns "not found" into `None`.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    sync_folder(parent(path))
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
