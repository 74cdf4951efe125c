//! One try at a `tcp` or `http` check.

use std::time::Duration;

use anyhow::{Context, ensure};
use stoker_proto::Step;
use stoker_proto::check::Probe;
use ureq::tls::{RootCerts, TlsConfig};

/// How long one try may take.
pub const PATIENCE: Duration = Duration::from_secs(5);

pub async fn tcp(address: &str) -> anyhow::Result<()> {
    let connected = tokio::time::timeout(PATIENCE, tokio::net::TcpStream::connect(address)).await;
    let connected = connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
    connected.map(drop).with_context(|| format!("cannot connect to {address}"))
}

pub async fn http(url: &str) -> anyhow::Result<()> {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .build();
    // Neither a proxy nor a redirect: the check is about the service at this URL.
    let client = ureq::Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(PATIENCE))
        .tls_config(tls)
        .build()
        .new_agent();
    let request = client.get(url);
    let answer = tokio::task::spawn_blocking(move || request.call().map(|response| response.status())).await?;
    let status = answer.with_context(|| format!("no answer from {url}"))?;
    ensure!(status.is_success() || status.is_redirection(), "{url} answered {status}");
    Ok(())
}

/// Tries a `tcp` or `http` check. Any other passes.
pub async fn network(step: &Step) -> anyhow::Result<()> {
    match step.check.as_ref().and_then(|check| check.probe.as_ref()) {
        Some(Probe::Tcp(address)) => tcp(address).await,
        Some(Probe::Http(url)) => http(url).await,
        Some(Probe::Run(_)) | None => Ok(()),
    }
}
