//! The timeout and the batches of `controller exec`. The timeout counts from the request, so a command never runs late.

use std::time::Duration;

use super::{Phase, Run};
use crate::planning::layout::TaskId;
use crate::records::{CommandLine, Ending, RunRecord, Subject, TaskState, Verdict};
use crate::{Now, World};

/// How long after the timeout the nodes have to stop the command by themselves, and to report.
const OVERTIME: Duration = Duration::from_secs(10);

pub(super) struct CommandClock {
    timeout: Duration,
    /// What was spent before this scheduler had the run. Only the time of day can tell how long a controller was down.
    spent_before: Duration,
    /// On the steady clock.
    since: Duration,
}

impl CommandClock {
    pub fn of(record: &RunRecord, now: Now) -> Option<Self> {
        let Subject::Command(CommandLine { timeout, .. }) = record.subject else { return None };
        let spent_before = Duration::from_millis((now.wall - record.started_at).try_into().unwrap_or(0));
        Some(Self { timeout, spent_before, since: now.steady })
    }
}

impl Run {
    /// How many of a command's nodes have had their turn or may have it now, if the command has batches.
    fn admitted_to_command(&self) -> Option<usize> {
        let Subject::Command(CommandLine { batch: Some(batch), .. }) = self.record.subject else { return None };
        let step = self.steps.first()?;
        Some(step.tasks.len() - step.open + batch as usize)
    }

    pub(super) fn awaits_command_batch(&self, id: TaskId) -> bool {
        self.admitted_to_command().is_some_and(|admitted| id.target >= admitted)
    }

    /// When a task has ended.
    pub(super) fn wake_next_in_command_batch(&mut self) {
        let next = self.admitted_to_command().and_then(|admitted| self.layout.steps[0].targets.get(admitted - 1));
        self.woken.extend(next.map(|target| target.node.clone()));
    }

    /// How much of its job's timeout a task has used before it starts.
    pub(super) fn spent(&self, now: Now) -> Duration {
        self.command_clock
            .as_ref()
            .map_or(Duration::ZERO, |clock| clock.spent_before + now.steady.saturating_sub(clock.since))
    }

    /// How a task ends that has not started, if it is too late for that.
    pub(super) fn too_late(&self, now: Now) -> Option<Ending> {
        let timeout =
            self.command_clock.as_ref().map(|clock| clock.timeout).filter(|timeout| self.spent(now) >= *timeout)?;
        let message =
            format!("timed out after {}, before the node could start it", humantime::format_duration(timeout));
        Some(Ending::new(TaskState::FAILED, message))
    }

    pub(super) fn fire_command_timer(&mut self, world: &mut World) {
        let Some(timeout) = self.command_clock.as_ref().map(|clock| clock.timeout) else { return };
        if self.spent(world.now) < timeout {
            return;
        }
        for id in self.current_tasks() {
            if self.task(id).record.state.is_waiting()
                && let Some(ending) = self.too_late(world.now)
            {
                self.end_task(id, ending, world);
            } else if matches!(&self.task(id).phase, Phase::Running(_, obstacle) if !obstacle.is_empty()) {
                // The node has not begun it, so it is cancelled.
                self.dispatch(id, world);
            }
        }
        // After a restart, the nodes may yet bring results.
        if self.open > 0
            && self.spent(world.now) >= timeout.saturating_add(OVERTIME)
            && world.fleet.has_had_time_to_dial(world.now)
        {
            self.halt(
                Verdict::TimedOut,
                format!("the command timed out after {}", humantime::format_duration(timeout)),
                world,
            );
        }
    }
}
