//! Where the controller listens, and where it tells others to dial.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use nix::net::if_::InterfaceFlags;

/// Reads `--listen` or `--web`: an address, a port, or both. Without an address, IPv6 and IPv4 if there is IPv6.
pub fn listening(text: &str, usual_port: u16) -> Result<Vec<SocketAddr>, String> {
    if let Ok(port) = text
        .trim_start_matches(':')
        .parse::<u16>()
        .map_err(drop)
        .and_then(|port| text.parse::<IpAddr>().map_or(Ok(port), |_| Err(())))
    {
        return Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]);
    }
    let (host, port) = advertised(text)?;
    let found = (host.trim_matches(['[', ']']), port.unwrap_or(usual_port)).to_socket_addrs();
    found.map(Iterator::collect).map_err(|error| error.to_string())
}

/// Reads `--advertise`: a host's name or address, with or without a port.
pub fn advertised(text: &str) -> Result<(String, Option<u16>), String> {
    if let Ok(address) = text.parse::<Ipv6Addr>() {
        return Ok((format!("[{address}]"), None));
    }
    let authority = text.parse::<tonic::codegen::http::uri::Authority>().ok();
    let whole = |authority: &tonic::codegen::http::uri::Authority| {
        !authority.host().is_empty()
            && text == authority.port().map_or(authority.host().into(), |port| format!("{}:{port}", authority.host()))
    };
    authority
        .filter(whole)
        .map(|authority| (authority.host().into(), authority.port_u16()))
        .ok_or("expected HOST or HOST:PORT".into())
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        let first = |text| listening(text, 7470).unwrap()[0].to_string();
        assert_eq!(
            ["9000", ":9000", "127.0.0.1", "127.0.0.1:9000", "::1", "[::1]:9000"].map(first),
            ["[::]:9000", "[::]:9000", "127.0.0.1:7470", "127.0.0.1:9000", "[::1]:7470", "[::1]:9000"]
        );
        assert_eq!(advertised("stoker.example.com"), Ok(("stoker.example.com".into(), None)));
        assert!(advertised("https://stoker.example.com").is_err() && advertised("host:port").is_err());
    }
}
