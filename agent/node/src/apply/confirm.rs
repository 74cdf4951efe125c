//! `confirm`: a step that has cut the node off from the controller is reverted by the node itself.

use std::time::Duration;

use anyhow::Context;
use stoker_model::job::{Job, Work};

use super::step;
use crate::applied;
use crate::attempt::{AttemptContext, Failure};
use crate::journal::Entry;
use crate::ledger::StepKey;
use crate::state::StateDir;

/// A rule that drops packets makes a try hang, and the next may get through.
const ONE_TRY: Duration = Duration::from_secs(3);
const BETWEEN_TRIES: Duration = Duration::from_millis(250);

/// Before the step: records the job that would revert it. That is the last good one, or else its removal.
pub fn prepare(job: &Job, state: &StateDir, entry: &Entry) -> anyhow::Result<()> {
    let Work::Apply(step) = &job.work else { return Ok(()) };
    let removal = || Job { work: Work::Remove(step.shell.clone()), handovers: Vec::new(), ..job.clone() };
    let previous = applied::load(state, &StepKey::of(job))?.unwrap_or_else(removal);
    // A drain may need the very network that is gone. A package that the step removed may need the same leave to return.
    entry
        .record_previous(&Job {
            drain: String::new(),
            other_drains: Default::default(),
            reboot: false,
            goes_back: true,
            allow_removal: job.allow_removal,
            ..previous
        })
        .context("cannot record what to revert to")
}

/// After the step, however it ended. Gives a failure if the node was cut off.
pub async fn or_revert(
    job: &Job,
    context: &mut AttemptContext,
    ping: impl AsyncFn() -> anyhow::Result<()>,
) -> Result<(), Failure> {
    let Some(previous) = context.entry.previous().map_err(anyhow::Error::from)? else { return Ok(()) };
    let window = job.confirm;
    if tokio::time::timeout(window, reach_controller(ping)).await.is_ok() {
        context.log.note("confirmed: a new connection to the controller works");
        return Ok(());
    }
    let cut_off =
        format!("no new connection to the controller could be opened within {}", humantime::format_duration(window));
    context.log.note(format_args!("reverting the step: {cut_off}"));
    context.stop.allow(job);
    match step::apply(&previous, context).await {
        Ok(_) => Err(Failure::failed(format!("{cut_off}, so the node reverted the step"))),
        Err(failure) => Err(failure.context(&format!("{cut_off}, and reverting the step failed"))),
    }
}

/// The agent's own stream proves nothing: a firewall lets an established connection live.
async fn reach_controller(ping: impl AsyncFn() -> anyhow::Result<()>) {
    while !matches!(tokio::time::timeout(ONE_TRY, ping()).await, Ok(Ok(()))) {
        tokio::time::sleep(BETWEEN_TRIES).await;
    }
}
