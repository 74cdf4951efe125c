//! No text makes the YAML reader panic, and the way in which an editor saves a file does not change its tree.
#![no_main]

use stoker_plan::yaml::{clean_text, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let tree = |text: &str| parse("a.yaml", &clean_text(text)).map(|node| node.to_json()).ok();
    let plain = tree(text);
    if !text.contains(['\r', '\u{feff}']) {
        assert_eq!(plain, tree(&format!("\u{feff}{}", text.replace('\n', "\r\n"))));
    }
});
