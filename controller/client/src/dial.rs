//! A channel to whichever of some addresses answers first. It picks anew whenever its connection breaks.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use stoker_proto::SERVER_NAME;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use crate::config::ClientConfig;

const CONNECT: Duration = Duration::from_secs(5);

/// A silent connection is pinged this often.
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// Streams have this much on their way each, in bytes. Together they have no bound, so a slow one holds up no other.
const WINDOW: u32 = 2 << 20;

/// Marks the refusal of a controller that has done nothing about the call, where another may.
pub const UNTRIED: &str = "stoker-untried";

/// The one call whose request may not fit in memory.
const UPLOAD: &str = "/stoker.v1.Operator/Upload";

pub type Failover = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

/// With the one that was last reached first.
type Addresses = Arc<Mutex<Vec<String>>>;

/// What the connections of one client share.
#[derive(Clone)]
struct Dialler {
    tls: TlsConnector,
    addresses: Addresses,
    /// The authorities that the last controller has shown beside its own certificate.
    shown: Arc<Mutex<Vec<CertificateDer<'static>>>>,
}

impl Dialler {
    fn new(config: &ClientConfig) -> anyhow::Result<Self> {
        Ok(Self { tls: tls(config)?, addresses: Arc::new(config.addresses.clone().into()), shown: Arc::default() })
    }
}

pub struct Dialled {
    pub channel: Failover,
    pub authority_change: AuthorityChange,
}

/// How the controller's authorities differ from those of the configuration, as after a rotation.
#[derive(Clone, Copy, PartialEq)]
pub enum AuthorityChange {
    None,
    OldOneRetired,
    NewOne,
}

pub async fn channel(config: &ClientConfig) -> anyhow::Result<Channel> {
    open(Dialler::new(config)?).await
}

/// It also moves on from a controller that answers and cannot serve, and takes the call to the next.
pub async fn failover(config: &ClientConfig) -> anyhow::Result<Dialled> {
    let dialler = Dialler::new(config)?;
    let current = Arc::new(Mutex::new(open(dialler.clone()).await?));
    let shown = dialler.shown.lock().clone();
    let known = authorities(config)?;
    let authority_change = if shown.iter().any(|authority| !known.contains(authority)) {
        AuthorityChange::NewOne
    } else if shown != known {
        AuthorityChange::OldOneRetired
    } else {
        AuthorityChange::None
    };
    let call = move |request: Request<Body>| {
        let dialler = dialler.clone();
        let current = current.clone();
        async move {
            let (head, body) = request.into_parts();
            let (mut stream, whole) = if head.uri.path() == UPLOAD {
                (Some(body), None)
            } else {
                (None, Some(body.collect().await?.to_bytes()))
            };
            let mut tries = if whole.is_some() { dialler.addresses.lock().len() } else { 1 };
            loop {
                let channel = current.lock().clone();
                let body = stream.take().unwrap_or_else(|| Body::new(Full::new(whole.clone().unwrap_or_default())));
                let response = channel.oneshot(Request::from_parts(head.clone(), body)).await?;
                if !response.headers().contains_key(UNTRIED) {
                    return Ok(response);
                }
                dialler.addresses.lock().rotate_left(1);
                let Ok(next) = open(dialler.clone()).await else { return Ok(response) };
                *current.lock() = next;
                tries -= 1;
                if tries == 0 {
                    return Ok(response);
                }
            }
        }
    };
    Ok(Dialled { channel: Failover::new(tower::service_fn(call)), authority_change })
}

fn authorities(config: &ClientConfig) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    Ok(CertificateDer::pem_slice_iter(config.authority.as_bytes()).collect::<Result<_, _>>()?)
}

fn tls(config: &ClientConfig) -> anyhow::Result<TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    authorities(config)?.into_iter().try_for_each(|authority| roots.add(authority))?;
    let certificate = CertificateDer::from_pem_slice(config.certificate.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(config.key.as_bytes())?;
    let mut tls = rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(vec![certificate], key)?;
    tls.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(tls).into())
}

async fn open(dialler: Dialler) -> anyhow::Result<Channel> {
    let connector = tower::service_fn(move |_| {
        let Dialler { tls, addresses, shown } = dialler.clone();
        async move {
            let mut order = addresses.lock().clone();
            let (reached, stream) = stoker_io::dial::first(&order, |address| connect(address, &tls)).await?;
            order.rotate_left(reached);
            *addresses.lock() = order;
            *shown.lock() =
                stream.get_ref().1.peer_certificates().unwrap_or_default().iter().skip(1).cloned().collect();
            anyhow::Ok(TokioIo::new(stream))
        }
    });
    // `http`, since the connector has done the TLS.
    let endpoint = Endpoint::from_shared(format!("http://{SERVER_NAME}"))?
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(i32::MAX as u32);
    endpoint
        .connect_with_connector(connector)
        .await
        .map_err(|error| anyhow!("{}", anyhow::Error::from(error).root_cause()))
}

async fn connect(address: &str, tls: &TlsConnector) -> Result<TlsStream<TcpStream>, String> {
    let handshake = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        anyhow::Ok(tls.connect(SERVER_NAME.try_into()?, stream).await?)
    };
    match tokio::time::timeout(CONNECT, handshake).await {
        Ok(connected) => connected.map_err(explain),
        Err(_) => Err("it does not answer".into()),
    }
}

fn explain(error: anyhow::Error) -> String {
    match error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref()?.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
            "the operator file does not know its certificate's authority; the file is for another controller, or its authority has been retired".into()
        }
        _ => error.to_string(),
    }
}
