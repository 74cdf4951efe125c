//! The content of `source` files, by digest, in chunks so that none is ever whole in memory.

use sqlx::{query, query_as, query_scalar};

use super::Store;

/// How far `asked_at` may lag, in milliseconds. Within that, asking writes nothing.
const HOUR: i64 = 3_600_000;

impl Store {
    pub(super) fn blob_name(&self, digest: &str) -> String {
        self.seal.name(digest.as_bytes())
    }

    pub async fn has_blob(&self, digest: &str) -> anyhow::Result<bool> {
        let whole = query_scalar("SELECT whole FROM blobs WHERE name = $1").bind(self.blob_name(digest));
        Ok(whole.fetch_optional(&self.readers()).await? == Some(1_i64))
    }

    /// The offset from which a client must send the blob, or `None` if it is whole. Having been asked after keeps a
    /// blob until the revision that names it has been stored.
    pub async fn blob_remainder(&self, digest: &str, now: i64) -> anyhow::Result<Option<u64>> {
        let select = "SELECT whole, asked_at, (SELECT COALESCE(MAX(start), 0) FROM blob_chunks WHERE blob = $1) FROM blobs WHERE name = $1";
        let name = self.blob_name(digest);
        let row: Option<(i64, i64, i64)> = query_as(select).bind(&name).fetch_optional(&self.readers()).await?;
        let Some((whole, asked_at, last_chunk)) = row else { return Ok(Some(0)) };
        if now > asked_at.saturating_add(HOUR) {
            self.execute(query("UPDATE blobs SET asked_at = $2 WHERE name = $1").bind(&name).bind(now)).await?;
        }
        Ok((whole == 0).then_some(last_chunk.try_into()?))
    }

    /// The blob's next bytes from `offset`. Empty at its end.
    pub async fn blob_chunk(&self, digest: &str, offset: u64) -> anyhow::Result<Vec<u8>> {
        let select = "SELECT start, data FROM blob_chunks WHERE blob = $1 AND start <= $2 ORDER BY start DESC LIMIT 1";
        let offset = i64::try_from(offset)?;
        let row: Option<(i64, Vec<u8>)> =
            query_as(select).bind(self.blob_name(digest)).bind(offset).fetch_optional(&self.readers()).await?;
        row.map_or(Ok(Vec::new()), |chunk| self.open_from(chunk, offset))
    }

    /// The blob as text, if it is whole, is text and has at most `limit` bytes.
    pub async fn blob_text(&self, digest: &str, limit: usize) -> anyhow::Result<Option<String>> {
        let (whole, mut bytes) = (self.has_blob(digest).await?, Vec::new());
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
