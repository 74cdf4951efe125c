//! Reads a stack's [`Outline`]: its groups, and the names, nodes and outputs of its steps.
//!
//! A step with `each`, or whose module has steps, becomes several steps here.

use std::sync::Arc;

use stoker_model::names::{StackName, StepName};
use stoker_model::problem::Problem;
use stoker_plan::GroupRule;
use stoker_plan::yaml::Node;

use super::fields::{Fields, one_or_many};
use super::module::Module;
use super::nesting::{self, Conditions};
use super::node_value::OwnNode;
use super::outline::{Entry, Outline, StepOutline};
use super::params::Params;
use super::reader::{Item, Reader};
use super::scope::{self, Scope};
use super::template::Templates;
use super::{each, jinja, keys, outputs, scalar, vars};

/// How deep modules may use modules. It ends a module that uses itself.
const MAX_NESTING: usize = 8;
const MAX_STEPS: usize = 10_000;

pub fn read(top: &Fields, name: StackName, templates: &Templates, params: &Params) -> Result<Outline, Problem> {
    // A group's rule can read parameters, and nothing that depends on groups.
    let mut outline = Outline {
        name,
        vars: vars::read(top)?,
        whitespace: jinja::read(top)?,
        groups: Vec::new(),
        steps: Vec::new(),
        families: Vec::new(),
    };
    let scope = Scope::stand_in(&outline);
    let mut reader = Reader::new(templates, &outline, params, &scope, 0, OwnNode::new(None, &scope));
    let groups = top.required("groups")?.entries()?.iter().map(|(key, node)| group(&mut reader, key, node));
    outline.groups = groups.collect::<Result<_, _>>()?;

    let mut steps = Steps { templates, params, outline };
    for (key, node) in top.required("steps")?.entries()? {
        let fields = Fields { at: key.at.clone(), ..Fields::of(node, &keys::STEP)? };
        let groups = one_or_many(fields.required("nodes")?).iter().map(|node| steps.outline.group(node));
        let groups = groups.collect::<Result<Vec<_>, _>>()?;
        if groups.is_empty() {
            return Err(fields.required("nodes")?.expected("a group's name, or a list of at least one"));
        }
        steps.add(key, fields, &Nest { groups: &groups, parents: Vec::new(), was: None })?;
    }
    let mut outline = steps.outline;
    for position in 0..outline.steps.len() {
        outline.steps[position].needs = needs(&outline, position)?;
    }
    Ok(outline)
}

fn needs(outline: &Outline, position: usize) -> Result<Vec<usize>, Problem> {
    let step = &outline.steps[position];
    let mut needs = Vec::new();
    let mut within = None;
    for entry in step.parents.iter().map(|parent| &**parent).chain([&step.entry]) {
        for need in entry.fields.get("needs").map(one_or_many).unwrap_or_default() {
            let name = need.text().ok_or_else(|| need.expected("a step's name"))?;
            needs.extend(outline.steps_above(within, name, position).map_err(|message| need.at.problem(message))?);
        }
        within = Some(&*entry.name);
    }
    Ok(needs)
}

/// Where a step is written: in the stack, or in a module that other steps use.
struct Nest<'a> {
    groups: &'a [usize],
    parents: Vec<Arc<Entry>>,
    /// The last parent's former name, if it has been renamed.
    was: Option<StepName>,
}

/// The outline, as its steps are added.
struct Steps<'a> {
    templates: &'a Templates,
    params: &'a Params,
    outline: Outline,
}

impl Steps<'_> {
    fn add(&mut self, key: &Node, fields: Fields, nest: &Nest) -> Result<(), Problem> {
        let parent = nest.parents.last();
        let join = |outer: Option<&StepName>, inner: &StepName| outer.map_or(inner.clone(), |outer| outer.join(inner));
        let own: StepName = scalar::name(key)?;
        let own_was: Option<StepName> = fields.get("was").map(scalar::name).transpose()?;
        let name = join(parent.map(|parent| &parent.name), &own);
        let outer_was = nest.was.as_ref().or(parent.map(|parent| &parent.name));
        let was = (own_was.is_some() || nest.was.is_some()).then(|| join(outer_was, own_was.as_ref().unwrap_or(&own)));

        let folder = parent.and_then(|parent| parent.module.as_ref()).map_or("", |module| &module.folder);
        let module = Module::used_by(&fields, folder, &*self.templates.sources)?.map(Arc::new);
        let fields = Arc::new(fields);
        let Some(node) = fields.get("each") else {
            return self.add_entry(Entry { name, fields: fields.clone(), module, item: None }, was, nest);
        };
        self.outline.families.push(name.clone());
        for (item_name, item) in self.items(node, nest)? {
            let entry =
                Entry { name: name.join(&item_name), fields: fields.clone(), module: module.clone(), item: Some(item) };
            self.add_entry(entry, was.as_ref().map(|was| was.join(&item_name)), nest)?;
        }
        Ok(())
    }

    /// The items of a step's `each`, with their names. While a parameter is not set, one unknown item stands for them.
    fn items(&self, node: &Node, nest: &Nest) -> Result<Vec<(StepName, Item)>, Problem> {
        let scope = Scope::stand_in(&self.outline);
        let position = self.outline.steps.len();
        let mut reader = Reader::new(
            self.templates,
            &self.outline,
            self.params,
            &scope,
            position,
            OwnNode::new(Some(scope::stand_in_node()), &scope),
        );
        let read = &mut |reader: &mut Reader, _: &_| each::items(reader, node);
        let items = match nesting::enter(&mut reader, &nest.parents, Conditions::Ignored, Vec::new(), read)? {
            Some(items) => items,
            None if self.params.iter().any(|(_, param)| param.value.is_none()) => {
                return Ok(vec![(StepName::derive("item"), Item::unknown())]);
            }
            None => {
                return Err(node
                    .at
                    .problem("a step's `each` can read only `params`; put `each` on its files or services"));
            }
        };
        let mut names = std::collections::HashSet::new();
        let named = |item: Item| match item.name.as_deref() {
            _ if item.is_secret => Err(node.at.problem("the items name steps, so they cannot be secret")),
            None => {
                Err(node.at.problem("the items name steps, so each must be text, a number, or a map with a `name`"))
            }
            Some(name) if !names.insert(name.to_owned()) => Err(node.at.problem(format!("`each` has {name:?} twice"))),
            Some(name) => Ok((StepName::derive(name), item)),
        };
        items.into_iter().map(named).collect()
    }

    fn add_entry(&mut self, entry: Entry, was: Option<StepName>, nest: &Nest) -> Result<(), Problem> {
        let at = &entry.fields.at;
        if let Some(module) = entry.module.clone().filter(|module| module.fields.get("steps").is_some()) {
            if nest.parents.len() == MAX_NESTING {
                return Err(
                    at.problem(format!("modules use modules more than {MAX_NESTING} deep; does one use itself?"))
                );
            }
            return self.add_steps_of(&module, entry, was, nest).map_err(|problem| module.blame_user(problem));
        }
        if self.outline.steps.len() == MAX_STEPS {
            return Err(at.problem(format!("a stack has at most {MAX_STEPS} steps")));
        }
        if let Some(was) = &was
            && let Some(other) = self.outline.steps.iter().find(|other| other.was.as_ref() == Some(was))
        {
            let at = entry.fields.get("was").map_or(at, |node| &node.at);
            return Err(
                at.problem(format!("the step `{}` was `{was}` too; only one can carry its history", other.name))
            );
        }
        let parts = entry.module.as_ref().map_or(&*entry.fields, |module| &module.fields);
        self.outline.steps.push(StepOutline {
            name: entry.name.clone(),
            outputs: parts.get("outputs").map(outputs::read).transpose()?.unwrap_or_default(),
            entry,
            parents: nest.parents.clone(),
            aliases: Vec::new(),
            groups: nest.groups.into(),
            was,
            needs: Vec::new(),
        });
        Ok(())
    }

    fn add_steps_of(
        &mut self,
        module: &Module,
        entry: Entry,
        was: Option<StepName>,
        nest: &Nest,
    ) -> Result<(), Problem> {
        let why = "is for one step, and this module has several; put it in a step of its own";
        entry.fields.refuse(&["check", "confirm", "reboot", "traffic"], why)?;
        let name = entry.name.clone();
        let parents = nest.parents.iter().cloned().chain([Arc::new(entry)]).collect();
        let inner = Nest { groups: nest.groups, parents, was };
        let first = self.outline.steps.len();
        for (key, node) in module.fields.required("steps")?.entries()? {
            self.add(key, Fields { at: key.at.clone(), ..Fields::of(node, &keys::MODULE_STEP)? }, &inner)?;
        }
        if let Some(last) = self.outline.steps[first..].last_mut() {
            last.aliases.push(name.clone());
        }
        self.outline.families.push(name);
        Ok(())
    }
}

fn group(reader: &mut Reader, key: &Node, node: &Node) -> Result<GroupRule, Problem> {
    let fields = Fields { at: key.at.clone(), ..Fields::of(node, &keys::GROUP)? };
    let select = reader.labels(fields.required("select")?, "labels, or `{}` for every node")?;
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
    if reader.seen.feeds.is_empty() && reader.seen.stacks.is_empty() {
        Ok(rule)
    } else {
        Err(key.at.problem("a group can read only `params`"))
    }
}
