//! Switches a folder over to an archive's content in one step, and keeps the files that others have put there.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use stoker_io::durable;

use super::manifest::Manifest;
use crate::files::{self, DRAFT, Place, Properties, attributes};
use crate::ledger::{Attributes, ExtendedAttributes, Ledger};

const CANNOT_CARRY: &str = "cannot keep the other files of the folder";

/// A draft of the folder, beside it and inside a folder that only root can enter. Dropping it deletes the draft or,
/// after the switch, the old content.
pub struct Staging {
    path: PathBuf,
    target: Place,
    enclosure: Place,
    draft: Place,
}

impl Staging {
    /// Removes the draft that a crash has left beside the folder.
    pub fn remove_draft(folder: &Path) -> anyhow::Result<()> {
        if let Ok(Some(target)) = Place::find(folder, false) {
            durable::found(fs::remove_dir_all(target.with_prefix(DRAFT)?.path()))?;
        }
        Ok(())
    }

    pub fn begin(folder: &Path, ledger: &mut Ledger) -> anyhow::Result<Self> {
        Self::remove_draft(folder)?;
        let mut made = Vec::new();
        let target = Place::prepare(folder, false, &mut made);
        ledger.node.folders.extend(made.iter().cloned());
        let target = target?;
        if let Some(outermost) = made.iter().min() {
            files::relabel(outermost)?;
        }
        let enclosure = target.with_prefix(DRAFT)?;

        fs::DirBuilder::new().mode(0o700).create(enclosure.path())?;
        let draft = enclosure.below("draft")?;
        let opened = draft.folder().metadata()?;
        let is_private = opened.uid() == nix::unistd::geteuid().as_raw() && opened.mode() & 0o077 == 0;
        ensure!(is_private, "another user has replaced the folder for its draft");
        fs::create_dir(draft.path())?;
        Ok(Self { path: folder.into(), target, enclosure, draft })
    }

    /// Where to extract to.
    pub fn draft(&self) -> PathBuf {
        self.draft.path()
    }

    /// The draft's counterpart of a path in the folder, unless the draft lacks a folder on the way.
    pub fn in_draft(&self, path: &Path) -> Option<Place> {
        let mut names = path.strip_prefix(&self.path).ok()?.iter();
        let first = self.draft.below(names.next()?).ok()?;
        names.try_fold(first, |place, name| place.below(name).ok())
    }

    /// Makes the draft the folder. `unpacked` has what earlier archives have put there. Gives what was there, if anything.
    pub fn switch(
        self,
        attributes: Attributes,
        unpacked: &[Manifest],
        is_declared: &impl Fn(&Path) -> bool,
    ) -> anyhow::Result<Option<OldContent>> {
        let mut carrier = Carrier { staging: &self, unpacked, is_declared, carried: HashSet::new() };
        let present = self.target.metadata()?;
        if let Some(metadata) = &present {
            ensure!(metadata.is_dir(), "something that is no folder is there");
            carrier.carry_over(&self.target, Path::new("")).context(CANNOT_CARRY)?;
        }
        files::put_folder(&self.draft, &Properties { attributes, extended: None, label: None })?;
        nix::unistd::syncfs(self.draft.folder())?;
        if present.is_some() {
            self.rename(RenameFlags::RENAME_EXCHANGE)?;
            carrier.catch_up(&self.draft, &self.target, Path::new("")).context(CANNOT_CARRY)?;
        } else {
            self.rename(RenameFlags::RENAME_NOREPLACE)?;
        }
        self.target.sync()?;
        files::relabel(&self.path)?;
        let carried = carrier.carried;
        Ok(present.map(|_| OldContent { staging: self, carried }))
    }

    fn rename(&self, flags: RenameFlags) -> anyhow::Result<()> {
        renameat2(AT_FDCWD, &self.draft.path(), AT_FDCWD, &self.target.path(), flags)
            .context("cannot switch the folder over, as happens at a mount point and on NFS")
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // It is only about room, and the next attempt tries again.
        let _ = fs::remove_dir_all(self.enclosure.path());
    }
}

/// The folder as it was before a switch. Dropping it deletes that.
pub struct OldContent {
    staging: Staging,
    /// As in the [`Carrier`] of that switch.
    carried: HashSet<u64>,
}

impl OldContent {
    /// Makes it the folder again, so that a program whose working folder is in it goes on. `unpacked` has what the switch
    /// has brought.
    pub fn switch_back(self, unpacked: &[Manifest], is_declared: &impl Fn(&Path) -> bool) -> anyhow::Result<()> {
        let Self { staging, carried } = self;
        staging.rename(RenameFlags::RENAME_EXCHANGE)?;
        let carrier = Carrier { staging: &staging, unpacked, is_declared, carried };
        carrier.catch_up(&staging.draft, &staging.target, Path::new("")).context(CANNOT_CARRY)?;
        Ok(staging.target.sync()?)
    }
}

/// Gives the draft a hard link to each file of the folder that no archive has brought.
struct Carrier<'a, F> {
    staging: &'a Staging,
    unpacked: &'a [Manifest],
    is_declared: &'a F,
    /// The inodes of the files that the draft has a link to.
    carried: HashSet<u64>,
}

impl<F: Fn(&Path) -> bool> Carrier<'_, F> {
    fn is_unpacked(&self, below: &Path) -> bool {
        !(self.is_declared)(&self.staging.path.join(below))
            && self.unpacked.iter().any(|manifest| manifest.0.contains_key(below))
    }

    /// After the switch, moves what a program has created or replaced in the `old` folder since it was carried over.
    fn catch_up(&self, old: &Place, new: &Place, above: &Path) -> anyhow::Result<()> {
        for name in old.list()? {
            let from = old.below(&name)?;
            let to = new.below(&name)?;
            let below = above.join(name);
            let Some(metadata) = from.metadata()? else { continue };
            match to.metadata()? {
                Some(there) if there.is_dir() && metadata.is_dir() => self.catch_up(&from, &to, &below)?,
                _ if self.is_unpacked(&below) || self.carried.contains(&metadata.ino()) => {}
                Some(there) if metadata.is_dir() || !self.carried.contains(&there.ino()) => {}
                _ => {
                    fs::rename(from.path(), to.path())?;
                    to.sync()?;
                }
            }
        }
        Ok(())
    }

    /// `folder` is at the path `above` below the unpacked folder, and the draft has a folder there too.
    fn carry_over(&mut self, folder: &Place, above: &Path) -> anyhow::Result<()> {
        for name in folder.list()? {
            let place = folder.below(&name)?;
            let Some(metadata) = place.metadata()? else { continue };
            let below = above.join(name);
            let path = self.staging.path.join(&below);
            let is_declared = (self.is_declared)(&path);
            let is_unpacked = self.is_unpacked(&below);
            ensure!(
                metadata.dev() == self.staging.draft.folder().metadata()?.dev(),
                "{} is a mount point",
                path.display()
            );
            let in_draft = self.staging.draft().join(&below);
            let new = durable::found(fs::symlink_metadata(&in_draft))?;
            if metadata.is_dir() {
                self.carry_folder(&place, &below, is_unpacked, new)?;
            } else if is_declared || (!is_unpacked && new.is_none()) {
                match new {
                    // As for a link in the place of the archive's empty `logs`.
                    Some(new) if new.is_dir() => fs::remove_dir(&in_draft).with_context(|| {
                        format!("the archive has files in {}, which a step declares", path.display())
                    })?,
                    Some(_) => fs::remove_file(&in_draft)?,
                    None => {}
                }
                fs::hard_link(place.path(), &in_draft)?;
                self.carried.insert(fs::symlink_metadata(in_draft)?.ino());
            } else {
                ensure!(is_unpacked || metadata.is_file(), "the archive would replace {}", path.display());
            }
        }
        Ok(())
    }

    /// `new` is what the draft has at its path.
    fn carry_folder(
        &mut self,
        folder: &Place,
        below: &Path,
        is_unpacked: bool,
        new: Option<Metadata>,
    ) -> anyhow::Result<()> {
        let in_draft = self.staging.draft().join(below);
        if new.as_ref().is_some_and(Metadata::is_dir) {
            return self.carry_over(folder, below);
        }
        // The archive has a file or a link there now. It stands aside until the folder is known to hold nothing else.
        let aside = self.staging.draft.with_prefix(&format!("aside-{}-", below.components().count()))?;
        if new.is_some() {
            fs::rename(&in_draft, aside.path())?;
        }
        fs::create_dir(&in_draft)?;
        self.carry_over(folder, below)?;
        if is_unpacked && fs::read_dir(&in_draft)?.next().is_none() {
            fs::remove_dir(&in_draft)?;
            return Ok(new.map_or(Ok(()), |_| fs::rename(aside.path(), in_draft))?);
        }
        ensure!(new.is_none(), "the archive would replace the folder {}", self.staging.path.join(below).display());
        let original = folder.open_folder()?;
        let Attributes { mode, uid, gid } = attributes(&original.metadata()?);
        std::os::unix::fs::lchown(&in_draft, Some(uid), Some(gid))?;
        ExtendedAttributes::of(&original)?.put_on(&fs::File::open(&in_draft)?)?;
        Ok(fs::set_permissions(in_draft, std::os::unix::fs::PermissionsExt::from_mode(mode))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_program_writes_just_before_the_switch_is_kept() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("app");
        fs::create_dir_all(folder.join("data")).unwrap();
        let write = |name: &str, text: &str| fs::write(folder.join(name), text).unwrap();
        write("data/state", "old");
        write("data/taken", "old");
        let staging = Staging::begin(&folder, &mut Ledger::default()).unwrap();
        let mut carrier =
            Carrier { staging: &staging, unpacked: &[], is_declared: &|_: &Path| false, carried: HashSet::new() };
        carrier.carry_over(&staging.target, Path::new("")).unwrap();

        write("data/draft", "new");
        fs::rename(folder.join("data/draft"), folder.join("data/state")).unwrap();
        write("upload", "new");
        staging.rename(RenameFlags::RENAME_EXCHANGE).unwrap();
        fs::remove_file(folder.join("data/taken")).unwrap();
        carrier.catch_up(&staging.draft, &staging.target, Path::new("")).unwrap();

        let read = |name| fs::read_to_string(folder.join(name)).ok();
        assert_eq!(["data/state", "upload", "data/taken"].map(read), [Some("new".into()), Some("new".into()), None]);
    }
}
