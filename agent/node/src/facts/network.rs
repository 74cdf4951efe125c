//! The node's network interfaces, and their addresses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;

use nix::ifaddrs::InterfaceAddress;
use nix::net::if_::InterfaceFlags;
use stoker_model::facts::Interface;

/// The addresses come with those of IPv4 first. An interface without an address counts only if it is hardware, since
/// each container that starts brings a virtual one.
pub fn gather() -> nix::Result<(Vec<IpAddr>, BTreeMap<String, Interface>)> {
    let entries: Vec<_> = nix::ifaddrs::getifaddrs()?.collect();
    let mut addresses: Vec<_> = entries.iter().filter_map(|entry| Some((entry, ip_address(entry)?))).collect();
    addresses.sort_by_key(|(_, address)| address.is_ipv6());

    let mut interfaces = BTreeMap::new();
    for entry in entries.iter().filter(|entry| !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK)) {
        let name = &entry.interface_name;
        // A second address may have a label, as in `eth0:1`.
        let own = addresses.iter().filter(|(other, _)| other.interface_name.split(':').next() == Some(name));
        let own: Vec<_> = own.map(|(_, address)| address.to_string()).collect();
        if !own.is_empty() || Path::new("/sys/class/net").join(name).join("device").exists() {
            let interface: &mut Interface = interfaces.entry(name.clone()).or_default();
            interface.addresses = own;
            if let Some(link) = entry.address.as_ref().and_then(|address| address.as_link_addr()) {
                interface.mac = if link.halen() == 6 { link.to_string() } else { String::new() };
            }
        }
    }
    Ok((addresses.into_iter().map(|(_, address)| address).collect(), interfaces))
}

/// Gives `None` for a loopback or link-local one, and for that of an interface which is down.
fn ip_address(entry: &InterfaceAddress) -> Option<IpAddr> {
    if !entry.flags.contains(InterfaceFlags::IFF_UP) {
        return None;
    }
    let address = entry.address?;
    let v4 = address.as_sockaddr_in().map(|it| it.ip()).filter(|ip| !ip.is_link_local());
    let v6 = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
    v4.map(IpAddr::from).or(v6.map(IpAddr::from)).filter(|address| !address.is_loopback())
}
