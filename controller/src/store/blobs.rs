//! The content of `source` files, by digest, in chunks so that none is ever whole in memory.

use anyhow::ensure;
use sqlx::{query, query_as, query_scalar};
use stoker_proto::Blob;

use super::Store;
use crate::digest::Hasher;

const CHUNK: usize = 256 << 10;

/// Chunks are committed in groups of about this many bytes, so that other writes get their turn.
const GROUP: usize = 8 << 20;

impl Store {
    pub async fn has_blob(&self, digest: &str) -> anyhow::Result<bool> {
        let found: Option<String> = query_scalar("SELECT name FROM blobs WHERE name = $1")
            .bind(self.seal.name(digest.as_bytes()))
            .fetch_optional(&self.readers)
            .await?;
        Ok(found.is_some())
    }

    /// The blob's next bytes from `offset`. Empty at its end.
    pub async fn blob_chunk(&self, digest: &str, offset: u64) -> anyhow::Result<Vec<u8>> {
        let select = "SELECT start, data FROM blob_chunks WHERE upload = (SELECT upload FROM blobs WHERE name = $1) AND start <= $2 ORDER BY start DESC LIMIT 1";
        let offset = i64::try_from(offset)?;
        let row: Option<(i64, Vec<u8>)> =
            query_as(select).bind(self.seal.name(digest.as_bytes())).bind(offset).fetch_optional(&self.readers).await?;
        let Some((start, data)) = row else { return Ok(Vec::new()) };
        let mut data = self.seal.open(data)?;
        data.drain(..usize::try_from(offset - start)?.min(data.len()));
        Ok(data)
    }

    /// The blob as text, if it is text and has at most `limit` bytes.
    pub async fn blob_text(&self, digest: &str, limit: usize) -> anyhow::Result<Option<String>> {
        let mut bytes = Vec::new();
        while bytes.len() <= limit {
            match self.blob_chunk(digest, bytes.len() as u64).await? {
                chunk if chunk.is_empty() => {
                    return Ok(String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')));
                }
                chunk => bytes.extend(chunk),
            }
        }
        Ok(None)
    }

    /// Drops the chunks of uploads that never finished. Call it only while none is going on.
    pub async fn drop_broken_uploads(&self) -> anyhow::Result<()> {
        query("DELETE FROM blob_chunks WHERE upload NOT IN (SELECT upload FROM blobs)").execute(&self.writer).await?;
        Ok(())
    }
}

/// Takes in blobs, one after another.
pub struct Upload<'a> {
    store: &'a Store,
    /// Random, so that two uploads of one blob do not mix.
    prefix: String,
    current: Option<Incoming>,
    chunks: Vec<(String, u64, Vec<u8>)>,
    whole: Vec<(String, String)>,
    count: u64,
}

struct Incoming {
    blob: Blob,
    upload: String,
    received: u64,
    hasher: Hasher,
}

impl<'a> Upload<'a> {
    pub fn new(store: &'a Store, random: String) -> Self {
        Self { store, prefix: random, current: None, chunks: Vec::new(), whole: Vec::new(), count: 0 }
    }

    pub fn begin(&mut self, blob: Blob) -> anyhow::Result<()> {
        self.verify()?;
        self.count += 1;
        self.current = Some(Incoming {
            blob,
            upload: format!("{}-{}", self.prefix, self.count),
            received: 0,
            hasher: Hasher::new(),
        });
        Ok(())
    }

    pub async fn append(&mut self, data: &[u8]) -> anyhow::Result<()> {
        let incoming = self.current.as_mut().ok_or_else(|| anyhow::anyhow!("data came before its blob"))?;
        ensure!(
            incoming.received + data.len() as u64 <= incoming.blob.size,
            "a source file grew while it was being sent; try again"
        );
        incoming.hasher.update(data);
        for chunk in data.chunks(CHUNK) {
            self.chunks.push((incoming.upload.clone(), incoming.received, chunk.to_vec()));
            incoming.received += chunk.len() as u64;
        }
        if self.chunks.len() >= 1024 || self.chunks.iter().map(|(.., data)| data.len()).sum::<usize>() >= GROUP {
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> anyhow::Result<()> {
        self.verify()?;
        self.flush().await
    }

    fn verify(&mut self) -> anyhow::Result<()> {
        if let Some(Incoming { blob, upload, received, hasher }) = self.current.take() {
            ensure!(
                received == blob.size && hasher.finish() == blob.digest,
                "a source file changed while it was being sent; try again"
            );
            self.whole.push((blob.digest, upload));
        }
        Ok(())
    }

    async fn flush(&mut self) -> anyhow::Result<()> {
        let mut transaction = self.store.writer.begin().await?;
        for (upload, start, data) in self.chunks.drain(..) {
            query("INSERT INTO blob_chunks VALUES ($1, $2, $3)")
                .bind(upload)
                .bind(i64::try_from(start)?)
                .bind(self.store.seal.close(data)?)
                .execute(&mut *transaction)
                .await?;
        }
        for (digest, upload) in self.whole.drain(..) {
            query("INSERT INTO blobs VALUES ($1, $2) ON CONFLICT (name) DO NOTHING")
                .bind(self.store.seal.name(digest.as_bytes()))
                .bind(upload)
                .execute(&mut *transaction)
                .await?;
        }
        Ok(transaction.commit().await?)
    }
}
