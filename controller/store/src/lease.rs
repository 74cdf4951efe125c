//! Which of several controllers is the leader, and which there are. PostgreSQL does the locking, and keeps the time.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};
use sqlx::{AnyConnection, query, query_as, query_scalar, raw_sql};
use stoker_engine::authorities::AuthorityKeys;

use super::database::Pools;
use super::postgres::{Primary, Server};
use super::{Kind, Store, StoreError};

/// How long a lease lasts from its last renewal.
pub const LEASE: Duration = Duration::from_secs(10);

/// A holder whose term has broken off takes the lease again at once. If that happens twice within this time, the fault
/// may be its own, so the others get a head start.
const PROBATION: Duration = Duration::from_secs(120);

/// In milliseconds, from the lease's end.
const HEAD_START: i64 = 2000;

/// A controller that has not been heard of for so long is no longer listed, in milliseconds.
const FORGOTTEN: i64 = 86_400_000;

macro_rules! now {
    () => {
        "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)"
    };
}

/// In every transaction that writes. It finds no row once the lease has passed on, or a newer controller has migrated.
pub(super) const FENCE: &str = "SELECT term FROM lease WHERE term = $1 AND holder = $2 AND (SELECT MAX(version) FROM _sqlx_migrations) = $3 FOR KEY SHARE";

/// What a controller says of itself.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Controller {
    /// Those that it advertises.
    pub addresses: Vec<String>,
    /// Those of its own machine, since the others may lead through a balancer.
    pub direct: Vec<String>,
    pub version: String,
    /// The name of the newest authority that it knows.
    #[serde(default)]
    pub authority: String,
}

impl Controller {
    /// It stays the same through a restart.
    pub fn name(&self) -> String {
        [&self.addresses, &self.direct].map(|addresses| addresses.join(",")).join(" ")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub controller: Controller,
    /// It has been heard of within the time of a lease.
    pub alive: bool,
    pub is_leader: bool,
}

/// How things stand after a controller has called in.
pub struct Roll {
    pub term: i64,
    pub is_own: bool,
    /// Until the lease ends, unless it is renewed.
    pub left: Duration,
    /// By their names.
    pub controllers: Vec<Listed>,
    /// That of the operator `admin`.
    pub admin_id: String,
    pub authorities: Option<AuthorityKeys>,
}

/// One controller's part in the lease. It has a connection of its own, so that no other work holds a renewal up.
pub struct Candidate {
    store: Store,
    /// What it says of itself at each call.
    pub own: Controller,
    holder: String,
    server: Server,
    primary: Option<Primary>,
    /// When it last took its own lease again.
    retaken: Option<Instant>,
    /// The lease's digest of the keys, at the first call.
    keys: Option<String>,
}

impl Store {
    /// Gives `None` for a file, which only one controller can have.
    pub fn candidate(&self, own: Controller) -> Option<Candidate> {
        let Kind::Server { server, holder } = &*self.kind else { return None };
        Some(Candidate {
            store: self.clone(),
            own,
            holder: holder.clone(),
            server: server.clone(),
            primary: None,
            retaken: None,
            keys: None,
        })
    }
}

impl Candidate {
    /// Renews the term that is `held`, or else takes the lease if it is free.
    pub async fn call_in(&mut self, held: Option<i64>) -> anyhow::Result<Roll> {
        // It is put back only after a success, so a failure or a timeout leaves none in an unknown state.
        let mut primary = self.connected().await?;
        let roll = self.call_in_on(&mut primary.connection, held).await?;
        if roll.is_own && held.is_none() {
            self.store.enter(roll.term, Pools::of_server(&primary.options));
        }
        self.primary = Some(primary);
        Ok(roll)
    }

    /// Ends this controller's lease, if it has one, and its place among the living. It must have stopped leading.
    pub async fn leave(&mut self) -> anyhow::Result<()> {
        let mut database = self.connected().await?.connection;
        let sign_out = concat!("UPDATE controllers SET seen_at = ", now!(), " - $2 WHERE holder = $1");
        query(sign_out).bind(&self.holder).bind(LEASE.as_millis() as i64).execute(&mut database).await?;
        // Last, so that the next leader sends no node here.
        let release = concat!("UPDATE lease SET expires_at = ", now!(), " WHERE holder = $1");
        query(release).bind(&self.holder).execute(&mut database).await?;
        Ok(())
    }

    /// After a failover, a new connection goes to another host.
    async fn connected(&mut self) -> anyhow::Result<Primary> {
        if let Some(primary) = self.primary.take() {
            return Ok(primary);
        }
        let mut primary = self.server.primary(&self.holder).await?;
        raw_sql("SET statement_timeout = '10s'").execute(&mut primary.connection).await?;
        self.store.use_pools(Pools::of_server(&primary.options));
        Ok(primary)
    }

    async fn call_in_on(&mut self, database: &mut AnyConnection, held: Option<i64>) -> anyhow::Result<Roll> {
        let length = LEASE.as_millis() as i64;
        let own = &self.holder.clone();
        let look = concat!(
            "SELECT term, holder, expires_at - ",
            now!(),
            ", (SELECT MAX(version) FROM _sqlx_migrations), keys FROM lease"
        );
        let (mut term, mut holder, mut left, schema, keys): (i64, String, i64, i64, String) =
            query_as(look).fetch_one(&mut *database).await?;
        if schema != Store::schema() {
            bail!(StoreError::Newer);
        }
        if *self.keys.get_or_insert(keys.clone()) != keys {
            return Err(anyhow!("its storage key has been replaced; copy the new storage.key here")
                .context(StoreError::Damaged));
        }
        let keeps_failing = self.retaken.is_some_and(|when| when.elapsed() < PROBATION);
        let is_free = if holder == *own { !keeps_failing || left <= -HEAD_START } else { left <= 0 };
        let taken = match held {
            Some(held) => {
                let renew = concat!(
                    "UPDATE lease SET expires_at = ",
                    now!(),
                    " + $1 WHERE holder = $2 AND term = $3 RETURNING term"
                );
                query_scalar(renew).bind(length).bind(own).bind(held).fetch_optional(&mut *database).await?
            }
            None if is_free => self.take(database, term, &holder).await?,
            None => None,
        };
        if let Some(taken) = taken {
            self.retaken = (held.is_none() && holder == *own).then(Instant::now).or(self.retaken);
            term = taken;
            holder = own.clone();
            left = length;
        }

        let sign = concat!(
            "INSERT INTO controllers VALUES ($1, $2, ",
            now!(),
            ", $3) ON CONFLICT (name) DO UPDATE SET holder = $2, seen_at = excluded.seen_at, record = $3"
        );
        query(sign).bind(self.own.name()).bind(own).bind(self.store.encode(&self.own)?).execute(&mut *database).await?;
        let list =
            concat!("SELECT holder, ", now!(), r#" - seen_at, record FROM controllers ORDER BY name COLLATE "C""#);
        let rows: Vec<(String, i64, Vec<u8>)> = query_as(list).fetch_all(&mut *database).await?;
        // A controller that has missed a change of the storage key may have left a row that does not open.
        let listed =
            rows.into_iter().filter(|(_, silence, _)| *silence < FORGOTTEN).filter_map(|(name, silence, record)| {
                Some(Listed {
                    controller: self.store.decode(&record).ok()?,
                    alive: silence < length,
                    is_leader: name == holder && left > 0,
                })
            });
        Ok(Roll {
            term,
            is_own: taken.is_some(),
            left: Duration::from_millis(left.max(0).unsigned_abs()),
            controllers: listed.collect(),
            admin_id: self.store.admin_id_on(database).await?,
            authorities: self.store.authorities_on(database).await?,
        })
    }

    /// Gives the new term, unless another controller was quicker.
    async fn take(&mut self, database: &mut AnyConnection, term: i64, holder: &str) -> anyhow::Result<Option<i64>> {
        // One that is frozen or cut off in the middle of a transaction would keep its locks for hours.
        let end = "SELECT COUNT(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE application_name = $1 AND $1 <> '' AND datname = current_database() AND pid <> pg_backend_pid()";
        query(end)
            .bind(holder)
            .execute(&mut *database)
            .await
            .context("cannot end the last holder's sessions; all controllers must be one database user")?;
        let take = concat!(
            "UPDATE lease SET term = term + 1, holder = $2, expires_at = ",
            now!(),
            " + $1 WHERE term = $3 AND (holder = $2 OR expires_at <= ",
            now!(),
            ") RETURNING term"
        );
        let taken = query_scalar(take)
            .bind(LEASE.as_millis() as i64)
            .bind(&self.holder)
            .bind(term)
            .fetch_optional(&mut *database)
            .await?;
        if taken.is_some() {
            query(concat!("DELETE FROM controllers WHERE seen_at < ", now!(), " - $1"))
                .bind(FORGOTTEN)
                .execute(&mut *database)
                .await?;
        }
        Ok(taken)
    }
}

/// Fails if a controller is running. None can take the lease until the transaction has ended.
pub(super) async fn require_unused(transaction: &mut AnyConnection) -> anyhow::Result<()> {
    query("SELECT term FROM lease FOR UPDATE").execute(&mut *transaction).await?;
    let count = concat!("SELECT COUNT(*) FROM controllers WHERE seen_at > ", now!(), " - $1");
    let running: i64 = query_scalar(count).bind(LEASE.as_millis() as i64).fetch_one(transaction).await?;
    anyhow::ensure!(running == 0, "the database is in use; stop every controller first");
    Ok(())
}
