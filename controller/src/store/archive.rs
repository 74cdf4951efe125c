//! The database as rows, for a backup. They stay sealed, and say nothing of the kind of database.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use futures_util::TryStreamExt;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, QueryBuilder, Row as _, TypeInfo, ValueRef, query};
use stoker_proto::backup_part::cell::Value;
use stoker_proto::backup_part::{Cell, Row};

use super::{MIGRATIONS, Seal, Store};

/// Each comes after those that it refers to.
pub(super) const TABLES: [&str; 19] = [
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
];

impl Store {
    /// The last migration that this version knows.
    pub fn schema() -> i64 {
        MIGRATIONS.iter().map(|migration| migration.version).max().unwrap_or(0)
    }

    /// Gives every row to `take`, all as they were at one moment. Writing goes on meanwhile.
    pub async fn dump<F: Future<Output = anyhow::Result<()>>>(&self, take: impl Fn(Row) -> F) -> anyhow::Result<()> {
        let mut transaction = self.readers.begin().await?;
        for table in TABLES {
            let mut rows = query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *transaction);
            while let Some(row) = rows.try_next().await? {
                let cells = (0..row.len()).map(|column| self.cell(&row, column)).collect::<Result<_, _>>()?;
                take(Row { table: table.into(), cells }).await?;
            }
        }
        Ok(())
    }

    fn cell(&self, row: &SqliteRow, column: usize) -> anyhow::Result<Cell> {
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
        path: &Path,
        seal: Seal,
        schema: i64,
        rows: impl Iterator<Item = anyhow::Result<Row>>,
    ) -> anyhow::Result<()> {
        if !MIGRATIONS.version_exists(schema) {
            bail!("it was made by a newer controller");
        }
        let store = Self::at_schema(path, seal, schema).await?;
        let mut transaction = store.writer.begin().await?;
        for row in rows {
            let Row { table, cells } = row?;
            ensure!(TABLES.contains(&table.as_str()), "it has a table that no controller has");
            let mut insert = QueryBuilder::new(format!("INSERT INTO {table} VALUES ("));
            let mut values = insert.separated(", ");
            for Cell { value } in cells {
                match value {
                    Some(Value::Text(text)) => values.push_bind(text),
                    Some(Value::Number(number)) => values.push_bind(number),
                    Some(Value::Sealed(bytes)) => values.push_bind(bytes),
                    None => values.push("NULL"),
                };
            }
            insert
                .push(")")
                .build()
                .execute(&mut *transaction)
                .await
                .with_context(|| format!("cannot fill {table}"))?;
        }
        transaction.commit().await?;
        store.close().await;
        Ok(())
    }
}
