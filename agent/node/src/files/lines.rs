//! Edits single lines of a file's content, and takes those edits back. Pure. All other lines stay byte for byte.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Context, ensure};
use regex_lite::Regex;
use stoker_model::step::LineRule;

use crate::ledger::{Anchor, LineRecord, RemovedLine};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

struct Line {
    text: Vec<u8>,
    /// Empty for a last line without a newline.
    ending: &'static [u8],
}

/// A file's content, as lines.
struct Text {
    has_byte_order_mark: bool,
    lines: Vec<Line>,
    /// That of the first line, for the lines that are added.
    ending: &'static [u8],
    has_open_end: bool,
}

impl Text {
    fn parse(content: &[u8]) -> Self {
        let line = |line: &[u8]| {
            let ending = [&b"\r\n"[..], b"\n"].into_iter().find(|ending| line.ends_with(ending)).unwrap_or_default();
            Line { text: line[..line.len() - ending.len()].into(), ending }
        };
        let body = content.strip_prefix(BYTE_ORDER_MARK);
        let lines: Vec<_> = body.unwrap_or(content).split_inclusive(|byte| *byte == b'\n').map(line).collect();
        Self {
            has_byte_order_mark: body.is_some(),
            ending: lines.first().map(|line| line.ending).filter(|ending| !ending.is_empty()).unwrap_or(b"\n"),
            has_open_end: lines.last().is_some_and(|line| line.ending.is_empty()),
            lines,
        }
    }

    /// A last line that was open stays open, unless it is one that was added.
    fn into_bytes(self) -> Vec<u8> {
        let mut bytes = if self.has_byte_order_mark { BYTE_ORDER_MARK.into() } else { Vec::new() };
        let count = self.lines.len();
        for (position, line) in self.lines.into_iter().enumerate() {
            let stays_open = self.has_open_end && position + 1 == count;
            bytes.extend(line.text);
            bytes.extend(if line.ending.is_empty() && !stays_open { self.ending } else { line.ending });
        }
        bytes
    }

    fn insert(&mut self, position: usize, text: &[u8]) {
        self.lines.insert(position, Line { text: text.into(), ending: self.ending });
    }

    fn position(&self, is_it: impl Fn(&[u8]) -> bool) -> Option<usize> {
        self.lines.iter().position(|line| is_it(&line.text))
    }

    /// `own` are the lines that the rule has had before, which need not match its pattern.
    fn apply(&mut self, path: &Path, rule: &LineRule, own: &BTreeSet<String>) -> anyhow::Result<LineRecord> {
        let pattern = (!rule.pattern.is_empty()).then(|| Regex::new(&rule.pattern)).transpose()?;
        let is_wanted = |text: &[u8]| rule.line.as_ref().is_some_and(|line| line.as_bytes() == text);
        let is_meant = |text: &[u8]| {
            str::from_utf8(text).is_ok_and(|text| own.contains(text))
                || pattern.as_ref().is_some_and(|pattern| pattern.is_match(&String::from_utf8_lossy(text)))
        };
        let mut record = LineRecord {
            path: path.into(),
            rule: rule.id().into(),
            own: rule.line.iter().cloned().collect(),
            replaced: None,
            removed: Vec::new(),
        };
        let kept = rule.line.as_ref().and(self.position(is_wanted).or(self.position(is_meant)));
        let mut above = None;
        let mut seen = HashMap::new();
        for (position, mut line) in std::mem::take(&mut self.lines).into_iter().enumerate() {
            let repeats = *seen.entry(line.text.clone()).and_modify(|repeats| *repeats += 1).or_insert(0);
            let after = above.replace(Anchor { text: line.text.clone(), repeats, position });
            match &rule.line {
                Some(wanted) if kept == Some(position) => {
                    record.replaced = Some(std::mem::replace(&mut line.text, wanted.clone().into()));
                    self.lines.push(line);
                }
                _ if is_wanted(&line.text) || is_meant(&line.text) => {
                    record.removed.push(RemovedLine { text: line.text, after })
                }
                _ => self.lines.push(line),
            }
        }
        if let (Some(line), None) = (&rule.line, kept) {
            self.insert(self.lines.len(), line.as_bytes());
        }
        Ok(record)
    }

    /// A line that somebody else has changed since stays as it is. Repeating it does no harm.
    fn undo(&mut self, record: &LineRecord) {
        let own = self.position(|text| record.own.iter().any(|own| own.as_bytes() == text));
        match (own, &record.replaced) {
            (Some(position), Some(original)) => self.lines[position].text.clone_from(original),
            (Some(position), None) => drop(self.lines.remove(position)),
            (None, _) => {}
        }
        let mut copies_due: HashMap<_, usize> = record.replaced.iter().map(|text| (text, 1)).collect();
        for RemovedLine { text, after } in &record.removed {
            let due = *copies_due.entry(text).and_modify(|copies| *copies += 1).or_insert(1);
            if self.positions(text).count() < due {
                self.insert(after.as_ref().map_or(0, |anchor| self.position_below(anchor)), text);
            }
        }
    }

    fn positions(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        (0..self.lines.len()).filter(move |position| self.lines[*position].text == text)
    }

    fn position_below(&self, anchor: &Anchor) -> usize {
        let position = self.positions(&anchor.text).take(anchor.repeats + 1).last().unwrap_or(anchor.position);
        self.lines.len().min(position + 1)
    }
}

/// What a step's rules make of one file.
pub struct Edit {
    pub content: Vec<u8>,
    /// One for each rule. A rule that has changed the file before keeps what it found then.
    pub records: Vec<LineRecord>,
}

/// `held` are the records that the step has for this file. Those of rules that have left are taken back.
pub fn edit(path: &Path, content: &[u8], rules: &[LineRule], held: &[&LineRecord]) -> anyhow::Result<Edit> {
    let mut text = Text::parse(content);
    for record in held.iter().rev().filter(|record| rules.iter().all(|rule| rule.id() != record.rule)) {
        text.undo(record);
    }
    let mut records = Vec::new();
    for rule in rules {
        let first = held.iter().find(|record| record.rule == rule.id());
        let own = first.map(|record| record.own.clone()).unwrap_or_default();
        let record = text.apply(path, rule, &own).with_context(|| format!("cannot use `{}`", rule.pattern))?;
        records.push(match first {
            Some(first) => rewritten(first, record),
            None => record,
        });
    }
    let content = text.into_bytes();
    for rule in rules {
        let mut again = Text::parse(&content);
        again.apply(path, rule, &BTreeSet::new())?;
        ensure!(again.into_bytes() == content, "another of its `lines` undoes the one for `{}`", rule.id());
    }
    Ok(Edit { content, records })
}

/// Whether a rule would delete the line of another step's rule, or the other way round.
pub fn conflicts(rule: &LineRule, theirs: &LineRecord) -> bool {
    // Their id is a pattern unless it is their line.
    let pattern = if theirs.own.contains(&theirs.rule) { String::new() } else { theirs.rule.clone() };
    let their_rule = LineRule { pattern, line: theirs.own.first().cloned() };
    theirs.own.iter().any(|line| rule.deletes(line)) || rule.line.as_ref().is_some_and(|line| their_rule.deletes(line))
}

/// The record of a rule that has applied before. If the rule has turned from a line to none, what that line had
/// replaced is now among the lines that are gone.
fn rewritten(first: &LineRecord, now: LineRecord) -> LineRecord {
    let mut record = LineRecord { own: now.own, ..first.clone() };
    if record.own.is_empty()
        && let Some(text) = record.replaced.take()
    {
        record
            .removed
            .insert(0, RemovedLine { text, after: now.removed.into_iter().next().and_then(|line| line.after) });
    }
    record
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn rule(pattern: &str, line: Option<&str>) -> LineRule {
        LineRule { pattern: pattern.into(), line: line.map(Into::into) }
    }

    fn edited(content: &[u8], rules: &[LineRule], held: &[LineRecord]) -> Edit {
        edit("/f".as_ref(), content, rules, &Vec::from_iter(held)).unwrap()
    }

    #[test]
    fn one_matching_line_is_left_however_the_file_was_saved() {
        let rules = [rule("^#?Port ", Some("Port 2222")), rule("", Some("New yes")), rule("^Old", None)];
        let cases: [(&[u8], &[u8]); 4] = [
            (b"#Port 22\nOld 1\nx\nPort 23\n", b"Port 2222\nx\nNew yes\n"),
            (b"Port 1\nPort 2222\nPort 2222\nNew yes\n", b"Port 2222\nNew yes\n"),
            (b"\xef\xbb\xbfPort 22\r\ncaf\xe9", b"\xef\xbb\xbfPort 2222\r\ncaf\xe9\r\nNew yes\r\n"),
            (b"", b"Port 2222\nNew yes\n"),
        ];
        for (before, after) in cases {
            assert_eq!(edited(before, &rules, &[]).content, after, "{}", before.escape_ascii());
        }
    }

    #[test]
    fn a_byte_order_mark_that_has_come_to_the_top_stays_there_and_no_line_is_lost() {
        let first = edited(b"a\n\xef\xbb\xbfb\n", &[rule("^a", None)], &[]);
        assert_eq!(edited(&first.content, &[], &first.records).content, b"\xef\xbb\xbfa\nb\n");
    }

    #[test]
    fn a_line_that_is_not_utf_8_is_never_taken_for_the_rules_own() {
        let rules = [rule("", Some("caf\u{fffd}"))];
        let first = edited(b"caf\xe9\n", &rules, &[]);
        assert_eq!(edited(&first.content, &rules, &first.records).content, b"caf\xe9\ncaf\xef\xbf\xbd\n");
    }

    #[test]
    fn removal_leaves_what_others_have_done_and_brings_no_stray_line_back() {
        let rules = [rule("^a=", Some("a=1")), rule("^b=", Some("b=1"))];
        let first = edited(b"a=0\nb=0\n", &rules, &[]);
        let repaired = edited(b"top\na=1\na=stray\nb=1\n", &rules, &first.records);
        assert_eq!(repaired.content, b"top\na=1\nb=1\n");
        assert_eq!(edited(b"top\na=1\nb=theirs\n", &[], &repaired.records).content, b"top\na=0\nb=theirs\n");
    }

    #[test]
    fn a_line_that_its_pattern_does_not_match_is_still_replaced_by_the_next() {
        let first = edited(b"#a\n", &[rule("^#a", Some("a=1"))], &[]);
        let second = edited(&first.content, &[rule("^#a", Some("a=2"))], &first.records);
        assert_eq!(second.content, b"a=2\n");
        let third = edited(&second.content, &[rule("^#a", None)], &second.records);
        assert_eq!(third.content, b"");
        assert_eq!(edited(&third.content, &[], &third.records).content, b"#a\n");
    }

    #[test]
    fn rules_that_undo_each_other_are_refused() {
        let refused = edit("/f".as_ref(), b"", &[rule("", Some("a=1")), rule("^a", None)], &[]);
        assert!(refused.err().unwrap().to_string().contains("undoes the one for `a=1`"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_edit_is_idempotent_and_its_removal_gives_the_file_back(lines in prop::collection::vec("[a-e]=[01]", 0..10)) {
            let before: String = lines.iter().map(|line| format!("{line}\n")).collect();
            let rules = [rule("^a=", Some("a=new")), rule("^b=", None), rule("^c=", Some("c=0"))];
            let first = edited(before.as_bytes(), &rules, &[]);
            let second = edited(&first.content, &rules, &first.records);
            prop_assert_eq!(&second.content, &first.content);
            let back = edited(&second.content, &[], &second.records).content;
            prop_assert_eq!(String::from_utf8_lossy(&back), before.as_str());
            prop_assert_eq!(edited(&back, &[], &second.records).content, back);
        }
    }
}
