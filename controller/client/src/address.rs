//! The controller's addresses, as operators type them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use http::uri::{Authority, Uri};

/// Reads `--listen` or `--web`: an address, a port, or both. Without an address, IPv6 and IPv4 if there is IPv6.
pub fn listening(text: &str, usual_port: u16) -> Result<Vec<SocketAddr>, String> {
    // `::1` is an address, though it is a port once its colons are trimmed.
    if text.parse::<IpAddr>().is_err()
        && let Ok(port) = text.trim_start_matches(':').parse::<u16>()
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
    let authority = text.parse::<Authority>().ok();
    let whole = |authority: &Authority| {
        !authority.host().is_empty()
            && text == authority.port().map_or(authority.host().into(), |port| format!("{}:{port}", authority.host()))
    };
    authority
        .filter(whole)
        .map(|authority| (authority.host().into(), authority.port_u16()))
        .ok_or("expected HOST or HOST:PORT".into())
}

/// Reads `--web-url`. A sign-in must not cross a network in the clear.
pub fn web_url(text: &str) -> Result<String, &'static str> {
    let uri = text.parse::<Uri>().ok().filter(|uri| uri.query().is_none() && !text.contains(['#', '@']));
    let is_local = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    match uri.as_ref().and_then(|uri| uri.scheme_str().zip(uri.host())) {
        Some((scheme, host)) if scheme == "https" || (scheme == "http" && is_local(host)) => {
            Ok(format!("{}/", text.trim_end_matches('/')))
        }
        _ => Err("expected https://HOST[:PORT][/PATH], or http:// for localhost"),
    }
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
