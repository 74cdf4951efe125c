//! Tells whether the services of a step are up, and have stayed up.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use stoker_model::step::Step;

use super::crashes::{Crashes, RECOVERY};
use super::trouble::Trouble;
use crate::inspect::Inspector;
use crate::systemd::{Activity, UnitStatus};
use crate::units;

/// How long a service that systemd is starting gets to come up, and to stay up.
const STARTING: Duration = RECOVERY.saturating_mul(2);
/// So that a probe falls between a service's recovery and the end of its grace.
const MARGIN: Duration = Duration::from_secs(5);

/// With `is_updated`, a run has just changed the step, so even one crash counts. It is cheap while each service has a
/// process and has never crashed.
pub async fn examine(
    step: &Step,
    is_updated: bool,
    inspector: &Inspector,
    crashes: &Mutex<Crashes>,
) -> Result<(), Trouble> {
    let ledger = inspector.ledger()?;
    let bus = &inspector.bus;
    let units: Vec<_> = step.services.iter().filter(|service| !service.stopped).map(|service| &service.unit).collect();
    let names: Vec<_> = units.iter().map(|unit| ledger.real_name(unit)).collect();
    let with_process = bus.with_process(&names).await?;
    for (unit, name) in units.into_iter().zip(names) {
        if with_process.iter().any(|busy| busy == name) && bus.restarts(name).await? == 0 {
            crashes.lock().forget(name);
        } else {
            let status = units::status(unit, &ledger, bus).await?;
            let is_about_to_start = !status.running() && bus.has_job(&status.name).await?;
            is_up(unit, &status, is_about_to_start, is_updated)?;
            status.with_servers().try_for_each(|status| has_stayed_up(status, is_updated, &mut crashes.lock()))?;
        }
        if ledger.units.get(unit).is_some_and(|record| record.unproven) {
            return Err(Trouble::lasting(format!(
                "the last start of {unit} was not seen to become healthy; deploy or roll back"
            )));
        }
    }
    Ok(())
}

fn is_up(unit: &str, status: &UnitStatus, is_about_to_start: bool, is_updated: bool) -> Result<(), Trouble> {
    let reason = match status.fault() {
        _ if !status.running() => format!("{unit} is down"),
        Some(fault) => format!("{unit} is not working: {fault}"),
        None => return Ok(()),
    };
    let is_starting = is_about_to_start || status.with_servers().any(|status| status.activity == Activity::Between);
    let has_crashed = status.with_servers().any(|status| status.failing);
    let grace = if is_starting && !(is_updated && has_crashed) { STARTING } else { Duration::ZERO };
    Err(Trouble { reason, grace })
}

fn has_stayed_up(status: &UnitStatus, is_updated: bool, crashes: &mut Crashes) -> Result<(), Trouble> {
    let name = &status.name;
    let Some(up_for) = status.recovered else {
        crashes.forget(name);
        return Ok(());
    };
    let time_to_recover = crashes.time_to_recover(name, status.restarts, up_for, Instant::now());
    if is_updated && up_for < RECOVERY {
        return Err(Trouble::lasting(format!("{name} has crashed since its update")));
    }
    if time_to_recover.is_zero() {
        return Ok(());
    }
    Err(Trouble {
        reason: format!("{name} keeps crashing, and has not stayed up yet"),
        grace: time_to_recover + MARGIN,
    })
}
