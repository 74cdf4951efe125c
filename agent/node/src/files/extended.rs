//! Extended attributes: which of them outlast a change of content, and how they are put on a file.

use std::fs::File;
use std::io::{self, ErrorKind};

use xattr::FileExt;

use crate::ledger::ExtendedAttributes;

/// It holds a header, and then entries of a tag, permissions and an id.
pub const POSIX_ACL: &str = "system.posix_acl_access";
pub const ACL_HEADER: usize = 4;
pub const ACL_ENTRY: usize = 8;
pub const PERMISSIONS_IN_ENTRY: usize = 2;

/// The tags of an ACL's entries for the owner, the mask and others, each with the position of its bits in a mode.
const ENTRIES_IN_MODE: [(u8, u32); 3] = [(0x01, 6), (0x10, 3), (0x20, 0)];

pub const SELINUX_LABEL: &str = "security.selinux";
const CAPABILITIES: &str = "security.capability";

/// IMA's signature, which vouches for one content.
const CONTENT_SIGNATURE: &str = "security.ima";

/// EVM's signature. The kernel keeps it, and it fits one inode.
const INODE_SIGNATURE: &str = "security.evm";

/// Gives `None` if the file lacks the attribute, as on a file system that has none.
pub fn get(file: &File, name: &str) -> io::Result<Option<Vec<u8>>> {
    if_supported(file.get_xattr(name)).map(Option::flatten)
}

pub fn if_supported<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        other => other.map(Some),
    }
}

impl ExtendedAttributes {
    pub fn of(file: &File) -> io::Result<Self> {
        let mut attributes = Self::default();
        for name in if_supported(file.list_xattr())?.into_iter().flatten() {
            let name = name.into_string().map_err(|name| {
                io::Error::other(format!("the name of its extended attribute {} is not UTF-8", name.display()))
            })?;
            if name != INODE_SIGNATURE
                && let Some(value) = get(file, &name)?
            {
                attributes.0.insert(name, value);
            }
        }
        Ok(attributes)
    }

    pub fn has_capabilities(&self) -> bool {
        self.0.contains_key(CAPABILITIES)
    }

    /// Privileges that were granted to one program must not pass to another.
    pub fn for_new_content(mut self) -> Self {
        self.0.remove(CONTENT_SIGNATURE);
        self.for_new_owner()
    }

    /// The kernel drops capabilities at `chown` too.
    pub fn for_new_owner(mut self) -> Self {
        self.0.remove(CAPABILITIES);
        self
    }

    /// Makes the ACL agree with a mode, as `chmod` would. Otherwise a file that is to be private would be open to the
    /// ACL's users for a moment.
    pub fn with_mode(&self, mode: u32) -> Self {
        let mut adjusted = self.clone();
        let entries = adjusted.0.get_mut(POSIX_ACL).and_then(|acl| acl.get_mut(ACL_HEADER..)).unwrap_or_default();
        for entry in entries.chunks_exact_mut(ACL_ENTRY) {
            if let Some((_, shift)) = ENTRIES_IN_MODE.iter().find(|(tag, _)| *tag == entry[0]) {
                entry[PERMISSIONS_IN_ENTRY] = (mode >> shift) as u8 & 0o7;
            }
        }
        adjusted
    }

    /// Gives the file these attributes and no others, such as an ACL that it has inherited from its folder. What
    /// security modules have put on it stays, since they allow no file without.
    pub fn put_on(&self, file: &File) -> io::Result<()> {
        let present = Self::of(file)?;
        let cannot = |name: &str, error: io::Error| {
            io::Error::new(error.kind(), format!("cannot keep its extended attribute {name} as it was: {error}"))
        };
        for name in present.0.keys().filter(|name| !self.0.contains_key(*name)) {
            if name == CAPABILITIES || name == POSIX_ACL || name.starts_with("user.") {
                file.remove_xattr(name).map_err(|error| cannot(name, error))?;
            }
        }
        for (name, value) in self.0.iter().filter(|(name, value)| present.0.get(*name) != Some(value)) {
            file.set_xattr(name, value).map_err(|error| cannot(name, error))?;
        }
        Ok(())
    }
}
