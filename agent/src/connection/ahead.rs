//! Inspects several jobs for one request.

use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::protocol::Finding;
use tokio::time::Instant;

use crate::worker::Host;

/// No further job is inspected after this long, so that the first findings are still fresh.
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// Nor once the findings have so many bytes of outputs, so that they fit in a message.
const OUTPUTS_LIMIT: usize = 256 << 10;

pub async fn inspect(host: &impl Host, jobs: Vec<Job>) -> Vec<Finding> {
    let mut findings = Vec::new();
    let began = Instant::now();
    let mut outputs = 0;
    for job in jobs {
        let finding = host.inspect(job).await;
        outputs += finding.outputs.values().map(String::len).sum::<usize>();
        let is_last = !finding.unchanged || began.elapsed() > TIME_LIMIT || outputs > OUTPUTS_LIMIT;
        findings.push(finding);
        if is_last {
            break;
        }
    }
    findings
}
