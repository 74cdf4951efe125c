//! Tells the controller what becomes of the steps between runs: their drift, and their health.

use std::sync::Arc;
use std::time::Duration;

use stoker_model::protocol::{FromNode, StepNote};
use stoker_node::health::Monitor;
use stoker_node::inspect::Inspector;
use stoker_node::ledger::StepKey;
use tokio::sync::mpsc;

use crate::worker::{Node, Worker};

const EVERY: Duration = Duration::from_secs(5);

/// The probe after an attempt waits until none has ended for this long, to stay out of the way of the run's next steps.
const AFTER_ATTEMPT: Duration = Duration::from_secs(1);

/// A step reports this many differences by name.
const NAMED: usize = 10;

/// A managed file was changed, or a managed service is down.
pub async fn drift(worker: Arc<Worker<Node>>, out: mpsc::Sender<FromNode>) {
    let pause = async || {
        tokio::time::sleep(EVERY).await;
        false
    };
    report(&worker, &out, FromNode::Drift, |_| scan(&worker.host.inspector), pause).await
}

/// A service is down, or a check fails.
pub async fn health(worker: Arc<Worker<Node>>, out: mpsc::Sender<FromNode>) {
    let monitor = &worker.host.monitor;
    report(&worker, &out, FromNode::Troubles, |afresh| troubles(monitor, afresh), || monitor.await_next_survey()).await
}

/// Runs for as long as the stream does. `pause` waits for the next probe, and says whether that must be reported even if
/// it finds the same. `probe` is told so too.
async fn report<F: Future<Output = anyhow::Result<Vec<StepNote>>>, P: Future<Output = bool>>(
    worker: &Worker<Node>,
    out: &mpsc::Sender<FromNode>,
    message: fn(Vec<StepNote>) -> FromNode,
    probe: impl Fn(bool) -> F,
    pause: impl Fn() -> P,
) {
    let mut told = None;
    let mut ended = worker.ended();
    loop {
        let scanned =
            probe(told.is_none()).await.inspect_err(|error| tracing::debug!("cannot probe the steps: {error:#}"));
        // What was seen while an attempt ended may be what that attempt has just repaired.
        if let Some(entries) =
            scanned.ok().filter(|entries| told.as_ref() != Some(entries) && !ended.has_changed().unwrap_or(false))
        {
            told = Some(entries.clone());
            if out.send(message(entries)).await.is_err() {
                return;
            }
        }
        // The controller takes a task's success to mean that all is well with its step, so it must then be told anew.
        let is_outdated = tokio::select! {
            is_outdated = pause() => is_outdated,
            _ = ended.changed() => {
                let lull = async { while tokio::time::timeout(AFTER_ATTEMPT, ended.changed()).await.is_ok() {} };
                drop(tokio::time::timeout(EVERY, lull).await);
                ended.mark_unchanged();
                true
            }
        };
        if is_outdated {
            told = None;
        }
    }
}

fn note(key: &StepKey, what: String) -> StepNote {
    StepNote { stack: key.stack().into(), step: key.step().into(), what }
}

async fn troubles(monitor: &Monitor, afresh: bool) -> anyhow::Result<Vec<StepNote>> {
    Ok(monitor.survey(afresh).await?.into_iter().map(|(key, what)| note(&key, what)).collect())
}

async fn scan(inspector: &Inspector) -> anyhow::Result<Vec<StepNote>> {
    let ledger = inspector.ledger()?;
    let mut entries = Vec::new();
    // A step that is being applied, has failed or is drained has no state to drift from.
    for (key, _) in ledger.steps.iter().filter(|(_, record)| record.applied.is_some() && !record.drained) {
        let mut found = inspector.drift(key, &ledger).await?;
        if found.len() > NAMED {
            let more = found.drain(NAMED..).count();
            found.push(format!("and {more} more"));
        }
        entries.extend(found.into_iter().map(|what| note(key, what)));
    }
    Ok(entries)
}
