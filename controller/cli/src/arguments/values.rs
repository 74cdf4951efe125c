//! Reads the values of options.

use std::time::Duration;

use stoker_model::names::{self, NodeName};

pub fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected a label as KEY=VALUE, such as role=web")?;
    names::check_label(key, value).map(|()| (key.into(), value.into()))
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let within_reason = |duration: &Duration| (1..=100 * 365 * 86_400_000).contains(&duration.as_millis());
    humantime::parse_duration(text)
        .ok()
        .filter(within_reason)
        .ok_or("expected a duration above zero with its unit, such as 30s, 5m or 2h")
}

pub fn lifetime(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|life| life.as_secs() >= 10).ok_or("a certificate must be valid for at least 10s")
}

pub fn duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    if humantime::parse_duration(text) == Ok(Duration::ZERO) { Ok(Duration::ZERO) } else { duration(text) }
}

#[derive(Clone)]
pub enum NodeOrLabel {
    Node(NodeName),
    Label(String, String),
}

pub fn node_or_label(text: &str) -> Result<NodeOrLabel, String> {
    if text.contains('=') {
        label(text).map(|(key, value)| NodeOrLabel::Label(key, value))
    } else {
        text.parse().map(NodeOrLabel::Node).map_err(|bad: names::BadName| bad.to_string())
    }
}

pub fn ssh_url(text: &str) -> Result<String, String> {
    match text.strip_prefix("ssh://") {
        Some(rest) if !rest.is_empty() && !rest.contains(char::is_whitespace) => Ok(text.into()),
        None if !text.contains("://") => Err(format!("write it as ssh://{text}")),
        _ => Err("expected ssh://[USER@]HOST[:PORT]".into()),
    }
}
