//! A run: what it is for, who its members are, and how it has ended.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::job::ServiceAction;
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName};
use stoker_plan::{Amount, Members, Plan, SharedOutputs};

use super::member::Membership;
use super::stack::StepsByNode;
use crate::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    /// Orders all runs.
    pub sequence: i64,
    pub subject: Subject,
    pub operator: String,
    pub started_at: i64,
    pub timeout: Option<Duration>,
    /// How much of the timeout is known to be used. It is measured on the steady clock, so the time of day is not trusted.
    pub spent: Duration,
    pub skip_offline: bool,
    pub allow_removal: bool,
    /// What was different from the revision before, or what the run is for.
    pub what: String,
    /// The plan's steps and then the removals, as they are shown.
    pub steps: Vec<String>,
    /// What the nodes call each of the plan's steps.
    pub ids: Vec<String>,
    pub removals: Vec<Removal>,
    /// The steps of a run that only restarts, stops or starts services.
    pub service_steps: Vec<ServiceStep>,
    /// The members that the controller has chosen for a run of its own, until the run has been rehearsed.
    pub membership: Option<Membership>,
    /// `None` until the groups are full and the run has been rehearsed, and again once it has ended.
    pub members: Option<Members>,
    /// The members that were removed from the fleet meanwhile. A machine that takes such a name gets none of the run.
    pub removed: BTreeSet<NodeName>,
    /// Set as soon as it is known. The run ends when its running tasks have.
    pub verdict: Option<Verdict>,
    pub message: String,
    pub ended_at: Option<i64>,
    pub rolled_back_by: Option<RunId>,
    pub continued_by: Option<RunId>,
    pub inputs: RunInputs,
    /// The labels that all of its groups select. It decides which confined operators see the run.
    pub scope: Labels,
}

/// What a run changes apart from the revision.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RunInputs {
    /// As in [`super::ReconcileState`].
    pub dismissed: BTreeSet<NodeName>,
    pub feeds: BTreeMap<FeedName, String>,
    /// A member, and the spare that takes its place.
    pub replacement: Option<(NodeName, NodeName)>,
    /// A group with `grow` needs a further run to reach its size.
    pub partial: bool,
    /// Each node takes the steps that read feeds after a random part of this.
    pub spread: Duration,
    /// As in [`super::ReconcileState`].
    pub allowed_losses: StepsByNode,
    /// The nodes that were ahead of a restored controller when an operator's run began. In that run's automatic
    /// rollback, each has the steps that the run had started there. Its others are newer than any known revision.
    pub ahead: StepsByNode,
    /// The values are dropped when the run ends.
    pub shared: SharedOutputs,
    pub limit: Option<Limit>,
    /// What the nodes call the steps that apply although they have not changed.
    pub rerun: BTreeSet<String>,
    /// As in [`super::Candidate`], if a revision was awaiting promotion when an operator's run began.
    pub canary_steps: StepsByNode,
}

/// The nodes that a run may change before it is promoted.
#[derive(Clone, Debug, PartialEq)]
pub enum Limit {
    /// Those that an operator has named, and no others.
    Nodes(BTreeSet<NodeName>),
    /// Among the nodes of the steps with `promote: manual`, only these.
    Canaries(BTreeSet<NodeName>),
}

/// An action on the services of a step that is on some nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceStep {
    pub id: String,
    pub name: String,
    pub action: ServiceAction,
    pub nodes: Vec<NodeName>,
}

/// A step that leaves some nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    pub id: String,
    pub name: String,
    pub nodes: Vec<NodeName>,
    /// Only the step's services are stopped.
    pub only_stops: bool,
    /// That is because removing the step needs `--allow-removal`, and not because the nodes have been replaced.
    pub keeps: bool,
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    Deploy {
        roll_back: bool,
    },
    Rollback,
    AutomaticRollback {
        of: RunId,
    },
    Destroy,
    CatchUp,
    Repair,
    Scale,
    Replace,
    Feed,
    Promote {
        roll_back: bool,
    },
    /// An output that the stack reads from another has changed.
    SharedOutputs,
    Restart,
    /// The controller finishes a drain that an operator's run could not, as on a node that was offline.
    Drain {
        by_operator: bool,
    },
    /// A node that has missed a run catches up. Any other only starts its services.
    Resume {
        catches_up: bool,
    },
    Job,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// Revision 0 has no steps: it is that of a destroyed stack.
    Stack {
        name: StackName,
        revision: u32,
        cause: Cause,
    },
    Command(CommandLine),
}

/// What `controller exec` runs, and where.
#[derive(Clone, Debug, PartialEq)]
pub struct CommandLine {
    pub select: Labels,
    pub arguments: Vec<String>,
    pub timeout: Duration,
    /// How many nodes run it at once. A failure then stops the rest.
    pub batch: Option<u32>,
}

impl CommandLine {
    pub(crate) fn plan(&self) -> Plan {
        let max_failures = if self.batch.is_some() { Amount::Count(0) } else { Amount::Percent(100) };
        Plan::command(self.select.clone(), self.arguments.clone(), self.timeout, max_failures)
    }
}

impl Subject {
    pub fn cause(&self) -> Option<&Cause> {
        match self {
            Self::Stack { cause, .. } => Some(cause),
            Self::Command(_) => None,
        }
    }

    /// A command has [`super::NO_REVISION`].
    pub fn revision(&self) -> u32 {
        match self {
            Self::Stack { revision, .. } => *revision,
            Self::Command(_) => super::NO_REVISION,
        }
    }

    pub fn stack(&self) -> Option<&StackName> {
        match self {
            Self::Stack { name, .. } => Some(name),
            Self::Command(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Succeeded,
    Failed,
    Cancelled,
    TimedOut,
    /// All that was within its limit has succeeded.
    AwaitingPromotion,
}
