//! Restarts, stops or starts the services of a step, as that last succeeded. No file changes, and no step that needs this
//! one becomes due.

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::job::{Job, ServiceAction};

use crate::attempt::{AttemptContext, Failure};
use crate::ledger::StepKey;
use crate::resources::{self, Applying, Impact, LedgerAccess};
use crate::systemd::Bus;
use crate::{applied, load, units};

const JOB_POLL: Duration = Duration::from_millis(250);

pub(super) async fn act(action: ServiceAction, job: &Job, context: &mut AttemptContext) -> Result<(), Failure> {
    let key = StepKey::of(job);
    let bus = Bus::default();
    let ledger = load::ledger_to_change(&context.state, &bus).await?;
    if !ledger.steps.contains_key(&key) {
        return Ok(());
    }
    let last = applied::load(&context.state, &key).map_err(anyhow::Error::from)?.unwrap_or_default();
    let mut applying = Applying {
        job: &Job { settle: last.settle, ..job.clone() },
        key: &key,
        step: &last.work.step().cloned().unwrap_or_default(),
        impact: &Impact::default(),
        ledger,
        context,
        bus: &bus,
        drained: BTreeSet::new(),
        access: LedgerAccess::Kept,
        unvalidated: Default::default(),
    };
    applying.record().drained = action == ServiceAction::Stop;
    applying.save()?;
    let done = match action {
        ServiceAction::Restart => resources::restart_services(&mut applying).await,
        ServiceAction::Start => resources::start_services(&mut applying).await,
        ServiceAction::Stop => stop(&mut applying).await,
    };
    let saved = applying.save();
    done?;
    Ok(saved?)
}

async fn stop(applying: &mut Applying<'_>) -> Result<(), Failure> {
    for (unit, status) in units::to_drain(applying.job, &applying.ledger, applying.bus).await? {
        if status.running() {
            applying.drain(&unit).await?;
        }
        let context = &mut *applying.context;
        context.log.note(format_args!("stopping {unit}, since the node is drained"));
        let stop =
            async { Ok(units::stop_and_disable(applying.bus, &status, &applying.ledger, &mut context.log).await?) };
        context.stop.or(stop).await?;
        await_job(&status.name, applying).await?;
    }
    Ok(())
}

/// The operator may switch the node off next, which would cut a backup short.
async fn await_job(timer: &str, applying: &mut Applying<'_>) -> Result<(), Failure> {
    let bus = applying.bus;
    let running_job = async || anyhow::Ok(bus.status(timer).await?.running_job().map(|job| job.name.clone()));
    let Some(job) = running_job().await? else { return Ok(()) };
    applying.context.log.note(format_args!("waiting for {job} to finish"));
    let wait = async {
        while running_job().await?.is_some() {
            tokio::time::sleep(JOB_POLL).await;
        }
        Ok(())
    };
    applying.context.stop.or(wait).await
}
