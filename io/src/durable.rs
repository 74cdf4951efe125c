//! Writes that survive a power cut, whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

/// Replaces `path` with a file that only its owner can read. A path has one writer at a time.
pub fn write(path: &Path, mut content: impl Read) -> io::Result<()> {
    let draft_path = TempPath::try_from_path(draft_of(path))?;
    let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft_path)?;
    let mut draft = NamedTempFile::from_parts(file, draft_path);
    io::copy(&mut content, draft.as_file_mut())?;
    put_in_place(draft, path)
}

/// For a file that an operator may have moved or shared. A new one is its owner's alone. One that is there keeps its
/// owner and mode, and a link to it stays a link.
pub fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let draft = draft_with_mode(&path, text, 0o600)?;
    if let Ok(old) = fs::metadata(&path) {
        fchown(&draft, Some(old.uid()), Some(old.gid()))?;
        draft.as_file().set_permissions(old.permissions())?;
    }
    put_in_place(draft, &path)
}

/// A hidden file beside `path`, for [`put_in_place`]. It is deleted if it is dropped.
pub fn draft_with_mode(path: &Path, content: &str, mode: u32) -> io::Result<NamedTempFile> {
    let mut draft = tempfile::Builder::new().prefix(".stoker-").tempfile_in(parent(path))?;
    draft.write_all(content.as_bytes())?;
    draft.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
    Ok(draft)
}

/// Renames a draft to `path`, in the same folder. Its content is on the disk before its name is.
pub fn put_in_place(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    sync_parent(path)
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
    match path.parent() {
        Some(parent) if parent.as_os_str().is_empty() => Path::new("."),
        parent => parent.unwrap_or(path),
    }
}
