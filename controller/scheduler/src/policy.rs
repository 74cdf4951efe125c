//! How a run behaves, given why it was started.
//!
//! The policy follows from the run's subject alone. The rest of the scheduler asks the policy, and never what the cause
//! was. A new cause needs an arm here; check each default that the arm inherits.

use stoker_model::names::RunId;

use crate::records::{Cause, RunRecord, Subject};

#[derive(Clone, Debug)]
pub struct RunPolicy {
    pub initiator: Initiator,
    pub applies: Applies,
    pub removals: Removals,
    pub coverage: Coverage,
    /// A task waits for its offline node. Otherwise the node is left out, and catches up later.
    pub waits_for_offline_nodes: bool,
    /// A quorum's offline member counts as unavailable even though the run leaves it out.
    pub counts_offline_quorum_members: bool,
    /// It is a rollback, which must get through. A drained node holds no slot in its batches, and its jobs say so to the nodes.
    pub goes_back: bool,
    /// A step that renders as it did when it last succeeded on a node is not inspected there.
    pub trusts_placements: bool,
    /// Disruptions wait for a slot in their step's batch.
    pub batches: bool,
    /// It goes ahead of other runs that wait for a slot, or for a node.
    pub is_urgent: bool,
    /// A task fails if a balancer fails to take its node out of traffic.
    pub insists_on_draining: bool,
    pub verifies: Verified,
    /// Not when going back, since a removal may then be the fix.
    pub verifies_before_removals: bool,
    /// The run brings an operator's files to the nodes. Only such a run sets a revision's scope, runs a `once_per` script,
    /// or notes that a script is meant for a single member.
    pub is_release: bool,
    /// It stops after the canaries of the steps with `promote: manual`.
    pub awaits_manual_promotion: bool,
    /// It goes on with the run that awaits promotion.
    pub continues_candidate: bool,
    pub rolls_back_on_failure: bool,
    /// When it succeeds, the good revisions after its own are dropped, so that the next rollback goes further back.
    pub rewinds_good_revisions: bool,
    /// It only does again what an earlier run did, so the next such run waits, even after a success.
    pub backs_off_after_success: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Initiator {
    Operator,
    /// The controller, taking back an operator's run that has failed.
    RollbackAfterFailure,
    /// The controller, having found that the stack differs from the fleet or the feeds.
    Reconciler,
}

/// What the run's tasks do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Applies {
    /// They bring the stack's members to a revision.
    Revision,
    /// They run a job's steps, and nothing owns the result. Each change takes its whole node out of service.
    OneOffSteps,
    /// They restart, stop or start services, whichever revision those are from.
    ServiceActions,
    Command,
}

/// Which steps the run takes off nodes where they no longer belong.
#[derive(Clone, Debug, PartialEq)]
pub enum Removals {
    All,
    /// All of them, but the run is refused if that destroys data, unless the operator has allowed it.
    Guarded,
    /// Those that this failed run had added.
    AddedBy(RunId),
    /// A step whose removal is pending, whose node leaves a group, or whose `when` is false. On a replaced node, or where
    /// data would be lost without an operator's leave, the step is only stopped.
    OnlyDue,
}

/// What must be healthy for the run to succeed. On a node that it has changed, other stacks' steps that were healthy
/// before always must.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verified {
    /// Every step of the stack, on every node that took part.
    AllSteps,
    /// Those, and the other stacks' steps that were healthy before the failed runs that it takes back.
    AllStepsAndEarlierNeighbours,
    /// On the nodes that it has changed, the steps that it has changed or has found healthy. A member that was failing
    /// already must not keep the stack from healing or scaling.
    WhatItMayHaveBroken,
    /// The run takes a node out of service.
    Nothing,
}

/// Whether a step may turn out to run on no node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coverage {
    /// It may. Going back must work with whatever nodes are left.
    Unchecked,
    /// Not if a later step needs it.
    NeededSteps,
    /// Nor if its `when` picks particular nodes, as a migration's does. Other runs repeat a revision whose migration
    /// has run, and refusing them would only stop the healing.
    NeededAndPickedSteps,
}

impl RunPolicy {
    pub fn of(subject: &Subject) -> Self {
        let by_operator = Self {
            initiator: Initiator::Operator,
            applies: Applies::Revision,
            removals: Removals::Guarded,
            coverage: Coverage::Unchecked,
            waits_for_offline_nodes: false,
            counts_offline_quorum_members: false,
            goes_back: false,
            trusts_placements: false,
            batches: true,
            is_urgent: false,
            insists_on_draining: true,
            verifies: Verified::AllSteps,
            verifies_before_removals: true,
            is_release: false,
            awaits_manual_promotion: false,
            continues_candidate: false,
            rolls_back_on_failure: false,
            rewinds_good_revisions: false,
            backs_off_after_success: false,
        };
        let by_reconciler = Self {
            initiator: Initiator::Reconciler,
            removals: Removals::OnlyDue,
            coverage: Coverage::NeededSteps,
            counts_offline_quorum_members: true,
            verifies: Verified::WhatItMayHaveBroken,
            ..by_operator.clone()
        };
        let going_back = Self {
            is_urgent: true,
            goes_back: true,
            insists_on_draining: false,
            verifies: Verified::AllStepsAndEarlierNeighbours,
            verifies_before_removals: false,
            ..by_operator.clone()
        };
        let Subject::Stack { cause, .. } = subject else {
            return Self {
                applies: Applies::Command,
                removals: Removals::All,
                waits_for_offline_nodes: true,
                ..by_operator
            };
        };
        let release = Self {
            coverage: Coverage::NeededAndPickedSteps,
            waits_for_offline_nodes: true,
            is_release: true,
            ..by_operator.clone()
        };
        let on_services = Self { applies: Applies::ServiceActions, waits_for_offline_nodes: true, ..by_operator };
        match cause {
            Cause::Deploy { roll_back } => {
                Self { awaits_manual_promotion: true, rolls_back_on_failure: *roll_back, ..release }
            }
            Cause::Promote { roll_back } => {
                Self { continues_candidate: true, rolls_back_on_failure: *roll_back, ..release }
            }
            Cause::Job => Self { applies: Applies::OneOffSteps, ..release },
            Cause::Restart | Cause::Resume { catches_up: false } => on_services,
            Cause::Drain { by_operator: true } => Self { verifies: Verified::Nothing, ..on_services },
            Cause::Drain { by_operator: false } => Self {
                initiator: Initiator::Reconciler,
                verifies: Verified::Nothing,
                backs_off_after_success: true,
                ..on_services
            },
            Cause::Rollback => Self { rewinds_good_revisions: true, ..going_back },
            Cause::Destroy => {
                Self { removals: Removals::All, batches: false, is_urgent: false, goes_back: false, ..going_back }
            }
            Cause::AutomaticRollback { of } => Self {
                initiator: Initiator::RollbackAfterFailure,
                removals: Removals::AddedBy(of.clone()),
                ..going_back
            },
            Cause::CatchUp | Cause::Repair => Self { backs_off_after_success: true, ..by_reconciler },
            Cause::Scale | Cause::Feed | Cause::SharedOutputs => Self { trusts_placements: true, ..by_reconciler },
            Cause::Resume { catches_up: true } => by_reconciler,
            // The member that is being replaced is offline as a rule.
            Cause::Replace => Self { counts_offline_quorum_members: false, trusts_placements: true, ..by_reconciler },
        }
    }

    /// Whether it is an *automatic run*: one that no operator's command has led to.
    pub fn is_automatic(&self) -> bool {
        self.initiator == Initiator::Reconciler
    }
}

impl RunRecord {
    /// The controller started it by itself, and not as the rollback of an operator's run.
    pub fn is_automatic(&self) -> bool {
        RunPolicy::of(&self.subject).is_automatic()
    }

    /// Whether the run goes on with an earlier one that has changed the step on the node, so that `--rerun` is done there.
    pub(crate) fn has_rerun_on_canary(&self, node: &str, step: &str) -> bool {
        self.inputs.canary_steps.get(node).is_some_and(|steps| steps.contains(step))
            && RunPolicy::of(&self.subject).continues_candidate
    }
}
