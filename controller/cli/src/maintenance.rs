//! `restart`, `node drain` and `node resume`.

use serde_json::json;
use stoker_model::names::NodeName;
use stoker_proto::{Consequences, MaintenanceRequest, NodeFilter, RestartRequest};

use super::arguments::{Following, Restart};
use super::client::{self, Client};
use super::follow::{self, Interrupt};
use super::{Failure, Outcome, text};

pub async fn restart(client: Client, options: Restart, json: bool) -> Outcome {
    let names = options.nodes.iter().map(ToString::to_string).collect();
    let request = &RestartRequest {
        run: client::new_run_id()?,
        stack: options.stack,
        steps: options.steps,
        nodes: Some(NodeFilter { names, ..NodeFilter::default() }),
        timeout_ms: options.following.timeout_ms(),
        skip_offline: options.skip_offline,
    };
    let start = async { Ok(client.insist(|mut api| async move { api.restart(request.clone()).await }).await?) };
    follow::start_and_follow(&client, &request.stack, &request.run, start, &options.following, json).await
}

pub async fn drain(client: Client, node: NodeName, following: &Following, json: bool) -> Outcome {
    let started = client.api.clone().drain_node(request(&node, following)?).await?.into_inner();
    let done = format!("{node} is drained. `controller node resume {node}` puts it back.");
    let failed = format!(
        "{node} counts as drained, and some of its services still run; the controller keeps trying to stop them until `controller node resume {node}`"
    );
    follow_all(&client, &node, started, following, json, Endings { done, failed }).await
}

pub async fn resume(client: Client, node: NodeName, following: &Following, json: bool) -> Outcome {
    let started = client.api.clone().resume_node(request(&node, following)?).await?.into_inner();
    let done = format!("{node} is in service.");
    let failed =
        format!("{node} is no longer drained, and some of its steps are not up; fix that, and repeat the command");
    follow_all(&client, &node, started, following, json, Endings { done, failed }).await
}

fn request(node: &NodeName, following: &Following) -> Outcome<MaintenanceRequest> {
    Ok(MaintenanceRequest { run: client::new_run_id()?, node: node.to_string(), timeout_ms: following.timeout_ms() })
}

/// The command's last line.
struct Endings {
    done: String,
    failed: String,
}

/// The runs go on side by side, and are shown one after another.
async fn follow_all(
    client: &Client,
    node: &NodeName,
    started: Consequences,
    following: &Following,
    json: bool,
    endings: Endings,
) -> Outcome {
    let Consequences { lines, runs, .. } = started;
    lines.iter().for_each(|line| text::say(text::harmless(line)));
    let interrupt = Interrupt::listen()?;
    let mut reports = Vec::new();
    let mut has_failed = false;
    for run in &runs {
        if following.detach {
            text::say(follow::how_to_follow(run));
            reports.push(json!({"run": run}));
        } else {
            let (run, report) = interrupt.or_leave(run, follow::one_run(client, client::of_run(run), json)).await?;
            has_failed |= run.outcome().is_err();
            reports.push(report);
        }
    }
    if json {
        text::print_json(&json!({"node": node, "notices": lines, "runs": reports}))?;
    }
    match has_failed {
        true => Err(Failure::Failed(endings.failed)),
        false if json || (following.detach && !runs.is_empty()) => Ok(()),
        false => text::print(endings.done),
    }
}
