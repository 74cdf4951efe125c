//! One try at a `tcp` or `http` check.

use std::time::Duration;

use anyhow::{Context, ensure};
use stoker_model::step::{Probe, Step};

/// A try gets at least this long, whatever the check's `timeout`.
pub const SHORTEST_TRY: Duration = Duration::from_secs(5);

/// How long a try at the step's check may take after the deployment: as long as one that passed the deployment.
pub fn time_limit(step: &Step) -> Duration {
    step.check.as_ref().map_or(Duration::ZERO, |check| check.timeout.max(SHORTEST_TRY))
}

pub async fn tcp(address: &str, limit: Duration) -> anyhow::Result<()> {
    let connected = tokio::time::timeout(limit, tokio::net::TcpStream::connect(address)).await;
    let connected = connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
    connected.map(drop).with_context(|| format!("cannot connect to {address}"))
}

pub async fn http(url: &str, limit: Duration) -> anyhow::Result<()> {
    // Neither a proxy nor a redirect: the check is about the service at this URL.
    let client = stoker_io::http::client(limit).proxy(None).max_redirects(0).build().new_agent();
    let request = client.get(url);
    let answer = tokio::task::spawn_blocking(move || request.call().map(|response| response.status())).await?;
    let status = answer.with_context(|| format!("no answer from {url}"))?;
    ensure!(status.is_success() || status.is_redirection(), "{url} answered {status}");
    Ok(())
}

/// Tries a `tcp` or `http` check. Any other passes.
pub async fn network(step: &Step, limit: Duration) -> anyhow::Result<()> {
    match step.check.as_ref().map(|check| &check.probe) {
        Some(Probe::Tcp(address)) => tcp(address, limit).await,
        Some(Probe::Http(url)) => http(url, limit).await,
        Some(Probe::Run(_) | Probe::Unknown) | None => Ok(()),
    }
}
