//! Security groups. Their ingress rules become the `firewall` module on each server that is in one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use indexmap::IndexMap;
use ipnet::IpNet;
use stoker_model::problem::{Location, Problem};

use super::balancers::Balancers;
use super::properties::Properties;
use super::{Builder, Definition, Stop, known};
use crate::heat::parameter::Type;
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{FIREWALL, Frontier, Step, Work};
use crate::heat::value::{Gap, Map, Path, Value};
use crate::heat::{document, python};

const PORT_PROTOCOLS: [&str; 3] = ["tcp", "udp", "sctp"];

#[derive(Default)]
pub(super) struct Declared {
    /// The rules of each group, by its id. That of a group from an environment is its name.
    rules: BTreeMap<String, Vec<Rule>>,
    ids_by_name: BTreeMap<String, Vec<String>>,
    /// From SecurityGroupRule resources, each with the group as it is named.
    further_rules: Vec<(String, Rule)>,
    /// The servers and the ports.
    holders: Vec<Definition>,
    /// The ranges of the template's own subnets, which no node's address is in.
    subnets: Vec<IpNet>,
}

#[derive(Clone)]
struct Rule {
    at: Location,
    /// As the module has it.
    protocol: String,
    ports: Option<(usize, usize)>,
    from: Source,
}

#[derive(Clone)]
enum Source {
    /// Its id or its name.
    Group(String),
    /// An address or a range. It may be a gap.
    Range(Value),
}

impl Rule {
    /// `keys` name the properties with the protocol, the lowest port and the highest.
    fn read(given: &Properties, keys: [&str; 3], default_protocol: &str, from: Source) -> Result<Self, Stop> {
        let [protocol, lowest, highest] = keys;
        let protocol = match given.text(protocol, default_protocol)?.to_lowercase().as_str() {
            "" | "-1" | "0" => "any".into(),
            "6" => "tcp".into(),
            "17" => "udp".into(),
            "132" => "sctp".into(),
            "ipv6-icmp" => "icmpv6".into(),
            "icmp" if given.raw("ethertype") == "IPv6".into() => "icmpv6".into(),
            other => other.to_owned(),
        };
        // For ICMP they would be a type and a code, which the module does not tell apart.
        let is_given = |key| !matches!(given.raw(key).text(), Some("")) && !given.raw(key).is_null();
        let ports = if PORT_PROTOCOLS.contains(&protocol.as_str()) && (is_given(lowest) || is_given(highest)) {
            if !is_given(lowest) {
                return Err(given.problem(highest, format_args!("needs `{lowest}`")).into());
            }
            let lowest = given.count(lowest, 1, 0..=65_535)?.max(1);
            Some((lowest, given.count(highest, lowest as u32, lowest as u32..=65_535)?))
        } else {
            None
        };
        if matches!(&from, Source::Range(Value::Gap(gap)) if !gap.reads.is_empty()) {
            return Err(given
                .at
                .problem("a rule cannot read a deployment, since the firewall comes before every script")
                .into());
        }
        Ok(Self { at: given.at.clone(), protocol, ports, from })
    }

    /// `remote_group` is the group that it admits, if it admits one. Gives `None` for an egress rule.
    fn of_neutron(
        given: &Properties,
        default_protocol: &str,
        remote_group: Option<String>,
    ) -> Result<Option<Self>, Stop> {
        if given.choice("direction", &["ingress", "egress"])? == "egress" {
            return Ok(None);
        }
        let everyone = if given.choice("ethertype", &["IPv4", "IPv6"])? == "IPv4" { "0.0.0.0/0" } else { "::/0" };
        let range =
            Some(given.typed("remote_ip_prefix", Type::String)?).filter(Value::is_true).unwrap_or(everyone.into());
        let from = remote_group.map_or(Source::Range(range), Source::Group);
        Self::read(given, ["protocol", "port_range_min", "port_range_max"], default_protocol, from).map(Some)
    }
}

/// The ingress rules of a SecurityGroup, and whether it has others too.
fn rules_of(properties: &Properties, id: &str) -> Result<(Vec<Rule>, bool), Stop> {
    let mut rules = Vec::new();
    for given in properties.only("name description rules")?.each("rules")? {
        given.only("direction ethertype port_range_min port_range_max protocol remote_mode remote_group_id remote_ip_prefix description")?;
        let named = given.text("remote_group_id", "")?;
        let remote_group = match given.choice("remote_mode", &["remote_ip_prefix", "remote_group_id"])?.as_str() {
            "remote_group_id" if named.is_empty() => Some(id.into()),
            "remote_group_id" => Some(named),
            _ => None,
        };
        rules.push(Rule::of_neutron(&given, "", remote_group)?);
    }
    let has_egress = rules.iter().any(Option::is_none);
    Ok((rules.into_iter().flatten().collect(), has_egress))
}

/// An item of the module's `allow`.
fn allow(protocol: &str, ports: Option<(usize, usize)>, from: Value) -> Value {
    let ports = ports
        .map(|(lowest, highest)| if lowest == highest { lowest.to_string() } else { format!("{lowest}-{highest}") });
    known([("protocol", protocol.into()), ("ports", ports.into_iter().map(Value::from).collect()), ("from", from)])
        .into()
}

impl Builder<'_> {
    fn add_security_group(&mut self, definition: &Definition, rules: Vec<Rule>) -> Resource {
        let id = self.id(&definition.path);
        self.security.rules.insert(id.clone(), rules);
        if let Some(name) = definition.properties.raw("name").text() {
            self.security.ids_by_name.entry(name.into()).or_default().push(id.clone());
        }
        definition.resource(id, Attributes::Partial(Map::new()))
    }

    pub(super) fn security_group(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let (rules, has_egress) = rules_of(&definition.properties, &self.id(&definition.path))?;
        if has_egress {
            self.ignore(definition, "egress rules");
        }
        Ok(self.add_security_group(definition, rules))
    }

    pub(super) fn security_group_rule(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = definition.properties.require("security_group")?;
        let remote_group = Some(properties.text("remote_group", "")?).filter(|group| !group.is_empty());
        match Rule::of_neutron(properties, "tcp", remote_group)? {
            Some(rule) => self.security.further_rules.push((properties.text("security_group", "")?, rule)),
            None => self.ignore(definition, "egress rules"),
        }
        Ok(definition.resource(self.id(&definition.path), Attributes::Partial(Map::new())))
    }

    pub(super) fn aws_security_group(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let mut rules = Vec::new();
        for given in definition.properties.each("SecurityGroupIngress")? {
            let group = given.text("SourceSecurityGroupId", &given.text("SourceSecurityGroupName", "")?)?;
            let range = Some(given.typed("CidrIp", Type::String)?).filter(Value::is_true).unwrap_or("0.0.0.0/0".into());
            let from = if group.is_empty() { Source::Range(range) } else { Source::Group(group) };
            rules.push(Rule::read(&given, ["IpProtocol", "FromPort", "ToPort"], "", from)?);
        }
        self.ignore_all_but(definition, "SecurityGroupIngress GroupDescription");
        Ok(self.add_security_group(definition, rules))
    }

    pub(super) fn note_subnet(&mut self, definition: &Definition) {
        self.security
            .subnets
            .extend(definition.properties.raw("cidr").text().and_then(|range| range.parse::<IpNet>().ok()));
    }

    /// For a server or a port. Its `security_groups` are enforced, or else listed as ignored.
    pub(super) fn join_security_groups(&mut self, definition: &Definition) {
        if self.program.cloud.as_ref().is_some_and(|options| !options.leaves_security_groups) {
            self.security.holders.push(definition.clone());
        } else if definition.properties.raw("security_groups").is_true() {
            self.ignore(definition, "security_groups");
        }
    }

    /// The id of a group that the template or an environment defines.
    fn find_group(&mut self, given: &str, at: &Location) -> Result<String, Stop> {
        let id = match self.security.ids_by_name.get(given).map(Vec::as_slice) {
            None => given.to_owned(),
            Some([id]) => id.clone(),
            Some(_) => {
                return Err(at
                    .problem(format!("several security groups are named `{given}`; use `get_resource`"))
                    .into());
            }
        };
        if !self.security.rules.contains_key(&id) {
            let Some(node) = self.program.environment.security_groups.get(given) else {
                // A group that lacked a parameter has not been made.
                return Err(if self.built.is_partial { Stop::Unset } else { unknown_group(given, at).into() });
            };
            let (rules, _) = rules_of(&Properties::new(&document::value(node), Some(node), &node.at)?, given)?;
            self.security.rules.insert(id.clone(), rules);
        }
        Ok(id)
    }

    /// By group, its servers.
    fn group_members(&mut self) -> Result<IndexMap<String, Vec<Path>>, Stop> {
        let mut members = IndexMap::<_, Vec<_>>::new();
        let has_default = self.program.environment.security_groups.contains_key("default");
        let holders = std::mem::take(&mut self.security.holders);
        let ports = holders.iter().filter(|holder| !self.built.servers.contains_key(&holder.path));
        let with_ports =
            BTreeSet::from_iter(ports.filter_map(|port| self.built.server_behind(&self.id(&port.path)).cloned()));
        let mut unfiltered = Vec::new();
        for holder in &holders {
            let groups = holder.properties.raw("security_groups");
            let at = &holder.at;
            let Some(server) = self.built.server_behind(&self.id(&holder.path)).cloned() else {
                if groups.is_true() {
                    self.ignore(holder, "security_groups, since it leads to no server");
                }
                continue;
            };
            if let Some(gap) = Gap::of([&groups]) {
                return Err(Stop::because(&gap, "its security groups", at));
            }
            let mut names =
                Vec::from_iter(groups.list().into_iter().flatten().filter(|name| name.is_true()).map(python::text));
            if groups.is_true() && groups.list().is_none() {
                return Err(at
                    .problem(format!("the property `security_groups` must be a list, and is {}", groups.kind()))
                    .into());
            }
            let properties = &holder.properties;
            if !properties.raw("port_security_enabled").is_null() && !properties.boolean("port_security_enabled")? {
                unfiltered.push((holder, server.clone()));
            } else if names.is_empty() && has_default && !with_ports.contains(&holder.path) {
                names.push("default".into());
            }
            for name in names {
                members.entry(self.find_group(&name, at)?).or_default().push(server.clone());
            }
        }
        // The node has one firewall for all of the server's ports.
        for (port, server) in unfiltered {
            if members.values().flatten().any(|member| *member == server) {
                self.ignore(port, "port_security_enabled, since its server is in a security group");
            }
        }
        Ok(members)
    }

    /// A range that takes in one of the template's subnets takes in the nodes, which are on that subnet in the template's
    /// eyes. A range that is no more than such a subnet means nothing else.
    pub(super) fn admitted_by(&self, range: &Value) -> Vec<Value> {
        let Some(given) =
            range.text().and_then(|text| text.parse().ok().or(text.parse::<IpAddr>().ok().map(IpNet::from)))
        else {
            return vec![range.clone()];
        };
        let subnets = &self.security.subnets;
        let has_nodes = given.prefix_len() > 0 && subnets.iter().any(|subnet| given.contains(subnet));
        let mut admitted = if has_nodes {
            Vec::from_iter(self.built.servers.keys().map(|server| self.address(server)))
        } else {
            Vec::new()
        };
        if !subnets.iter().any(|subnet| subnet.trunc() == given.trunc()) {
            admitted.push(given.trunc().to_string().into());
        }
        admitted
    }

    pub(super) fn add_firewall(&mut self, balancers: &Balancers) -> Result<(), Stop> {
        let members = self.group_members()?;
        for (group, rule) in std::mem::take(&mut self.security.further_rules) {
            let id = self.find_group(&group, &rule.at)?;
            self.security.rules.entry(id).or_default().push(rule);
        }
        let mut allowed = IndexMap::<Path, Vec<Value>>::new();
        for (group, servers) in &members {
            let mut rules = Vec::new();
            for Rule { at, protocol, ports, from } in self.security.rules[group].clone() {
                let from = match from {
                    Source::Range(range) => self.admitted_by(&range),
                    Source::Group(name) => members
                        .get(&self.find_group(&name, &at)?)
                        .into_iter()
                        .flatten()
                        .map(|server| self.address(server))
                        .collect(),
                };
                rules.push(allow(&protocol, ports, from.into()));
            }
            servers.iter().for_each(|server| allowed.entry(server.clone()).or_default().extend(rules.iter().cloned()));
        }
        // The cloud's balancer is no server, so no rule is written for its own ports, and none may be for its address.
        for (host, listeners) in balancers {
            for listener in listeners {
                let everyone = vec!["0.0.0.0/0".into(), "::/0".into()].into();
                allowed
                    .entry(host.clone())
                    .and_modify(|rules| rules.push(allow("tcp", Some((listener.port, listener.port)), everyone)));
                for (server, port) in &listener.servers {
                    let rule = allow("tcp", Some((*port, *port)), vec![self.address(host)].into());
                    allowed.entry(server.clone()).and_modify(|rules| rules.push(rule));
                }
            }
        }

        let Some(at) = allowed.keys().next().map(|server| self.built.servers[server].at.clone()) else { return Ok(()) };
        let keys = |(server, rules): (Path, Vec<Value>)| {
            let with = known([("allow", rules.into()), ("ssh_from", Vec::new().into()), ("ping", Value::Bool(false))]);
            (server, known([("use", "firewall".into()), ("with", with.into())]).into())
        };
        let work = Work::Native(allowed.into_iter().map(keys).collect());
        self.add_step(&FIREWALL.into(), Step::new(&at, Frontier::default(), work));
        Ok(())
    }
}

fn unknown_group(name: &str, at: &Location) -> Problem {
    at.problem(format!(
        "the rules of the security group `{name}` are not known; define it under `security_groups` in an environment file, \
         or pass `--unmanaged security-groups` to leave the nodes unfiltered"
    ))
}
