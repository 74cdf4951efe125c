//! The calls that the journal makes on a file system. A simulation stands in for them, to crash between any two.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;

/// A file's content survives a power cut once the file is synced, and its name once its folder is.
pub trait Disk: Send + Sync {
    fn size(&self, path: &Path) -> io::Result<u64>;
    /// At most `length` bytes.
    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>>;
    /// The names in a folder, the oldest first.
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;
    /// With the folders above it. One that is there already is no error.
    fn make_folder(&self, folder: &Path) -> io::Result<()>;
    /// Makes an empty file, and fails if one is there.
    fn create(&self, path: &Path) -> io::Result<()>;
    /// Makes the file if it is missing.
    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// A file, or a folder with all that is in it.
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync(&self, path: &Path) -> io::Result<()>;
}

pub struct Local;

impl Disk for Local {
    fn size(&self, path: &Path) -> io::Result<u64> {
        Ok(fs::metadata(path)?.len())
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let file = File::open(path)?;
        let mut data = vec![0; file.metadata()?.len().saturating_sub(offset).min(length as u64) as usize];
        file.read_exact_at(&mut data, offset)?;
        Ok(data)
    }

    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let mut entries = fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>()?;
        entries.sort_by_cached_key(|entry| entry.metadata().and_then(|metadata| metadata.modified()).ok());
        Ok(entries.into_iter().flat_map(|entry| entry.file_name().into_string()).collect())
    }

    fn make_folder(&self, folder: &Path) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)
    }

    fn create(&self, path: &Path) -> io::Result<()> {
        File::create_new(path).map(drop)
    }

    fn append(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        File::options().create(true).append(true).mode(0o600).open(path)?.write_all(bytes)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }
}
