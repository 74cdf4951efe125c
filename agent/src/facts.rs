//! What the node reports about itself.

use std::net::{IpAddr, ToSocketAddrs, UdpSocket};

use anyhow::Context;
use etc_os_release::OsRelease;
use nix::net::if_::InterfaceFlags;
use stoker_proto::Facts;

use crate::packages::Manager;

/// Gathers the facts. Without a `chosen` address, the node's is the one that leads to `controller`.
pub fn gather(chosen: Option<IpAddr>, controller: &str) -> anyhow::Result<Facts> {
    let addresses = addresses().context("cannot list the network interfaces")?;
    let routed = || address_towards(controller).filter(|address| !address.is_loopback());
    let address = chosen.or_else(routed).or(addresses.first().copied());
    let release = OsRelease::open().ok();
    Ok(Facts {
        address: address.unwrap_or(IpAddr::from([127, 0, 0, 1])).to_string(),
        addresses: addresses.iter().map(IpAddr::to_string).collect(),
        hostname: hostname()?,
        os: release.as_ref().map_or("linux", OsRelease::id).into(),
        os_version: release.as_ref().and_then(OsRelease::version_id).unwrap_or_default().into(),
        architecture: architecture()?,
        cpus: std::thread::available_parallelism()?.get().try_into()?,
        memory: nix::sys::sysinfo::sysinfo()?.ram_total(),
        boot_id: boot()?,
        machine: machine(),
        package_manager: Manager::of_this_node().map(Manager::name).unwrap_or_default().into(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        abilities: stoker_proto::ABILITIES.map(Into::into).into(),
    })
}

pub fn boot() -> anyhow::Result<String> {
    Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot's id")?.trim().into())
}

/// A copy of the state folder meets another machine id, and a copy of a whole disk other hardware.
pub fn machine() -> String {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default().trim().to_lowercase();
    // A container sees its host's hardware, and may move to another.
    let hardware =
        if read("/run/systemd/container").is_empty() { read("/sys/class/dmi/id/product_uuid") } else { String::new() };
    // Kernels disagree on the byte order of the first three groups.
    crate::digest::of(format!("{} {}", read("/etc/machine-id"), hardware.splitn(4, '-').last().unwrap_or_default()))
}

pub fn architecture() -> anyhow::Result<String> {
    Ok(nix::sys::utsname::uname()?.machine().to_string_lossy().into())
}

pub fn hostname() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into())
}

fn addresses() -> nix::Result<Vec<IpAddr>> {
    let mut addresses: Vec<IpAddr> = nix::ifaddrs::getifaddrs()?
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|interface| {
            let address = interface.address?;
            let v4 = address.as_sockaddr_in().map(|a| a.ip()).filter(|ip| !ip.is_link_local());
            let v6 = address.as_sockaddr_in6().map(|a| a.ip()).filter(|ip| !ip.is_unicast_link_local());
            v4.map(IpAddr::from).or(v6.map(IpAddr::from))
        })
        .filter(|address| !address.is_loopback())
        .collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

/// Asks the routing table: connecting a UDP socket sends nothing.
fn address_towards(controller: &str) -> Option<IpAddr> {
    controller.to_socket_addrs().ok()?.find_map(|remote| {
        let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(remote).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}
