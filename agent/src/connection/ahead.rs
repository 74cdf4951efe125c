//! Inspects several jobs for one request.

use std::time::Duration;

use stoker_model::protocol::{AttemptId, Finding, InspectAhead};
use tokio::time::Instant;

use crate::worker::{Host, Worker};

/// No further job is inspected after this long, so that the first findings are still fresh.
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// Nor once the findings have so many bytes of outputs, so that they fit in a message.
const OUTPUTS_LIMIT: usize = 256 << 10;

pub async fn inspect(worker: &Worker<impl Host>, InspectAhead { after, jobs, .. }: InspectAhead) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(attempt) = after
        && !ends_without_settling(worker, &attempt).await
    {
        return findings;
    }
    let began = Instant::now();
    let mut outputs = 0;
    for job in jobs {
        let finding = worker.host.inspect(job).await;
        outputs += finding.outputs.values().map(String::len).sum::<usize>();
        let is_last = !finding.unchanged || began.elapsed() > TIME_LIMIT || outputs > OUTPUTS_LIMIT;
        findings.push(finding);
        if is_last {
            break;
        }
    }
    findings
}

async fn ends_without_settling(worker: &Worker<impl Host>, attempt: &AttemptId) -> bool {
    let mut progress = worker.progress();
    while worker.is_active(attempt) {
        if worker.journal.entry(attempt).is_settling() || progress.changed().await.is_err() {
            return false;
        }
    }
    true
}
