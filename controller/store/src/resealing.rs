//! Changes the storage key of a database that no controller is using, in one transaction.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::ensure;
use prost::Message;
use sqlx::{
    Any, AnyConnection, AssertSqlSafe, Column, Row, Transaction, TypeInfo, ValueRef, query, query_as, query_scalar,
    raw_sql,
};
use stoker_plan::feed::Document;
use stoker_redaction::SecretSet;
use stoker_scheduler::records::Revision;

use super::archive::TABLES;
use super::format::Stored;
use super::{Database, Seal, Store, lease};

pub enum ResealError {
    /// Nothing was changed, and the database was not seen to have either key.
    NotBegun(anyhow::Error),
    /// The database has the old key.
    RolledBack(anyhow::Error),
    /// The commit has failed, and may have taken effect all the same.
    Unknown(anyhow::Error),
}

struct Resealing {
    /// With the old key.
    store: Store,
    new: Seal,
}

impl Store {
    /// It does nothing to a database that has the new key already. `authority` is as for [`Self::open`].
    pub async fn reseal(database: &Database, old: Seal, new: Seal, authority: &[u8]) -> Result<(), ResealError> {
        let store = Self::at_schema(database, old, i64::MAX).await.map_err(ResealError::NotBegun)?;
        let resealing = Resealing { store, new };
        let done = resealing.run(authority).await;
        resealing.store.close().await;
        done
    }
}

impl Resealing {
    async fn run(&self, authority: &[u8]) -> Result<(), ResealError> {
        let mut transaction = self.begin().await.map_err(ResealError::NotBegun)?;
        if !self.has_new_key(&mut transaction).await.map_err(ResealError::NotBegun)? {
            self.rewrite(authority, &mut transaction).await.map_err(ResealError::RolledBack)?;
        }
        transaction.commit().await.map_err(|error| ResealError::Unknown(error.into()))?;
        // A file's free pages would still have what the old key opens.
        if !self.store.is_shared()
            && let Err(error) = raw_sql("VACUUM").execute(&self.store.writer()).await
        {
            tracing::warn!("cannot clear the database's free space: {error}");
        }
        Ok(())
    }

    async fn begin(&self) -> anyhow::Result<Transaction<'static, Any>> {
        let mut transaction = self.store.writer().begin().await?;
        if self.store.is_shared() {
            lease::require_unused(&mut transaction).await?;
        }
        Ok(transaction)
    }

    async fn rewrite(&self, authority: &[u8], database: &mut AnyConnection) -> anyhow::Result<()> {
        let unconverted: i64 = query_scalar("SELECT COUNT(*) FROM secrets").fetch_one(&mut *database).await?;
        ensure!(unconverted == 0, "start this version of the controller once, so that it converts the database");
        query("UPDATE lease SET keys = $1").bind(self.new.name(authority)).execute(&mut *database).await?;
        query("DELETE FROM controllers").execute(&mut *database).await?;
        self.rename_blobs(database).await?;
        self.rename("documents", Document::digest, database).await?;
        self.rename("secret_sets", |set: &Arc<SecretSet>| set.id().into(), database).await?;
        for table in TABLES {
            self.reseal_table(table, database).await?;
        }
        Ok(())
    }

    /// It fails if the database has neither key. Every change has an entry in the audit. So a database without events has nothing that is sealed.
    async fn has_new_key(&self, database: &mut AnyConnection) -> anyhow::Result<bool> {
        let sealed: Option<Vec<u8>> =
            query_scalar("SELECT record FROM events LIMIT 1").fetch_optional(database).await?;
        match sealed {
            Some(sealed) if self.new.open(sealed.clone()).is_ok() => Ok(true),
            Some(sealed) => self.store.seal.open(sealed).map(|_| false),
            None => Ok(false),
        }
    }

    /// Only the revisions know the digests. A blob that none of them has is dropped.
    async fn rename_blobs(&self, database: &mut AnyConnection) -> anyhow::Result<()> {
        let mut digests = BTreeSet::new();
        let revisions: Vec<(String, i64)> =
            query_as("SELECT stack, number FROM revisions").fetch_all(&mut *database).await?;
        query("DELETE FROM revision_blobs").execute(&mut *database).await?;
        for (stack, number) in revisions {
            let of_revision = |sql| query(sql).bind(&stack).bind(number);
            let row = of_revision("SELECT bundle, params FROM revisions WHERE stack = $1 AND number = $2");
            let row = row.fetch_one(&mut *database).await?;
            let bundle = stoker_proto::Bundle::decode(self.store.seal.open(row.try_get(0)?)?.as_slice())?;
            let revision =
                Revision { bundle: bundle.into(), params: self.store.decode(&row.try_get::<Vec<u8>, _>(1)?)? };
            for digest in revision.blobs() {
                let insert = of_revision("INSERT INTO revision_blobs VALUES ($1, $2, $3)");
                insert.bind(self.new.name(digest.as_bytes())).execute(&mut *database).await?;
                digests.insert(digest.to_owned());
            }
        }
        let old_names: Vec<String> = query_scalar("SELECT name FROM blobs").fetch_all(&mut *database).await?;
        for digest in digests {
            let with_names =
                |sql| query(sql).bind(self.store.blob_name(&digest)).bind(self.new.name(digest.as_bytes()));
            let copy = "INSERT INTO blobs SELECT CAST($2 AS TEXT), size, whole, asked_at FROM blobs WHERE name = $1";
            with_names(copy).execute(&mut *database).await?;
            with_names("UPDATE blob_chunks SET blob = $2 WHERE blob = $1").execute(&mut *database).await?;
        }
        for name in old_names {
            query("DELETE FROM blobs WHERE name = $1").bind(name).execute(&mut *database).await?;
        }
        Ok(())
    }

    /// For a table whose names are keyed hashes of the records' ids.
    async fn rename<T: Stored>(
        &self,
        table: &str,
        id_of: fn(&T) -> String,
        database: &mut AnyConnection,
    ) -> anyhow::Result<()> {
        let rows: Vec<(String, Vec<u8>)> =
            query_as(AssertSqlSafe(format!("SELECT name, record FROM {table}"))).fetch_all(&mut *database).await?;
        for (name, record) in rows {
            let new_name = self.new.name(id_of(&self.store.decode(&record)?).as_bytes());
            let update = query(AssertSqlSafe(format!("UPDATE {table} SET name = $2 WHERE name = $1")));
            update.bind(name).bind(new_name).execute(&mut *database).await?;
        }
        Ok(())
    }

    /// It goes by the database's own ids of the rows, so it need know no table's columns.
    async fn reseal_table(&self, table: &str, database: &mut AnyConnection) -> anyhow::Result<()> {
        let (id, is_row) = match self.store.is_shared() {
            true => ("ctid", "ctid = CAST($1 AS tid)"),
            false => ("rowid", "rowid = CAST($1 AS INTEGER)"),
        };
        let ids: Vec<String> = query_scalar(AssertSqlSafe(format!("SELECT CAST({id} AS TEXT) FROM {table}")))
            .fetch_all(&mut *database)
            .await?;
        for id in ids {
            let select = query(AssertSqlSafe(format!("SELECT * FROM {table} WHERE {is_row}")));
            let row = select.bind(&id).fetch_one(&mut *database).await?;
            let mut assignments = Vec::new();
            let mut values = Vec::new();
            for column in row.columns() {
                let raw = row.try_get_raw(column.ordinal())?;
                if !raw.is_null() && raw.type_info().name() == "BLOB" {
                    values.push(self.new.close(self.store.seal.open(row.try_get(column.ordinal())?)?)?);
                    assignments.push(format!("{} = ${}", column.name(), values.len() + 1));
                }
            }
            if !values.is_empty() {
                let update =
                    query(AssertSqlSafe(format!("UPDATE {table} SET {} WHERE {is_row}", assignments.join(", "))));
                values
                    .into_iter()
                    .fold(update.bind(&id), |update, value| update.bind(value))
                    .execute(&mut *database)
                    .await?;
            }
        }
        Ok(())
    }
}
