//! Replaces secrets in text with `***`, in every form in which a reader could recognise or decode them. It does no I/O.
//!
//! [`Patterns`] holds the spellings of some secrets, and is built once for them. A [`Masker`] combines any number of
//! those with the names that are known to be public. It searches a text as it is, and also as [`decoding`] shows it:
//! without colour codes, with escapes undone, and with wrapped base64 joined.

mod decoding;
mod dictionary;
mod patterns;
mod search;
mod secret;
mod set;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use serde_json::Value as Json;

use self::decoding::Ending;
use self::dictionary::Dictionary;
pub use self::patterns::Patterns;
use self::search::Search;
pub use self::secret::{LONGEST_SECRET, SHORTEST_SECRET, Secret};
pub use self::set::SecretSet;

pub const MASK: &str = "***";

/// The most that [`Masker::drain`] holds back. Only a secret that overlaps itself without end, or an endless run of
/// control sequences, gets this far.
const MAX_PENDING: usize = 16 * LONGEST_SECRET;

#[derive(Clone, Default)]
pub struct Masker {
    patterns: Vec<Arc<Patterns>>,
    /// Only those that have a secret inside them.
    public_names: Arc<Dictionary>,
}

impl Masker {
    /// A public name is a path or a unit's name that is known to be no secret. A secret is not masked where it is a
    /// part of such a name, since the gap in a known name would give it away.
    pub fn new(mut patterns: Vec<Arc<Patterns>>, public_names: impl IntoIterator<Item = String>) -> Self {
        patterns.retain(|patterns| !patterns.spellings.is_empty());
        let mut masker = Self { patterns, public_names: Arc::default() };
        if !masker.is_empty() {
            let names = public_names.into_iter().map(String::into_bytes);
            masker.public_names = Arc::new(names.filter(|name| !masker.secrets_in(name).is_empty()).collect());
        }
        masker
    }

    /// Whether it leaves all text as it is.
    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }

    pub fn mask(&self, text: &mut String) {
        let secrets = self.secrets_in(text.as_bytes());
        if !secrets.is_empty() {
            *text = String::from_utf8_lossy(&masked(text.as_bytes(), &secrets)).into_owned();
        }
    }

    /// Masks the texts and the keys in a value.
    pub fn json(&self, json: Json) -> Json {
        let masked = |mut text| {
            self.mask(&mut text);
            text
        };
        match json {
            _ if self.is_empty() => json,
            Json::String(text) => masked(text).into(),
            Json::Array(items) => items.into_iter().map(|item| self.json(item)).collect(),
            Json::Object(entries) => entries.into_iter().map(|(key, value)| (masked(key), self.json(value))).collect(),
            other => other,
        }
    }

    /// Masks a whole text, or what [`Self::drain`] has left at the end of a stream.
    pub fn bytes(&self, bytes: &[u8]) -> Vec<u8> {
        masked(bytes, &self.secrets_in(bytes))
    }

    /// Masks and takes the start of a stream's bytes, as far as later bytes cannot change the result.
    ///
    /// What may begin a secret or a public name stays in `pending`. So do an unfinished escape, and the last word of an
    /// unfinished line, which may turn out to be wrapped base64.
    pub fn drain(&self, pending: &mut Vec<u8>) -> Vec<u8> {
        if self.is_empty() {
            return std::mem::take(pending);
        }
        let findings = self.search(Ending::Open).run(pending);
        let mut cut = findings.last_safe_cut();
        if pending.len() - cut > MAX_PENDING {
            cut = pending.len() - MAX_PENDING / 2;
        }
        let drained = masked(&pending[..cut], &findings.to_mask());
        pending.drain(..cut);
        drained
    }

    fn secrets_in(&self, text: &[u8]) -> Vec<Range<usize>> {
        if self.is_empty() { Vec::new() } else { self.search(Ending::Final).run(text).to_mask() }
    }

    fn search(&self, ending: Ending) -> Search<'_> {
        Search { patterns: &self.patterns, public_names: &self.public_names, ending }
    }
}

/// `secrets` are in order and do not overlap. They may reach past the end of the text.
fn masked(text: &[u8], secrets: &[Range<usize>]) -> Vec<u8> {
    let mut masked = Vec::with_capacity(text.len());
    let mut done = 0;
    for secret in secrets.iter().take_while(|secret| secret.start < text.len()) {
        masked.extend_from_slice(&text[done..secret.start]);
        masked.extend_from_slice(MASK.as_bytes());
        done = secret.end.min(text.len());
    }
    masked.extend_from_slice(&text[done..]);
    masked
}

/// What to mask in some text.
#[derive(Clone, Default)]
pub struct Secrets {
    pub sets: Vec<Arc<SecretSet>>,
    /// Paths, units and names that are no secret, though one may be a part of them.
    pub public_names: Vec<String>,
}

impl Secrets {
    /// It may take a while, for sets that have not been masked before.
    pub fn into_masker(self) -> Masker {
        Masker::new(self.sets.iter().map(|set| set.patterns()).collect(), self.public_names)
    }
}
