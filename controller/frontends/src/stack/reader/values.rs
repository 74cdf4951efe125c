//! Reads a node of the tree as the kind of value that a key takes.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;
use stoker_model::names::{Labels, check_label};
use stoker_model::problem::Problem;
use stoker_plan::yaml::{Node, Origin, Style, Value};
use stoker_redaction::Secret;

use super::{Reader, SHORTEST_DERIVED};
use crate::stack::fields::{Fields, one_or_many};
use crate::stack::keys::Shape;
use crate::stack::scalar::{self, Expected};
use crate::stack::template::{self, Template, holds_undefined};

/// Linux passes no longer variable to a program.
const MAX_VARIABLE: usize = 128 << 10;

impl Reader<'_> {
    /// The node with its own text rendered. Gives `None` for a blank.
    pub fn resolve(&mut self, node: &Node) -> Result<Option<Node>, Problem> {
        self.seen.secret_reads += usize::from(node.origin == Origin::Secret);
        let template = match (&node.value, node.origin) {
            (Value::Scalar { text, style }, Origin::Source) => Template::inline(text, &node.at, *style == Style::Lines),
            _ => None,
        };
        let Some(template) = template else { return Ok(Some(node.clone())) };
        let Some((value, origin)) = self.evaluate(&template.with_whitespace(self.whitespace))? else { return Ok(None) };
        if holds_undefined(&value) {
            return Err(node.at.problem(format!("something is undefined in {}", node.describe())));
        }
        let json = serde_json::to_value(&value)
            .map_err(|error| node.at.problem(format!("the value is not plain data: {error}")))?;
        Ok(Some(Node::from_json(&json, &node.at, origin)))
    }

    /// The value of an expression that the front end itself needs, as if the file had it at `node`.
    pub fn ask(&mut self, expression: &str, node: &Node) -> Result<Option<String>, Problem> {
        Ok(self.evaluate(&Template::expression(expression, &node.at))?.map(|(value, _)| template::print(&value)))
    }

    /// Gives `None` for a blank.
    pub fn known<T>(&mut self, node: &Node, parse: impl Fn(&str) -> Result<T, Expected>) -> Result<Option<T>, Problem> {
        self.resolve(node)?.map(|node| scalar::literal(&node, parse)).transpose()
    }

    /// Gives `None` for a blank, an absent key, or an expression that gives null.
    pub fn field<T>(
        &mut self,
        fields: &Fields,
        name: &str,
        parse: impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Problem> {
        self.present(fields.get(name))?.map(|node| scalar::literal(&node, parse)).transpose()
    }

    /// As [`Self::resolve`], and an expression that gives null leaves the value out.
    pub fn present(&mut self, node: Option<&Node>) -> Result<Option<Node>, Problem> {
        Ok(node.map(|node| self.resolve(node)).transpose()?.flatten().filter(|node| !node.is_left_out()))
    }

    /// A list's values, with lists in it spliced in and what is left out dropped.
    pub fn list<T>(
        &mut self,
        node: Option<&Node>,
        parse: &impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Vec<T>, Problem> {
        let mut values = Vec::new();
        match self.present(node)? {
            Some(Node { value: Value::List(items), .. }) => {
                items.iter().try_for_each(|item| self.list(Some(item), parse).map(|more| values.extend(more)))?
            }
            Some(node) => values.push(scalar::literal(&node, parse)?),
            None => {}
        }
        Ok(values)
    }

    /// The node rendered all the way down, with every value at its line. Gives `None` if any of it is blank.
    pub fn tree(&mut self, node: &Node) -> Result<Option<Node>, Problem> {
        let Some(node) = self.resolve(node)? else { return Ok(None) };
        let value = match &node.value {
            Value::List(items) if node.origin == Origin::Source => {
                let items = items.iter().map(|item| self.tree(item)).collect::<Result<Vec<_>, _>>()?;
                items.into_iter().collect::<Option<_>>().map(Value::List)
            }
            Value::Map(entries) if node.origin == Origin::Source => {
                let entries = entries
                    .iter()
                    .map(|(key, value)| Ok(self.tree(key)?.zip(self.tree(value)?)))
                    .collect::<Result<Vec<_>, _>>()?;
                entries.into_iter().collect::<Option<_>>().map(Value::Map)
            }
            value => Some(value.clone()),
        };
        Ok(value.map(|value| Node { value, ..node }))
    }

    pub fn text(&mut self, node: &Node) -> Result<String, Problem> {
        Ok(self.known(node, scalar::text)?.unwrap_or_default())
    }

    /// A single value counts as a list of one.
    pub fn items(&mut self, node: &Node) -> Result<Vec<Node>, Problem> {
        Ok(self.resolve(node)?.map(|node| one_or_many(&node).to_vec()).unwrap_or_default())
    }

    pub fn entries(&mut self, node: &Node) -> Result<Vec<(Node, Node)>, Problem> {
        self.resolve(node)?.map_or(Ok(Vec::new()), |node| node.entries().map(<[_]>::to_vec))
    }

    /// Gives `None` for a blank, or what is left out.
    pub fn fields(&mut self, node: &Node, shape: &Shape) -> Result<Option<Fields>, Problem> {
        self.present(Some(node))?.map(|node| Fields::of(&node, shape)).transpose()
    }

    /// An empty map must be written out, since it selects everything. `expected` says so.
    pub fn labels(&mut self, node: &Node, expected: &str) -> Result<Labels, Problem> {
        if node.is_null() {
            return Err(node.expected(expected));
        }
        let mut labels = Labels::new();
        for (key, value) in self.entries(node)? {
            if let (Some(label), Some(value)) = (self.known(&key, scalar::text)?, self.known(&value, scalar::text)?) {
                check_label(&label, &value).map_err(|cause| key.at.problem(cause))?;
                labels.insert(label, value);
            }
        }
        Ok(labels)
    }

    /// Environment variables.
    pub fn variables(&mut self, node: &Node) -> Result<BTreeMap<String, String>, Problem> {
        self.variables_and_secret_ones(node).map(|(variables, _)| variables)
    }

    /// With the names of those that hold a secret.
    pub fn variables_and_secret_ones(
        &mut self,
        node: &Node,
    ) -> Result<(BTreeMap<String, String>, BTreeSet<String>), Problem> {
        let mut variables = BTreeMap::new();
        let mut secret_ones = BTreeSet::new();
        for (key, value) in self.entries(node)? {
            let (resolved, secret) = self.tracking_secrets(|reader| reader.resolve(&value))?;
            if resolved.as_ref().is_some_and(Node::is_left_out) {
                continue;
            }
            let text = resolved.map(|node| scalar::literal(&node, scalar::text)).transpose()?.unwrap_or_default();
            // Such as a URL with an encoded password, which masking would not know from the password alone.
            self.seen.secrets.extend((secret && text.len() >= SHORTEST_DERIVED).then(|| Secret::Text(text.clone())));
            let Some(name) = self.known(&key, scalar::variable)? else { continue };
            if name.len() + text.len() + 2 > MAX_VARIABLE {
                return Err(value.at.problem(format!(
                    "a variable holds at most {} KiB; put this value in a file",
                    MAX_VARIABLE >> 10
                )));
            }
            secret_ones.extend(secret.then(|| name.clone()));
            if variables.insert(name.clone(), text).is_some() {
                return Err(key.at.problem(format!("the variable {name} is set twice")));
            }
        }
        Ok((variables, secret_ones))
    }

    /// A value of any shape. A blank is null.
    pub fn json(&mut self, node: &Node) -> Result<Json, Problem> {
        Ok(self.tree(node)?.as_ref().map(Node::to_json).unwrap_or_default())
    }
}
