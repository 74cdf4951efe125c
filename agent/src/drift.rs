//! Notices that a managed file was changed or a managed service is down, and tells the controller.

use std::sync::Arc;
use std::time::Duration;

use stoker_proto::drift::Entry;
use stoker_proto::from_agent::Message;
use stoker_proto::{Drift, job};
use tokio::sync::mpsc;

use crate::survey::Surveyor;
use crate::worker::{Node, Worker};
use crate::{applied, files};

const EVERY: Duration = Duration::from_secs(5);

/// The look after an attempt waits this long, to stay out of the way of the run's next step.
const AFTER_ATTEMPT: Duration = Duration::from_secs(1);

/// A step reports this many differences by name.
const NAMED: usize = 10;

/// Runs for as long as the stream does.
pub async fn report(worker: Arc<Worker<Node>>, out: mpsc::Sender<Message>) {
    let (mut told, mut ended) = (None, worker.ended());
    loop {
        let scanned =
            scan(&worker.host.surveyor).await.inspect_err(|error| tracing::debug!("cannot look for drift: {error:#}"));
        // What was seen while an attempt ended may be what that attempt has just mended.
        if let Some(entries) =
            scanned.ok().filter(|entries| told.as_ref() != Some(entries) && !ended.has_changed().unwrap_or(false))
        {
            told = Some(entries.clone());
            if out.send(Message::Drift(Drift { entries })).await.is_err() {
                return;
            }
        }
        if tokio::time::timeout(EVERY, ended.changed()).await.is_ok() {
            // The controller takes a task's success to mean that its step has no drift, so it must be told anew.
            told = None;
            tokio::time::sleep(AFTER_ATTEMPT).await;
            ended.mark_unchanged();
        }
    }
}

async fn scan(surveyor: &Arc<Surveyor>) -> anyhow::Result<Vec<Entry>> {
    let (ledger, mut entries) = (surveyor.ledger()?, Vec::new());
    // A step that is being applied, or has failed, has no state to drift from.
    for (key, _) in ledger.steps.iter().filter(|(_, record)| record.applied.is_some()) {
        let Some(job) = applied::load(&surveyor.state, key)? else { continue };
        let Some(job::Work::Apply(step)) = &job.work else { continue };
        let same = surveyor.files(key, step, &ledger).await?;
        let changed = files::wanted(key, step, &ledger).into_iter().zip(same).filter(|(_, same)| !same);
        let mut found: Vec<_> = changed.map(|(wanted, _)| format!("{} was changed", wanted.slot.input())).collect();

        let units: Vec<_> = step.services.iter().map(|service| service.unit.as_str()).collect();
        let down = surveyor.bus.down(&units).await?;
        let amiss = step.services.iter().filter(|service| down.contains(&service.unit.as_str()) != service.stopped);
        found.splice(
            ..0,
            amiss.map(|service| format!("{} is {}", service.unit, if service.stopped { "running" } else { "down" })),
        );

        if found.len() > NAMED {
            let more = found.drain(NAMED..).count();
            found.push(format!("and {more} more"));
        }
        entries.extend(found.into_iter().map(|what| Entry { stack: job.stack.clone(), step: job.step.clone(), what }));
    }
    Ok(entries)
}
