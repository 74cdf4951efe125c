//! The spellings of a secret that are searched for. Escapes are not among them, since [`super::decoding`] undoes those.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

use super::decoding::{Decoding, Ending};
use super::dictionary::Dictionary;
use super::{LONGEST_SECRET, SHORTEST_SECRET, Secret};

/// A line of a secret that is shorter, such as a brace, is not recognised by itself.
const SHORTEST_LINE: usize = 8;

/// Fewer characters of base64 turn up by chance.
const SHORTEST_BASE64: usize = 4;

/// What to search for, to find some secrets.
pub struct Patterns {
    pub(super) spellings: Dictionary,
}

impl Patterns {
    /// A secret that is given by its digest is left out. The caller passes its content as text.
    pub fn new(secrets: &[Secret]) -> Self {
        let mut spellings: Vec<Vec<u8>> = Vec::new();
        for secret in secrets {
            match secret {
                Secret::Text(text) => {
                    spellings.extend(recognisable(text).into_iter().flat_map(spellings_of));
                    let lines = text.lines().filter_map(recognisable).filter(|line| line.len() >= SHORTEST_LINE);
                    spellings.extend(lines.map(Vec::from));
                }
                Secret::Rendered(text) => spellings.extend(recognisable(text).map(Vec::from)),
                _ => {}
            }
        }
        Self { spellings: spellings.into_iter().collect() }
    }
}

/// The text without the white space around it, unless that is too short or too long to search for.
fn recognisable(text: &str) -> Option<&str> {
    let text = text.trim();
    (SHORTEST_SECRET..=LONGEST_SECRET).contains(&text.len()).then_some(text)
}

fn spellings_of(secret: &str) -> Vec<Vec<u8>> {
    let mut spellings = vec![
        secret.into(),
        // Between single quotes, as shells and Python's shlex write it.
        secret.replace('\'', r"'\''").into(),
        secret.replace('\'', r#"'"'"'"#).into(),
        // In a form, once its %XX are decoded.
        secret.replace(' ', "+").into(),
        BASE64_STANDARD_NO_PAD.encode(secret).into(),
    ];
    // A secret may have control characters of its own, such as the CR of each line.
    spellings.extend(Decoding::Terminal.apply(secret.as_bytes(), Ending::Final).map(|view| view.text));
    for standard in (0..3).filter_map(|offset| inside_base64(secret, offset)) {
        spellings.push(standard.replace('+', "-").replace('/', "_").into());
        spellings.push(standard.into());
    }
    spellings
}

/// The characters of base64 that depend on the secret alone, when it starts `offset` bytes into a group of three.
fn inside_base64(secret: &str, offset: usize) -> Option<String> {
    const BITS_PER_CHARACTER: usize = 6;
    let shifted = [&vec![0; offset], secret.as_bytes()].concat();
    let own = (offset * 8).div_ceil(BITS_PER_CHARACTER)..shifted.len() * 8 / BITS_PER_CHARACTER;
    (own.len() >= SHORTEST_BASE64).then(|| BASE64_STANDARD_NO_PAD.encode(shifted)[own].into())
}
