//! Migration 5. Format 4 kept every secret for good, in one list, and masked text as it was read. This masks that text once, and
//! gives the list to every placement as one set, which is forgotten when the last of them has been deployed again.
//! Each step can be repeated, and the list is deleted last, so a crash loses nothing.

use sqlx::{AssertSqlSafe, query, query_as, query_scalar};
use stoker_engine::Record;
use stoker_engine::events::Event;
use stoker_redaction::{LONGEST_SECRET, Masker, Secret, SecretSet};
use stoker_scheduler::records::{AttemptKey, Condition, Placement, RunRecord, StackRecord, TaskRecord};

use crate::format::{self, Stored};
use crate::read::attempt_key;
use crate::{Store, bind_key};

/// How many rows are converted in one transaction.
const BATCH: i64 = 1000;

const CHUNK: usize = 64 << 10;

pub(super) async fn mask_stored_text(store: &Store) -> anyhow::Result<()> {
    let mut secrets: Vec<Secret> = store.records("SELECT record FROM secrets").await?;
    if secrets.is_empty() {
        return Ok(());
    }
    for secret in &mut secrets {
        if let Secret::Blob(digest) = secret {
            *secret = Secret::Text(store.blob_text(digest, LONGEST_SECRET).await?.unwrap_or_default());
        }
    }
    if let Some(set) = SecretSet::new(secrets) {
        tracing::info!("masking the secrets in the stored logs and runs, once");
        store.commit(&[Record::Secrets(set.id().into(), Some(set.clone()))]).await?;
        mask_records(store, &Masker::new(vec![set.patterns()], []), set.id()).await?;
    }
    store.execute(query("DELETE FROM secrets")).await
}

pub(super) async fn classify_runs(store: &Store) -> anyhow::Result<()> {
    loop {
        let runs: Vec<RunRecord> = store.records("SELECT record FROM runs WHERE automatic < 0 LIMIT 100").await?;
        if runs.is_empty() {
            return Ok(());
        }
        let mut transaction = store.begin().await?;
        for run in runs {
            let update = query("UPDATE runs SET automatic = $2 WHERE id = $1");
            update.bind(run.id.to_string()).bind(i64::from(run.is_automatic())).execute(&mut *transaction).await?;
        }
        transaction.commit().await?;
    }
}

async fn mask_records(store: &Store, masker: &Masker, set: &str) -> anyhow::Result<()> {
    let task = |task: &mut TaskRecord| {
        masker.mask(&mut task.report.message);
        masker.mask(&mut task.report.tail);
    };
    rewrite(store, "tasks", &["run", "node"], &["step"], task).await?;
    rewrite(store, "runs", &["id"], &[], |run: &mut RunRecord| {
        masker.mask(&mut run.message);
        masker.mask(&mut run.what);
    })
    .await?;
    rewrite(store, "events", &[], &["sequence"], |event: &mut Event| {
        if !event.is_audit() {
            masker.mask(&mut event.message);
        }
    })
    .await?;
    let condition = |condition: &mut Condition| masker.mask(&mut condition.trouble);
    rewrite(store, "conditions", &["stack", "node"], &[], condition).await?;
    rewrite(store, "stacks", &["name"], &[], |stack: &mut StackRecord| {
        for output in stack.outputs.iter_mut().flatten() {
            output.secret |= masker.json(output.value.clone()) != output.value;
        }
    })
    .await?;
    let placement = |placement: &mut Placement| placement.secrets.add([set.to_owned()]);
    rewrite(store, "placements", &["stack", "node", "step"], &[], placement).await?;

    let select =
        "SELECT run, step, node, number, CAST(CASE WHEN result IS NULL AND former = 0 THEN 1 ELSE 0 END AS BIGINT)
                  FROM attempts WHERE log_length > 0";
    let attempts: Vec<(String, i64, String, i64, i64)> = query_as(select).fetch_all(&store.readers()).await?;
    for (run, step, node, number, is_open) in attempts {
        mask_log(store, &attempt_key(&run, step, &node, number)?, is_open != 0, masker).await?;
    }
    Ok(())
}

/// Changes each `record` of a table. Its key has these columns of text and of numbers.
async fn rewrite<T: Stored>(
    store: &Store,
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
        query_scalar(AssertSqlSafe(format!("SELECT COUNT(*) FROM {table}"))).fetch_one(&store.readers()).await?;
    for offset in (0..count).step_by(BATCH as usize) {
        let rows = query(AssertSqlSafe(select.clone())).bind(offset).fetch_all(&store.readers()).await?;
        let mut transaction = store.begin().await?;
        for row in rows {
            let mut record: T = store.decode(&row.try_get::<Vec<u8>, _>(0)?)?;
            let before = format::to_json(&record)?;
            change(&mut record);
            if format::to_json(&record)? == before {
                continue;
            }
            let mut statement = query(AssertSqlSafe(update.clone())).bind(store.encode(&record)?);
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
async fn mask_log(store: &Store, key: &AttemptKey, is_open: bool, masker: &Masker) -> anyhow::Result<()> {
    let mut log = Vec::new();
    loop {
        match store.log(key, log.len() as u64).await? {
            more if more.is_empty() => break,
            more => log.extend(more),
        }
    }
    let mut rest = if is_open { log.clone() } else { Vec::new() };
    let masked = if is_open { masker.drain(&mut rest) } else { masker.bytes(&log) };
    if masked == log {
        return Ok(());
    }
    let mut transaction = store.begin().await?;
    let delete = query("DELETE FROM log_chunks WHERE run = $1 AND step = $2 AND node = $3 AND number = $4");
    bind_key!(delete, key).execute(&mut *transaction).await?;
    for (chunk, start) in masked.chunks(CHUNK).zip((0_i64..).step_by(CHUNK)) {
        let insert = bind_key!(query("INSERT INTO log_chunks VALUES ($1, $2, $3, $4, $5, $6)"), key);
        insert.bind(start).bind(store.seal.close(chunk.into())?).execute(&mut *transaction).await?;
    }
    let update = query(
        "UPDATE attempts SET log_length = $5, received = received - $6
         WHERE run = $1 AND step = $2 AND node = $3 AND number = $4",
    );
    let update = bind_key!(update, key).bind(i64::try_from(masked.len())?).bind(i64::try_from(rest.len())?);
    update.execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}
