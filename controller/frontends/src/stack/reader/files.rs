//! Reads the files that a stack names: templates, scripts and `source` files.

use std::ops::Range;

use stoker_model::problem::Problem;
use stoker_plan::yaml::Node;

use super::Reader;
use crate::input::sources::within;
use crate::stack::scalar::{self};
use crate::stack::template::{self, Template};

impl Reader<'_> {
    /// Renders a template file. `at` is where the stack names it.
    pub fn template_file(&mut self, path: &str, at: &Node) -> Result<String, Problem> {
        self.source_text(path, at)?;
        let template = Template::file(path).with_whitespace(self.whitespace);
        Ok(self.evaluate(&template)?.map(|(text, _)| text.to_string()).unwrap_or_default())
    }

    pub fn source_text(&self, path: &str, at: &Node) -> Result<String, Problem> {
        self.sources().text(path).map_err(|cause| at.at.problem(format!("cannot read {path}: {cause}")))
    }

    /// Runs `read` on the file that `node` names. While the name is blank, validation runs it on every file that
    /// it could turn out to be, so that those are checked and sent along.
    pub fn with_source<T>(
        &mut self,
        node: &Node,
        read: impl Fn(&mut Self, &str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        let outer = self.names_only;
        if let Some(path) = self.known(node, scalar::line)? {
            // Under a condition, only a node for which that holds needs the file.
            let read = read(self, &within(self.folder, &path));
            let absent = || self.sources().matching(&glob::Pattern::escape(&within(self.folder, &path))).is_empty();
            return if outer && read.is_err() && absent() { Ok(None) } else { read.map(Some) };
        }
        if self.scope.stand_in {
            let pattern = self.pattern(node)?;
            let candidates = self.sources().matching(&pattern);
            if candidates.is_empty() && !outer && !self.names.params.iter().any(|(_, param)| param.value.is_none()) {
                return Err(node.at.problem(format!("no file fits {pattern}")));
            }
            self.names_only = true;
            let read = candidates.iter().try_for_each(|path| read(self, path).map(drop));
            self.names_only = outer;
            read?;
        }
        Ok(None)
    }

    /// Runs `read` with paths relative to the folder that a `source` is read from.
    pub fn in_source_folder<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.folder, self.source_folder);
        let read = read(self);
        self.folder = outer;
        read
    }

    /// A glob for a templated path: what is known is filled in, and the rest is `*`.
    fn pattern(&mut self, node: &Node) -> Result<String, Problem> {
        let text = node.text().unwrap_or_default();
        if text.contains("{%") {
            return Err(node.at.problem("a path that differs by node can hold `{{ }}`, but not `{% %}`"));
        }
        let outer = std::mem::take(&mut self.names_only);
        let mut pattern = String::new();
        let mut done = 0;
        while let Some(found) = next_interpolation(text, done) {
            pattern += &glob::Pattern::escape(&text[done..found.start]);
            match self.evaluate(&Template::expression(&text[found.clone()], &node.at)) {
                Ok(Some((value, _))) => pattern += &glob::Pattern::escape(&template::print(&value)),
                _ if pattern.ends_with('*') => {}
                _ => pattern.push('*'),
            }
            done = found.end;
        }
        self.names_only = outer;
        Ok(within(&glob::Pattern::escape(self.folder), &(pattern + &glob::Pattern::escape(&text[done..]))))
    }
}

/// The first `{{ }}` at or after an offset.
fn next_interpolation(text: &str, from: usize) -> Option<Range<usize>> {
    let start = from + text[from..].find("{{")?;
    Some(start..start + text[start..].find("}}")? + "}}".len())
}
