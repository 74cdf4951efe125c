//! The nodes that `render` has templates see: the fleet's, or made-up ones.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use stoker_model::facts::{Facts, ReportedFacts};
use stoker_model::names::{StackName, selects};
use stoker_plan::{GroupRule, Member, Members, Plan};
use stoker_proto::{Node, Nothing, StackRequest};
use tonic::Code;

use crate::Outcome;
use crate::client::Client;

/// The first address of a network that is kept for documentation.
const EXAMPLE_NETWORK: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 0);

/// As many for each group as its `count`, or else one. Each is a Debian machine with the labels that its group selects.
pub fn made_up(plan: &Plan) -> Outcome<Members> {
    let mut address = EXAMPLE_NETWORK.to_bits();
    let mut member = |group: &GroupRule, index: usize| {
        address += 1;
        let address = Ipv4Addr::from_bits(address).to_string();
        let name = format!("{}-{index}", group.name).replace(['_', '/'], "-");
        let facts = Facts {
            addresses: vec![address.clone()],
            hostname: name.clone(),
            fqdn: name.clone(),
            os: "debian".into(),
            os_version: "12".into(),
            os_family: "debian".into(),
            os_codename: "bookworm".into(),
            package_manager: "apt".into(),
            kernel: "6.1.0-0-amd64".into(),
            virtualization: "kvm".into(),
            architecture: "x86_64".into(),
            cpus: 2,
            memory: 4 << 30,
            ..Facts::default()
        };
        let name = name.parse().map_err(|cause| anyhow::anyhow!("cannot make up a node: {cause}"))?;
        Ok(Member { name, address, labels: group.select.clone(), facts: facts.into(), index: index as u32 })
    };
    plan.groups.iter().map(|group| (0..group.count.unwrap_or(1)).map(|index| member(group, index)).collect()).collect()
}

/// Each group's present members with their indexes, and then other nodes that it selects, up to its `count`.
pub async fn of_fleet(mut client: Client, stack: &StackName, plan: &Plan) -> Outcome<Members> {
    let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
    let present = match client.api.stack_nodes(StackRequest { stack: stack.to_string() }).await {
        Err(status) if status.code() == Code::NotFound => Vec::new(),
        listed => listed?.into_inner().nodes,
    };
    let of_group = |group: &GroupRule| {
        let index_in_group = present.iter().filter_map(|node| Some((&*node.name, *node.groups.get(&*group.name)?)));
        members(group, &nodes, &index_in_group.collect())
    };
    Ok(plan.groups.iter().map(of_group).collect())
}

fn members(group: &GroupRule, nodes: &[Node], indexes: &BTreeMap<&str, u32>) -> Vec<Member> {
    let is_selected = |node: &&Node| selects(&group.select, &node.labels);
    let mut selected: Vec<_> = nodes.iter().filter(is_selected).collect();
    selected.sort_by_key(|node| indexes.get(&*node.name).copied().unwrap_or(u32::MAX));
    selected.truncate(group.count.unwrap_or(usize::MAX));
    let taken: BTreeSet<_> = indexes.values().copied().collect();
    let mut free = (0..).filter(|index| !taken.contains(index));
    let member = |node: &Node| {
        let index = indexes.get(&*node.name).copied().or_else(|| free.next())?;
        let ReportedFacts { address, facts, .. } = node.facts.clone().unwrap_or_default().into();
        Some(Member { name: node.name.parse().ok()?, address, labels: node.labels.clone(), facts: facts.into(), index })
    };
    let mut members: Vec<_> = selected.into_iter().filter_map(member).collect();
    members.sort_by_key(|member| member.index);
    members
}
