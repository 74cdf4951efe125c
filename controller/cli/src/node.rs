//! `node show`, `label`, `replace`, `release` and `remove`, and the way to its other commands.

use serde_json::json;
use stoker_client::shown;
use stoker_model::names::{NodeName, show_labels};
use stoker_model::problem::suggestion;
use stoker_proto::{Consequences, LabelRequest, Node, NodeRequest, Nothing, ReplaceRequest};

use super::client::Client;
use super::{Failure, Outcome, arguments, fleet, follow, install, maintenance, report, text};

pub async fn node(mut client: Client, command: arguments::Node, json: bool) -> Outcome {
    match command {
        arguments::Node::Add(options) => install::ssh::add(client, options, json).await,
        arguments::Node::Show { name } => show(client, &name, json).await,
        arguments::Node::Label { name, labels, unset, yes, dry_run, allow_removal, force } => {
            let request = LabelRequest {
                node: name.to_string(),
                set: fleet::labels(labels)?,
                unset,
                dry_run: true,
                allow_removal,
                force,
            };
            let Consequences { lines: effects, needs_allow_removal, .. } =
                client.api.label_node(request.clone()).await?.into_inner();
            let labels = find(&mut client, &name).await?.labels;
            for key in request.unset.iter().filter(|key| !labels.contains_key(*key)) {
                text::warn(format!("{name} has no label `{key}`{}", suggestion(key, labels.keys())));
            }
            let differs = request.unset.iter().any(|key| labels.contains_key(key))
                || request.set.iter().any(|(key, value)| labels.get(key) != Some(value));
            // The controller then refuses it, so there is nothing to ask.
            let is_refused = needs_allow_removal && !allow_removal;
            let shown = if effects.is_empty() { "No stack is affected.".into() } else { effects.join("\n") };
            if json {
                text::say(shown)
            } else {
                text::print(shown)?
            }
            if !dry_run && !yes && !is_refused && !effects.is_empty() {
                text::confirm(
                    "Change the labels?",
                    "to change the labels",
                    format!("the labels of {name} were not changed"),
                )?;
            }
            if !dry_run {
                client.api.label_node(LabelRequest { dry_run, ..request }).await?;
                text::say(if differs {
                    format!("Changed the labels of {name}.")
                } else {
                    format!("The labels of {name} are as they were.")
                });
            }
            if json {
                text::print_json(
                    &json!({"node": name, "changed": differs && !dry_run, "effects": effects, "needs_allow_removal": needs_allow_removal}),
                )
            } else {
                Ok(())
            }
        }
        arguments::Node::Drain { name, following } => maintenance::drain(client, name, &following, json).await,
        arguments::Node::Resume { name, following } => maintenance::resume(client, name, &following, json).await,
        arguments::Node::Replace { name, cancel } => {
            let effects =
                client.api.replace_node(ReplaceRequest { node: name.to_string(), cancel }).await?.into_inner().lines;
            if json {
                text::print_json(&json!({"node": name, "effects": effects}))
            } else {
                text::print(effects.join("\n"))
            }
        }
        arguments::Node::Release { names } => {
            for name in &names {
                client.api.release_node(NodeRequest { node: name.to_string() }).await?;
                text::say(format!("Released {name}. Any stack may take it."));
            }
            if json { text::print_json(&json!({"released": names})) } else { Ok(()) }
        }
        arguments::Node::Remove { name } => {
            client.api.remove_node(NodeRequest { node: name.to_string() }).await?;
            if json {
                return text::print_json(&json!({"removed": name}));
            }
            text::print(format!("Removed {name}. What was deployed there keeps running."))
        }
    }
}

async fn find(client: &mut Client, name: &NodeName) -> Outcome<Node> {
    let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
    let unknown = || Failure::BadInput(format!("there is no node {name}; `controller nodes` lists them"));
    nodes.into_iter().find(|node| node.name == **name).ok_or_else(unknown)
}

async fn show(mut client: Client, name: &NodeName, json: bool) -> Outcome {
    let node = find(&mut client, name).await?;
    let mut places = Vec::new();
    for stack in
        client.api.list_stacks(Nothing {}).await?.into_inner().stacks.into_iter().filter_map(|stack| stack.last_run)
    {
        let own = follow::fetch_nodes(&client, &stack.stack).await?.nodes.into_iter().find(|node| node.name == **name);
        places.extend(own.map(|own| (stack.stack, own)));
    }
    if json {
        let mut described = shown::node_json(&node);
        described["stacks"] = places.iter().map(|(stack, own)| (stack.clone(), shown::member_json(own))).collect();
        return text::print_json(&described);
    }
    let facts = node.facts.clone().unwrap_or_default();
    let rows = [
        format!("name\t{name}"),
        format!("state\t{}", fleet::state(&node)),
        format!("address\t{}", facts.address),
        format!("labels\t{}", show_labels(&node.labels)),
        format!(
            "system\t{} {}, {}, {}, {}",
            facts.os,
            facts.os_version,
            facts.architecture,
            text::count(facts.cpus as usize, "CPU"),
            indicatif::HumanBytes(facts.memory)
        ),
        format!("agent\t{}", facts.agent_version),
    ];
    let clones = node.copies.iter().map(|address| format!("clone\t{address}"));
    let places = places
        .iter()
        .map(|(stack, own)| format!("stack\t{stack}: {}", report::member_cells(own).replace('\t', " ").trim()));
    text::print(text::table(rows.into_iter().chain(clones).chain(places)))
}
