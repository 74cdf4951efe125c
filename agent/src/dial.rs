//! Opens a connection to the controller.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustls::CertificateError;
use stoker_node::state::StateDir;
use stoker_proto::SERVER_NAME;
use stoker_proto::agent_client::AgentClient;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Error, Identity as Credentials};

use crate::identity::Identity;

const CONNECT: Duration = Duration::from_secs(10);

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// A silent connection is pinged this often, and given up if the answer takes as long again.
const PING: Duration = Duration::from_secs(10);

pub fn tls() -> ClientTlsConfig {
    ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(CONNECT)
}

/// Connects with the node's certificate.
pub async fn as_node(state: &StateDir, identity: &Identity) -> anyhow::Result<(Channel, String)> {
    let key = std::fs::read(state.key()).with_context(|| format!("cannot read {}", state.key().display()))?;
    let tls = tls()
        .ca_certificate(Certificate::from_pem(&identity.authority))
        .identity(Credentials::from_pem(&identity.certificate, key));
    first(&identity.controllers, |endpoint| endpoint.tls_config(tls.clone())).await
}

/// Opens a new connection as the node, and makes one call on it.
pub async fn ping(state: &StateDir) -> anyhow::Result<()> {
    let identity = Identity::load(state)?.context("not enrolled")?;
    let (channel, _) = as_node(state, &identity).await?;
    AgentClient::new(channel).ping(stoker_proto::Nothing {}).await?;
    Ok(())
}

/// Connects to the first address that completes a handshake, and tells which that was.
pub async fn first(
    addresses: &[String],
    secure: impl Fn(Endpoint) -> Result<Endpoint, Error>,
) -> anyhow::Result<(Channel, String)> {
    let secure = &secure;
    let mut tries: FuturesUnordered<_> = (0..)
        .zip(addresses)
        .map(|(position, address)| async move {
            let connect = async {
                tokio::time::sleep(STAGGER * position).await;
                let endpoint = Endpoint::from_shared(format!("https://{address}"))?
                    .connect_timeout(CONNECT)
                    .http2_keep_alive_interval(PING)
                    .keep_alive_timeout(PING)
                    .keep_alive_while_idle(true);
                anyhow::Ok(secure(endpoint)?.connect().await?)
            };
            (address, connect.await)
        })
        .collect();
    let mut failures = Vec::new();
    while let Some((address, connected)) = tries.next().await {
        match connected {
            Ok(channel) => return Ok((channel, address.clone())),
            Err(error) => failures.push(format!("{address}: {}", cause(&error))),
        }
    }
    bail!("cannot reach the controller at {}", failures.join("; "))
}

/// A failed call's own words, without the code and the metadata that a status would print.
pub fn refused(status: tonic::Status) -> anyhow::Error {
    match std::iter::successors(std::error::Error::source(&status), |error| error.source()).last() {
        Some(root) => anyhow!("the connection failed: {root}"),
        None => anyhow!("{}", status.message()),
    }
}

fn cause(error: &anyhow::Error) -> String {
    let root = error.root_cause();
    let tls = root.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
    let clock = |way| {
        format!("this machine's clock is {way} the controller's, so its certificate does not look valid; set the clock")
    };
    match tls {
        Some(rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext { .. })) => clock("far behind"),
        Some(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext { .. })) => clock("far ahead of"),
        _ => root.to_string(),
    }
}
