//! The enrolled nodes, which of them are connected, and the tokens that admit more.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Duration;

use super::records::{NodeRecord, Record, TokenRecord};
use super::{Effects, Now, Refusal};
use crate::names::{NodeName, show_labels};
use crate::plan::Facts;

/// An agent that can reach the controller dials again within this.
pub const REDIAL: Duration = Duration::from_secs(8);

pub struct Fleet {
    nodes: BTreeMap<NodeName, Node>,
    /// By the digest of their secret.
    tokens: HashMap<String, TokenRecord>,
    /// When the controller started, on the steady clock.
    started: Duration,
}

pub struct Node {
    pub record: NodeRecord,
    /// On the steady clock. `None` while it is connected.
    pub offline_since: Option<Duration>,
}

/// A machine that asks to become a node.
pub struct Applicant {
    pub name: NodeName,
    /// Digests of the token's secret and of the machine's public key.
    pub token: String,
    pub key: String,
    pub facts: stoker_proto::Facts,
}

impl Fleet {
    /// Every node starts offline: the time that the controller was down is not held against it.
    pub fn new(nodes: Vec<NodeRecord>, tokens: Vec<TokenRecord>, now: Now) -> Self {
        Self {
            started: now.steady,
            nodes: nodes
                .into_iter()
                .map(|record| (record.name.clone(), Node { record, offline_since: Some(now.steady) }))
                .collect(),
            tokens: tokens.into_iter().map(|token| (token.digest.clone(), token)).collect(),
        }
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn is_online(&self, name: &str) -> bool {
        self.node(name).is_some_and(|node| node.offline_since.is_none())
    }

    /// Offline, and not only because the controller has just started and the node has yet to dial.
    pub fn is_away(&self, name: &str, now: Now) -> bool {
        let since = self.node(name).map_or(Some(Duration::MAX), |node| node.offline_since);
        since.is_some_and(|since| since != self.started || now.steady >= self.started + REDIAL)
    }

    pub fn tokens(&self) -> impl Iterator<Item = &TokenRecord> {
        self.tokens.values()
    }

    pub(super) fn add_token(&mut self, token: TokenRecord, effects: &mut Effects) {
        effects.records.push(Record::Token(token.clone()));
        self.tokens.insert(token.digest.clone(), token);
    }

    /// `id` is a token's id or its whole digest.
    pub(super) fn revoke_token(&mut self, id: &str, effects: &mut Effects) -> Result<(), Refusal> {
        let token = self.tokens.values_mut().find(|token| token.id() == id || token.digest == id);
        let token = token.ok_or_else(|| {
            Refusal::Unknown("there is no such token; `controller token list` shows their ids".into())
        })?;
        token.revoked = true;
        effects.records.push(Record::Token(token.clone()));
        Ok(())
    }

    pub(super) fn enrol(&mut self, applicant: Applicant, now: Now, effects: &mut Effects) -> Result<(), Refusal> {
        let Applicant { name, token, key, facts } = applicant;
        let denied =
            |cause: &str| Refusal::Denied(format!("the token {cause}; make a new one with `controller token create`"));
        let token = self.tokens.get_mut(&token).ok_or_else(|| denied("is not known"))?;
        let known = self.nodes.get(&name);
        if token.revoked {
            return Err(denied("has been revoked"));
        }
        if known.is_some_and(|node| node.record.key == key && node.record.token == token.digest) {
            return Ok(());
        }
        if now.wall >= token.expires_at {
            return Err(denied("has expired"));
        }
        if token.uses.is_some_and(|uses| token.used >= uses) {
            return Err(denied("is used up"));
        }
        let taken = |how: String| Err(Refusal::Denied(format!("the name {name} is {how}; pick one with --name")));
        match known.map(|node| &node.record).filter(|record| record.key != key) {
            Some(record) if !record.has_left() => return taken("taken by another machine".into()),
            // Stacks may still have steps, and their secrets, for that name.
            Some(record) if record.labels != token.labels => {
                return taken(format!(
                    "kept for a token with the labels of the node that left ({})",
                    show_labels(&record.labels)
                ));
            }
            _ => {}
        }
        let (address, facts) = read_facts(facts)?;
        token.used += 1;
        let record = NodeRecord {
            name: name.clone(),
            labels: token.labels.clone(),
            key,
            token: token.digest.clone(),
            address,
            facts,
        };
        effects.records.extend([Record::Token(token.clone()), Record::Node(record.clone())]);
        let offline_since = known.map_or(Some(now.steady), |node| node.offline_since);
        self.nodes.insert(name, Node { record, offline_since });
        Ok(())
    }

    pub(super) fn connect(
        &mut self,
        name: &NodeName,
        key: &str,
        facts: stoker_proto::Facts,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let node = self.proven(name, key)?;
        let (address, facts) = read_facts(facts)?;
        if (&address, &facts) != (&node.record.address, &node.record.facts) {
            (node.record.address, node.record.facts) = (address, facts);
            effects.records.push(Record::Node(node.record.clone()));
        }
        node.offline_since = None;
        Ok(())
    }

    /// The node keeps its record, since stacks may have steps on it, but no key is its own any more.
    pub(super) fn leave(&mut self, name: &NodeName, key: &str, now: Now, effects: &mut Effects) -> Result<(), Refusal> {
        let node = self.proven(name, key)?;
        node.record.key.clear();
        node.offline_since.get_or_insert(now.steady);
        effects.records.push(Record::Node(node.record.clone()));
        Ok(())
    }

    fn proven(&mut self, name: &NodeName, key: &str) -> Result<&mut Node, Refusal> {
        let node = self.nodes.get_mut(name).filter(|node| node.record.key == key);
        node.ok_or_else(|| Refusal::Denied(format!("{name} is not enrolled with this key")))
    }

    pub(super) fn disconnect(&mut self, name: &NodeName, now: Now) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.offline_since.get_or_insert(now.steady);
        }
    }
}

/// One node's facts end up in other nodes' files, so each is held to its form.
fn read_facts(facts: stoker_proto::Facts) -> Result<(String, Facts), Refusal> {
    let address = |text: &String| text.parse::<IpAddr>().map(|address| address.to_string());
    let word =
        |text: String| text.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.+~".contains(*c)).take(253).collect();
    let main =
        address(&facts.address).map_err(|_| Refusal::Invalid("the node's address is not an IP address".into()))?;
    let facts = Facts {
        addresses: facts.addresses.iter().flat_map(address).take(256).collect(),
        hostname: word(facts.hostname),
        os: word(facts.os),
        os_version: word(facts.os_version),
        architecture: word(facts.architecture),
        cpus: facts.cpus,
        memory: facts.memory,
        boot_id: word(facts.boot_id),
        agent_version: word(facts.agent_version),
        package_manager: word(facts.package_manager),
        abilities: facts.abilities.into_iter().take(256).map(word).collect(),
    };
    Ok((main, facts))
}
