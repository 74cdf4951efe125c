//! A file system in memory that knows what has been synced.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Result};
use std::path::Path;

/// What a test takes out, to show that the simulation notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    /// Making the start mark succeeds though it is there.
    DuplicateCheck,
    FolderSync,
    FileSync,
    /// Every start of the controller makes its runs' ids from the same salt.
    Salt,
    /// The controller does not hear that a node already had a step.
    Adoption,
    /// Every probe is answered as healthy.
    Probes,
}

#[derive(Clone)]
enum Content {
    File(Vec<u8>),
    /// Each name with its inode.
    Folder(BTreeMap<String, usize>),
}

struct Inode {
    now: Content,
    synced: Content,
}

pub struct Files {
    /// The first is the root.
    inodes: Vec<Inode>,
    flaw: Option<Flaw>,
    /// It takes nothing new, outside `/run`.
    pub full: bool,
}

impl Files {
    pub fn new(flaw: Option<Flaw>) -> Self {
        let root = Content::Folder(BTreeMap::new());
        let mut files = Self { inodes: vec![Inode { now: root.clone(), synced: root }], flaw, full: false };
        ["/state/attempts", "/state/settled"].iter().for_each(|folder| files.make_folder(folder.as_ref()).unwrap());
        files.power_off(|| true);
        files
    }

    /// `written_back` says, for each file and folder, whether the kernel had stored it by itself.
    pub fn power_off(&mut self, mut written_back: impl FnMut() -> bool) {
        self.remove("/run".as_ref()).ok();
        for inode in &mut self.inodes {
            if written_back() { inode.synced = inode.now.clone() } else { inode.now = inode.synced.clone() }
        }
    }

    fn find(&self, path: &str) -> Result<usize> {
        let step = |inode: usize, name| match &self.inodes[inode].now {
            Content::Folder(names) => names.get(name).copied(),
            Content::File(_) => None,
        };
        path.split('/').skip(1).try_fold(0, step).ok_or(ErrorKind::NotFound.into())
    }

    fn content(&mut self, path: &Path) -> Result<&mut Content> {
        let inode = self.find(path.to_str().unwrap())?;
        Ok(&mut self.inodes[inode].now)
    }

    pub fn file(&mut self, path: &Path) -> Result<&mut Vec<u8>> {
        if let Content::File(data) = self.content(path)? { Ok(data) } else { Err(ErrorKind::IsADirectory.into()) }
    }

    pub fn folder(&mut self, path: &Path) -> Result<&mut BTreeMap<String, usize>> {
        if let Content::Folder(names) = self.content(path)? { Ok(names) } else { Err(ErrorKind::NotADirectory.into()) }
    }

    fn name(&mut self, path: &Path, inode: Option<usize>) -> Result<Option<usize>> {
        let (folder, name) = path.to_str().unwrap().rsplit_once('/').unwrap();
        let names = self.folder(folder.as_ref())?;
        Ok(if let Some(inode) = inode { names.insert(name.into(), inode) } else { names.remove(name) })
    }

    fn room(&self, path: &Path) -> Result<()> {
        if self.full && !path.starts_with("/run") { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn make(&mut self, path: &Path, content: Content) -> Result<()> {
        self.room(path)?;
        self.inodes.push(Inode { now: content.clone(), synced: content });
        self.name(path, Some(self.inodes.len() - 1)).map(drop)
    }

    pub fn make_folder(&mut self, path: &Path) -> Result<()> {
        if path == "/" || self.content(path).is_ok() {
            return Ok(());
        }
        self.make_folder(path.parent().unwrap())?;
        self.make(path, Content::Folder(BTreeMap::new()))
    }

    pub fn create(&mut self, path: &Path) -> Result<()> {
        if self.content(path).is_ok() && self.flaw != Some(Flaw::DuplicateCheck) {
            return Err(ErrorKind::AlreadyExists.into());
        }
        self.make(path, Content::File(Vec::new()))
    }

    pub fn append(&mut self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.room(path)?;
        if self.content(path).is_err() {
            self.create(path)?;
        }
        self.file(path).map(|data| data.extend(bytes))
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        let inode = self.find(from.to_str().unwrap())?;
        self.name(to, Some(inode))?;
        self.remove(from)
    }

    pub fn remove(&mut self, path: &Path) -> Result<()> {
        self.name(path, None)?.map(drop).ok_or(ErrorKind::NotFound.into())
    }

    pub fn sync(&mut self, path: &Path) -> Result<()> {
        let inode = self.find(path.to_str().unwrap())?;
        let inode = &mut self.inodes[inode];
        let flaw = if let Content::File(_) = inode.now { Flaw::FileSync } else { Flaw::FolderSync };
        if self.flaw != Some(flaw) {
            inode.synced = inode.now.clone();
        }
        Ok(())
    }
}
