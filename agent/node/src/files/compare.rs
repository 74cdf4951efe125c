//! Whether a path already is as declared. Nothing here writes.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use nix::unistd::{Group, User};
use stoker_model::digest;
use stoker_model::step::Form;

use super::place::{Place, attributes};
use super::{Wanted, block};
use crate::ledger::{Attributes, ExtendedAttributes, Ledger, Original};
use crate::stamp::Stamp;

/// Remembers the digests of files that have not changed since, so that a large one is read once.
#[derive(Debug, Default)]
pub struct Digests(HashMap<PathBuf, (Stamp, String)>);

impl Digests {
    pub fn of(&mut self, path: &Path, place: &Place) -> std::io::Result<String> {
        let file = place.open()?;
        let metadata = file.metadata()?;
        let stamp = Stamp::of(&metadata);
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
    let form = &wanted.file.form;
    let place = Place::find(&wanted.owned.path, wanted.owned.follows_link)?;
    let metadata = place.as_ref().map(Place::metadata).transpose()?.flatten();
    let (Some(place), Some(metadata)) = (place, metadata) else { return Ok(matches!(form, Form::Absent)) };
    if wanted.file.initial {
        return Ok(true);
    }
    Ok(has_content(wanted, &place, &metadata, digests)?
        && due_attributes(wanted, ledger, &place)? == attributes(&metadata))
}

/// Whether what is at the place is as declared, apart from its attributes.
pub fn has_content(wanted: &Wanted, place: &Place, metadata: &Metadata, digests: &mut Digests) -> anyhow::Result<bool> {
    let sized = |size| metadata.is_file() && metadata.len() == size;
    Ok(match &wanted.file.form {
        Form::Content(content) => sized(content.len() as u64) && place.read()? == *content,
        Form::Blob(blob) => sized(blob.size) && digests.of(&wanted.owned.path, place)? == blob.digest,
        Form::Download(download) => metadata.is_file() && digests.of(&wanted.owned.path, place)? == download.digest,
        Form::Block(declared) => {
            let content = place.read()?;
            block::with(&content, wanted.owned.block.as_ref().context("no markers")?, &declared.text)? == content
        }
        Form::Link(target) => metadata.is_symlink() && fs::read_link(place.path())?.as_os_str() == target.as_str(),
        Form::Directory => metadata.is_dir(),
        Form::Absent | Form::Unknown => false,
    })
}

/// The attributes that the path should have: those declared, and otherwise those that it has.
pub fn due_attributes(wanted: &Wanted, ledger: &Ledger, place: &Place) -> anyhow::Result<Attributes> {
    let Wanted { file, owned, previously_set, .. } = wanted;
    let (fresh, same_kind): (_, fn(&Metadata) -> bool) = match file.form {
        Form::Directory => (place.new_folder()?, Metadata::is_dir),
        Form::Link(_) => (Attributes { mode: 0o777, ..place.new_file()? }, Metadata::is_symlink),
        _ => (place.new_file()?, Metadata::is_file),
    };
    let original = match (ledger.originals.get(&owned.path), &file.form) {
        (Some(Original::Folder(original)), Form::Directory)
        | (Some(Original::File(original)), Form::Content(_) | Form::Blob(_) | Form::Download(_) | Form::Block(_)) => {
            original.basic
        }
        _ => fresh,
    };
    let current = place.metadata()?.filter(same_kind).as_ref().map_or(original, attributes);
    let undeclared = |was_set| if was_set { original } else { current };
    Ok(Attributes {
        mode: file.mode.unwrap_or(undeclared(previously_set.mode).mode),
        uid: if owned.sets.owner { uid(&file.owner)? } else { undeclared(previously_set.owner).uid },
        gid: if owned.sets.group { gid(&file.group)? } else { undeclared(previously_set.group).gid },
    })
}

/// The extended attributes that a file should have once it is written with `due`: those that it has, or that the
/// original had if the file is gone. A file that is new altogether has those that it gets from its folder.
pub fn due_extended(
    wanted: &Wanted,
    ledger: &Ledger,
    place: &Place,
    due: Attributes,
) -> anyhow::Result<Option<ExtendedAttributes>> {
    let Some((present, metadata)) = place.extended_attributes()?.zip(place.metadata()?) else {
        let Some(Original::File(original)) = ledger.originals.get(&wanted.owned.path) else { return Ok(None) };
        return Ok(original.extended.clone().map(ExtendedAttributes::for_new_content));
    };
    let for_new_content = present.clone().for_new_content();
    Ok(Some(if for_new_content == present || !has_content(wanted, place, &metadata, &mut Digests::default())? {
        for_new_content
    } else if metadata.uid() != due.uid || metadata.gid() != due.gid {
        present.for_new_owner()
    } else {
        present
    }))
}

/// A secret block makes its file private. That must not happen silently to a file that others have put there and read.
pub fn refuse_tightening(wanted: &Wanted, ledger: &Ledger) -> anyhow::Result<()> {
    if !wanted.file.mode_is_implied {
        return Ok(());
    }
    let path = &wanted.owned.path;
    let Some(metadata) = Place::find(path, true)?.map(|place| place.metadata()).transpose()?.flatten() else {
        return Ok(());
    };
    let mode = attributes(&metadata).mode;
    let is_own = ledger.originals.get(path) == Some(&Original::Missing)
        && ledger.owned_paths().all(|owned| owned.path != *path || owned.same_place(&wanted.owned));
    ensure!(
        is_own || mode & 0o077 == 0,
        "{} has mode {mode:04o}, and a secret block would make it 0600 and lock its other users out; put the secret \
         in a file of its own, or give the block a `mode`",
        path.display()
    );
    Ok(())
}

pub fn has_several_links(wanted: &Wanted) -> bool {
    fs::symlink_metadata(&wanted.owned.path).is_ok_and(|metadata| metadata.is_file() && metadata.nlink() > 1)
}

/// After a step's files are written. If two of them are hard links to one file, the second write has undone the first.
pub fn verify_links(wanted: &[Wanted], ledger: &Ledger) -> anyhow::Result<()> {
    for wanted in wanted.iter().filter(|wanted| has_several_links(wanted)) {
        ensure!(
            matches(wanted, ledger, &mut Digests::default()),
            "{} is a hard link to another file of the step, which is declared differently",
            wanted.file.path
        );
    }
    Ok(())
}

pub fn uid(name: &str) -> anyhow::Result<u32> {
    let known = User::from_name(name)?.map(|user| user.uid.as_raw());
    known.or(name.parse().ok()).with_context(|| format!("there is no user {name}; declare it in `users`"))
}

pub fn gid(name: &str) -> anyhow::Result<u32> {
    let known = Group::from_name(name)?.map(|group| group.gid.as_raw());
    known.or(name.parse().ok()).with_context(|| format!("there is no group {name}; declare it in `user_groups`"))
}
