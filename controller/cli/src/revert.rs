//! `rollback` and `destroy`.

use stoker_proto::{DestroyRequest, Nothing, RollbackRequest};

use super::arguments::Following;
use super::client::{self, Client};
use super::{Outcome, follow, text};

pub async fn rollback(
    client: Client,
    stack: String,
    revision: Option<u32>,
    allow_removal: bool,
    following: &Following,
    json: bool,
) -> Outcome {
    let request = &RollbackRequest {
        run: client::new_run_id()?,
        stack,
        revision,
        timeout_ms: following.timeout_ms(),
        allow_removal,
    };
    let start = async { Ok(client.insist(|mut api| async move { api.rollback(request.clone()).await }).await?) };
    follow::start_and_follow(&client, &request.stack, &request.run, start, following, json).await
}

pub async fn destroy(client: Client, stack: String, yes: bool, following: &Following, json: bool) -> Outcome {
    if !yes {
        ask(&client, &stack).await?;
    }
    let request = &DestroyRequest { run: client::new_run_id()?, stack, timeout_ms: following.timeout_ms() };
    let start = async { Ok(client.insist(|mut api| async move { api.destroy(request.clone()).await }).await?) };
    follow::start_and_follow(&client, &request.stack, &request.run, start, following, json).await?;
    say_what_is_left(client, &request.stack).await
}

async fn say_what_is_left(mut client: Client, stack: &str) -> Outcome {
    let nodes = client.api.list_nodes(Nothing {}).await?.into_inner().nodes;
    let names: Vec<_> = nodes.iter().filter(|node| node.reserved_for == stack).map(|node| node.name.as_str()).collect();
    if !names.is_empty() {
        text::say(format!(
            "Left behind on {}: packages, stopped services, and what the scripts wrote, which may hold secrets.\n\
             No other stack takes these nodes. Wipe them, and then run: controller node release {}",
            text::some_of(&names),
            names.join(" ")
        ));
    }
    Ok(())
}

async fn ask(client: &Client, stack: &str) -> Outcome {
    let nodes = follow::fetch_nodes(client, stack).await?.nodes;
    let names: Vec<_> = nodes.iter().map(|node| node.name.as_str()).collect();
    let on = format!("{} ({})", text::count(names.len(), "node"), text::some_of(&names));
    let question = format!(
        "This stops the services of {stack}, runs its undo scripts and removes its files on {on}.\nDestroy it?"
    );
    text::confirm(&question, &format!("to destroy {stack}"), format!("{stack} was not destroyed"))
}
