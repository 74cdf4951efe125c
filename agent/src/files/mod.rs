//! A step's files: comparing them with the disk, writing them, and putting back what was there.

pub mod backup;
mod block;
mod compare;
mod describe;
mod extended;
mod in_place;
mod place;
mod public;
mod restore;
mod selinux;
mod write;
mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use stoker_model::digest;
use stoker_model::step::{File, Form, Step};

pub use self::backup::Backup;
pub use self::compare::{Digests, has_several_links, matches, refuse_tightening, verify_links};
pub use self::describe::{describe_release, describe_write};
pub use self::in_place::recover;
pub use self::restore::{forget_originals, release, remember_original};
pub use self::selinux::Labels;
pub use self::write::{remove_drafts, write};
pub use self::written::Written;
use crate::applied;
use crate::ledger::{Content, Ledger, Markers, Sets, Slot, StepKey};
use crate::state::StateDir;

/// A file as a step declares it, with what the ledger knows of it.
#[derive(Debug)]
pub struct Wanted<'a> {
    pub file: &'a File,
    pub slot: Slot,
    /// The attributes that the step set at this path before.
    previously_set: Sets,
    /// What the step may have left at this path.
    previous_contents: BTreeSet<Content>,
}

impl Wanted<'_> {
    /// What writing it leaves in its slot.
    pub fn content(&self) -> Content {
        match (&self.file.form, &self.slot.block) {
            (Form::Content(content), _) => Content::Digest(digest::of(content)),
            (Form::Blob(blob), _) => Content::Digest(blob.digest.clone()),
            (Form::Block(declared), Some(markers)) => {
                Content::Digest(digest::of(block::with(b"", markers, &declared.text).unwrap_or_default()))
            }
            (Form::Absent, _) => Content::Absent,
            _ => Content::LinkOrFolder,
        }
    }

    /// Its slot, once it has been written.
    pub fn into_slot(self) -> Slot {
        Slot { contents: [self.content()].into(), ..self.slot }
    }
}

/// The step's own files and those that define its services.
pub fn wanted<'a>(key: &StepKey, step: &'a Step, ledger: &Ledger) -> Vec<Wanted<'a>> {
    let held = ledger.steps.get(key).into_iter().flat_map(|record| &record.slots);
    let known: BTreeMap<_, _> = held.map(|slot| (slot.place(), slot)).collect();
    let own = step.files.iter().map(|file| (file, None));
    let defining =
        step.services.iter().flat_map(|service| service.files.iter().map(|file| (file, Some(service.unit.clone()))));
    own.chain(defining)
        .map(|(file, unit)| {
            let block = match &file.form {
                Form::Block(block) => Some(Markers { comment: block.comment.clone(), marker: block.marker.clone() }),
                _ => None,
            };
            let sets = Sets { mode: file.mode.is_some(), owner: !file.owner.is_empty(), group: !file.group.is_empty() };
            let follows_link = matches!(file.form, Form::Block(_) | Form::Directory);
            let path = PathBuf::from(&file.path);
            let slot = Slot { path, block, follows_link, unit, sets, secret: file.secret, contents: BTreeSet::new() };
            let previous = known.get(&slot.place());
            let previously_set = previous.map(|slot| slot.sets).unwrap_or_default();
            let previous_contents = previous.map(|slot| slot.contents.clone()).unwrap_or_default();
            Wanted { file, slot, previously_set, previous_contents }
        })
        .collect()
}

/// Fills in [`Slot::contents`] for the steps that the first release applied, from the jobs that last succeeded.
pub fn migrate_contents(ledger: &mut Ledger, state: &StateDir) {
    for (key, record) in &mut ledger.steps {
        if record.slots.iter().all(|slot| !slot.contents.is_empty()) {
            continue;
        }
        // Without the job, the step's files count as changed by somebody else, which costs only a copy of each.
        let Ok(Some(step)) = applied::step(state, key) else { continue };
        let written: Vec<_> = wanted(key, &step, &Ledger::default()).into_iter().map(Wanted::into_slot).collect();
        let contents: BTreeMap<_, _> = written.iter().map(|slot| (slot.place(), &slot.contents)).collect();
        for slot in record.slots.iter_mut().filter(|slot| slot.contents.is_empty()) {
            slot.contents = contents.get(&slot.place()).map(|contents| (*contents).clone()).unwrap_or_default();
        }
    }
}

/// Whether systemd reads unit files from this path.
pub fn is_unit_path(path: &Path) -> bool {
    ["/etc", "/run", "/lib", "/usr/lib", "/usr/local/lib"]
        .iter()
        .any(|root| path.starts_with(Path::new(root).join("systemd/system")))
}

#[cfg(test)]
mod tests;
