//! YAML as a tree that keeps each value's line and each scalar's text.
//!
//! No scalar is given a type here. Its reader knows which type it wants, so `NO`, `1.10` and `010` stay as typed.

use std::collections::HashMap;
use std::sync::Arc;

use granit_parser::{ErrorKind, Event, Parser, ScalarStyle, Span};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use stoker_model::problem::{Location, Problem};

const MAX_DEPTH: usize = 64;

/// The most that a document may weigh with its aliases expanded: its text, and [`NODE_WEIGHT`] for each value.
const MAX_WEIGHT: usize = 64 << 20;
const NODE_WEIGHT: usize = 64;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Node {
    pub at: Location,
    pub value: Value,
    pub origin: Origin,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Value {
    Scalar { text: Arc<str>, style: Style },
    List(Arc<[Node]>),
    Map(Arc<[(Node, Node)]>),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Style {
    /// It may stand for null, a boolean or a number.
    Plain,
    Quoted,
    /// `|`: the text's lines are the file's lines.
    Lines,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Origin {
    /// Written in a file, so its text may be a template.
    Source,
    /// The result of a template. It is never rendered again.
    Data,
    /// The result of a template that read a secret.
    Secret,
}

impl Node {
    pub fn scalar(text: &str, style: Style, at: &Location, origin: Origin) -> Self {
        Self { at: at.clone(), value: Value::Scalar { text: text.into(), style }, origin }
    }

    pub fn from_json(json: &Json, at: &Location, origin: Origin) -> Self {
        let child = |json| Self::from_json(json, at, origin);
        let value = match json {
            Json::Null => Value::Scalar { text: "".into(), style: Style::Plain },
            Json::Bool(_) | Json::Number(_) => Value::Scalar { text: json.to_string().into(), style: Style::Plain },
            Json::String(text) => Value::Scalar { text: text.as_str().into(), style: Style::Quoted },
            Json::Array(items) => Value::List(items.iter().map(child).collect()),
            Json::Object(map) => Value::Map(
                map.iter().map(|(key, value)| (Self::scalar(key, Style::Quoted, at, origin), child(value))).collect(),
            ),
        };
        Self { at: at.clone(), value, origin }
    }

    /// A plain scalar becomes a boolean or a number only if that prints as it was typed.
    pub fn to_json(&self) -> Json {
        match &self.value {
            _ if self.is_null() => Json::Null,
            Value::Scalar { text, style } => match serde_json::from_str(text) {
                Ok(json @ (Json::Bool(_) | Json::Number(_)))
                    if *style == Style::Plain && *json.to_string() == **text =>
                {
                    json
                }
                _ => Json::from(&**text),
            },
            Value::List(items) => items.iter().map(Self::to_json).collect(),
            Value::Map(entries) => {
                entries.iter().map(|(key, value)| (key.text().unwrap_or_default(), value.to_json())).collect()
            }
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar { text, .. } => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(&self.value, Value::Scalar { text, style: Style::Plain } if matches!(&**text, "" | "~" | "null"))
    }

    /// Whether it is an expression's null, as against text that somebody typed.
    pub fn is_left_out(&self) -> bool {
        self.origin != Origin::Source && self.is_null()
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.entries().ok()?.iter().find(|(other, _)| other.text() == Some(key)).map(|(_, value)| value)
    }

    /// An empty value counts as an empty map.
    pub fn entries(&self) -> Result<&[(Node, Node)], Problem> {
        match &self.value {
            Value::Map(entries) => Ok(entries),
            _ if self.is_null() => Ok(&[]),
            _ => Err(self.expected("a map of `key: value`")),
        }
    }

    pub fn expected(&self, what: impl std::fmt::Display) -> Problem {
        self.at.problem(format!("expected {what}, found {}", self.describe()))
    }

    /// Names the value in a message.
    pub fn describe(&self) -> String {
        match &self.value {
            Value::List(items) if items.is_empty() => "an empty list".into(),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "a map".into(),
            Value::Scalar { .. } if self.origin == Origin::Secret => "a secret value".into(),
            Value::Scalar { text, .. } if text.is_empty() => "nothing".into(),
            Value::Scalar { text, .. } => {
                let shown =
                    text.chars().take(80).map(|c| if c.is_control() { c.escape_debug().to_string() } else { c.into() });
                format!("`{}`", shown.collect::<String>())
            }
        }
    }
}

/// Undoes what an editor on Windows adds.
pub fn clean_text(text: &str) -> String {
    text.strip_prefix('\u{feff}').unwrap_or(text).replace("\r\n", "\n")
}

/// Parses one document. A repeated key is an error.
pub fn parse(file: &str, text: &str) -> Result<Node, Problem> {
    parse_with(file, text, Repeats::Refused)
}

/// What becomes of a key that a map has twice.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeats {
    Refused,
    LastWins,
}

pub fn parse_with(file: &str, text: &str, repeats: Repeats) -> Result<Node, Problem> {
    parse_document(file, text, repeats).map_err(|problem| {
        // Text copied from a web page has them, and they look like spaces.
        let near = text.lines().zip(1..).take(problem.at.line).skip(problem.at.line.saturating_sub(2));
        match near.filter(|(line, _)| line.contains('\u{a0}')).last() {
            Some((_, line)) => problem.at.problem(format!("{}; line {line} has a no-break space", problem.message)),
            None => problem,
        }
    })
}

fn parse_document(file: &str, text: &str, repeats: Repeats) -> Result<Node, Problem> {
    let mut builder =
        Builder { events: Parser::new_from_str(text), file: file.into(), anchors: HashMap::new(), weight: 0, repeats };
    let mut document = None;
    loop {
        match builder.next()? {
            (Event::StreamEnd { .. }, _) => break,
            (event, span) if event.is_node() => {
                let node = builder.node(event, span, 0)?.0;
                match document {
                    None => document = Some(node),
                    Some(_) if node.is_null() => {}
                    Some(_) => return Err(node.at.problem("a second YAML document starts here; a file holds one")),
                }
            }
            _ => {}
        }
    }
    Ok(document.unwrap_or_else(|| Node::scalar("", Style::Plain, &Location::new(file, 1), Origin::Source)))
}

struct Builder<'a, Events: Iterator<Item = Result<(Event<'a>, Span), granit_parser::ScanError>>> {
    events: Events,
    file: Arc<str>,
    /// Each with its weight and height.
    anchors: HashMap<usize, (Node, usize, usize)>,
    weight: usize,
    repeats: Repeats,
}

impl<'a, Events: Iterator<Item = Result<(Event<'a>, Span), granit_parser::ScanError>>> Builder<'a, Events> {
    fn at(&self, line: usize) -> Location {
        Location { file: self.file.clone(), line }
    }

    fn next(&mut self) -> Result<(Event<'a>, Span), Problem> {
        match self.events.next() {
            Some(Ok(event)) => Ok(event),
            Some(Err(error)) if matches!(error.kind(), ErrorKind::RecursionLimitExceeded) => {
                Err(too_deep(&self.at(error.marker().line())))
            }
            Some(Err(error)) => {
                Err(self.at(error.marker().line()).problem(format!("this is not valid YAML: {}", error.info())))
            }
            None => Err(self.at(1).problem("the YAML ends too early")),
        }
    }

    /// Builds the node that `event` starts, and gives its height too.
    fn node(&mut self, event: Event<'a>, span: Span, depth: usize) -> Result<(Node, usize), Problem> {
        let at = self.at(span.start.line());
        let weight_before = self.weight;
        if depth > MAX_DEPTH {
            return Err(too_deep(&at));
        }
        let forced_text = match event.tag() {
            Some(tag) if tag.is_yaml_core_schema_tag("str") => true,
            // Not quoted in the message: it may be a password.
            Some(_) => return Err(at.problem("text that starts with `!` is read as a YAML tag; put it in quotes")),
            None => false,
        };
        let (value, height) = match &event {
            Event::Alias { anchor_id, .. } => {
                let (node, weight, height) = self
                    .anchors
                    .get(anchor_id)
                    .cloned()
                    .ok_or_else(|| at.problem("an alias cannot be inside its own anchor"))?;
                self.weigh(weight, &at)?;
                return if depth + height > MAX_DEPTH { Err(too_deep(&at)) } else { Ok((node, height)) };
            }
            Event::Scalar { value, style, .. } => {
                self.weigh(value.len(), &at)?;
                match style {
                    ScalarStyle::Plain { implicit: true, .. } => {
                        (Value::Scalar { text: "".into(), style: Style::Plain }, 0)
                    }
                    ScalarStyle::Plain { .. } if !forced_text => {
                        (Value::Scalar { text: (**value).into(), style: Style::Plain }, 0)
                    }
                    ScalarStyle::Literal { .. } => (Value::Scalar { text: (**value).into(), style: Style::Lines }, 0),
                    _ => (Value::Scalar { text: (**value).into(), style: Style::Quoted }, 0),
                }
            }
            Event::MappingStart { .. } => {
                let (children, height) = self.children(depth)?;
                (Value::Map(pair_up(children, self.repeats)?.into()), height)
            }
            _ => self.children(depth).map(|(children, height)| (Value::List(children.into()), height))?,
        };
        self.weigh(NODE_WEIGHT, &at)?;
        let node = Node { at, value, origin: Origin::Source };
        if let Some(anchor) = event.anchor_id() {
            self.anchors.insert(anchor, (node.clone(), self.weight - weight_before, height));
        }
        Ok((node, height))
    }

    fn children(&mut self, depth: usize) -> Result<(Vec<Node>, usize), Problem> {
        let mut children = Vec::new();
        let mut height = 0;
        loop {
            match self.next()? {
                (Event::SequenceEnd { .. } | Event::MappingEnd { .. }, _) => return Ok((children, height + 1)),
                (event, span) if event.is_node() => {
                    let (child, child_height) = self.node(event, span, depth + 1)?;
                    children.push(child);
                    height = height.max(child_height);
                }
                _ => {}
            }
        }
    }

    fn weigh(&mut self, weight: usize, at: &Location) -> Result<(), Problem> {
        self.weight += weight;
        if self.weight > MAX_WEIGHT {
            Err(at.problem(format!("with its aliases expanded, the file is over {} MiB", MAX_WEIGHT >> 20)))
        } else {
            Ok(())
        }
    }
}

fn too_deep(at: &Location) -> Problem {
    at.problem(format!("values are nested more than {MAX_DEPTH} deep"))
}

/// Makes a map's entries from its keys and values in turn, and carries out `<<` merges.
fn pair_up(children: Vec<Node>, repeats: Repeats) -> Result<Vec<(Node, Node)>, Problem> {
    let mut entries = Vec::<(Node, Node)>::new();
    let mut merged = Vec::new();
    let mut places = HashMap::new();
    let mut children = children.into_iter();
    while let (Some(key), Some(mut value)) = (children.next(), children.next()) {
        if value.is_null() {
            value.at = key.at.clone();
        }
        let next = entries.len();
        match &key.value {
            Value::Scalar { text, style: Style::Plain } if &**text == "<<" => match &value.value {
                Value::List(maps) => {
                    maps.iter().try_for_each(|map| map.entries().map(|entries| merged.extend_from_slice(entries)))?
                }
                _ => merged.extend_from_slice(value.entries()?),
            },
            Value::Scalar { text, .. } => match entries.get_mut(*places.entry(text.clone()).or_insert(next)) {
                Some((first, _)) if repeats == Repeats::Refused => {
                    let message =
                        format!("the key {} is repeated; it is also on line {}", key.describe(), first.at.line);
                    return Err(key.at.problem(message));
                }
                Some(entry) => *entry = (key, value),
                None => entries.push((key, value)),
            },
            Value::Map(_) => {
                return Err(key
                    .at
                    .problem("a value that starts with `{{` must be in quotes, or YAML reads it as a map"));
            }
            Value::List(_) => return Err(key.expected("text as a key")),
        }
    }
    merged.retain(|(key, _)| places.insert(key.text().unwrap_or_default().into(), 0).is_none());
    merged.extend(entries);
    Ok(merged)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_prints_as_typed_gets_a_type() {
        let node = parse("f", "[NO, 1.10, 010, 1e3, '7', !!str 8, 7, 1.5, true, ~]").unwrap();
        assert_eq!(node.to_json(), json!(["NO", "1.10", "010", "1e3", "7", "8", 7, 1.5, true, null]));
    }

    #[test]
    fn a_syntax_error_names_its_cause() {
        let cause = |text| parse("f", text).unwrap_err().message;
        assert!(cause("a:\n\tb: 1").contains("tab"));
        assert!(cause("a: 1\nb:\u{a0}2\nc: 3").contains("line 2 has a no-break space"));
    }

    #[test]
    fn a_merge_gives_way_to_the_maps_own_keys() {
        let node = parse("f", "a: &a {x: 1, y: 2}\nb: {y: 3, <<: *a}").unwrap();
        assert_eq!(node.to_json()["b"], json!({"x": 1, "y": 3}));
    }

    #[test]
    fn aliases_cannot_blow_a_small_file_up() {
        let levels = (1..30).map(|level| format!("l{level}: &l{level} [*l{0}, *l{0}, *l{0}]\n", level - 1));
        let wide = parse("f", &format!("l0: &l0 x\n{}", levels.collect::<String>())).unwrap_err();
        assert!(wide.message.contains("aliases expanded"), "{wide}");
        let levels = (1..100).map(|level| format!("l{level}: &l{level} [*l{}]\n", level - 1));
        let deep = parse("f", &format!("l0: &l0 x\n{}", levels.collect::<String>())).unwrap_err();
        assert!(deep.message.contains("nested"), "{deep}");
    }
}
