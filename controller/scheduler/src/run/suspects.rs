//! *Suspects*: steps that should be healthy on a node, and were not at the last probe. Each has until its deadline to
//! recover, and then fails the run, unless its step's `max_failures` allows for it.

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_model::names::some_of;

use super::Run;
use crate::World;
use crate::planning::layout::TaskId;
use crate::probes::{Answers, StepOnNode};
use crate::records::Verdict;

/// How many different troubles a message names.
const NAMED: usize = 3;

pub(super) type Suspects = BTreeMap<StepOnNode, Suspect>;

pub(super) struct Suspect {
    /// Completes a sentence about the step, such as "is not healthy".
    pub state: String,
    pub reason: String,
    /// On the steady clock. `None` while something is at work on the node that may be the cause.
    pub deadline: Option<Duration>,
}

impl Suspect {
    /// A deadline is never put off, so a service that keeps crashing does not get its time anew with each crash.
    pub fn new(state: &str, reason: &str, grace: Option<Duration>, before: Option<&Self>, world: &World) -> Self {
        let earlier = before.and_then(|before| before.deadline).unwrap_or(Duration::MAX);
        let deadline = grace.map(|grace| world.now.steady.saturating_add(grace).min(earlier));
        Self { state: state.into(), reason: reason.into(), deadline }
    }
}

impl Run {
    /// Whether the step may be down only for the moment, because of an attempt. A script may stop a service of its own
    /// stack and start it again.
    pub(super) fn is_at_work_on(
        &self,
        StepOnNode { node, step }: &StepOnNode,
        answers: &Answers,
        world: &World,
    ) -> bool {
        let own_run = world.stacks.get(&step.stack).map(|stack| &stack.record.last_run);
        let has_attempt =
            || world.open_attempts_on(node).any(|key| key.run == self.record.id || Some(&key.run) == own_run);
        answers.is_outdated(node)
|| world.disruptions.has(node)
|| world.disruptions.has_had_result(node, answers.mark)
// An attempt that has been given up stays open for as long as its node is gone.
|| (world.fleet.is_online(node) && has_attempt())
    }

    /// The suspects that `max_failures` does not allow for. One counts as a failure of its step, and a neighbour is
    /// never allowed for.
    pub(super) fn intolerable<'a>(&self, suspects: &'a Suspects) -> Vec<(&'a StepOnNode, &'a Suspect)> {
        let tasks: Vec<_> = suspects.keys().map(|subject| self.task_for(subject)).collect();
        let mut counts = BTreeMap::<usize, usize>::new();
        tasks.iter().flatten().for_each(|id| *counts.entry(id.step).or_default() += 1);
        let is_tolerated = |id: TaskId| {
            let run_step = &self.layout.steps[id.step];
            let failures = self.steps[id.step].failures + counts[&id.step];
            failures <= run_step.rollout.max_failures.of(run_step.targets.len()) && !self.is_canary(id)
        };
        suspects
            .iter()
            .zip(&tasks)
            .filter(|(_, id)| !id.is_some_and(is_tolerated))
            .map(|(suspect, _)| suspect)
            .collect()
    }

    fn task_for(&self, StepOnNode { node, step }: &StepOnNode) -> Option<TaskId> {
        if self.record.subject.stack() != Some(&step.stack) {
            return None;
        }
        self.layout.lanes.get(node)?.iter().find(|id| self.layout.steps[id.step].id == step.id).copied()
    }

    /// Fails the run if the time of any of them is up.
    pub(super) fn fail_for_overdue(&mut self, suspects: &[(&StepOnNode, &Suspect)], world: &mut World) {
        let is_overdue = |suspect: &Suspect| suspect.deadline.is_some_and(|deadline| deadline <= world.now.steady);
        let overdue: Vec<_> = suspects.iter().copied().filter(|(_, suspect)| is_overdue(suspect)).collect();
        let Some((first, _)) = overdue.first() else { return };
        let node = &first.node;
        let tasks = self.layout.lanes.get(node).into_iter().flatten();
        let last_change = match tasks.rev().find(|id| self.task(**id).record.attempts > 0) {
            Some(id) => format!("the run's last change on {node} was the step {}", self.record.steps[id.step]),
            None => format!("the run has changed nothing on {node}"),
        };
        let message = format!("{}; {last_change}", self.describe(&overdue, world).join("; "));
        self.halt(Verdict::Failed, message, world);
    }

    /// Nodes with the same trouble share a line.
    pub(super) fn describe(&self, suspects: &[(&StepOnNode, &Suspect)], world: &World) -> Vec<String> {
        let mut alike = BTreeMap::<_, Vec<&str>>::new();
        for (StepOnNode { node, step }, suspect) in suspects {
            alike.entry((step, &suspect.state, &suspect.reason)).or_default().push(node);
        }
        let more = alike.len().saturating_sub(NAMED);
        let line = |((step, state, reason), nodes): ((_, &String, &String), Vec<&str>)| {
            let reason = match self.may_describe(step, world) {
                _ if reason.is_empty() => String::new(),
                true => format!(": {reason}"),
                false => format!(" (see `controller status {}`)", step.stack),
            };
            format!("{} on {} {state}{reason}", self.title(nodes[0], step, world), some_of(nodes))
        };
        alike.into_iter().take(NAMED).map(line).chain((more > 0).then(|| format!("and {more} more"))).collect()
    }
}
