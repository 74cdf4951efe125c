//! A channel to whichever of some addresses answers first. It picks anew whenever its connection breaks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use stoker_proto::SERVER_NAME;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};

use crate::config::ClientConfig;

const CONNECT: Duration = Duration::from_secs(5);

/// The head start of each address over the next, unless it fails sooner.
const STAGGER: Duration = Duration::from_millis(250);

/// A silent connection is pinged after the first, and given up if the answer takes the second.
const PING: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(15));

/// Streams have this much on their way each, in bytes. Together they have no bound, so a slow one holds up no other.
const WINDOW: u32 = 2 << 20;

pub async fn channel(config: &ClientConfig) -> anyhow::Result<Channel> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(config.authority.as_bytes())?)?;
    let (certificate, key) = (
        CertificateDer::from_pem_slice(config.certificate.as_bytes())?,
        PrivateKeyDer::from_pem_slice(config.key.as_bytes())?,
    );
    let mut tls = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate], key)?;
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let (tls, addresses) = (TlsConnector::from(Arc::new(tls)), config.addresses.clone());
    let connector = tower::service_fn(move |_| {
        let (tls, addresses) = (tls.clone(), addresses.clone());
        async move { first(&addresses, &tls).await.map(TokioIo::new) }
    });
    // `http`, since the connector has done the TLS.
    let endpoint = Endpoint::from_shared(format!("http://{SERVER_NAME}"))?
        .http2_keep_alive_interval(PING.0)
        .keep_alive_timeout(PING.1)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(i32::MAX as u32);
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()))
}

async fn first(addresses: &[String], tls: &TlsConnector) -> anyhow::Result<TlsStream<TcpStream>> {
    let (mut untried, mut tries, mut failures) = (addresses.iter(), FuturesUnordered::new(), Vec::new());
    loop {
        tries.extend(
            untried
                .next()
                .map(|address| async move { (address, tokio::time::timeout(CONNECT, connect(address, tls)).await) }),
        );
        match tokio::time::timeout(STAGGER, tries.next()).await {
            Err(_) => {}
            Ok(None) => bail!("cannot reach the controller at {}", failures.join("; ")),
            Ok(Some((_, Ok(Ok(stream))))) => return Ok(stream),
            Ok(Some((address, Ok(Err(error))))) => failures.push(format!("{address}: {error}")),
            Ok(Some((address, Err(_)))) => failures.push(format!("{address}: it does not answer")),
        }
    }
}

async fn connect(address: &str, tls: &TlsConnector) -> anyhow::Result<TlsStream<TcpStream>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(tls.connect(SERVER_NAME.try_into()?, stream).await?)
}
