//! Getting text onto the operator's screen.

use std::io::{IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub use stoker_model::wall_clock as now;

use super::{Failure, Outcome};

/// Prints a result. A reader that has gone, as `head` does, ends the command quietly.
pub fn print(text: impl AsRef<str>) -> Outcome {
    writeln!(std::io::stdout(), "{}", text.as_ref()).map_err(|error| match error.kind() {
        std::io::ErrorKind::BrokenPipe => Failure::Exit(141),
        _ => Failure::Failed(format!("cannot write to standard output: {error}")),
    })
}

pub fn print_json(json: &serde_json::Value) -> Outcome {
    print(escaped(&format!("{json:#}")))
}

/// JSON escapes only the control characters below the space, and a terminal also acts on those above `~`.
pub fn escaped(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\x7f'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}

static IS_LOCAL: AtomicBool = AtomicBool::new(false);

/// From now on, a command that a message advises has `--local`. Without that, it might reach a fleet.
pub fn advise_local_commands() {
    IS_LOCAL.store(true, Ordering::Relaxed);
}

/// For a message that may advise a command.
pub fn advice(text: String) -> String {
    text.replace("`controller ", &format!("`{} ", program()))
}

/// How a command starts that reaches the same stacks as this one.
pub fn program() -> &'static str {
    if IS_LOCAL.load(Ordering::Relaxed) { "controller --local" } else { "controller" }
}

/// Prints progress or an error.
pub fn say(text: String) {
    let text = advice(text);
    // There is nowhere left to report a failure of standard error.
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn warn(warning: impl AsRef<str>) {
    say(format!("{} {}", console::style("warning:").for_stderr().yellow().bold(), harmless(warning.as_ref())));
}

/// Fails with `declined` unless the operator says yes. `purpose` is as in "to destroy it".
pub fn confirm(question: &str, purpose: &str, declined: String) -> Outcome {
    if !std::io::stdin().is_terminal() {
        return Err(Failure::BadInput(format!("there is no terminal to ask on; {purpose}, pass --yes")));
    }
    let mut answer = String::new();
    write!(std::io::stderr(), "{question} [y/N] ")
        .and_then(|()| std::io::stdin().read_line(&mut answer))
        .map_err(anyhow::Error::from)?;
    if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") { Ok(()) } else { Err(Failure::Failed(declined)) }
}

/// Text from a node, without anything that could act on a terminal.
pub fn harmless(text: &str) -> String {
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t')) {
        return text.into();
    }
    let visible = |character: char| match character {
        '\n' | '\t' => character.into(),
        _ if character.is_control() => character.escape_debug().to_string(),
        _ => character.into(),
    };
    console::strip_ansi_codes(&text.replace("\r\n", "\n")).chars().map(visible).collect()
}

/// Lines up rows whose cells are separated by tabs.
pub fn table(rows: impl IntoIterator<Item = String>) -> String {
    let mut table = tabwriter::TabWriter::new(Vec::new()).minwidth(0);
    let lined_up =
        rows.into_iter().try_for_each(|row| writeln!(table, "{row}")).ok().and_then(|()| table.into_inner().ok());
    String::from_utf8_lossy(&lined_up.unwrap_or_default()).lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
}

pub fn span(milliseconds: i64) -> String {
    match milliseconds.max(0).unsigned_abs() {
        short @ ..60_000 => format!("{:.1}s", short as f64 / 1000.0),
        long => humantime::format_duration(Duration::from_secs(long / 1000)).to_string(),
    }
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(5) {
        Some((first, rest)) if rest.len() > 1 => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_from_a_node_reaches_the_terminal() {
        assert_eq!(harmless("\x1b[31mred\x1b[0m\tok\r\n"), "red\tok\n");
        let hostile = harmless("\x1b]0;title\x07 \x1b]52;c;aGk=\x1b\\ \u{9b}2J back\rover\x08");
        assert!(!hostile.contains(char::is_control), "{hostile:?}");
    }
}
