//! What becomes of a run's tasks on a node that is offline or drained, or has been removed from the fleet.

use stoker_model::names::{GroupName, NodeName};
use stoker_model::protocol::Outputs;
use stoker_plan::Member;

use super::{Lane, Participation, Phase, Run};
use crate::planning::layout::TaskId;
use crate::policy::Applies;
use crate::records::{Ending, Record, Skip, TaskState, Verdict};
use crate::{Duration, World};

/// How long a task waits for its node to come back.
pub const OFFLINE_LIMIT: Duration = Duration::from_secs(5 * 60);

impl Run {
    /// Whether the task does not wait for a node that is offline. A deployment still waits for one that it has
    /// changed, since that change may be why the node is gone.
    pub(super) fn skips_offline(&self, id: TaskId) -> bool {
        let touched = self.lanes.get(self.node(id)).is_some_and(|lane| lane.touched);
        self.never_waits(id) || (self.record.skip_offline && !touched)
    }

    pub(super) fn never_waits(&self, id: TaskId) -> bool {
        self.layout.steps[id.step].is_removal() || !self.policy.waits_for_offline_nodes
    }

    /// A job or a command is how an operator works on a drained node.
    pub(super) fn leaves_out_drained(&self, id: TaskId, world: &World) -> bool {
        self.policy.applies == Applies::Revision && world.fleet.is_drained(self.node(id))
    }

    /// What the step gave when it last succeeded on the node, if that has all the outputs that it declares now.
    pub(super) fn last_outputs(&self, id: TaskId, world: &World) -> Option<Outputs> {
        let placement = self.placement(id, world).filter(|placement| placement.state.has_succeeded())?;
        let mut declared = self.layout.steps[id.step].outputs.iter();
        declared.all(|output| placement.outputs.contains_key(&output.name)).then(|| placement.outputs.clone())
    }

    pub(super) fn miss(&mut self, id: TaskId, world: &mut World) {
        let node = self.node(id).clone();
        let is_drained = self.leaves_out_drained(id, world);
        let lane = self.lanes.get_or_default(&node);
        lane.leave_out(Participation::Missed);
        let message = match self.policy.applies {
            _ if lane.participation == Participation::Failed => "an earlier step has failed on the node",
            _ if is_drained => "the node is drained, and catches up when it is resumed",
            Applies::Revision if world.fleet.is_online(&node) => {
                "the node has missed an earlier step, and catches up later"
            }
            Applies::Revision => "the node is offline, and catches up when it returns",
            _ if world.fleet.is_online(&node) => "the node has missed an earlier step",
            _ => "the node is offline",
        };
        self.mark_pending_removal(id, world);
        // Otherwise a database that is out of reach for a moment would be taken out of its clients' settings by an automatic run.
        let last = if self.policy.is_automatic() || is_drained { self.last_outputs(id, world) } else { None };
        let ending = match last {
            Some(last) => Ending::new(TaskState::Skipped(Skip::MissedAfterSuccess), message).with_outputs(last),
            None => Ending::new(TaskState::Skipped(Skip::Missed), message),
        };
        self.end_task(id, ending, world);
    }

    /// Its other tasks are skipped as their turns come, so that no step finishes before those that it needs.
    pub(crate) fn node_removed(&mut self, node: &NodeName, world: &mut World) {
        if !self.lanes.contains_key(node) {
            return;
        }
        self.record.removed.insert(node.clone());
        world.effects.store(Record::Run(self.record.clone()));
        if let Some(group) = self.emptied_group(node) {
            let message = format!("the group {group} has lost its last member: {node} was removed");
            self.halt(Verdict::Failed, message, world);
        }
        for id in self.active_on(node) {
            if self.task(id).record.state.is_running() {
                let message = "the node was removed, and how its attempt ended is not known";
                self.end_task(id, Ending::new(TaskState::INTERRUPTED, message), world);
            } else if !self.task(id).record.state.is_over() {
                self.task_mut(id).phase = Phase::Idle;
                self.woken.push_back(node.clone());
            }
        }
    }

    /// A group that must have a member, and whose last one the removed node was.
    fn emptied_group(&self, node: &NodeName) -> Option<&GroupName> {
        let mut groups = self.plan.groups.iter().zip(self.record.members.iter().flatten());
        let is_emptied = |members: &[Member]| {
            members.iter().all(|member| self.record.removed.contains(&member.name))
                && members.iter().any(|member| member.name == *node)
        };
        groups.find(|(rule, members)| !rule.optional && is_emptied(members)).map(|(rule, _)| &rule.name)
    }

    pub(super) fn fire_task_timers(&mut self, world: &mut World) {
        let now = world.now.steady;
        let has_timer = |id: &TaskId| match self.task(*id).phase {
            Phase::Idle | Phase::Rendering | Phase::Resuming => false,
            Phase::Resting(_) | Phase::LeavingTraffic(_) => true,
            _ => !world.fleet.is_online(self.node(*id)),
        };
        for id in Vec::from_iter(self.lanes.values().flat_map(Lane::active).filter(has_timer)) {
            if self.task(id).record.state.is_over() {
                continue;
            }
            let node = self.node(id).clone();
            let offline_since = world.fleet.node(&node).map_or(Some(Duration::ZERO), |node| node.offline_since);
            let ready_since = self.lanes.get(&node).map_or(now, |lane| lane.ready_since);
            let offline_for = offline_since.map(|since| now.saturating_sub(since.max(ready_since))).unwrap_or_default();
            // A server can take longer than the usual limit to boot.
            let rebooting = match &self.task(id).phase {
                Phase::Running(work, _) if work.job.reboot => Some(work.job.timeout),
                _ => None,
            };
            let limit = OFFLINE_LIMIT.max(rebooting.unwrap_or_default());
            let gone_for_now = offline_for >= world.fleet.redial();
            let gone = || format!("{node} has been offline for {}", humantime::format_duration(limit));
            let unknown =
                "how its attempt ended is not known; if that is still running when the node returns, it is stopped";
            match self.task(id).phase {
                Phase::Resting(until) if until <= now => {
                    self.task_mut(id).phase = Phase::Idle;
                    self.woken.push_back(node);
                }
                Phase::Inspecting(_) | Phase::Held(_) | Phase::LeavingTraffic(_)
                    if self.skips_offline(id) && world.fleet.is_unreachable(&node, world.now) =>
                {
                    self.miss(id, world)
                }
                Phase::Inspecting(_) | Phase::Held(_) | Phase::LeavingTraffic(_) if offline_for >= limit => {
                    self.end_task(id, Ending::new(TaskState::FAILED, gone()), world)
                }
                Phase::LeavingTraffic(_) => self.woken.push_back(node),
                Phase::Running(..) if self.is_stopping() && gone_for_now => {
                    self.end_task(
                        id,
                        Ending::new(TaskState::INTERRUPTED, format!("{node} is offline, and {unknown}")),
                        world,
                    );
                }
                Phase::Running(..) if self.never_waits(id) && gone_for_now && rebooting.is_none() => {
                    self.miss(id, world)
                }
                Phase::Running(..) if offline_for >= limit => {
                    self.end_task(id, Ending::new(TaskState::INTERRUPTED, format!("{}, and {unknown}", gone())), world)
                }
                _ => {}
            }
        }
    }
}
