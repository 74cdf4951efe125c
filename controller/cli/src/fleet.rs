//! `nodes`, `controllers` and `token`.

use serde_json::{Value as Json, json};
use stoker_client::shown::{self, node_json, presence};
use stoker_model::names::{Labels, show_labels};
use stoker_proto::controller_list::Controller;
use stoker_proto::{CreateTokenRequest, CreateTokenResponse, Node, NodeFilter, Nothing, RevokeTokenRequest, Token};

use super::arguments::NodeOrLabel;
use super::client::Client;
use super::{Failure, Outcome, arguments, text};

/// Such as "online, drained".
pub fn state(node: &Node) -> String {
    let drained = if node.drained { ", drained" } else { "" };
    let reserved =
        if node.reserved_for.is_empty() { String::new() } else { format!(", reserved for {}", node.reserved_for) };
    format!("{}{drained}{reserved}", presence(node))
}

pub async fn nodes(mut client: Client, json: bool) -> Outcome {
    let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
    if json {
        return text::print_json(&nodes.iter().map(node_json).collect());
    }
    let row = |node: &Node| {
        let facts = node.facts.clone().unwrap_or_default();
        format!(
            "{}\t{}\t{}\t{} {}\t{}\t{}",
            node.name,
            facts.address,
            state(node),
            facts.os,
            facts.os_version,
            facts.agent_version,
            show_labels(&node.labels)
        )
    };
    text::print(text::table(
        ["NAME\tADDRESS\tSTATE\tOS\tAGENT\tLABELS".into()].into_iter().chain(nodes.iter().map(row)),
    ))?;
    let advice = "it gets no work; run `stoker-agent leave` there, and join it with a token";
    let clones = nodes.iter().flat_map(|node| node.copies.iter().map(|address| (&node.name, address)));
    clones
        .map(|(name, address)| format!("{name}: a clone of it dials from {address}; {advice}"))
        .try_for_each(text::print)
}

pub async fn controllers(mut client: Client, json: bool) -> Outcome {
    let controllers = client.api.list_controllers(Nothing {}).await?.into_inner().controllers;
    let state = |controller: &Controller| match controller {
        Controller { drives: true, .. } => "driving",
        Controller { alive: true, .. } => "relaying",
        _ => "silent",
    };
    if json {
        let describe = |controller: &Controller| json!({"addresses": controller.addresses, "state": state(controller), "version": controller.version});
        return text::print_json(&controllers.iter().map(describe).collect());
    }
    let row = |controller: &Controller| {
        format!("{}\t{}\t{}", controller.addresses.join(","), state(controller), controller.version)
    };
    text::print(text::table(["ADDRESSES\tSTATE\tVERSION".into()].into_iter().chain(controllers.iter().map(row))))
}

/// Labels from the command line. A key that is given two values is a mistake, whichever would win.
pub fn labels(pairs: Vec<(String, String)>) -> Outcome<Labels> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        if labels.insert(key.clone(), value.clone()).is_some_and(|earlier| earlier != value) {
            return Err(Failure::BadInput(format!("the label {key} is given two values, and a node has only one")));
        }
    }
    Ok(labels)
}

pub fn node_filter(picks: &[NodeOrLabel]) -> Outcome<NodeFilter> {
    let mut names = Vec::new();
    let mut pairs = Vec::new();
    for pick in picks {
        match pick {
            NodeOrLabel::Node(name) => names.push(name.to_string()),
            NodeOrLabel::Label(key, value) => pairs.push((key.clone(), value.clone())),
        }
    }
    Ok(NodeFilter { names, labels: labels(pairs)? })
}

pub async fn create_token(client: &mut Client, options: arguments::NewToken) -> Outcome<CreateTokenResponse> {
    let request = CreateTokenRequest {
        labels: labels(options.labels)?,
        uses: options.uses,
        ttl_ms: options.ttl.as_millis() as u64,
    };
    Ok(client.api.create_token(request).await?.into_inner())
}

pub async fn token(mut client: Client, command: arguments::Token, json: bool) -> Outcome {
    match command {
        arguments::Token::Create(options) => {
            let created = create_token(&mut client, options).await?;
            let mut described = token_json(&created.token.unwrap_or_default());
            described["token"] = created.text.clone().into();
            if json { text::print_json(&described) } else { text::print(created.text) }
        }
        arguments::Token::List => {
            let tokens = client.api.list_tokens(Nothing {}).await?.into_inner().tokens;
            if json {
                return text::print_json(&tokens.iter().map(token_json).collect());
            }
            let row = |token: &Token| {
                let limit = token.uses.map(|uses| format!(" of {uses}")).unwrap_or_default();
                format!(
                    "{}\t{}\t{}{limit}\t{}\t{}",
                    token.id,
                    validity(token),
                    token.used,
                    shown::time(token.expires_at),
                    show_labels(&token.labels)
                )
            };
            text::print(text::table(
                ["ID\tSTATE\tUSED\tEXPIRES\tLABELS".into()].into_iter().chain(tokens.iter().map(row)),
            ))
        }
        arguments::Token::Revoke { token } => {
            client.api.revoke_token(RevokeTokenRequest { token }).await?;
            if json {
                text::print_json(&json!({"revoked": true}))
            } else {
                text::print("Revoked. Nodes that joined with it stay enrolled.")
            }
        }
    }
}

fn validity(token: &Token) -> &'static str {
    match token.uses {
        _ if token.revoked => "revoked",
        Some(uses) if token.used >= uses => "used-up",
        _ if token.expires_at <= text::now() => "expired",
        _ => "valid",
    }
}

fn token_json(token: &Token) -> Json {
    json!({"id": token.id, "state": validity(token), "labels": token.labels, "uses": token.uses, "used": token.used, "expires_at": shown::time(token.expires_at)})
}
