//! What has happened lately: events, the audit, and commands and jobs.

use serde_json::{Value as Json, json};
use stoker_client::shown;
use stoker_scheduler::records::{Cause, RunRecord};
use stoker_store::Store;

use super::views::{self, Filter, ROWS};
use crate::access::Call;
use crate::events;

/// One answer reads the store so often at most, however little it finds.
const READS: usize = 16;

pub async fn events(store: &Store, call: &Call, filter: &Filter, of_audit: bool) -> anyhow::Result<Json> {
    let may_see = events::visible_to(call);
    let read = async |before| {
        let events = store.events_before(before, of_audit).await?;
        let show = |event| may_see(&event).then(|| shown::event_json(&events::show(event)));
        Ok(events.into_iter().map(|event| (event.sequence, show(event))).collect())
    };
    latest(filter, read).await
}

pub async fn commands_and_jobs(store: &Store, call: &Call, filter: &Filter) -> anyhow::Result<Json> {
    let access = call.access();
    let show = |run: &RunRecord| {
        let is_wanted = matches!(run.subject.cause(), None | Some(Cause::Job)) && access.sees_run(run).is_ok();
        is_wanted.then(|| views::summary(&crate::views::summary(run)))
    };
    let read =
        async |before| Ok(store.runs_before(before).await?.iter().map(|run| (run.sequence, show(run))).collect());
    latest(filter, read).await
}

/// Each has its sequence number, and how it is shown if the operator may see it.
type Items = Vec<(i64, Option<Json>)>;

/// `read` gives the items before a number, the latest first. In the answer, `before` leads to older ones.
async fn latest<F>(filter: &Filter, read: impl Fn(i64) -> F) -> anyhow::Result<Json>
where
    F: Future<Output = anyhow::Result<Items>>,
{
    let text = |item: &Json| {
        Vec::from_iter(item.as_object().into_iter().flatten().filter_map(|(_, value)| value.as_str())).join(" ")
    };
    let mut shown = Vec::new();
    let mut before = filter.before.unwrap_or(i64::MAX);
    for _ in 0..READS {
        let items = read(before).await?;
        if items.is_empty() {
            return Ok(json!({"shown": shown, "before": null}));
        }
        for (sequence, item) in items {
            before = sequence;
            shown.extend(item.filter(|item| filter.finds(|| text(item))));
            if shown.len() == ROWS {
                return Ok(json!({"shown": shown, "before": before}));
            }
        }
    }
    Ok(json!({"shown": shown, "before": before}))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn page(filter: Json) -> Json {
        let item = |number: i64| (number, (number % 2 == 0).then(|| json!({"message": format!("number {number}.")})));
        let read = async |before: i64| Ok((1..before.min(5001)).rev().take(128).map(item).collect());
        latest(&serde_json::from_value(filter).unwrap(), read).await.unwrap()
    }

    #[tokio::test]
    async fn pages_leave_no_gap_and_a_search_that_finds_little_says_where_it_stopped() {
        let first = page(json!({})).await;
        assert_eq!((&first["shown"][99]["message"], &first["before"]), (&json!("number 4802."), &json!(4802)));
        assert_eq!(page(json!({"before": 4802})).await["shown"][0]["message"], "number 4800.");
        assert_eq!(page(json!({"find": "nothing"})).await, json!({"shown": [], "before": 5001 - 128 * 16}));
        assert_eq!(page(json!({"before": 3})).await, json!({"shown": [{"message": "number 2."}], "before": null}));
    }
}
