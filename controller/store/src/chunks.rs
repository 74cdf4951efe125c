//! The statements by which an [upload](super::upload) stores, checks and copies the chunks of blobs.

use std::collections::HashMap;

use anyhow::ensure;
use sqlx::{AssertSqlSafe, query};
use stoker_model::digest::{self, Hasher};
use stoker_model::step::Blob;

use super::batch::{ROWS, parameters};
use super::{Store, StoreError};

pub(super) const CHUNK: usize = 256 << 10;

/// Chunks are committed in groups of about this many bytes, so that other writes get their turn.
pub(super) const GROUP: usize = 8 << 20;

/// A blob, with the name of the row that it is being stored under.
#[derive(Clone)]
pub(super) struct Named {
    pub name: String,
    pub blob: Blob,
}

pub(super) struct Chunk {
    pub name: String,
    pub start: u64,
    pub data: Vec<u8>,
}

pub(super) struct ChunkCopy<'a> {
    pub from: &'a str,
    pub to: &'a str,
    pub start: u64,
}

pub(super) fn names(blobs: &[Named]) -> Vec<String> {
    blobs.iter().map(|named| named.name.clone()).collect()
}

pub(super) fn is_one_chunk(named: &Named) -> bool {
    named.blob.size < CHUNK as u64
}

pub(super) async fn last_chunk(store: &Store, named: &Named) -> anyhow::Result<u64> {
    let rows = store.blob_rows(std::slice::from_ref(&named.name)).await?;
    Ok(rows.get(&named.name).map_or(0, |row| row.last_chunk))
}

/// A chunk that is there already stays, and a blob that is whole takes none.
pub(super) async fn insert(store: &Store, begun: &[Named], mut chunks: Vec<Chunk>, now: i64) -> anyhow::Result<()> {
    let mut transaction = store.begin().await?;
    for batch in begun.chunks(ROWS) {
        let rows = store.values(batch.len(), 4);
        let mut insert = query(AssertSqlSafe(format!("INSERT INTO blobs VALUES {rows} ON CONFLICT (name) DO NOTHING")));
        for Named { name, blob } in batch {
            insert = insert.bind(name).bind(i64::try_from(blob.size)?).bind(0_i64).bind(now);
        }
        insert.execute(&mut *transaction).await?;

        // An old row must not be pruned before the revision that names it has been stored.
        let update =
            format!("UPDATE blobs SET asked_at = $1 WHERE asked_at < $1 AND name IN ({})", parameters(2, batch.len()));
        let update =
            batch.iter().fold(query(AssertSqlSafe(update)).bind(now), |update, named| update.bind(&named.name));
        update.execute(&mut *transaction).await?;
    }
    for batch in chunks.chunks_mut(ROWS) {
        let mut insert = query(AssertSqlSafe(format!(
            "INSERT INTO blob_chunks SELECT name, column2, column3 FROM (VALUES {}) AS sent JOIN blobs ON name = column1
             WHERE whole = 0 ON CONFLICT (blob, start) DO NOTHING",
            store.values(batch.len(), 3)
        )));
        for chunk in batch {
            let sealed = store.seal.close(std::mem::take(&mut chunk.data))?;
            insert = insert.bind(chunk.name.clone()).bind(i64::try_from(chunk.start)?).bind(sealed);
        }
        insert.execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}

pub(super) async fn copy_chunks(store: &Store, copies: &[ChunkCopy<'_>]) -> anyhow::Result<()> {
    if copies.is_empty() {
        return Ok(());
    }
    let mut insert = query(AssertSqlSafe(format!(
        "INSERT INTO blob_chunks SELECT name, start, data FROM (VALUES {}) AS copies
         JOIN blob_chunks ON blob = column1 AND start = column3 JOIN blobs ON name = column2
         WHERE whole = 0 ON CONFLICT (blob, start) DO NOTHING",
        store.values(copies.len(), 3)
    )));
    for copy in copies {
        insert = insert.bind(copy.from).bind(copy.to).bind(i64::try_from(copy.start)?);
    }
    store.execute(insert).await
}

/// A large blob's chunks go a group at a time, so that other writes get their turn.
pub(super) async fn drop_chunks(store: &Store, blobs: &[Named]) -> anyhow::Result<()> {
    for named in blobs.iter().filter(|named| named.blob.size > GROUP as u64) {
        for end in (0..=last_chunk(store, named).await?).step_by(GROUP) {
            let delete = query("DELETE FROM blob_chunks WHERE blob = $1 AND start < $2");
            store.execute(delete.bind(&named.name).bind(i64::try_from(end)?)).await?;
        }
    }
    for_all(store, "DELETE FROM blob_chunks WHERE blob IN", blobs).await
}

pub(super) async fn mark_whole(store: &Store, blobs: &[Named]) -> anyhow::Result<()> {
    for_all(store, "UPDATE blobs SET whole = 1 WHERE name IN", blobs).await
}

/// Runs a statement that ends in `IN`, with the blobs' names as its list.
async fn for_all(store: &Store, statement: &'static str, blobs: &[Named]) -> anyhow::Result<()> {
    let mut transaction = store.begin().await?;
    for batch in blobs.chunks(ROWS) {
        let statement = query(AssertSqlSafe(format!("{statement} ({})", parameters(1, batch.len()))));
        batch.iter().fold(statement, |statement, named| statement.bind(&named.name)).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}

/// Reads back what is stored, since that may have come from several uploads. A wrong blob is dropped.
pub(super) async fn verify(store: &Store, blobs: &[Named]) -> anyhow::Result<()> {
    for batch in blobs.chunks(ROWS) {
        let small = digests_of_first_chunks(store, batch).await?;
        for named in batch {
            if small.get(&named.name) == Some(&named.blob.digest) {
                continue;
            }
            if stored_digest(store, &named.name).await? == named.blob.digest {
                continue;
            }
            // Another upload by the same operator may have finished meanwhile, and left a proof without chunks.
            store.execute(query("DELETE FROM blobs WHERE name = $1 AND whole = 0").bind(&named.name)).await?;
            let rows = store.blob_rows(std::slice::from_ref(&named.name)).await?;
            ensure!(rows.get(&named.name).is_some_and(|row| row.is_whole), StoreError::WrongContent);
        }
    }
    Ok(())
}

/// By name. One query reads all of them, and for most blobs the first chunk is all there is.
async fn digests_of_first_chunks(store: &Store, batch: &[Named]) -> anyhow::Result<HashMap<String, String>> {
    let chunks = store.first_chunks_by_name(&names(batch)).await?.into_iter();
    // More may follow a full chunk, whatever size the client has claimed.
    Ok(chunks.filter(|(_, data)| data.len() < CHUNK).map(|(name, data)| (name, digest::of(data))).collect())
}

async fn stored_digest(store: &Store, name: &str) -> anyhow::Result<String> {
    let mut hasher = Hasher::new();
    let mut size = 0;
    loop {
        let chunk = store.chunk_by_name(name, size).await?;
        if chunk.is_empty() {
            return Ok(hasher.finish());
        }
        hasher.update(&chunk);
        size += chunk.len() as u64;
    }
}
