//! A resource's properties, with Heat's coercions. A null is as if the property were not there.

use stoker_model::problem::{Location, Problem, suggestion};
use stoker_plan::yaml::Node;

use super::Stop;
use crate::heat::parameter::Type;
use crate::heat::python;
use crate::heat::value::{Gap, Map, Value};

#[derive(Clone)]
pub struct Properties {
    pub values: Map,
    pub at: Location,
    /// Where they are written, if they are written out.
    pub node: Option<Node>,
}

/// An error is what was expected.
pub fn coerce(value: &Value, kind: Type) -> Result<Value, &'static str> {
    match (kind, value) {
        (_, Value::Gap(_))
        | (Type::String, Value::Text(_))
        | (Type::List, Value::List(_))
        | (Type::Json, Value::Map(_))
        | (Type::Boolean, Value::Bool(_)) => Ok(value.clone()),
        (Type::String, Value::Null) => Ok("".into()),
        (Type::String, Value::Int(_) | Value::Bool(_)) => Ok(python::text(value).into()),
        (Type::String, _) => Err("text"),
        (Type::Number, Value::Null) => Ok(Value::Int(0)),
        (Type::Number, _) => python::number(value).ok_or("a number"),
        (Type::List, Value::Null) => Ok(Vec::new().into()),
        (Type::List, _) => Err("a list"),
        (Type::Json, Value::Null) => Ok(Map::new().into()),
        (Type::Json, _) => Err("a map"),
        (Type::Boolean, Value::Null) => Ok(Value::Bool(false)),
        (Type::Boolean, _) => {
            value.text().and_then(|text| text.to_lowercase().parse().ok()).map(Value::Bool).ok_or("true or false")
        }
    }
}

impl Properties {
    pub fn new(value: &Value, node: Option<&Node>, at: &Location) -> Result<Self, Stop> {
        let at = node.map_or(at, |node| &node.at);
        let values = match value {
            Value::Gap(gap) => return Err(Stop::because(gap, "these properties", at)),
            _ => coerce(value, Type::Json)
                .map_err(|wanted| at.problem(format!("expected {wanted}, found {}", value.kind())))?,
        };
        Ok(Self { values: values.map().cloned().unwrap_or_default(), at: at.clone(), node: node.cloned() })
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.node.as_ref()?.get(name)
    }

    fn locate(&self, name: &str) -> &Location {
        self.node(name).map_or(&self.at, |node| &node.at)
    }

    pub fn problem(&self, name: &str, cause: impl std::fmt::Display) -> Problem {
        self.locate(name).problem(format!("the property `{name}` {cause}"))
    }

    /// `known` has their names, with spaces between.
    pub fn only(&self, known: &str) -> Result<&Self, Problem> {
        match self.values.keys().map(python::text).find(|name| known.split(' ').all(|known| known != name)) {
            Some(name) => {
                Err(self.problem(&name, format_args!("does not exist{}", suggestion(&name, known.split_whitespace()))))
            }
            None => Ok(self),
        }
    }

    pub fn require(&self, name: &str) -> Result<&Self, Problem> {
        self.values.get(&Value::from(name)).map(|_| self).ok_or_else(|| self.problem(name, "is missing"))
    }

    /// As it is, or null.
    pub fn raw(&self, name: &str) -> Value {
        self.values.get(&Value::from(name)).cloned().unwrap_or_default()
    }

    /// It may be a gap.
    pub fn typed(&self, name: &str, kind: Type) -> Result<Value, Problem> {
        let value = self.raw(name);
        coerce(&value, kind)
            .map_err(|wanted| self.problem(name, format_args!("must be {wanted}, and is {}", value.kind())))
    }

    /// It is no gap, though it may hold some.
    pub fn known(&self, name: &str, kind: Type) -> Result<Value, Stop> {
        match self.typed(name, kind)? {
            Value::Gap(gap) => Err(Stop::because(&gap, &format!("the property `{name}`"), self.locate(name))),
            value => Ok(value),
        }
    }

    /// It holds no gap.
    pub fn whole(&self, name: &str, kind: Type) -> Result<Value, Stop> {
        let value = self.typed(name, kind)?;
        Gap::of([&value])
            .map_or(Ok(value), |gap| Err(Stop::because(&gap, &format!("the property `{name}`"), self.locate(name))))
    }

    pub fn text(&self, name: &str, default: &str) -> Result<String, Stop> {
        Ok(if self.raw(name).is_null() { default.into() } else { python::text(&self.known(name, Type::String)?) })
    }

    /// The first is the default.
    pub fn choice(&self, name: &str, choices: &[&str]) -> Result<String, Stop> {
        let text = self.text(name, choices.first().unwrap_or(&""))?;
        Ok(Some(text)
            .filter(|text| choices.contains(&text.as_str()))
            .ok_or_else(|| self.problem(name, format_args!("must be one of {}", choices.join(", "))))?)
    }

    pub fn choices(&self, name: &str, choices: &[&str], default: &[&str]) -> Result<Vec<String>, Stop> {
        let given = Vec::from_iter(self.whole(name, Type::List)?.list().into_iter().flatten().map(python::text));
        match given.iter().all(|item| choices.contains(&item.as_str())) {
            _ if self.raw(name).is_null() => Ok(default.iter().map(ToString::to_string).collect()),
            true => Ok(given),
            false => Err(self.problem(name, format_args!("may hold only {}", choices.join(", "))).into()),
        }
    }

    pub fn number(&self, name: &str, default: f64, range: std::ops::RangeInclusive<f64>) -> Result<f64, Stop> {
        let number = if self.raw(name).is_null() { Some(default) } else { self.known(name, Type::Number)?.number() };
        Ok(number
            .filter(|number| range.contains(number))
            .ok_or_else(|| self.problem(name, format_args!("must be from {} to {}", range.start(), range.end())))?)
    }

    pub fn count(&self, name: &str, default: u32, range: std::ops::RangeInclusive<u32>) -> Result<usize, Stop> {
        Ok(self.number(name, default.into(), f64::from(*range.start())..=f64::from(*range.end()))? as usize)
    }

    pub fn boolean(&self, name: &str) -> Result<bool, Stop> {
        Ok(self.known(name, Type::Boolean)?.is_true())
    }

    /// A map that has properties of its own.
    pub fn inner(&self, name: &str) -> Result<Self, Stop> {
        Self::new(&self.known(name, Type::Json)?, self.node(name), &self.at)
    }

    /// A list of such maps.
    pub fn each(&self, name: &str) -> Result<Vec<Self>, Stop> {
        self.known(name, Type::List)?
            .list()
            .into_iter()
            .flatten()
            .map(|item| Self::new(item, None, self.locate(name)))
            .collect()
    }
}
