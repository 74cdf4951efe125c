//! The names that a stack declares, which must be known before any step can be read.

use stoker_model::names::{self, Labels, StackName, StepName};
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::GroupRule;
use stoker_plan::yaml::{Node, Value};

use super::fields::Fields;
use super::keys;
use super::module::Module;
use super::params::Params;
use super::reader::Reader;
use super::scalar;
use super::scope::Scope;
use super::template::Templates;

pub struct Outline {
    pub name: StackName,
    pub groups: Vec<GroupRule>,
    pub steps: Vec<StepOutline>,
}

pub struct StepOutline {
    pub name: StepName,
    pub groups: Vec<usize>,
    pub outputs: Vec<Output>,
    pub module: Option<Module>,
    pub was: Option<StepName>,
    pub fields: Fields,
}

pub struct Output {
    pub name: String,
    pub secret: bool,
    /// The expression that gives it. `None` if the script writes it.
    pub value: Option<Node>,
}

impl Outline {
    pub fn read(top: &Fields, name: StackName, templates: &Templates, params: &Params) -> Result<Self, Problem> {
        // A group's rule can read parameters, and nothing that depends on groups.
        let mut outline = Self { name, groups: Vec::new(), steps: Vec::new() };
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
                .map(outputs)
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

    fn group(&self, node: &Node) -> Result<usize, Problem> {
        let name = node.text().ok_or_else(|| node.expected("a group's name"))?;
        let unknown = || {
            format!(
                "there is no group {}{}",
                node.describe(),
                suggestion(name, self.groups.iter().map(|group| &*group.name))
            )
        };
        self.groups.iter().position(|group| *group.name == *name).ok_or_else(|| node.at.problem(unknown()))
    }

    /// The position of a step above the one at `from`. An error is a message.
    pub fn step_above(&self, name: &str, from: usize) -> Result<usize, String> {
        match self.steps.iter().position(|step| *step.name == *name) {
            Some(position) if position < from => Ok(position),
            Some(position) if position == from => Err(format!("the step `{name}` cannot wait for itself")),
            Some(_) => Err(format!("the step `{name}` comes later; a step can only need or read the steps above it")),
            None => Err(format!(
                "there is no step `{name}`{}",
                if from == 0 {
                    " above this one".into()
                } else {
                    suggestion(name, self.steps[..from].iter().map(|step| &*step.name))
                }
            )),
        }
    }
}

/// A list's items, or a single value as a list of one.
pub fn one_or_many(node: &Node) -> &[Node] {
    match &node.value {
        Value::List(items) => items,
        _ if node.is_null() => &[],
        _ => std::slice::from_ref(node),
    }
}

/// A list of names, or a map from names to expressions or options.
pub fn outputs(node: &Node) -> Result<Vec<Output>, Problem> {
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
