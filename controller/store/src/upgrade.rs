//! The part of migration 5 that SQL cannot do, because the records are sealed.
//!
//! Format 4 kept every secret for good, in one list, and masked text as it was read. This masks that text once, and
//! gives the list to every placement as one set, which is forgotten when the last of them has been deployed again.
//! Each step can be repeated, and the list is deleted last, so a crash loses nothing.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};
use stoker_redaction::{LONGEST_SECRET, Masker, Secret, SecretSet};
use stoker_scheduler::events::Event;
use stoker_scheduler::health::Condition;
use stoker_scheduler::records::{AttemptKey, Placement, Record, RunRecord, StackRecord, TaskRecord};

use super::read::attempt_key;
use super::{Store, bind_key};

/// How many rows are converted in one transaction.
const BATCH: i64 = 1000;

const CHUNK: usize = 64 << 10;

impl Store {
    /// On a shared database, only the holder of the lease can do it.
    pub async fn finish_migrations(&self) -> anyhow::Result<()> {
        self.classify_runs().await?;
        let mut secrets: Vec<Secret> = self.records("SELECT record FROM secrets").await?;
        if secrets.is_empty() {
            return Ok(());
        }
        for secret in &mut secrets {
            if let Secret::Blob(digest) = secret {
                *secret = Secret::Text(self.blob_text(digest, LONGEST_SECRET).await?.unwrap_or_default());
            }
        }
        if let Some(set) = SecretSet::new(secrets) {
            tracing::info!("masking the secrets in the stored logs and runs, once");
            self.commit(&[Record::Secrets(set.id().into(), Some(set.clone()))]).await?;
            self.mask_records(&Masker::new(vec![set.patterns()], []), set.id()).await?;
        }
        self.execute(query("DELETE FROM secrets")).await
    }

    async fn classify_runs(&self) -> anyhow::Result<()> {
        loop {
            let runs: Vec<RunRecord> = self.records("SELECT record FROM runs WHERE automatic < 0 LIMIT 100").await?;
            if runs.is_empty() {
                return Ok(());
            }
            let mut transaction = self.begin().await?;
            for run in runs {
                let update = query("UPDATE runs SET automatic = $2 WHERE id = $1");
                update.bind(run.id.to_string()).bind(i64::from(run.is_automatic())).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
    }

    async fn mask_records(&self, masker: &Masker, set: &str) -> anyhow::Result<()> {
        let task = |task: &mut TaskRecord| {
            masker.mask(&mut task.message);
            masker.mask(&mut task.tail);
        };
        self.rewrite("tasks", &["run", "node"], &["step"], task).await?;
        self.rewrite("runs", &["id"], &[], |run: &mut RunRecord| {
            masker.mask(&mut run.message);
            masker.mask(&mut run.what);
        })
        .await?;
        self.rewrite("events", &[], &["sequence"], |event: &mut Event| {
            if !event.is_audit() {
                masker.mask(&mut event.message);
            }
        })
        .await?;
        let condition = |condition: &mut Condition| masker.mask(&mut condition.trouble);
        self.rewrite("conditions", &["stack", "node"], &[], condition).await?;
        self.rewrite("stacks", &["name"], &[], |stack: &mut StackRecord| {
            for output in stack.outputs.iter_mut().flatten() {
                output.secret |= masker.json(output.value.clone()) != output.value;
            }
        })
        .await?;
        let placement = |placement: &mut Placement| placement.secrets.add([set.to_owned()]);
        self.rewrite("placements", &["stack", "node", "step"], &[], placement).await?;

        let select =
            "SELECT run, step, node, number, CAST(CASE WHEN result IS NULL AND former = 0 THEN 1 ELSE 0 END AS BIGINT)
                      FROM attempts WHERE log_length > 0";
        let attempts: Vec<(String, i64, String, i64, i64)> = query_as(select).fetch_all(&self.readers()).await?;
        for (run, step, node, number, is_open) in attempts {
            self.mask_log(&attempt_key(&run, step, &node, number)?, is_open != 0, masker).await?;
        }
        Ok(())
    }

    /// Changes each `record` of a table. Its key has these columns of text and of numbers.
    async fn rewrite<T: DeserializeOwned + Serialize>(
        &self,
        table: &str,
        texts: &[&str],
        numbers: &[&str],
        change: impl Fn(&mut T),
    ) -> anyhow::Result<()> {
        use sqlx::Row;
        let key = [texts, numbers].concat();
        let same_key = Vec::from_iter(key.iter().zip(2..).map(|(column, number)| format!("{column} = ${number}")));
        let update = format!("UPDATE {table} SET record = $1 WHERE {}", same_key.join(" AND "));
        let select = format!("SELECT record, {0} FROM {table} ORDER BY {0} LIMIT {BATCH} OFFSET $1", key.join(", "));
        let count: i64 =
            query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"))).fetch_one(&self.readers()).await?;
        for offset in (0..count).step_by(BATCH as usize) {
            let rows = query(AssertSqlSafe(select.clone())).bind(offset).fetch_all(&self.readers()).await?;
            let mut transaction = self.begin().await?;
            for row in rows {
                let mut record: T = self.decode(&row.try_get::<Vec<u8>, _>(0)?)?;
                let before = serde_json::to_vec(&record)?;
                change(&mut record);
                if serde_json::to_vec(&record)? == before {
                    continue;
                }
                let mut statement = query(AssertSqlSafe(update.clone())).bind(self.encode(&record)?);
                for column in texts {
                    statement = statement.bind(row.try_get::<String, _>(*column)?);
                }
                for column in numbers {
                    statement = statement.bind(row.try_get::<i64, _>(*column)?);
                }
                statement.execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        Ok(())
    }

    /// The end of an open log may be the start of a secret. That part is dropped, and the node sends it again.
    async fn mask_log(&self, key: &AttemptKey, is_open: bool, masker: &Masker) -> anyhow::Result<()> {
        let mut log = Vec::new();
        loop {
            match self.log(key, log.len() as u64).await? {
                more if more.is_empty() => break,
                more => log.extend(more),
            }
        }
        let mut rest = if is_open { log.clone() } else { Vec::new() };
        let masked = if is_open { masker.drain(&mut rest) } else { masker.bytes(&log) };
        if masked == log {
            return Ok(());
        }
        let mut transaction = self.begin().await?;
        let delete = query("DELETE FROM log_chunks WHERE run = $1 AND step = $2 AND node = $3 AND number = $4");
        bind_key!(delete, key).execute(&mut *transaction).await?;
        for (chunk, start) in masked.chunks(CHUNK).zip((0_i64..).step_by(CHUNK)) {
            let insert = bind_key!(query("INSERT INTO log_chunks VALUES ($1, $2, $3, $4, $5, $6)"), key);
            insert.bind(start).bind(self.seal.close(chunk.into())?).execute(&mut *transaction).await?;
        }
        let update = query(
            "UPDATE attempts SET log_length = $5, received = received - $6
             WHERE run = $1 AND step = $2 AND node = $3 AND number = $4",
        );
        let update = bind_key!(update, key).bind(i64::try_from(masked.len())?).bind(i64::try_from(rest.len())?);
        update.execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }
}
