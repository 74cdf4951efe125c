//! A reboot takes every step on the node down. The task keeps its slot in the batch until they are back.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use stoker_model::protocol::Health;

use crate::attempt::{AttemptContext, Failure};
use crate::facts;
use crate::health::Monitor;
use crate::inspect::Inspector;
use crate::journal::Reboot;
use crate::ledger::{Ledger, StepKey};

const LOOK_AGAIN: Duration = Duration::from_millis(500);
const LOOKS_AT_ONCE: usize = 8;

fn monitor(context: &AttemptContext) -> Monitor {
    Monitor::new(Inspector::new(context.state.clone(), Default::default()).into())
}

/// Notes which of the other steps are healthy.
pub async fn prepare(own: &StepKey, ledger: &Ledger, context: &AttemptContext) -> anyhow::Result<Reboot> {
    let monitor = monitor(context);
    let if_healthy =
        async |key: &StepKey| (monitor.health(key, false).await == Health::Healthy).then(|| key.to_string());
    let looks = stream::iter(ledger.steps.keys().filter(|key| *key != own)).map(if_healthy).buffered(LOOKS_AT_ONCE);
    let healthy = looks.filter_map(std::future::ready).collect().await;
    Ok(Reboot { boot: facts::boot()?, healthy, ..Reboot::default() })
}

pub async fn await_return(reboot: &Reboot, context: &mut AttemptContext) -> Result<(), Failure> {
    let monitor = monitor(context);
    for key in reboot.healthy.iter().cloned().map(StepKey::from) {
        while let Health::Unhealthy { reason, .. } = monitor.health(&key, false).await {
            let reason = format!("the step {key} is not back after the reboot: {reason}");
            context.entry.set_waiting(&reason);
            context.stop.pause(LOOK_AGAIN).await.map_err(|failure| failure.context(&reason))?;
        }
    }
    context.entry.set_waiting("");
    Ok(())
}
