//! Opens a connection to the controller.

use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::TryFutureExt;
use rustls::CertificateError;
use stoker_io::dial;
use stoker_model::timeouts;
use stoker_node::state::StateDir;
use stoker_proto::SERVER_NAME;
use stoker_proto::agent_client::AgentClient;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Error, Identity as Credentials};

use crate::identity::Identity;

const CONNECT: Duration = Duration::from_secs(10);

/// How many bytes of a file may be on their way. That is 640 MB/s over a round trip of 50 ms.
const WINDOW: u32 = 32 << 20;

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
    let connect = async |address: &str| {
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?
            .connect_timeout(CONNECT)
            .http2_keep_alive_interval(timeouts::PING)
            .keep_alive_timeout(timeouts::PING)
            .keep_alive_while_idle(true)
            // With the default of 16 KiB, each chunk of a file would be split up and put together again.
            .max_frame_size(2 * stoker_patch::CHUNK as u32)
            .initial_stream_window_size(WINDOW)
            // So that a file that is not being read leaves room for the node's own stream.
            .initial_connection_window_size(2 * WINDOW);
        anyhow::Ok(secure(endpoint)?.connect().await?)
    };
    let (position, channel) = dial::first(addresses, |address| connect(address).map_err(|error| cause(&error))).await?;
    Ok((channel, addresses[position].clone()))
}

/// A failed call's own words, without the code and the metadata that a status would print.
pub fn refused(status: tonic::Status) -> anyhow::Error {
    anyhow!(dial::transport_failure(&status).unwrap_or_else(|| status.message().into()))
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
