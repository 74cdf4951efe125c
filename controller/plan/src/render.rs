//! Rendering a plan's steps for its nodes: what a front end implements, and the requests and replies that carry the
//! work to a worker process. The scheduler only makes requests, and never runs a template.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::bundle::Bundle;
use stoker_model::facts::Facts;
use stoker_model::job::{Disclosure, Prerequisite, Work};
use stoker_model::names::{NodeName, StackName};
use stoker_model::problem::Problem;
use stoker_model::protocol::Outputs;
use stoker_redaction::{Secret, SecretSet};

use super::{Member, Members, Pause, SharedOutputs, StackOutput};
use crate::feed::Documents;

/// A plan's steps, ready to be rendered for some choice of nodes.
pub trait Recipe: Send + Sync {
    fn bind(self: Arc<Self>, context: &RenderContext) -> Box<dyn Render>;
}

pub trait Render: Send {
    /// Takes in a step that has finished: each of its nodes in order, with its outputs if the task succeeded there.
    fn learn(&mut self, step: usize, results: &[(&Member, Option<&Outputs>)]);

    /// Renders a step for a node. What reads a step that has not been learnt is left blank.
    fn step(&self, step: usize, node: &Member) -> Result<Rendered, Problem>;

    /// Whether the step's condition is known to be true for a node, which need not be a member.
    fn applies(&self, _step: usize, _node: &Member) -> bool {
        true
    }

    fn pause(&self, _step: usize) -> Result<Pause, Problem> {
        Ok(Pause::default())
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem>;
}

/// A step, rendered for one node.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Rendered {
    /// `None` if the step's condition is false on this node.
    pub work: Option<Work>,
    /// A digest of the work, once it is in [`RenderedTasks`]. It is empty if there is none.
    pub work_digest: String,
    /// Nothing of the node was read, so every other node would get the same.
    pub is_same_for_all: bool,
    /// Something was left blank.
    pub incomplete: bool,
    pub timeout: Duration,
    pub settle: Duration,
    pub retries: u32,
    /// A condition was left blank, so some of the work may not be there in the end.
    pub uncertain: bool,
    pub undo: String,
    pub drain: String,
    pub traffic: Option<Traffic>,
    pub confirm: Duration,
    pub reboot: bool,
    pub removal_guard: RemovalGuard,
    /// The secrets that it reads, and what was rendered from them.
    pub secrets: Vec<Secret>,
    pub disclosure: Disclosure,
    pub prerequisites: Vec<Prerequisite>,
    /// It reads a secret, and the results of other steps. Any secret of the stack may have come through those.
    pub reads_secret_results: bool,
    /// The condition is false here, but would be true for this member, which has left the group.
    pub meant_for: Option<String>,
}

/// Makes a step a *balancer*: its nodes take the members of other steps out of traffic while those are disrupted.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Traffic {
    /// What the nodes call those steps.
    pub steps: Vec<String>,
    pub drain: String,
    pub resume: String,
    /// For each run of a script.
    pub timeout: Duration,
}

/// Whether dropping a step that has `undo` or `once` needs `--allow-removal`.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum RemovalGuard {
    #[default]
    Guarded,
    /// The front end has written those scripts itself, and knows that they destroy no data.
    Unguarded,
}

impl Rendered {
    /// Keeps only what a rehearsal needs, as [`stoker_model::step::Step::leave_blank`] does.
    pub fn leave_blank(&mut self) {
        if let Some(Work::Apply(step)) = &mut self.work {
            step.leave_blank();
            self.incomplete = true;
        }
    }
}

/// What a plan's steps are rendered from.
#[derive(Clone)]
pub enum Source {
    /// It has no templates, and is the same for every node.
    Fixed(Arc<Rendered>),
    Files(Arc<StackFiles>),
}

impl Default for Source {
    fn default() -> Self {
        Self::Fixed(Arc::default())
    }
}

/// A stack's files and parameters, from which a worker compiles it.
#[derive(Deserialize, PartialEq, Serialize)]
pub struct StackFiles {
    pub name: StackName,
    pub bundle: Bundle,
    pub params: serde_json::Map<String, serde_json::Value>,
    pub secrets: SecretValues,
}

/// What a stack is rendered with in the place of its secrets.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum SecretValues {
    #[default]
    Real,
    /// Values from [`stand_in`]. They need not meet a parameter's constraints.
    StandIns,
}

/// Stands in for an output of a step or of another stack.
pub fn not_known_yet(owner: &str, output: &str) -> String {
    format!("(not known yet: {owner}.{output})")
}

/// Has the lists and keys of a secret value, and nothing else of it.
pub fn stand_in(secret: &serde_json::Value) -> serde_json::Value {
    use serde_json::Value as Json;
    match secret {
        Json::Null => Json::Null,
        Json::Bool(_) => false.into(),
        Json::Number(_) => 1.into(),
        Json::String(_) => "StandInForASecretThatIsNotShown0".into(),
        Json::Array(items) => items.iter().map(stand_in).collect(),
        Json::Object(entries) => entries.iter().map(|(key, value)| (key.clone(), stand_in(value))).collect(),
    }
}

/// All that a run's templates can read, apart from its steps' results.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct RenderContext {
    #[serde(skip)]
    pub source: Source,
    pub members: Members,
    /// The latest nodes to have left the stack's groups.
    pub former_members: Vec<NodeName>,
    /// By what the nodes call a step, the one member that its condition picked in the last deploy.
    pub sole_members: BTreeMap<String, Member>,
    /// What the nodes call each step.
    pub ids: Vec<String>,
    pub feeds: Documents,
    pub shared: SharedOutputs,
}

impl RenderContext {
    /// A node's reboot makes no difference, so that a fleet in which one is always rebooting can still be deployed to.
    pub fn is_same(&self, other: &Self) -> bool {
        let same_member = |(own, other): (&Member, &Member)| {
            let rebooted = || Arc::new(Facts { boot_id: own.facts.boot_id.clone(), ..Facts::clone(&other.facts) });
            own == other || *own == Member { facts: rebooted(), ..other.clone() }
        };
        let same_group = |(own, other): (&Vec<Member>, &Vec<Member>)| {
            own.len() == other.len() && own.iter().zip(other).all(same_member)
        };
        let documents = |context: &Self| Vec::from_iter(context.feeds.values().map(Arc::as_ptr));
        matches!((&self.source, &other.source), (Source::Files(own), Source::Files(other)) if Arc::ptr_eq(own, other))
            && self.ids == other.ids
            && self.shared == other.shared
            && self.former_members == other.former_members
            && documents(self) == documents(other)
            && self.members.iter().zip(&other.members).all(same_group)
    }
}

impl std::fmt::Debug for RenderContext {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RenderContext").finish_non_exhaustive()
    }
}

/// A step that has finished.
#[derive(Deserialize, Serialize)]
pub struct StepResults {
    pub step: usize,
    /// For each of the step's nodes in order, its outputs if the task succeeded.
    pub outputs: Vec<Option<Outputs>>,
}

#[derive(Clone)]
pub struct RenderRequest {
    pub context: Arc<RenderContext>,
    /// In the order in which the steps finished. A later request in the same context only adds to the end.
    pub results: Vec<Arc<StepResults>>,
    pub target: RenderTarget,
    /// To mask in the message of a render that fails.
    pub secrets: Option<Arc<SecretSet>>,
}

impl RenderRequest {
    pub fn rehearsal(context: Arc<RenderContext>) -> Self {
        Self { context, results: Vec::new(), target: RenderTarget::Rehearsal, secrets: None }
    }
}

impl std::fmt::Debug for RenderRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.target.fmt(f)
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum RenderTarget {
    /// Every task, as far as it can be rendered without outputs, so that a mistake shows before a node is touched.
    Rehearsal,
    /// `nodes` are positions among the step's nodes. If they render to much, the reply has only the first few.
    Tasks {
        step: usize,
        nodes: Vec<usize>,
    },
    Pause {
        step: usize,
    },
    Outputs,
}

#[derive(Deserialize, Serialize)]
pub enum RenderReply {
    Rehearsal(Rehearsal),
    Tasks(RenderedTasks),
    Pause(Pause),
    Outputs(Vec<StackOutput>),
}

#[derive(Default, Deserialize, Serialize)]
pub struct Rehearsal {
    /// One for each step. None of the tasks has failed.
    pub steps: Vec<RenderedTasks>,
    /// Those of the parameters, and of all tasks.
    pub secrets: Vec<Secret>,
}

/// A step, rendered for several nodes. Most nodes get the same, which is then held once.
#[derive(Default, Deserialize, Serialize)]
pub struct RenderedTasks {
    distinct: Vec<Result<Arc<Rendered>, Problem>>,
    /// For each node, its position in `distinct`.
    positions: Vec<usize>,
}

impl RenderedTasks {
    /// Tells whether it differs from what the nodes just before it got.
    pub fn push(&mut self, rendered: Result<Rendered, Problem>) -> bool {
        const COMPARED: usize = 4;
        let rendered = rendered.map(|rendered| {
            let work_digest = rendered.work.as_ref().map(stoker_model::digest::of_value).unwrap_or_default();
            Arc::new(Rendered { work_digest, ..rendered })
        });
        let known = (0..self.distinct.len()).rev().take(COMPARED).find(|position| self.distinct[*position] == rendered);
        self.positions.push(known.unwrap_or(self.distinct.len()));
        if known.is_none() {
            self.distinct.push(rendered);
        }
        known.is_none()
    }

    /// Gives further nodes what the last one got, until there are `count` in all.
    pub fn repeat_last(&mut self, count: usize) {
        if let Some(last) = self.positions.last().copied() {
            self.positions.resize(count, last);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Result<Arc<Rendered>, Problem>> {
        self.positions.iter().filter_map(|position| self.distinct.get(*position))
    }

    pub fn problems_mut(&mut self) -> impl Iterator<Item = &mut Problem> {
        self.distinct.iter_mut().filter_map(|rendered| rendered.as_mut().err())
    }

    pub fn distinct_mut(&mut self) -> impl Iterator<Item = &mut Rendered> {
        self.distinct.iter_mut().flatten().map(Arc::make_mut)
    }
}
