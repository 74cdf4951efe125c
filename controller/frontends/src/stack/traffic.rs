//! Reads a step's `traffic`. The step and its module may each give some of the keys, and the step's come first.

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::problem::{Location, Problem};
use stoker_plan::Traffic;
use stoker_plan::yaml::Node;

use super::fields::one_or_many;
use super::reader::Reader;
use super::{keys, scalar, scripts};

const TIMEOUT: Duration = Duration::from_secs(30);

/// The keys that one `traffic` gives.
#[derive(Default)]
pub struct Given {
    at: Location,
    /// Their positions.
    steps: Option<BTreeSet<usize>>,
    drain: Option<String>,
    resume: Option<String>,
    timeout: Option<Duration>,
}

/// Gives `None` for `traffic: null`.
pub fn read(reader: &mut Reader, node: &Node) -> Result<Option<Given>, Problem> {
    let fields = if node.is_null() { None } else { reader.fields(node, &keys::TRAFFIC)? };
    let Some(fields) = fields else { return Ok(None) };
    Ok(Some(Given {
        at: node.at.clone(),
        steps: fields.get("for").map(|node| steps(reader, node)).transpose()?,
        drain: fields.get("drain").map(|node| scripts::inline(reader, node)).transpose()?,
        resume: fields.get("resume").map(|node| scripts::inline(reader, node)).transpose()?,
        timeout: reader.field(&fields, "timeout", scalar::positive_duration)?,
    }))
}

fn steps(reader: &Reader, node: &Node) -> Result<BTreeSet<usize>, Problem> {
    let mut steps = BTreeSet::new();
    for node in one_or_many(node) {
        let name = node.text().ok_or_else(|| node.expected("a step's name"))?;
        let named = reader.names.outline.steps_named(reader.names.module_step, name);
        steps.extend(named.map_err(|message| node.at.problem(message))?);
        if steps.contains(&reader.names.position) {
            return Err(node.at.problem("a step cannot balance itself"));
        }
    }
    Ok(steps)
}

/// Call it when the rest of the step has been read, since `for` defaults to the steps that it reads. A module's
/// `traffic` has no effect if there are none, as when its backends are fixed addresses.
pub fn combine(own: Option<Given>, of_module: Option<Given>, reader: &Reader) -> Result<Option<Traffic>, Problem> {
    let is_own = own.is_some();
    let (given, defaults) = match (own, of_module) {
        (Some(own), of_module) => (own, of_module.unwrap_or_default()),
        (None, Some(of_module)) => (of_module, Given::default()),
        (None, None) => return Ok(None),
    };
    let needs = |key: &str| given.at.problem(format!("`traffic` needs `{key}`"));
    let drain = given.drain.or(defaults.drain).ok_or_else(|| needs("drain"))?;
    let resume = given.resume.or(defaults.resume).ok_or_else(|| needs("resume"))?;
    let steps = given.steps.or(defaults.steps).unwrap_or_else(|| reader.seen.steps.clone());
    if steps.is_empty() {
        return if is_own { Err(needs("for")) } else { Ok(None) };
    }
    let steps = steps.into_iter().map(|position| reader.id(position).to_owned()).collect();
    Ok(Some(Traffic { steps, drain, resume, timeout: given.timeout.or(defaults.timeout).unwrap_or(TIMEOUT) }))
}
