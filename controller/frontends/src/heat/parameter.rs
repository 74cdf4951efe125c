//! A template's parameters: their types and constraints.

use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::Node;

use super::document::{self, name};
use super::python;
use super::value::{Gap, Value};
use super::version::{OCATA, QUEENS, Version};

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    String,
    Number,
    List,
    Json,
    Boolean,
}

pub const TYPES: [(&str, Type); 5] = [
    ("string", Type::String),
    ("number", Type::Number),
    ("comma_delimited_list", Type::List),
    ("json", Type::Json),
    ("boolean", Type::Boolean),
];

pub struct Parameter {
    pub name: String,
    pub at: Location,
    pub kind: Type,
    /// Null if it has none.
    pub default: Value,
    pub hidden: bool,
    pub immutable: bool,
    /// Each with what to say when it is not met.
    constraints: Vec<(Constraint, String)>,
}

enum Constraint {
    Length(Bounds),
    Range(Bounds),
    Modulo { step: f64, offset: f64 },
    Values(Vec<Value>),
    Pattern(fancy_regex::Regex),
}

type Bounds = std::ops::RangeInclusive<f64>;

pub fn split(text: &str) -> Value {
    let items = if text.is_empty() { Vec::new() } else { text.split(',').map(Value::from).collect() };
    items.into()
}

impl Type {
    /// An error is what was expected.
    fn convert(self, value: &Value) -> Result<Value, &'static str> {
        match (self, value) {
            (Self::String, _) => Ok(python::text(value).into()),
            (Self::Number, _) => python::number(value).ok_or("a number"),
            (Self::Boolean, _) => match python::text(value).trim().to_lowercase().as_str() {
                "1" | "t" | "true" | "on" | "y" | "yes" => Ok(Value::Bool(true)),
                "0" | "f" | "false" | "off" | "n" | "no" => Ok(Value::Bool(false)),
                _ => Err("true or false"),
            },
            (Self::List, Value::List(items)) => Ok(items.iter().map(|item| Value::from(python::text(item))).collect()),
            (Self::List, _) => value.text().map(split).ok_or("a list, or text with commas"),
            (Self::Json, Value::Text(text)) if text.is_empty() => Ok(value.clone()),
            (Self::Json, Value::Text(text)) => python::load(text).ok_or("JSON"),
            (Self::Json, _) => Ok(with_text_keys(value)),
        }
    }
}

fn with_text_keys(value: &Value) -> Value {
    match value {
        Value::List(items) => items.iter().map(with_text_keys).collect(),
        Value::Map(map) => map
            .iter()
            .map(|(key, item)| (if key.is_gap() { key.clone() } else { python::key(key).into() }, with_text_keys(item)))
            .collect(),
        _ => value.clone(),
    }
}

impl Parameter {
    pub fn read(key: &Node, schema: &Node, version: Version) -> Result<Self, Problem> {
        let keys = ["type", "description", "default", "schema", "constraints", "hidden", "label", "immutable", "tags"];
        document::only(schema, "a parameter", &keys[..keys.len() - usize::from(version < QUEENS)])?;
        let field = |key| schema.get(key).map(document::value).unwrap_or_default();
        let named = schema.get("type").ok_or_else(|| key.at.problem("a parameter needs a `type`"))?;
        let kind = TYPES.iter().find(|(known, _)| named.text() == Some(known));
        let kind =
            kind.ok_or_else(|| named.expected(format_args!("one of {}", TYPES.map(|(known, _)| known).join(", "))))?.1;
        let list = |key| match schema.get(key).map(|node| (node, &node.value)) {
            Some((_, stoker_plan::yaml::Value::List(items))) => Ok(&items[..]),
            Some((node, _)) if !node.is_null() || key == "tags" => Err(node.expected("a list")),
            _ => Ok(&[][..]),
        };
        list("tags")?;
        let constraints =
            list("constraints")?.iter().filter_map(|node| Constraint::read(node, kind, version).transpose());
        let parameter = Self {
            name: name(key).into(),
            at: key.at.clone(),
            kind,
            default: field("default"),
            hidden: field("hidden").is_true(),
            immutable: field("immutable").is_true(),
            constraints: constraints.collect::<Result<_, _>>()?,
        };
        // Even a default that is not going to be used.
        if !parameter.default.is_null() && (kind == Type::List || !parameter.constraints.is_empty()) {
            parameter.accept(&parameter.default).map_err(|cause| key.at.problem(format!("the default of {cause}")))?;
        }
        Ok(parameter)
    }

    /// Gives the value with the parameter's type. An error is a message.
    pub fn accept(&self, given: &Value) -> Result<Value, String> {
        match (Gap::of([given]), self.kind, given) {
            (None, ..) => {}
            (_, _, Value::Gap(_)) | (_, Type::Json, _) => return Ok(given.clone()),
            (_, Type::List, Value::List(items)) => {
                return Ok(items
                    .iter()
                    .map(|item| if item.is_gap() { item.clone() } else { python::text(item).into() })
                    .collect());
            }
            (Some(gap), ..) => return Ok(gap.into()),
        }
        let about = |cause: &str| format!("the parameter `{}` {cause}", self.name);
        let value = self.kind.convert(given).map_err(|wanted| about(&format!("must be {wanted}")))?;
        // A string's length and pattern are held against what was given, so a number has neither.
        let measured = if self.kind == Type::String { given } else { &value };
        let is_met = |constraint: &Constraint| match constraint {
            Constraint::Length(bounds) => measured.length().is_some_and(|length| bounds.contains(&(length as f64))),
            Constraint::Range(bounds) => value.number().is_some_and(|number| bounds.contains(&number)),
            Constraint::Modulo { step, offset } => {
                value.number().is_some_and(|number| number - step * (number / step).floor() == *offset)
            }
            Constraint::Values(allowed) => match measured.list() {
                Some(items) => items.iter().all(|item| allowed.contains(item)),
                None => allowed.iter().any(|allowed| self.kind.convert(allowed).as_ref() == Ok(&value)),
            },
            Constraint::Pattern(pattern) => measured.text().is_some_and(|text| {
                pattern.find(text).ok().flatten().is_some_and(|found| found.range() == (0..text.len()))
            }),
        };
        match self.constraints.iter().find(|(constraint, _)| !is_met(constraint)) {
            Some((_, cause)) => Err(about(cause)),
            None => Ok(value),
        }
    }
}

impl Constraint {
    /// Gives `None` for a `custom_constraint`, which would ask the cloud.
    fn read(node: &Node, kind: Type, version: Version) -> Result<Option<(Self, String)>, Problem> {
        let keys =
            ["modulo", "range", "length", "allowed_values", "allowed_pattern", "custom_constraint", "description"];
        document::only(node, "a constraint", &keys)?;
        let found = keys[usize::from(version < OCATA)..6].iter().find_map(|key| Some((*key, node.get(key)?)));
        let (key, rule) = found.ok_or_else(|| node.at.problem("this is no constraint of this template version"))?;
        let pair = |keys: [&str; 2]| {
            document::only(rule, key, &keys)?;
            let number = |key| {
                let given = rule.get(key).filter(|node| !node.is_null());
                given
                    .map(|node| python::number(&document::value(node)).ok_or_else(|| node.expected("a number")))
                    .transpose()
            };
            Ok::<_, Problem>((number(keys[0])?, number(keys[1])?))
        };
        let bounds = || match pair(["min", "max"])? {
            (None, None) => Err(rule.at.problem(format!("{key} needs a `min` or a `max`"))),
            (Some(Value::Float(_)), _) | (_, Some(Value::Float(_))) if key == "length" => {
                Err(rule.expected("whole numbers"))
            }
            (min, max) => Ok(min.and_then(|min| min.number()).unwrap_or(f64::NEG_INFINITY)
                ..=max.and_then(|max| max.number()).unwrap_or(f64::INFINITY)),
        };
        let constraint = match (key, kind) {
            ("length", Type::String | Type::List | Type::Json) => Self::Length(bounds()?),
            ("range", Type::Number) => Self::Range(bounds()?),
            ("modulo", Type::Number) => match <[_; 2]>::from(pair(["step", "offset"])?)
                .map(|number| number?.number().filter(|number| number.fract() == 0.0))
            {
                [Some(step), Some(offset)] if offset.abs() < step.abs() && step * offset >= 0.0 => {
                    Self::Modulo { step, offset }
                }
                _ => {
                    return Err(rule
                        .at
                        .problem("modulo needs a whole `step`, and a smaller `offset` of the same sign"));
                }
            },
            ("allowed_values", _) if kind != Type::Json => {
                Self::Values(document::value(rule).list().ok_or_else(|| rule.expected("a list"))?.into())
            }
            ("allowed_pattern", Type::String) => {
                let pattern = python::regex(document::value(rule).text().ok_or_else(|| rule.expected("text"))?);
                Self::Pattern(
                    pattern.map_err(|error| rule.at.problem(format!("this is no regular expression: {error}")))?,
                )
            }
            ("custom_constraint", _) if kind != Type::Json => return Ok(None),
            _ => return Err(rule.at.problem(format!("a parameter of this type cannot have the constraint {key}"))),
        };
        let cause = match node.get("description").and_then(Node::text) {
            Some(description) => format!("is not valid: {}", description.trim()),
            None => format!("does not meet its constraint {key}: {}", document::value(rule).to_json()),
        };
        Ok(Some((constraint, cause)))
    }
}
