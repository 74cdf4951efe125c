//! Finds a path without being led astray.
//!
//! The agent is root, and some folders on a path belong to ordinary users. So each folder is opened
//! from the one before it and held open, and only root's symbolic links are followed.

use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use nix::fcntl::{OFlag, openat};
use nix::libc::S_ISGID;
use nix::sys::stat::Mode;
use stoker_io::durable::found;

use crate::ledger::{Attributes, ExtendedAttributes};

const MAX_LINKS: u32 = 40;

/// A name in an open folder. Nothing need be there.
pub struct Place {
    folder: File,
    name: OsString,
}

impl Place {
    /// Gives `None` if a folder on the way is missing.
    pub fn find(path: &Path, follow_link: bool) -> io::Result<Option<Self>> {
        match Self::walk(File::open("/")?, path, 0, None) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            Ok(place) if follow_link => found(place.follow(0)),
            other => other.map(Some),
        }
    }

    /// Makes the folders on the way that are missing, and adds them to `made`.
    pub fn prepare(path: &Path, follow_link: bool, made: &mut Vec<PathBuf>) -> io::Result<Self> {
        let place = Self::walk(File::open("/")?, path, 0, Some(made))?;
        if follow_link { place.follow(0) } else { Ok(place) }
    }

    fn walk(from: File, path: &Path, links: u32, mut made: Option<&mut Vec<PathBuf>>) -> io::Result<Self> {
        let mut place = Self { folder: from, name: ".".into() };
        let mut walked = PathBuf::new();
        for component in path.components() {
            if component == Component::RootDir {
                // Only a link's target starts from another folder.
                if links > 0 {
                    place.folder = File::open("/")?;
                }
            } else if walked == Path::new("/") {
                place.name = component.as_os_str().into();
            } else if let Ok(folder) = place.open_folder() {
                // As a rule it is there, and is no link.
                place = Self { folder, name: component.as_os_str().into() };
            } else {
                if let Some(made) = made.as_deref_mut()
                    && place.metadata()?.is_none()
                {
                    fs::create_dir(place.path())?;
                    place.open_folder()?.set_permissions(Permissions::from_mode(place.new_folder()?.mode))?;
                    place.sync()?;
                    made.push(walked.clone());
                }
                place = Self { folder: place.follow(links)?.open_folder()?, name: component.as_os_str().into() };
            }
            walked.push(component);
        }
        Ok(place)
    }

    /// Where the link at this place leads, or the place itself if it holds no link.
    fn follow(self, links: u32) -> io::Result<Self> {
        let Some(link) = self.metadata()?.filter(Metadata::is_symlink) else { return Ok(self) };
        if links >= MAX_LINKS {
            return Err(nix::Error::ELOOP.into());
        }
        let target = fs::read_link(self.path())?;
        if link.uid() != 0 && link.uid() != nix::unistd::geteuid().as_raw() {
            let name = self.name.display();
            let uid = link.uid();
            let target = target.display();
            let refusal =
                format!("{name} is a link made by user {uid} to {target}, and only root's links are followed");
            return Err(io::Error::new(ErrorKind::PermissionDenied, refusal));
        }
        Self::walk(self.folder, &target, links + 1, None)?.follow(links + 1)
    }

    /// A name in the folder that is at this place.
    pub fn below(&self, name: impl Into<OsString>) -> io::Result<Self> {
        Ok(Self { folder: self.open_folder()?, name: name.into() })
    }

    /// A name in the same folder, which is this one's after a prefix.
    pub fn with_prefix(&self, prefix: &str) -> io::Result<Self> {
        let mut name = OsString::from(prefix);
        name.push(&self.name);
        Ok(Self { folder: self.folder.try_clone()?, name })
    }

    /// The names in the folder that is at this place.
    pub fn list(&self) -> io::Result<Vec<OsString>> {
        let folder = self.below(".")?;
        fs::read_dir(folder.folder_path())?.map(|entry| Ok(entry?.file_name())).collect()
    }

    /// A path that reaches the place through the open folder. Use it only in calls that do not follow a last link.
    pub fn path(&self) -> PathBuf {
        self.folder_path().join(&self.name)
    }

    pub fn folder_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.folder.as_raw_fd()).into()
    }

    pub fn folder(&self) -> &File {
        &self.folder
    }

    /// The absolute path, with no link in it.
    pub fn real_path(&self) -> io::Result<PathBuf> {
        Ok(fs::read_link(self.folder_path())?.join(&self.name))
    }

    /// The attributes of a new file here. In a setgid folder it takes the folder's group.
    pub fn new_file(&self) -> io::Result<Attributes> {
        let folder = self.folder.metadata()?;
        let gid = if folder.mode() & S_ISGID == 0 { nix::unistd::getegid().as_raw() } else { folder.gid() };
        Ok(Attributes { mode: 0o644, uid: nix::unistd::geteuid().as_raw(), gid })
    }

    /// A new folder in a setgid folder is setgid too.
    pub fn new_folder(&self) -> io::Result<Attributes> {
        Ok(Attributes { mode: 0o755 | (self.folder.metadata()?.mode() & S_ISGID), ..self.new_file()? })
    }

    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        found(self.open_at(OFlag::O_PATH))?.map(|file| file.metadata()).transpose()
    }

    /// Opens a regular file for reading.
    pub fn open(&self) -> io::Result<File> {
        self.open_file(OFlag::O_RDONLY)
    }

    pub fn open_to_write(&self) -> io::Result<File> {
        self.open_file(OFlag::O_RDWR)
    }

    fn open_file(&self, access: OFlag) -> io::Result<File> {
        let file = self.open_at(access | OFlag::O_NONBLOCK)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    /// The content of the regular file here; empty if nothing is here.
    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        if let Some(mut file) = found(self.open())? {
            io::Read::read_to_end(&mut file, &mut content)?;
        }
        Ok(content)
    }

    /// Those of the regular file here, if there is one.
    pub fn extended_attributes(&self) -> io::Result<Option<ExtendedAttributes>> {
        self.metadata()?.filter(Metadata::is_file).map(|_| ExtendedAttributes::of(&self.open()?)).transpose()
    }

    pub fn open_folder(&self) -> io::Result<File> {
        self.open_at(OFlag::O_DIRECTORY)
    }

    /// It follows no link. This is much quicker than a way through `/proc`.
    fn open_at(&self, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        Ok(openat(&self.folder, self.name.as_os_str(), flags, Mode::empty())?.into())
    }

    /// Makes a change of this name durable.
    pub fn sync(&self) -> io::Result<()> {
        self.folder.sync_all()
    }
}

pub fn attributes(metadata: &Metadata) -> Attributes {
    Attributes { mode: metadata.mode() & 0o7777, uid: metadata.uid(), gid: metadata.gid() }
}

/// Without `extended`, the file keeps the extended attributes that it has. Nothing is synced.
pub fn set_attributes(file: &File, attributes: Attributes, extended: Option<&ExtendedAttributes>) -> io::Result<()> {
    // In this order: a change of owner clears capabilities and the set-user-ID bit, and an ACL changes the mode.
    fchown(file, Some(attributes.uid), Some(attributes.gid))?;
    if let Some(extended) = extended {
        extended.with_mode(attributes.mode).put_on(file)?;
    }
    file.set_permissions(Permissions::from_mode(attributes.mode))
}
