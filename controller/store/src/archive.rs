//! The database as rows, for a backup. They stay sealed, and say nothing of the kind of database.

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Connection, Row as _, TypeInfo, ValueRef, query, query_as, query_scalar};
use stoker_proto::backup_part::cell::Value;
use stoker_proto::backup_part::{Cell, Row};

use super::{Database, MIGRATIONS, Seal, Store};

/// Each comes after those that it refers to.
pub(super) const TABLES: [&str; 22] = [
    "tokens",
    "nodes",
    "stacks",
    "revisions",
    "revision_blobs",
    "placements",
    "secrets",
    "runs",
    "tasks",
    "attempts",
    "log_chunks",
    "blobs",
    "blob_chunks",
    "events",
    "webhooks",
    "conditions",
    "feeds",
    "documents",
    "operators",
    "secret_sets",
    "members",
    "authorities",
];

pub(super) const NOT_DUMPED: [&str; 4] = ["commits", "lease", "controllers", "_sqlx_migrations"];

impl Store {
    /// The last migration that this version knows.
    pub fn schema() -> i64 {
        MIGRATIONS.iter().map(|migration| migration.version).max().unwrap_or(0)
    }

    /// Gives every row to `take`, all as they were at one moment. Writing goes on meanwhile.
    pub async fn dump<F: Future<Output = anyhow::Result<()>>>(&self, take: impl Fn(Row) -> F) -> anyhow::Result<()> {
        let mut transaction = self.readers().begin().await?;
        if self.is_shared() {
            query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").execute(&mut *transaction).await?;
        }
        for table in TABLES {
            let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *transaction);
            while let Some(row) = rows.try_next().await? {
                let cells = (0..row.len()).map(|column| self.cell(&row, column)).collect::<Result<_, _>>()?;
                take(Row { table: table.into(), cells }).await?;
            }
        }
        Ok(())
    }

    fn cell(&self, row: &AnyRow, column: usize) -> anyhow::Result<Cell> {
        let raw = row.try_get_raw(column)?;
        let value = match raw.type_info().name() {
            _ if raw.is_null() => None,
            "TEXT" => Some(Value::Text(row.try_get(column)?)),
            "BLOB" => {
                let sealed: Vec<u8> = row.try_get(column)?;
                // Damage is better found now than on the day of the restore.
                self.seal.open(sealed.clone())?;
                Some(Value::Sealed(sealed))
            }
            _ => Some(Value::Number(row.try_get(column)?)),
        };
        Ok(Cell { value })
    }

    /// Makes a database of rows that were dumped at that schema. [`Self::open`] then migrates it.
    pub async fn load(
        database: &Database,
        seal: Seal,
        schema: i64,
        rows: impl Iterator<Item = anyhow::Result<Row>>,
    ) -> anyhow::Result<()> {
        if !MIGRATIONS.version_exists(schema) {
            bail!("it was made by a newer controller");
        }
        if let Database::Server(server) = database {
            clear(&mut server.primary("stoker restore").await?.connection).await?;
        }
        let store = Self::at_schema(database, seal, schema).await?;
        let mut transaction = store.writer().begin().await?;
        for row in rows {
            let Row { table, cells } = row?;
            ensure!(TABLES.contains(&table.as_str()), "it has a table that no controller has");
            // A parameter that is NULL has a type in PostgreSQL, and the backup does not say which.
            let mut parameters = (1..).map(|number| format!("${number}"));
            let places = Vec::from_iter(
                cells.iter().map(|cell| cell.value.as_ref().and_then(|_| parameters.next()).unwrap_or("NULL".into())),
            );
            let mut insert = query(AssertSqlSafe(format!("INSERT INTO {table} VALUES ({})", places.join(", "))));
            for value in cells.into_iter().filter_map(|cell| cell.value) {
                insert = match value {
                    Value::Text(text) => insert.bind(text),
                    Value::Number(number) => insert.bind(number),
                    Value::Sealed(bytes) => insert.bind(bytes),
                };
            }
            insert.execute(&mut *transaction).await.with_context(|| format!("cannot fill {table}"))?;
        }
        transaction.commit().await?;
        store.close().await;
        Ok(())
    }
}

/// Takes away what an earlier try at a restore has left, and nothing else.
async fn clear(database: &mut AnyConnection) -> anyhow::Result<()> {
    let mut transaction = database.begin().await?;
    let tables = query_as("SELECT COUNT(to_regclass('_sqlx_migrations')), COUNT(to_regclass('lease'))");
    let (has_migrations, has_lease): (i64, i64) = tables.fetch_one(&mut *transaction).await?;
    if has_migrations == 0 {
        return Ok(());
    }
    let checksums: Vec<Vec<u8>> =
        query_scalar("SELECT checksum FROM _sqlx_migrations").fetch_all(&mut *transaction).await?;
    let is_own = checksums.iter().all(|checksum| MIGRATIONS.iter().any(|migration| *migration.checksum == **checksum));
    let is_unused = has_lease == 0
        || query("SELECT term FROM lease WHERE term = 0 FOR UPDATE").fetch_optional(&mut *transaction).await?.is_some();
    ensure!(is_own && is_unused, "the database has been in use; make a new one for the backup");
    if !checksums.is_empty() {
        let all = [&TABLES[..], &NOT_DUMPED[..]].concat().join(", ");
        query(AssertSqlSafe(format!("DROP TABLE IF EXISTS {all}"))).execute(&mut *transaction).await?;
    }
    Ok(transaction.commit().await?)
}
