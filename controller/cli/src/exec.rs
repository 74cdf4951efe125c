//! `exec`: one command on many nodes.

use std::collections::HashMap;

use stoker_client::shown;
use stoker_proto::{ExecRequest, LogsRequest};

use super::client::{self, Client};
use super::follow::{self, Interrupt};
use super::progress::Progress;
use super::{Outcome, arguments, fleet, logs, text};

pub async fn exec(client: Client, options: arguments::Exec, json: bool) -> Outcome {
    let request = ExecRequest {
        run: client::new_run_id()?,
        select: fleet::labels(options.select)?,
        arguments: options.command,
        nodes: options.nodes.iter().map(ToString::to_string).collect(),
        batch: options.batch,
        skip_offline: options.skip_offline,
        timeout_ms: options.timeout.as_millis() as u64,
    };
    Interrupt::listen()?.or_leave(&request.run, run(&client, &request, json)).await
}

async fn run(client: &Client, request: &ExecRequest, json: bool) -> Outcome {
    client.insist(|mut api| async move { api.exec(request.clone()).await }).await?;

    let mut outputs = HashMap::<String, String>::new();
    let logs = LogsRequest { of: Some(client::of_run(&request.run)), follow: true, ..LogsRequest::default() };
    let printing = logs::each_line(client, logs, |part, line| match json {
        true => {
            outputs.entry(part.node.clone()).or_default().push_str(line);
            None
        }
        false => Some(format!("{} | {}", part.node, logs::printable(line))),
    });
    let (run, ()) = tokio::try_join!(follow::watch(client, client::of_run(&request.run), Progress::Waits), printing)?;

    if json {
        let results = run.tasks.iter().map(|task| {
            let mut result = shown::task_json(task);
            result["output"] = outputs.remove(&task.node).unwrap_or_default().into();
            result
        });
        text::print_json(&results.collect())?;
    }
    // A command that exited with 0 has a message too if some of its output is lost.
    let remarkable = run.tasks.iter().filter(|task| task.exit_status != Some(0) || !task.message.is_empty());
    for (task, nodes) in shown::alike(remarkable, |task| task.message.clone()) {
        text::say(format!("{}: {}", text::some_of(&nodes), text::harmless(&task.message)));
    }
    run.outcome()
}
