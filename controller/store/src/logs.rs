//! Reads attempts and their logs.

use sqlx::{query_as, query_scalar};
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
    /// Those on one node or, if that is empty, those on any node that have a log.
    pub async fn attempts_of_run(&self, run: &RunId, node: &str) -> anyhow::Result<Vec<StoredAttempt>> {
        let select = "SELECT run, step, node, number, step_name, log_length,
                             CAST(CASE WHEN result IS NULL THEN 0 ELSE 1 END AS BIGINT)
                      FROM attempts WHERE run = $1 AND (node = $2 OR ($2 = '' AND log_length > 0)) ORDER BY step, node, number";
        let rows: Vec<Row> = query_as(select).bind(run.to_string()).bind(node).fetch_all(&self.readers()).await?;
        rows.into_iter().map(attempt).collect()
    }

    /// For each step and node, the attempts of the last run that made any there. The oldest come first. `node` is as for
    /// [`Self::attempts_of_run`].
    pub async fn latest_attempts(&self, stack: &StackName, node: &str) -> anyhow::Result<Vec<StoredAttempt>> {
        let select = "SELECT run, step, node, number, step_name, log_length, ended FROM (
                          SELECT run, step, node, number, step_name, log_length, sequence,
                                 CAST(CASE WHEN result IS NULL THEN 0 ELSE 1 END AS BIGINT) AS ended,
                                 MAX(sequence) OVER (PARTITION BY step_name, node) AS latest
                          FROM attempts JOIN runs ON runs.id = run WHERE stack = $1 AND former = 0 AND $2 IN ('', node)
                      ) AS ranked WHERE sequence = latest AND (node = $2 OR log_length > 0) ORDER BY sequence, step, node, number";
        let rows: Vec<Row> = query_as(select).bind(&**stack).bind(node).fetch_all(&self.readers()).await?;
        rows.into_iter().map(attempt).collect()
    }

    /// Those of which an attempt is kept.
    pub async fn attempted_steps(&self, stack: &StackName) -> anyhow::Result<Vec<String>> {
        let select =
            "SELECT DISTINCT step_name FROM attempts JOIN runs ON runs.id = run WHERE stack = $1 AND former = 0";
        Ok(query_scalar(select).bind(&**stack).fetch_all(&self.readers()).await?)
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
