//! Holds what the controller says of each run against what the scripts have noted on the nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::Value as Json;

use super::operator::Stack;
use super::{Arena, Counts};
use crate::command::until;

/// A shutdown takes some time, and a task's times are whole seconds.
const SLACK: Duration = Duration::from_secs(5);

pub struct Audit<'a> {
    arena: &'a Arena,
    stack: Stack,
    audited: BTreeSet<String>,
    /// How often the controller had been restored at the last audit. It may forget the next two in a restore.
    restores: usize,
    /// The runs in its history.
    listed: BTreeSet<String>,
    /// The values for which the `once_per` script has succeeded.
    migrated: BTreeSet<String>,
    pub runs: Counts,
    pub tasks: Counts,
    pub scripts: usize,
}

/// What a script has written down.
struct Note {
    value: String,
    /// The status that it ended with, if it did.
    status: Option<String>,
}

/// By attempt.
type Notes = BTreeMap<String, Note>;

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Json) -> &str {
    value.as_str().unwrap_or_default()
}

impl<'a> Audit<'a> {
    pub fn new(arena: &'a Arena, stack: Stack) -> Self {
        Self {
            arena,
            stack,
            audited: BTreeSet::new(),
            restores: 0,
            listed: BTreeSet::new(),
            migrated: BTreeSet::new(),
            runs: Counts::new(),
            tasks: Counts::new(),
            scripts: 0,
        }
    }

    pub fn ended_runs(&mut self, restores: usize) -> anyhow::Result<()> {
        if restores != self.restores {
            self.restores = restores;
            self.listed.clear();
            self.migrated.clear();
        }
        let history: Json = serde_json::from_str(&self.arena.ask(&format!("history {} --json", self.stack.name()))?)?;
        let listed: BTreeSet<_> = items(&history).map(|run| text(&run["run"]).to_owned()).collect();
        ensure!(listed.len() >= 1000 || self.listed.is_subset(&listed), "a run is gone from the history");
        self.listed = listed;
        let notes = self.notes()?;
        self.scripts = notes.values().map(Notes::len).sum();
        for id in items(&history).filter(|run| run["state"] != "running").map(|run| text(&run["run"])) {
            if self.audited.insert(id.into()) {
                let run: Json = serde_json::from_str(&self.arena.ask(&format!("status {id} --json"))?)?;
                *self
                    .runs
                    .entry(format!("{} {}", text(&run["cause"]), text(&run["state"])).replace('_', " "))
                    .or_default() += 1;
                for (position, step) in items(&run["steps"]).enumerate() {
                    for task in items(&step["tasks"]) {
                        *self.tasks.entry(text(&task["state"]).into()).or_default() += 1;
                        // The balancer runs no script.
                        let Some(notes) = notes.get(text(&task["node"])) else { continue };
                        self.task(id, position, text(&step["name"]), task, notes)
                            .with_context(|| format!("in the run {id}, the step {position}: {task}"))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn notes(&self) -> anyhow::Result<BTreeMap<&'a str, Notes>> {
        let mut all = BTreeMap::new();
        for node in self.arena.web_nodes() {
            let mut notes = Notes::new();
            for line in until("a node's notes", || node.sh("cat /var/lib/chaos").ok())?.lines() {
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["begin", attempt, value] => {
                        let earlier = notes.insert(attempt.into(), Note { value: value.into(), status: None });
                        ensure!(earlier.is_none(), "{attempt} ran twice on {}", node.name);
                    }
                    ["end", attempt, status] => {
                        notes.get_mut(attempt).context("a script ended that never began")?.status = Some(status.into());
                    }
                    _ => {}
                }
            }
            all.insert(node.name.as_str(), notes);
        }
        Ok(all)
    }

    fn task(&mut self, run: &str, position: usize, step: &str, task: &Json, notes: &Notes) -> anyhow::Result<()> {
        let node = text(&task["node"]);
        let attempts = task["attempts"].as_u64().unwrap_or(0);
        let note = |number: u64| notes.get(&format!("{run}-{position}-{number}"));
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
        if let Some(note) = note(attempts).filter(|_| step == "migrate") {
            ensure!(!self.migrated.contains(&note.value), "it ran again for the value {}", note.value);
            if task["state"] == "changed" {
                self.migrated.insert(note.value.clone());
            }
        }
        match (text(&task["state"]), note(attempts).map(|note| note.status.as_deref())) {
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
        let parts = self.arena.ask(&format!("logs {run} --step {step} --node {node} --json"))?;
        let parts = parts.lines().flat_map(serde_json::from_str::<Json>).filter(|part| part["attempt"] == attempt);
        let numbers = parts.flat_map(|part| text(&part["line"]).parse::<u32>());
        ensure!(numbers.eq(1..=4000), "its log is not whole");
        Ok(())
    }
}
