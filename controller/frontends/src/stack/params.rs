//! The values of parameters, as templates see them.

use std::collections::BTreeMap;

use minijinja::value::Serde;
use serde_json::{Map, Value as Json};
use stoker_model::problem::Problem;
use stoker_plan::yaml::{self, Node, Origin, Style};

use super::declaration::{Declaration, Declarations, Type};
use super::stages::Stage;
use crate::input::{Entry, Given, Missing, leaves};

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
    pub fn resolve(
        declarations: &Declarations,
        stage: Option<&Stage>,
        given: &Given,
        missing: Missing,
    ) -> Result<Self, Problem> {
        given.iter().try_for_each(|(name, entry)| declarations.get(name, &entry.at).map(drop))?;
        let mut bindings = BTreeMap::new();
        for (name, declaration) in declarations.iter() {
            let check = |node: Node| declaration.check(&node).map_err(|problem| about(name, problem));
            let default =
                stage.and_then(|stage| stage.param(name)).or(declaration.default()).cloned().map(check).transpose()?;
            let entry = given.get(name);
            let read = |entry: &Entry| match entry.stand_in(declaration.secret) {
                Some(stand_in) => Ok(stand_in),
                None => typed(entry, declaration).and_then(check),
            };
            let value = entry.map(read).transpose()?.or(default);
            if value.is_none() && missing == Missing::Refuse && declaration.generated_length.is_none() {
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

    /// `secret_params` in templates. A module's parameter is secret if a secret went into it.
    pub fn secret_names(&self) -> Vec<String> {
        self.iter().filter(|(_, binding)| binding.secret).map(|(name, _)| name.clone()).collect()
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

/// A given value, in the light of what the parameter is.
fn typed(entry: &Entry, declaration: &Declaration) -> Result<Node, Problem> {
    let Some(text) = entry.typed_text(declaration.secret)? else { return Ok(entry.value.clone()) };
    let json = match declaration.kind {
        Type::List | Type::Hosts if !text.trim_start().starts_with('[') => {
            let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
            items.map(|item| Node::scalar(item, Style::Plain, &entry.at, Origin::Data).to_json()).collect()
        }
        Type::List | Type::Hosts | Type::Map => {
            let unreadable = |_| entry.at.problem("expected YAML or JSON, such as [a, b] or {a: 1}");
            yaml::parse(&entry.at.file, text).map_err(unreadable)?.to_json()
        }
        _ => text.into(),
    };
    Ok(Node::from_json(&json, &entry.at, Origin::Data))
}
