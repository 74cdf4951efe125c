//! What the node reports about itself.

mod names;
mod network;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Context;
use etc_os_release::OsRelease;
use stoker_model::facts::{Facts, ReportedFacts};
use stoker_model::job::ABILITIES;
use stoker_model::protocol::FromNode;
use tokio::sync::mpsc;

use crate::packages::Manager;

/// The `os` of a node whose os-release file cannot be read.
const UNKNOWN_OS: &str = "linux";

const BETWEEN_LOOKS: Duration = Duration::from_secs(8);

/// A change is reported only if a second look, this much later, finds the same. A network that is being set up again
/// passes through states that no template should see.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// It cannot change while the agent runs. The program prints `none` on real hardware.
static VIRTUALIZATION: LazyLock<String> = LazyLock::new(|| {
    let output = std::process::Command::new("systemd-detect-virt").output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).trim().into()).unwrap_or_default()
});

/// How the node's address is found.
pub enum AddressSource {
    /// It was given to `join --address`.
    Chosen(IpAddr),
    /// It is the address that leads to the controller, which is at one of these.
    RouteTo(Vec<SocketAddr>),
}

impl AddressSource {
    /// Looks the controller's name up once, so that gathering facts never waits for DNS.
    pub async fn new(chosen: Option<IpAddr>, controller: &str) -> anyhow::Result<Self> {
        if let Some(address) = chosen {
            return Ok(Self::Chosen(address));
        }
        let found =
            tokio::net::lookup_host(controller).await.with_context(|| format!("cannot look up {controller}"))?;
        Ok(Self::RouteTo(found.collect()))
    }

    /// `own` are the addresses of the node's interfaces. One of them stands in for a loopback address.
    fn address(&self, own: &[IpAddr]) -> anyhow::Result<IpAddr> {
        let routed = match self {
            Self::Chosen(address) => return Ok(*address),
            Self::RouteTo(controller) => address_towards(controller).context("no route leads to the controller")?,
        };
        match own.first() {
            Some(first) if routed.is_loopback() => Ok(*first),
            None if routed.is_loopback() => Ok(IpAddr::from([127, 0, 0, 1])),
            _ => Ok(routed),
        }
    }
}

pub fn gather(source: &AddressSource) -> anyhow::Result<ReportedFacts> {
    let (addresses, interfaces) = network::gather().context("cannot list the network interfaces")?;
    let release = OsRelease::open().ok();
    let facts = Facts {
        addresses: addresses.iter().map(IpAddr::to_string).collect(),
        hostname: hostname()?,
        fqdn: names::fqdn(&hostname()?, &std::fs::read_to_string("/etc/hosts").unwrap_or_default()),
        interfaces,
        os_family: release
            .as_ref()
            .map_or(UNKNOWN_OS, |it| names::os_family(it.id(), it.get_value("ID_LIKE").unwrap_or_default()))
            .into(),
        os_codename: release.as_ref().and_then(OsRelease::version_codename).unwrap_or_default().into(),
        kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into(),
        virtualization: VIRTUALIZATION.clone(),
        os: release.as_ref().map_or(UNKNOWN_OS, OsRelease::id).into(),
        os_version: release.as_ref().and_then(OsRelease::version_id).unwrap_or_default().into(),
        architecture: architecture()?,
        cpus: std::thread::available_parallelism()?.get().try_into()?,
        memory: nix::sys::sysinfo::sysinfo()?.ram_total(),
        boot_id: boot()?,
        package_manager: Manager::of_this_node().map(Manager::name).unwrap_or_default().into(),
        agent_version: env!("CARGO_PKG_VERSION").into(),
        abilities: ABILITIES.map(Into::into).into(),
    };
    Ok(ReportedFacts { address: source.address(&addresses)?.to_string(), machine: machine(), facts })
}

/// Sends the facts whenever they differ from those that were `told` last. Runs for as long as the stream does.
pub async fn report_changes(source: AddressSource, mut told: ReportedFacts, out: mpsc::Sender<FromNode>) {
    loop {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        let Some(changed) = look_again(&source, &told).filter(|facts| *facts != told) else { continue };
        tokio::time::sleep(SECOND_LOOK).await;
        if look_again(&source, &told).as_ref() != Some(&changed) {
            continue;
        }
        told = changed.clone();
        if out.send(FromNode::Facts(Box::new(changed))).await.is_err() {
            return;
        }
    }
}

/// Gives `None` if the facts cannot be gathered now.
fn look_again(source: &AddressSource, told: &ReportedFacts) -> Option<ReportedFacts> {
    let found = gather(source).inspect_err(|error| tracing::debug!("cannot gather the facts: {error:#}")).ok()?;
    Some(fill_gaps(found, told))
}

/// Keeps what was `told` wherever the node has only a stand-in value now.
fn fill_gaps(mut found: ReportedFacts, told: &ReportedFacts) -> ReportedFacts {
    if found.facts.addresses.is_empty() {
        found.address.clone_from(&told.address);
        found.facts.addresses.clone_from(&told.facts.addresses);
        found.facts.interfaces.clone_from(&told.facts.interfaces);
    }
    if found.facts.os == UNKNOWN_OS {
        found.facts.os.clone_from(&told.facts.os);
        found.facts.os_version.clone_from(&told.facts.os_version);
        found.facts.os_family.clone_from(&told.facts.os_family);
        found.facts.os_codename.clone_from(&told.facts.os_codename);
    }
    // It tells a node from its clones, and one stream comes from one machine.
    found.machine.clone_from(&told.machine);
    found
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
    stoker_model::digest::of(format!(
        "{} {}",
        read("/etc/machine-id"),
        hardware.splitn(4, '-').last().unwrap_or_default()
    ))
}

pub fn architecture() -> anyhow::Result<String> {
    Ok(nix::sys::utsname::uname()?.machine().to_string_lossy().into())
}

pub fn hostname() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into())
}

/// Asks the routing table: connecting a UDP socket sends nothing.
fn address_towards(controller: &[SocketAddr]) -> Option<IpAddr> {
    controller.iter().find_map(|remote| {
        let socket = UdpSocket::bind(if remote.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect(remote).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_route_there_is_no_address_and_no_stand_in_replaces_a_fact() {
        let unrelated = IpAddr::from([192, 0, 2, 7]);
        assert!(AddressSource::RouteTo(Vec::new()).address(&[unrelated]).is_err());

        let reported = |address: &str, facts| ReportedFacts { address: address.into(), facts, ..Default::default() };
        let facts = Facts {
            addresses: vec!["192.0.2.1".into()],
            os: "debian".into(),
            os_version: "12".into(),
            ..Facts::default()
        };
        let told = reported("192.0.2.1", facts.clone());
        let found = reported("127.0.0.1", Facts { os: UNKNOWN_OS.into(), cpus: 4, ..Facts::default() });
        assert_eq!(fill_gaps(found, &told), reported("192.0.2.1", Facts { cpus: 4, ..facts }));
    }

    #[tokio::test(start_paused = true)]
    async fn a_change_is_sent_once() {
        let source = AddressSource::Chosen(IpAddr::from([192, 0, 2, 1]));
        let now = gather(&source).unwrap();
        let (out, mut sent) = mpsc::channel(1);
        let mut told = now.clone();
        told.facts.hostname = "an old name".into();
        tokio::spawn(report_changes(source, told, out));
        let first = tokio::time::timeout(Duration::from_secs(10), sent.recv()).await.unwrap();
        assert!(matches!(first, Some(FromNode::Facts(sent)) if sent.facts.hostname == now.facts.hostname));
        assert!(tokio::time::timeout(Duration::from_secs(30), sent.recv()).await.is_err());
    }
}
