//! An attempt's log.
//!
//! A step's log has its scripts' output as it came, and lines that say what Stoker did. The head is written as it
//! comes. Of what follows, the end is held in memory and written on closing.
//!
//! A command's log is read as data, so it is the start of the command's output and nothing else.

use std::collections::VecDeque;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use super::Disk;

const HEAD: u64 = 7 << 20;
const TAIL: usize = 1 << 20;

/// How much of a command's output is kept, in bytes.
pub const COMMAND_OUTPUT: u64 = 8 << 20;

/// How many of a command's notes are kept.
const COMMAND_NOTES: usize = 10;

/// A cut moves this far to fall between lines. Part of a line could be part of a secret, which masking would not know.
const LONG_LINE: usize = 64 << 10;

/// How many bytes of a command's output are missing from its log, by cause.
#[derive(Debug, PartialEq)]
pub struct Lost {
    pub beyond_limit: u64,
    pub not_stored: u64,
}

pub struct Log {
    disk: Arc<dyn Disk>,
    path: PathBuf,
    is_of_command: bool,
    /// Of the file.
    length: u64,
    /// Whether the file, and all that was given, end in the middle of a line.
    head_open: bool,
    line_open: bool,
    /// What is kept and has yet to be written.
    tail: VecDeque<u8>,
    /// How many bytes are not kept.
    cut: u64,
    /// A command's notes, which stay out of the file.
    notes: Vec<String>,
}

impl Log {
    pub(super) fn open(disk: Arc<dyn Disk>, path: PathBuf, is_of_command: bool) -> Self {
        let length = disk.size(&path).unwrap_or(0);
        Self {
            disk,
            path,
            is_of_command,
            length,
            head_open: false,
            line_open: false,
            tail: VecDeque::new(),
            cut: 0,
            notes: Vec::new(),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        if self.is_of_command { self.keep_start(bytes) } else { self.keep_both_ends(bytes) }
    }

    fn keep_start(&mut self, bytes: &[u8]) {
        let kept_so_far = self.length + self.tail.len() as u64;
        let (kept, rest) = bytes.split_at(fitting(bytes, kept_so_far, COMMAND_OUTPUT, self.line_open));
        self.line_open = kept.last().map_or(self.line_open, |byte| *byte != b'\n');
        // Once the disk has refused some bytes, all later ones wait behind them.
        let stored = if self.tail.is_empty() { self.append(kept) } else { 0 };
        self.tail.extend(&kept[stored..]);
        self.cut += rest.len() as u64;
    }

    /// Once a command has ended, stores what the disk will still take. Tells what is lost, and gives the notes.
    pub fn end_command(&mut self) -> (Lost, Vec<String>) {
        let waiting = Vec::from(std::mem::take(&mut self.tail));
        let not_stored = (waiting.len() - self.append(&waiting)) as u64;
        (Lost { beyond_limit: self.cut, not_stored }, std::mem::take(&mut self.notes))
    }

    fn keep_both_ends(&mut self, bytes: &[u8]) {
        self.line_open = bytes.last().map_or(self.line_open, |byte| *byte != b'\n');
        let room = if self.tail.is_empty() { fitting(bytes, self.length, HEAD, self.head_open) } else { 0 };
        let (head, rest) = bytes.split_at(room);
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

    /// In one write, since the controller commits each piece of a log that it is sent.
    pub fn note_all(&mut self, notes: Vec<String>) {
        if !notes.is_empty() {
            self.note(notes.join("\nstoker: "));
        }
    }

    pub fn note(&mut self, note: impl Display) {
        if !self.is_of_command {
            self.write(format!("{}stoker: {note}\n", if self.line_open { "\n" } else { "" }).as_bytes());
        } else if self.notes.len() < COMMAND_NOTES {
            self.notes.push(note.to_string());
        }
    }

    /// A log that cannot be stored, on a full disk, does not keep the result back.
    pub(super) fn close(mut self) {
        let mut tail = Vec::from(std::mem::take(&mut self.tail));
        if self.cut > 0 && !self.is_of_command {
            let torn = tail.iter().take(LONG_LINE).position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
            let start = self.new_line();
            let cut = self.cut + torn as u64;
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

/// How many of `bytes` fit after `length` others: those up to `limit`, and the rest of the line that crosses it.
fn fitting(bytes: &[u8], length: u64, limit: u64, line_open: bool) -> usize {
    let up_to = |end: u64| end.saturating_sub(length).min(bytes.len() as u64) as usize;
    let sure = up_to(limit);
    let most = up_to(limit + LONG_LINE as u64);
    if sure == 0 && !line_open {
        return 0;
    }
    let from = sure.saturating_sub(1);
    bytes[from..most].iter().position(|byte| *byte == b'\n').map_or(most, |end| from + end + 1)
}
