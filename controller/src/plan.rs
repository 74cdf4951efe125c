//! What a front end makes of its sources. Past this point nothing knows which front end it was.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_proto::job;

use crate::feed::Documents;
use crate::names::{FeedName, GroupName, Labels, NodeName, StepName};
use crate::problem::{Location, Problem};

#[derive(Clone)]
pub struct Plan {
    pub groups: Vec<GroupRule>,
    /// Each node takes its steps in this order.
    pub steps: Vec<StepPlan>,
    /// Those that its steps and outputs read.
    pub feeds: BTreeSet<FeedName>,
    /// Drift is mended unasked.
    pub repairs_drift: bool,
    /// The values of its secret parameters.
    pub secrets: Vec<Secret>,
    pub recipe: Arc<dyn Recipe>,
}

#[derive(Clone, Debug)]
pub struct GroupRule {
    pub name: GroupName,
    pub at: Location,
    pub select: Labels,
    pub count: Option<usize>,
    pub optional: bool,
    /// It is a quorum: once it exists, a run adds or removes at most so many members.
    pub grow: Option<usize>,
    /// How long a member may be offline or unhealthy before a spare takes its place.
    pub replace_after: Option<Duration>,
    pub machine: Option<Machine>,
}

/// A group of one that stands for a whole machine. It takes the node of its name, or else a *free* one, which no
/// stack has in a counted group.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    pub name: Option<NodeName>,
    /// No other node will do.
    pub only_by_name: bool,
    /// A free node may lack these labels, but must not have other values for them.
    pub likes: Labels,
}

#[derive(Clone, Debug)]
pub struct StepPlan {
    pub name: StepName,
    /// Positions in [`Plan::groups`].
    pub groups: Vec<usize>,
    /// Earlier steps that must be through on all their nodes first.
    pub waits_for: Vec<usize>,
    /// Those of them whose outputs it reads.
    pub reads_outputs_of: Vec<usize>,
    pub reads_feeds: bool,
    /// Those that its script writes.
    pub outputs: Vec<OutputPlan>,
    /// The name that it had before.
    pub was: Option<StepName>,
    pub rollout: Rollout,
    /// It holds in place of the other while the step is on no node yet.
    pub first_rollout: Option<Rollout>,
    /// It has no nodes, and is a [`Pause`].
    pub is_pause: bool,
}

/// Time that the controller lets pass, unless it already has for the same fingerprint.
#[derive(Clone, Debug, Default)]
pub struct Pause {
    pub fingerprint: String,
    /// When the step is new, and when its fingerprint has changed.
    pub first: Duration,
    pub again: Duration,
    /// The run fails afterwards.
    pub fails: bool,
}

#[derive(Clone, Debug)]
pub struct OutputPlan {
    pub name: String,
    pub secret: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Rollout {
    /// Every change counts as a disruption, and not only a restart, reload or stop.
    pub every_change: bool,
    /// How many of the step's nodes may be unavailable.
    pub batch: Amount,
    /// How many must have come through before the rest start.
    pub canary: Option<Amount>,
    /// How long a node keeps its place in the batch after it is healthy again.
    pub pause: Duration,
    /// How many of its tasks may fail before the run stops.
    pub max_failures: Amount,
    /// First installs wait for a place too.
    pub first: bool,
    /// Places go to the last node first.
    pub backwards: bool,
}

impl Default for Rollout {
    fn default() -> Self {
        Self {
            every_change: false,
            batch: Amount::Percent(25),
            canary: None,
            pause: Duration::ZERO,
            max_failures: Amount::Count(0),
            first: false,
            backwards: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Count(u32),
    Percent(u32),
}

impl Amount {
    /// Rounded down.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(percent) => nodes * percent as usize / 100,
        }
    }
}

/// Text that is shorter than this turns up by chance, so it is not recognised as a secret.
pub const SHORTEST_SECRET: usize = 3;

/// A longer secret is recognised by its lines alone.
pub const LONGEST_SECRET: usize = 64 << 10;

/// Something to mask wherever text is shown.
#[derive(Clone, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Secret {
    Text(String),
    /// A file that was rendered from a secret. Its lines are not secret one by one.
    Rendered(String),
    /// The content of a `source` file, by its digest.
    Blob(String),
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

/// One of a stack's own outputs.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StackOutput {
    pub name: String,
    pub value: serde_json::Value,
    pub secret: bool,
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
    pub package_manager: String,
    pub abilities: Vec<String>,
}

/// Each group's members in index order, by the group's position in the plan.
pub type Members = Vec<Vec<Member>>;

pub type Outputs = BTreeMap<String, String>;

/// A plan's steps, ready to be rendered for some choice of nodes.
pub trait Recipe: Send + Sync {
    /// `ids` has, for each step, what the nodes call it. That stays the same when the step is renamed.
    fn bind(self: Arc<Self>, members: &Members, ids: &[String], feeds: &Documents) -> Box<dyn Render>;
}

pub trait Render: Send {
    /// Takes in a step that is through: each of its nodes in order, with its outputs if the task succeeded there.
    fn learn(&mut self, step: usize, results: &[(&Member, Option<&Outputs>)]);

    /// Renders a step for a node. What reads a step that has not been learnt is left blank.
    fn step(&self, step: usize, node: &Member) -> Result<Rendered, Problem>;

    fn pause(&self, _step: usize) -> Result<Pause, Problem> {
        Ok(Pause::default())
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem>;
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
    /// A condition was left blank, so some of the work may not be there in the end.
    pub uncertain: bool,
    pub undo: String,
    pub drain: String,
    pub confirm: Duration,
    pub reboot: bool,
    /// It may be dropped without `--allow-removal`, though it has `undo` or `once`.
    pub expendable: bool,
    /// What was rendered from secrets.
    pub secrets: Vec<Secret>,
}

impl StepPlan {
    pub fn nodes<'a>(&self, members: &'a Members) -> Vec<&'a Member> {
        nodes_of(&self.groups, members)
    }
}

/// The nodes of some groups in order, each as a member of the first of them that holds it.
pub fn nodes_of<'a>(groups: &[usize], members: &'a Members) -> Vec<&'a Member> {
    let mut seen = std::collections::HashSet::new();
    groups.iter().filter_map(|group| members.get(*group)).flatten().filter(|member| seen.insert(&member.name)).collect()
}

impl Plan {
    /// The plan of a stack that has been destroyed.
    pub fn empty() -> Self {
        Self {
            groups: Vec::new(),
            steps: Vec::new(),
            feeds: BTreeSet::new(),
            repairs_drift: false,
            secrets: Vec::new(),
            recipe: Arc::new(Fixed(Rendered::default())),
        }
    }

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
                grow: None,
                replace_after: None,
                machine: None,
            }],
            steps: vec![StepPlan {
                name: "exec".parse()?,
                groups: vec![0],
                waits_for: Vec::new(),
                reads_outputs_of: Vec::new(),
                reads_feeds: false,
                outputs: Vec::new(),
                was: None,
                first_rollout: None,
                is_pause: false,
                rollout: Rollout { max_failures: Amount::Percent(100), ..Rollout::default() },
            }],
            feeds: BTreeSet::new(),
            repairs_drift: false,
            secrets: Vec::new(),
            recipe: Arc::new(Fixed(Rendered { work: Some(work), timeout, ..Rendered::default() })),
        })
    }
}

/// The same for every node.
#[derive(Clone)]
struct Fixed(Rendered);

impl Recipe for Fixed {
    fn bind(self: Arc<Self>, _: &Members, _: &[String], _: &Documents) -> Box<dyn Render> {
        Box::new(Arc::unwrap_or_clone(self))
    }
}

impl Render for Fixed {
    fn learn(&mut self, _: usize, _: &[(&Member, Option<&Outputs>)]) {}

    fn step(&self, _: usize, _: &Member) -> Result<Rendered, Problem> {
        Ok(self.0.clone())
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem> {
        Ok(Vec::new())
    }
}
