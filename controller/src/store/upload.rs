//! Takes blobs in. Every upload of a blob cuts it into the same chunks, so one can go on where another stopped.

use anyhow::{Context, ensure};
use sqlx::query;
use stoker_proto::Blob;

use super::{Kind, Store, Trouble};
use crate::digest::Hasher;

const CHUNK: usize = 256 << 10;

/// Chunks are committed in groups of about this many bytes, so that other writes get their turn.
const GROUP: usize = 8 << 20;

/// An upload leaves this many bytes of the disk free, for the records of runs.
const RESERVE: u64 = 64 << 20;

pub struct Upload<'a> {
    store: &'a Store,
    /// Milliseconds since the Unix epoch.
    now: i64,
    /// With the offset of `open`.
    current: Option<(Blob, u64)>,
    /// The start of a chunk.
    open: Vec<u8>,
    /// These wait for the next commit: blobs that have begun, chunks, and blobs that have ended.
    begun: Vec<Blob>,
    chunks: Vec<(String, u64, Vec<u8>)>,
    ended: Vec<Blob>,
}

impl<'a> Upload<'a> {
    pub fn new(store: &'a Store, now: i64) -> Self {
        let (open, begun, chunks, ended) = Default::default();
        Self { store, now, current: None, open, begun, chunks, ended }
    }

    pub async fn begin(&mut self, blob: Blob, offset: u64) -> anyhow::Result<()> {
        self.end();
        ensure!(offset.is_multiple_of(CHUNK as u64) && offset <= blob.size, "an upload cannot start at that offset");
        require_room(self.store, blob.size - offset)?;
        self.begun.push(blob.clone());
        self.current = Some((blob, offset));
        self.flush_if_due().await
    }

    pub async fn append(&mut self, data: &[u8]) -> anyhow::Result<()> {
        let (blob, offset) = self.current.as_mut().context("data came before its blob")?;
        self.open.extend(data);
        ensure!(*offset + self.open.len() as u64 <= blob.size, Trouble::WrongContent);
        while self.open.len() >= CHUNK {
            let rest = self.open.split_off(CHUNK);
            self.chunks.push((self.store.blob_name(&blob.digest), *offset, std::mem::replace(&mut self.open, rest)));
            *offset += CHUNK as u64;
        }
        self.flush_if_due().await
    }

    pub async fn finish(mut self) -> anyhow::Result<()> {
        self.end();
        self.flush().await
    }

    fn end(&mut self) {
        if let Some((blob, offset)) = self.current.take() {
            let last = Some(std::mem::take(&mut self.open)).filter(|last| !last.is_empty());
            self.chunks.extend(last.map(|last| (self.store.blob_name(&blob.digest), offset, last)));
            self.ended.push(blob);
        }
    }

    async fn flush_if_due(&mut self) -> anyhow::Result<()> {
        let due = self.begun.len() >= 1024 || self.chunks.iter().map(|(.., data)| data.len()).sum::<usize>() >= GROUP;
        if due { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        let store = self.store;
        let mut transaction = store.begin().await?;
        for blob in self.begun.drain(..) {
            let insert = query("INSERT INTO blobs VALUES ($1, $2, 0, $3) ON CONFLICT (name) DO NOTHING");
            insert
                .bind(store.blob_name(&blob.digest))
                .bind(i64::try_from(blob.size)?)
                .bind(self.now)
                .execute(&mut *transaction)
                .await?;
        }
        for (name, start, data) in self.chunks.drain(..) {
            let insert = "INSERT INTO blob_chunks SELECT name, $2, $3 FROM blobs WHERE name = $1 AND whole = 0 ON CONFLICT (blob, start) DO NOTHING";
            query(insert)
                .bind(name)
                .bind(i64::try_from(start)?)
                .bind(store.seal.close(data)?)
                .execute(&mut *transaction)
                .await?;
        }
        transaction.commit().await?;

        for blob in &self.ended {
            verify(store, blob).await?;
        }
        let mut transaction = store.begin().await?;
        for blob in self.ended.drain(..) {
            query("UPDATE blobs SET whole = 1 WHERE name = $1")
                .bind(store.blob_name(&blob.digest))
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}

/// Only a file's disk can be looked at.
fn require_room(store: &Store, size: u64) -> anyhow::Result<()> {
    let Kind::File { witness } = &*store.kind else { return Ok(()) };
    let disk = nix::sys::statvfs::fstatvfs(witness)?;
    let (free, needed) = (disk.blocks_available().saturating_mul(disk.fragment_size()), size.saturating_add(RESERVE));
    if free < needed {
        let sizes = anyhow::anyhow!("a source file needs {} MiB, and {} MiB are free", needed >> 20, free >> 20);
        return Err(sizes.context(Trouble::Full));
    }
    Ok(())
}

/// Reads back what is stored, since that may have come from several uploads.
async fn verify(store: &Store, blob: &Blob) -> anyhow::Result<()> {
    let (mut hasher, mut size) = (Hasher::new(), 0);
    while let Some(chunk) = Some(store.blob_chunk(&blob.digest, size).await?).filter(|chunk| !chunk.is_empty()) {
        hasher.update(&chunk);
        size += chunk.len() as u64;
    }
    if hasher.finish() != blob.digest {
        store.drop_blob(&blob.digest).await?;
        return Err(Trouble::WrongContent.into());
    }
    Ok(())
}
