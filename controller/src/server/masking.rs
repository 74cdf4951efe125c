//! Hides secrets in all text that leaves the controller for an operator.
//!
//! Masking happens on the way out, with every secret known by then. So it also covers a secret that one step
//! wrote and another step, another stack or `exec` printed.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use aho_corasick::AhoCorasick;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value as Json;
use stoker_proto::{RunStatus, RunSummary};
use tonic::Status;

use super::{Api, internal};
use crate::plan::{LONGEST_SECRET, SHORTEST_SECRET, Secret, StackOutput};
use crate::scheduler::events::Event;

const MASK: &str = "***";

/// A line of a secret that is shorter, such as a brace, is not recognised by itself.
const SHORTEST_LINE: usize = 8;

const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_URL_PATH: &AsciiSet = &IN_URL.remove(b'/');

pub struct Masker {
    /// In order, to find those that start with some text.
    patterns: Vec<Vec<u8>>,
    longest: usize,
    finder: AhoCorasick,
}

/// The secret as it is, as JSON, a shell, a URL and base64 write it, and line by line.
fn spellings(secret: &str) -> impl Iterator<Item = String> {
    let json = Json::from(secret).to_string();
    let escaped = |special: &str| {
        secret.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
    };
    let whole = [
        secret.trim().into(),
        json[1..json.len() - 1].into(),
        escaped("\\\"`$"),
        secret.replace('\'', r"'\''"),
        utf8_percent_encode(secret, IN_URL).to_string(),
        utf8_percent_encode(secret, IN_URL_PATH).to_string(),
        BASE64_STANDARD_NO_PAD.encode(secret),
    ];
    let lines = secret.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE).map(String::from);
    whole.into_iter().chain(lines).filter(|spelling| {
        secret.len() >= SHORTEST_SECRET && (SHORTEST_SECRET..=LONGEST_SECRET).contains(&spelling.len())
    })
}

impl Masker {
    /// `wholes` are recognised only as they are.
    fn new(secrets: &[String], wholes: &[String]) -> anyhow::Result<Self> {
        let patterns: Vec<_> = secrets
            .iter()
            .flat_map(|secret| spellings(secret))
            .chain(
                wholes
                    .iter()
                    .map(|whole| whole.trim().into())
                    .filter(|whole: &String| (SHORTEST_SECRET..=LONGEST_SECRET).contains(&whole.len())),
            )
            .map(String::into_bytes)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect();
        Ok(Self {
            finder: AhoCorasick::new(&patterns)?,
            longest: patterns.iter().map(Vec::len).max().unwrap_or(0),
            patterns,
        })
    }

    /// Where secrets are. Those that overlap make one range, so that no part of either shows.
    fn ranges(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        for found in self.finder.find_overlapping_iter(bytes) {
            let mut range = found.range();
            while let Some(earlier) = ranges.pop_if(|earlier| earlier.end > range.start) {
                range = earlier.start.min(range.start)..earlier.end.max(range.end);
            }
            ranges.push(range);
        }
        ranges
    }

    /// The first `skip` bytes are left out. They are there to show a secret that starts among them.
    pub fn bytes(&self, bytes: &[u8], skip: usize) -> Vec<u8> {
        let (mut masked, mut done) = (Vec::with_capacity(bytes.len()), skip.min(bytes.len()));
        for range in self.ranges(bytes).into_iter().filter(|range| range.end > skip) {
            masked.extend(&bytes[done..range.start.max(done)]);
            masked.extend(MASK.as_bytes());
            done = range.end;
        }
        masked.extend(&bytes[done..]);
        masked
    }

    /// Masks and takes what no later bytes can change the meaning of. What may be the start of a secret stays.
    pub fn drain(&self, pending: &mut Vec<u8>, skip: usize) -> Vec<u8> {
        let may_continue = |start: &usize| {
            let suffix = &pending[*start..];
            self.patterns
                .get(self.patterns.partition_point(|pattern| pattern.as_slice() <= suffix))
                .is_some_and(|next| next.starts_with(suffix))
        };
        let open =
            (pending.len().saturating_sub(self.longest)..pending.len()).find(may_continue).unwrap_or(pending.len());
        // A secret that overlaps itself without end is cut somewhere, so that memory stays bounded.
        let across = self
            .ranges(pending)
            .into_iter()
            .find(|range| range.start < open && open < range.end && range.len() <= 16 * LONGEST_SECRET);
        let rest = pending.split_off(across.map_or(open, |range| range.start));
        self.bytes(&std::mem::replace(pending, rest), skip)
    }

    pub fn mask(&self, text: &mut String) {
        if self.finder.is_match(text.as_str()) {
            *text = String::from_utf8_lossy(&self.bytes(text.as_bytes(), 0)).into();
        }
    }

    pub fn summary(&self, mut summary: RunSummary) -> RunSummary {
        [&mut summary.message, &mut summary.what].into_iter().for_each(|text| self.mask(text));
        summary
    }

    pub fn status(&self, mut status: RunStatus) -> RunStatus {
        let of_tasks = status.tasks.iter_mut().flat_map(|task| [&mut task.message, &mut task.tail]);
        of_tasks.chain(&mut status.waits).for_each(|text| self.mask(text));
        RunStatus { summary: status.summary.map(|summary| self.summary(summary)), ..status }
    }

    /// The audit has only names. If those were masked, a deployer could blank it by declaring them secret.
    pub fn event(&self, event: Event) -> stoker_proto::Event {
        let (is_audit, Event { sequence, at, kind, mut message, about, .. }) = (event.is_audit(), event);
        if !is_audit {
            self.mask(&mut message);
        }
        stoker_proto::Event { sequence, at, kind, message, about }
    }

    pub fn output(&self, output: StackOutput) -> Json {
        if output.secret { MASK.into() } else { self.json(output.value) }
    }

    pub fn json(&self, json: Json) -> Json {
        let masked = |mut text| {
            self.mask(&mut text);
            text
        };
        match json {
            Json::String(text) => masked(text).into(),
            Json::Array(items) => items.into_iter().map(|item| self.json(item)).collect(),
            Json::Object(entries) => entries.into_iter().map(|(key, value)| (masked(key), self.json(value))).collect(),
            other => other,
        }
    }
}

/// The masker, with the number of secrets that it was made from.
#[derive(Default)]
pub struct Cache(tokio::sync::Mutex<Option<(usize, Arc<Masker>)>>);

impl Api {
    /// For every secret that the scheduler has seen.
    pub(super) async fn masker(&self) -> Result<Arc<Masker>, Status> {
        let mut cache = self.masks.0.lock().await;
        let known = cache.as_ref().map(|(count, _)| *count);
        let newer = self
            .engine
            .look(move |scheduler| Some(scheduler.secrets()).filter(|secrets| Some(secrets.len()) != known).cloned());
        match (newer.await?, &*cache) {
            (None, Some((_, masker))) => Ok(masker.clone()),
            (secrets, _) => {
                let secrets = secrets.unwrap_or_default();
                Ok(cache.insert((secrets.len(), Arc::new(self.masker_of(secrets).await?))).1.clone())
            }
        }
    }

    pub(super) async fn masker_of(&self, secrets: impl IntoIterator<Item = Secret>) -> Result<Masker, Status> {
        let (mut texts, mut wholes) = (Vec::new(), Vec::new());
        for secret in secrets.into_iter().collect::<Vec<_>>() {
            match secret {
                Secret::Text(text) => texts.push(text),
                Secret::Rendered(text) => wholes.push(text),
                Secret::Blob(digest) => {
                    texts.extend(self.store.blob_text(&digest, LONGEST_SECRET).await.map_err(internal)?)
                }
            }
        }
        Masker::new(&texts, &wholes).map_err(internal)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_log_is_masked_alike_wherever_its_chunks_end(secrets in prop::collection::vec("[ab]{3,5}", 1..4), chunks in prop::collection::vec("[abc\n]{0,6}", 0..12)) {
            let masker = Masker::new(&secrets, &[]).unwrap();
            let (mut pending, mut streamed) = (Vec::new(), Vec::new());
            for chunk in &chunks {
                pending.extend(chunk.as_bytes());
                streamed.extend(masker.drain(&mut pending, 0));
            }
            streamed.extend(masker.bytes(&pending, 0));
            let streamed = String::from_utf8(streamed).unwrap();
            prop_assert!(!secrets.iter().any(|secret| streamed.contains(secret)));
            prop_assert_eq!(streamed.into_bytes(), masker.bytes(chunks.concat().as_bytes(), 0));
        }
    }

    #[test]
    fn a_secret_is_recognised_in_its_common_spellings_and_by_its_lines() {
        let masker =
            Masker::new(&["p@$s\"w/d".into(), "{\nfirst-long-line\nsecond-long-line\n}\n".into()], &[]).unwrap();
        let mut text =
            r#"p@$s"w/d p@$s\"w/d p@\$s\"w/d p%40%24s%22w%2Fd p%40%24s%22w/d cEAkcyJ3L2Q= { second-long-line"#
                .to_owned();
        masker.mask(&mut text);
        assert_eq!(text, "*** *** *** *** *** ***= { ***");
    }

    #[test]
    fn what_cannot_start_a_secret_is_not_held_back() {
        let (masker, mut pending) = (Masker::new(&["hunter2".into()], &[]).unwrap(), b"progress\nhun".to_vec());
        assert_eq!((masker.drain(&mut pending, 0), pending), (b"progress\n".to_vec(), b"hun".to_vec()));
    }
}
