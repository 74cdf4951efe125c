//! Tells whether a step is up on this node: its services, and then its check.

mod check;
mod monitor;

use std::time::Duration;

use anyhow::{bail, ensure};
use stoker_model::protocol::{Health, HealthProbe};
use stoker_model::step::Step;

pub use self::monitor::Monitor;
use crate::inspect::Inspector;
use crate::ledger::StepKey;
use crate::{applied, probe, units};

/// A service in a crash loop is up now and then. One that crashed after its update must stay up this long.
const RECOVERY: Duration = Duration::from_secs(30);

/// Answers a rollout, with a fresh try at the check.
pub async fn probe(
    inspector: &Inspector,
    monitor: &Monitor,
    HealthProbe { stack, step, updated, .. }: HealthProbe,
) -> Health {
    let key = StepKey::new(&stack, &step);
    let examine = async |step: Step| {
        services(inspector, &step, updated).await?;
        // Every round waits for every node, so one whose check is known to hang is not given its whole time again.
        let limit = if monitor.hangs(&key) { probe::SHORTEST_TRY } else { probe::time_limit(&step) };
        anyhow::Ok(check::run(&inspector.state, &key, &step, limit).await?)
    };
    let health = match applied::step(&inspector.state, &key) {
        Ok(None) => return Health::New,
        Ok(Some(step)) => examine(step).await,
        Err(error) => Err(error.into()),
    };
    health.map_or_else(|error| Health::Trouble(format!("{error:#}")), |()| Health::Healthy)
}

/// Gives `None` if the step has never succeeded here.
pub async fn of(inspector: &Inspector, key: &StepKey) -> Option<anyhow::Result<()>> {
    let step = applied::step(&inspector.state, key).transpose()?;
    let examine = async {
        let step = step?;
        services(inspector, &step, false).await?;
        Ok(check::run(&inspector.state, key, &step, probe::time_limit(&step)).await?)
    };
    Some(examine.await)
}

async fn services(inspector: &Inspector, step: &Step, updated: bool) -> anyhow::Result<()> {
    let ledger = inspector.ledger()?;
    let amiss = units::amiss(step, &ledger, &inspector.bus).await?;
    if let Some((_, trouble)) = amiss.iter().find(|(service, _)| !service.stopped) {
        bail!("{trouble}");
    }
    for unit in step.services.iter().filter(|service| !service.stopped).map(|service| &service.unit) {
        if updated {
            let recovered = units::status(unit, &ledger, &inspector.bus).await?.recovered;
            ensure!(recovered.is_none_or(|ago| ago > RECOVERY), "{unit} has crashed since its update");
        }
        let is_unproven = ledger.units.get(unit).is_some_and(|record| record.unproven);
        ensure!(!is_unproven, "the last start of {unit} never became healthy");
    }
    Ok(())
}
