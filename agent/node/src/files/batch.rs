//! Makes changes to many paths durable together. A file's content is still on the disk before its name is.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use anyhow::Context;
use stoker_io::durable;
use tempfile::{NamedTempFile, TempPath};

use super::place::Place;
use super::write::make_room;

/// How many drafts may wait. Each holds its folder open.
const MAX_DRAFTS: usize = 512;

/// Nothing is sure to be in place or durable before [`Self::finish`].
pub struct Batch {
    /// It has few paths, and each is synced at once.
    is_small: bool,
    /// A draft's path leads through its place's folder, so it is dropped first.
    drafts: Vec<(TempPath, Place)>,
    /// By device, a file on each file system that has changes to sync.
    unsynced: BTreeMap<u64, File>,
}

impl Batch {
    pub fn for_paths(count: usize) -> Self {
        Self { is_small: count < durable::MANY_FILES, drafts: Vec::new(), unsynced: BTreeMap::new() }
    }

    pub fn finish(mut self) -> anyhow::Result<()> {
        self.put_drafts_in_place()?;
        self.sync().context("cannot sync the files")
    }

    /// For a name that has been made or removed.
    pub(super) fn changed(&mut self, place: &Place) -> io::Result<()> {
        if self.is_small {
            return place.sync();
        }
        self.note(place.folder())
    }

    /// For a file or folder whose content or attributes have changed.
    pub(super) fn written(&mut self, file: &File) -> io::Result<()> {
        if self.is_small { file.sync_all() } else { self.note(file) }
    }

    /// The draft is in the place's folder.
    pub(super) fn put(&mut self, draft: NamedTempFile, place: Place) -> anyhow::Result<()> {
        self.written(draft.as_file())?;
        self.drafts.push((draft.into_temp_path(), place));
        if self.is_small || self.drafts.len() == MAX_DRAFTS { self.put_drafts_in_place() } else { Ok(()) }
    }

    pub(super) fn put_drafts_in_place(&mut self) -> anyhow::Result<()> {
        if self.drafts.is_empty() {
            return Ok(());
        }
        self.sync()?;
        for (draft, place) in std::mem::take(&mut self.drafts) {
            let put = make_room(&place).and_then(|()| Ok(draft.persist(place.path())?));
            match put.and_then(|()| self.changed(&place)) {
                Err(error) if !self.is_small => return Err(error).context(place.real_path()?.display().to_string()),
                put => put?,
            }
        }
        Ok(())
    }

    fn note(&mut self, file: &File) -> io::Result<()> {
        if let Entry::Vacant(entry) = self.unsynced.entry(file.metadata()?.dev()) {
            entry.insert(file.try_clone()?);
        }
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        std::mem::take(&mut self.unsynced).values().try_for_each(durable::sync_file_system)
    }
}
