//! Recognises the control characters and sequences that a reader does not see. Each function gets the text from one on.

use std::ops::RangeInclusive;

use super::Step;

const ESCAPE: u8 = 0x1b;
const BELL: u8 = 0x07;

/// In UTF-8, the controls U+0080 to U+009F start with this byte.
pub const C1_LEAD: u8 = 0xc2;
const C1_CSI: u8 = 0x9b;
const C1_TERMINATOR: u8 = 0x9c;

const INTERMEDIATE: RangeInclusive<u8> = b' '..=b'/';

pub fn is_hidden(byte: u8) -> bool {
    byte.is_ascii_control() && byte != b'\n' && byte != b'\t'
}

pub fn in_terminal(text: &[u8]) -> Step {
    match text {
        [ESCAPE | C1_LEAD] => Step::Unfinished,
        [ESCAPE, b'[', ..] | [C1_LEAD, C1_CSI, ..] => csi(text, |byte| (b'0'..=b'?').contains(&byte)),
        [ESCAPE, b']' | b'P', ..] => string(text),
        // Such as `ESC ( B`, which selects a character set.
        [ESCAPE, ..] => finished_by(text, 1, b'0'..=b'~'),
        [C1_LEAD, 0x80..=0x9f, ..] => Step::Drop(2),
        [C1_LEAD, ..] => Step::Keep,
        _ => Step::Drop(1),
    }
}

/// Follows `CONTROL` in the page's `run.js`.
pub fn on_page(text: &[u8]) -> Step {
    match text {
        [ESCAPE] => Step::Unfinished,
        [ESCAPE, b'[', ..] => csi(text, |byte| byte.is_ascii_digit() || byte == b';' || byte == b'?'),
        _ => Step::Drop(1),
    }
}

/// A sequence such as `ESC [ 01;31 m`, which sets a colour.
fn csi(text: &[u8], is_parameter: impl Fn(u8) -> bool) -> Step {
    let parameters = text[2..].iter().take_while(|byte| is_parameter(**byte)).count();
    finished_by(text, 2 + parameters, b'@'..=b'~')
}

/// The end of a sequence: any intermediate bytes, and then a last byte.
fn finished_by(text: &[u8], from: usize, last: RangeInclusive<u8>) -> Step {
    let end = from + text[from..].iter().take_while(|byte| INTERMEDIATE.contains(byte)).count();
    match text.get(end) {
        None => Step::Unfinished,
        Some(byte) if last.contains(byte) => Step::Drop(end + 1),
        Some(_) => broken(text),
    }
}

/// A sequence that carries text up to a terminator, such as a link's address. It must end on its line.
fn string(text: &[u8]) -> Step {
    for at in 2..text.len() {
        match text[at..] {
            [BELL, ..] => return Step::Drop(at + 1),
            [ESCAPE, b'\\', ..] | [C1_LEAD, C1_TERMINATOR, ..] => return Step::Drop(at + 2),
            [ESCAPE, _, ..] | [b'\n', ..] => return broken(text),
            _ => {}
        }
    }
    Step::Unfinished
}

/// Of a broken sequence, only the control character at its start is hidden.
fn broken(text: &[u8]) -> Step {
    Step::Drop(if text[0] == C1_LEAD { 2 } else { 1 })
}
