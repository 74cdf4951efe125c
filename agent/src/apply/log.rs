//! An attempt's log: its scripts' output as it came, and lines that say what Stoker did.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

const TAIL_LINES: usize = 15;
const TAIL_BYTES: usize = 8 << 10;

pub struct Log {
    file: File,
    line_open: bool,
}

impl Log {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self { file: File::options().create(true).append(true).open(path)?, line_open: false })
    }

    /// A log that cannot be written, on a full disk, does not stop the step halfway.
    pub fn write(&mut self, bytes: &[u8]) {
        self.line_open = bytes.last().map_or(self.line_open, |byte| *byte != b'\n');
        if let Err(error) = self.file.write_all(bytes) {
            tracing::error!("cannot write the attempt's log: {error}");
        }
    }

    pub fn note(&mut self, note: impl Display) {
        self.write(format!("{}stoker: {note}\n", if self.line_open { "\n" } else { "" }).as_bytes());
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_all()
    }
}

/// The end of some output.
#[derive(Default)]
pub struct Tail {
    bytes: VecDeque<u8>,
    cut: bool,
}

impl Tail {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(TAIL_BYTES);
        self.cut |= excess > 0;
        self.bytes.drain(..excess);
    }

    /// The last whole lines. Part of a line could be part of a secret, which masking would not know.
    pub fn into_text(mut self) -> String {
        let text = String::from_utf8_lossy(self.bytes.make_contiguous());
        let lines: Vec<_> = text.lines().skip(usize::from(self.cut)).collect();
        lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
    }
}
