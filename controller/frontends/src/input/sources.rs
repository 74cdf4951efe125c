//! Where a stack's files come from: the operator's disk on the client, and the bundle on the server.

use stoker_model::bundle::{Bundle, Source};
use stoker_plan::yaml::clean_text;

/// Paths are relative to the stack file's folder. An error is a cause, such as "no such file".
pub trait Sources: Send + Sync {
    /// A stack file, template or script, as [`clean_text`] leaves it.
    fn text(&self, path: &str) -> Result<String, String>;

    /// A `source` file, or a folder and then all that is in it. Each comes with its path below `path`.
    fn tree(&self, path: &str) -> Result<Vec<(String, Source)>, String>;

    /// The paths that fit a glob pattern.
    fn matching(&self, pattern: &str) -> Vec<String>;
}

/// One spelling for each path, so that the bundle holds it once.
pub fn normalise(path: &str) -> String {
    let parts: Vec<_> = path.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    match (path.starts_with('/'), parts.join("/")) {
        (true, joined) => format!("/{joined}"),
        (false, joined) if joined.is_empty() => ".".into(),
        (false, joined) => joined,
    }
}

/// A path as a file in `folder` names it.
pub fn within(folder: &str, path: &str) -> String {
    let mut folder = folder;
    let mut path = normalise(path);
    while let (Some(rest), Some((above, last))) = (path.strip_prefix("../"), folder.rsplit_once('/'))
        && last != ".."
    {
        folder = above;
        path = rest.into();
    }
    if folder.is_empty() || path.starts_with('/') { path } else { normalise(&format!("{folder}/{path}")) }
}

const ABSENT: &str = "no such file came with the stack";

impl Sources for Bundle {
    fn text(&self, path: &str) -> Result<String, String> {
        self.texts.get(path).map(|text| clean_text(text)).ok_or(ABSENT.into())
    }

    fn tree(&self, path: &str) -> Result<Vec<(String, Source)>, String> {
        let root = self.sources.get(path).cloned().ok_or(ABSENT)?;
        let prefix = format!("{path}/");
        let below = self
            .sources
            .range(prefix.clone()..)
            .map_while(|(name, source)| Some((name.strip_prefix(&prefix)?, source)));
        let below = below.map(|(name, source)| (name.to_owned(), source.clone()));
        Ok([(String::new(), root)].into_iter().chain(below).collect())
    }

    fn matching(&self, pattern: &str) -> Vec<String> {
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let Ok(pattern) = glob::Pattern::new(pattern) else { return Vec::new() };
        self.texts
            .keys()
            .chain(self.sources.keys())
            .filter(|path| pattern.matches_with(path, options))
            .cloned()
            .collect()
    }
}
