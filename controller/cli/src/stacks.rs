//! `status`, `history`, `outputs` and `cancel`.

use stoker_client::shown;
use stoker_proto::{Nothing, RunState, RunSummary, StackNodeList, StackRequest, stack_list};

use super::client::{self, Client};
use super::follow::{self, Interrupt};
use super::progress::Progress;
use super::{Failure, Outcome, report, text, unmanaged};

const PAUSED: &str = "The stack is paused. Until a deploy or a rollback succeeds, nothing is done automatically: no scaling, replacement, catch-up, feed update or drift repair.";

pub async fn status(mut client: Client, stack: Option<String>, wait: bool, json: bool) -> Outcome {
    let stack = match stack {
        Some(stack) => stack,
        None => match client.api.list_stacks(Nothing {}).await?.into_inner().stacks.as_slice() {
            [only] if wait => only.last_run.clone().unwrap_or_default().stack,
            _ if wait => {
                return Err(Failure::BadInput("name the stack to wait for; `controller status` lists them".into()));
            }
            stacks => return list(stacks, json),
        },
    };
    if wait {
        return Interrupt::listen()?
            .or_leave(&stack, follow::to_the_end(&client, client::of_stack(&stack), json))
            .await;
    }
    let run = follow::snapshot(&client, client::of_stack(&stack)).await?;
    let list = if run.summary.stack.is_empty() {
        StackNodeList::default()
    } else {
        follow::fetch_nodes(&client, &run.summary.stack).await?
    };
    let promotion = report::promotion(&run.summary.stack, &list);
    let StackNodeList { nodes, paused, notices, awaiting_promotion, unmanaged, .. } = list;
    if json {
        let mut report = report::json(&run);
        report["nodes"] = report::nodes_json(&nodes);
        report["paused"] = paused.into();
        report["awaiting_promotion"] = awaiting_promotion.into();
        report["unmanaged"] = unmanaged::json(&unmanaged);
        report["notices"] = notices.into();
        return text::print_json(&report);
    }
    // A restart or a drain may have followed the run that has paused the stack.
    let is_mixed = paused || (run.has_ended() && run.summary.state() != RunState::Succeeded && run.applies_revision());
    let states = (is_mixed && promotion.is_empty()).then(|| report::node_states(&nodes));
    let parts = [report::unhealthy(&run.summary.stack, &nodes), report::steps(&run)]
        .into_iter()
        .chain(report::failures(&run, false))
        .chain(states)
        .chain([
            report::verdict(&run),
            report::members(&nodes),
            report::node_troubles(&nodes),
            unmanaged::text(&unmanaged),
            promotion,
            if paused { PAUSED.into() } else { notices.join("\n") },
        ]);
    parts.filter(|part| !part.is_empty()).try_for_each(text::print)
}

fn list(stacks: &[stack_list::Stack], json: bool) -> Outcome {
    let run = |stack: &stack_list::Stack| stack.last_run.clone().unwrap_or_default();
    if json {
        let describe = |stack: &stack_list::Stack| {
            let mut described = shown::summary_json(&run(stack));
            described["drifted"] = stack.drifted.into();
            described["behind"] = stack.behind.into();
            described["failing"] = stack.failing.into();
            described["paused"] = stack.paused.into();
            described["drained"] = stack.drained.into();
            described["awaiting_promotion"] = stack.awaiting_promotion.into();
            described
        };
        return text::print_json(&stacks.iter().map(describe).collect());
    }
    let row = |stack: &stack_list::Stack| {
        let counts = [
            (stack.failing, "not healthy"),
            (stack.drifted, "with drift"),
            (stack.behind, "behind"),
            (stack.drained, "drained"),
        ];
        let counts = counts
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{} {what}", text::count(count as usize, "node")));
        let promotion = stack.awaiting_promotion.map(|revision| format!("revision {revision} awaits promotion"));
        let notes: Vec<_> = stack.paused.then(|| "paused".into()).into_iter().chain(promotion).chain(counts).collect();
        format!("{}\t{}\t{}", run(stack).stack, run_cells(&run(stack)), notes.join(", "))
    };
    text::print(text::table([format!("STACK\t{RUN_COLUMNS}\tNOTES")].into_iter().chain(stacks.iter().map(row))))
}

const RUN_COLUMNS: &str = "REVISION\tACTION\tOUTCOME\tSTARTED\tBY";

fn run_cells(run: &RunSummary) -> String {
    let revision = if run.revision == 0 { "-".into() } else { run.revision.to_string() };
    let words = format!("{}\t{}", shown::cause_word(run.cause()), shown::run_word(run.state())).replace('_', " ");
    format!("{revision}\t{words}\t{}\t{}", shown::time(run.started_at), run.operator)
}

pub async fn history(mut client: Client, stack: String, json: bool) -> Outcome {
    let runs = client.api.history(StackRequest { stack }).await?.into_inner().runs;
    if json {
        return text::print_json(&runs.iter().map(shown::summary_json).collect());
    }
    let row = |run: &RunSummary| {
        let what: Vec<_> = [&run.what, &run.message]
            .into_iter()
            .filter(|text| !text.is_empty())
            .map(|text| text::harmless(text).replace(['\n', '\t'], " "))
            .collect();
        format!("{}\t{}\t{}", run.id, run_cells(run), what.join("; "))
    };
    text::print(text::table([format!("RUN\t{RUN_COLUMNS}\tWHAT")].into_iter().chain(runs.iter().map(row))))
}

/// Returns once the run's scripts have been stopped.
pub async fn cancel(mut client: Client, stack: String, json: bool) -> Outcome {
    let summary = client.api.cancel(client::of_stack(&stack)).await?.into_inner();
    let run = follow::watch(&client, client::of_run(&summary.id), Progress::Waits).await?;
    report::failures(&run, true).into_iter().for_each(text::say);
    if json { text::print_json(&report::json(&run)) } else { text::print(report::verdict(&run)) }
}
