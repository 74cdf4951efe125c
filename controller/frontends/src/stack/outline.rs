//! The names that a stack declares, which must be known before any step can be read.

use std::collections::BTreeSet;
use std::sync::Arc;

use stoker_model::names::{StackName, StepName};
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::GroupRule;
use stoker_plan::yaml::Node;

use super::fields::Fields;
use super::module::Module;
use super::outputs::Output;
use super::reader::Item;
use super::template::Whitespace;

pub struct Outline {
    pub name: StackName,
    pub vars: Vec<(String, Node)>,
    pub whitespace: Whitespace,
    pub groups: Vec<GroupRule>,
    pub steps: Vec<StepOutline>,
    /// The names of the entries that stand for several steps, by their `each` or by their module. Each of those steps
    /// has such a name, a slash, and a name of its own.
    pub families: Vec<StepName>,
}

/// A step as it is written in a stack or in a module, for one item of its `each`.
pub struct Entry {
    pub name: StepName,
    pub fields: Arc<Fields>,
    pub module: Option<Arc<Module>>,
    pub item: Option<Item>,
}

pub struct StepOutline {
    pub name: StepName,
    pub entry: Entry,
    /// The entries whose modules it is a step of, the outermost first.
    pub parents: Vec<Arc<Entry>>,
    /// The names of the parents whose last step it is. Reading one of those reads this step.
    pub aliases: Vec<StepName>,
    pub groups: Vec<usize>,
    pub outputs: Vec<Output>,
    pub was: Option<StepName>,
    /// The positions of the steps in its `needs`, and in those of its parents.
    pub needs: Vec<usize>,
}

impl StepOutline {
    /// Where the step's parts are written: in its module, if it has one.
    pub fn parts(&self) -> &Fields {
        self.entry.module.as_ref().map_or(&*self.entry.fields, |module| &module.fields)
    }

    pub fn has_once_per(&self) -> bool {
        self.parts().get("once_per").is_some()
    }
}

/// What a step is called inside the module that `module_step` uses. `None` if it is not inside.
pub fn local_name<'a>(module_step: Option<&str>, name: &'a str) -> Option<&'a str> {
    module_step.map_or(Some(name), |outer| name.strip_prefix(outer)?.strip_prefix('/'))
}

impl Outline {
    pub fn group(&self, node: &Node) -> Result<usize, Problem> {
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

    // In the methods below, `within` is the step whose module gives the name, if a module does. An error is a message.

    pub fn has_step(&self, within: Option<&str>, name: &str) -> bool {
        let mut names = self.steps.iter().map(|step| &step.name).chain(&self.families);
        names.any(|full| local_name(within, full) == Some(name))
    }

    /// The positions of all the steps that the name stands for.
    pub fn steps_named(&self, within: Option<&str>, name: &str) -> Result<Vec<usize>, String> {
        if !self.has_step(within, name) {
            return Err(format!(
                "there is no step `{name}`{}",
                suggestion(name, self.names_above(within, self.steps.len()))
            ));
        }
        let is_meant = |local: &str| local == name || local_name(Some(name), local).is_some();
        Ok((0..self.steps.len())
            .filter(|position| local_name(within, &self.steps[*position].name).is_some_and(is_meant))
            .collect())
    }

    /// As [`Self::steps_named`], for steps that must be above the one at `from`.
    pub fn steps_above(&self, within: Option<&str>, name: &str, from: usize) -> Result<Vec<usize>, String> {
        let positions = self.steps_named(within, name).map_err(|_| match self.names_above(within, from) {
            names if names.is_empty() => format!("there is no step `{name}` above this one"),
            names => format!("there is no step `{name}`{}", suggestion(name, names)),
        })?;
        match positions.last() {
            Some(_) if positions.contains(&from) => Err(format!("the step `{name}` cannot wait for itself")),
            Some(last) if *last > from => {
                Err(format!("the step `{name}` comes later; a step can only need or read the steps above it"))
            }
            _ => Ok(positions),
        }
    }

    /// The position of the step that a template reads by the name.
    pub fn step_to_read(&self, within: Option<&str>, name: &str, from: usize) -> Result<usize, String> {
        let answers_to_it = |position: &usize| {
            let step = &self.steps[*position];
            step.aliases.iter().chain([&step.name]).any(|full| local_name(within, full) == Some(name))
        };
        let found = self.steps_above(within, name, from)?.into_iter().find(answers_to_it);
        found.ok_or(format!("`{name}` is one step for each of its items; read one of them, as in steps['{name}/ITEM']"))
    }

    /// The steps whose changes on a node apply this one again. A `once_per` step leaves no trace on a node, so the steps
    /// that it needs count in its place.
    pub fn needs_on_node(&self, step: &StepOutline) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let mut next = step.needs.clone();
        while let Some(need) = next.pop() {
            if found.insert(need) && self.steps[need].has_once_per() {
                next.extend(&self.steps[need].needs);
            }
        }
        found.retain(|need| !self.steps[*need].has_once_per());
        found
    }

    pub fn names_above(&self, within: Option<&str>, from: usize) -> Vec<&str> {
        let names = self.steps[..from].iter().flat_map(|step| step.aliases.iter().chain([&step.name]));
        names.filter_map(|name| local_name(within, name)).collect()
    }
}
