//! The two ends of a file that is copied in pieces, on a node or on the operator's machine.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, Read, Take, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use stoker_model::digest::Hasher;
use stoker_model::transfer::PIECE;
use xattr::FileExt;

use crate::draft::Draft;
use crate::durable;

pub struct Source {
    /// A log that grows is read as far as it was at the start.
    file: Take<File>,
    hasher: Hasher,
    pub mode: u32,
}

impl Source {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would otherwise wait for a writer.
        let file = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
        let metadata = file.metadata()?;
        require_regular(&metadata)?;
        // The files of /proc say that they are empty.
        let length = if metadata.len() == 0 { u64::MAX } else { metadata.len() };
        Ok(Self { file: file.take(length), hasher: Hasher::new(), mode: metadata.mode() & 0o777 })
    }

    /// The next piece, which is empty at the end.
    pub fn read(&mut self) -> io::Result<Vec<u8>> {
        let mut piece = Vec::with_capacity(PIECE);
        (&mut self.file).take(PIECE as u64).read_to_end(&mut piece)?;
        self.hasher.update(&piece);
        Ok(piece)
    }

    pub fn digest(self) -> String {
        self.hasher.finish()
    }
}

/// Dropping it leaves the destination as it was.
pub struct Destination {
    pub path: PathBuf,
    draft: Draft,
    hasher: Hasher,
    mode: u32,
}

impl Destination {
    /// If `path` is a folder, the file is `name` in it. A file that exists keeps its mode, owner and ACL, and a link to it stays.
    pub fn create(path: &Path, name: &str, mode: u32) -> io::Result<Self> {
        // These lead to whatever file a process has open, which would be replaced.
        if ["/proc", "/dev/fd", "/dev/stdout", "/dev/stderr"].iter().any(|special| path.starts_with(special)) {
            return Err(io::Error::other("it is not a regular file"));
        }
        let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        let path = if is_folder { path.join(name) } else { path.into() };
        let existing = durable::found(fs::metadata(&path))?;
        existing.iter().try_for_each(require_regular)?;
        let path = if existing.is_some() { fs::canonicalize(path)? } else { path };
        let folder = durable::parent(&path);
        let draft = Draft::new(folder)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot write in {}: {error}", folder.display())))?;
        if let Some(existing) = &existing {
            fchown(&draft.file, Some(existing.uid()), Some(existing.gid()))?;
            copy_extended_attributes(&path, &draft.file)?;
        }
        let mode = existing.map_or(mode & 0o777, |existing| existing.mode() & 0o7777);
        Ok(Self { path, draft, hasher: Hasher::new(), mode })
    }

    pub fn write(&mut self, piece: &[u8]) -> io::Result<()> {
        self.hasher.update(piece);
        self.draft.file.write_all(piece)
    }

    /// Puts the file in place, if what was written has the source's digest.
    pub fn finish(self, digest: &str) -> io::Result<()> {
        if self.hasher.finish() != digest {
            return Err(io::Error::other("the copy does not have the SHA-256 of the original, so it is dropped"));
        }
        self.draft.file.set_permissions(Permissions::from_mode(self.mode))?;
        self.draft.put_in_place(&self.path)
    }
}

/// Without its ACL, a file's mode would give its group what the ACL gave others. Capabilities belong to the old content.
fn copy_extended_attributes(from: &Path, to: &File) -> io::Result<()> {
    const ACL: &str = "system.posix_acl_access";
    let names = match xattr::list(from) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => return Ok(()),
        names => names?,
    };
    // The folder may have given the draft one.
    if to.list_xattr()?.any(|name| name == ACL) {
        to.remove_xattr(ACL)?;
    }
    for name in
        names.filter(|name| name == ACL || name == "security.selinux" || name.as_encoded_bytes().starts_with(b"user."))
    {
        to.set_xattr(&name, &xattr::get(from, &name)?.unwrap_or_default())?;
    }
    Ok(())
}

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    match metadata {
        _ if metadata.is_file() => Ok(()),
        _ if metadata.is_dir() => Err(io::Error::other("it is a folder, and `cp` copies one file")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_with_another_digest_changes_nothing_and_leaves_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        fs::write(&path, "old").unwrap();
        let copy = |digest: &str| {
            let mut destination = Destination::create(folder.path(), "file", 0o600).unwrap();
            destination.write(b"new").unwrap();
            let is_finished = destination.finish(digest).is_ok();
            (is_finished, fs::read_to_string(&path).unwrap(), fs::read_dir(&folder).unwrap().count())
        };
        assert_eq!(copy(&stoker_model::digest::of("other")), (false, "old".into(), 1));
        assert_eq!(copy(&stoker_model::digest::of("new")), (true, "new".into(), 1));
    }
}
