//! Stops and disables a step's services on a node that has been replaced. Its files and its record stay, for an
//! operator's run to remove.

use stoker_proto::Job;

use super::failure::Failure;
use super::{AttemptContext, units};
use crate::ledger::{Ledger, StepKey};
use crate::systemd::{Activity, Bus, Companion, Enablement, UnitStatus};
use crate::{applied, inspect, service};

/// How the names begin of the units that an operator needs, to get to the node and fix it.
const LIFELINES: [&str; 6] = [service::UNIT, "ssh", "systemd-", "dbus", "network", "NetworkManager"];

/// The step's units that are running or would start at boot, last first. A lifeline that ran before Stoker stays, and
/// so does a unit that another stack has too.
pub async fn live_units(job: &Job, ledger: &Ledger, bus: &Bus) -> anyhow::Result<Vec<(String, UnitStatus)>> {
    let elsewhere = |unit: &str| ledger.owners(unit).any(|owner| owner.parts().0 != job.stack);
    let was_running =
        |unit: &String| unit == service::UNIT || ledger.units.get(unit).is_some_and(|unit| unit.was_running);
    let is_lifeline = |unit: &String| was_running(unit) && LIFELINES.iter().any(|start| unit.starts_with(start));
    let units = ledger.steps.get(&StepKey::of(job)).map(|record| record.units.as_slice());
    let mut live = Vec::new();
    for unit in units.unwrap_or_default().iter().rev().filter(|unit| !is_lifeline(unit) && !elsewhere(unit)) {
        let status = inspect::units::status(unit, ledger, bus).await?;
        if (status.activity != Activity::Down && !status.refuses_stop) || status.enablement == Enablement::Enabled {
            live.push((unit.clone(), status));
        }
    }
    Ok(live)
}

pub(super) async fn retire(job: &Job, context: &mut AttemptContext) -> Result<(), Failure> {
    let key = StepKey::of(job);
    let mut ledger = Ledger::load(&context.state)?;
    let bus = Bus::default();
    let live = live_units(job, &ledger, &bus).await?;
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
        let goes = |it: &Companion| it.is_socket_activated() && ledger.owners(&it.status.name).next().is_none();
        let stop = async {
            units::stop(&bus, &status).await?;
            Ok(units::stop_companions(&bus, &status, goes).await?)
        };
        context.stop.or(stop).await?;
    }
    Ok(())
}
