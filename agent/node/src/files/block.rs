//! A marked section in a file that others write too. The rest of the file stays byte for byte.

use std::ops::Range;

use anyhow::bail;

use crate::ledger::Markers;

impl Markers {
    fn line(&self, edge: &str) -> String {
        format!("{} {edge} stoker {}", self.comment, self.marker)
    }

    /// The section's bytes, with both marker lines.
    fn find(&self, content: &[u8]) -> anyhow::Result<Option<Range<usize>>> {
        let begin = self.line("BEGIN");
        let end = self.line("END");
        let mut begins = Vec::new();
        let mut ends = Vec::new();
        let mut offset = 0;
        for line in content.split_inclusive(|byte| *byte == b'\n') {
            if line.trim_ascii() == begin.as_bytes() {
                begins.push(offset);
            }
            offset += line.len();
            if line.trim_ascii() == end.as_bytes() {
                ends.push(offset);
            }
        }
        match (begins.as_slice(), ends.as_slice()) {
            ([], []) => Ok(None),
            (&[start], &[stop]) if start < stop => Ok(Some(start..stop)),
            // Guessing where the block ends could delete somebody else's lines.
            _ => bail!("the lines `{begin}` and `{end}` are not one pair; fix or remove them"),
        }
    }
}

/// The file with `text` between the markers. A new block goes at the end.
pub fn with(content: &[u8], markers: &Markers, text: &str) -> anyhow::Result<Vec<u8>> {
    let newline = if text.is_empty() || text.ends_with('\n') { "" } else { "\n" };
    let section = format!("{}\n{text}{newline}{}\n", markers.line("BEGIN"), markers.line("END"));
    if markers.find(section.as_bytes()).is_err() {
        bail!("the block's text holds one of its own marker lines");
    }
    let mut content = content.to_vec();
    match markers.find(&content)? {
        Some(range) => drop(content.splice(range, section.into_bytes())),
        None => {
            if content.last().is_some_and(|byte| *byte != b'\n') {
                content.push(b'\n');
            }
            content.extend(section.into_bytes());
        }
    }
    Ok(content)
}

/// The block alone, with its marker lines. Empty if the file does not have it.
pub fn section<'a>(content: &'a [u8], markers: &Markers) -> anyhow::Result<&'a [u8]> {
    Ok(markers.find(content)?.and_then(|range| content.get(range)).unwrap_or_default())
}

pub fn without(content: &[u8], markers: &Markers) -> anyhow::Result<Vec<u8>> {
    let mut content = content.to_vec();
    if let Some(range) = markers.find(&content)? {
        content.drain(range);
    }
    Ok(content)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn markers(marker: &str) -> Markers {
        Markers { comment: "#".into(), marker: marker.into() }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn blocks_come_and_go_without_touching_other_lines(rest in "([ -~\r]{0,12}\n){0,5}", old in "[ -~\n]{0,30}", new in "[ -~\n]{0,30}") {
            let a = markers("a");
            let ab = markers("ab");
            let shared = with(&with(rest.as_bytes(), &a, &old).unwrap(), &ab, "other").unwrap();
            let updated = with(&shared, &a, &new).unwrap();
            prop_assert_eq!(&with(&updated, &a, &new).unwrap(), &updated);
            prop_assert_eq!(without(&without(&updated, &a).unwrap(), &ab).unwrap(), rest.as_bytes());
        }
    }

    #[test]
    fn a_block_without_its_end_is_refused() {
        let error = with(b"# BEGIN stoker a\nmine\nsomebody else's\n", &markers("a"), "x").unwrap_err();
        assert!(error.to_string().contains("not one pair"));
    }
}
