//! Reads the `outputs` of a step or a module.

use stoker_model::problem::Problem;
use stoker_plan::yaml::{Node, Value};

use super::fields::{Fields, one_or_many};
use super::{keys, scalar};

pub struct Output {
    pub name: String,
    pub secret: bool,
    /// The expression that gives it. `None` if the script writes it.
    pub value: Option<Node>,
}

/// A list of names, or a map from names to expressions or options.
pub fn read(node: &Node) -> Result<Vec<Output>, Problem> {
    let output = |name: &Node, given: Option<&Node>| {
        let name = scalar::literal(name, scalar::key)?;
        match given.filter(|given| !given.is_null()) {
            Some(options @ Node { value: Value::Map(_), .. }) => {
                let options = Fields::of(options, &keys::OUTPUT)?;
                let secret = options.get("secret").map(|node| scalar::literal(node, scalar::boolean)).transpose()?;
                Ok(Output { name, secret: secret.unwrap_or_default(), value: options.get("value").cloned() })
            }
            value => Ok(Output { name, secret: false, value: value.cloned() }),
        }
    };
    match &node.value {
        Value::Map(entries) => entries.iter().map(|(name, given)| output(name, Some(given))).collect(),
        _ => one_or_many(node).iter().map(|name| output(name, None)).collect(),
    }
}
