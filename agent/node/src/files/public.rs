//! Whether every user of the node can read a file. Whatever cannot be told counts as no.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use super::extended::{self, ACL_ENTRY, ACL_HEADER, PERMISSIONS_IN_ENTRY, POSIX_ACL};
use super::place::Place;

/// Permission bits, as one class of users has them in a mode or in an entry of an access control list (ACL).
const READ: u8 = 0o4;
const ENTER: u8 = 0o1;

/// The ACLs of network file systems. Only their servers know what they allow.
const OTHER_ACLS: [&str; 2] = ["system.nfs4_acl", "system.cifs_acl"];

/// `file` is the open file at `place`.
pub fn everyone_can_read(place: &Place, file: &File) -> bool {
    // What a file in /proc gives depends on who reads it, whatever its mode.
    let is_ordinary = fstatfs(file).is_ok_and(|found| found.filesystem_type() != PROC_SUPER_MAGIC);
    is_ordinary && grants_everyone(file, READ).unwrap_or(false) && everyone_can_reach(place)
}

/// Whether everyone can enter the place's folder, and each folder above it.
pub fn everyone_can_reach(place: &Place) -> bool {
    let climb = || -> io::Result<bool> {
        let mut folder = File::open(place.folder_path())?;
        while grants_everyone(&folder, ENTER)? {
            let parent = File::open(format!("/proc/self/fd/{}/..", folder.as_raw_fd()))?;
            let here = folder.metadata()?;
            let above = parent.metadata()?;
            let is_root = here.dev() == above.dev() && here.ino() == above.ino();
            if is_root {
                return Ok(true);
            }
            folder = parent;
        }
        Ok(false)
    };
    climb().unwrap_or(false)
}

/// The owner, the group and each entry of an ACL must all grant it, since any of them overrides what "others" get.
fn grants_everyone(file: &File, permission: u8) -> io::Result<bool> {
    let for_all_classes = u32::from(permission) * 0o111;
    if file.metadata()?.mode() & for_all_classes != for_all_classes {
        return Ok(false);
    }
    for name in OTHER_ACLS {
        if extended::get(file, name)?.is_some() {
            return Ok(false);
        }
    }
    let acl = extended::get(file, POSIX_ACL)?.unwrap_or_default();
    let mut entries = acl.get(ACL_HEADER..).unwrap_or_default().chunks(ACL_ENTRY);
    Ok(entries.all(|entry| entry.get(PERMISSIONS_IN_ENTRY).is_some_and(|granted| granted & permission != 0)))
}
