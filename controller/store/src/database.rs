//! The two kinds of database, and all in which reaching them differs.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AnyPool, AssertSqlSafe, ConnectOptions, raw_sql};
use url::{Host, Url};

use super::database_tls::{self, Location};

/// The size that SQLite's write-ahead log goes back to, in bytes.
const LOG_LIMIT: u64 = 32 << 20;

/// How long connecting to PostgreSQL, or waiting for a free connection, may take.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Database {
    File(PathBuf),
    Server(Server),
}

/// A PostgreSQL database's URL. It is shown without its password.
#[derive(Clone)]
pub struct Server(Url);

impl Server {
    /// Unless the URL says otherwise, a server on another machine must show a certificate for its name.
    pub fn new(text: &str, password: Option<&str>) -> Result<Self, String> {
        let usage = "expected postgres://USER@HOST[:PORT]/DATABASE";
        let mut url = Url::parse(text.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "postgres" | "postgresql"))
            .ok_or(usage)?;
        let location = locate(&url);
        database_tls::settle(&mut url, location)?;
        url.query_pairs_mut().extend_pairs(password.map(|password| ("password", password)));
        sqlx::postgres::PgConnectOptions::from_url(&url).map_err(|error| error.to_string())?;
        Ok(Self(url))
    }
}

/// Where the server is. If the URL and the environment name several places, the farthest counts.
fn locate(url: &Url) -> Location {
    let given = |wanted: &str| -> Vec<String> {
        url.query_pairs().filter(|(name, _)| name == wanted).map(|(_, value)| value.into_owned()).collect()
    };
    let mut hosts = given("hostaddr");
    if hosts.is_empty() {
        hosts.extend(std::env::var("PGHOSTADDR"));
    }
    if hosts.is_empty() {
        hosts = given("host");
    }
    if hosts.is_empty() {
        hosts.extend(url.host_str().map(Into::into).or_else(|| std::env::var("PGHOST").ok()));
    }
    let of_host = |host: &String| match Host::parse(host) {
        Ok(Host::Ipv4(address)) if address.is_loopback() => Location::Loopback,
        Ok(Host::Ipv6(address)) if address.is_loopback() => Location::Loopback,
        _ if host == "localhost" => Location::Loopback,
        _ if host.starts_with('/') || host.to_uppercase().starts_with("%2F") => Location::Socket,
        _ => Location::OtherMachine,
    };
    hosts.iter().map(of_host).max().unwrap_or(Location::Socket)
}

impl std::fmt::Display for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Server(Server(url)) => {
                write!(f, "postgres://{}", &url[url::Position::BeforeHost..url::Position::AfterPath])
            }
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

impl Server {
    /// Its sessions have the `holder`'s name, by which a successor ends them.
    pub(super) fn options(&self, holder: &str) -> sqlx::Result<AnyConnectOptions> {
        sqlx::any::install_default_drivers();
        let mut url = self.0.clone();
        url.query_pairs_mut().append_pair("application_name", holder);
        Ok(AnyConnectOptions::from_url(&url)?.disable_statement_logging())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_machine_is_verified_by_default_and_no_password_is_shown() {
        let verifies = |url: &str| Server::new(url, None).unwrap().0.as_str().contains("sslmode=verify-full");
        let remote = ["postgres://u@db/s", "postgresql://u@192.0.2.1:1/s", "postgres://localhost/s?host=db"];
        let local = [
            "postgres://u@localhost/s",
            "postgres://[::1]/s",
            "postgres:///s?host=/run/postgresql",
            "postgres://db/s?sslmode=require",
        ];
        assert_eq!((remote.map(verifies), local.map(verifies)), ([true; 3], [false; 4]));
        assert_eq!(
            Database::Server(Server::new("postgres://u:one@db:1/s", Some("two")).unwrap()).to_string(),
            "postgres://db:1/s"
        );
        assert!(
            ["mysql://db/s", "db/s", "postgres://db/s?sslmode=sure"].iter().all(|url| Server::new(url, None).is_err())
        );
    }
}
