//! Unpacks an archive into a folder, compares the folder with the archive, and takes the archive's files away again.
//!
//! The new content is [extracted](extract) into a draft beside the folder, and the two [change places](staging) in one
//! call. A [`Manifest`] lists what the archive has brought. Anything else in the folder is somebody else's, and stays.

mod extract;
mod folder;
mod manifest;
mod staging;

pub use self::extract::{Owner, extract};
pub use self::folder::{differences, is_free, keep_changed, remove_unpacked};
pub use self::manifest::Manifest;
pub use self::staging::{OldContent, Staging};
