//! Brings the demo's web page to the host's loopback address. The lab's network has no route to anywhere.

use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;
use std::{io, thread};

use crate::site::Site;

/// The page's port on the controller's own loopback address.
pub const WEB_PORT: u16 = 7471;

/// Passes connections on until the lab is removed.
pub fn run(listener: TcpListener, site: &Site) -> anyhow::Result<()> {
    site.enter_machine("controller")?;
    thread::spawn(move || listener.incoming().flatten().for_each(|outer| drop(thread::spawn(|| join(outer)))));
    while site.folder().exists() {
        thread::sleep(Duration::from_millis(200));
    }
    Ok(())
}

fn join(outer: TcpStream) -> io::Result<()> {
    let inner = TcpStream::connect((Ipv4Addr::LOCALHOST, WEB_PORT))?;
    let pass = |mut from: &TcpStream, mut to: &TcpStream| (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write));
    thread::scope(|scope| drop((scope.spawn(|| pass(&outer, &inner)), pass(&inner, &outer))));
    Ok(())
}
