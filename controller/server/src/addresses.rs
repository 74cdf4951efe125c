//! Where the controller listens, and where it tells others to dial.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use nix::net::if_::InterfaceFlags;

/// What the operator chose, or else every address at which the listener can be reached.
pub fn to_advertise(bound: SocketAddr, chosen: &[(String, Option<u16>)]) -> nix::Result<Vec<String>> {
    if !chosen.is_empty() {
        return Ok(chosen.iter().map(|(host, port)| format!("{host}:{}", port.unwrap_or(bound.port()))).collect());
    }
    let mut found = if bound.ip().is_unspecified() { interface_addresses()? } else { Vec::new() };
    found.retain(|address| address.is_ipv4() || bound.is_ipv6());
    found.sort_by_key(IpAddr::is_ipv6);
    if found.is_empty() {
        found.push(local(bound));
    }
    Ok(found.into_iter().map(|address| SocketAddr::new(address, bound.port()).to_string()).collect())
}

/// The advertised addresses may lead through a balancer that this machine cannot use.
pub fn for_local_client(bound: SocketAddr, advertised: &[String]) -> Vec<String> {
    let local = SocketAddr::new(local(bound), bound.port()).to_string();
    [local.clone()].into_iter().chain(advertised.iter().filter(|address| **address != local).cloned()).collect()
}

fn local(bound: SocketAddr) -> IpAddr {
    if bound.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { bound.ip() }
}

fn interface_addresses() -> nix::Result<Vec<IpAddr>> {
    let up = nix::ifaddrs::getifaddrs()?.filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP));
    let addresses = up.filter_map(|interface| interface.address).filter_map(|address| {
        match (address.as_sockaddr_in(), address.as_sockaddr_in6()) {
            (Some(v4), _) if !v4.ip().is_link_local() => Some(IpAddr::from(v4.ip())),
            (_, Some(v6)) if !v6.ip().is_unicast_link_local() => Some(v6.ip().into()),
            _ => None,
        }
    });
    Ok(addresses.filter(|address| !address.is_loopback()).collect())
}
