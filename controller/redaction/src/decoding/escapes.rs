//! Reads one escape of JSON, a shell, Python or a URL. Each function gets the text from the escape's first byte on.

use std::ops::Range;

use super::Step;

const HIGH_SURROGATES: Range<u32> = 0xd800..0xdc00;

pub fn percent(text: &[u8]) -> Step {
    byte(text, 1..3, 16)
}

pub fn backslash(text: &[u8]) -> Step {
    let Some(&letter) = text.get(1) else { return Step::Unfinished };
    let decoded = match letter {
        b'u' => return utf16(text).unwrap_or_else(|step| step),
        b'U' => return number(text, 2..10, 16).map_or_else(|step| step, |code| character(10, code)),
        b'x' => return byte(text, 2..4, 16),
        b'0'..=b'3' => return byte(text, 1..4, 8),
        b'a' => 0x07,
        b'b' => 0x08,
        b'e' | b'E' => 0x1b,
        b'f' => 0x0c,
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'v' => 0x0b,
        _ if letter == b' ' || letter.is_ascii_punctuation() => letter,
        _ => return Step::Keep,
    };
    Step::Byte(2, decoded)
}

/// `\uXXXX`, or two of them for a character above U+FFFF.
fn utf16(text: &[u8]) -> Result<Step, Step> {
    let first = number(text, 2..6, 16)?;
    if !HIGH_SURROGATES.contains(&first) {
        return Ok(character(6, first));
    }
    let second = match text[6..] {
        [] | [b'\\'] => return Err(Step::Unfinished),
        [b'\\', b'u', ..] => number(text, 8..12, 16)?,
        _ => return Err(Step::Keep),
    };
    let pair = char::decode_utf16([first as u16, second as u16]).next().and_then(Result::ok);
    pair.map(|character| Step::Character(12, character)).ok_or(Step::Keep)
}

fn character(length: usize, code: u32) -> Step {
    char::from_u32(code).map_or(Step::Keep, |character| Step::Character(length, character))
}

/// An escape that ends with the digits of one byte.
fn byte(text: &[u8], digits: Range<usize>, base: u32) -> Step {
    let length = digits.end;
    number(text, digits, base).map_or_else(|step| step, |value| Step::Byte(length, value as u8))
}

/// The number at some places of the text. If there is none, the error is the step to take.
fn number(text: &[u8], mut digits: Range<usize>, base: u32) -> Result<u32, Step> {
    digits.try_fold(0, |value, at| {
        let digit = char::from(*text.get(at).ok_or(Step::Unfinished)?).to_digit(base).ok_or(Step::Keep)?;
        Ok(value * base + digit)
    })
}
