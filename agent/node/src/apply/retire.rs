//! Stops and disables a step's services on a node that has been replaced. Its files and its record stay, for an
//! operator's run to remove.

use stoker_model::job::Job;

use crate::attempt::{AttemptContext, Failure};
use crate::ledger::StepKey;
use crate::systemd::Bus;
use crate::{applied, load, units};

pub(super) async fn retire(job: &Job, context: &mut AttemptContext) -> Result<(), Failure> {
    let key = StepKey::of(job);
    let bus = Bus::default();
    let mut ledger = load::ledger_to_change(&context.state, &bus).await?;
    let live = units::to_retire(job, &ledger, &bus).await?;
    // The step is no longer as declared on purpose, so it has neither drift nor health.
    if let Some(record) = ledger.steps.get_mut(&key) {
        record.applied = None;
    }
    ledger.note_generation(job);
    ledger.save(&context.state)?;
    applied::forget(&context.state, &key).map_err(anyhow::Error::from)?;
    // A unit that several steps share stops with the last of them.
    let is_applied = |owner: &StepKey| ledger.steps.get(owner).is_some_and(|record| record.applied.is_some());
    for (unit, status) in live.into_iter().filter(|(unit, _)| !ledger.owners(unit).any(is_applied)) {
        context.log.note(format_args!("stopping {unit}, since the node has been replaced"));
        let stop = async { Ok(units::stop_and_disable(&bus, &status, &ledger, &mut context.log).await?) };
        context.stop.or(stop).await?;
    }
    Ok(())
}
