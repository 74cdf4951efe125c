//! A node, as the operator's API shows it.

use stoker_proto::{Facts, Node};
use stoker_scheduler::{self as scheduler, Now};

pub fn show(node: &scheduler::Node, now: Now) -> Node {
    let record = node.record.clone();
    let stoker_plan::Facts {
        addresses,
        hostname,
        os,
        os_version,
        architecture,
        cpus,
        memory,
        boot_id,
        agent_version,
        package_manager,
        abilities,
    } = record.facts;
    let facts = Facts {
        address: record.address,
        machine: record.machine,
        addresses,
        hostname,
        os,
        os_version,
        architecture,
        cpus,
        memory,
        boot_id,
        agent_version,
        package_manager,
        abilities,
    };
    Node {
        name: record.name.to_string(),
        labels: record.labels,
        facts: Some(facts),
        online: node.offline_since.is_none(),
        copies: node.clones(now).into_iter().map(Into::into).collect(),
    }
}
