//! A step's files: comparing them with the disk, writing them, and putting back what was there.

mod block;
mod compare;
mod describe;
mod place;
mod public;
mod restore;
mod write;
mod written;

use std::path::{Path, PathBuf};

use stoker_proto::file::Form;
use stoker_proto::{File, Step};

pub use self::compare::{Digests, matches};
pub use self::describe::{describe_release, describe_write};
pub use self::restore::{forget_originals, release, remember_original};
pub use self::write::{remove_drafts, write};
pub use self::written::Written;
use crate::ledger::{Ledger, Markers, Sets, Slot, StepKey};

/// A file as a step declares it, with what the ledger knows of it.
#[derive(Debug)]
pub struct Wanted<'a> {
    pub file: &'a File,
    pub slot: Slot,
    /// The attributes that the step set at this path before.
    previously_set: Sets,
}

/// The step's own files and those that define its services.
pub fn wanted<'a>(key: &StepKey, step: &'a Step, ledger: &Ledger) -> Vec<Wanted<'a>> {
    let held = ledger.steps.get(key).into_iter().flat_map(|record| &record.slots);
    let known: std::collections::BTreeMap<_, _> = held.map(|slot| (slot.place(), slot.sets)).collect();
    let own = step.files.iter().map(|file| (file, None));
    let defining =
        step.services.iter().flat_map(|service| service.files.iter().map(|file| (file, Some(service.unit.clone()))));
    own.chain(defining)
        .map(|(file, unit)| {
            let block = match &file.form {
                Some(Form::Block(block)) => {
                    Some(Markers { comment: block.comment.clone(), marker: block.marker.clone() })
                }
                _ => None,
            };
            let sets = Sets { mode: file.mode.is_some(), owner: !file.owner.is_empty(), group: !file.group.is_empty() };
            let follows_link = matches!(file.form, Some(Form::Block(_) | Form::Directory(_)));
            let slot = Slot { path: PathBuf::from(&file.path), block, follows_link, unit, sets, secret: file.secret };
            let previously_set = known.get(&slot.place()).copied().unwrap_or_default();
            Wanted { file, slot, previously_set }
        })
        .collect()
}

/// Whether systemd reads unit files from this path.
pub fn is_unit_path(path: &Path) -> bool {
    ["/etc", "/run", "/lib", "/usr/lib", "/usr/local/lib"]
        .iter()
        .any(|root| path.starts_with(Path::new(root).join("systemd/system")))
}

#[cfg(test)]
mod tests;
