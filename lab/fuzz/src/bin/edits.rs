//! A block or a line rule changes nothing the second time, and taking a block out leaves the rest of the file.
#![no_main]

use stoker_model::step::LineRule;
use stoker_node::files::{block, lines};
use stoker_node::ledger::Markers;

fn try_block(content: &[u8], text: &str) -> anyhow::Result<()> {
    let markers = Markers { comment: "#".into(), marker: "m".into() };
    let others = block::without(content, &markers)?;
    let with = block::with(content, &markers, text)?;
    assert_eq!(block::with(&with, &markers, text).expect("it has just written this"), with);
    let left = block::without(&with, &markers).expect("it has just written this");
    assert!(left == others || left == [&others[..], b"\n"].concat());
    Ok(())
}

fn try_lines(content: &[u8], rules: &[LineRule]) -> anyhow::Result<()> {
    let path = "/a".as_ref();
    let first = lines::edit(path, content, rules, &[])?;
    let held = Vec::from_iter(&first.records);
    assert_eq!(
        lines::edit(path, &first.content, rules, &held).expect("it has just written this").content,
        first.content
    );
    let undone = lines::edit(path, &first.content, &[], &held).expect("there are no rules").content;
    if let [_] = rules {
        assert_eq!(texts(&undone), texts(content));
    }
    Ok(())
}

/// Without their endings, which a line that is put back takes from the file. A byte order mark on the second line
/// becomes the file's own when the first is removed.
fn texts(content: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(content).replace(['\u{feff}', '\r'], "");
    text.trim_end_matches('\n').lines().map(Into::into).collect()
}

libfuzzer_sys::fuzz_target!(|input: (&str, Vec<(&str, Option<&str>)>, &[u8])| {
    let (text, rules, content) = input;
    drop(try_block(content, text));
    // As the front end checks them.
    let is_line = |line: &str| !line.is_empty() && !line.contains(['\n', '\r', '\u{feff}']);
    let rules =
        rules.iter().take(3).filter(|(pattern, line)| pattern.len() < 30 && line.map_or(!pattern.is_empty(), is_line));
    let mut rules = Vec::from_iter(
        rules.map(|(pattern, line)| LineRule { pattern: (*pattern).into(), line: line.map(Into::into) }),
    );
    let mut ids = std::collections::HashSet::new();
    rules.retain(|rule| ids.insert(rule.id().to_owned()));
    drop(try_lines(content, &rules));
});
