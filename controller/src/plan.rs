//! What a front end makes of its sources. Past this point nothing knows which front end it was.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_proto::job;

use crate::names::{GroupName, Labels, NodeName, StepName};
use crate::problem::{Location, Problem};

#[derive(Clone)]
pub struct Plan {
    pub groups: Vec<GroupRule>,
    /// Each node takes its steps in this order.
    pub steps: Vec<StepPlan>,
    pub recipe: Arc<dyn Recipe>,
}

#[derive(Clone, Debug)]
pub struct GroupRule {
    pub name: GroupName,
    pub at: Location,
    pub select: Labels,
    pub count: Option<usize>,
    pub optional: bool,
}

#[derive(Clone, Debug)]
pub struct StepPlan {
    pub name: StepName,
    /// Positions in [`Plan::groups`].
    pub groups: Vec<usize>,
    /// Earlier steps that must be through on all their nodes first.
    pub waits_for: Vec<usize>,
    /// How many of its tasks may fail before the run stops.
    pub max_failures: usize,
}

/// A node as a member of a group. Templates see exactly this.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Member {
    pub name: NodeName,
    pub address: String,
    pub labels: Labels,
    pub facts: Facts,
    pub index: u32,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Facts {
    pub addresses: Vec<String>,
    pub hostname: String,
    pub os: String,
    pub os_version: String,
    pub architecture: String,
    pub cpus: u32,
    pub memory: u64,
    pub boot_id: String,
    pub agent_version: String,
}

/// Each group's members in index order, by the group's position in the plan.
pub type Members = Vec<Vec<Member>>;

pub type Outputs = BTreeMap<String, String>;

/// A plan's steps, ready to be rendered for some choice of nodes.
pub trait Recipe: Send + Sync {
    fn bind(self: Arc<Self>, members: &Members) -> Box<dyn Render>;
}

pub trait Render: Send {
    /// Takes in a step that is through: each of its nodes in order, with its outputs if the task succeeded there.
    fn learn(&mut self, step: usize, results: &[(&Member, Option<&Outputs>)]);

    /// Renders a step for a node. What reads a step that has not been learnt is left blank.
    fn step(&self, step: usize, node: &Member) -> Result<Rendered, Problem>;

    fn outputs(&self) -> Result<serde_json::Map<String, serde_json::Value>, Problem>;
}

#[derive(Clone, Debug, Default)]
pub struct Rendered {
    /// `None` if the step's condition is false on this node.
    pub work: Option<job::Work>,
    /// Something was left blank.
    pub incomplete: bool,
    pub timeout: Duration,
    pub settle: Duration,
    pub retries: u32,
}

impl StepPlan {
    /// The step's nodes in order, each as a member of the first of its groups that holds it.
    pub fn nodes<'a>(&self, members: &'a Members) -> Vec<&'a Member> {
        let mut seen = std::collections::HashSet::new();
        self.groups
            .iter()
            .filter_map(|group| members.get(*group))
            .flatten()
            .filter(|member| seen.insert(&member.name))
            .collect()
    }
}

impl Plan {
    /// The plan of `controller exec`: one command on every node that `select` picks.
    pub fn command(select: Labels, arguments: Vec<String>, timeout: Duration) -> Result<Self, crate::names::BadName> {
        let work = job::Work::Command(stoker_proto::Command { arguments });
        Ok(Self {
            groups: vec![GroupRule {
                name: "selected".parse()?,
                at: Location::new("exec", 0),
                select,
                count: None,
                optional: false,
            }],
            steps: vec![StepPlan {
                name: "exec".parse()?,
                groups: vec![0],
                waits_for: Vec::new(),
                max_failures: usize::MAX,
            }],
            recipe: Arc::new(Fixed(Rendered { work: Some(work), timeout, ..Rendered::default() })),
        })
    }
}

/// The same for every node.
#[derive(Clone)]
struct Fixed(Rendered);

impl Recipe for Fixed {
    fn bind(self: Arc<Self>, _: &Members) -> Box<dyn Render> {
        Box::new(Arc::unwrap_or_clone(self))
    }
}

impl Render for Fixed {
    fn learn(&mut self, _: usize, _: &[(&Member, Option<&Outputs>)]) {}

    fn step(&self, _: usize, _: &Member) -> Result<Rendered, Problem> {
        Ok(self.0.clone())
    }

    fn outputs(&self) -> Result<serde_json::Map<String, serde_json::Value>, Problem> {
        Ok(serde_json::Map::new())
    }
}
