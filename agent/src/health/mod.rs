//! Tells whether a step is up on this node: its services, and then its check.

mod check;
mod monitor;

use std::time::Duration;

use anyhow::{bail, ensure};
use stoker_proto::{Health, Probe, Step};

pub use self::monitor::Monitor;
use crate::ledger::StepKey;
use crate::survey::{self, Surveyor};
use crate::{applied, probe};

/// A service in a crash loop is up now and then. One that crashed after its update must stay up this long.
const RECOVERY: Duration = Duration::from_secs(30);

/// Answers a rollout, with a fresh try at the check.
pub async fn probe(surveyor: &Surveyor, monitor: &Monitor, Probe { round, stack, step, updated }: Probe) -> Health {
    let key = StepKey::new(&stack, &step);
    let examine = async |step: Step| {
        services(surveyor, &step, updated).await?;
        // Every round waits for every node, so one whose check is known to hang is not given its whole time again.
        let limit = if monitor.hangs(&key) { probe::SHORTEST_TRY } else { probe::time_limit(&step) };
        anyhow::Ok(check::run(&surveyor.state, &key, &step, limit).await?)
    };
    let health = match applied::step(&surveyor.state, &key) {
        Ok(None) => return Health { round, established: false, trouble: String::new() },
        Ok(Some(step)) => examine(step).await,
        Err(error) => Err(error.into()),
    };
    Health { round, established: true, trouble: health.err().map(|error| format!("{error:#}")).unwrap_or_default() }
}

/// Gives `None` if the step has never succeeded here.
pub async fn of(surveyor: &Surveyor, key: &StepKey) -> Option<anyhow::Result<()>> {
    let step = applied::step(&surveyor.state, key).transpose()?;
    let examine = async {
        let step = step?;
        services(surveyor, &step, false).await?;
        Ok(check::run(&surveyor.state, key, &step, probe::time_limit(&step)).await?)
    };
    Some(examine.await)
}

async fn services(surveyor: &Surveyor, step: &Step, updated: bool) -> anyhow::Result<()> {
    let ledger = surveyor.ledger()?;
    let amiss = survey::units::amiss(step, &ledger, &surveyor.bus).await?;
    if let Some((_, trouble)) = amiss.iter().find(|(service, _)| !service.stopped) {
        bail!("{trouble}");
    }
    for unit in step.services.iter().filter(|service| !service.stopped).map(|service| &service.unit) {
        if updated {
            let recovered = survey::units::status(unit, &ledger, &surveyor.bus).await?.recovered;
            ensure!(recovered.is_none_or(|ago| ago > RECOVERY), "{unit} has crashed since its update");
        }
        let is_unproven = ledger.units.get(unit).is_some_and(|record| record.unproven);
        ensure!(!is_unproven, "the last start of {unit} never became healthy");
    }
    Ok(())
}
