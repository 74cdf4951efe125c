//! A run with a [limit](crate::planning::limit) inspects every node, and *defers* each task that would change a node
//! beyond the limit. If it has deferred any, it ends awaiting promotion.

use super::Run;
use crate::World;
use crate::planning::layout::TaskId;
use crate::planning::limit;
use crate::policy::Applies;
use crate::records::{Ending, Limit, Skip, StepsByNode, TaskState};

impl Run {
    /// When the run is laid out.
    pub(super) fn hold_nodes_back(&mut self, world: &World) {
        let (Some(limit), Some(stack)) = (&self.record.inputs.limit, self.stack(world)) else { return };
        for (node, lane) in self.lanes.iter_mut_unordered() {
            lane.is_held_back |= limit::holds_back(limit, node, &self.layout, &self.record.id, stack);
        }
    }

    pub(super) fn is_held_back(&self, id: TaskId) -> bool {
        self.lanes.get(self.node(id)).is_some_and(|lane| lane.is_held_back)
    }

    /// Whether the task must wait for the promotion, if it would change its node.
    pub(super) fn is_deferred(&self, id: TaskId) -> bool {
        let is_after_manual_step = || limit::first_manual_step(&self.layout).is_some_and(|gate| id.step > gate);
        match &self.record.inputs.limit {
            None => false,
            Some(_) if self.is_held_back(id) || self.withheld_need(id.step).is_some() => true,
            // Nothing is removed until all that stays is up.
            Some(_) if self.layout.steps[id.step].is_removal() => self.follows_deferred(id.step),
            // What its script does holds for the nodes that still have the old revision too.
            Some(_) if self.layout.steps[id.step].once_per.is_some() => {
                is_after_manual_step() && self.follows_deferred(id.step)
            }
            Some(Limit::Nodes(_)) => false,
            Some(Limit::Canaries(canaries)) => {
                !canaries.contains(self.node(id)) && is_after_manual_step() && self.follows_deferred(id.step)
            }
        }
    }

    fn withheld_need(&self, step: usize) -> Option<usize> {
        self.layout.steps[step].waits_for.iter().copied().find(|earlier| self.steps[*earlier].is_withheld)
    }

    /// When a step has finished. Its last success can stand in for it, unless its script has work to do.
    pub(super) fn note_deferred_tasks(&mut self, step: usize) {
        let states = || self.steps[step].tasks.iter().map(|task| &task.record.state);
        let has_deferred = states().any(TaskState::is_deferred);
        let can_stand_in = |state: &TaskState| {
            *state == TaskState::Skipped(Skip::Deferred { has_succeeded: true }) && !self.layout.steps[step].has_script
        };
        let is_withheld = has_deferred && !states().any(|state| state.succeeded() || can_stand_in(state));
        self.steps[step].is_withheld = is_withheld;
        self.steps[step].awaits_promotion = has_deferred || self.follows_deferred(step);
    }

    fn follows_deferred(&self, step: usize) -> bool {
        self.layout.steps[step].waits_for.iter().any(|earlier| self.steps[*earlier].awaits_promotion)
    }

    /// Whether the task is outside `--limit`, and ends without asking its node. A job has no promotion to wait for.
    pub(super) fn needs_no_inspection(&self, id: TaskId, world: &World) -> bool {
        let is_outside = matches!(self.record.inputs.limit, Some(Limit::Nodes(_))) && self.is_held_back(id);
        is_outside
            && (self.policy.applies == Applies::OneOffSteps || world.fleet.is_unreachable(self.node(id), world.now))
    }

    pub(super) fn defer(&mut self, id: TaskId, world: &mut World) {
        let last = self.last_outputs(id, world);
        let ending = if self.policy.applies == Applies::OneOffSteps {
            Ending::new(TaskState::Skipped(Skip::NothingToDo), "the node is outside --limit")
        } else {
            let message = match self.withheld_need(id.step) {
                Some(need) if !self.is_held_back(id) => {
                    format!("awaits promotion, since the step {} does so on all of its nodes", self.record.steps[need])
                }
                _ => "awaits promotion".into(),
            };
            self.lanes.get_or_default(&self.layout.target(id).node).is_held_back = true;
            Ending::new(TaskState::Skipped(Skip::Deferred { has_succeeded: last.is_some() }), message)
        };
        self.end_task(id, ending.with_outputs(last.unwrap_or_default()), world);
    }

    pub(super) fn has_deferred_tasks(&self) -> bool {
        self.steps.iter().any(|step| step.awaits_promotion)
    }

    /// The steps that this run has changed, and those that were awaiting promotion before it.
    pub(crate) fn canary_steps(&self) -> StepsByNode {
        let mut steps = self.record.inputs.canary_steps.clone();
        for id in self.layout.lanes.values().flatten().filter(|id| self.task(**id).record.attempts > 0) {
            steps.entry(self.node(*id).clone()).or_default().insert(self.layout.steps[id.step].id.clone());
        }
        steps.retain(|node, _| !self.record.removed.contains(node));
        steps
    }
}
