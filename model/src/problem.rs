//! What is wrong with a user's input, and where.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A line of a file, or a source without lines such as an option of the command line.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Location {
    pub file: Arc<str>,
    /// From 1; 0 where there are no lines.
    pub line: usize,
}

impl Location {
    pub fn new(file: &str, line: usize) -> Self {
        Self { file: file.into(), line }
    }

    pub fn problem(&self, message: impl fmt::Display) -> Problem {
        Problem { at: self.clone(), message: message.to_string() }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { self.file.fmt(f) } else { write!(f, "{}:{}", self.file, self.line) }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{at}: {message}")]
#[derive(Deserialize, Serialize)]
pub struct Problem {
    pub at: Location,
    pub message: String,
}

/// Ends a message about an unknown name: with the known one that is nearly it, or else with them all.
pub fn suggestion<S: AsRef<str>>(unknown: &str, known: impl IntoIterator<Item = S>) -> String {
    let known: Vec<_> = known.into_iter().map(|name| name.as_ref().to_owned()).collect();
    let distance = |name: &&String| strsim::damerau_levenshtein(&unknown.to_lowercase(), &name.to_lowercase());
    let near = known.iter().filter(|name| name.len().abs_diff(unknown.len()) <= 4).min_by_key(distance);
    match near.filter(|name| distance(name) <= (name.len() + 1) / 3) {
        Some(near) => format!("; did you mean `{near}`?"),
        None if known.is_empty() => "; there are none".into(),
        None if known.len() > 25 => String::new(),
        None => format!("; known: {}", known.join(", ")),
    }
}
