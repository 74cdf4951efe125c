//! Accepts connections with TLS 1.3, and tells each service who is calling.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rcgen::KeyPair;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use stoker_proto::SERVER_NAME;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Status};

use super::authority::{Authority, Caller, Role};

const HANDSHAKE: Duration = Duration::from_secs(10);

/// Listens on the first address that the machine has.
pub fn bind(addresses: &[SocketAddr]) -> anyhow::Result<TcpListener> {
    let listen = |address: &SocketAddr| {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(*address)?;
        // A whole fleet dials at once after a restart.
        socket.listen(4096)
    };
    let mut outcome = Err(anyhow::anyhow!("there is no address to listen on"));
    for address in addresses {
        outcome = outcome.or_else(|_| listen(address).with_context(|| format!("cannot listen on {address}")));
    }
    outcome
}

/// The connections whose handshake succeeded. Each has its own task, so a slow one holds up no other.
pub fn incoming(
    listener: TcpListener,
    authority: &Authority,
    addresses: &[String],
) -> anyhow::Result<ReceiverStream<std::io::Result<TlsStream<TcpStream>>>> {
    let acceptor = TlsAcceptor::from(Arc::new(config(authority, addresses)?));
    let (accepted, incoming) = mpsc::channel(64);
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let (acceptor, accepted) = (acceptor.clone(), accepted.clone());
                    tokio::spawn(async move {
                        let handshake = async {
                            stream.set_nodelay(true)?;
                            tokio::time::timeout(HANDSHAKE, acceptor.accept(stream)).await?
                        };
                        match handshake.await {
                            Ok(stream) => drop(accepted.send(Ok(stream)).await),
                            Err(error) => tracing::debug!("no handshake with {peer}: {error}"),
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    Ok(ReceiverStream::new(incoming))
}

fn config(authority: &Authority, addresses: &[String]) -> anyhow::Result<ServerConfig> {
    // Stoker's own clients expect the fixed name. The others are for any other gRPC client.
    let hosts = addresses.iter().filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
    let names = [SERVER_NAME, "localhost", "127.0.0.1"].into_iter().chain(hosts).map(Into::into).collect();
    let key = KeyPair::generate()?;
    // The authority's certificate goes along, for a joining agent to hold against its pin.
    let chain = vec![authority.certify_server(names, &key)?, authority.certificate.clone()];

    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(authority.certificate.clone())?;
    // Enrolment takes a caller without a certificate. The other services turn one away, in `only`.
    let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
        .allow_unauthenticated()
        .build()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key.into())?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

/// Guards a whole service, so that a new method is closed from the start.
pub fn only(role: Role) -> impl FnMut(Request<()>) -> Result<Request<()>, Status> + Clone {
    move |mut request| {
        let caller = request.peer_certs().and_then(|chain| Caller::of(chain.first()?));
        let caller =
            caller.ok_or_else(|| Status::unauthenticated("this call needs a certificate from this controller"))?;
        if caller.role != role {
            return Err(Status::permission_denied(format!(
                "this call is for {}s, and the certificate is the {} {}'s",
                role.word(),
                caller.role.word(),
                caller.name
            )));
        }
        request.extensions_mut().insert(caller);
        Ok(request)
    }
}

/// The caller that [`only`] let in.
pub fn caller<T>(request: &Request<T>) -> Result<Caller, Status> {
    request.extensions().get::<Caller>().cloned().ok_or_else(|| Status::unauthenticated("the caller is not known"))
}
