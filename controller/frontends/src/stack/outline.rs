//! The names that a stack declares, which must be known before any step can be read.

use stoker_model::names::{StackName, StepName};
use stoker_model::problem::{Problem, suggestion};
use stoker_plan::GroupRule;
use stoker_plan::yaml::Node;

use super::fields::Fields;
use super::module::Module;
use super::outputs::Output;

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
