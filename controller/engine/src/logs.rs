//! The logs of the attempts that have no result yet, and how much of each is stored.

use std::collections::BTreeMap;
use std::ops::Range;

use stoker_model::names::NodeName;
use stoker_model::protocol::AttemptId;
use stoker_scheduler::records::{AttemptKey, Record};

/// An agent cuts a log well short of this, in bytes. It is for one that does not.
pub const MAX_LOG: u64 = 16 << 20;

/// The most of a log that one record holds, in bytes.
const CHUNK: usize = 256 << 10;

/// A part of a node's log, with its secrets masked.
pub struct MaskedLog {
    pub key: AttemptKey,
    /// The part of the node's own log that `data` stands for. Masking makes their lengths differ.
    pub received: Range<u64>,
    pub data: Vec<u8>,
}

#[derive(Clone, Debug)]
pub struct LogRecord {
    pub key: AttemptKey,
    /// Where `data` starts in the stored log.
    pub offset: u64,
    pub data: Vec<u8>,
    /// How many of the node's bytes the log stands for with this chunk.
    pub received: u64,
}

#[derive(Clone, Copy, Default)]
pub struct LogPosition {
    /// Of the log as it is stored.
    pub length: u64,
    /// How many of the node's bytes that stands for.
    pub received: u64,
    /// The log may hold a secret output, so none of it is stored until the attempt's result makes that known.
    pub is_withheld: bool,
}

#[derive(Default)]
pub struct Logs(BTreeMap<AttemptKey, LogPosition>);

impl Logs {
    pub fn new(open: Vec<(AttemptKey, LogPosition)>) -> Self {
        Self(open.into_iter().collect())
    }

    /// Gives `None` unless the attempt is open.
    pub fn position(&self, key: &AttemptKey) -> Option<LogPosition> {
        self.0.get(key).copied()
    }

    /// For a node's welcome: from where it is to send each log. Of an attempt that is not open, it sends nothing.
    pub fn resume(&self, node: &NodeName, held: &[AttemptId]) -> Vec<(AttemptId, u64)> {
        let offset = |attempt: &AttemptId| {
            self.position(&AttemptKey::new(node, attempt.clone())).map_or(u64::MAX, |position| position.received)
        };
        held.iter().map(|attempt| (attempt.clone(), offset(attempt))).collect()
    }

    /// Opens and closes logs as the scheduler starts and ends attempts.
    pub fn observe(&mut self, record: &Record) {
        match record {
            Record::Attempt { key, has_secret_outputs, .. } => {
                self.0.insert(key.clone(), LogPosition { is_withheld: *has_secret_outputs, ..LogPosition::default() });
            }
            Record::Ended { key, .. } => {
                self.0.remove(key);
            }
            Record::NodeRemoved(node) => self.0.retain(|key, _| key.node != *node),
            _ => {}
        }
    }

    /// Gives what must be stored. That is only what continues the stored log, so a repeated part does no harm.
    pub fn append(&mut self, MaskedLog { key, received, data }: MaskedLog) -> Vec<LogRecord> {
        let continues = |position: &&mut LogPosition| position.received == received.start && received.start < MAX_LOG;
        let Some(position) = self.0.get_mut(&key).filter(continues) else { return Vec::new() };
        position.received = received.end;
        let mut records = Vec::new();
        for chunk in data.chunks(CHUNK) {
            records.push(LogRecord {
                key: key.clone(),
                offset: position.length,
                data: chunk.into(),
                received: received.end,
            });
            position.length += chunk.len() as u64;
        }
        records
    }
}
