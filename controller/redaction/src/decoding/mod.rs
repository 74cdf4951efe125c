//! Makes views of a text: what a reader sees or can decode, with the way back from each offset to the original.

mod controls;
mod escapes;

use std::ops::Range;

/// Whether more bytes may follow a text.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Open,
    Final,
}

/// Tools wrap base64 at 60, 64 or 76 characters.
const SHORTEST_WRAPPED_LINE: usize = 60;

/// Anything longer is not taken for one control sequence, so that a stream is not held up for its end.
const LONGEST_SEQUENCE: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub enum Decoding {
    /// Drops the control characters and sequences that a terminal acts on.
    Terminal,
    /// Drops what the web page drops: CSI sequences and single control characters.
    Page,
    /// Undoes the escapes of JSON, shells and Python.
    Backslashes,
    /// Undoes `%XX`.
    Percent,
    /// Drops the line break after a full line of base64.
    WrappedBase64,
}

/// What a decoding makes of the bytes at one place.
enum Step {
    Keep,
    /// This many bytes are left out.
    Drop(usize),
    /// This many bytes stand for one byte.
    Byte(usize, u8),
    /// This many bytes stand for one character.
    Character(usize, char),
    /// The text ends before that can be told.
    Unfinished,
}

#[derive(PartialEq)]
pub struct View {
    /// If more bytes may follow the original, this stops before an unfinished escape.
    pub text: Vec<u8>,
    /// In order. Between them, the view and the original have the same bytes.
    edits: Vec<Edit>,
    /// How many bytes before an edit the decoding looked at.
    context: usize,
}

#[derive(PartialEq)]
struct Edit {
    original: Range<usize>,
    decoded: Range<usize>,
}

impl Decoding {
    /// Gives `None` if the view would be the same as the text.
    pub fn apply(self, text: &[u8], ending: Ending) -> Option<View> {
        let context = if self == Self::WrappedBase64 { SHORTEST_WRAPPED_LINE } else { 0 };
        let mut view = View { text: Vec::new(), edits: Vec::new(), context };
        let mut copied = 0;
        let mut end = text.len();
        for at in (0..text.len()).filter(|at| self.starts_with(text[*at])) {
            if at < copied {
                continue;
            }
            let mut buffer = [0; 4];
            let (length, decoded): (_, &[u8]) = match self.step(text, at) {
                Step::Drop(length) => (length, &[]),
                Step::Byte(length, byte) => (length, &[byte]),
                Step::Character(length, character) => (length, character.encode_utf8(&mut buffer).as_bytes()),
                Step::Unfinished if ending == Ending::Open && text.len() - at < LONGEST_SEQUENCE => {
                    end = at;
                    break;
                }
                Step::Keep | Step::Unfinished => continue,
            };
            view.text.extend_from_slice(&text[copied..at]);
            copied = at + length;
            view.edits.push(Edit { original: at..copied, decoded: view.text.len()..view.text.len() + decoded.len() });
            view.text.extend_from_slice(decoded);
        }
        if view.edits.is_empty() && end == text.len() {
            return None;
        }
        view.text.extend_from_slice(&text[copied..end]);
        Some(view)
    }

    /// Whether anything that this decodes can start with the byte.
    fn starts_with(self, byte: u8) -> bool {
        match self {
            Self::Terminal => controls::is_hidden(byte) || byte == controls::C1_LEAD,
            Self::Page => controls::is_hidden(byte),
            Self::Backslashes => byte == b'\\',
            Self::Percent => byte == b'%',
            Self::WrappedBase64 => byte == b'\n',
        }
    }

    fn step(self, text: &[u8], at: usize) -> Step {
        let rest = &text[at..text.len().min(at + LONGEST_SEQUENCE)];
        match self {
            Self::Terminal => controls::in_terminal(rest),
            Self::Page => controls::on_page(rest),
            Self::Backslashes => escapes::backslash(rest),
            Self::Percent => escapes::percent(rest),
            Self::WrappedBase64 if wrapping_context(&text[..at]) == SHORTEST_WRAPPED_LINE => Step::Drop(1),
            Self::WrappedBase64 => Step::Keep,
        }
    }
}

/// How many bytes at the end of a text decide whether a line break after them wraps base64.
pub fn wrapping_context(text: &[u8]) -> usize {
    let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    text.iter().rev().take(SHORTEST_WRAPPED_LINE).take_while(is_base64).count()
}

impl View {
    /// The ranges of the original that are decoded only as a whole.
    pub fn indivisible(&self) -> impl Iterator<Item = Range<usize>> {
        self.edits.iter().map(|edit| edit.original.start - self.context..edit.original.end)
    }

    /// What a range of the view was made from. The range must not be empty.
    pub fn original_range(&self, range: Range<usize>) -> Range<usize> {
        self.original_start(range.start)..self.origin(range.end - 1).end
    }

    /// Where the byte at an offset of the view comes from. The offset may be the view's length.
    pub fn original_start(&self, offset: usize) -> usize {
        self.origin(offset).start
    }

    fn origin(&self, offset: usize) -> Range<usize> {
        let started = self.edits.partition_point(|edit| edit.decoded.start <= offset);
        let start = match self.edits[..started].last() {
            Some(edit) if edit.decoded.contains(&offset) => return edit.original.clone(),
            Some(edit) => edit.original.end + (offset - edit.decoded.end),
            None => offset,
        };
        start..start + 1
    }
}
