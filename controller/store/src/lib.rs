//! The controller's database: the scheduler's records, logs and blobs. It is one text of SQL for SQLite and PostgreSQL.

mod archive;
mod batch;
mod blobs;
mod chunks;
mod database;
mod database_tls;
mod error;
mod format;
mod holdings;
mod lease;
mod logs;
mod postgres;
mod read;
mod resealing;
mod retention;
mod rows;
mod seal;
mod upgrade;
mod upload;
mod write;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::RwLock;
use sqlx::migrate::{Migration, MigrationType, Migrator};
use sqlx::{Any, AnyPool, Connection, SqlSafeStr, Transaction, query, query_scalar};

pub use self::database::Database;
use self::database::Pools;
pub use self::error::{StoreError, cause, describe};
use self::format::Stored;
pub use self::holdings::BlobUser;
pub use self::lease::{Candidate, Controller, LEASE, Listed, Roll};
pub use self::logs::StoredAttempt;
use self::postgres::Primary;
pub use self::postgres::Server;
pub use self::resealing::ResealError;
pub use self::seal::Seal;
pub use self::upload::Upload;

/// Listed by hand: `sqlx::migrate!` would have every build compile sqlx and SQLite twice.
static MIGRATIONS: LazyLock<Migrator> = LazyLock::new(|| {
    let files = [
        ("initial", include_str!("../migrations/0001_initial.sql")),
        ("fleet", include_str!("../migrations/0002_fleet.sql")),
        ("team", include_str!("../migrations/0003_team.sql")),
        ("controllers", include_str!("../migrations/0004_controllers.sql")),
        ("masking", include_str!("../migrations/0005_masking.sql")),
        ("members", include_str!("../migrations/0006_members.sql")),
        ("authorities", include_str!("../migrations/0007_authorities.sql")),
    ];
    let migration = |(version, (name, sql)): (i64, (&'static str, &'static str))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(files).map(migration).collect())
});

/// How long a commit to a server, or reading the scheduler's records from one, may take.
const SILENT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Store {
    kind: Arc<Kind>,
    /// With the term of the lease that they write under. Each term has new ones, as the last one's may hang.
    pools: Arc<RwLock<(i64, Pools)>>,
    seal: Arc<Seal>,
}

enum Kind {
    /// The witness repeats the number of commits after each. SQLite takes an empty file for a new database, and a
    /// damaged write-ahead log for a short one.
    File { witness: File },
    /// `holder` is what this process is called in the lease.
    Server { server: Server, holder: String },
}

impl Store {
    /// Opens the database, making or migrating it as needed. `authority` is the pin of the keys that go with the seal.
    pub async fn open(database: &Database, seal: Seal, authority: &[u8]) -> anyhow::Result<Self> {
        let open = async {
            let store = Self::at_schema(database, seal, i64::MAX).await?;
            store.claim(authority).await.map(|()| store)
        };
        let named = |error: anyhow::Error| match StoreError::of(&error) {
            Some(kind) if !error.is::<StoreError>() => error.context(kind),
            _ => error,
        };
        open.await.map_err(named).with_context(|| format!("cannot open the database {database}"))
    }

    async fn at_schema(database: &Database, seal: Seal, schema: i64) -> anyhow::Result<Self> {
        let (kind, pools) = match database {
            Database::File(path) => Self::open_file(path, schema).await?,
            Database::Server(server) => {
                let holder = format!("stoker {}", hex::encode(stoker_model::random::<8>()?));
                let Primary { options, mut connection } = server.primary(&holder).await?;
                // The migrator holds a lock of PostgreSQL's, so controllers that start together take turns.
                MIGRATIONS.run_to(schema, &mut connection).await?;
                connection.close().await?;
                let pools = Pools::of_server(&options);
                (Kind::Server { server: server.clone(), holder }, pools)
            }
        };
        Ok(Self { kind: Arc::new(kind), pools: Arc::new(RwLock::new((-1, pools))), seal: Arc::new(seal) })
    }

    async fn open_file(path: &Path, schema: i64) -> anyhow::Result<(Kind, Pools)> {
        let witness_path = path.with_extension("commits");
        let private = |path| File::options().create(true).truncate(false).write(true).mode(0o600).open(path);
        let witness = private(witness_path.as_path())?;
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
        let pools = Pools::of_file(path, is_new).await?;
        MIGRATIONS.run_to(schema, &pools.writer).await?;
        let total: i64 = query_scalar("SELECT total FROM commits").fetch_one(&pools.writer).await?;
        ensure!(total >= witnessed, lost(total));
        Ok((Kind::File { witness }, pools))
    }

    /// A shared database belongs to the keys that first open it. A file is beside its own.
    async fn claim(&self, authority: &[u8]) -> anyhow::Result<()> {
        if self.is_shared() {
            let claim = query("UPDATE lease SET keys = $1 WHERE keys IN ('', $1)").bind(self.seal.name(authority));
            let is_claimed = claim.execute(&self.writer()).await?.rows_affected() == 1;
            // After a rotation, a controller may have any of the authorities. That its storage key opens them is proof enough.
            ensure!(
                is_claimed || matches!(self.authorities().await, Ok(Some(_))),
                "it goes with other keys than this state folder's; copy the state folder of a controller that uses it"
            );
        }
        Ok(())
    }

    pub fn is_shared(&self) -> bool {
        matches!(*self.kind, Kind::Server { .. })
    }

    /// One connection to a server can fall silent while the lease's own goes on.
    pub async fn in_time<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let limit = if self.is_shared() { SILENT } else { Duration::MAX };
        tokio::time::timeout(limit, work)
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer").context(StoreError::Unreachable)))
    }

    fn enter(&self, term: i64, pools: Pools) {
        *self.pools.write() = (term, pools);
    }

    /// For a controller that relays, and reads from them now and then.
    fn use_pools(&self, pools: Pools) {
        self.pools.write().1 = pools;
    }

    fn readers(&self) -> AnyPool {
        self.pools.read().1.readers.clone()
    }

    /// It has no fence. All that the controllers share is written through [`Self::begin`].
    fn writer(&self) -> AnyPool {
        self.pools.read().1.writer.clone()
    }

    /// A transaction that writes. On a shared database it can only commit while this controller has the lease.
    async fn begin(&self) -> anyhow::Result<Transaction<'static, Any>> {
        let term = self.pools.read().0;
        let mut transaction = self.writer().begin().await?;
        if let Kind::Server { holder, .. } = &*self.kind {
            let fence = query(lease::FENCE).bind(term).bind(holder).bind(Self::schema());
            ensure!(fence.fetch_optional(&mut *transaction).await?.is_some(), StoreError::Deposed);
        }
        Ok(transaction)
    }

    async fn execute(&self, statement: sqlx::query::Query<'_, Any, sqlx::any::AnyArguments>) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        statement.execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Leaves all of a file's database in that one file.
    pub async fn close(self) {
        self.readers().close().await;
        self.writer().close().await;
    }

    fn encode(&self, record: &impl Stored) -> anyhow::Result<Vec<u8>> {
        self.seal.close(format::to_json(record)?)
    }

    /// What a chunk of a log or a blob, with its start, has from `offset` on.
    fn open_from(&self, (start, sealed): (i64, Vec<u8>), offset: i64) -> anyhow::Result<Vec<u8>> {
        let mut data = self.seal.open(sealed)?;
        data.drain(..usize::try_from(offset - start).unwrap_or(0).min(data.len()));
        Ok(data)
    }

    fn decode<T: Stored>(&self, bytes: &[u8]) -> anyhow::Result<T> {
        format::from_json(&self.seal.open(bytes.into())?).context(StoreError::Damaged)
    }
}

impl stoker_engine::Store for Store {
    async fn load(&self) -> anyhow::Result<stoker_engine::Snapshot> {
        self.in_time(self.snapshot()).await
    }

    async fn commit(&self, records: &[stoker_engine::Record]) -> anyhow::Result<()> {
        self.commit(records).await
    }

    async fn try_writing(&self) -> anyhow::Result<()> {
        self.try_writing().await
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        describe(error)
    }

    fn is_shared(&self) -> bool {
        self.is_shared()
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
