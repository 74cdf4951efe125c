//! A file that takes long to write.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::unistd::linkat;
use tempfile::{NamedTempFile, TempPath};

use crate::durable;

/// It has no name until it is whole, so that a kill or a power cut leaves nothing. Not every file system can do that.
pub struct Draft {
    pub file: File,
    name: Option<TempPath>,
}

impl Draft {
    /// Only its owner can read it.
    pub fn new(folder: &Path) -> io::Result<Self> {
        match OpenOptions::new().write(true).mode(0o600).custom_flags(OFlag::O_TMPFILE.bits()).open(folder) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let (file, name) = hidden().tempfile_in(folder)?.into_parts();
                Ok(Self { file, name: Some(name) })
            }
            opened => Ok(Self { file: opened?, name: None }),
        }
    }

    /// `path` is in the draft's folder.
    pub fn put_in_place(self, path: &Path) -> io::Result<()> {
        let own = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link = |name: &Path| Ok(linkat(AT_FDCWD, own.as_str(), AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
        let name = match self.name {
            Some(name) => name,
            None => hidden().make_in(durable::parent(path), link)?.into_temp_path(),
        };
        durable::put_in_place(NamedTempFile::from_parts(self.file, name), path)
    }
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".stoker-draft-");
    builder
}
