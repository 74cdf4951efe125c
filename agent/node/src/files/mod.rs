//! A step's files: comparing them with the disk, writing them, and putting back what was there.

pub mod backup;
mod batch;
pub mod block;
mod compare;
mod describe;
mod existing;
mod extended;
mod in_place;
pub mod lines;
mod place;
mod public;
mod restore;
mod selinux;
mod watch;
mod write;
mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use stoker_model::digest;
use stoker_model::step::{Blob, Download, File, Form, Step};

pub use self::backup::Backup;
pub use self::batch::Batch;
pub use self::compare::{Digests, gid, has_several_links, matches, refuse_tightening, uid, verify_links};
pub use self::describe::{describe_edit, describe_release, describe_write};
pub use self::existing::ExistingFile;
pub use self::in_place::recover;
pub use self::place::{Place, attributes};
pub use self::restore::{
    ReplacedOriginal, forget_originals, prune_folders, release, remember_original, replace_original,
};
pub use self::selinux::{Labels, relabel};
pub use self::watch::Watch;
pub use self::write::{DRAFT, Draft, Properties, draft, put_file, put_folder, remove, remove_drafts, write};
pub use self::written::Written;
use crate::ledger::{Content, Ledger, Markers, OwnedPath, Role, Sets, StepKey};

/// The folders whose content no boot keeps.
const VOLATILE: [&str; 4] = ["/run", "/var/run", "/tmp", "/dev/shm"];

/// A file as a step declares it, with what the ledger knows of it.
#[derive(Debug)]
pub struct Wanted<'a> {
    pub file: &'a File,
    pub owned: OwnedPath,
    /// The attributes that the step set at this path before.
    previously_set: Sets,
    /// What the step may have left at this path.
    previous_contents: BTreeSet<Content>,
}

impl Wanted<'_> {
    /// What writing it leaves at its path.
    pub fn content(&self) -> Content {
        match (&self.file.form, &self.owned.block) {
            (Form::Content(content), _) => Content::Digest(digest::of(content)),
            (Form::Blob(Blob { digest, .. }) | Form::Download(Download { digest, .. }), _) => {
                Content::Digest(digest.clone())
            }
            (Form::Block(declared), Some(markers)) => {
                Content::Digest(digest::of(block::with(b"", markers, &declared.text).unwrap_or_default()))
            }
            (Form::Absent, _) => Content::Absent,
            _ => Content::LinkOrFolder,
        }
    }

    /// Its entry in the step's record, once it has been written.
    pub fn into_owned_path(self) -> OwnedPath {
        OwnedPath { contents: [self.content()].into(), ..self.owned }
    }
}

/// The step's own files, and those that define its repositories and services.
pub fn wanted<'a>(key: &StepKey, step: &'a Step, ledger: &Ledger) -> Vec<Wanted<'a>> {
    let held = ledger.steps.get(key).into_iter().flat_map(|record| &record.paths);
    let known: BTreeMap<_, _> = held.map(|owned| (owned.place(), owned)).collect();
    let own = step.files.iter().map(|file| (file, None, if file.initial { Role::Initial } else { Role::Ordinary }));
    let of_repositories = step.repositories.iter().flat_map(|repository| &repository.files);
    let of_services = step
        .services
        .iter()
        .flat_map(|service| service.files.iter().map(|file| (file, Some(service.unit.clone()), Role::Ordinary)));
    own.chain(of_repositories.map(|file| (file, None, Role::Repository)))
        .chain(of_services)
        .map(|(file, unit, role)| {
            let block = match &file.form {
                Form::Block(block) => Some(Markers { comment: block.comment.clone(), marker: block.marker.clone() }),
                _ => None,
            };
            let sets = Sets { mode: file.mode.is_some(), owner: !file.owner.is_empty(), group: !file.group.is_empty() };
            let follows_link = matches!(file.form, Form::Block(_) | Form::Directory);
            let path = PathBuf::from(&file.path);
            let owned = OwnedPath {
                path,
                block,
                follows_link,
                unit,
                sets,
                secret: file.secret,
                contents: BTreeSet::new(),
                role,
            };
            let previous = known.get(&owned.place());
            let previously_set = previous.map(|owned| owned.sets).unwrap_or_default();
            let previous_contents = previous.map(|owned| owned.contents.clone()).unwrap_or_default();
            Wanted { file, owned, previously_set, previous_contents }
        })
        .collect()
}

pub fn outlasts_a_boot(path: &Path) -> bool {
    !VOLATILE.iter().any(|folder| path.starts_with(folder))
}

/// Whether systemd reads unit files from this path.
pub fn is_unit_path(path: &Path) -> bool {
    ["/etc", "/run", "/lib", "/usr/lib", "/usr/local/lib"]
        .iter()
        .any(|root| path.starts_with(Path::new(root).join("systemd/system")))
}

#[cfg(test)]
mod tests;
