//! The enrolled nodes, which of them are connected, and the tokens that admit more.

mod label_index;
mod tokens;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use stoker_model::facts::{Facts, ReportedFacts};
use stoker_model::names::{Labels, NodeName, StackName, selects};
use stoker_model::protocol::ToNode;
use stoker_model::timeouts::RECONNECT;

use self::label_index::LabelIndex;
use self::tokens::Tokens;
use crate::Now;
use crate::effects::{Effects, Refusal};
use crate::node_map::NodeMap;
use crate::records::{NodeRecord, Record, TokenRecord};

/// The time over which the nodes spread their dialling grows with the fleet.
const SPREAD_PER_NODE: Duration = Duration::from_millis(1);
const MAX_SPREAD: Duration = Duration::from_secs(20);

/// How long a clone is shown after it last dialled, and how many of one node are remembered.
const CLONE_SHOWN: Duration = Duration::from_secs(60);
const MAX_CLONES: usize = 16;

pub struct Fleet {
    nodes: NodeMap<Node>,
    labels: LabelIndex,
    tokens: Tokens,
    /// The names of the nodes whose records say so.
    drained: BTreeSet<NodeName>,
    /// From when a node that has not dialled counts as offline, on the steady clock.
    started: Duration,
}

pub struct Node {
    pub record: NodeRecord,
    /// On the steady clock. `None` while it is connected.
    pub offline_since: Option<Duration>,
    /// When it last connected, on the steady clock.
    pub(crate) online_since: Duration,
    /// It has said which of its steps are not healthy, since the controller started.
    pub(crate) has_reported: bool,
    /// The machines that have its key and were turned away, the latest last.
    contenders: Vec<Contender>,
}

struct Contender {
    boot: String,
    address: String,
    /// When it last dialled, on the steady clock.
    seen: Duration,
    other_machine: bool,
    /// It was the node before the boot that is now connected, and both are running.
    is_original: bool,
}

impl Node {
    fn new(record: NodeRecord, offline_since: Option<Duration>) -> Self {
        Self { record, offline_since, online_since: Duration::ZERO, has_reported: false, contenders: Vec::new() }
    }

    /// Online, and not drained.
    pub(crate) fn is_in_service(&self) -> bool {
        self.offline_since.is_none() && !self.record.drained
    }

    fn set_facts(&mut self, address: String, facts: Arc<Facts>, effects: &mut Effects) {
        if (&address, &facts) != (&self.record.address, &self.record.facts) {
            self.record.address = address;
            self.record.facts = facts;
            effects.store(Record::Node(self.record.clone()));
        }
    }

    fn set_keys(&mut self, key: &str, next_key: Option<String>, effects: &mut Effects) {
        self.record.key = key.into();
        self.record.next_key = next_key;
        effects.store(Record::Node(self.record.clone()));
    }

    /// The addresses of the clones that have lately dialled.
    pub fn clones(&self, now: Now) -> BTreeSet<&str> {
        let is_clone = |contender: &&Contender| contender.other_machine || self.record.clones.contains(&contender.boot);
        let lately =
            self.contenders.iter().filter(is_clone).filter(|contender| now.steady < contender.seen + CLONE_SHOWN);
        lately.map(|contender| contender.address.as_str()).collect()
    }
}

/// A machine that asks to become a node.
pub struct Applicant {
    pub name: NodeName,
    /// Digests of the token's secret and of the machine's public key.
    pub token: String,
    pub key: String,
    pub facts: ReportedFacts,
}

/// A node that asks to replace its key. Both keys are given by their digests.
pub struct KeyChange {
    pub node: NodeName,
    pub key: String,
    pub next_key: String,
    pub facts: ReportedFacts,
}

impl Fleet {
    /// Every node starts offline: the time that the controller was down is not held against it.
    pub(crate) fn new(nodes: Vec<NodeRecord>, tokens: Vec<TokenRecord>, started: Duration) -> Self {
        let mut fleet = Self {
            started,
            drained: nodes.iter().filter(|node| node.drained).map(|node| node.name.clone()).collect(),
            nodes: NodeMap::default(),
            labels: LabelIndex::default(),
            tokens: Tokens::new(tokens),
        };
        nodes.into_iter().for_each(|record| fleet.put(Node::new(record, Some(started))));
        fleet
    }

    fn put(&mut self, mut node: Node) {
        if let Some(before) = self.take(&node.record.name) {
            node.has_reported = before.has_reported;
        }
        self.labels.add(&node.record.name, &node.record.labels);
        self.nodes.insert(node.record.name.clone(), node);
    }

    fn take(&mut self, name: &NodeName) -> Option<Node> {
        self.nodes.remove(name).inspect(|node| self.labels.remove(name, &node.record.labels))
    }

    /// The nodes that have all of these labels, by name.
    pub(crate) fn selected<'a>(&'a self, select: &Labels) -> impl Iterator<Item = &'a Node> {
        let candidates: Box<dyn Iterator<Item = &Node>> = match self.labels.with_rarest(select) {
            Some(names) => Box::new(names.iter().filter_map(|name| self.node(name))),
            None => Box::new(self.nodes()),
        };
        candidates.filter(|node| selects(select, &node.record.labels))
    }

    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &Node> {
        self.nodes.values()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name)
    }

    pub fn is_online(&self, name: &str) -> bool {
        self.node(name).is_some_and(|node| node.offline_since.is_none())
    }

    pub fn is_drained(&self, name: &str) -> bool {
        self.drained.contains(name)
    }

    pub(crate) fn drained(&self) -> &BTreeSet<NodeName> {
        &self.drained
    }

    pub(crate) fn is_in_service(&self, name: &str) -> bool {
        self.node(name).is_some_and(Node::is_in_service)
    }

    pub(crate) fn set_drained(&mut self, name: &NodeName, is_drained: bool, effects: &mut Effects) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        node.record.drained = is_drained;
        if is_drained {
            self.drained.insert(name.clone());
        } else {
            self.drained.remove(name);
        }
        effects.store(Record::Node(node.record.clone()));
    }

    pub(crate) fn set_used_by(&mut self, name: &NodeName, stack: Option<&StackName>, effects: &mut Effects) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| node.record.used_by.as_ref() != stack) {
            node.record.used_by = stack.cloned();
            effects.store(Record::Node(node.record.clone()));
        }
    }

    pub fn has_ability(&self, name: &str, ability: &str) -> bool {
        self.node(name).is_some_and(|node| node.record.facts.abilities.iter().any(|has| has == ability))
    }

    /// Offline, and not only because the controller has just started and the node has yet to dial.
    pub fn is_unreachable(&self, name: &str, now: Now) -> bool {
        let since = self.node(name).map_or(Some(Duration::MAX), |node| node.offline_since);
        since.is_some_and(|since| since != self.started || self.has_had_time_to_dial(now))
    }

    pub fn has_had_time_to_dial(&self, now: Now) -> bool {
        now.steady >= self.started + self.redial()
    }

    pub fn enrolled(&self, name: &str) -> Result<&Node, Refusal> {
        self.node(name)
            .ok_or_else(|| Refusal::Unknown(format!("there is no node {name}; `controller nodes` lists them")))
    }

    pub(crate) fn set_labels(&mut self, name: &NodeName, labels: Labels) {
        if let Some(mut node) = self.take(name) {
            node.record.labels = labels;
            self.put(node);
        }
    }

    pub(crate) fn note_report(&mut self, name: &NodeName) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.has_reported = true;
        }
    }

    /// Over how long the nodes spread their dialling.
    pub fn spread(&self) -> Duration {
        SPREAD_PER_NODE.saturating_mul(self.nodes.len() as u32).min(MAX_SPREAD)
    }

    /// A node that can reach the controller is back within this.
    pub fn redial(&self) -> Duration {
        RECONNECT + self.spread()
    }

    pub fn tokens(&self) -> impl Iterator<Item = &TokenRecord> {
        self.tokens.iter()
    }

    pub(crate) fn tokens_mut(&mut self) -> &mut Tokens {
        &mut self.tokens
    }

    pub(crate) fn enrol(&mut self, applicant: Applicant, now: Now, effects: &mut Effects) -> Result<(), Refusal> {
        let Applicant { name, token, key, facts } = applicant;
        let token = self.tokens.unrevoked(&token)?;
        let known = self.nodes.get(&name);
        let is_this = |node: &Node| node.record.has_key(&key) && node.record.machine == facts.machine;
        if known.is_some_and(|node| {
            is_this(node) && node.record.token == token.digest && !node.record.clones.contains(&facts.facts.boot_id)
        }) {
            return Ok(());
        }
        tokens::check_usable(token, now)?;
        // With the key and a token, another machine may take the place of one that is gone, as when a disk has moved.
        let succeeds = |node: &Node| node.record.has_key(&key) && node.offline_since.is_some();
        if known.is_some_and(|node| !is_this(node) && !succeeds(node)) {
            return Err(Refusal::Denied(format!(
                "the name {name} is taken by another machine; pick one with --name, or free it with `controller node remove {name}`"
            )));
        }
        let machine = facts.machine.clone();
        let (address, facts) = read_facts(facts)?;
        // The stream that is open says which boot is the node, and a clone's joining must not change that.
        let facts = known.filter(|node| node.offline_since.is_none()).map_or(facts, |node| node.record.facts.clone());
        token.used += 1;
        let record = NodeRecord {
            name: name.clone(),
            labels: token.labels.clone(),
            key,
            machine,
            clones: known
                .iter()
                .flat_map(|node| &node.record.clones)
                .filter(|boot| **boot != facts.boot_id)
                .cloned()
                .collect(),
            previous_boot: String::new(),
            token: token.digest.clone(),
            address,
            facts,
            drained: self.drained.contains(&name),
            authority: known.map(|node| node.record.authority.clone()).unwrap_or_default(),
            next_key: None,
            used_by: None,
        };
        effects.records.extend([Record::Token(token.clone()), Record::Node(record.clone())]);
        let offline_since = known.map_or(Some(now.steady), |node| node.offline_since);
        self.put(Node::new(record, offline_since));
        Ok(())
    }

    pub(crate) fn connect(
        &mut self,
        name: &NodeName,
        key: &str,
        facts: ReportedFacts,
        now: Now,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let (node, address, facts) = self.recognise(name, key, facts, now, effects)?;
        if facts.boot_id != node.record.facts.boot_id {
            node.record.previous_boot.clone_from(&node.record.facts.boot_id);
        }
        if node.record.key != key {
            node.set_keys(key, None, effects);
        }
        node.set_facts(address, facts, effects);
        if node.offline_since.take().is_some() {
            node.online_since = now.steady;
        }
        Ok(())
    }

    /// Only the machine that is the node may, so that no clone can lock it out.
    pub(crate) fn announce_key(&mut self, change: KeyChange, now: Now, effects: &mut Effects) -> Result<(), Refusal> {
        let KeyChange { node, key, next_key, facts } = change;
        let (node, ..) = self.recognise(&node, &key, facts, now, effects)?;
        node.set_keys(&key, Some(next_key), effects);
        Ok(())
    }

    pub(crate) fn note_authority(&mut self, name: &NodeName, authority: String, effects: &mut Effects) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| node.record.authority != authority) {
            node.record.authority = authority;
            effects.store(Record::Node(node.record.clone()));
        }
    }

    /// For facts that change while the node is connected. Only a new stream can show another boot.
    pub(crate) fn update_facts(&mut self, name: &NodeName, facts: ReportedFacts, effects: &mut Effects) {
        if let (Some(node), Ok((address, facts))) = (self.nodes.get_mut(name), read_facts(facts))
            && facts.boot_id == node.record.facts.boot_id
        {
            node.set_facts(address, facts, effects);
        }
    }

    /// Turns away a caller that is not the node, though it may have its key.
    pub(crate) fn recognise(
        &mut self,
        name: &NodeName,
        key: &str,
        facts: ReportedFacts,
        now: Now,
        effects: &mut Effects,
    ) -> Result<(&mut Node, String, Arc<Facts>), Refusal> {
        let node =
            self.nodes.get_mut(name).filter(|node| node.record.has_key(key)).ok_or_else(|| not_enrolled(name))?;
        let other_machine = facts.machine != node.record.machine;
        let (address, facts) = read_facts(facts)?;
        let boot = facts.boot_id.clone();
        let refusal = if other_machine || node.record.clones.contains(&boot) {
            if node.contenders.iter().all(|contender| contender.boot != boot) {
                effects.warnings.push(format!("a clone of {name} dials from {address}"));
            }
            Refusal::Denied(format!(
                "this machine has a copy of the state of {name}, and gets no work; run `stoker-agent leave` here and join with a token or, if it takes that machine's place, `stoker-agent join TOKEN --name {name}`"
            ))
        } else if node.contenders.iter().any(|contender| contender.boot == boot && contender.is_original) {
            effects.warnings.push(format!("the machine at {} is a clone of {name}", node.record.address));
            push_bounded(&mut node.record.clones, node.record.facts.boot_id.clone());
            node.contenders.retain(|contender| contender.boot != boot);
            return Ok((node, address, facts));
        } else if node.offline_since.is_none() && boot != node.record.facts.boot_id {
            // After a power cut the old stream is dead, and writing to it is the quickest way to find that out.
            effects.send(name, ToNode::RollCall(boot.clone()));
            Refusal::NotNow(format!("{name} is still connected from another boot"))
        } else {
            return Ok((node, address, facts));
        };
        node.contenders.retain(|contender| contender.boot != boot);
        push_bounded(
            &mut node.contenders,
            Contender { boot, address, seen: now.steady, other_machine, is_original: false },
        );
        Err(refusal)
    }

    /// The node has answered a roll call, so that other boot is running at the same time. The later of the two is the
    /// clone. If that is the one that is connected, the other takes over when it next dials.
    pub(crate) fn answered(&mut self, name: &NodeName, boot: String, effects: &mut Effects) {
        if let Some(node) = self.nodes.get_mut(name).filter(|node| !node.record.clones.contains(&boot))
            && let Some(contender) = node.contenders.iter_mut().find(|contender| contender.boot == boot)
        {
            contender.is_original = boot == node.record.previous_boot;
            if !contender.is_original {
                effects.warnings.push(format!("a clone of {name} dials from {}", contender.address));
                push_bounded(&mut node.record.clones, boot);
                effects.store(Record::Node(node.record.clone()));
            }
        }
    }

    pub fn verify(&self, name: &NodeName, key: &str) -> Result<(), Refusal> {
        self.node(name).filter(|node| node.record.has_key(key)).map(drop).ok_or_else(|| not_enrolled(name))
    }

    pub(crate) fn remove(&mut self, name: &NodeName, effects: &mut Effects) -> Result<(), Refusal> {
        self.enrolled(name)?;
        self.take(name);
        self.drained.remove(name);
        effects.store(Record::NodeRemoved(name.clone()));
        Ok(())
    }

    pub(crate) fn assume_online(&mut self, name: &NodeName) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.offline_since = None;
        }
    }

    pub(crate) fn disconnect(&mut self, name: &NodeName, silent: Duration, now: Now) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.offline_since.get_or_insert(now.steady.saturating_sub(silent).max(node.online_since));
        }
    }
}

fn not_enrolled(name: &NodeName) -> Refusal {
    Refusal::Denied(format!(
        "{name} is not enrolled with this key, as after `controller node remove`; join again with a token"
    ))
}

fn push_bounded<T>(clones: &mut Vec<T>, clone: T) {
    clones.push(clone);
    clones.drain(..clones.len().saturating_sub(MAX_CLONES));
}

/// Gives the node's address and its facts, each held to its form.
fn read_facts(reported: ReportedFacts) -> Result<(String, Arc<Facts>), Refusal> {
    let address: IpAddr =
        reported.address.parse().map_err(|_| Refusal::Invalid("the node's address is not an IP address".into()))?;
    Ok((address.to_string(), Arc::new(reported.facts.sanitised())))
}
