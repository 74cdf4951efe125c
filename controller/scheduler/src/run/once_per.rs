//! A step with `once_per` has a task on each of its nodes. If its script is due, the first node to answer runs it, and
//! the other tasks are skipped.

use super::{Phase, Run};
use crate::World;
use crate::planning::layout::TaskId;
use crate::planning::once_per::{self, Need};
use crate::records::{AttemptKey, Ending, ExecutionState, Skip, TaskState};

impl Run {
    fn need(&self, step: usize, world: &World) -> Option<Need> {
        once_per::need(&self.layout.steps[step], &self.record, self.stack(world)?)
    }

    /// How the task ends without its node being asked, if it does.
    pub(super) fn once_per_ending(&self, id: TaskId, world: &World) -> Option<Ending> {
        let skipped = |message: String| Some(Ending::new(TaskState::Skipped(Skip::NothingToDo), message));
        if let Some(runner) = self.steps[id.step].runner {
            let message = format!("{} runs the script", self.node(TaskId { target: runner, ..id }));
            return if runner == id.target { None } else { skipped(message) };
        }
        let may_run_it = |other| !self.is_held_back(other) && !self.layout.target(other).absent;
        match self.need(id.step, world)? {
            Need::Done(outputs) => Some(Ending::new(TaskState::Unchanged, "").with_outputs(outputs)),
            Need::NotNow => skipped("only a deploy runs a `once_per` script".into()),
            Need::Unknown(question) => Some(Ending::new(TaskState::FAILED, question)),
            Need::Due if self.is_held_back(id) && self.tasks_of(id.step).any(may_run_it) => skipped(String::new()),
            Need::Due => None,
        }
    }

    /// For a task whose node has answered its inspection.
    pub(super) fn choose_runner(&mut self, id: TaskId, world: &mut World) {
        if self.layout.steps[id.step].once_per.is_none() || self.steps[id.step].runner.is_some() {
            return;
        }
        self.steps[id.step].runner = Some(id.target);
        for other in self.tasks_of(id.step) {
            if matches!(self.task(other).phase, Phase::Rendering | Phase::Inspecting(_))
                && let Some(ending) = self.once_per_ending(other, world)
            {
                self.end_task(other, ending, world);
            }
        }
    }

    /// In the commit that starts the attempt.
    pub(super) fn note_once_per_start(&self, id: TaskId, attempt: &AttemptKey, world: &mut World) {
        let run_step = &self.layout.steps[id.step];
        if let Some(value) = &run_step.once_per {
            world.update_stack(self.record.subject.stack(), |stack| {
                stack.record.once_per.start(&run_step.id, value, attempt)
            });
        }
    }

    /// Whether the step's script has been started, and nothing says how it has ended. It must not be tried again then.
    pub(super) fn has_unknown_outcome(&self, step: usize, world: &World) -> bool {
        let run_step = &self.layout.steps[step];
        let state = || self.stack(world)?.record.once_per.get(&run_step.id, run_step.once_per.as_ref()?);
        matches!(state(), Some(ExecutionState::Started { run, .. }) if *run == self.record.id)
    }

    /// For a step that has finished.
    pub(super) fn has_skipped_due_script(&self, step: usize, world: &World) -> bool {
        let has_run = || self.tasks_of(step).any(|id| self.task(id).record.attempts > 0);
        matches!(self.need(step, world), Some(Need::Due)) && !has_run()
    }
}
