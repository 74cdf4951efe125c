//! The two kinds of database, and all in which reaching them differs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AnyPool, AssertSqlSafe, ConnectOptions, raw_sql};

use super::postgres::Server;

/// The size that SQLite's write-ahead log goes back to, in bytes.
const LOG_LIMIT: u64 = 32 << 20;

/// How long connecting to PostgreSQL, or waiting for a free connection, may take.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Database {
    File(PathBuf),
    Server(Server),
}

impl std::fmt::Display for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Server(server) => server.fmt(f),
        }
    }
}

pub(super) struct Pools {
    /// For SQLite it is one connection, as that has one writer. Waiting for it here is fair, where waiting on its lock is not.
    pub writer: AnyPool,
    pub readers: AnyPool,
}

fn pool(connections: u32, setup: String) -> AnyPoolOptions {
    sqlx::any::install_default_drivers();
    AnyPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(CONNECT_TIMEOUT)
        .max_lifetime(None)
        .after_connect(move |connection, _| {
            let setup = AssertSqlSafe(setup.clone());
            Box::pin(async move { raw_sql(setup).execute(connection).await.map(drop) })
        })
}

impl Pools {
    pub async fn of_file(path: &Path, is_new: bool) -> anyhow::Result<Self> {
        let path = std::path::absolute(path)?;
        path.to_str().context("its path is not UTF-8")?;
        let options = |read_only| {
            AnyConnectOptions::from_url(
                &SqliteConnectOptions::new().filename(&path).read_only(read_only).to_url_lossy(),
            )
        };
        // Setting `auto_vacuum` again would be a write, which a full disk refuses.
        let first = if is_new { "PRAGMA auto_vacuum = INCREMENTAL;" } else { "" };
        let setup = format!(
            "PRAGMA busy_timeout = 10000; {first} PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {LOG_LIMIT}"
        );
        sqlx::any::install_default_drivers();
        // A pool would try again until its time is up, and not say why.
        let mut trial = options(false)?.connect().await?;
        raw_sql(AssertSqlSafe(setup.clone())).execute(&mut trial).await?;
        let pool = |connections, setup| pool(connections, setup).test_before_acquire(false).idle_timeout(None);
        let writer = pool(1, setup.replace(first, "")).connect_with(options(false)?).await?;
        Ok(Self { writer, readers: pool(4, "PRAGMA busy_timeout = 10000".into()).connect_with(options(true)?).await? })
    }

    /// They connect when they are first used.
    pub fn of_server(options: &AnyConnectOptions) -> Self {
        let durable =
            "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
        // Before a firewall forgets them.
        let pool = |connections| pool(connections, durable.into()).idle_timeout(Duration::from_secs(120));
        Self {
            writer: pool(4).test_before_acquire(false).connect_lazy_with(options.clone()),
            readers: pool(4).connect_lazy_with(options.clone()),
        }
    }
}
