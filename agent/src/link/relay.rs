//! Sends one attempt's log as it grows, and then its result.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use stoker_proto::from_agent::Message;
use stoker_proto::{Finished, Log, Waiting};
use tokio::sync::mpsc;

use crate::durable;
use crate::journal::AttemptId;
use crate::worker::Worker;

const CHUNK: usize = 64 << 10;

/// Fails only when the stream has ended.
pub async fn relay(
    worker: &Worker,
    id: &AttemptId,
    mut offset: u64,
    out: &mpsc::Sender<Message>,
) -> anyhow::Result<()> {
    let (log, mut progress, mut told) = (worker.journal.entry(id).log(), worker.progress(), String::new());
    loop {
        // Read first: whatever was logged before the result is then sure to be sent before it.
        let result = worker.result(id);
        let reason = worker.waiting(id);
        if reason != told {
            told.clone_from(&reason);
            out.send(Message::Waiting(Waiting { attempt: Some(id.into()), reason })).await?;
        }
        while let Some(data) = read_chunk(&log, offset) {
            let next = offset + data.len() as u64;
            out.send(Message::Log(Log { attempt: Some(id.into()), offset, data })).await?;
            offset = next;
        }
        if result.is_some() {
            return Ok(out.send(Message::Finished(Finished { attempt: Some(id.into()), report: result })).await?);
        }
        progress.changed().await?;
    }
}

/// A log that cannot be read does not keep the result back.
fn read_chunk(log: &Path, offset: u64) -> Option<Vec<u8>> {
    let mut data = vec![0; CHUNK];
    let read = durable::found(File::open(log).and_then(|file| file.read_at(&mut data, offset)));
    data.truncate(read.inspect_err(|error| tracing::error!("cannot read {}: {error}", log.display())).ok()??);
    (!data.is_empty()).then_some(data)
}
