//! The controller's database: the scheduler's records, logs and blobs.

mod blobs;
mod logs;
mod read;
mod seal;
mod write;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};

pub use self::blobs::Upload;
pub use self::logs::StoredAttempt;
pub use self::seal::Seal;

#[derive(Clone)]
pub struct Store {
    /// One connection, as SQLite has one writer. Waiting for it here is fair, where waiting on its lock is not.
    writer: SqlitePool,
    readers: SqlitePool,
    seal: Arc<Seal>,
}

impl Store {
    /// Opens the database, making or migrating it as needed.
    pub async fn open(path: &Path, seal: Seal) -> anyhow::Result<Self> {
        let open = async {
            let options = SqliteConnectOptions::new()
                .filename(path)
                .journal_mode(SqliteJournalMode::Wal)
                .synchronous(SqliteSynchronous::Full)
                .busy_timeout(Duration::from_secs(10));
            let pool = |connections| {
                SqlitePoolOptions::new()
                    .max_connections(connections)
                    .test_before_acquire(false)
                    .idle_timeout(None)
                    .max_lifetime(None)
            };
            let writer = pool(1).connect_with(options.clone().create_if_missing(true)).await?;
            sqlx::migrate!().run(&writer).await?;
            anyhow::Ok(Self {
                seal: Arc::new(seal),
                writer,
                readers: pool(4).connect_with(options.read_only(true)).await?,
            })
        };
        open.await.with_context(|| format!("cannot open the database {}", path.display()))
    }

    fn encode(&self, record: &impl Serialize) -> anyhow::Result<Vec<u8>> {
        self.seal.close(serde_json::to_vec(record)?)
    }

    fn decode<T: DeserializeOwned>(&self, bytes: &[u8]) -> anyhow::Result<T> {
        serde_json::from_slice(&self.seal.open(bytes.into())?).context("a record in the database is damaged")
    }
}

/// Binds an attempt's key as the first four parameters: run, step, node and number.
macro_rules! bind_key {
    ($query:expr, $key:expr) => {
        $query.bind($key.run.to_string()).bind(i64::from($key.step)).bind(&*$key.node).bind(i64::from($key.number))
    };
}
use bind_key;
