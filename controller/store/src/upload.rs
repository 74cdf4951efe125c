//! Takes blobs in. Every upload of a blob cuts it into the same chunks, so one can go on where another stopped.

use anyhow::{Context, ensure};
use stoker_model::step::Blob;

use super::batch::ROWS;
use super::chunks::{
    CHUNK, Chunk, ChunkCopy, GROUP, Named, copy_chunks, drop_chunks, insert, is_one_chunk, last_chunk, mark_whole,
    names, verify,
};
use super::{BlobUser, Kind, Store, StoreError};

/// An upload leaves this many bytes of the disk free, for the records of runs.
const RESERVE: u64 = 64 << 20;

pub struct Upload<'a> {
    store: &'a Store,
    user: BlobUser,
    /// Milliseconds since the Unix epoch.
    now: i64,
    /// With the offset of `open`.
    current: Option<(Named, u64)>,
    /// The start of a chunk.
    open: Vec<u8>,
    /// These wait for the next commit: blobs that have begun, chunks, and blobs that have ended.
    begun: Vec<Named>,
    chunks: Vec<Chunk>,
    ended: Vec<Named>,
}

impl<'a> Upload<'a> {
    pub fn by(user: BlobUser, store: &'a Store, now: i64) -> Self {
        Self {
            store,
            user,
            now,
            current: None,
            open: Vec::new(),
            begun: Vec::new(),
            chunks: Vec::new(),
            ended: Vec::new(),
        }
    }

    #[cfg(test)]
    pub(super) fn new(store: &'a Store, now: i64) -> Self {
        Self::by(BlobUser::Unconfined, store, now)
    }

    pub async fn begin(&mut self, blob: Blob, offset: u64) -> anyhow::Result<()> {
        self.end();
        ensure!(offset.is_multiple_of(CHUNK as u64) && offset <= blob.size, "an upload cannot start at that offset");
        let for_copy = if self.is_staged() { blob.size } else { 0 };
        require_room(self.store, (blob.size - offset).saturating_add(for_copy))?;
        let named = Named { name: self.store.upload_name(&self.user, &blob.digest), blob };
        self.begun.push(named.clone());
        self.current = Some((named, offset));
        self.flush_if_due().await
    }

    pub async fn append(&mut self, data: &[u8]) -> anyhow::Result<()> {
        let (named, offset) = self.current.as_mut().context("data came before its blob")?;
        self.open.extend(data);
        ensure!(*offset + self.open.len() as u64 <= named.blob.size, StoreError::WrongContent);
        while self.open.len() >= CHUNK {
            let rest = self.open.split_off(CHUNK);
            let data = std::mem::replace(&mut self.open, rest);
            self.chunks.push(Chunk { name: named.name.clone(), start: *offset, data });
            *offset += CHUNK as u64;
        }
        self.flush_if_due().await
    }

    pub async fn finish(mut self) -> anyhow::Result<()> {
        self.end();
        self.flush().await
    }

    /// Whether the blobs are stored under [staging names](super::holdings) first.
    fn is_staged(&self) -> bool {
        matches!(self.user, BlobUser::Confined { .. })
    }

    fn end(&mut self) {
        let Some((named, start)) = self.current.take() else { return };
        if !self.open.is_empty() {
            self.chunks.push(Chunk { name: named.name.clone(), start, data: std::mem::take(&mut self.open) });
        }
        self.ended.push(named);
    }

    async fn flush_if_due(&mut self) -> anyhow::Result<()> {
        let due = self.begun.len() >= 1024 || self.chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>() >= GROUP;
        if due { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        let begun = std::mem::take(&mut self.begun);
        insert(self.store, &begun, std::mem::take(&mut self.chunks), self.now).await?;
        let ended = std::mem::take(&mut self.ended);
        verify(self.store, &ended).await?;
        if self.is_staged() { self.publish(&ended).await } else { mark_whole(self.store, &ended).await }
    }

    /// Copies verified blobs from their staging names to their own, and leaves the staging rows as proofs. Until then
    /// the staged chunks stay, so an upload that is cut short here can go on.
    async fn publish(&self, staged: &[Named]) -> anyhow::Result<()> {
        let store = self.store;
        let rename = |staged: &Named| Named { name: store.blob_name(&staged.blob.digest), blob: staged.blob.clone() };
        let public: Vec<_> = staged.iter().map(rename).collect();
        insert(store, &public, Vec::new(), self.now).await?;
        let rows = store.blob_rows(&names(&public)).await?;
        let is_missing = |named: &Named| rows.get(&named.name).is_none_or(|row| !row.is_whole);

        let mut copies = Vec::new();
        let mut gathered = 0;
        for (staged, public) in staged.iter().zip(&public).filter(|(_, public)| is_missing(public)) {
            // The size is only what the client says, so the stored chunks set the bound.
            let last_chunk = if is_one_chunk(staged) { 0 } else { last_chunk(store, staged).await? };
            for start in (0..=last_chunk).step_by(CHUNK) {
                copies.push(ChunkCopy { from: &staged.name, to: &public.name, start });
                gathered += staged.blob.size.min(CHUNK as u64) as usize;
                if copies.len() >= ROWS || gathered >= GROUP {
                    copy_chunks(store, &std::mem::take(&mut copies)).await?;
                    gathered = 0;
                }
            }
        }
        copy_chunks(store, &copies).await?;

        // Somebody else's unfinished upload may have left wrong chunks under the same name.
        let missing: Vec<_> = public.into_iter().filter(is_missing).collect();
        verify(store, &missing).await?;
        mark_whole(store, &missing).await?;
        mark_whole(store, staged).await?;
        drop_chunks(store, staged).await
    }
}

/// Only a file's disk can be looked at.
fn require_room(store: &Store, size: u64) -> anyhow::Result<()> {
    let Kind::File { witness } = &*store.kind else { return Ok(()) };
    let disk = nix::sys::statvfs::fstatvfs(witness)?;
    let free = disk.blocks_available().saturating_mul(disk.fragment_size());
    let needed = size.saturating_add(RESERVE);
    if free < needed {
        let sizes = anyhow::anyhow!("a source file needs {} MiB, and {} MiB are free", needed >> 20, free >> 20);
        return Err(sizes.context(StoreError::Full));
    }
    Ok(())
}
