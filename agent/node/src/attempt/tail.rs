//! The end of some output, for the report of a failure.

use std::collections::VecDeque;

const TAIL_LINES: usize = 15;
const TAIL_BYTES: usize = 8 << 10;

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
