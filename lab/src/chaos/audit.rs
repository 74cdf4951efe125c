//! Holds what the controller says of each run against what the scripts have noted on the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value as Json;

use super::{Arena, Counts};
use crate::command::{self, until};

/// A shutdown takes some time, and a task's times are whole seconds.
const SLACK: Duration = Duration::from_secs(5);

pub struct Audit<'a> {
    arena: &'a Arena,
    audited: BTreeSet<String>,
    pub runs: Counts,
    pub tasks: Counts,
    pub scripts: usize,
}

/// By attempt, the status that its script ended with, if it did.
type Notes = BTreeMap<String, Option<String>>;

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Json) -> &str {
    value.as_str().unwrap_or_default()
}

impl<'a> Audit<'a> {
    pub fn new(arena: &'a Arena) -> Self {
        Self { arena, audited: BTreeSet::new(), runs: Counts::new(), tasks: Counts::new(), scripts: 0 }
    }

    fn ask(&self, arguments: &str) -> anyhow::Result<String> {
        until(arguments, || command::output(self.arena.cluster.operator().args(arguments.split(' '))).ok())
    }

    pub fn ended_runs(&mut self) -> anyhow::Result<()> {
        let history: Json = serde_json::from_str(&self.ask("history chaos --json")?)?;
        let listed: BTreeSet<_> = items(&history).map(|run| text(&run["run"]).to_owned()).collect();
        ensure!(listed.len() >= 1000 || self.audited.is_subset(&listed), "a run is gone from the history");
        let notes = self.notes()?;
        self.scripts = notes.values().map(Notes::len).sum();
        for id in items(&history).filter(|run| run["state"] != "running").map(|run| text(&run["run"])) {
            if self.audited.insert(id.into()) {
                let run: Json = serde_json::from_str(&self.ask(&format!("status {id} --json"))?)?;
                *self
                    .runs
                    .entry(format!("{} {}", text(&run["cause"]), text(&run["state"])).replace('_', " "))
                    .or_default() += 1;
                for (position, step) in items(&run["steps"]).enumerate() {
                    for task in items(&step["tasks"]) {
                        *self.tasks.entry(text(&task["state"]).into()).or_default() += 1;
                        self.task(id, position, text(&step["name"]), task, &notes[text(&task["node"])])
                            .with_context(|| format!("in the run {id}, the step {position}: {task}"))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn notes(&self) -> anyhow::Result<BTreeMap<&'a str, Notes>> {
        let mut all = BTreeMap::new();
        for node in &self.arena.cluster.nodes {
            let mut notes = Notes::new();
            for line in until("a node's notes", || node.sh("cat /var/lib/chaos").ok())?.lines() {
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["end", attempt, status] => {
                        notes.insert(attempt.into(), Some(status.into()));
                    }
                    [_, attempt] => {
                        ensure!(notes.insert(attempt.into(), None).is_none(), "{attempt} ran twice on {}", node.name)
                    }
                    _ => {}
                }
            }
            all.insert(node.name.as_str(), notes);
        }
        Ok(all)
    }

    fn task(&self, run: &str, position: usize, step: &str, task: &Json, notes: &Notes) -> anyhow::Result<()> {
        let node = text(&task["node"]);
        let attempts = task["attempts"].as_u64().unwrap_or(0);
        let note = |number: u64| notes.get(&format!("{run}-{position}-{number}")).map(Option::as_deref);
        ensure!(note(attempts + 1).is_none(), "an attempt ran that the controller does not know");
        ensure!(attempts <= if step == "prepare" { 2 } else { 1 }, "it was tried more often than `retries` allows");
        if attempts == 0 || task["state"] == "skipped" {
            return Ok(());
        }
        let from = humantime::parse_rfc3339(text(&task["started_at"]))?;
        let to = humantime::parse_rfc3339(text(&task["ended_at"]))?;
        let went_down =
            self.arena.downs.lock().iter().any(|(name, at)| name == node && (from - SLACK..to + SLACK).contains(at));
        ensure!(attempts == 1 || went_down, "it was tried again, though its node did not go down");
        match (text(&task["state"]), note(attempts)) {
            ("changed", None) => {}
            ("changed", Some(Some("0"))) => self.log(run, step, node, attempts)?,
            ("failed", Some(Some("3"))) if task["exit_status"] == 3 => self.log(run, step, node, attempts)?,
            ("interrupted", _) if went_down => {}
            (_, noted) => anyhow::bail!(
                "that is not what happened: its script noted {noted:?}, and its node went down: {went_down}"
            ),
        }
        Ok(())
    }

    fn log(&self, run: &str, step: &str, node: &str, attempt: u64) -> anyhow::Result<()> {
        let parts = self.ask(&format!("logs {run} --step {step} --node {node} --json"))?;
        let parts = parts.lines().flat_map(serde_json::from_str::<Json>).filter(|part| part["attempt"] == attempt);
        let numbers = parts.flat_map(|part| text(&part["line"]).parse::<u32>());
        ensure!(numbers.eq(1..=4000), "its log is not whole");
        Ok(())
    }
}
