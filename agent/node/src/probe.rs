//! One try at a `tcp` or `http` check.

use std::io::Read;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use stoker_model::step::{HttpProbe, Probe};

/// How much of an answer is searched for the check's `body`, in bytes.
const SEARCHED_BODY: u64 = 1 << 20;
/// A longer answer is not quoted. Part of it could be part of a secret, which masking would not know.
const QUOTED_BODY: usize = 200;

/// A check of another kind passes.
pub async fn network(probe: &Probe, limit: Duration) -> anyhow::Result<()> {
    match probe {
        Probe::Tcp(address) => tcp(address, limit).await,
        Probe::Http(probe) => {
            let probe = probe.clone();
            tokio::task::spawn_blocking(move || http(&probe, limit)).await?
        }
        Probe::Run(_) | Probe::Unknown => Ok(()),
    }
}

async fn tcp(address: &str, limit: Duration) -> anyhow::Result<()> {
    let connected = tokio::time::timeout(limit, tokio::net::TcpStream::connect(address)).await;
    let connected = connected.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
    connected.map(drop).with_context(|| format!("cannot connect to {address}"))
}

fn http(HttpProbe { url, statuses, body }: &HttpProbe, limit: Duration) -> anyhow::Result<()> {
    // Neither a proxy nor a redirect: the check is about the service at this URL.
    let client = stoker_io::http::client(limit).proxy(None).max_redirects(0).build().new_agent();
    let response = client.get(url).call().with_context(|| format!("no answer from {url}"))?;
    let status = response.status();
    if statuses.is_empty() {
        ensure!(status.is_success() || status.is_redirection(), "{url} answered {status}");
    } else if !statuses.contains(&status.as_u16().into()) {
        let expected: Vec<_> = statuses.iter().map(u32::to_string).collect();
        bail!("{url} answered {status}, and not {}", expected.join(" or "));
    }
    if body.is_empty() {
        return Ok(());
    }
    let mut bytes = Vec::new();
    let read = response.into_body().into_reader().take(SEARCHED_BODY).read_to_end(&mut bytes);
    let answer = String::from_utf8_lossy(&bytes);
    if answer.contains(body) {
        return Ok(());
    }
    read.with_context(|| format!("the answer from {url} broke off"))?;
    let quoted = if answer.len() <= QUOTED_BODY { format!("; it is `{}`", answer.trim()) } else { String::new() };
    bail!("the answer from {url} does not contain `{body}`{quoted}")
}
