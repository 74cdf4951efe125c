//! Parameters: their declarations, the values given for them, and the two together.

use std::collections::BTreeMap;

use minijinja::value::Serde;
use serde_json::{Map, Value as Json};

use super::fields::Fields;
use super::scalar::{self, Expected};
use crate::problem::{Location, Problem, suggestion};
use crate::yaml::{self, Node, Origin, Style, Value};

/// Values for parameters, before their types are known. A later one replaces an earlier one.
#[derive(Default)]
pub struct Given(BTreeMap<String, Entry>);

struct Entry {
    at: Location,
    value: Node,
    /// It was typed on the command line, where a list or a map is text too.
    typed: bool,
    secret: Secrecy,
}

enum Secrecy {
    Either,
    /// For a secret parameter, the text names a file. This is what reading that file gave.
    File(Result<String, String>),
    /// Only a secret parameter may have it.
    Required,
}

impl Given {
    /// Adds `-p name=text`.
    pub fn add_option(&mut self, name: &str, text: &str) {
        let at = Location::new(&format!("-p {name}"), 0);
        self.0.insert(
            name.into(),
            Entry {
                value: Node::scalar(text, Style::Quoted, &at, Origin::Data),
                at,
                typed: true,
                secret: Secrecy::Either,
            },
        );
    }

    /// Adds `-p name=@path`, with what reading the path gave. To a parameter that is not secret, `@daily` is text.
    pub fn add_option_or_file(&mut self, name: &str, text: &str, content: Result<String, String>) {
        self.add_option(name, text);
        self.0.entry(name.into()).and_modify(|entry| entry.secret = Secrecy::File(content));
    }

    /// Adds `--secret-env`.
    pub fn add_secret(&mut self, name: &str, text: &str) {
        let at = Location::new(&format!("--secret-env {name}"), 0);
        self.0.insert(
            name.into(),
            Entry {
                value: Node::scalar(text, Style::Quoted, &at, Origin::Secret),
                at,
                typed: true,
                secret: Secrecy::Required,
            },
        );
    }

    /// Adds a YAML map of names and values.
    pub fn add_file(&mut self, file: &str, text: &str) -> Result<(), Problem> {
        for (key, value) in yaml::parse(file, text)?.entries()? {
            self.0.insert(
                key.text().unwrap_or_default().into(),
                Entry { at: key.at.clone(), value: value.clone(), typed: false, secret: Secrecy::Either },
            );
        }
        Ok(())
    }

    pub fn add_json(&mut self, name: &str, value: &Json) {
        let at = Location::new(&format!("parameter {name}"), 0);
        self.0.insert(
            name.into(),
            Entry { value: Node::from_json(value, &at, Origin::Data), at, typed: false, secret: Secrecy::Either },
        );
    }
}

/// What to make of a required parameter that has no value.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Refuse,
    /// Whatever reads it is left blank.
    Allow,
}

pub struct Params {
    bindings: BTreeMap<String, Binding>,
    /// `params` in templates.
    pub value: minijinja::Value,
}

pub struct Binding {
    pub value: Option<Json>,
    pub secret: bool,
    given: bool,
}

impl Params {
    pub fn resolve(declarations: Option<&Node>, given: &Given, missing: Missing) -> Result<Self, Problem> {
        let declarations = declarations.map(Node::entries).transpose()?.unwrap_or_default();
        let names = || declarations.iter().filter_map(|(key, _)| key.text());
        if let Some((name, entry)) = given.0.iter().find(|(name, _)| !names().any(|declared| declared == *name)) {
            return Err(entry.at.problem(format!("there is no parameter `{name}`{}", suggestion(name, names()))));
        }
        let mut bindings = BTreeMap::new();
        for (key, node) in declarations {
            let name = scalar::literal(key, scalar::key)?;
            let declaration = Declaration::read(node)?;
            let check = |node| {
                declaration
                    .check(node)
                    .map_err(|problem| problem.at.problem(format!("parameter `{name}`: {}", problem.message)))
            };
            let default = declaration.fields.get("default").cloned().map(check).transpose()?;
            let entry = given.0.get(&name);
            let value = entry.map(|entry| declaration.node_of(entry).and_then(check)).transpose()?.or(default);
            if value.is_none() && missing == Missing::Refuse {
                return Err(key.at.problem(format!(
                    "the parameter `{name}` is missing; give it with `-p {name}=VALUE` or in a `-f` file, or keep its last value with --reuse-params"
                )));
            }
            bindings.insert(name, Binding { value, secret: declaration.secret, given: entry.is_some() });
        }
        let known = bindings
            .iter()
            .filter_map(|(name, binding)| Some((name.clone(), minijinja::Value::from(Serde(binding.value.as_ref()?)))));
        Ok(Self { value: minijinja::Value::from_pairs(known), bindings })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Binding)> {
        self.bindings.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Binding> {
        self.bindings.get(name)
    }

    /// The text of each secret parameter, or of each value in it.
    pub fn secrets(&self) -> Vec<String> {
        fn leaves(json: &Json) -> Vec<String> {
            match json {
                Json::String(text) => vec![text.clone()],
                Json::Number(number) => vec![number.to_string()],
                Json::Array(items) => items.iter().flat_map(leaves).collect(),
                Json::Object(entries) => entries.values().flat_map(leaves).collect(),
                Json::Null | Json::Bool(_) => Vec::new(),
            }
        }
        self.bindings
            .values()
            .filter(|binding| binding.secret)
            .filter_map(|binding| binding.value.as_ref())
            .flat_map(leaves)
            .collect()
    }

    pub fn given(&self) -> Map<String, Json> {
        self.iter()
            .filter(|(_, binding)| binding.given)
            .filter_map(|(name, binding)| Some((name.clone(), binding.value.clone()?)))
            .collect()
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Type {
    #[default]
    String,
    Integer,
    Number,
    Boolean,
    List,
    Map,
}

fn type_name(text: &str) -> Result<Type, Expected> {
    Ok(match text {
        "string" => Type::String,
        "integer" => Type::Integer,
        "number" => Type::Number,
        "boolean" => Type::Boolean,
        "list" => Type::List,
        "map" => Type::Map,
        _ => return Err("a type: string, integer, number, boolean, list or map"),
    })
}

fn number(text: &str) -> Result<serde_json::Number, Expected> {
    let fraction = || serde_json::Number::from_f64(text.parse().ok()?);
    text.parse::<i64>().ok().map(Into::into).or_else(fraction).ok_or("a number")
}

struct Declaration {
    fields: Fields,
    kind: Type,
    secret: bool,
    choices: Option<Vec<Json>>,
    min: Option<f64>,
    max: Option<f64>,
    pattern: Option<regex::Regex>,
}

impl Declaration {
    fn read(node: &Node) -> Result<Self, Problem> {
        let fields = Fields::of(
            node,
            "a parameter",
            &["default", "type", "description", "secret", "choices", "min", "max", "pattern"],
        )?;
        let kind = fields.get("type").map(|node| scalar::literal(node, type_name)).transpose()?.unwrap_or_default();
        if kind != Type::String {
            fields.refuse(&["pattern"], "applies only to a string")?;
        }
        if kind == Type::Boolean {
            fields.refuse(&["min", "max"], "does not apply to a boolean")?;
        }
        let bound = |name| {
            Ok(fields.get(name).map(|node| scalar::literal(node, number)).transpose()?.and_then(|bound| bound.as_f64()))
        };
        let choices = fields.get("choices").map(|node| match &node.value {
            Value::List(choices) if kind == Type::List => Ok(choices.iter().map(Node::to_json).collect()),
            Value::List(choices) => choices.iter().map(|choice| convert(kind, choice)).collect(),
            _ => Err(node.expected("a list")),
        });
        let pattern = fields.get("pattern").map(|node| {
            let pattern = format!(r"\A(?:{})\z", scalar::literal(node, scalar::text)?);
            regex::Regex::new(&pattern).map_err(|_| node.expected("a regular expression"))
        });
        Ok(Self {
            kind,
            secret: fields
                .get("secret")
                .map(|node| scalar::literal(node, scalar::boolean))
                .transpose()?
                .unwrap_or_default(),
            choices: choices.transpose()?,
            min: bound("min")?,
            max: bound("max")?,
            pattern: pattern.transpose()?,
            fields,
        })
    }

    fn node_of(&self, entry: &Entry) -> Result<Node, Problem> {
        let typed = entry.value.text().unwrap_or_default();
        let text = match (&entry.secret, self.secret) {
            // The newline that an editor or `echo` puts after a password is no part of it. A key of many lines keeps its last.
            (Secrecy::File(Ok(content)), true) => {
                content.strip_suffix('\n').filter(|line| !line.contains('\n')).unwrap_or(content)
            }
            (Secrecy::File(Err(cause)), true) => {
                return Err(entry.at.problem(format!(
                    "cannot read the file named after `@`: {cause}; give a secret that starts with `@` by --secret-env"
                )));
            }
            (Secrecy::File(Ok(_)), false) => {
                return Err(entry.at.problem(
                    "only a secret parameter is read from a file; to mean the text itself, put it in a `-f` file",
                ));
            }
            (Secrecy::Required, false) => {
                return Err(entry
                    .at
                    .problem("that parameter is not secret, so it would be shown; declare it with `secret: true`"));
            }
            _ => typed,
        };
        let json = match self.kind {
            Type::List if entry.typed && !text.trim_start().starts_with('[') => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                items.map(|item| Node::scalar(item, Style::Plain, &entry.at, Origin::Data).to_json()).collect()
            }
            Type::List | Type::Map if entry.typed => {
                let unreadable = |_| entry.at.problem("expected YAML or JSON, such as [a, b] or {a: 1}");
                yaml::parse(&entry.at.file, text).map_err(unreadable)?.to_json()
            }
            _ if entry.typed => text.into(),
            _ => return Ok(entry.value.clone()),
        };
        Ok(Node::from_json(&json, &entry.at, Origin::Data))
    }

    /// Gives the value its type and holds it to the constraints.
    fn check(&self, mut node: Node) -> Result<Json, Problem> {
        if self.secret {
            node.origin = Origin::Secret;
        }
        let value = convert(self.kind, &node)?;
        if let Some(choices) = &self.choices
            && !value
                .as_array()
                .map_or(std::slice::from_ref(&value), Vec::as_slice)
                .iter()
                .all(|item| choices.contains(item))
        {
            let choices: Vec<_> =
                choices.iter().map(|choice| choice.as_str().map_or_else(|| choice.to_string(), Into::into)).collect();
            return Err(node.expected(format!(
                "{} of: {}",
                if value.is_array() { "some" } else { "one" },
                choices.join(", ")
            )));
        }
        let (size, unit) = match &value {
            Json::String(text) => (text.chars().count() as f64, " characters"),
            Json::Array(items) => (items.len() as f64, " items"),
            Json::Object(entries) => (entries.len() as f64, " entries"),
            other => (other.as_f64().unwrap_or_default(), ""),
        };
        if let Some(min) = self.min.filter(|min| size < *min) {
            return Err(node.expected(format!("at least {min}{unit}")));
        }
        if let Some(max) = self.max.filter(|max| size > *max) {
            return Err(node.expected(format!("at most {max}{unit}")));
        }
        if self.pattern.as_ref().is_some_and(|pattern| !pattern.is_match(value.as_str().unwrap_or_default())) {
            return Err(node.expected(format!("text that fits {}", self.fields.required("pattern")?.describe())));
        }
        Ok(value)
    }
}

fn convert(kind: Type, node: &Node) -> Result<Json, Problem> {
    match (kind, &node.value) {
        (Type::String, _) => scalar::literal(node, scalar::text).map(Json::from),
        (Type::Integer, _) => {
            scalar::literal(node, |text| text.parse::<i64>().map_err(|_| "an integer")).map(Json::from)
        }
        (Type::Number, _) => scalar::literal(node, number).map(Json::from),
        (Type::Boolean, _) => scalar::literal(node, scalar::boolean).map(Json::from),
        (Type::List, Value::List(_)) | (Type::Map, Value::Map(_)) => Ok(node.to_json()),
        (Type::List, _) => Err(node.expected("a list")),
        (Type::Map, _) => Err(node.expected("a map")),
    }
}
