//! Scripts. They are never templates, so no value can become code. One that looks like a template gets a warning.

use std::sync::LazyLock;

use regex::Regex;
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::{Node, Style, Value};

use super::reader::Reader;
use super::template::CONTEXT;

/// A script that the stack file holds.
pub fn inline(reader: &mut Reader, node: &Node) -> Result<String, Problem> {
    let text = node.text().filter(|text| !text.trim().is_empty()).ok_or_else(|| node.expected("a script"))?;
    let keeps_lines = matches!(node.value, Value::Scalar { style: Style::Lines, .. });
    warn_of_template(reader, text, |offset| match keeps_lines {
        true => Location { line: node.at.line + offset, ..node.at.clone() },
        false => node.at.clone(),
    });
    Ok(text.into())
}

/// A script in the file that `node` names.
pub fn from_file(reader: &mut Reader, node: &Node) -> Result<String, Problem> {
    let read = |reader: &mut Reader, path: &str| {
        let text = reader.source_text(path, node)?;
        warn_of_template(reader, &text, |offset| Location::new(path, 1 + offset));
        Ok(text)
    };
    Ok(reader.with_source(node, read)?.unwrap_or_default())
}

/// `locate` is given the number of lines before the one that is meant.
fn warn_of_template(reader: &mut Reader, script: &str, locate: impl Fn(usize) -> Location) {
    if !reader.is_validating() {
        return;
    }
    let is_known = |name: &str| CONTEXT.contains(&name) || name == "item" || reader.names.params.get(name).is_some();
    if let Some((offset, tag)) =
        script.lines().enumerate().find_map(|(at, line)| Some((at, jinja_tag(line, is_known)?)))
    {
        let message = format!(
            "scripts are not templated, so `{tag}` reaches the shell as it is. \
             Give the value to the step as `env: {{NAME: \"{{{{ … }}}}\"}}`, and write \"$NAME\" in the script"
        );
        reader.seen.warnings.push(locate(offset).problem(message));
    }
}

/// The first tag that reads a known variable. Go's templates have the same braces, as in
/// `docker inspect --format '{{.State}}'`, and name no such variable.
fn jinja_tag(line: &str, is_known: impl Fn(&str) -> bool) -> Option<&str> {
    static TAG: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\{\{.{1,200}?\}\}|\{%.{1,200}?%\}").ok());
    // Compiling the pattern takes longer than all the rest of a small stack.
    if !line.contains("{{") && !line.contains("{%") {
        return None;
    }
    let reads_known = |tag: &&str| {
        let words = tag.split(|character: char| !character.is_alphanumeric() && !"_.$\"'".contains(character));
        words.filter_map(|word| word.split('.').next()).any(&is_known)
    };
    TAG.as_ref()?.find_iter(line).map(|found| found.as_str()).find(reads_known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_that_reads_a_known_variable_is_taken_for_jinja() {
        let tag = |line| jinja_tag(line, |name| ["node", "groups", "port"].contains(&name));
        assert_eq!(tag("echo {{ node.name }} {{ port }}"), Some("{{ node.name }}"));
        assert_eq!(tag("echo {{.Id}} {{port|int}}"), Some("{{port|int}}"));
        assert_eq!(tag("{%- for it in groups['web'] %}"), Some("{%- for it in groups['web'] %}"));
        let others = [
            "docker inspect --format '{{.State.node}} {{ index .Labels \"node\" }} {{ end }}'",
            "kubectl get pods -o go-template='{{range $node := .items}}{{$node.name}}{{end}}'",
            "echo ${node%%.*} {port} awk '{{print $1}}'",
        ];
        assert_eq!(others.map(tag), [None; 3]);
    }
}
