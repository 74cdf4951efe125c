//! Between a task's leave to start and its attempt: the balancers take the node out of traffic.

use std::collections::BTreeSet;

use stoker_model::job::Job;
use stoker_model::names::NodeName;

use super::{Phase, Run};
use crate::World;
use crate::planning::layout::{Assignment, TaskId};
use crate::records::{Ending, TaskState};
use crate::traffic::{self, Balancer, HOW_TO_FIX, TakeOut};

pub(super) struct LeavingTraffic {
    pub work: Box<Assignment>,
    pub disrupts: bool,
    /// It has a slot in the step's batch.
    pub has_slot: bool,
    /// It has come from its step's gate, and can go back there.
    was_held: bool,
    pub waits_for: String,
}

enum Progress {
    Done,
    /// The task goes on, though requests may be in flight.
    GaveUp,
    Waits(String),
    Failed(String),
}

impl Run {
    /// Lets a task start that has been inspected, and has its slots if it needs any.
    pub(super) fn admit(&mut self, id: TaskId, disrupts: bool, has_slot: bool, world: &mut World) {
        let node = self.node(id).clone();
        let task = self.task_mut(id);
        let was_held = matches!(task.phase, Phase::Held(_));
        let (Phase::Inspecting(work) | Phase::Held(work)) = std::mem::replace(&mut task.phase, Phase::Idle) else {
            return;
        };
        let disrupts = disrupts || !task.impact.interrupted.is_empty();
        task.phase = Phase::LeavingTraffic(Box::new(LeavingTraffic {
            work,
            disrupts,
            has_slot,
            was_held,
            waits_for: String::new(),
        }));
        if disrupts {
            world.disruptions.begin(&node, self.rollout_id(id.step), self.title_for_others(id.step));
            world.traffic.wake(&node);
        }
        self.continue_leaving_traffic(id, world);
    }

    /// Starts the task's attempt, if the balancers have done their part.
    pub(super) fn continue_leaving_traffic(&mut self, id: TaskId, world: &mut World) {
        let Phase::LeavingTraffic(leaving) = &self.task(id).phase else { return };
        let node = self.node(id);
        let mut waits = Vec::new();
        let mut is_out_of_traffic =
            self.balancers(id, world).iter().all(|balancer| world.fleet.is_online(&balancer.node));
        if let Some(balancer) = self.awaited_offline_balancer(id, world) {
            if leaving.was_held {
                return self.give_slot_back(id, world);
            }
            waits.push(format!("the balancer {balancer} is offline"));
        }
        let earlier =
            if leaving.has_slot && !self.policy.is_urgent { self.earlier_member_out(id, world) } else { None };
        waits.extend(earlier.as_ref().map(|member| format!("{member} is not back in traffic yet")));
        let is_asked = |balancer: &Balancer| earlier.is_none() && world.fleet.is_online(&balancer.node);
        for balancer in Vec::from_iter(self.balancers(id, world).into_iter().filter(is_asked)) {
            match self.take_out(id, leaving, &balancer, world) {
                Progress::Done => {}
                Progress::GaveUp => is_out_of_traffic = false,
                Progress::Waits(reason) => waits.push(reason),
                Progress::Failed(message) => return self.end_task(id, Ending::new(TaskState::FAILED, message), world),
            }
        }
        if self.changes_a_balancer(id, &leaving.work.job, world) && world.traffic.is_active_on(node) {
            waits.push("the node is taking a member out of traffic, or putting it back".into());
        }
        // The other run may have been let through because this step is down here. It must not find the step up.
        if !leaving.disrupts
            && self.record.subject.stack().is_some()
            && let Some(other) = world.disruptions.of_other_run(node, &self.record.id)
        {
            waits.push(format!("the node is busy with {other}"));
        }
        if waits.is_empty() && world.fleet.is_online(node) {
            if !is_out_of_traffic {
                self.disrupted_in_traffic.insert(node.clone());
            }
            return self.start_attempt(id, world);
        }
        if let Phase::LeavingTraffic(leaving) = &mut self.task_mut(id).phase {
            leaving.waits_for = waits.into_iter().next().unwrap_or_default();
        }
    }

    fn balancers(&self, id: TaskId, world: &World) -> BTreeSet<Balancer> {
        self.task(id).impact.interrupted.iter().flat_map(|step| traffic::balancers_of(step, world)).collect()
    }

    /// A member of one of the task's balancers that a step which this one waits for has just updated. No batch counts
    /// the two together, and they may be all that the balancer has.
    fn earlier_member_out(&self, id: TaskId, world: &World) -> Option<NodeName> {
        let is_updated_earlier = |member: &&NodeName| {
            let tasks = self.layout.lanes.get(member).map_or(&[][..], Vec::as_slice);
            world.fleet.is_in_service(member)
                && tasks.iter().all(|task| task.step != id.step)
                && tasks.iter().any(|task| self.has_had_slot(*task) && self.comes_after(id.step, task.step))
        };
        self.balancers(id, world)
            .iter()
            .find_map(|balancer| world.traffic.expected_back(balancer).find(is_updated_earlier).cloned())
    }

    /// Whether the step waits for the other, directly or through further steps.
    fn comes_after(&self, step: usize, other: usize) -> bool {
        let mut seen = BTreeSet::new();
        let mut next = vec![step];
        while let Some(step) = next.pop() {
            for earlier in self.layout.steps[step].waits_for.iter().filter(|earlier| **earlier >= other) {
                if seen.insert(*earlier) {
                    next.push(*earlier);
                }
            }
        }
        seen.contains(&other)
    }

    /// The node of one of the task's balancers that is offline, unless the task goes on without it.
    pub(super) fn awaited_offline_balancer(&self, id: TaskId, world: &World) -> Option<NodeName> {
        let skips_offline = self.never_waits(id) || self.record.skip_offline;
        let is_awaited = |node: &NodeName| match world.fleet.is_unreachable(node, world.now) {
            true => !skips_offline,
            false => !world.fleet.is_online(node),
        };
        self.balancers(id, world).into_iter().map(|balancer| balancer.node).find(is_awaited)
    }

    fn give_slot_back(&mut self, id: TaskId, world: &mut World) {
        if let Phase::LeavingTraffic(leaving) = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle) {
            world.disruptions.end(self.node(id), &self.rollout_id(id.step));
            self.hold(id, leaving.work);
        }
    }

    fn take_out(&self, id: TaskId, leaving: &LeavingTraffic, balancer: &Balancer, world: &mut World) -> Progress {
        let name = &balancer.node;

        match traffic::take_out(self.node(id), balancer, world) {
            TakeOut::NotBegun => Progress::Waits(format!("the balancer {name} is being updated")),
            TakeOut::Running => Progress::Waits(format!("the balancer {name} is taking the node out of traffic")),
            // A node without a slot is down already, and its fix must not be kept out.
            TakeOut::Failed(failure) if leaving.has_slot && self.policy.insists_on_draining => Progress::Failed(
                format!("the balancer {name} could not take the node out of traffic: {failure}; {HOW_TO_FIX}"),
            ),
            TakeOut::Failed(_) | TakeOut::TimedOut => Progress::GaveUp,
            TakeOut::Done => Progress::Done,
        }
    }

    /// Whether the job applies a balancer's own step, or reboots its node.
    fn changes_a_balancer(&self, id: TaskId, job: &Job, world: &World) -> bool {
        let node: &NodeName = self.node(id);
        let mut balancers = world.stacks.values().flat_map(|stack| stack.placements.balancers());
        self.placement(id, world).is_some_and(|placement| placement.traffic.is_some())
            || (job.reboot && balancers.any(|(balancer, ..)| balancer == node))
    }

    /// For a task whose attempt is running.
    pub(super) fn keep_traffic_scripts_off(&self, id: TaskId, job: &Job, world: &mut World) {
        if self.changes_a_balancer(id, job, world) {
            world.traffic.begin_change(self.node(id), self.rollout_id(id.step));
        }
    }
}
