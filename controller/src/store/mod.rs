//! The controller's database: the scheduler's records, logs and blobs.

mod archive;
mod blobs;
mod logs;
mod read;
mod retention;
mod rows;
mod seal;
mod upload;
mod write;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use sqlx::{SqlSafeStr, SqlitePool, query_scalar};

pub use self::logs::StoredAttempt;
pub use self::seal::Seal;
pub use self::upload::Upload;

/// Listed by hand: `sqlx::migrate!` would have every build compile sqlx and SQLite twice.
static MIGRATIONS: LazyLock<Migrator> = LazyLock::new(|| {
    let files = [
        ("initial", include_str!("../../migrations/0001_initial.sql")),
        ("fleet", include_str!("../../migrations/0002_fleet.sql")),
        ("team", include_str!("../../migrations/0003_team.sql")),
    ];
    let migration = |(version, (name, sql)): (i64, (&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(files).map(migration).collect())
});

/// The size that SQLite's write-ahead log goes back to, in bytes.
const LOG_LIMIT: u64 = 32 << 20;

#[derive(Clone)]
pub struct Store {
    /// One connection, as SQLite has one writer. Waiting for it here is fair, where waiting on its lock is not.
    writer: SqlitePool,
    readers: SqlitePool,
    seal: Arc<Seal>,
    /// Repeats the number of commits after each. SQLite takes an empty file for a new database, and a damaged
    /// write-ahead log for a short one.
    witness: Arc<File>,
}

/// What callers tell apart among the store's failures.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Trouble {
    #[error("no space is left on the controller's disk")]
    Full,
    #[error("the controller's database is damaged")]
    Damaged,
    #[error("a source file changed while it was being sent; try again")]
    WrongContent,
}

impl Trouble {
    pub fn of(error: &anyhow::Error) -> Option<Self> {
        let code = || {
            error
                .chain()
                .find_map(|cause| cause.downcast_ref::<sqlx::Error>())?
                .as_database_error()?
                .code()?
                .parse::<i32>()
                .ok()
        };
        // SQLITE_FULL and SQLITE_IOERR_SHMSIZE; SQLITE_CORRUPT and SQLITE_NOTADB.
        match code() {
            Some(13 | 4874) => Some(Self::Full),
            Some(code) if matches!(code & 0xff, 11 | 26) => Some(Self::Damaged),
            _ => error.downcast_ref().copied(),
        }
    }
}

impl Store {
    /// Opens the database, making or migrating it as needed.
    pub async fn open(path: &Path, seal: Seal) -> anyhow::Result<Self> {
        let store = Self::at_schema(path, seal, i64::MAX).await;
        let named = |error: anyhow::Error| match Trouble::of(&error) {
            Some(trouble) => error.context(trouble),
            None => error,
        };
        store.map_err(named).with_context(|| format!("cannot open the database {}", path.display()))
    }

    async fn at_schema(path: &Path, seal: Seal, schema: i64) -> anyhow::Result<Self> {
        let witness_path = path.with_extension("commits");
        let private = |path| File::options().create(true).truncate(false).write(true).mode(0o600).open(path);
        let witness = Arc::new(private(witness_path.as_path())?);
        let witnessed: i64 = String::from_utf8_lossy(&fs::read(&witness_path)?).trim().parse().unwrap_or(0);
        let lost = |total| {
            format!(
                "it is damaged: it has {total} of the {witnessed} commits that were made; restore a backup, or delete {} to go on with what is left",
                witness_path.display()
            )
        };
        let is_new = !path.try_exists()? || fs::metadata(path)?.len() == 0;
        ensure!(!is_new || witnessed == 0, lost(0));
        if is_new {
            // Made here, so that it and SQLite's side files are private in any folder.
            private(path)?;
        }

        let options = SqliteConnectOptions::new()
            .filename(path)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("journal_size_limit", LOG_LIMIT.to_string())
            .busy_timeout(Duration::from_secs(10));
        let pool = |connections| {
            SqlitePoolOptions::new()
                .max_connections(connections)
                .test_before_acquire(false)
                .idle_timeout(None)
                .max_lifetime(None)
        };
        // Setting it again would be a write, which a full disk refuses.
        let writing = if is_new { options.clone().auto_vacuum(SqliteAutoVacuum::Incremental) } else { options.clone() };
        let writer = pool(1).connect_with(writing).await?;
        MIGRATIONS.run_to(schema, &writer).await?;
        let total: i64 = query_scalar("SELECT total FROM commits").fetch_one(&writer).await?;
        ensure!(total >= witnessed, lost(total));
        Ok(Self {
            seal: Arc::new(seal),
            writer,
            readers: pool(4).connect_with(options.read_only(true)).await?,
            witness,
        })
    }

    /// Leaves all of the database in its one file.
    pub async fn close(self) {
        self.readers.close().await;
        self.writer.close().await;
    }

    fn encode(&self, record: &impl Serialize) -> anyhow::Result<Vec<u8>> {
        self.seal.close(serde_json::to_vec(record)?)
    }

    /// What a chunk of a log or a blob, with its start, has from `offset` on.
    fn open_from(&self, (start, sealed): (i64, Vec<u8>), offset: i64) -> anyhow::Result<Vec<u8>> {
        let mut data = self.seal.open(sealed)?;
        data.drain(..usize::try_from(offset - start).unwrap_or(0).min(data.len()));
        Ok(data)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> anyhow::Result<T> {
        serde_json::from_slice(&self.seal.open(bytes.into())?).context(Trouble::Damaged)
    }
}

/// Binds an attempt's key as the first four parameters: run, step, node and number.
macro_rules! bind_key {
    ($query:expr, $key:expr) => {
        $query.bind($key.run.to_string()).bind(i64::from($key.step)).bind(&*$key.node).bind(i64::from($key.number))
    };
}
use bind_key;

#[cfg(test)]
mod tests;
