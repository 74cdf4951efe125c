//! A stack and its revisions. Its members and its placements have records of their own.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::bundle::Bundle;
use stoker_model::names::{FeedName, Labels, NodeName, RunId, StackName, StepName};
use stoker_plan::{Member, SharedOutputs, StackOutput};

use super::once_per::OncePerRecord;
use super::placement::StepRef;
use super::run::RunRecord;
use crate::Duration;

/// Steps on nodes: for each node, what it calls them.
pub type StepsByNode = BTreeMap<NodeName, BTreeSet<String>>;

/// The revision of a stack that is new or destroyed. It has no steps.
pub const NO_REVISION: u32 = 0;

#[derive(Clone, Debug, PartialEq)]
pub struct StackRecord {
    pub name: StackName,
    /// The id of its first run since it was last destroyed.
    pub incarnation: RunId,
    /// Those that are kept, by number.
    pub revisions: BTreeMap<u32, RevisionRecord>,
    /// As in a job.
    pub generation: i64,
    /// The revision of the last run, or 0 after `destroy` or a job. While another awaits promotion, it is the last good one.
    pub current: u32,
    pub candidate: Option<Box<Candidate>>,
    pub once_per: OncePerRecord,
    /// The good revisions that led to the last one, which is the last here.
    pub good_revisions: Vec<u32>,
    /// What the nodes call each step that the stack has had.
    pub ids: BTreeMap<StepName, String>,
    /// The last run that an operator started has succeeded, or its rollback has, and no run has been cancelled since.
    pub allows_automatic_runs: bool,
    /// An operator's rollback has set out to leave the last good revision for the current one, and has not succeeded.
    pub has_unfinished_rollback: bool,
    /// The id of its most recent run, finished or not.
    pub last_run: RunId,
    /// Of the last run that succeeded.
    pub outputs: Option<Vec<StackOutput>>,
    /// The other stacks' steps that were healthy on each node before a run changed it, for the runs that have failed
    /// since the last success. A rollback or `destroy` must leave them healthy.
    pub neighbours: BTreeMap<NodeName, Vec<StepRef>>,
    pub reconcile: ReconcileState,
    /// The labels that all groups of its most recent run select.
    pub scope: Labels,
}

/// A revision that some nodes have, and that awaits promotion.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// The run that has deployed it, without its members.
    pub run: RunRecord,
    /// The steps that have been changed on each node. Automatic runs leave those alone.
    pub canary_steps: StepsByNode,
}

/// What a stack's automatic runs go by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReconcileState {
    /// The last deploy has told these to leave their counted groups.
    pub dismissed: BTreeSet<NodeName>,
    /// The digests of the documents that the last run rendered with.
    pub feeds: BTreeMap<FeedName, String>,
    /// Those of the last run that succeeded.
    pub good_feeds: BTreeMap<FeedName, String>,
    /// The values that the last run rendered with.
    pub shared: SharedOutputs,
    /// As in [`super::RunInputs`], until the nodes have those documents.
    pub spread: Duration,
    /// The fingerprints of the pauses that have passed, by step.
    pub pauses: BTreeMap<String, String>,
    /// What has changed about the members since the last run began.
    pub stale: Option<String>,
    /// The last run was automatic, and did not succeed.
    pub unfinished: bool,
    /// Why a member is not replaced, or a place not filled.
    pub notices: BTreeSet<String>,
    /// What an operator has allowed to be removed, and automatic runs have yet to remove.
    pub allowed_losses: StepsByNode,
    /// The latest nodes to have left a group, the oldest first. A step's condition may still name one.
    pub former_members: Vec<NodeName>,
    /// As in a [`stoker_plan::RenderContext`]. It has only steps with scripts.
    pub sole_members: BTreeMap<String, Member>,
    /// By what the nodes call a step, the id of the set of its latest secret outputs on all of them.
    pub secret_outputs: BTreeMap<String, String>,
    /// The ids of the sets of secrets that the one-off steps of the last operator's run were given.
    pub one_off_secrets: BTreeSet<String>,
    /// Who last started a run of the stack. Its renders count against that operator's share of the workers.
    pub operator: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RevisionRecord {
    pub digest: String,
    /// The steps that the nodes know by another name.
    pub renamed: BTreeMap<StepName, String>,
    /// The id of the set of its secret parameters and files, and of what its last run rendered from those.
    pub secrets: Option<String>,
    /// That of the run that last deployed it.
    pub scope: Labels,
    /// It has last run as a job, so there is no going back to it.
    pub is_job: bool,
}

/// All that it takes to compile a stack again.
#[derive(Clone)]
pub struct Revision {
    pub bundle: Bundle,
    pub params: serde_json::Map<String, serde_json::Value>,
}

impl std::fmt::Debug for Revision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Revision").finish_non_exhaustive()
    }
}

impl Revision {
    /// The digests of its `source` files.
    pub fn blobs(&self) -> BTreeSet<&str> {
        self.bundle.blobs().map(|blob| blob.digest.as_str()).collect()
    }
}
