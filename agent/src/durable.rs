//! Writes to the state folder that survive a power cut, whole or not at all.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use tempfile::NamedTempFile;

/// Replaces `path` with a file that only its owner can read.
pub fn write(path: &Path, mut content: impl Read) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(parent(path))?;
    io::copy(&mut content, file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_parent(path)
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

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}
