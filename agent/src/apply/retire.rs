//! Stops and disables a step's services on a node that has been replaced. Its files and its record stay, for an
//! operator's run to remove.

use stoker_model::job::Job;

use super::failure::Failure;
use super::{AttemptContext, units};
use crate::ledger::{Ledger, StepKey};
use crate::systemd::{Bus, Companion, Enablement};
use crate::{applied, inspect};

pub(super) async fn retire(job: &Job, context: &mut AttemptContext) -> Result<(), Failure> {
    let key = StepKey::of(job);
    let mut ledger = Ledger::load(&context.state)?;
    let bus = Bus::default();
    let live = inspect::units::to_retire(job, &ledger, &bus).await?;
    // The step is no longer as declared on purpose, so it has neither drift nor health.
    ledger.steps.entry(key.clone()).and_modify(|record| record.applied = None);
    ledger.note_generation(job);
    ledger.save(&context.state)?;
    applied::forget(&context.state, &key).map_err(anyhow::Error::from)?;
    for (unit, status) in live {
        context.log.note(format_args!("stopping {unit}, since the node has been replaced"));
        if status.enablement != Enablement::Masked {
            units::set_boot(&bus, &status, false).await?;
        }
        if status.refuses_stop {
            context.log.note(format_args!("{unit} has RefuseManualStop, and runs on until the next boot"));
            continue;
        }
        let goes = |it: &Companion| it.is_socket_activated() && !ledger.is_declared(&it.status.name);
        let stop = async {
            units::stop(&bus, &status).await?;
            Ok(units::stop_companions(&bus, &status, goes).await?)
        };
        context.stop.or(stop).await?;
    }
    Ok(())
}
