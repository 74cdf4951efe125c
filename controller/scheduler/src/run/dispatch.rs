//! What a task tells its node: to inspect, to start or to cancel.

use stoker_model::job::{Job, Turn};
use stoker_model::protocol::ToNode;

use super::{Phase, Run};
use crate::planning::layout::{Assignment, TaskId};
use crate::records::TaskState;
use crate::{BTreeMap, World};

impl Run {
    /// Tells the node what the task's phase asks of it. Saying it twice does no harm.
    pub(super) fn dispatch(&self, id: TaskId, world: &mut World) {
        let attempt = self.key(id).attempt();
        if !world.fleet.is_online(self.node(id)) {
            return;
        }
        let job = |assignment: &Assignment, digest| Job { digest, ..self.job_to_send(assignment.job.clone(), world) };
        let message = match &self.task(id).phase {
            Phase::Running(..) | Phase::Resuming if self.is_stopping() || self.too_late(world.now).is_some() => {
                ToNode::Cancel(attempt)
            }
            Phase::Idle
            | Phase::Resting(_)
            | Phase::Rendering
            | Phase::Resuming
            | Phase::Held(_)
            | Phase::LeavingTraffic(_) => return,
            Phase::Inspecting(work) => ToNode::Inspect(attempt, Box::new(job(work, String::new()))),
            Phase::Running(work, _) => {
                let TaskState::Running { job_digest, disrupts } = &self.task(id).record.state else { return };
                let turn =
                    Turn { is_urgent: self.policy.is_urgent, overlaps_settling: !self.settling_before(id).is_empty() };
                let other_drains = if *disrupts { self.other_drains(id, world) } else { BTreeMap::new() };
                let spent = self.spent(world.now);
                ToNode::Start(attempt, Box::new(Job { turn, other_drains, spent, ..job(work, job_digest.clone()) }))
            }
        };
        world.effects.send(self.node(id), message);
    }

    /// With what holds for the whole run.
    pub(super) fn job_to_send(&self, job: Job, world: &World) -> Job {
        let generation = self.stack(world).map_or(0, |stack| stack.record.generation);
        Job { generation, goes_back: self.policy.goes_back, allow_removal: self.record.allow_removal, ..job }
    }

    /// Editing a `drain` script applies nothing, so the node's own record of a step may have an older one.
    fn other_drains(&self, id: TaskId, world: &World) -> BTreeMap<String, String> {
        let own = self.step_ref(id.step);
        let steps = world
            .steps_on(self.node(id))
            .filter(|(step, placement)| !placement.drain.is_empty() && Some(step) != own.as_ref());
        steps.map(|(step, placement)| (step.key_on_node(), placement.drain.clone())).collect()
    }
}
