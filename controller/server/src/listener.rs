//! Accepts connections, and bounds those of unauthenticated clients: callers who have not, or not yet, shown a valid certificate.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use parking_lot::{Mutex, MutexGuard};
use rustls::ServerConfig;
use stoker_pki::Caller;
use time::OffsetDateTime;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::time::Sleep;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::Connected;

const HANDSHAKE: Duration = Duration::from_secs(10);

/// How long a connection without a certificate may last: enough to download a package over a slow line.
const UNAUTHENTICATED_LIFETIME: Duration = Duration::from_secs(10 * 60);

const MAX_FROM_ONE_ADDRESS: usize = 256;
const MAX_UNAUTHENTICATED: usize = 8192;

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
pub fn incoming(listener: TcpListener, config: ServerConfig) -> ReceiverStream<io::Result<Connection>> {
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let unauthenticated = Arc::new(Unauthenticated::default());
    let (accepted, incoming) = mpsc::channel(64);
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((stream, address)) => {
                    let Some(permit) = unauthenticated.enter(origin(address.ip())) else { continue };
                    let acceptor = acceptor.clone();
                    let accepted = accepted.clone();
                    tokio::spawn(async move {
                        match Connection::open(stream, &acceptor, permit).await {
                            Ok(connection) => drop(accepted.send(Ok(connection)).await),
                            Err(error) => tracing::debug!("no handshake with {address}: {error}"),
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
    ReceiverStream::new(incoming)
}

/// What limits count by. One machine may have a whole /64.
pub fn origin(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[derive(Default)]
struct Unauthenticated(Mutex<Counts>);

#[derive(Default)]
struct Counts {
    all: usize,
    by_origin: HashMap<IpAddr, usize>,
    /// The last caller was turned away, and the log has said so.
    refusing: bool,
}

/// Counts an unauthenticated client's connection while it lives.
struct Permit(Arc<Unauthenticated>, IpAddr);

impl Unauthenticated {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock()
    }

    fn enter(self: &Arc<Self>, origin: IpAddr) -> Option<Permit> {
        let mut counts = self.counts();
        let all = counts.all;
        let own = counts.by_origin.get(&origin).copied().unwrap_or(0);
        let full = all >= MAX_UNAUTHENTICATED || own >= MAX_FROM_ONE_ADDRESS;
        if !std::mem::replace(&mut counts.refusing, full) && full {
            tracing::warn!(
                "turning {origin} away: {own} of its connections, and {all} in all, have shown no certificate"
            );
        }
        (!full).then(|| {
            counts.all += 1;
            counts.by_origin.insert(origin, own + 1);
            Permit(self.clone(), origin)
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut counts = self.0.counts();
        counts.all -= 1;
        if let Some(own) = counts.by_origin.remove(&self.1).filter(|own| *own > 1) {
            counts.by_origin.insert(self.1, own - 1);
        }
    }
}

/// Who is at the other end of a connection.
pub struct Peer {
    pub address: IpAddr,
    pub caller: Option<Caller>,
    pub since: OffsetDateTime,
    /// When bytes last came.
    heard: Mutex<Instant>,
}

impl Peer {
    pub fn new(address: IpAddr, caller: Option<Caller>, since: OffsetDateTime) -> Self {
        Self { address, caller, since, heard: Mutex::new(Instant::now()) }
    }

    pub fn silence(&self) -> Duration {
        self.heard.lock().elapsed()
    }
}

pub struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Arc<Peer>,
    /// With the end of its stay.
    unauthenticated: Option<(Permit, Pin<Box<Sleep>>)>,
}

impl Connection {
    async fn open(stream: TcpStream, acceptor: &TlsAcceptor, permit: Permit) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let address = stream.peer_addr()?.ip().to_canonical();
        let stream = tokio::time::timeout(HANDSHAKE, acceptor.accept(stream)).await??;
        let caller = stream.get_ref().1.peer_certificates().and_then(|chain| Caller::of(chain.first()?));
        let peer = Arc::new(Peer::new(address, caller, OffsetDateTime::now_utc()));
        let unauthenticated = peer
            .caller
            .as_ref()
            .is_none_or(|caller| caller.expires < peer.since)
            .then(|| (permit, Box::pin(tokio::time::sleep(UNAUTHENTICATED_LIFETIME))));
        Ok(Self { stream, peer, unauthenticated })
    }

    /// The stream, unless it is an unauthenticated client's whose time is up.
    fn stream(&mut self, context: &mut Context) -> io::Result<Pin<&mut TlsStream<TcpStream>>> {
        let over = self.unauthenticated.as_mut().is_some_and(|(_, stay)| stay.as_mut().poll(context).is_ready());
        if over { Err(io::ErrorKind::TimedOut.into()) } else { Ok(Pin::new(&mut self.stream)) }
    }
}

impl Connected for Connection {
    type ConnectInfo = Arc<Peer>;

    fn connect_info(&self) -> Arc<Peer> {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = self.stream(context)?.poll_read(context, buffer);
        if buffer.filled().len() > before {
            *self.peer.heard.lock() = Instant::now();
        }
        read
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unauthenticated_clients_are_bounded_by_origin_and_in_all_until_they_go() {
        let unauthenticated = Arc::new(Unauthenticated::default());
        let enter = |address: String| unauthenticated.enter(origin(address.parse().unwrap()));
        let one_network: Vec<_> = (0..1000).filter_map(|host| enter(format!("2001:db8::{host}"))).collect();
        let many: Vec<_> = (0..20_000).filter_map(|host| enter(format!("::ffff:192.0.2.{}", host % 200))).collect();
        assert_eq!((one_network.len(), many.len()), (MAX_FROM_ONE_ADDRESS, MAX_UNAUTHENTICATED - MAX_FROM_ONE_ADDRESS));
        drop((one_network, many));
        assert!(unauthenticated.counts().by_origin.is_empty() && enter("2001:db8::1".into()).is_some());
    }
}
