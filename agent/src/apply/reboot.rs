//! A reboot takes every step on the node down. The task keeps its place in the batch until they are back.

use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::Bench;
use super::failure::Failure;
use crate::journal::Reboot;
use crate::ledger::{Ledger, StepKey};
use crate::survey::Surveyor;
use crate::{facts, health};

const LOOK_AGAIN: Duration = Duration::from_millis(500);
const LOOKS_AT_ONCE: usize = 8;

fn surveyor(bench: &Bench) -> Surveyor {
    Surveyor::new(bench.state.clone(), Default::default())
}

/// Notes which of the other steps are healthy.
pub async fn prepare(own: &StepKey, ledger: &Ledger, bench: &Bench) -> anyhow::Result<Reboot> {
    let surveyor = surveyor(bench);
    let if_healthy = async |key: &StepKey| health::of(&surveyor, key).await?.ok().map(|()| key.to_string());
    let looks = stream::iter(ledger.steps.keys().filter(|key| *key != own)).map(if_healthy).buffered(LOOKS_AT_ONCE);
    let healthy = looks.filter_map(std::future::ready).collect().await;
    Ok(Reboot { boot: facts::boot()?, healthy, ..Reboot::default() })
}

pub async fn await_return(reboot: &Reboot, bench: &mut Bench) -> Result<(), Failure> {
    let surveyor = surveyor(bench);
    for key in reboot.healthy.iter().cloned().map(StepKey::from) {
        while let Some(Err(trouble)) = health::of(&surveyor, &key).await {
            let reason = format!("the step {key} is not back after the reboot: {trouble:#}");
            bench.entry.set_waiting(&reason);
            bench.stop.pause(LOOK_AGAIN).await.map_err(|failure| failure.context(&reason))?;
        }
    }
    bench.entry.set_waiting("");
    Ok(())
}
