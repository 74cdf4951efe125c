//! Spares the nodes an inspection of the tasks that an automatic run's cause does not affect.
//!
//! When a node joins, most steps on most members render as before. An inspection could only find drift in those, which
//! the nodes report by themselves.

use stoker_model::protocol::Finding;

use super::Run;
use crate::World;
use crate::planning::layout::{Assignment, TaskId};
use crate::records::{PlacementState, Presence, RemovalState, SyncState};

const IN_PLACE: PlacementState = PlacementState { presence: Presence::Applied, removal: RemovalState::NotDue };

impl Run {
    /// What an inspection would find, if that is known.
    pub(super) fn known_finding(&self, id: TaskId, work: &Assignment, world: &World) -> Option<Finding> {
        if !self.policy.trusts_placements {
            return None;
        }
        let node = self.node(id);
        let stack = self.stack(world)?;
        let placement = self.placement(id, world)?;
        let is_same = placement.state == IN_PLACE
            && placement.revision == self.record.subject.revision()
            && !work.work_digest.is_empty()
            && placement.work_digest == work.work_digest;
        // A script runs again after a change to a step that it needs, whichever run has made that change.
        let may_be_owed = self.lanes.get(node)?.touched
            || stack.record.reconcile.unfinished
            || stack.members.sync(node) != SyncState::InSync
            || stack.members.state(node).is_newcomer();
        let finding =
            || Finding { unchanged: true, established: true, outputs: placement.outputs.clone(), ..Finding::default() };
        (is_same && !may_be_owed && !stack.drift.contains_key(node)).then(finding)
    }
}
