//! The content of `source` files, by digest, in chunks so that none is ever whole in memory.

use std::collections::HashMap;

use sqlx::{AssertSqlSafe, query, query_as};
use stoker_model::names::StackName;
use stoker_model::step::Blob;

use super::Store;
use super::batch::parameters;

impl Store {
    pub(super) fn blob_name(&self, digest: &str) -> String {
        self.seal.name(digest.as_bytes())
    }

    pub async fn has_blob(&self, digest: &str) -> anyhow::Result<bool> {
        Ok(self.blob(digest).await?.is_some())
    }

    /// Gives `None` unless it is stored whole.
    pub async fn blob(&self, digest: &str) -> anyhow::Result<Option<Blob>> {
        let name = self.blob_name(digest);
        let Some(row) = self.blob_rows(std::slice::from_ref(&name)).await?.remove(&name).filter(|row| row.is_whole)
        else {
            return Ok(None);
        };
        // The row's own size is only what a client has claimed.
        let size = row.last_chunk + self.chunk_by_name(&name, row.last_chunk).await?.len() as u64;
        Ok(Some(Blob { digest: digest.into(), size }))
    }

    /// As [`Self::blob`], if a kept revision of one of the stacks has it.
    pub async fn blob_of_stacks(&self, digest: &str, stacks: &[StackName]) -> anyhow::Result<Option<Blob>> {
        for stack in stacks {
            let select = query("SELECT 1 FROM revision_blobs WHERE stack = $1 AND blob = $2 LIMIT 1");
            if select.bind(&**stack).bind(self.blob_name(digest)).fetch_optional(&self.readers()).await?.is_some() {
                return self.blob(digest).await;
            }
        }
        Ok(None)
    }

    /// The blob's next bytes from `offset`. Empty at its end.
    pub async fn blob_chunk(&self, digest: &str, offset: u64) -> anyhow::Result<Vec<u8>> {
        self.chunk_by_name(&self.blob_name(digest), offset).await
    }

    /// The first bytes of each blob, in order. That is all of a [small](stoker_model::step::Blob::is_small) one.
    pub async fn first_chunks(&self, digests: &[String]) -> anyhow::Result<Vec<Vec<u8>>> {
        let names: Vec<_> = digests.iter().map(|digest| self.blob_name(digest)).collect();
        let chunks = self.first_chunks_by_name(&names).await?;
        Ok(names.iter().map(|name| chunks.get(name).cloned().unwrap_or_default()).collect())
    }

    /// An empty blob has no chunk.
    pub(super) async fn first_chunks_by_name(&self, names: &[String]) -> anyhow::Result<HashMap<String, Vec<u8>>> {
        let select =
            format!("SELECT blob, data FROM blob_chunks WHERE start = 0 AND blob IN ({})", parameters(1, names.len()));
        let select = names.iter().fold(query_as(AssertSqlSafe(select)), |select, name| select.bind(name));
        let chunks: Vec<(String, Vec<u8>)> = select.fetch_all(&self.readers()).await?;
        chunks.into_iter().map(|(name, sealed)| Ok((name, self.seal.open(sealed)?))).collect()
    }

    pub(super) async fn chunk_by_name(&self, name: &str, offset: u64) -> anyhow::Result<Vec<u8>> {
        let select = "SELECT start, data FROM blob_chunks WHERE blob = $1 AND start <= $2 ORDER BY start DESC LIMIT 1";
        let offset = i64::try_from(offset)?;
        let row: Option<(i64, Vec<u8>)> =
            query_as(select).bind(name).bind(offset).fetch_optional(&self.readers()).await?;
        row.map_or(Ok(Vec::new()), |chunk| self.open_from(chunk, offset))
    }

    /// The blob as text, if it is whole, is text and has at most `limit` bytes.
    pub async fn blob_text(&self, digest: &str, limit: usize) -> anyhow::Result<Option<String>> {
        let whole = self.has_blob(digest).await?;
        let mut bytes = Vec::new();
        while whole && bytes.len() <= limit {
            match self.blob_chunk(digest, bytes.len() as u64).await? {
                chunk if chunk.is_empty() => {
                    return Ok(String::from_utf8(bytes).ok().filter(|text| !text.contains('\0')));
                }
                chunk => bytes.extend(chunk),
            }
        }
        Ok(None)
    }

    /// For one that is wrong or damaged, so that the next deploy sends it again.
    pub async fn drop_blob(&self, digest: &str) -> anyhow::Result<()> {
        self.execute(query("DELETE FROM blobs WHERE name = $1").bind(self.blob_name(digest))).await
    }
}
