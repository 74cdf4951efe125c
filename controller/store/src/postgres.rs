//! A PostgreSQL database's URL, and finding the primary among its hosts.

use std::time::Duration;

use anyhow::anyhow;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sqlx::any::AnyConnectOptions;
use sqlx::{AnyConnection, ConnectOptions, query_scalar};
use url::{Host, Position, Url};

use super::database_tls::{self, Location};
use super::error::{StoreError, cause};

/// How long a host has to say whether it is the primary. It is shorter than a lease.
const ANSWER_LIMIT: Duration = Duration::from_secs(8);

/// The head start of each host over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// libpq's way to ask for the primary. Stoker always does.
const WANTED_SESSION: &str = "target_session_attrs";

/// One URL for each host. It is shown without its password.
#[derive(Clone)]
pub struct Server(Vec<Url>);

/// A connection to the host that takes writes, with the way to make more.
pub(super) struct Primary {
    pub options: AnyConnectOptions,
    pub connection: AnyConnection,
}

impl Server {
    /// Unless the URL says otherwise, a server on another machine must show a certificate for its name.
    pub fn new(text: &str, password: Option<&str>) -> Result<Self, String> {
        let usage = "expected postgres://USER@HOST[:PORT][,HOST[:PORT]...]/DATABASE";
        let of_host = |text: String| {
            let mut url =
                Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "postgres" | "postgresql")).ok_or(usage)?;
            drop_wanted_session(&mut url)?;
            if url.query_pairs().any(|(name, value)| matches!(&*name, "host" | "hostaddr") && value.contains(',')) {
                return Err(usage.into());
            }
            let location = locate(&url);
            database_tls::settle(&mut url, location)?;
            url.query_pairs_mut().extend_pairs(password.map(|password| ("password", password)));
            sqlx::postgres::PgConnectOptions::from_url(&url).map_err(|error| error.to_string())?;
            Ok(url)
        };
        split_hosts(text.trim()).ok_or(usage)?.into_iter().map(of_host).collect::<Result<_, String>>().map(Self)
    }

    /// The sessions have the `holder`'s name, by which a successor ends them.
    pub(super) async fn primary(&self, holder: &str) -> anyhow::Result<Primary> {
        let try_host = async |position: u32, url: &Url| {
            tokio::time::sleep(STAGGER * position).await;
            let answer = tokio::time::timeout(ANSWER_LIMIT, connect_if_primary(url.clone(), holder)).await;
            answer.unwrap_or_else(|_| Err(anyhow!("it does not answer").context(StoreError::Unreachable)))
        };
        let mut tries = FuturesUnordered::new();
        for (position, url) in (0..).zip(&self.0) {
            tries.push(async move { try_host(position, url).await.map_err(|error| (url, error)) });
        }
        let mut failures = Vec::new();
        while let Some(tried) = tries.next().await {
            match tried {
                Ok(primary) => return Ok(primary),
                Err(failure) => failures.push(failure),
            }
        }
        if failures.len() == 1 {
            return Err(failures.remove(0).1);
        }
        let causes = Vec::from_iter(failures.iter().map(|(url, error)| format!("{}: {}", host(url), cause(error))));
        let all = anyhow!(causes.join("; "));
        // Waiting may help as long as one of the hosts is only away, or may be promoted.
        let may_pass = failures.iter().any(|(_, error)| StoreError::of(error) == Some(StoreError::Unreachable));
        Err(if may_pass { all.context(StoreError::Unreachable) } else { all })
    }
}

async fn connect_if_primary(mut url: Url, holder: &str) -> anyhow::Result<Primary> {
    sqlx::any::install_default_drivers();
    url.query_pairs_mut().append_pair("application_name", holder);
    let options = AnyConnectOptions::from_url(&url)?.disable_statement_logging();
    let mut connection = options.connect().await?;
    let read_only: String =
        query_scalar("SELECT current_setting('transaction_read_only')").fetch_one(&mut connection).await?;
    if read_only == "on" {
        return Err(anyhow!("it only reads, as a standby does").context(StoreError::Unreachable));
    }
    Ok(Primary { options, connection })
}

/// The URL once for each of its hosts, which libpq takes with commas between.
fn split_hosts(text: &str) -> Option<Vec<String>> {
    let start = text.find("://")? + 3;
    let end = text[start..].find(['/', '?', '#']).map_or(text.len(), |length| start + length);
    let start = text[start..end].rfind('@').map_or(start, |at| start + at + 1);
    let hosts = Vec::from_iter(text[start..end].split(',').map(str::trim));
    let is_whole = hosts.len() == 1 || !hosts.contains(&"");
    is_whole.then(|| hosts.iter().map(|host| [&text[..start], host, &text[end..]].concat()).collect())
}

fn drop_wanted_session(url: &mut Url) -> Result<(), String> {
    let (wanted, others): (Vec<_>, Vec<_>) =
        url.query_pairs().into_owned().partition(|(name, _)| name == WANTED_SESSION);
    if wanted.iter().any(|(_, value)| !matches!(&**value, "any" | "primary" | "read-write")) {
        return Err(format!("a controller needs the primary, so leave out {WANTED_SESSION}"));
    }
    url.query_pairs_mut().clear().extend_pairs(others);
    Ok(())
}

fn host(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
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

impl std::fmt::Display for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hosts = Vec::from_iter(self.0.iter().map(host)).join(",");
        write!(f, "postgres://{hosts}{}", self.0.first().map_or("", Url::path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verified_hosts(url: &str) -> Vec<bool> {
        Server::new(url, None).unwrap().0.iter().map(|url| url.as_str().contains("sslmode=verify-full")).collect()
    }

    #[test]
    fn another_machine_is_verified_by_default() {
        for url in ["postgres://u@db/s", "postgresql://u@192.0.2.1:1/s", "postgres://localhost/s?host=db"] {
            assert_eq!(verified_hosts(url), [true], "{url}");
        }
        for url in [
            "postgres://u@localhost/s",
            "postgres://[::1]/s",
            "postgres:///s?host=/run/postgresql",
            "postgres://db/s?sslmode=require",
        ] {
            assert_eq!(verified_hosts(url), [false], "{url}");
        }
        assert_eq!(verified_hosts("postgres://u@localhost,db:1/s"), [false, true]);
    }

    #[test]
    fn every_host_is_shown_and_no_password() {
        let url = "postgres://u:o,n@e@db:1, [::1]:2,other/s?target_session_attrs=read-write";
        assert_eq!(Server::new(url, Some("two")).unwrap().to_string(), "postgres://db:1,[::1]:2,other/s");
    }

    #[test]
    fn a_url_that_would_not_work_is_refused() {
        let wrong = [
            "mysql://db/s",
            "db/s",
            "postgres://db/s?sslmode=sure",
            "postgres://a,/s",
            "postgres:///s?host=a,b",
            "postgres://a,b/s?target_session_attrs=standby",
        ];
        for url in wrong {
            assert!(Server::new(url, None).is_err(), "{url}");
        }
    }
}
