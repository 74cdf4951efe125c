//! A reboot takes every step on the node down. The task keeps its place in the batch until they are back.

use std::time::Duration;

use super::Bench;
use super::failure::Failure;
use crate::journal::Reboot;
use crate::ledger::{Ledger, StepKey};
use crate::survey::Surveyor;
use crate::{facts, health};

const LOOK_AGAIN: Duration = Duration::from_millis(500);

fn surveyor(bench: &Bench) -> Surveyor {
    Surveyor::new(bench.state.clone(), Default::default())
}

/// Notes which of the other steps are healthy.
pub async fn prepare(own: &StepKey, ledger: &Ledger, bench: &Bench) -> anyhow::Result<Reboot> {
    let (surveyor, mut healthy) = (surveyor(bench), Vec::new());
    for key in ledger.steps.keys().filter(|key| *key != own) {
        if matches!(health::of(&surveyor, key, false).await, Some(Ok(()))) {
            healthy.push(key.to_string());
        }
    }
    Ok(Reboot { boot: facts::boot()?, healthy, ..Reboot::default() })
}

pub async fn await_return(reboot: &Reboot, bench: &mut Bench) -> Result<(), Failure> {
    let surveyor = surveyor(bench);
    for key in reboot.healthy.iter().cloned().map(StepKey::from) {
        while let Some(Err(trouble)) = health::of(&surveyor, &key, false).await {
            let reason = format!("the step {key} is not back after the reboot: {trouble:#}");
            bench.entry.set_waiting(&reason);
            bench.stop.pause(LOOK_AGAIN).await.map_err(|failure| failure.context(&reason))?;
        }
    }
    bench.entry.set_waiting("");
    Ok(())
}
