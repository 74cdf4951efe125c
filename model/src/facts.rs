//! What a node says about itself. It is data, and grants nothing.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// What a template is taken to read when it passes whole nodes on.
pub const ALL_FACTS: &str = "*";

/// Templates read these as `node.facts`, by the names of the fields.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(default)]
pub struct Facts {
    /// Every address but loopback and link-local ones.
    pub addresses: Vec<String>,
    pub hostname: String,
    /// The host name with its domain, if the node knows one without asking DNS.
    pub fqdn: String,
    /// `ID` and `VERSION_ID` of os-release.
    pub os: String,
    pub os_version: String,
    /// Such as `debian` for Ubuntu, or `redhat` for Fedora.
    pub os_family: String,
    /// `VERSION_CODENAME` of os-release, or empty.
    pub os_codename: String,
    /// As `uname -r` prints it.
    pub kernel: String,
    /// As `systemd-detect-virt` prints it.
    pub virtualization: String,
    /// By name: those that have an address or are hardware, without loopback.
    pub interfaces: BTreeMap<String, Interface>,
    /// As `uname -m` prints it.
    pub architecture: String,
    pub cpus: u32,
    /// In bytes.
    pub memory: u64,
    pub boot_id: String,
    pub agent_version: String,
    /// `apt`, `dnf`, or empty.
    pub package_manager: String,
    /// As in [`crate::job::ABILITIES`]. The controller starts no job that needs more.
    pub abilities: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Interface {
    /// Empty if it has none, as a tunnel.
    pub mac: String,
    /// As in [`Facts::addresses`].
    pub addresses: Vec<String>,
}

/// The facts, with what the controller itself needs to know of the machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReportedFacts {
    /// The address by which other nodes reach this one.
    pub address: String,
    /// A digest of the machine's id and its hardware's. A node's state on a machine with another is a clone.
    pub machine: String,
    pub facts: Facts,
}

impl Facts {
    /// The names of the facts that differ. The boot's id and the abilities are left out, since they must start no run.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        if self == other {
            return Vec::new();
        }
        let [own, other] = [self, other].map(|facts| serde_json::to_value(facts).unwrap_or_default());
        let mut names = Vec::new();
        for (name, value) in own.as_object().into_iter().flatten() {
            if other.get(name) != Some(value) && name != "boot_id" && name != "abilities" {
                names.push(name.clone());
            }
        }
        names
    }

    /// One node's facts end up in other nodes' files, so each is held to its form.
    pub fn sanitised(self) -> Self {
        const MAX_ITEMS: usize = 256;
        let is_plain = |character: &char| character.is_ascii_alphanumeric() || "-_.+~".contains(*character);
        let word = |text: String| text.chars().filter(is_plain).take(253).collect::<String>();
        let addresses = |texts: Vec<String>| {
            let parsed = texts.iter().filter_map(|text| text.parse::<IpAddr>().ok());
            parsed.take(MAX_ITEMS).map(|address| address.to_string()).collect()
        };
        let interface = |(name, interface): (String, Interface)| {
            let mac = interface.mac.chars().filter(|character| character.is_ascii_hexdigit() || *character == ':');
            (word(name), Interface { mac: mac.take(64).collect(), addresses: addresses(interface.addresses) })
        };
        Self {
            addresses: addresses(self.addresses),
            interfaces: self.interfaces.into_iter().take(MAX_ITEMS).map(interface).collect(),
            fqdn: word(self.fqdn),
            os_family: word(self.os_family),
            os_codename: word(self.os_codename),
            kernel: word(self.kernel),
            virtualization: word(self.virtualization),
            hostname: word(self.hostname),
            os: word(self.os),
            os_version: word(self.os_version),
            architecture: word(self.architecture),
            cpus: self.cpus,
            memory: self.memory,
            boot_id: word(self.boot_id),
            agent_version: word(self.agent_version),
            package_manager: word(self.package_manager),
            abilities: self.abilities.into_iter().take(MAX_ITEMS).map(word).collect(),
        }
    }
}
