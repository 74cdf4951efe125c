//! Decides which of a step's held tasks start, from the answers of one round.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use stoker_model::names::{NodeName, some_of};
use stoker_plan::Order;

use super::availability::being_updated;
use super::budget::{Budget, Unavailable};
use super::{Phase, Run};
use crate::World;
use crate::disruptions::Waiter;
use crate::planning::drained::full_batch_message;
use crate::planning::layout::TaskId;
use crate::probes::Answers;
use crate::records::{StepRef, Verdict};

struct Budgets {
    own: Budget,
    others: BTreeMap<StepRef, Budget>,
    /// How many more canaries may start. `None` once enough have succeeded and are healthy.
    canaries: Option<usize>,
}

/// Why a held task gets no slot.
#[derive(Eq, Hash, PartialEq)]
enum Obstacle {
    /// A node that the step has updated has become unhealthy.
    Stopped(String),
    Canary,
    OwnBatch,
    BatchOf(StepRef),
    /// A slot would be of no use before this node is back, and could keep a rollback out.
    OfflineBalancer(NodeName),
    /// With the title of the other stack's step. The node would be out of traffic for as long as that takes.
    BusyNode(String),
    /// With the title of a rollout of another run, which has waited longer.
    Queue(String),
}

impl Run {
    /// `stop` says why no healthy node may be disrupted at all. Tells whether another run keeps a task from its slot.
    pub(super) fn assign_slots(
        &mut self,
        step: usize,
        answers: &Answers,
        stop: Option<String>,
        world: &mut World,
    ) -> bool {
        self.refresh_impacts(step, world);
        let mut budgets = self.budgets(step, answers, world);
        self.steps[step].gate.past_canary |= budgets.canaries.is_none();
        let mut refused = Vec::new();
        let mut has_yielded = false;
        let mut has_started = false;
        for id in self.candidates(step, answers, &budgets.own, world) {
            let node = self.node(id).clone();
            if let Some(obstacle) = self.obstacle(id, &budgets, stop.as_ref(), world) {
                has_yielded |= match &obstacle {
                    Obstacle::Queue(_) | Obstacle::BusyNode(_) => true,
                    Obstacle::OfflineBalancer(balancer) => {
                        world.disruptions.of_other_run(balancer, &self.record.id).is_some()
                    }
                    _ => false,
                };
                refused.extend(self.is_held(id).then_some((id, obstacle)));
                continue;
            }
            let has_slot = self.policy.batches && !budgets.own.is_down(&node);
            budgets.canaries = budgets.canaries.map(|canaries| canaries.saturating_sub(usize::from(has_slot)));
            if !self.is_held(id) {
                budgets.own.take(&node, Unavailable::because("is next, and is being inspected"));
                continue;
            }
            budgets.own.take(&node, being_updated());
            for other in &self.task(id).impact.others {
                budgets.others.entry(other.clone()).and_modify(|budget| budget.take(&node, being_updated()));
            }
            has_started = true;
            self.admit(id, true, has_slot, world);
        }
        if let Some(message) = refused.first().and_then(|(id, obstacle)| self.lasting(*id, obstacle, &budgets, world)) {
            self.halt(Verdict::Failed, message, world);
            return false;
        }
        self.note_reasons(step, &refused, &budgets, world);
        self.take_place_in_queue(step, &budgets, answers, has_started, has_yielded, world)
    }

    fn budgets(&self, step: usize, answers: &Answers, world: &World) -> Budgets {
        let new_is_available = self.layout.steps[step].rollout.first || self.steps[step].gate.intrudes;
        let other = |other: &StepRef| (other.clone(), self.budget_of_other(other, answers, world));
        Budgets {
            own: self.own_budget(step, answers, new_is_available, world),
            others: self.others_at_gate(step).into_iter().map(other).collect(),
            canaries: self.canaries_allowed(step, answers, world),
        }
    }

    /// The tasks that could start, in the order in which they get slots: those that are unavailable anyway come first.
    fn candidates(&self, step: usize, answers: &Answers, own: &Budget, world: &World) -> Vec<TaskId> {
        let own_step = self.step_ref(step);
        let is_ready = |id: &TaskId| {
            let node = self.node(*id);
            // A node that is still being inspected keeps its turn, so that the order does not depend on who answers first.
            let keeps_its_turn = matches!(self.task(*id).phase, Phase::Inspecting(_)) && !own.is_unavailable(node);
            let has_answered = own_step.as_ref().is_some_and(|step| answers.get(node, step).is_some());
            (self.is_held(*id) || keeps_its_turn)
                && has_answered
                && world.fleet.is_online(node)
                && !world.disruptions.has(node)
        };
        let mut candidates: Vec<_> = self.tasks_of(step).filter(is_ready).collect();
        if self.layout.steps[step].rollout.order == Order::Descending {
            candidates.reverse();
        }
        candidates.sort_by_key(|id| (!own.is_down(self.node(*id)), !own.is_unavailable(self.node(*id))));
        candidates
    }

    fn obstacle(&self, id: TaskId, budgets: &Budgets, stop: Option<&String>, world: &World) -> Option<Obstacle> {
        let node = self.node(id);
        let others = if self.is_held(id) { &self.task(id).impact.others[..] } else { &[] };
        let others = || others.iter().filter_map(|other| budgets.others.get_key_value(other));
        if !budgets.own.is_down(node) {
            if let Some(stop) = stop {
                return Some(Obstacle::Stopped(stop.clone()));
            } else if budgets.canaries == Some(0) {
                return Some(Obstacle::Canary);
            } else if !budgets.own.has_room_for(node) {
                return Some(Obstacle::OwnBatch);
            }
        }
        if let Some((other, _)) = others().find(|(_, budget)| !budget.has_room_for(node)) {
            return Some(Obstacle::BatchOf(other.clone()));
        }
        if self.is_held(id)
            && let Some(balancer) = self.awaited_offline_balancer(id, world)
        {
            return Some(Obstacle::OfflineBalancer(balancer));
        }
        let leaves_traffic = self.is_held(id) && !self.task(id).impact.interrupted.is_empty();
        if leaves_traffic
            && !self.policy.is_urgent
            && let Some(title) = self.other_stacks_attempt(node, world)
        {
            return Some(Obstacle::BusyNode(title));
        }
        let harms_nothing = budgets.own.is_down(node) && others().all(|(_, budget)| budget.is_down(node));
        if harms_nothing {
            return None;
        }
        let ahead = world.disruptions.ahead_of(&self.rollout_id(id.step), self.policy.is_urgent, node);
        ahead.map(|waiter| Obstacle::Queue(waiter.title.clone()))
    }

    /// Says why waiting would not help, if drained nodes fill the batch. No node is resumed while its stack has a run.
    fn lasting(&self, id: TaskId, obstacle: &Obstacle, budgets: &Budgets, world: &World) -> Option<String> {
        let node = self.node(id);
        let (budget, whose) = match obstacle {
            Obstacle::OwnBatch => (&budgets.own, format!("the step {}", self.record.steps[id.step])),
            Obstacle::BatchOf(other) => (&budgets.others[other], self.title(node, other, world)),
            _ => return None,
        };
        let cause = full_batch_message(&whose, budget.batch(), budget.filled_by_drained(node)?);
        Some(format!("{node} cannot be taken down: {cause}"))
    }

    /// The title of the step.
    fn other_stacks_attempt(&self, node: &NodeName, world: &World) -> Option<String> {
        world.open_attempts_on(node).filter(|key| key.run != self.record.id).find_map(|key| {
            let stack = world.stacks.values().find(|stack| stack.record.last_run == key.run)?;
            Some(format!("the step {} of the stack {}", world.open_attempts[key].step_name, stack.record.name))
        })
    }

    /// Most tasks have the same obstacle, which is put into words once.
    fn note_reasons(&mut self, step: usize, refused: &[(TaskId, Obstacle)], budgets: &Budgets, world: &World) {
        let mut explained = HashMap::<_, Arc<str>>::default();
        let mut reasons = BTreeMap::new();
        for (id, obstacle) in refused {
            let reason =
                explained.entry(obstacle).or_insert_with(|| self.explain(*id, obstacle, budgets, world).into());
            reasons.insert(id.target, reason.clone());
        }
        let gate = &mut self.steps[step].gate;
        gate.waits_for =
            refused.first().map_or_else(|| budgets.own.describe(), |(id, _)| reasons[&id.target].to_string());
        gate.reasons = reasons;
    }

    fn explain(&self, id: TaskId, obstacle: &Obstacle, budgets: &Budgets, world: &World) -> String {
        match obstacle {
            Obstacle::Stopped(why) => format!("the rollout has stopped: {why}"),
            Obstacle::Canary => format!("the canary goes first: {}", budgets.own.describe()),
            Obstacle::OwnBatch => format!("the batch of {} is full: {}", budgets.own.batch(), budgets.own.describe()),
            Obstacle::BatchOf(other) => {
                let budget = &budgets.others[other];
                let title = self.title(self.node(id), other, world);
                let details = match self.may_describe(other, world) {
                    true => format!(": {}", budget.describe()),
                    false => {
                        let known = budget.unavailable_nodes().iter().filter(|node| self.lanes.contains_key(node));
                        let known = Some(some_of(known.map(|node| &**node))).filter(|nodes| !nodes.is_empty());
                        format!(
                            " with {} (see `controller status {}`)",
                            known.as_deref().unwrap_or("other nodes"),
                            other.stack
                        )
                    }
                };
                format!("it takes down {title}, whose batch of {} is full{details}", budget.batch())
            }
            Obstacle::OfflineBalancer(node) => format!("the balancer {node} is offline"),
            Obstacle::BusyNode(title) => format!("the node is busy with {title}"),
            Obstacle::Queue(title) => format!("it is the turn of {title}"),
        }
    }

    /// Joins or leaves the queue of rollouts that wait for each other, and tells whether the step is in it. A rollout
    /// that has started a task goes to the back. An urgent one stays in it between its own batches too.
    fn take_place_in_queue(
        &self,
        step: usize,
        budgets: &Budgets,
        answers: &Answers,
        has_started: bool,
        has_yielded: bool,
        world: &mut World,
    ) -> bool {
        let id = self.rollout_id(step);
        let all_budgets = || [&budgets.own].into_iter().chain(budgets.others.values());
        let is_in_queue = world.disruptions.is_waiting(&id);
        let is_cause = |node: &NodeName| {
            let was_disrupted = match self.policy.is_urgent {
                true => world.disruptions.has_had(node, answers.mark),
                false => world.disruptions.has_had_from_other(node, &id.run, answers.mark),
            };
            was_disrupted
                || world.traffic.awaits_busy_balancer(node)
                || (is_in_queue && world.traffic.is_returning(node))
        };
        let awaits_its_run = |(step, budget): (&StepRef, &Budget)| {
            budget.unavailable_nodes().iter().any(|node| self.may_be_coming_up(node, step, answers, world))
        };
        let is_kept_waiting = has_yielded
            || budgets.others.iter().any(awaits_its_run)
            || all_budgets().flat_map(Budget::unavailable_nodes).any(is_cause);
        let waits = is_kept_waiting && self.tasks_of(step).any(|id| self.is_held(id));
        if has_started || !waits {
            world.disruptions.stop_waiting(&id);
        }
        if waits {
            let mut nodes: HashSet<_> = self.tasks_of(step).map(|id| self.node(id).clone()).collect();
            nodes.extend(budgets.others.keys().flat_map(|other| self.nodes_of_other(other, world)));
            let title = self.title_for_others(step);
            world.disruptions.wait(Waiter { id, is_urgent: self.policy.is_urgent, title, nodes });
        }
        waits
    }

    /// Its attempt need not have started yet.
    pub(super) fn has_had_slot(&self, id: TaskId) -> bool {
        let task = self.task(id);
        task.record.has_had_slot || matches!(&task.phase, Phase::LeavingTraffic(leaving) if leaving.has_slot)
    }

    /// A canary's failure stops the run, whatever `max_failures` says.
    pub(super) fn is_canary(&self, id: TaskId) -> bool {
        self.layout.steps[id.step].rollout.canary.is_some()
            && self.has_had_slot(id)
            && !self.steps[id.step].gate.past_canary
    }

    /// How many more canaries may start, or `None` once enough have succeeded and are healthy.
    fn canaries_allowed(&self, step: usize, answers: &Answers, world: &World) -> Option<usize> {
        let wanted = self.layout.steps[step].rollout.canary?.of(self.size(step, world)).max(1);
        let own = self.step_ref(step)?;
        let tried: Vec<_> =
            self.tasks_of(step).filter(|id| self.has_had_slot(*id) && !self.task(*id).record.state.failed()).collect();
        let proved = tried.iter().filter(|id| {
            self.task(**id).record.state.succeeded() && self.unavailability(**id, &own, answers, true, world).is_none()
        });
        (proved.count() < wanted).then(|| wanted.saturating_sub(tried.len()))
    }
}
