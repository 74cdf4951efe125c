//! Finds secrets and public names in a text and in its decoded views, and tells where a stream may be cut.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::decoding::{Decoding, Ending, View, wrapping_context};
use super::dictionary::Dictionary;
use super::patterns::Patterns;

pub struct Search<'a> {
    pub patterns: &'a [Arc<Patterns>],
    pub public_names: &'a Dictionary,
    pub ending: Ending,
}

/// What a search has found, as offsets into the text that was searched.
pub struct Findings {
    secrets: Vec<Range<usize>>,
    public_names: Vec<Range<usize>>,
    /// What would be decoded in another way if it were cut in two, such as an escape.
    indivisible: Vec<Range<usize>>,
    /// Later bytes may change the meaning of the text from here on.
    settled: usize,
}

impl Search<'_> {
    pub fn run(&self, text: &[u8]) -> Findings {
        let terminal = Decoding::Terminal.apply(text, self.ending);
        let page = Decoding::Page.apply(text, self.ending);
        let mut findings = self.as_it_is(text);
        if terminal.is_none() || page.is_none() {
            self.add_decoded(&mut findings, text, ENCODINGS);
        }
        // For most control sequences, the two views are the same.
        let page = page.filter(|page| Some(page) != terminal.as_ref());
        for view in terminal.iter().chain(&page) {
            findings.add(view, self.in_view(view, ENCODINGS));
        }
        findings
    }

    fn in_view(&self, view: &View, encodings: &[Encoding]) -> Findings {
        let mut findings = self.as_it_is(&view.text);
        self.add_decoded(&mut findings, &view.text, encodings);
        findings
    }

    fn add_decoded(&self, findings: &mut Findings, text: &[u8], encodings: &[Encoding]) {
        for encoding in encodings {
            if let Some(view) = encoding.decoding.apply(text, self.ending) {
                findings.add(&view, self.in_view(&view, encoding.inside));
            }
        }
    }

    fn as_it_is(&self, text: &[u8]) -> Findings {
        let spellings = self.patterns.iter().map(|patterns| &patterns.spellings);
        let mut settled = text.len();
        if self.ending == Ending::Open {
            let unfinished =
                spellings.clone().chain([self.public_names]).filter_map(|words| words.first_unfinished(text));
            settled = unfinished.fold(text.len() - wrapping_context(text), usize::min);
        }
        Findings {
            secrets: spellings.flat_map(|words| words.find_all(text)).collect(),
            public_names: self.public_names.find_all(text),
            indivisible: Vec::new(),
            settled,
        }
    }
}

/// A decoding to try, with those to try on its result.
struct Encoding {
    decoding: Decoding,
    inside: &'static [Encoding],
}

/// Each of those `inside` is also in this list by itself, so nothing is missed when a decoding changes nothing.
const ENCODINGS: &[Encoding] = &[
    // A line of a log in JSON may quote JSON, a URL or wrapped base64.
    Encoding { decoding: Decoding::Backslashes, inside: &[BACKSLASHES, PERCENT, WRAPPED_BASE64] },
    PERCENT,
    WRAPPED_BASE64,
];
const BACKSLASHES: Encoding = Encoding { decoding: Decoding::Backslashes, inside: &[] };
const PERCENT: Encoding = Encoding { decoding: Decoding::Percent, inside: &[] };
const WRAPPED_BASE64: Encoding = Encoding { decoding: Decoding::WrappedBase64, inside: &[] };

impl Findings {
    /// Adds what has been found in a view of the text.
    fn add(&mut self, view: &View, in_view: Self) {
        let original = |range| view.original_range(range);
        self.secrets.extend(in_view.secrets.into_iter().map(original));
        self.public_names.extend(in_view.public_names.into_iter().map(original));
        self.indivisible.extend(in_view.indivisible.into_iter().map(original).chain(view.indivisible()));
        self.settled = self.settled.min(view.original_start(in_view.settled));
    }

    /// The greatest offset at which the text can be cut, so that masking both parts is the same as masking the whole.
    pub fn last_safe_cut(&self) -> usize {
        let mut ranges: Vec<_> = self.secrets.iter().chain(&self.public_names).chain(&self.indivisible).collect();
        ranges.sort_by_key(|range| Reverse(range.start));
        ranges.into_iter().fold(self.settled, |cut, range| if range.contains(&cut) { range.start } else { cut })
    }

    /// The secrets outside public names, in order. Those that overlap make one range, so that no part of either shows.
    pub fn to_mask(&self) -> Vec<Range<usize>> {
        let secrets = self.secrets.iter().map(|range| (range, Kind::Secret));
        let mut found: Vec<_> =
            secrets.chain(self.public_names.iter().map(|range| (range, Kind::PublicName))).collect();
        // A name comes before the secrets inside it, but after a secret that is all of it.
        found.sort_by_key(|(range, kind)| (range.start, Reverse(range.end), *kind));
        let mut to_mask: Vec<Range<usize>> = Vec::new();
        let mut public_until = 0;
        for (range, kind) in found {
            match (kind, to_mask.last_mut()) {
                (Kind::PublicName, _) => public_until = public_until.max(range.end),
                _ if range.end <= public_until => {}
                (_, Some(last)) if range.start < last.end => last.end = last.end.max(range.end),
                _ => to_mask.push(range.clone()),
            }
        }
        to_mask
    }
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Kind {
    Secret,
    PublicName,
}
