//! Single lines of a file that others own.

use serde::{Deserialize, Serialize};

use super::claim::Claim;
use super::notify::Notify;

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct EditedFile {
    pub path: String,
    pub rules: Vec<LineRule>,
    /// As for a [`super::File`].
    pub validate: Vec<String>,
    pub notify: Notify,
}

/// Of the lines that match `pattern` or equal `line`, the file has only `line`.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct LineRule {
    /// A regular expression, or empty for none.
    pub pattern: String,
    /// `None` if the file must have no such line.
    pub line: Option<String>,
}

impl LineRule {
    /// Whether it would delete this line from a file.
    pub fn deletes(&self, line: &str) -> bool {
        let matches = || regex_lite::Regex::new(&self.pattern).is_ok_and(|pattern| pattern.is_match(line));
        self.line.as_deref() != Some(line) && !self.pattern.is_empty() && matches()
    }

    /// Tells it from the file's other rules, and stays the same when only its line changes.
    pub fn id(&self) -> &str {
        if self.pattern.is_empty() { self.line.as_deref().unwrap_or_default() } else { &self.pattern }
    }
}

impl EditedFile {
    pub(super) fn claims(&self) -> impl Iterator<Item = Claim> {
        self.rules.iter().map(|rule| Claim::Line { path: self.path.clone(), rule: rule.id().into() })
    }
}
