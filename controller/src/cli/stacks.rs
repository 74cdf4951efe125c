//! `status`, `outputs` and `cancel`.

use serde_json::{Map, Value as Json};
use stoker_proto::{Nothing, OutputsRequest};

use super::client::{self, Client};
use super::follow::{self, Interrupt};
use super::progress::Progress;
use super::{Failure, Outcome, report, text};

pub async fn status(mut client: Client, stack: Option<String>, wait: bool, json: bool) -> Outcome {
    let stack = match stack {
        Some(stack) => stack,
        None => match client.api.list_stacks(Nothing {}).await?.into_inner().runs.as_slice() {
            [only] if wait => only.stack.clone(),
            _ if wait => {
                return Err(Failure::BadInput("name the stack to wait for; `controller status` lists them".into()));
            }
            runs if json => return text::print_json(&runs.iter().map(report::summary_json).collect()),
            runs => {
                let row = |run: &stoker_proto::RunSummary| {
                    let state = report::run_word(run.state()).replace('_', " ");
                    format!(
                        "{}\t{}\t{state}\t{}\t{}",
                        run.stack,
                        run.revision,
                        text::time(run.started_at),
                        run.operator
                    )
                };
                return text::print(text::table(
                    ["STACK\tREVISION\tSTATE\tSTARTED\tBY".into()].into_iter().chain(runs.iter().map(row)),
                ));
            }
        },
    };
    if wait {
        return Interrupt::listen()?
            .or_leave(&stack, follow::to_the_end(&client, client::of_stack(&stack), json))
            .await;
    }
    let run = follow::snapshot(&client, client::of_stack(&stack)).await?;
    if json {
        return text::print_json(&report::json(&run));
    }
    let parts = [report::steps(&run)].into_iter().chain(report::failures(&run, false)).chain([report::verdict(&run)]);
    parts.filter(|part| !part.is_empty()).try_for_each(text::print)
}

pub async fn fetch_outputs(client: &Client, stack: &str) -> Outcome<Map<String, Json>> {
    let reply = client.api.clone().outputs(OutputsRequest { stack: stack.into() }).await?.into_inner();
    Ok(serde_json::from_str(&reply.json).map_err(anyhow::Error::from)?)
}

pub fn show_outputs(outputs: &Map<String, Json>) -> String {
    let line = |(name, value): (&String, &Json)| {
        format!("{name} = {}", value.as_str().map_or_else(|| value.to_string(), Into::into))
    };
    text::harmless(&outputs.iter().map(line).collect::<Vec<_>>().join("\n"))
}

pub async fn outputs(client: Client, stack: String, json: bool) -> Outcome {
    match fetch_outputs(&client, &stack).await? {
        outputs if json => text::print_json(&outputs.into()),
        outputs if outputs.is_empty() => {
            text::say(format!("{stack} declares no outputs"));
            Ok(())
        }
        outputs => text::print(show_outputs(&outputs)),
    }
}

/// Returns once the run's scripts have been stopped.
pub async fn cancel(mut client: Client, stack: String, json: bool) -> Outcome {
    let summary = client.api.cancel(client::of_stack(&stack)).await?.into_inner();
    let run = follow::watch(&client, client::of_run(&summary.id), Progress::Waits).await?;
    report::failures(&run, true).into_iter().for_each(text::say);
    if json { text::print_json(&report::json(&run)) } else { text::print(report::verdict(&run)) }
}
