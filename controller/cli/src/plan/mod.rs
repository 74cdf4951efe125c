//! `plan`: what `deploy` would change.

mod markdown;

use console::style;
use serde_json::{Value as Json, json};
use stoker_model::protocol::MAX_DIFFED;
use stoker_proto::PlanResponse;
use stoker_proto::plan_response::{Entry, Kind};

use super::arguments::PlanFormat;
use super::client::Client;
use super::deploy::Stack;
use super::{Failure, Outcome, text, unmanaged};

const OF_A_PLANNER: &str =
    "This is a planner's plan. It compares revisions, and does not show content, drift, or a change to a secret.";

pub async fn plan(mut client: Client, stack: Stack, format: PlanFormat, exit_code: bool, json: bool) -> Outcome {
    if json && format != PlanFormat::Text {
        return Err(Failure::BadInput("give either --json or --format".into()));
    }
    stack.upload(&client, MAX_DIFFED as u64).await?;
    let plan = client.api.plan(stack.request.clone()).await.map_err(|status| stack.failure(status))?.into_inner();
    let settled = plan.waits.is_empty() && plan.entries.iter().all(|entry| entry.kind() == Kind::Unchanged);
    let has_changes = !plan.waits.is_empty()
        || plan.entries.iter().any(|entry| !matches!(entry.kind(), Kind::Unchanged | Kind::Unhealthy));
    plan.warnings.iter().for_each(|warning| text::say(format!("`deploy` would be refused: {warning}")));
    let unmanaged = if plan.compares_revisions { &stack.unmanaged } else { &plan.unmanaged };
    let listed = (!unmanaged.is_empty()).then(|| unmanaged::text(unmanaged));
    let summary = if settled { "no changes".into() } else { totals(&plan) };
    if json {
        let entries: Json = plan.entries.iter().map(entry_json).collect();
        text::print_json(
            &json!({"stack": stack.request.name, "changes": has_changes, "waits": plan.waits, "warnings": plan.warnings, "entries": entries, "unmanaged": unmanaged::json(unmanaged), "compares_revisions": plan.compares_revisions}),
        )?;
    } else if format == PlanFormat::Markdown {
        text::print(markdown::of_plan(&stack.request.name, &summary, &plan, listed))?;
    } else {
        plan.entries.iter().filter(|entry| entry.kind() != Kind::Unchanged).map(show).try_for_each(text::print)?;
        listed.map_or(Ok(()), text::print)?;
        if plan.compares_revisions {
            text::print(OF_A_PLANNER)?;
        }
        text::print(format!("{}: {summary}", stack.request.name))?;
    }
    if exit_code && !settled { Err(Failure::Exit(3)) } else { Ok(()) }
}

fn word(kind: Kind) -> String {
    kind.as_str_name().trim_start_matches("KIND_").to_lowercase()
}

fn show(entry: &Entry) -> String {
    let nodes: Vec<_> = entry.nodes.iter().map(String::as_str).collect();
    let headline = style(format!("{} on {}:", entry.step, text::some_of(&nodes))).bold();
    let mut lines = vec![if entry.note.is_empty() {
        headline.to_string()
    } else {
        format!("{headline} {}: {}", word(entry.kind()), text::harmless(&entry.note))
    }];
    for item in &entry.items {
        lines.push(format!("  {}", text::harmless(&item.summary)));
        lines.extend(text::harmless(&item.diff).lines().map(|line| {
            let coloured = match line.chars().next() {
                Some('+') => style(line).green(),
                Some('-') => style(line).red(),
                Some('@') => style(line).cyan(),
                _ => style(line),
            };
            format!("    {coloured}")
        }));
    }
    lines.join("\n") + "\n"
}

fn totals(plan: &PlanResponse) -> String {
    if !plan.waits.is_empty() {
        return format!("nothing can be told yet: {}", plan.waits.join("; "));
    }
    let count =
        |kind| plan.entries.iter().filter(|entry| entry.kind() == kind).map(|entry| entry.nodes.len()).sum::<usize>();
    let others = [Kind::Unhealthy, Kind::Uncertain, Kind::Unknown, Kind::Unchanged]
        .into_iter()
        .filter(|kind| count(*kind) > 0)
        .map(|kind| format!(", {} {}", count(kind), word(kind)));
    format!("{} would change{}", text::count(count(Kind::Change), "task"), others.collect::<String>())
}

fn entry_json(entry: &Entry) -> Json {
    let changes: Json = entry.items.iter().map(|item| json!({"summary": item.summary, "diff": item.diff})).collect();
    json!({"step": entry.step, "nodes": entry.nodes, "state": word(entry.kind()), "note": entry.note, "changes": changes})
}
