//! Reads the values of options.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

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

/// Milliseconds since the Unix epoch, for a duration before now or a time in UTC.
pub fn past_time(text: &str) -> Result<i64, &'static str> {
    let ago = duration(text.trim_end_matches(" ago")).ok().and_then(|ago| SystemTime::now().checked_sub(ago));
    let with_time_of_day = ["", ":00", " 00:00:00"].map(|rest| format!("{text}{rest}"));
    let time = ago.or_else(|| with_time_of_day.iter().find_map(|text| humantime::parse_rfc3339_weak(text).ok()));
    let time = time.ok_or("expected a duration such as 10m, or a time in UTC such as '2026-03-01 14:30'")?;
    Ok(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64)
}

/// Where a file is, for `cp`.
#[derive(Clone)]
pub enum Location {
    Here(PathBuf),
    OnNode(NodeName, String),
}

/// As for `scp`, a colon before the first slash follows a node's name.
pub fn location(text: &str) -> Result<Location, String> {
    let Some((node, path)) = text.split_once(':').filter(|(node, _)| !node.contains('/')) else {
        return Ok(Location::Here(text.into()));
    };
    if !path.starts_with('/') {
        return Err(format!("a path on a node must start with /; for a file here, write ./{text}"));
    }
    Ok(Location::OnNode(node.parse().map_err(|cause| format!("{cause}"))?, path.into()))
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Here(path) => path.display().fmt(f),
            Self::OnNode(node, path) => write!(f, "{node}:{path}"),
        }
    }
}
