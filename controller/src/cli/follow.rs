//! Follows a run to its end, through restarts of the controller.

use std::collections::HashMap;

use serde_json::{Value as Json, json};
use stoker_proto::{Cause, RunSelector, RunState, RunStatus, RunSummary, Task};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Mutex;
use tonic::Status;

use super::arguments::Following;
use super::client::{self, Client, Outage};
use super::progress::Progress;
use super::{Failure, Outcome, report, stacks, text};

/// A run as it now is, put together from the updates.
#[derive(Default)]
pub struct Run {
    pub summary: RunSummary,
    pub waits: Vec<String>,
    pub steps: Vec<String>,
    pub tasks: Vec<Task>,
    positions: HashMap<(u32, String), usize>,
}

impl Run {
    /// Takes an update in, and gives the tasks that are not as they were.
    pub fn update(&mut self, status: RunStatus) -> Vec<Task> {
        self.summary = status.summary.unwrap_or_default();
        self.waits = status.waits;
        self.steps = status.steps;
        let mut changed = status.tasks;
        changed.retain(|task| {
            let position = *self.positions.entry((task.step, task.node.clone())).or_insert(self.tasks.len());
            match self.tasks.get_mut(position) {
                Some(known) => std::mem::replace(known, task.clone()) != *task,
                None => {
                    self.tasks.push(task.clone());
                    true
                }
            }
        });
        changed
    }

    pub fn has_ended(&self) -> bool {
        !matches!(self.summary.state(), RunState::Running | RunState::Unspecified)
    }

    pub fn step_name(&self, task: &Task) -> &str {
        self.steps.get(task.step as usize).map_or("", String::as_str)
    }

    /// Each step's name and tasks.
    pub fn by_step(&self) -> Vec<(&str, Vec<&Task>)> {
        let mut steps: Vec<_> = self.steps.iter().map(|name| (name.as_str(), Vec::new())).collect();
        for task in &self.tasks {
            if let Some((_, tasks)) = steps.get_mut(task.step as usize) {
                tasks.push(task);
            }
        }
        steps
    }

    /// What `deploy` exits with. A rollback that it set off is its failure, however well that went.
    pub fn outcome(&self) -> Outcome {
        if self.summary.state() == RunState::Succeeded && self.summary.cause() != Cause::AutomaticRollback {
            Ok(())
        } else {
            Err(Failure::Exit(1))
        }
    }
}

pub async fn snapshot(client: &Client, selector: RunSelector) -> Outcome<Run> {
    let mut run = Run::default();
    run.update(client.api.clone().watch(selector).await?.into_inner().message().await?.unwrap_or_default());
    Ok(run)
}

pub async fn watch(client: &Client, mut selector: RunSelector, mut progress: Progress) -> Outcome<Run> {
    let mut run = Run::default();
    let mut outage = Outage::default();
    while !run.has_ended() {
        let stream = async {
            let mut updates = client.api.clone().watch(selector.clone()).await?.into_inner();
            while !run.has_ended() {
                let changed =
                    run.update(updates.message().await?.ok_or_else(|| Status::unavailable("the stream ended"))?);
                // The stack's latest run may be another one after an outage.
                selector = client::of_run(&run.summary.id);
                outage.over();
                progress.show(&run, &changed);
            }
            Ok(())
        };
        if let Err(status) = stream.await {
            outage.wait_out(status, |line| progress.say(line)).await?;
        }
    }
    Ok(run)
}

/// Starts a stack's run, and follows it unless told not to.
pub async fn start_and_follow<T>(
    client: &Client,
    stack: &str,
    run: &str,
    start: impl Future<Output = Outcome<T>>,
    following: &Following,
    json: bool,
) -> Outcome {
    let interrupt = Interrupt::listen()?;
    interrupt.or_leave(stack, start).await?;
    if !following.detach {
        return interrupt.or_leave(stack, to_the_end(client, client::of_run(run), json)).await;
    }
    text::say(how_to_follow(stack));
    if json {
        text::print_json(&json!({"stack": stack, "run": run}))
    } else {
        text::print(format!("{stack}: started the run {run}"))
    }
}

/// Shows the run's progress and result, then those of the runs that go on with it or roll it back, and
/// exits as `deploy` does.
pub async fn to_the_end(client: &Client, selector: RunSelector, json: bool) -> Outcome {
    let (mut run, mut report) = one_run(client, selector, json).await?;
    while !run.summary.continued_by.is_empty() {
        (run, report) = one_run(client, client::of_run(&run.summary.continued_by), json).await?;
    }
    if !run.summary.rolled_back_by.is_empty() {
        report["rollback"] = one_run(client, client::of_run(&run.summary.rolled_back_by), json).await?.1;
    }
    if json {
        text::print_json(&report)?;
    }
    run.outcome()
}

/// Prints the result, unless it is wanted as JSON.
async fn one_run(client: &Client, selector: RunSelector, json: bool) -> Outcome<(Run, Json)> {
    let run = watch(client, selector, Progress::for_stderr()).await?;
    report::failures(&run, true).into_iter().for_each(text::say);
    let summary = &run.summary;
    let mut parts = vec![report::steps(&run)];
    let mut report = report::json(&run);
    if run.outcome().is_ok() && !summary.stack.is_empty() && summary.continued_by.is_empty() {
        let outputs = stacks::fetch_outputs(client, &summary.stack, false).await?;
        parts.push(stacks::show_outputs(&outputs));
        report["outputs"] = outputs.into();
    }
    // Nothing follows that would bring the nodes to one revision.
    if summary.state() != RunState::Succeeded && summary.rolled_back_by.is_empty() && !summary.stack.is_empty() {
        let nodes = stacks::fetch_nodes(client, &summary.stack).await?.nodes;
        parts.push(report::node_states(&nodes));
        report["nodes"] = report::nodes_json(&nodes);
    }
    parts.push(report::verdict(&run));
    parts.into_iter().filter(|part| !json && !part.is_empty()).try_for_each(text::print)?;
    Ok((run, report))
}

fn how_to_follow(name: &str) -> String {
    format!("Follow it with `controller status {name} --wait`, or stop it with `controller cancel {name}`.")
}

/// Ctrl-C, which ends the command and not the run.
pub struct Interrupt(Mutex<Signal>);

impl Interrupt {
    pub fn listen() -> Outcome<Self> {
        Ok(Self(Mutex::new(signal(SignalKind::interrupt()).map_err(anyhow::Error::from)?)))
    }

    /// `name` is the stack's, or the run's id.
    pub async fn or_leave<T>(&self, name: &str, work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let mut interrupts = self.0.lock().await;
        tokio::select! {
            done = work => done,
            _ = interrupts.recv() => {
                text::say(format!("\nThe run goes on. {}", how_to_follow(name)));
                Err(Failure::Exit(130))
            }
        }
    }
}
