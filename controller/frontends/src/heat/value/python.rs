//! How Python writes and reads values. Scripts and templates depend on the very characters.

use std::fmt::Write;

use super::Value;

/// `str(value)`.
pub fn text(value: &Value) -> String {
    value.text().map_or_else(|| repr(value), String::from)
}

fn repr(value: &Value) -> String {
    match value {
        Value::Null | Value::Gap(_) => "None".into(),
        Value::Bool(truth) => if *truth { "True" } else { "False" }.into(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => float(*number),
        Value::Text(text) => quoted(text),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(repr)).join(", ")),
        Value::Map(map) => {
            format!(
                "{{{}}}",
                Vec::from_iter(map.iter().map(|(key, value)| format!("{}: {}", repr(key), repr(value)))).join(", ")
            )
        }
    }
}

fn float(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        None => scientific.to_lowercase(),
        Some((_, -4..16)) if number.fract() == 0.0 => format!("{number:.1}"),
        Some((_, -4..16)) => number.to_string(),
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escape = |character: char| match (character, character as u32) {
        ('\n' | '\r' | '\t' | '\\', _) => character.escape_default().to_string(),
        _ if character == quote => format!("\\{quote}"),
        _ if character == ' ' || !(character.is_control() || character.is_whitespace()) => character.into(),
        (_, code @ ..0x100) => format!("\\x{code:02x}"),
        (_, code) => format!("\\u{code:04x}"),
    };
    format!("{quote}{}{quote}", text.chars().map(escape).collect::<String>())
}

/// What a map's key becomes in JSON.
pub fn key(key: &Value) -> String {
    key.text().map_or_else(|| json(key, Keys::AsGiven), String::from)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    AsGiven,
    Sorted,
}

/// `json.dumps(value)`.
pub fn json(value: &Value, keys: Keys) -> String {
    match value {
        Value::Float(number) => float(*number).replace("inf", "Infinity").replace("nan", "NaN"),
        Value::Int(number) => number.to_string(),
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(|item| json(item, keys))).join(", ")),
        Value::Map(map) => {
            let mut entries = Vec::from_iter(map.iter());
            if keys == Keys::Sorted {
                entries.sort_by_key(|(key, _)| (key.integer(), key.text()));
            }
            let entry = |(name, value)| format!("{}: {}", json(&key(name).into(), keys), json(value, keys));
            format!("{{{}}}", Vec::from_iter(entries.into_iter().map(entry)).join(", "))
        }
        _ => value.to_json().to_string().encode_utf16().fold(String::new(), |mut ascii, unit| {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => ascii.push(byte.into()),
                _ => drop(write!(ascii, "\\u{unit:04x}")),
            }
            ascii
        }),
    }
}

/// `json.loads(text)`.
pub fn load(text: &str) -> Option<Value> {
    serde_json::from_str::<serde_json::Value>(text).ok().as_ref().map(Value::from)
}

/// Without the blanks around it, and the underscores between its digits.
fn bare(text: &str) -> Option<String> {
    let is_digit = |character: char| character.is_ascii_digit();
    let parts: Vec<_> = text.trim().split('_').collect();
    parts.windows(2).all(|pair| pair[0].ends_with(is_digit) && pair[1].starts_with(is_digit)).then(|| parts.concat())
}

/// `int(value)`.
pub fn integer(value: &Value) -> Option<i128> {
    match value {
        Value::Text(text) => bare(text)?.parse().ok(),
        Value::Float(number) => number.is_finite().then_some(*number as i128),
        _ => value.integer(),
    }
}

/// A number as it is, and text as an integer if it can be, or else as a float.
pub fn number(value: &Value) -> Option<Value> {
    match value {
        Value::Text(text) => integer(value).map(Value::Int).or_else(|| bare(text)?.parse().ok().map(Value::Float)),
        _ => value.number().map(|_| value.clone()),
    }
}

pub fn regex(pattern: &str) -> Result<fancy_regex::Regex, fancy_regex::Error> {
    let mut translated = String::new();
    let mut characters = pattern.chars();
    let mut class = None::<usize>;
    let mut groups = Vec::new();
    while let Some(character) = characters.next() {
        let starts_class = class.is_some_and(|start| matches!(&translated[start..], "" | "^"));
        match (character, class) {
            ('\\', _) => match characters.next() {
                Some('Z') => translated.push_str(r"\z"),
                Some(plain @ ('<' | '>')) => translated.push(plain),
                escaped => translated.extend([Some('\\'), escaped].into_iter().flatten()),
            },
            ('(', None) => {
                groups.push(translated.len());
                translated.push('(');
            }
            // Python lets a look-around be repeated, so it is given something to match.
            (')', None) => {
                let start = groups.pop().unwrap_or(translated.len());
                let looks = ["(?=", "(?!", "(?<=", "(?<!"].iter().any(|mark| translated[start..].starts_with(mark));
                translated.insert_str(start, if looks { "(?:" } else { "" });
                translated.push_str(if looks { ").{0})" } else { ")" });
            }
            ('[', None) => {
                translated.push('[');
                class = Some(translated.len());
            }
            (']', Some(_)) if !starts_class => {
                translated.push(']');
                class = None;
            }
            // Python has no classes within classes.
            ('[' | ']' | '&' | '~', Some(_)) => translated.extend(['\\', character]),
            _ => translated.push(character),
        }
    }
    fancy_regex::Regex::new(&translated)
}
