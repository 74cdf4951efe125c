//! Deletes what is old, and gives its room back to the disk. All but unused blobs go by number and not by date, so
//! a wrong clock loses no history.

use sqlx::{query, query_scalar};
use stoker_engine::events::audit_kinds;
use stoker_model::names::RunId;

use super::Store;

/// Of each stack's runs, and of all commands, so many are kept, and so many with their tasks. A stack's automatic runs
/// are counted apart, here and for logs, so that one which keeps being tried again pushes out no operator's.
pub(super) const RUNS: i64 = 1000;
pub(super) const RUNS_WITH_TASKS: i64 = 100;

/// Of each step on each node, the attempts and logs of so many runs are kept.
pub(super) const LOGS: i64 = 20;

/// Of each series.
pub(super) const EVENTS: i64 = 100_000;

/// A blob that no kept revision names goes this long after it was last asked after, in milliseconds.
pub(super) const UNUSED_BLOB: i64 = 86_400_000;

macro_rules! runs_beyond {
    () => {
        "SELECT id FROM (SELECT id, ended_at, ROW_NUMBER() OVER (PARTITION BY stack, automatic ORDER BY sequence DESC) AS age FROM runs) AS aged
         WHERE age > $1 AND ended_at IS NOT NULL AND id NOT IN (SELECT run FROM attempts WHERE result IS NULL AND former = 0)"
    };
}

const OLD_RUNS: &str = concat!("DELETE FROM runs WHERE id IN (", runs_beyond!(), ")");
const OLD_TASKS: &str = concat!("DELETE FROM tasks WHERE run IN (", runs_beyond!(), ")");

const HAS_OLD_TASKS: &str = concat!("SELECT id FROM (", runs_beyond!(), ") AS old WHERE id = $2");

const OLD_ATTEMPTS: &str = "
    DELETE FROM attempts WHERE (result IS NOT NULL OR former = 1) AND (run, step, node, number) IN (
        SELECT run, step, node, number FROM (
            SELECT run, step, node, number, DENSE_RANK() OVER (PARTITION BY stack, automatic, step_name, node ORDER BY sequence DESC) AS age
            FROM attempts JOIN runs ON id = run
        ) AS aged WHERE age > $1)";

const OLD_EVENTS: &str = "
    DELETE FROM events WHERE series = $1 AND sequence <= (
        SELECT sequence FROM events WHERE series = $1 ORDER BY sequence DESC LIMIT 1 OFFSET $2)";

const UNUSED_BLOBS: &str = "DELETE FROM blobs WHERE asked_at < $1 AND name NOT IN (SELECT blob FROM revision_blobs)";

impl Store {
    /// Only a run that has ended makes others old.
    pub async fn prune_runs(&self) -> anyhow::Result<()> {
        for (delete, kept) in [(OLD_RUNS, RUNS), (OLD_TASKS, RUNS_WITH_TASKS), (OLD_ATTEMPTS, LOGS)] {
            self.execute(query(delete).bind(kept)).await?;
        }
        self.shrink().await
    }

    /// Whether the run is too old for its tasks to be kept.
    pub async fn prunes_tasks_of(&self, run: &RunId) -> anyhow::Result<bool> {
        let select = query(HAS_OLD_TASKS).bind(RUNS_WITH_TASKS).bind(run.to_string());
        Ok(select.fetch_optional(&self.readers()).await?.is_some())
    }

    pub async fn last_ended_run(&self) -> anyhow::Result<Option<i64>> {
        let select =
            query_scalar("SELECT sequence FROM runs WHERE ended_at IS NOT NULL ORDER BY sequence DESC LIMIT 1");
        Ok(select.fetch_optional(&self.readers()).await?)
    }

    pub async fn prune_events(&self) -> anyhow::Result<()> {
        for series in audit_kinds().chain([""]) {
            self.execute(query(OLD_EVENTS).bind(series).bind(EVENTS)).await?;
        }
        Ok(())
    }

    pub async fn prune_blobs(&self, now: i64) -> anyhow::Result<()> {
        self.execute(query(UNUSED_BLOBS).bind(now.saturating_sub(UNUSED_BLOB))).await?;
        self.shrink().await
    }

    /// A little at a time, so that other writes get their turn. PostgreSQL sees to this itself.
    async fn shrink(&self) -> anyhow::Result<()> {
        if self.is_shared() {
            return Ok(());
        }
        let free_pages: i64 = query_scalar("PRAGMA freelist_count").fetch_one(&self.writer()).await?;
        for _ in (0..free_pages).step_by(1000) {
            query("PRAGMA incremental_vacuum(1000)").execute(&self.writer()).await?;
        }
        Ok(())
    }
}
