//! Lets a node's next task begin while earlier ones only watch their services settle.
//!
//! Such a task is still running. So it keeps its slot, the steps that need it wait, and its failure fails the run.

use foldhash::HashSet;
use stoker_model::job::Work;
use stoker_model::protocol::Finding;

use super::{Phase, Run};
use crate::World;
use crate::planning::layout::{Assignment, TaskId};
use crate::records::AttemptKey;

impl Run {
    pub(crate) fn attempt_settles(&mut self, key: &AttemptKey) {
        let Some(id) = self.task_of(key).filter(|id| self.current(&key.node) == Some(*id)) else { return };
        // A task that may be tried again stays at the head of its lane.
        if matches!(&self.task(id).phase, Phase::Running(work, _) if key.number > work.retries)
            && let Some(lane) = self.lanes.get_mut(&key.node)
        {
            lane.settling.extend(lane.tasks.pop_front());
            self.woken.push_back(key.node.clone());
        }
    }

    /// The tasks that are settling on the node, unless this task is one of them.
    pub(super) fn settling_before(&self, id: TaskId) -> &[TaskId] {
        let settling = self.lanes.get(self.node(id)).map_or(&[][..], |lane| &lane.settling);
        if settling.contains(&id) { &[] } else { settling }
    }

    /// For a task that would change its node: whether it could disturb a step that is settling there, or be unsafe
    /// without it.
    pub(super) fn must_await_settling(&self, id: TaskId, work: &Assignment, finding: &Finding, world: &World) -> bool {
        let settling = self.settling_before(id);
        // What the step gives up counts too.
        let claims =
            || work.claims.iter().chain(self.placement(id, world).into_iter().flat_map(|placement| &placement.claims));
        let shares_something = |other: &TaskId| match &self.task(*other).phase {
            Phase::Running(other, _) => {
                let subjects: HashSet<_> = other.claims.iter().map(|claim| claim.subject()).collect();
                claims().any(|claim| subjects.contains(claim.subject()))
            }
            _ => true,
        };
        let job = &work.job;
        let is_plain = matches!(job.work, Work::Apply(_)) && job.confirm.is_zero() && job.handovers.is_empty();
        let is_harmless = is_plain && !finding.runs_script && !finding.disrupts && !self.needs_slot(id, finding);
        !settling.is_empty() && (!is_harmless || settling.iter().any(shares_something))
    }
}
