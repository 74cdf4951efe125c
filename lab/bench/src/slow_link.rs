//! A relay that puts a delay between the nodes and whatever manages them, and counts bytes. It adds no loss, and no
//! limit to the rate.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use lab::cluster::Cluster;
use lab::site::Site;

pub const ROUND_TRIP: Duration = Duration::from_millis(50);

/// The operator's address, which the nodes can reach too.
pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const PORT: u16 = 7470;

pub struct SlowLink {
    site: String,
    nodes: Arc<Leg>,
    /// From the operator to the controller. It never has a delay.
    operator: Arc<Leg>,
}

#[derive(Default)]
struct Leg {
    is_slow: AtomicBool,
    /// In both directions, with TLS and HTTP/2.
    bytes: AtomicU64,
}

impl SlowLink {
    /// The nodes that enrol afterwards dial the relay. It has no delay yet.
    pub fn insert(cluster: &Cluster) -> anyhow::Result<Self> {
        let link = Self { site: cluster.site.name().into(), nodes: Arc::default(), operator: Arc::default() };
        link.relay(format!("{HUB}:{PORT}"), format!("{}:{PORT}", cluster.controller.address))?;
        cluster.serve_with(&format!("--advertise {HUB}:{PORT}"))?;
        Ok(link)
    }

    /// Listens in the operator's network.
    pub fn relay(&self, from: String, to: String) -> anyhow::Result<()> {
        let site = Site::named(&self.site);
        let nodes = self.nodes.clone();
        let operator = self.operator.clone();
        let (bound, is_bound) = mpsc::channel();
        thread::spawn(move || {
            site.enter()?;
            let listener = TcpListener::bind(from)?;
            bound.send(())?;
            for caller in listener.incoming() {
                let caller = caller?;
                let leg = if caller.peer_addr()?.ip() == HUB { &operator } else { &nodes };
                let Ok(callee) = TcpStream::connect(&to) else { continue };
                pass(caller.try_clone()?, callee.try_clone()?, leg.clone())?;
                pass(callee, caller, leg.clone())?;
            }
            anyhow::Ok(())
        });
        Ok(is_bound.recv()?)
    }

    pub fn set_slow(&self, is_slow: bool) {
        self.nodes.is_slow.store(is_slow, Ordering::Relaxed);
    }

    /// The operator's and the nodes' bytes, since the last call.
    pub fn take_bytes(&self) -> [u64; 2] {
        [&self.operator, &self.nodes].map(|leg| leg.bytes.swap(0, Ordering::Relaxed))
    }
}

/// One direction of a connection.
fn pass(mut from: TcpStream, mut to: TcpStream, leg: Arc<Leg>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sent, on_the_way) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            leg.bytes.fetch_add(length as u64, Ordering::Relaxed);
            let delay = if leg.is_slow.load(Ordering::Relaxed) { ROUND_TRIP / 2 } else { Duration::ZERO };
            if sent.send((Instant::now() + delay, buffer[..length].to_vec())).is_err() {
                break;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in on_the_way {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)?;
        }
        to.shutdown(Shutdown::Write)
    });
    Ok(())
}
