//! Stores the engine's records.

use std::os::unix::fs::FileExt;

use anyhow::bail;
use prost::Message;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe, query, query_scalar};
use stoker_engine::Record;
use stoker_scheduler::records::{self, Revision};

use super::format::Stored;
use super::rows::Rows;
use super::{Kind, Store};

/// More than a batch of events is likely to write, in bytes.
const TRIAL: usize = 4 << 20;

const UPSERT_STACK: &str =
    "INSERT INTO stacks VALUES ($1, $2, 6) ON CONFLICT (name) DO UPDATE SET record = $2, format = 6";
const UPSERT_RUN: &str =
    "INSERT INTO runs VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id) DO UPDATE SET ended_at = $4, record = $5";

const NOT_ALONE: &str = "a record that goes in rows was written alone";

impl Store {
    /// Stores all of the records or none, with one sync.
    pub async fn commit(&self, records: &[Record]) -> anyhow::Result<()> {
        if records.is_empty() {
            return Ok(());
        }
        self.in_time(self.commit_all(records)).await
    }

    async fn commit_all(&self, records: &[Record]) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        let mut rows = Rows::default();
        for record in records {
            if !rows.gather(record, self)? {
                rows.write(self, &mut transaction).await?;
                self.write(record, &mut transaction).await?;
            }
        }
        rows.write(self, &mut transaction).await?;
        let Kind::File { witness } = &*self.kind else { return Ok(transaction.commit().await?) };
        let total: i64 =
            query_scalar("UPDATE commits SET total = total + 1 RETURNING total").fetch_one(&mut *transaction).await?;
        transaction.commit().await?;
        // It needs no sync, and may fail: a number that lags raises no false alarm.
        let _ = witness.write_all_at(format!("{total:20}\n").as_bytes(), 0);
        Ok(())
    }

    /// Finds out whether commits would work again, with one that leaves nothing behind.
    pub async fn try_writing(&self) -> anyhow::Result<()> {
        let mut transaction = self.begin().await?;
        query("INSERT INTO secret_sets VALUES ('', $1)").bind(vec![0_u8; TRIAL]).execute(&mut *transaction).await?;
        query("DELETE FROM secret_sets WHERE name = ''").execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// For the records that come one at a time. [`Rows`] takes all others.
    async fn write(&self, record: &Record, database: &mut AnyConnection) -> anyhow::Result<()> {
        let statement = match record {
            Record::Scheduler(record) => return self.write_for_scheduler(record, database).await,
            Record::Secrets(id, set) => self.by_name("secret_sets", self.seal.name(id.as_bytes()), set.as_ref())?,
            Record::Operator(name, operator) => self.by_name("operators", name.clone(), operator.as_ref())?,
            Record::Authorities(keys) => self.by_name("authorities", "fleet".into(), Some(keys))?,
            Record::Webhook(name, webhook) => self.by_name("webhooks", name.to_string(), webhook.as_ref())?,
            Record::Event(_) | Record::Log(_) => bail!(NOT_ALONE),
        };
        statement.execute(database).await?;
        Ok(())
    }

    async fn write_for_scheduler(&self, record: &records::Record, database: &mut AnyConnection) -> anyhow::Result<()> {
        use records::Record;
        let statement = match record {
            Record::Stack(stack) => query(UPSERT_STACK).bind(&*stack.name).bind(self.encode(stack)?),
            Record::TokenDropped(digest) => query("DELETE FROM tokens WHERE digest = $1").bind(digest),
            Record::NodeRemoved(name) => {
                query("UPDATE attempts SET former = 1 WHERE node = $1").bind(&**name).execute(&mut *database).await?;
                query("DELETE FROM nodes WHERE name = $1").bind(&**name)
            }
            Record::Revision { stack, number, revision: Some(revision) } => {
                return self.write_revision(stack, *number, revision, database).await;
            }
            Record::Revision { stack, number, revision: None } => {
                query("DELETE FROM revisions WHERE stack = $1 AND number = $2").bind(&**stack).bind(i64::from(*number))
            }
            Record::Run(run) | Record::RunAmended(run) => query(UPSERT_RUN)
                .bind(run.id.to_string())
                .bind(run.sequence)
                .bind(run.subject.stack().map(|name| &**name))
                .bind(run.ended_at)
                .bind(self.encode(run)?)
                .bind(i64::from(run.is_automatic())),
            Record::Feed(name, feed) => self.by_name("feeds", name.to_string(), feed.as_ref())?,
            Record::Document(digest, document) => {
                self.by_name("documents", self.blob_name(digest), document.as_deref())?
            }
            _ => bail!(NOT_ALONE),
        };
        statement.execute(database).await?;
        Ok(())
    }

    async fn write_revision(
        &self,
        stack: &str,
        number: u32,
        revision: &Revision,
        database: &mut AnyConnection,
    ) -> anyhow::Result<()> {
        let of_revision = |sql| query(sql).bind(stack).bind(i64::from(number));
        let bundle = self.seal.close(stoker_proto::Bundle::from(revision.bundle.clone()).encode_to_vec())?;
        let insert = of_revision("INSERT INTO revisions VALUES ($1, $2, $3, $4)");
        insert.bind(bundle).bind(self.encode(&revision.params)?).execute(&mut *database).await?;
        for digest in revision.blobs() {
            let insert = of_revision("INSERT INTO revision_blobs VALUES ($1, $2, $3)");
            insert.bind(self.blob_name(digest)).execute(&mut *database).await?;
        }
        Ok(())
    }

    /// Puts a record into a table of names and records, or with `None` takes it out.
    fn by_name(
        &self,
        table: &'static str,
        name: String,
        record: Option<&impl Stored>,
    ) -> anyhow::Result<Query<'static, Any, AnyArguments>> {
        Ok(match record {
            Some(record) => {
                let upsert =
                    format!("INSERT INTO {table} VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET record = $2");
                query(AssertSqlSafe(upsert)).bind(name).bind(self.encode(record)?)
            }
            None => query(AssertSqlSafe(format!("DELETE FROM {table} WHERE name = $1"))).bind(name),
        })
    }
}
