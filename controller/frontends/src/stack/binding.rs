//! Gives a module its parameters.

use std::collections::BTreeMap;

use stoker_model::problem::Problem;
use stoker_plan::yaml::{Node, Origin, Value};
use stoker_redaction::Secret;

use super::module::Module;
use super::params;
use super::params::{Binding, Params};
use super::reader::Reader;

/// The module's parameters, from the step's `with` as `reader` renders it, and from the defaults.
pub fn bind(module: &Module, reader: &mut Reader, with: Option<&Node>) -> Result<Params, Problem> {
    let mut given = BTreeMap::new();
    let mut all_known = true;
    match with.map(|with| reader.resolve(with)).transpose()? {
        Some(None) => all_known = false,
        with => {
            for (key, value) in with.flatten().as_ref().map(Node::entries).transpose()?.unwrap_or_default() {
                let name = key.text().unwrap_or_default();
                module.params.get(name, &key.at).map_err(|problem| {
                    problem.at.problem(format!("in the module {}, {}", module.name, problem.message))
                })?;
                given.insert(
                    name.to_owned(),
                    reader.tracking_secrets(|reader| reader.tree(value)?.as_ref().map(without_left_out).transpose())?,
                );
            }
        }
    }
    let mut bindings = BTreeMap::new();
    let none = Params::new(BTreeMap::new());
    for (name, declaration) in module.params.iter() {
        let (node, tainted) = match (given.remove(name), declaration.default()) {
            (Some((node, tainted)), _) if !node.as_ref().is_some_and(Node::is_left_out) => (node, tainted),
            _ if !all_known => (None, false),
            (_, Some(default)) => (reader.inside(module, &none, None, |reader| reader.tree(default))?, false),
            (_, None) => {
                return Err(module.used_at.problem(format!(
                    "the module {} needs `{name}` in `with`: {}",
                    module.name,
                    declaration.description()
                )));
            }
        };
        let value = node
            .map(|node| declaration.check(&node))
            .transpose()
            .map_err(|problem| module.blame_user(params::about(name, problem)))?;
        if declaration.secret {
            reader.seen.secrets.extend(value.iter().flat_map(crate::input::leaves).map(Secret::Text));
        }
        // A password that was not given need not make its files private.
        let secret = tainted || (declaration.secret && value.as_ref().is_none_or(|value| !value.is_null()));
        bindings.insert(name.clone(), Binding { value, secret, given: false });
    }
    Ok(Params::new(bindings))
}

/// Drops each key and item that the stack file gives by an expression whose value is null. A null inside a value stays.
fn without_left_out(node: &Node) -> Result<Node, Problem> {
    let value = match &node.value {
        Value::List(items) if node.origin == Origin::Source => {
            // An empty list may mean "any", as for a firewall's ports.
            if !items.is_empty() && items.iter().all(Node::is_left_out) {
                return Err(node.at.problem(
                    "every item of this list gives none; if you mean an empty list, write it as one expression",
                ));
            }
            Value::List(
                items.iter().filter(|item| !item.is_left_out()).map(without_left_out).collect::<Result<_, _>>()?,
            )
        }
        Value::Map(entries) if node.origin == Origin::Source => {
            let present = entries.iter().filter(|(_, value)| !value.is_left_out());
            Value::Map(
                present.map(|(key, value)| Ok((key.clone(), without_left_out(value)?))).collect::<Result<_, _>>()?,
            )
        }
        other => other.clone(),
    };
    Ok(Node { value, ..node.clone() })
}
