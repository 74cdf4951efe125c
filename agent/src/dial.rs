//! Opens a connection to the controller.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures_util::TryFutureExt;
use rustls::CertificateError;
use stoker_io::dial;
use stoker_io::proxy::Proxy;
use stoker_model::timeouts;
use stoker_node::facts::AddressSource;
use stoker_node::state::StateDir;
use stoker_proto::SERVER_NAME;
use stoker_proto::agent_client::AgentClient;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Error, Identity as Credentials};

use crate::identity::Identity;
use crate::proxy_file;

const CONNECT: Duration = Duration::from_secs(10);

/// How many bytes of a file may be on their way. That is 640 MB/s over a round trip of 50 ms.
const WINDOW: u32 = 32 << 20;

pub fn tls() -> ClientTlsConfig {
    ClientTlsConfig::new().domain_name(SERVER_NAME).timeout(CONNECT)
}

/// A connection to one of the controller's addresses.
pub struct Reached {
    pub channel: Channel,
    pub address: String,
    /// What the node's own socket is connected to: that address, or the proxy's.
    next_hop: String,
}

impl Reached {
    /// `chosen` is the address that was given to `join`.
    pub async fn address_source(&self, chosen: Option<IpAddr>) -> anyhow::Result<AddressSource> {
        AddressSource::new(chosen, &self.next_hop).await
    }
}

/// Connects with the node's certificate.
pub async fn as_node(state: &StateDir, identity: &Identity) -> anyhow::Result<Reached> {
    let key = identity.key(state)?;
    let tls = tls()
        .ca_certificate(Certificate::from_pem(&identity.authority))
        .identity(Credentials::from_pem(&identity.certificate, key));
    first(&identity.controllers, proxy_file::configured(state)?.as_ref(), |endpoint| endpoint.tls_config(tls.clone()))
        .await
}

/// Opens a new connection as the node, and makes one call on it.
pub async fn ping(state: &StateDir) -> anyhow::Result<()> {
    let identity = Identity::load(state)?.context("not enrolled")?;
    let channel = as_node(state, &identity).await?.channel;
    AgentClient::new(channel).ping(stoker_proto::Nothing {}).await?;
    Ok(())
}

/// Connects to the first address that completes a handshake.
pub async fn first(
    addresses: &[String],
    proxy: Option<&Proxy>,
    secure: impl Fn(Endpoint) -> Result<Endpoint, Error>,
) -> anyhow::Result<Reached> {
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
        anyhow::Ok(match proxy {
            Some(proxy) => secure(endpoint)?.connect_with_connector(proxy.connector()).await?,
            None => secure(endpoint)?.connect().await?,
        })
    };
    let explain = |error| proxy.map_or(cause(&error), |proxy| proxy.explain(&cause(&error)));
    let (position, channel) = dial::first(addresses, |address| connect(address).map_err(explain)).await?;
    let address = addresses[position].clone();
    Ok(Reached { channel, next_hop: proxy.map_or(address.as_str(), Proxy::address).into(), address })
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
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "this node does not know its certificate's authority; if the node's own has been retired, run `stoker-agent join TOKEN --new-authority`".into()
        }
        _ => root.to_string(),
    }
}
