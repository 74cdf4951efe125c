//! What each page shows. Counts are of everything, and lists are cut short with the worst first, so that an answer's
//! size does not grow with the fleet.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde_json::{Value as Json, json};
use stoker_client::shown::{self, is_failure, is_held_up};
use stoker_model::names::{natural, show_labels};
use stoker_proto::stack_node_list::Node as Member;
use stoker_proto::{
    Node, PlanResponse, RunState, RunStatus, RunSummary, StackNodeList, Task, TaskState, plan_response, stack_list,
};

pub const ROWS: usize = 100;

/// The grid has fewer rows if they would make more cells than this.
const CELLS: usize = 2000;

/// For each step: the different messages, the nodes named for each, and the tasks on the timeline.
const FEW: usize = 4;

/// A message is cut to so many characters, except on its task's own page.
const BRIEF: usize = 200;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// Words that must all be in a node's name, or on the nodes' page in its address or its labels. On the activity's pages, in an item.
    find: String,
    /// On the nodes' page: one of a node's [`states`], and a stack that it is in.
    state: String,
    stack: String,
    /// How many of the latest runs to leave out.
    older: usize,
    /// On the activity's pages, the sequence number below which the list starts.
    pub before: Option<i64>,
}

impl Filter {
    pub fn finds(&self, text: impl FnOnce() -> String) -> bool {
        self.find.trim().is_empty() || {
            let text = text().to_lowercase();
            self.find.to_lowercase().split_whitespace().all(|word| text.contains(word))
        }
    }
}

/// The first `rows` by their rank. Those of one rank keep their order.
fn worst_first<T, R: Ord>(
    items: impl Iterator<Item = T>,
    rows: usize,
    rank: impl Fn(&T) -> R,
    show: impl Fn(T) -> Json,
) -> Json {
    let mut items = Vec::from_iter(items);
    items.sort_by_cached_key(rank);
    json!({"found": items.len(), "shown": items.into_iter().take(rows).map(show).collect::<Json>()})
}

fn count_each(words: impl Iterator<Item = String>) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    words.for_each(|word| *counts.entry(word).or_default() += 1);
    counts
}

fn brief(text: &str) -> String {
    text.char_indices().nth(BRIEF).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

pub fn summary(run: &RunSummary) -> Json {
    let mut json = shown::summary_json(run);
    json["rolls_back"] = Some(&*run.rolls_back).filter(|run| !run.is_empty()).into();
    json["took"] = run.ended_at.map(|ended| ended - run.started_at).into();
    json
}

pub fn stacks(mut stacks: Vec<stack_list::Stack>) -> Json {
    stacks.sort_by_key(|stack| {
        let state = stack.last_run.as_ref().map(RunSummary::state);
        let failed = !matches!(state, Some(RunState::Succeeded | RunState::Running | RunState::AwaitingPromotion));
        let is_rolled_back = stack.last_run.as_ref().is_some_and(|run| !run.rolls_back.is_empty());
        Reverse((stack.failing > 0, failed || is_rolled_back || stack.paused, stack.drifted + stack.behind > 0))
    });
    let show = |stack: stack_list::Stack| {
        json!({
            "run": summary(&stack.last_run.unwrap_or_default()),
            "live_revision": stack.live_revision,
            "members": stack.members,
            "failing": stack.failing,
            "drained": stack.drained,
            "drifted": stack.drifted,
            "behind": stack.behind,
            "paused": stack.paused,
            "awaiting_promotion": stack.awaiting_promotion,
        })
    };
    stacks.into_iter().map(show).collect()
}

fn trouble(member: &Member) -> (bool, bool, bool) {
    (
        member.health == "unhealthy",
        member.health == "offline",
        !member.drift.is_empty() || member.behind || member.ahead || member.replaced,
    )
}

fn member(member: &Member) -> Json {
    let drift = member.drift.iter().take(FEW).map(|drift| brief(drift));
    let more = (member.drift.len() > FEW).then(|| format!("and {} more", member.drift.len() - FEW));
    let brief = Member {
        steps: Vec::new(),
        trouble: brief(&member.trouble),
        drift: drift.chain(more).collect(),
        ..member.clone()
    };
    shown::member_json(&brief)
}

/// Each run, with the revision that was live when it began if that is another than its own.
fn with_replaced_revisions(history: &[RunSummary]) -> Vec<(&RunSummary, Option<u32>)> {
    let mut live = 0;
    let mut runs = Vec::new();
    for run in history {
        let differs = live > 0 && run.revision > 0 && run.revision != live;
        runs.push((run, differs.then_some(live)));
        if run.state() == RunState::Succeeded {
            live = run.revision;
        }
    }
    runs
}

pub fn stack(list: &StackNodeList, history: &[RunSummary], filter: &Filter) -> Json {
    let found = list.nodes.iter().filter(|member| filter.finds(|| member.name.clone()));
    let runs = with_replaced_revisions(history).into_iter().rev().skip(filter.older).take(ROWS);
    let show_run = |(run, replaced): (&RunSummary, Option<u32>)| {
        let mut json = summary(run);
        json["replaces"] = replaced.into();
        json
    };
    json!({
        "run": history.last().map(summary),
        "live_revision": list.live_revision,
        "revisions": count_each(list.nodes.iter().filter(|member| member.revision > 0).map(|member| member.revision.to_string())),
        "paused": list.paused,
        "awaiting_promotion": list.awaiting_promotion,
        "notices": list.notices.iter().take(ROWS).collect::<Vec<_>>(),
        "health": count_each(list.nodes.iter().filter(|member| !member.health.is_empty()).map(|member| member.health.clone())),
        "drifted": list.nodes.iter().filter(|member| !member.drift.is_empty()).count(),
        "members": worst_first(found, ROWS, |found| Reverse(trouble(found)), member),
        "history": {"found": history.len(), "shown": runs.map(show_run).collect::<Json>()},
    })
}

/// What a stack has on a node.
struct Place<'a> {
    stack: &'a str,
    member: &'a Member,
    awaiting_promotion: Option<u32>,
}

fn places_by_node(stacks: &[(String, StackNodeList)]) -> HashMap<&str, Vec<Place<'_>>> {
    let mut by_node = HashMap::<&str, Vec<_>>::new();
    for (stack, StackNodeList { nodes, awaiting_promotion, .. }) in stacks {
        for member in nodes {
            by_node.entry(&member.name).or_default().push(Place {
                stack,
                member,
                awaiting_promotion: *awaiting_promotion,
            });
        }
    }
    by_node
}

fn states(node: &Node, places: &[Place]) -> impl Iterator<Item = &'static str> {
    let is_held_back =
        |place: &Place| place.awaiting_promotion.is_some_and(|revision| revision != place.member.revision);
    let states = [
        (shown::presence(node), true),
        ("drained", node.drained),
        ("unhealthy", places.iter().any(|place| place.member.health == "unhealthy")),
        ("drifted", places.iter().any(|place| !place.member.drift.is_empty())),
        ("behind", places.iter().any(|place| place.member.behind)),
        ("awaiting_promotion", places.iter().any(is_held_back)),
    ];
    states.into_iter().filter_map(|(state, holds)| holds.then_some(state))
}

fn node_with(node: &Node, places: &[Place], show: impl Fn(&Member) -> Json) -> Json {
    let mut json = shown::node_json(node);
    json["stacks"] = places.iter().map(|place| json!({"name": place.stack, "member": show(place.member)})).collect();
    json
}

/// Nothing is cut short on a node's own page.
pub fn node(node: &Node, stacks: &[(String, StackNodeList)]) -> Json {
    node_with(node, &places_by_node(stacks).remove(&*node.name).unwrap_or_default(), shown::member_json)
}

pub fn nodes(nodes: &[Node], stacks: &[(String, StackNodeList)], filter: &Filter) -> Json {
    let by_node = places_by_node(stacks);
    let of = |node: &Node| by_node.get(&*node.name).map_or(&[][..], Vec::as_slice);
    let text = |node: &Node| {
        format!(
            "{} {} {}",
            node.name,
            node.facts.as_ref().map_or("", |facts| &facts.address),
            show_labels(&node.labels)
        )
    };
    let is_in_stack =
        |node: &&Node| filter.stack.is_empty() || of(node).iter().any(|place| place.stack == filter.stack);
    let found = Vec::from_iter(nodes.iter().filter(is_in_stack).filter(|node| filter.finds(|| text(node))));
    let has_state = |node: &&Node| filter.state.is_empty() || states(node, of(node)).any(|state| state == filter.state);
    let rank = |node: &&Node| {
        Reverse((!node.online, of(node).iter().map(|place| trouble(place.member)).max().unwrap_or_default()))
    };
    json!({
        "states": count_each(found.iter().flat_map(|node| states(node, of(node))).map(String::from)),
        "stacks": stacks.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        "nodes": worst_first(found.into_iter().filter(has_state), ROWS, rank, |node| node_with(node, of(node), member)),
    })
}

pub fn diff(diff: &PlanResponse) -> Json {
    let entry = |entry: &plan_response::Entry| {
        let changes: Json =
            entry.items.iter().map(|item| json!({"summary": item.summary, "diff": item.diff})).collect();
        let nodes = &entry.nodes[..entry.nodes.len().min(FEW)];
        json!({"step": entry.step, "nodes": nodes, "count": entry.nodes.len(), "note": entry.note, "changes": changes})
    };
    // A step that differs on each node must leave room for the other steps.
    let mut of_step = HashMap::<&str, usize>::new();
    let entries = diff.entries.iter().filter(|entry| {
        let count = of_step.entry(&entry.step).or_default();
        *count += 1;
        *count <= FEW
    });
    let shown = Json::from_iter(entries.map(entry));
    json!({"found": diff.entries.len(), "shown": shown, "has_diffs": !diff.compares_revisions})
}

pub fn task(task: &Task) -> Json {
    let mut json = shown::task_json(task);
    json["took"] = task.started_at.zip(task.ended_at).map(|(started, ended)| ended - started).into();
    json
}

fn urgency(task: &Task) -> u8 {
    match task.state() {
        _ if is_failure(task) => 4,
        TaskState::Running => 3,
        TaskState::Waiting => 1 + u8::from(is_held_up(task)),
        _ => 0,
    }
}

/// A task's time, in milliseconds since the run began: from its turn on its node, to its start, to its end.
struct Span<'a> {
    task: &'a Task,
    turn: i64,
    start: i64,
    end: i64,
}

fn spans<'a>(tasks: &[&'a Task], began: i64, now: i64) -> impl Iterator<Item = Span<'a>> {
    tasks.iter().take_while(|task| !task.queued).scan(0, move |turn, task| {
        let end = (task.ended_at.unwrap_or(now) - began).max(*turn);
        let start = task.started_at.map_or(end, |started| (started - began).clamp(*turn, end));
        Some(Span { task, turn: std::mem::replace(turn, end), start, end })
    })
}

fn step(name: &str, tasks: &[&Task], mut spans: Vec<Span>) -> Json {
    let mut noted = shown::alike(tasks.iter().copied().filter(|task| is_failure(task) || is_held_up(task)), |task| {
        (task.state, task.message.clone())
    });
    noted.sort_by_key(|(task, nodes)| Reverse((urgency(task), nodes.len())));
    let note = |(task, nodes): &(&Task, Vec<&str>)| json!({"state": shown::word(task.state()), "message": brief(&task.message), "count": nodes.len(), "nodes": &nodes[..nodes.len().min(FEW)]});
    spans.sort_by_key(|span| Reverse((span.end - span.start, span.start - span.turn)));
    let ran = Vec::from_iter(spans.iter().filter(|span| span.task.started_at.is_some()));
    let bar = |Span { task, turn, start, end }: &Span| json!({"node": task.node, "state": shown::word(task.state()), "turn": turn, "start": start, "end": end});
    json!({
        "name": name,
        "counts": count_each(tasks.iter().map(|task| shown::word(task.state()))),
        "notes": noted.iter().take(FEW).map(note).collect::<Json>(),
        "more_notes": noted.len().saturating_sub(FEW),
        "turn": spans.iter().map(|span| span.turn).min(),
        "start": ran.iter().map(|span| span.start).min(),
        "end": spans.iter().map(|span| span.end).max(),
        "median": ran.get(ran.len() / 2).map(|span| span.end - span.start),
        "slowest": spans.iter().take(FEW).map(bar).collect::<Json>(),
    })
}

pub fn run(run: &RunStatus, filter: &Filter, now: i64) -> Json {
    let about = run.summary.clone().unwrap_or_default();
    let now = about.ended_at.unwrap_or(now);
    // Tasks come by step, so each node's are in their order.
    let mut lanes = Vec::<Vec<&Task>>::new();
    let mut positions = HashMap::new();
    let mut steps = Vec::from_iter(run.steps.iter().map(|_| (Vec::new(), Vec::new())));
    for task in &run.tasks {
        let position = *positions.entry(&task.node).or_insert(lanes.len());
        lanes.resize_with(positions.len(), Vec::new);
        lanes[position].push(task);
        steps.get_mut(task.step as usize).into_iter().for_each(|(tasks, _)| tasks.push(task));
    }
    for span in lanes.iter().flat_map(|lane| spans(lane, about.started_at, now)) {
        if let Some((_, spans)) = steps.get_mut(span.task.step as usize) {
            spans.push(span);
        }
    }
    lanes.sort_by_key(|lane| natural(&lane[0].node));
    let rows = (CELLS / run.steps.len().max(1)).clamp(1, ROWS);
    // While all fit, rows that jump about would only be harder to follow.
    let rank = |lane: &&Vec<&Task>| {
        Reverse(lane.iter().map(|task| urgency(task)).filter(|urgency| *urgency == 4 || lanes.len() > rows).max())
    };
    let row = |lane: &Vec<&Task>| {
        let cell = |task: &&Task| {
            let took = task.started_at.map(|started| task.ended_at.unwrap_or(now) - started);
            (
                task.step.to_string(),
                json!({"state": shown::word(task.state()), "message": brief(&task.message), "took": took}),
            )
        };
        json!({"node": lane[0].node, "cells": lane.iter().map(cell).collect::<Json>()})
    };
    json!({
        "run": summary(&about),
        "elapsed": now - about.started_at,
        "waits": run.waits.iter().take(ROWS).collect::<Vec<_>>(),
        "steps": run.steps.iter().zip(steps).map(|(name, (tasks, spans))| step(name, &tasks, spans)).collect::<Json>(),
        "grid": worst_first(lanes.iter().filter(|lane| filter.finds(|| lane[0].node.clone())), rows, rank, row),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(tasks: Vec<Task>) -> RunStatus {
        let summary = Some(RunSummary { started_at: 1000, ..RunSummary::default() });
        RunStatus { summary, steps: vec!["a".into(), "b".into()], tasks, waits: Vec::new() }
    }

    fn task(step: u32, node: usize, state: TaskState, (started_at, ended_at): (Option<i64>, Option<i64>)) -> Task {
        Task { step, node: format!("n{node}"), state: state.into(), started_at, ended_at, ..Task::default() }
    }

    #[test]
    fn a_run_of_ten_thousand_nodes_is_counted_whole_and_shown_in_part_with_its_failure_first() {
        let mut tasks = Vec::from_iter(
            (0..20_000).map(|at| task(at / 10_000, at as usize % 10_000, TaskState::Changed, (Some(1000), Some(2000)))),
        );
        tasks[19_876] =
            Task { message: "x".repeat(10_000), ..task(1, 9876, TaskState::Failed, (Some(2000), Some(3000))) };
        let status = status(tasks);
        let find = Filter { find: " N123 ".into(), ..Filter::default() };
        let view = run(&status, &Filter::default(), 5000);
        assert_eq!((&view["grid"]["found"], &view["grid"]["shown"][0]["node"]), (&json!(10_000), &json!("n9876")));
        assert_eq!(view["steps"][1]["counts"], json!({"changed": 9999, "failed": 1}));
        assert!(view.to_string().len() < 20_000);
        assert_eq!(run(&status, &find, 5000)["grid"]["found"], 11);
    }

    #[test]
    fn the_timeline_tells_a_tasks_wait_from_its_work() {
        let tasks = vec![
            task(0, 1, TaskState::Changed, (Some(1100), Some(1500))),
            task(0, 2, TaskState::Running, (Some(1200), None)),
            task(1, 1, TaskState::Waiting, (None, None)),
            Task { queued: true, ..task(1, 2, TaskState::Waiting, (None, None)) },
        ];
        let view = run(&status(tasks), &Filter::default(), 4000);
        assert_eq!(
            view["steps"][0]["slowest"][0],
            json!({"node": "n2", "state": "running", "turn": 0, "start": 200, "end": 3000})
        );
        assert_eq!(
            view["steps"][1]["slowest"],
            json!([{"node": "n1", "state": "waiting", "turn": 500, "start": 3000, "end": 3000}])
        );
    }
}
