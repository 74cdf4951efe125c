//! Sends one attempt's log as it grows, and then its result.

use stoker_model::protocol::{AttemptId, FromNode, LogChunk};
use stoker_node::journal::Entry;
use tokio::sync::{mpsc, oneshot};

use crate::worker::{Host, Worker};

const CHUNK: usize = 64 << 10;

/// Fails only when the stream has ended. `ended` is told of the result, and is dropped if the attempt settles first.
pub async fn relay(
    worker: &Worker<impl Host>,
    id: &AttemptId,
    mut offset: u64,
    out: &mpsc::Sender<FromNode>,
    ended: oneshot::Sender<()>,
) -> anyhow::Result<()> {
    let entry = worker.journal.entry(id);
    let mut progress = worker.progress();
    let mut told = String::new();
    let mut ended = Some(ended);
    loop {
        // Read first: whatever was logged before the result is then sure to be sent before it.
        let result = worker.result(id);
        let reason = worker.waiting(id);
        if reason != told {
            told.clone_from(&reason);
            out.send(FromNode::Waiting(id.clone(), reason)).await?;
        }
        while let Some(data) = read_chunk(&entry, offset) {
            let next = offset + data.len() as u64;
            out.send(FromNode::Log(LogChunk { attempt: id.clone(), offset, data })).await?;
            offset = next;
        }
        if let Some(report) = result {
            out.send(FromNode::Finished(id.clone(), report)).await?;
            // Nobody may be waiting.
            let _ = ended.map(|ended| ended.send(()));
            return Ok(());
        }
        if ended.is_some() && entry.is_settling() {
            ended = None;
            out.send(FromNode::Settling(id.clone())).await?;
        }
        progress.changed().await?;
    }
}

/// A log that cannot be read does not keep the result back.
fn read_chunk(entry: &Entry, offset: u64) -> Option<Vec<u8>> {
    let unreadable = |error: &_| tracing::error!("cannot read the log in {}: {error}", entry.folder().display());
    entry.read_log(offset, CHUNK).inspect_err(unreadable).ok().filter(|data| !data.is_empty())
}
