//! Tells one version of a file from the next, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamp {
    inode: u64,
    size: u64,
    /// In seconds and nanoseconds.
    changed_at: (i64, i64),
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), changed_at: (file.ctime(), file.ctime_nsec()) }
    }
}
