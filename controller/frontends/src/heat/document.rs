//! YAML as Heat reads and writes it: version 1.1, but dates stay text.

use std::sync::LazyLock;

use regex::RegexSet;
use serde_json::Value as Json;
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::yaml::{self, Node, Origin, Repeats, Style};

use super::python::{self, Keys};
use super::value::Value;

#[allow(clippy::expect_used, reason = "the patterns are constants, and every test of a template compiles them")]
static NUMBERS: LazyLock<RegexSet> = LazyLock::new(|| {
    let patterns = [
        "0b[01_]+",
        "0[0-7_]+",
        "0x[0-9a-fA-F_]+",
        "0|[1-9][0-9_]*(:[0-5]?[0-9])*",
        r"[0-9][0-9_]*\.[0-9_]*([eE][-+][0-9]+)?|[0-9][0-9_]*(:[0-5]?[0-9])+\.[0-9_]*",
        r"\.(inf|Inf|INF)",
    ];
    let unsigned = r"^(\.[0-9][0-9_]*([eE][-+][0-9]+)?|\.(nan|NaN|NAN))$".to_owned();
    RegexSet::new(patterns.iter().map(|pattern| format!("^[-+]?({pattern})$")).chain([unsigned]))
        .expect("valid patterns")
});

/// In a file that is JSON, `1e3` is a number.
pub fn parse(file: &str, text: &str) -> Result<Node, Problem> {
    let root = yaml::parse_with(file, text, Repeats::LastWins)?;
    Ok(if python::load(text).is_some() { as_json(&root) } else { root })
}

fn as_json(node: &Node) -> Node {
    let value = match &node.value {
        yaml::Value::Scalar { text, style: Style::Plain } => {
            return Node::from_json(&serde_json::from_str::<Json>(text).unwrap_or_default(), &node.at, Origin::Data);
        }
        yaml::Value::List(items) => yaml::Value::List(items.iter().map(as_json).collect()),
        yaml::Value::Map(entries) => {
            yaml::Value::Map(entries.iter().map(|(key, item)| (key.clone(), as_json(item))).collect())
        }
        text => text.clone(),
    };
    Node { value, ..node.clone() }
}

pub fn value(node: &Node) -> Value {
    match &node.value {
        _ if node.origin == Origin::Data => Value::from(&node.to_json()),
        yaml::Value::Scalar { text, style: Style::Plain } => plain(text).unwrap_or_else(|| Value::Text(text.clone())),
        yaml::Value::Scalar { text, .. } => Value::Text(text.clone()),
        yaml::Value::List(items) => items.iter().map(value).collect(),
        yaml::Value::Map(entries) => entries.iter().map(|(key, item)| (value(key), value(item))).collect(),
    }
}

/// Gives `None` for text.
fn plain(text: &str) -> Option<Value> {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => return Some(Value::Null),
        "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => return Some(Value::Bool(true)),
        "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => return Some(Value::Bool(false)),
        _ if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) => return None,
        _ => {}
    }
    let form = NUMBERS.matches(text).into_iter().next()?;
    let sign = if text.starts_with('-') { -1 } else { 1 };
    let digits = text.trim_start_matches(['-', '+']).replace('_', "");
    let in_base = |skipped: usize, base| i128::from_str_radix(&digits[skipped..], base).ok();
    let integer = match form {
        0 => in_base(2, 2),
        1 => in_base(0, 8),
        2 => in_base(2, 16),
        3 => digits.split(':').try_fold(0_i128, |sum, part| sum.checked_mul(60)?.checked_add(part.parse().ok()?)),
        _ => {
            let part = |part: &str| part.parse::<f64>().or_else(|_| part.trim_start_matches('.').parse()).ok();
            return Some(Value::Float(
                f64::from(sign) * digits.split(':').try_fold(0.0, |sum, next| Some(sum * 60.0 + part(next)?))?,
            ));
        }
    };
    Some(Value::Int(i128::from(sign) * integer?))
}

/// Refuses a map that has any other key.
pub fn only(node: &Node, what: &str, known: &[&str]) -> Result<(), Problem> {
    match node.entries()?.iter().find(|(key, _)| !known.contains(&name(key))) {
        Some((key, _)) => {
            Err(key.at.problem(format!("{what} has no key {}{}", key.describe(), suggestion(name(key), known))))
        }
        None => Ok(()),
    }
}

pub fn name(key: &Node) -> &str {
    key.text().unwrap_or_default()
}

/// In block style, with sorted keys.
pub fn dump(value: &Value, indent: usize) -> String {
    let pad = " ".repeat(indent);
    let is_block = |value: &Value| value.text().is_none() && value.length().is_some_and(|length| length > 0);
    match value {
        Value::List(items) if is_block(value) => {
            items.iter().map(|item| format!("{pad}- {}", dump(item, indent + 2).trim_start())).collect()
        }
        Value::Map(map) if is_block(value) => {
            let mut entries = Vec::from_iter(map.iter());
            entries.sort_by_key(|(key, _)| python::key(key));
            let entry = |(key, item): (&Value, &Value)| match item {
                _ if !is_block(item) => format!("{pad}{}: {}\n", scalar(key), scalar(item)),
                _ => format!(
                    "{pad}{}:\n{}",
                    scalar(key),
                    dump(item, if item.map().is_some() { indent + 2 } else { indent })
                ),
            };
            entries.into_iter().map(entry).collect()
        }
        _ => scalar(value) + "\n",
    }
}

fn scalar(value: &Value) -> String {
    let printable = |text: &str| text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    let reads_back = |text: &str| {
        let read = yaml::parse("", &format!("- {text}")).map(|node| self::value(&node));
        read.is_ok_and(|read| read.list().is_some_and(|items| items == std::slice::from_ref(value)))
    };
    match value {
        Value::Text(text) if printable(text) && reads_back(text) => text.to_string(),
        Value::Text(text) if printable(text) => format!("'{}'", text.replace('\'', "''")),
        // YAML has no surrogate pairs.
        Value::Text(_) => value.to_json().to_string(),
        Value::Gap(_) => "unknown".into(),
        _ => python::json(value, Keys::Sorted),
    }
}
