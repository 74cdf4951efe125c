//! Follows a run to its end, through restarts of the controller.

use serde_json::{Value as Json, json};
use stoker_proto::{Cause, RunSelector, RunState, StackNodeList, StackRequest};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Mutex;
use tonic::Status;

use super::arguments::Following;
use super::client::{self, Client, Outage};
use super::progress::Progress;
use super::run::Run;
use super::{Failure, Outcome, outputs, report, text};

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
pub async fn one_run(client: &Client, selector: RunSelector, json: bool) -> Outcome<(Run, Json)> {
    let run = watch(client, selector, Progress::for_stderr()).await?;
    report::failures(&run, true).into_iter().for_each(text::say);
    let summary = &run.summary;
    let mut parts = vec![report::steps(&run)];
    let mut report = if json { report::json(&run) } else { Json::Null };
    let has_outputs = run.applies_revision() || summary.cause() == Cause::Job;
    if run.outcome().is_ok() && has_outputs && summary.continued_by.is_empty() {
        let outputs = outputs::fetch(client, &summary.stack, false).await?;
        parts.push(outputs::table(&outputs));
        report["outputs"] = outputs.into();
    }
    let mut verdict = vec![report::verdict(&run)];
    // Nothing follows that would bring the nodes to one revision.
    if summary.state() != RunState::Succeeded && summary.rolled_back_by.is_empty() && run.applies_revision() {
        let list = fetch_nodes(client, &summary.stack).await?;
        match list.awaiting_promotion {
            Some(_) => verdict.push(report::promotion(&summary.stack, &list)),
            None => parts.push(report::node_states(&list.nodes)),
        }
        report["nodes"] = report::nodes_json(&list.nodes);
    }
    parts.extend(verdict.into_iter().map(text::advice));
    parts.into_iter().filter(|part| !json && !part.is_empty()).try_for_each(text::print)?;
    Ok((run, report))
}

pub fn how_to_follow(name: &str) -> String {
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

pub async fn fetch_nodes(client: &Client, stack: &str) -> Outcome<StackNodeList> {
    Ok(client
        .insist(|mut api| async move { api.stack_nodes(StackRequest { stack: stack.into() }).await })
        .await?
        .into_inner())
}
