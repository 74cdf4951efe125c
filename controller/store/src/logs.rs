//! Reads attempts and their logs.

use std::collections::HashMap;

use sqlx::query_as;
use stoker_model::names::{RunId, StackName};
use stoker_scheduler::records::AttemptKey;

use super::read::attempt_key;
use super::{Store, bind_key};

pub struct StoredAttempt {
    pub key: AttemptKey,
    pub step_name: String,
    pub log_length: u64,
    pub ended: bool,
}

type Row = (String, i64, String, i64, String, i64, i64);

fn attempt((run, step, node, number, step_name, log_length, ended): Row) -> anyhow::Result<StoredAttempt> {
    Ok(StoredAttempt {
        key: attempt_key(&run, step, &node, number)?,
        step_name,
        log_length: log_length.try_into()?,
        ended: ended != 0,
    })
}

impl Store {
    /// On one node, unless that is empty.
    pub async fn attempts_of_run(&self, run: &RunId, node: &str) -> anyhow::Result<Vec<StoredAttempt>> {
        let select = "SELECT run, step, node, number, step_name, log_length,
                             CAST(CASE WHEN result IS NULL THEN 0 ELSE 1 END AS BIGINT)
                      FROM attempts WHERE run = $1 AND $2 IN ('', node) ORDER BY step, node, number";
        let rows: Vec<Row> = query_as(select).bind(run.to_string()).bind(node).fetch_all(&self.readers()).await?;
        rows.into_iter().map(attempt).collect()
    }

    /// For each step and node, the attempts of the last run that made any there. The oldest come first.
    pub async fn latest_attempts(&self, stack: &StackName) -> anyhow::Result<Vec<StoredAttempt>> {
        let select = "SELECT run, step, node, number, step_name, log_length,
                             CAST(CASE WHEN result IS NULL THEN 0 ELSE 1 END AS BIGINT)
                      FROM attempts JOIN runs ON runs.id = run WHERE stack = $1 AND former = 0 ORDER BY sequence, step, node, number";
        let mut rows: Vec<Row> = query_as(select).bind(&**stack).fetch_all(&self.readers()).await?;
        let last_run: HashMap<_, _> = rows
            .iter()
            .map(|(run, _, node, _, step_name, ..)| ((step_name.clone(), node.clone()), run.clone()))
            .collect();
        rows.retain(|(run, _, node, _, step_name, ..)| last_run.get(&(step_name.clone(), node.clone())) == Some(run));
        rows.into_iter().map(attempt).collect()
    }

    /// The next part of a log from `offset`. Empty at the end.
    pub async fn log(&self, key: &AttemptKey, offset: u64) -> anyhow::Result<Vec<u8>> {
        let select = "SELECT start, data FROM log_chunks WHERE run = $1 AND step = $2 AND node = $3 AND number = $4 AND start >= (
                          SELECT MAX(start) FROM log_chunks WHERE run = $1 AND step = $2 AND node = $3 AND number = $4 AND start <= $5
                      ) ORDER BY start LIMIT 16";
        let offset = i64::try_from(offset)?;
        let chunks: Vec<(i64, Vec<u8>)> =
            bind_key!(query_as(select), key).bind(offset).fetch_all(&self.readers()).await?;
        Ok(chunks.into_iter().map(|chunk| self.open_from(chunk, offset)).collect::<anyhow::Result<Vec<_>>>()?.concat())
    }
}
