//! The API's messages in the words and the JSON that the command line, the web page and webhooks share.

use std::collections::HashMap;
use std::hash::Hash;
use std::time::{Duration, UNIX_EPOCH};

use serde_json::{Value as Json, json};
use stoker_proto::{Cause, Event, Node, Role, RunState, RunSummary, Task, TaskState, stack_node_list};

pub fn word(state: TaskState) -> String {
    state.as_str_name().trim_start_matches("TASK_STATE_").to_lowercase()
}

pub fn run_word(state: RunState) -> String {
    state.as_str_name().trim_start_matches("RUN_STATE_").to_lowercase()
}

pub fn role_word(role: Role) -> String {
    role.as_str_name().trim_start_matches("ROLE_").to_lowercase()
}

pub fn is_failure(task: &Task) -> bool {
    matches!(task.state(), TaskState::Failed | TaskState::Interrupted)
}

/// It waits for something other than its own node's earlier steps.
pub fn is_held_up(task: &Task) -> bool {
    matches!(task.state(), TaskState::Waiting | TaskState::Running) && !task.queued && !task.message.is_empty()
}

/// Gathers the tasks that have the same key: the first of each kind, with the nodes of them all.
pub fn alike<'a, K: Eq + Hash>(
    tasks: impl Iterator<Item = &'a Task>,
    key: impl Fn(&Task) -> K,
) -> Vec<(&'a Task, Vec<&'a str>)> {
    gather(tasks.map(|task| (key(task), task, task.node.as_str())))
}

/// Takes keys, items and nodes.
pub fn gather<'a, K: Eq + Hash, T>(items: impl Iterator<Item = (K, T, &'a str)>) -> Vec<(T, Vec<&'a str>)> {
    let mut kinds = Vec::<(T, Vec<&str>)>::new();
    let mut positions = HashMap::new();
    for (key, item, node) in items {
        let position = *positions.entry(key).or_insert(kinds.len());
        match kinds.get_mut(position) {
            Some((_, nodes)) => nodes.push(node),
            None => kinds.push((item, vec![node])),
        }
    }
    kinds
}

pub fn cause_word(cause: Cause) -> String {
    cause.as_str_name().trim_start_matches("CAUSE_").to_lowercase()
}

pub fn summary_json(summary: &RunSummary) -> Json {
    json!({
        "stack": summary.stack,
        "revision": summary.revision,
        "run": summary.id,
        "state": run_word(summary.state()),
        "cause": cause_word(summary.cause()),
        "what": summary.what,
        "rolled_back_by": Some(&summary.rolled_back_by).filter(|run| !run.is_empty()),
        "continued_by": Some(&summary.continued_by).filter(|run| !run.is_empty()),
        "message": summary.message,
        "operator": summary.operator,
        "started_at": time(summary.started_at),
        "ended_at": summary.ended_at.map(time),
    })
}

pub fn task_json(task: &Task) -> Json {
    json!({
        "node": task.node,
        "state": word(task.state()),
        "message": task.message,
        "attempts": task.attempt,
        "exit_status": task.exit_status,
        "signal": task.signal,
        "tail": task.tail,
        "started_at": task.started_at.map(time),
        "ended_at": task.ended_at.map(time),
    })
}

pub fn member_json(node: &stack_node_list::Node) -> Json {
    let step = |step: &stack_node_list::Step| json!({"name": step.name, "revision": step.revision, "succeeded": step.succeeded});
    let health = Some(&node.health).filter(|health| !health.is_empty());
    json!({
        "name": node.name,
        "state": if node.online { "online" } else { "offline" },
        "groups": node.groups,
        "health": health,
        "since": health.map(|_| time(node.since)),
        "trouble": node.trouble, "traffic": node.traffic,
        "replaced": node.replaced,
        "revision": node.revision,
        "behind": node.behind,
        "ahead": node.ahead,
        "drift": node.drift,
        "steps": node.steps.iter().map(step).collect::<Json>(),
    })
}

pub fn presence(node: &Node) -> &'static str {
    if node.online { "online" } else { "offline" }
}

pub fn node_json(node: &Node) -> Json {
    let facts = node.facts.clone().unwrap_or_default();
    let interface = |(name, interface): (&String, &stoker_proto::Interface)| {
        (name.clone(), json!({"mac": interface.mac, "addresses": interface.addresses}))
    };
    json!({
        "name": node.name,
        "address": facts.address,
        "labels": node.labels,
        "state": presence(node),
        "drained": node.drained,
        "reserved_for": Some(&node.reserved_for).filter(|stack| !stack.is_empty()),
        "copies": node.copies,
        "facts": {
            "addresses": facts.addresses,
            "hostname": facts.hostname,
            "os": facts.os,
            "os_version": facts.os_version,
            "os_family": facts.os_family,
            "os_codename": facts.os_codename,
            "fqdn": facts.fqdn,
            "kernel": facts.kernel,
            "virtualization": facts.virtualization,
            "interfaces": facts.interfaces.iter().map(interface).collect::<Json>(),
            "architecture": facts.architecture,
            "cpus": facts.cpus,
            "memory": facts.memory,
            "boot_id": facts.boot_id,
            "agent_version": facts.agent_version,
            "package_manager": facts.package_manager,
            "abilities": facts.abilities,
        },
    })
}

/// RFC 3339, in UTC.
pub fn time(milliseconds: i64) -> String {
    let latest = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(milliseconds.clamp(0, latest).unsigned_abs()))
        .to_string()
}

pub fn event_json(event: &Event) -> Json {
    let mut json =
        json!({"sequence": event.sequence, "time": time(event.at), "kind": event.kind, "message": event.message});
    event.about.iter().for_each(|(key, value)| json[key] = value.as_str().into());
    json
}

pub fn unmanaged(plan: &stoker_plan::Plan) -> Vec<stoker_proto::Unmanaged> {
    let convert =
        |stoker_plan::Unmanaged { name, kind, property }| stoker_proto::Unmanaged { name, r#type: kind, property };
    plan.unmanaged.iter().cloned().map(convert).collect()
}
