//! Says what writing or releasing a path would do. Nothing here writes.

use std::fs::{self, Metadata};
use std::io::Read;
use std::path::Path;

use stoker_proto::Change;
use stoker_proto::change::After;
use stoker_proto::file::Form;

use super::compare::due_attributes;
use super::place::{Place, attributes};
use super::restore::copy_of;
use super::{Wanted, block};
use crate::ledger::{Ledger, Original, Slot};
use crate::state::StateDir;

/// The largest file that gets a diff, in bytes.
const MAX_SHOWN: u64 = 256 << 10;

/// What is at a path now.
struct Found {
    metadata: Option<Metadata>,
    /// Empty if nothing is there, and `None` if it cannot be shown.
    text: Option<String>,
}

impl Found {
    fn at(path: &Path, follow_link: bool) -> Self {
        let place = Place::find(path, follow_link).ok().flatten();
        match place.as_ref().and_then(|place| Some((place, place.metadata().ok()??))) {
            Some((place, metadata)) => Self { text: place.open().ok().and_then(showable), metadata: Some(metadata) },
            None => Self { metadata: None, text: Some(String::new()) },
        }
    }
}

fn showable(reader: impl Read) -> Option<String> {
    let text = std::io::read_to_string(reader.take(MAX_SHOWN + 1)).ok()?;
    (text.len() as u64 <= MAX_SHOWN && !text.contains('\0')).then_some(text)
}

/// Adds the diff, or says why there is none. One secret block hides all of a file that it shares.
fn with_diff(summary: String, slot: &Slot, before: Option<String>, after: Option<After>, ledger: &Ledger) -> Change {
    let secret = slot.secret || ledger.slots().any(|other| other.secret && other.path == slot.path);
    match (before, after) {
        _ if secret => Change { summary: format!("{summary} (secret, not shown)"), ..Change::default() },
        (Some(before), after @ Some(_)) => Change { summary, path: slot.path.display().to_string(), before, after },
        _ => Change { summary: format!("{summary} (not text, or too large to show)"), ..Change::default() },
    }
}

pub fn describe_write(wanted: &Wanted, ledger: &Ledger) -> Change {
    let (file, found) = (wanted.file, Found::at(&wanted.slot.path, wanted.slot.follows_link));
    let mut details = Vec::new();
    match (found.metadata.as_ref().map(attributes), due_attributes(wanted, ledger, found.metadata.as_ref())) {
        (Some(now), Ok(due)) if !matches!(file.form, Some(Form::Absent(_) | Form::Link(_))) => {
            details.extend((now.mode != due.mode).then(|| format!("mode {:04o} to {:04o}", now.mode, due.mode)));
            details.extend((now.uid != due.uid).then(|| format!("owner {} to {}", now.uid, due.uid)));
            details.extend((now.gid != due.gid).then(|| format!("group {} to {}", now.gid, due.gid)));
        }
        _ => {
            details.extend(file.mode.map(|mode| format!("mode {mode:04o}")));
            details.extend(wanted.slot.sets.owner.then(|| format!("owner {}", file.owner)));
            details.extend(wanted.slot.sets.group.then(|| format!("group {}", file.group)));
        }
    }
    let verb = if found.metadata.is_some() { "change" } else { "create" };
    let summary = |what: String| [what].into_iter().chain(details.iter().cloned()).collect::<Vec<_>>().join(", ");
    if found.metadata.as_ref().is_some_and(Metadata::is_dir)
        && matches!(file.form, Some(Form::Content(_) | Form::Blob(_)))
    {
        return Change { summary: format!("replace the folder {} with a file", file.path), ..Change::default() };
    }
    let after = match &file.form {
        Some(Form::Content(content)) => showable(content.as_slice()).map(After::Text),
        Some(Form::Blob(blob)) => (blob.size <= MAX_SHOWN).then(|| After::Blob(blob.clone())),
        Some(Form::Block(declared)) => {
            let edited = found
                .text
                .as_ref()
                .zip(wanted.slot.block.as_ref())
                .and_then(|(text, markers)| block::with(text.as_bytes(), markers, &declared.text).ok());
            edited.and_then(|edited| showable(edited.as_slice())).map(After::Text)
        }
        // Somebody else's file, which may hold anything, is not shown.
        Some(Form::Absent(_)) | None => {
            return Change { summary: format!("remove {}", file.path), ..Change::default() };
        }
        Some(Form::Link(target)) => {
            return Change { summary: summary(format!("link {} to {target}", file.path)), ..Change::default() };
        }
        Some(Form::Directory(_)) => {
            return Change { summary: summary(format!("{verb} the folder {}", file.path)), ..Change::default() };
        }
    };
    with_diff(summary(format!("{verb} {}", file.path)), &wanted.slot, found.text, after, ledger)
}

/// Gives `None` if there is nothing to do.
pub fn describe_release(slot: &Slot, ledger: &Ledger, state: &StateDir) -> Option<Change> {
    let (path, found) = (slot.path.display(), Found::at(&slot.path, slot.block.is_some()));
    let summary = match (&slot.block, ledger.originals.get(&slot.path)?) {
        (Some(markers), _) => {
            let after = found
                .text
                .as_ref()
                .and_then(|text| showable(block::without(text.as_bytes(), markers).ok()?.as_slice()));
            return Some(with_diff(
                format!("remove {}", slot.input()),
                slot,
                found.text,
                after.map(After::Text),
                ledger,
            ));
        }
        (None, Original::File(_)) => {
            let after = fs::File::open(copy_of(&slot.path, state)).ok().and_then(showable);
            return Some(with_diff(
                format!("restore the original {path}"),
                slot,
                found.text,
                after.map(After::Text),
                ledger,
            ));
        }
        (None, Original::Missing) if found.metadata.as_ref()?.is_dir() => {
            format!("remove the folder {path}, if it is empty")
        }
        (None, Original::Missing) => format!("remove {path}"),
        (None, Original::Folder(_) | Original::Link { .. }) => format!("restore the original {path}"),
    };
    Some(Change { summary, ..Change::default() })
}
