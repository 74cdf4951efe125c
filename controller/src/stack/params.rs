//! The values of parameters: as they are given, and as templates see them.

use std::collections::BTreeMap;

use minijinja::value::Serde;
use serde_json::{Map, Value as Json};

use super::declaration::{Declaration, Declarations, Type};
use crate::problem::{Location, Problem};
use crate::yaml::{self, Node, Origin, Style};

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

    /// Adds a YAML map of names and values. A file of another shape is not quoted, since it may hold a secret.
    pub fn add_file(&mut self, file: &str, text: &str) -> Result<(), Problem> {
        for (key, value) in (Node { origin: Origin::Secret, ..yaml::parse(file, text)? }).entries()? {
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
    /// `None` while it is not known.
    pub value: Option<Json>,
    pub secret: bool,
    pub given: bool,
}

impl Params {
    /// A stack's own parameters.
    pub fn resolve(declarations: &Declarations, given: &Given, missing: Missing) -> Result<Self, Problem> {
        given.0.iter().try_for_each(|(name, entry)| declarations.get(name, &entry.at).map(drop))?;
        let mut bindings = BTreeMap::new();
        for (name, declaration) in declarations.iter() {
            let check = |node: Node| declaration.check(&node).map_err(|problem| about(name, problem));
            let default = declaration.default().cloned().map(check).transpose()?;
            let entry = given.0.get(name);
            let value = entry.map(|entry| entry.node(declaration).and_then(check)).transpose()?.or(default);
            if value.is_none() && missing == Missing::Refuse {
                let advice = format!(
                    "give it with `-p {name}=VALUE` or in a `-f` file, or keep its last value with --reuse-params"
                );
                return Err(declaration.at.problem(format!("the parameter `{name}` is missing; {advice}")));
            }
            bindings.insert(name.clone(), Binding { value, secret: declaration.secret, given: entry.is_some() });
        }
        Ok(Self::new(bindings))
    }

    pub fn new(bindings: BTreeMap<String, Binding>) -> Self {
        let known = bindings
            .iter()
            .filter_map(|(name, binding)| Some((name.clone(), minijinja::Value::from(Serde(binding.value.as_ref()?)))));
        Self { value: minijinja::Value::from_pairs(known), bindings }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Binding)> {
        self.bindings.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Binding> {
        self.bindings.get(name)
    }

    pub fn secrets(&self) -> Vec<String> {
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

/// Says which parameter a problem is with.
pub fn about(name: &str, problem: Problem) -> Problem {
    problem.at.problem(format!("parameter `{name}`: {}", problem.message))
}

/// The text of a secret value, or of each value in it.
pub fn leaves(json: &Json) -> Vec<String> {
    match json {
        Json::String(text) => vec![text.clone()],
        Json::Number(number) => vec![number.to_string()],
        Json::Array(items) => items.iter().flat_map(leaves).collect(),
        Json::Object(entries) => entries.values().flat_map(leaves).collect(),
        Json::Null | Json::Bool(_) => Vec::new(),
    }
}

impl Entry {
    /// The value, in the light of what the parameter is.
    fn node(&self, declaration: &Declaration) -> Result<Node, Problem> {
        let typed = self.value.text().unwrap_or_default();
        let text = match (&self.secret, declaration.secret) {
            // The newline that an editor or `echo` puts after a password is no part of it. A key of many lines keeps its last.
            (Secrecy::File(Ok(content)), true) => {
                content.strip_suffix('\n').filter(|line| !line.contains('\n')).unwrap_or(content)
            }
            (Secrecy::File(Err(cause)), true) => {
                return Err(self.at.problem(format!(
                    "cannot read the file named after `@`: {cause}; give a secret that starts with `@` by --secret-env"
                )));
            }
            (Secrecy::File(Ok(_)), false) => {
                return Err(self.at.problem(
                    "only a secret parameter is read from a file; to mean the text itself, put it in a `-f` file",
                ));
            }
            (Secrecy::Required, false) => {
                return Err(self
                    .at
                    .problem("that parameter is not secret, so it would be shown; declare it with `secret: true`"));
            }
            _ => typed,
        };
        let json = match declaration.kind {
            _ if !self.typed => return Ok(self.value.clone()),
            Type::List | Type::Hosts if !text.trim_start().starts_with('[') => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                items.map(|item| Node::scalar(item, Style::Plain, &self.at, Origin::Data).to_json()).collect()
            }
            Type::List | Type::Hosts | Type::Map => {
                let unreadable = |_| self.at.problem("expected YAML or JSON, such as [a, b] or {a: 1}");
                yaml::parse(&self.at.file, text).map_err(unreadable)?.to_json()
            }
            _ => text.into(),
        };
        Ok(Node::from_json(&json, &self.at, Origin::Data))
    }
}
