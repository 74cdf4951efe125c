//! What a front end makes of its sources. Past this point nothing knows which front end it was.

pub mod feed;
mod render;
pub mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::facts::{ALL_FACTS, Facts};
use stoker_model::job::Work;
use stoker_model::names::{FeedName, GroupName, Labels, NodeName, StackName, StepName};
use stoker_model::problem::Location;
use stoker_redaction::Secret;

pub use self::render::{
    Recipe, Rehearsal, RemovalGuard, Render, RenderContext, RenderReply, RenderRequest, RenderTarget, Rendered,
    RenderedTasks, SecretValues, Source, StackFiles, StepResults, Traffic, not_known_yet, stand_in,
};

#[derive(Clone, Deserialize, Serialize)]
pub struct Plan {
    pub groups: Vec<GroupRule>,
    /// Each node takes its steps in this order.
    pub steps: Vec<StepPlan>,
    /// Those that its steps and outputs read.
    pub feeds: BTreeSet<FeedName>,
    /// The outputs of other stacks that it reads, by stack.
    pub stacks: BTreeMap<StackName, BTreeSet<String>>,
    /// Automatic runs repair drift.
    pub repairs_drift: bool,
    /// The values of its secret parameters.
    pub secrets: Vec<Secret>,
    pub has_outputs: bool,
    /// The facts that its templates read, with `address` among them. [`ALL_FACTS`] stands for every one.
    pub facts: BTreeSet<String>,
    pub unmanaged: Vec<Unmanaged>,
    /// Whoever has had the plan compiled fills it in.
    #[serde(skip)]
    pub source: Source,
}

/// A resource that the sources declare and Stoker leaves to others, or a property that has no effect.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Unmanaged {
    pub name: String,
    pub kind: String,
    /// `None` for the whole resource.
    pub property: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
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
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Machine {
    pub name: Option<NodeName>,
    /// No other node will do.
    pub only_by_name: bool,
    /// A free node may lack these labels, but must not have other values for them.
    pub likes: Labels,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StepPlan {
    pub name: StepName,
    /// Positions in [`Plan::groups`].
    pub groups: Vec<usize>,
    /// Earlier steps that must have finished on all their nodes first.
    pub waits_for: Vec<usize>,
    /// Those of them whose outputs it reads.
    pub reads_outputs_of: Vec<usize>,
    /// It reads the results of an earlier step, and so cannot be rendered until that has finished.
    pub reads_steps: bool,
    pub reads_feeds: bool,
    /// Its condition reads nodes, as `when: node.index == 0` does.
    pub picks_nodes: bool,
    /// Those that its script writes.
    pub outputs: Vec<OutputPlan>,
    /// Its script runs on one node, once for this value.
    pub once_per: Option<String>,
    /// The name that it had before.
    pub was: Option<StepName>,
    pub kind: StepKind,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum StepKind {
    /// It has a task on each of its nodes.
    Tasks {
        rollout: Rollout,
        /// The rules for as long as no earlier run has put the step on any node, if those are others.
        install_rollout: Option<Rollout>,
    },
    /// It has no nodes, and renders to a [`Pause`].
    Pause,
}

impl StepKind {
    pub fn tasks(rollout: Rollout) -> Self {
        Self::Tasks { rollout, install_rollout: None }
    }
}

/// Time that the controller lets pass, unless it already has for the same fingerprint.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Pause {
    pub fingerprint: String,
    /// When the step is new, and when its fingerprint has changed.
    pub first: Duration,
    pub again: Duration,
    /// The run fails afterwards.
    pub fails: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct OutputPlan {
    pub name: String,
    pub secret: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Rollout {
    /// Every change counts as a disruption, and not only a restart, reload or stop.
    pub every_change: bool,
    /// How many of the step's nodes may be unavailable.
    pub batch: Amount,
    /// How many must have succeeded before the rest start.
    pub canary: Option<Amount>,
    /// How long a node keeps its slot in the batch after it is healthy again.
    pub pause: Duration,
    /// How many of its tasks may fail before the run stops.
    pub max_failures: Amount,
    /// First installs wait for a slot too.
    pub first: bool,
    pub order: Order,
    pub promotion: Promotion,
}

/// What follows once the canaries have succeeded.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Promotion {
    Automatic,
    /// The step's other nodes get no change until an operator promotes the revision.
    Manual,
}

/// The order in which a step's nodes get their slots, by their indexes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Order {
    Ascending,
    Descending,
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
            order: Order::Ascending,
            promotion: Promotion::Automatic,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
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

/// One of a stack's own outputs.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct StackOutput {
    pub name: String,
    pub value: serde_json::Value,
    pub secret: bool,
    /// A script's output went into it, so it may hold a secret that no template has read.
    #[serde(default)]
    pub from_scripts: bool,
    /// Stacks that keep to the nodes with these labels may read it. `None` is for no stack.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub share: Option<Labels>,
}

/// The outputs that a stack reads from others, by their stacks and their names.
pub type SharedOutputs = BTreeMap<StackName, BTreeMap<String, StackOutput>>;

/// A node as a member of a group. Templates see exactly this.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Member {
    pub name: NodeName,
    pub address: String,
    pub labels: Labels,
    pub facts: Arc<Facts>,
    pub index: u32,
}

/// Each group's members in index order, by the group's position in the plan.
pub type Members = Vec<Vec<Member>>;

impl StepPlan {
    pub fn rollout(&self) -> Rollout {
        match self.kind {
            StepKind::Tasks { rollout, .. } => rollout,
            StepKind::Pause => Rollout::default(),
        }
    }

    pub fn nodes<'a>(&self, members: &'a Members) -> Vec<&'a Member> {
        nodes_of(&self.groups, members)
    }
}

/// The nodes of some groups in order, each as a member of the first of them that holds it.
pub fn nodes_of<'a>(groups: &[usize], members: &'a Members) -> Vec<&'a Member> {
    if let [group] = groups {
        return members.get(*group).into_iter().flatten().collect();
    }
    let mut seen = std::collections::HashSet::new();
    groups.iter().filter_map(|group| members.get(*group)).flatten().filter(|member| seen.insert(&member.name)).collect()
}

impl Plan {
    pub fn secret_values(&self) -> SecretValues {
        match &self.source {
            Source::Files(files) => files.secrets,
            Source::Fixed(_) => SecretValues::Real,
        }
    }

    /// The groups that each take a whole machine for the stack.
    pub fn machine_groups(&self) -> impl Iterator<Item = &GroupRule> {
        self.groups.iter().filter(|rule| rule.machine.is_some() && rule.count.is_some())
    }

    pub fn reads_fact(&self, name: &str) -> bool {
        self.facts.contains(name) || self.facts.contains(ALL_FACTS)
    }

    /// Whether one of the step's groups has `grow`.
    pub fn is_quorum(&self, step: &StepPlan) -> bool {
        step.groups.iter().any(|group| self.groups[*group].grow.is_some())
    }

    /// Whether none of the step's groups has a `count` or `grow`, so that no member is one that the others cannot do without.
    pub fn is_elastic(&self, step: &StepPlan) -> bool {
        step.groups.iter().map(|group| &self.groups[*group]).all(|rule| rule.grow.is_none() && rule.count.is_none())
    }

    /// Has every group that needs a member take the only node, whatever its labels. An optional group still selects.
    pub fn fit_to_one_machine(&mut self) {
        for group in self.groups.iter_mut().filter(|group| group.machine.is_none()) {
            if !group.optional {
                group.select.clear();
            }
            // Groups with a count would not share the node.
            group.count = group.count.filter(|count| *count == 0);
            group.replace_after = None;
        }
    }

    /// The plan of a stack that has been destroyed.
    pub fn empty() -> Self {
        Self {
            groups: Vec::new(),
            steps: Vec::new(),
            feeds: BTreeSet::new(),
            stacks: BTreeMap::new(),
            repairs_drift: false,
            secrets: Vec::new(),
            has_outputs: false,
            facts: BTreeSet::new(),
            unmanaged: Vec::new(),
            source: Source::default(),
        }
    }

    /// The plan of `controller exec`: one command on every node that `select` picks.
    pub fn command(select: Labels, arguments: Vec<String>, timeout: Duration, max_failures: Amount) -> Self {
        let work = Work::Command(arguments);
        Self {
            groups: vec![GroupRule {
                name: GroupName::derive("selected"),
                at: Location::new("exec", 0),
                select,
                count: None,
                optional: false,
                grow: None,
                replace_after: None,
                machine: None,
            }],
            steps: vec![StepPlan {
                name: StepName::derive("exec"),
                groups: vec![0],
                waits_for: Vec::new(),
                reads_outputs_of: Vec::new(),
                reads_steps: false,
                reads_feeds: false,
                picks_nodes: false,
                outputs: Vec::new(),
                once_per: None,
                was: None,
                kind: StepKind::tasks(Rollout { max_failures, ..Rollout::default() }),
            }],
            source: Source::Fixed(Arc::new(Rendered { work: Some(work), timeout, ..Rendered::default() })),
            ..Self::empty()
        }
    }
}
