//! Whether a path already is as declared. Nothing here writes.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::Context;
use nix::unistd::{Group, User};
use stoker_proto::file::Form;

use super::place::{Place, attributes};
use super::{Wanted, block};
use crate::digest;
use crate::ledger::{Attributes, Ledger, Original};

/// Remembers the digests of files that have not changed since, so that a large one is read once.
#[derive(Debug, Default)]
pub struct Digests(HashMap<PathBuf, (Stamp, String)>);

type Stamp = (u64, u64, i64, i64);

impl Digests {
    fn of(&mut self, path: &Path, place: &Place) -> std::io::Result<String> {
        let file = place.open()?;
        let metadata = file.metadata()?;
        let stamp = (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec());
        if let Some((_, digest)) = self.0.get(path).filter(|(known, _)| *known == stamp) {
            return Ok(digest.clone());
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let digest = digest::of_reader(file)?;
        // A file that changed just now could change again without its time stamp moving.
        if now.abs_diff(metadata.ctime().unsigned_abs()) > 2 {
            self.0.insert(path.into(), (stamp, digest.clone()));
        }
        Ok(digest)
    }
}

/// What cannot be read or looked up does not match: writing it then gives the reason.
pub fn matches(wanted: &Wanted, ledger: &Ledger, digests: &mut Digests) -> bool {
    compare(wanted, ledger, digests).unwrap_or(false)
}

fn compare(wanted: &Wanted, ledger: &Ledger, digests: &mut Digests) -> anyhow::Result<bool> {
    let form = wanted.file.form.as_ref().context("no form")?;
    let place = Place::find(&wanted.slot.path, wanted.slot.follows_link)?;
    let metadata = place.as_ref().map(Place::metadata).transpose()?.flatten();
    let (Some(place), Some(metadata)) = (place, metadata) else { return Ok(matches!(form, Form::Absent(_))) };
    let sized = |size| metadata.is_file() && metadata.len() == size;
    let same = match form {
        Form::Content(content) => sized(content.len() as u64) && place.read()? == *content,
        Form::Blob(blob) => sized(blob.size) && digests.of(&wanted.slot.path, &place)? == blob.digest,
        Form::Block(declared) => {
            let content = place.read()?;
            block::with(&content, wanted.slot.block.as_ref().context("no markers")?, &declared.text)? == content
        }
        Form::Link(target) => metadata.is_symlink() && fs::read_link(place.path())?.as_os_str() == target.as_str(),
        Form::Directory(_) => metadata.is_dir(),
        Form::Absent(_) => false,
    };
    Ok(same && due_attributes(wanted, ledger, Some(&metadata))? == attributes(&metadata))
}

/// The attributes that the path should have: those declared, and otherwise those that it has.
pub fn due_attributes(wanted: &Wanted, ledger: &Ledger, current: Option<&Metadata>) -> anyhow::Result<Attributes> {
    let Wanted { file, slot, previously_set } = wanted;
    let (mode, same_kind): (_, fn(&Metadata) -> bool) = match file.form {
        Some(Form::Directory(_)) => (0o755, Metadata::is_dir),
        Some(Form::Link(_)) => (0o777, Metadata::is_symlink),
        _ => (0o644, Metadata::is_file),
    };
    let fresh = Attributes { mode, uid: nix::unistd::geteuid().as_raw(), gid: nix::unistd::getegid().as_raw() };
    let original = match (ledger.originals.get(&slot.path), &file.form) {
        (Some(Original::Folder(original)), Some(Form::Directory(_)))
        | (Some(Original::File(original)), Some(Form::Content(_) | Form::Blob(_) | Form::Block(_))) => *original,
        _ => fresh,
    };
    let current = current.filter(|metadata| same_kind(metadata)).map_or(original, attributes);
    let undeclared = |was_set| if was_set { original } else { current };
    Ok(Attributes {
        mode: file.mode.unwrap_or(undeclared(previously_set.mode).mode),
        uid: if slot.sets.owner { uid(&file.owner)? } else { undeclared(previously_set.owner).uid },
        gid: if slot.sets.group { gid(&file.group)? } else { undeclared(previously_set.group).gid },
    })
}

fn uid(name: &str) -> anyhow::Result<u32> {
    let known = User::from_name(name)?.map(|user| user.uid.as_raw());
    known.or(name.parse().ok()).with_context(|| format!("there is no user {name}; create it in an earlier step"))
}

fn gid(name: &str) -> anyhow::Result<u32> {
    let known = Group::from_name(name)?.map(|group| group.gid.as_raw());
    known.or(name.parse().ok()).with_context(|| format!("there is no group {name}; create it in an earlier step"))
}
