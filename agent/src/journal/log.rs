//! An attempt's log: its scripts' output as it came, and lines that say what Stoker did.
//!
//! The head is written as it comes. Of what follows, the end is held in memory and written on closing.

use std::collections::VecDeque;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use super::Disk;

const HEAD: u64 = 7 << 20;
const TAIL: usize = 1 << 20;

/// A cut moves this far to fall between lines. Part of a line could be part of a secret, which masking would not know.
const LONG_LINE: usize = 64 << 10;

pub struct Log {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    /// Of the file.
    length: u64,
    /// Whether the file, and all that was given, end in the middle of a line.
    head_open: bool,
    line_open: bool,
    tail: VecDeque<u8>,
    /// How many bytes have fallen out of the tail.
    cut: u64,
}

impl Log {
    pub(super) fn open(disk: Arc<dyn Disk>, path: PathBuf) -> Self {
        let length = disk.size(&path).unwrap_or(0);
        Self { disk, path, length, head_open: false, line_open: false, tail: VecDeque::new(), cut: 0 }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.line_open = bytes.last().map_or(self.line_open, |byte| *byte != b'\n');
        let (head, rest) = bytes.split_at(self.room_for(bytes));
        let stored = self.append(head);
        self.tail.extend(&head[stored..]);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL);
        if self.cut == 0 && excess > 0 {
            // At once, for whoever follows the log, and in case the end is never written.
            self.append(format!("{}stoker: the output is too long to keep whole\n", self.new_line()).as_bytes());
        }
        self.cut += self.tail.drain(..excess).len() as u64;
    }

    pub fn note(&mut self, note: impl Display) {
        self.write(format!("{}stoker: {note}\n", if self.line_open { "\n" } else { "" }).as_bytes());
    }

    /// A log that cannot be stored, on a full disk, does not keep the result back.
    pub(super) fn close(mut self) {
        let mut tail = Vec::from(std::mem::take(&mut self.tail));
        if self.cut > 0 {
            let torn = tail.iter().take(LONG_LINE).position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            let (start, cut) = (self.new_line(), self.cut + torn as u64);
            tail.splice(..torn, format!("{start}stoker: {cut} bytes of output were cut here\n").into_bytes());
        }
        self.append(&tail);
        if self.length > 0
            && let Err(error) = self.disk.sync(&self.path)
        {
            tracing::error!("cannot sync {}: {error}", self.path.display());
        }
    }

    /// What it takes to begin a line in the file.
    fn new_line(&self) -> &'static str {
        if self.head_open { "\n" } else { "" }
    }

    /// How many of these bytes belong to the head.
    fn room_for(&self, bytes: &[u8]) -> usize {
        let up_to = |length: u64| length.saturating_sub(self.length).min(bytes.len() as u64) as usize;
        let (sure, most) = (up_to(HEAD), up_to(HEAD + LONG_LINE as u64));
        match sure.checked_sub(1) {
            _ if !self.tail.is_empty() || (sure == 0 && !self.head_open) => 0,
            last => {
                let from = last.unwrap_or(0);
                bytes[from..most].iter().position(|byte| *byte == b'\n').map_or(most, |end| from + end + 1)
            }
        }
    }

    /// Tells how many bytes the disk took. The rest wait in the tail, for a disk that has room again.
    fn append(&mut self, bytes: &[u8]) -> usize {
        if bytes.is_empty() {
            return 0;
        }
        let stored = self.disk.append(&self.path, bytes).map_or_else(
            |error| {
                tracing::error!("cannot write {}: {error}", self.path.display());
                self.disk.size(&self.path).unwrap_or(0).saturating_sub(self.length).min(bytes.len() as u64) as usize
            },
            |()| bytes.len(),
        );
        self.length += stored as u64;
        self.head_open = bytes[..stored].last().map_or(self.head_open, |byte| *byte != b'\n');
        stored
    }
}
