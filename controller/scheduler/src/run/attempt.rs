//! A task's attempts: their start, their result, and the retry of one that has failed.

use std::time::Duration;

use stoker_model::Backoff;

use super::leaving_traffic::LeavingTraffic;
use super::{Phase, Run};
use crate::planning::layout::TaskId;
use crate::records::{AttemptKey, Ending, OpenAttempt, Record, TaskEvent, TaskState};
use crate::{World, bounded};

const RETRIES: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(30) };

impl Run {
    /// For a task that has been admitted, once the balancers have done their part.
    pub(super) fn start_attempt(&mut self, id: TaskId, world: &mut World) {
        let key = self.key(id);
        let Phase::LeavingTraffic(leaving) = std::mem::replace(&mut self.task_mut(id).phase, Phase::Idle) else {
            return;
        };
        let LeavingTraffic { work, disrupts, has_slot, .. } = *leaving;
        self.place(id, &work, None, world);
        self.note_once_per_start(id, &key, world);
        self.keep_traffic_scripts_off(id, &work.job, world);
        let lane = self.lanes.get_or_default(&key.node);
        self.has_changed_a_node = true;
        if !std::mem::replace(&mut lane.touched, true) {
            self.task_mut(id).record.neighbours = lane.neighbours.healthy().to_vec();
        }
        let job_digest = work.digest();
        let task = self.task_mut(id);
        task.phase = Phase::Running(work, String::new());
        task.record.apply(TaskEvent::AttemptStarted { job_digest, disrupts, has_slot }, world.now.wall);
        self.store_task(id, world);

        let run_step = &self.layout.steps[id.step];
        let has_secret_outputs = run_step.outputs.iter().any(|output| output.secret);
        world.effects.store(Record::Attempt {
            key: key.clone(),
            step_name: run_step.title.clone(),
            has_secret_outputs,
        });
        world.open_attempts.insert(key, OpenAttempt { step_name: run_step.title.clone(), has_secret_outputs });
        self.dispatch(id, world);
        self.inspect_after(id, world);
    }

    pub(crate) fn set_waiting_reason(&mut self, key: &AttemptKey, reason: String) {
        if let Some(Phase::Running(_, known)) = self.task_of(key).map(|id| &mut self.task_mut(id).phase) {
            *known = bounded(reason);
        }
    }

    /// Whether a result that names this digest is of another job than the one that the attempt has.
    pub(crate) fn is_of_another_job(&self, key: &AttemptKey, digest: &str) -> bool {
        let Some(id) = self.task_of(key) else { return false };
        let TaskState::Running { job_digest: started, .. } = &self.task(id).record.state else { return false };
        !digest.is_empty() && !started.is_empty() && digest != started
    }

    pub(crate) fn attempt_ended(&mut self, key: &AttemptKey, mut ending: Ending, world: &mut World) {
        let Some(id) = self.task_of(key) else { return };
        let Phase::Running(work, _) = &self.task(id).phase else { return };
        if ending.state == TaskState::Cancelled
            && ending.report.tail.is_empty()
            && let Some(too_late) = self.too_late(world.now)
        {
            ending = too_late;
        } else if ending.state == TaskState::Cancelled && !self.is_stopping() {
            // Nobody asked for that, so it must not pass for a task that had its turn.
            ending.state = TaskState::INTERRUPTED;
        }
        let may_retry = key.number <= work.retries && !self.has_unknown_outcome(id.step, world);
        if ending.state.failed() && may_retry && self.record.verdict.is_none() {
            let pause = RETRIES.delay(key.number - 1);
            self.record_result(id, TaskEvent::AttemptFailed(ending), world);
            self.task_mut(id).phase = Phase::Resting(world.now.steady + pause);
        } else {
            self.end_task(id, ending, world);
        }
    }
}
