//! Which blobs an operator may use, and which the operator has yet to send.
//!
//! An unconfined operator may use every blob. A confined one may use the blobs of the revisions in its access scope, and those
//! whose content the operator has sent: knowing a digest proves nothing. That upload is stored under a *staging name*,
//! made from the operator and the digest. Once it is whole its content goes to the blob's own name, and the staging row
//! stays as the proof until it is pruned like any unused blob. So what a confined operator is told never depends on what
//! others have sent.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use sqlx::{AssertSqlSafe, query, query_as, query_scalar};
use stoker_model::names::StackName;

use super::Store;
use super::batch::{ROWS, parameters};

/// How far `asked_at` may lag, in milliseconds. Within that, asking writes nothing.
const HOUR: i64 = 3_600_000;

#[derive(Clone)]
pub enum BlobUser {
    Unconfined,
    Confined {
        /// Tells this operator from every other, also from a revoked one of the same name.
        operator: String,
        /// The numbers of the kept revisions in its access scope, by stack.
        revisions: BTreeMap<StackName, Vec<u32>>,
    },
}

/// A row of the table `blobs`.
pub(super) struct Row {
    pub is_whole: bool,
    asked_at: i64,
    /// The offset of its last chunk.
    pub last_chunk: u64,
}

/// Where one blob stands for one user.
struct Holding<'a> {
    digest: &'a str,
    /// The offset from which the user must send it, or `None` if the user may use it.
    remainder: Option<u64>,
    /// The name and `asked_at` of each row that this answer rests on.
    rows: Vec<(String, i64)>,
    /// The name of a proof whose blob has been dropped since. It would make an upload store nothing.
    stale_proof: Option<String>,
}

impl Store {
    /// The name under which the user's upload of a blob is stored.
    pub(super) fn upload_name(&self, user: &BlobUser, digest: &str) -> String {
        match user {
            BlobUser::Unconfined => self.blob_name(digest),
            BlobUser::Confined { operator, .. } => self.seal.name(format!("sent by {operator}: {digest}").as_bytes()),
        }
    }

    /// The digests whose blobs are stored whole, and that the user may use.
    pub async fn usable_blobs(&self, user: &BlobUser, digests: &[&str]) -> anyhow::Result<BTreeSet<String>> {
        let holdings = self.holdings(user, digests).await?;
        Ok(holdings.iter().filter(|holding| holding.remainder.is_none()).map(|holding| holding.digest.into()).collect())
    }

    /// For each blob that the user must send, the offset to send it from. Having been asked after keeps a blob until
    /// the revision that names it has been stored.
    pub async fn blob_remainders(
        &self,
        user: &BlobUser,
        digests: &[&str],
        now: i64,
    ) -> anyhow::Result<Vec<(String, u64)>> {
        let holdings = self.holdings(user, digests).await?;
        for name in holdings.iter().filter_map(|holding| holding.stale_proof.as_ref()) {
            self.execute(query("DELETE FROM blobs WHERE name = $1").bind(name)).await?;
        }
        let rows = holdings.iter().flat_map(|holding| &holding.rows);
        let lagging: Vec<_> = rows.filter(|(_, asked_at)| now > asked_at.saturating_add(HOUR)).collect();
        for batch in lagging.chunks(ROWS) {
            let update = format!("UPDATE blobs SET asked_at = $1 WHERE name IN ({})", parameters(2, batch.len()));
            let update = query(AssertSqlSafe(update)).bind(now);
            self.execute(batch.iter().fold(update, |update, (name, _)| update.bind(name))).await?;
        }
        Ok(holdings.iter().filter_map(|holding| Some((holding.digest.into(), holding.remainder?))).collect())
    }

    async fn holdings<'a>(&self, user: &BlobUser, digests: &[&'a str]) -> anyhow::Result<Vec<Holding<'a>>> {
        if digests.is_empty() {
            return Ok(Vec::new());
        }
        let own_names: Vec<_> = digests.iter().map(|digest| self.blob_name(digest)).collect();
        let upload_names: Vec<_> = digests.iter().map(|digest| self.upload_name(user, digest)).collect();
        let mut rows = self.blob_rows(&own_names).await?;
        let mut in_scope = HashSet::new();
        if let BlobUser::Confined { revisions, .. } = user {
            rows.extend(self.blob_rows(&upload_names).await?);
            in_scope = self.named_by(revisions).await?;
        }

        let mut holdings = Vec::new();
        for ((digest, own_name), upload_name) in digests.iter().zip(own_names).zip(upload_names) {
            let mut holding = Holding { digest, remainder: Some(0), rows: Vec::new(), stale_proof: None };
            let whole = rows.get(&own_name).filter(|row| row.is_whole);
            match (whole, rows.get(&upload_name)) {
                (Some(whole), _) if upload_name == own_name || in_scope.contains(&own_name) => {
                    holding.remainder = None;
                    holding.rows = vec![(own_name, whole.asked_at)];
                }
                (Some(whole), Some(proof)) if proof.is_whole => {
                    holding.remainder = None;
                    holding.rows = vec![(own_name, whole.asked_at), (upload_name, proof.asked_at)];
                }
                (None, Some(proof)) if proof.is_whole => holding.stale_proof = Some(upload_name),
                (_, Some(begun)) => {
                    holding.remainder = Some(begun.last_chunk);
                    holding.rows = vec![(upload_name, begun.asked_at)];
                }
                (_, None) => {}
            }
            holdings.push(holding);
        }
        Ok(holdings)
    }

    /// By name. A name that has no row is left out.
    pub(super) async fn blob_rows(&self, names: &[String]) -> anyhow::Result<HashMap<String, Row>> {
        let mut rows = HashMap::new();
        for batch in names.chunks(ROWS) {
            let select = format!(
                "SELECT name, whole, asked_at, (SELECT COALESCE(MAX(start), 0) FROM blob_chunks WHERE blob = name)
                 FROM blobs WHERE name IN ({})",
                parameters(1, batch.len())
            );
            let select = batch.iter().fold(query_as(AssertSqlSafe(select)), |select, name| select.bind(name));
            let found: Vec<(String, i64, i64, i64)> = select.fetch_all(&self.readers()).await?;
            for (name, whole, asked_at, last_chunk) in found {
                rows.insert(name, Row { is_whole: whole == 1, asked_at, last_chunk: last_chunk.try_into()? });
            }
        }
        Ok(rows)
    }

    /// The names of the blobs that these revisions have.
    async fn named_by(&self, revisions: &BTreeMap<StackName, Vec<u32>>) -> anyhow::Result<HashSet<String>> {
        let mut names = HashSet::new();
        for (stack, numbers) in revisions {
            for batch in numbers.chunks(ROWS) {
                let select = format!(
                    "SELECT DISTINCT blob FROM revision_blobs WHERE stack = $1 AND number IN ({})",
                    parameters(2, batch.len())
                );
                let select = query_scalar::<_, String>(AssertSqlSafe(select)).bind(&**stack);
                let select = batch.iter().fold(select, |select, number| select.bind(i64::from(*number)));
                names.extend(select.fetch_all(&self.readers()).await?);
            }
        }
        Ok(names)
    }

    #[cfg(test)]
    pub(super) async fn blob_remainder(&self, digest: &str, now: i64) -> anyhow::Result<Option<u64>> {
        Ok(self.blob_remainders(&BlobUser::Unconfined, &[digest], now).await?.pop().map(|(_, offset)| offset))
    }
}
