//! What a writer may have meant by a text: a boolean, a number or a version.
//!
//! Labels, facts, outputs and untyped values such as `no` or `0.50` are text, so that they print as they were typed.

use std::cmp::Ordering;

pub fn boolean(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 5]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
    if is_among(["true", "yes", "on", "y", "1"]) {
        Some(true)
    } else if is_among(["false", "no", "off", "n", "0"]) {
        Some(false)
    } else {
        None
    }
}

/// Accepts what YAML or Python would take for a number, such as `010`, `+1`, `.5`, `1e3`, `0x10` and `1_000`.
pub fn number(text: &str) -> Option<f64> {
    let text = text.trim();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit() || first == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "");
    let in_base = |base| u128::from_str_radix(&digits[2..], base).ok().map(|whole| whole as f64);
    let size = match digits.get(..2) {
        Some("0x" | "0X") => in_base(16),
        Some("0o" | "0O") => in_base(8),
        Some("0b" | "0B") => in_base(2),
        _ => digits.parse().ok(),
    }?;
    Some(if text.starts_with('-') { -size } else { size })
}

pub fn is_only_a_word(text: &str) -> bool {
    boolean(text).is_none() && number(text).is_none()
}

/// Jinja takes such text for true, as it does all text that is not empty.
pub fn reads_as_false(text: &str) -> bool {
    boolean(text) == Some(false) || text.trim().eq_ignore_ascii_case("null") || number(text) == Some(0.0)
}

pub fn is_digits_and_dots(text: &str) -> bool {
    text.split('.').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Letters come before numbers, so that `1.0rc1` comes before `1.0`.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
enum VersionPart<'a> {
    Letters(&'a [u8]),
    /// Without leading zeros, so the longer number is the greater one.
    Number {
        length: usize,
        digits: &'a [u8],
    },
}

/// Compares part by part. A missing part counts as zero, so `13` equals `13.0`.
pub fn version_order(left: &str, right: &str) -> Ordering {
    let left = version_parts(left);
    let right = version_parts(right);
    let zero = VersionPart::Number { length: 0, digits: &[] };
    let order_at = |index| left.get(index).unwrap_or(&zero).cmp(right.get(index).unwrap_or(&zero));
    (0..left.len().max(right.len())).map(order_at).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

fn version_parts(version: &str) -> Vec<VersionPart<'_>> {
    let words = version.as_bytes().split(|byte| !byte.is_ascii_alphanumeric());
    let runs = words.flat_map(|word| word.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()));
    runs.map(|run| {
        if !run[0].is_ascii_digit() {
            return VersionPart::Letters(run);
        }
        let digits = &run[run.iter().take_while(|digit| **digit == b'0').count()..];
        VersionPart::Number { length: digits.len(), digits }
    })
    .collect()
}
