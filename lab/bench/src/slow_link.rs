//! A relay that puts a delay between the nodes and the controller. It adds no loss, and no limit to the rate.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use lab::cluster::Cluster;
use lab::site::Site;

pub const ROUND_TRIP: Duration = Duration::from_millis(50);

/// That of the operator, whose own connection has no delay.
const HUB: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const PORT: u16 = 7470;

pub struct SlowLink {
    is_slow: Arc<AtomicBool>,
}

impl SlowLink {
    /// The nodes that enrol afterwards dial the relay. It has no delay yet.
    pub fn insert(cluster: &Cluster) -> anyhow::Result<Self> {
        let is_slow = Arc::<AtomicBool>::default();
        let site = Site::named(cluster.site.name());
        let controller = format!("{}:{PORT}", cluster.controller.address);
        let (bound, is_bound) = mpsc::channel();
        let switch = is_slow.clone();
        thread::spawn(move || {
            site.enter()?;
            let listener = TcpListener::bind((HUB, PORT))?;
            bound.send(())?;
            for caller in listener.incoming() {
                let caller = caller?;
                let switch = if caller.peer_addr()?.ip() == HUB { Arc::default() } else { switch.clone() };
                let Ok(callee) = TcpStream::connect(&controller) else { continue };
                pass(caller.try_clone()?, callee.try_clone()?, switch.clone())?;
                pass(callee, caller, switch)?;
            }
            anyhow::Ok(())
        });
        is_bound.recv()?;
        cluster.serve_with(&format!("--advertise {HUB}:{PORT}"))?;
        Ok(Self { is_slow })
    }

    pub fn set_slow(&self, is_slow: bool) {
        self.is_slow.store(is_slow, Ordering::Relaxed);
    }
}

/// One direction of a connection.
fn pass(mut from: TcpStream, mut to: TcpStream, is_slow: Arc<AtomicBool>) -> io::Result<()> {
    to.set_nodelay(true)?;
    let (sent, on_the_way) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let delay = if is_slow.load(Ordering::Relaxed) { ROUND_TRIP / 2 } else { Duration::ZERO };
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
