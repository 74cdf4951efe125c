//! Reads a stack's [`Outline`]: its groups, and the names, nodes and outputs of its steps.

use stoker_model::names::{self, Labels, StackName};
use stoker_model::problem::Problem;
use stoker_plan::GroupRule;
use stoker_plan::yaml::Node;

use super::fields::{Fields, one_or_many};
use super::module::Module;
use super::outline::{Outline, StepOutline};
use super::params::Params;
use super::reader::Reader;
use super::scope::Scope;
use super::template::Templates;
use super::{keys, outputs, scalar};

pub fn read(top: &Fields, name: StackName, templates: &Templates, params: &Params) -> Result<Outline, Problem> {
    // A group's rule can read parameters, and nothing that depends on groups.
    let mut outline = Outline { name, groups: Vec::new(), steps: Vec::new() };
    let scope = Scope::stand_in(&outline);
    let mut reader = Reader::new(templates, &outline, params, &scope, 0, None);
    let groups = top.required("groups")?.entries()?.iter().map(|(key, node)| group(&mut reader, key, node));
    outline.groups = groups.collect::<Result<_, _>>()?;

    for (key, node) in top.required("steps")?.entries()? {
        let fields = Fields { at: key.at.clone(), ..Fields::of(node, &keys::STEP)? };
        let groups = one_or_many(fields.required("nodes")?)
            .iter()
            .map(|node| outline.group(node))
            .collect::<Result<Vec<_>, _>>()?;
        if groups.is_empty() {
            return Err(fields.required("nodes")?.expected("a group's name, or a list of at least one"));
        }
        let module = Module::used_by(&fields, &*templates.sources)?;
        let outputs = module
            .as_ref()
            .map_or(&fields, |module| &module.fields)
            .get("outputs")
            .map(outputs::read)
            .transpose()?
            .unwrap_or_default();
        let was = fields.get("was").map(|node| scalar::name(node).map(|was| (was, node))).transpose()?;
        if let Some((was, node)) = &was
            && let Some(other) = outline.steps.iter().find(|other| other.was.as_ref() == Some(was))
        {
            return Err(node
                .at
                .problem(format!("the step `{}` was `{was}` too; only one can carry its history", other.name)));
        }
        outline.steps.push(StepOutline {
            name: scalar::name(key)?,
            groups,
            outputs,
            module,
            was: was.map(|(was, _)| was),
            fields,
        });
    }
    Ok(outline)
}

fn group(reader: &mut Reader, key: &Node, node: &Node) -> Result<GroupRule, Problem> {
    let fields = Fields { at: key.at.clone(), ..Fields::of(node, &keys::GROUP)? };
    // Said outright, because forgetting the labels would deploy to every node.
    let selector = fields.required("select")?;
    if selector.is_null() {
        return Err(selector.expected("labels, or `{}` for every node"));
    }
    let mut select = Labels::new();
    for (key, value) in reader.entries(selector)? {
        if let (Some(label), Some(value)) = (reader.known(&key, scalar::text)?, reader.known(&value, scalar::text)?) {
            names::check_label(&label, &value).map_err(|cause| key.at.problem(cause))?;
            select.insert(label, value);
        }
    }
    if fields.get("count").is_none() {
        fields.refuse(&["replace_after"], "needs a `count`, since a group without one has no spares")?;
    }
    let at_least_one = |text: &str| scalar::count(text).ok().filter(|count| *count > 0).ok_or("a number above zero");
    let rule = GroupRule {
        grow: reader.field(&fields, "grow", at_least_one)?.map(|grow| grow as usize),
        replace_after: reader.field(&fields, "replace_after", scalar::positive_duration)?,
        machine: None,
        name: scalar::name(key)?,
        at: key.at.clone(),
        select,
        count: reader.field(&fields, "count", scalar::count)?.map(|count| count as usize),
        optional: reader.field(&fields, "optional", scalar::boolean)?.unwrap_or_default(),
    };
    if reader.seen.feeds.is_empty() { Ok(rule) } else { Err(key.at.problem("a group can read only `params`")) }
}
