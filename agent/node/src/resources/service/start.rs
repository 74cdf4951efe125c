//! Starts a step's services, around a reboot if there is one, and waits for the step's check.

use std::time::Duration;

use stoker_model::protocol::Outcome;
use stoker_model::step::Service;
use tokio::time::Instant;

use super::records;
use super::restart::{Action, Inputs};
use super::supervisor::{Supervisor, in_start_order};
use crate::attempt::{Failure, check};
use crate::resources::applying::Applying;
use crate::systemd::UnitStatus;
use crate::units;

/// Leaves the services for the boot to start, with all that the step has written.
pub async fn prepare_for_reboot(applying: &mut Applying<'_>) -> Result<(), Failure> {
    reload_if_stale(applying).await?;
    applying.drain_for_reboot().await?;
    for service in &applying.step.services {
        let status = applying.status(&service.unit).await?;
        units::let_start(applying.bus, &status.name).await?;
        units::set_boot(applying.bus, &status, !service.stopped).await?;
    }
    Ok(())
}

pub async fn await_boot(applying: &mut Applying<'_>, inputs: &Inputs) -> Result<(), Failure> {
    for service in &applying.step.services {
        while applying.bus.has_job(applying.ledger.real_name(&service.unit)).await? {
            applying.context.stop.pause(Duration::from_millis(100)).await?;
        }
        // A service that has read a file which the boot lost is restarted like any other.
        if !applying.impact.writes_files {
            records::booted(&mut applying.ledger, inputs, service);
        }
    }
    Ok(())
}

/// A shutdown may stop the services before it stops this unit, and that is no failure of theirs.
pub async fn start(applying: &mut Applying<'_>, inputs: &Inputs) -> Result<(), Failure> {
    let Err(failure) = start_and_prove(applying, inputs).await else { return Ok(()) };
    let state = applying.bus.call(|systemd| async move { systemd.is_shutting_down().await });
    let shutting_down =
        failure.is_failed() && matches!(tokio::time::timeout(Duration::from_secs(1), state).await, Ok(Ok(true)));
    Err(if shutting_down {
        Failure::new(Outcome::Interrupted, "the node was shut down before the step had finished".into())
    } else {
        failure
    })
}

async fn start_and_prove(applying: &mut Applying<'_>, inputs: &Inputs) -> Result<(), Failure> {
    reload_if_stale(applying).await?;
    let step = applying.step;
    // A package or the script may have brought a unit, or made its name an alias.
    if applying.impact.may_change_anything() {
        let observed = units::observe(step, &applying.ledger, applying.bus).await?;
        units::refuse_conflicts(applying.job, step, &observed, &applying.ledger, &applying.context.state)?;
    }
    let mut supervisor = Supervisor::new(applying.bus, step, applying.impact);
    let mut acted = false;
    let mut restarted_instance: Option<&str> = None;
    for service in in_start_order(step) {
        let status = restore_alias(applying, service).await?;
        if applying.impact.is_due && service.has_directives {
            units::verify_directives(service)?;
        }
        let action = inputs.action(service, &status, &applying.ledger);
        if action.disrupts()
            && !service.instance.is_empty()
            && let Some(earlier) = restarted_instance.take_if(|earlier| *earlier != service.instance)
        {
            await_instance(earlier, &supervisor, applying).await?;
        }
        if action != Action::Keep && !service.stopped && !service.instance.is_empty() {
            restarted_instance = Some(&service.instance);
        }
        if action.halts() {
            applying.drain(&service.unit).await?;
        }
        records::found(&mut applying.ledger, &service.unit, &status);
        let record_before = applying.ledger.units.get(&service.unit).cloned().unwrap_or_default();
        records::starting(&mut applying.ledger, inputs, service, &action);
        if action != Action::Keep {
            applying.save()?;
        }
        let act = supervisor.act(service, status.clone(), &action, &applying.ledger, &mut applying.context.log);
        let acted_on = applying.context.stop.or(act).await;
        if acted_on.is_err() && is_in_same_start(applying, &status).await {
            records::refused(&mut applying.ledger, service, &action, record_before);
        }
        let invocation = acted_on?;
        records::started(&mut applying.ledger, service, &invocation);
        // What the script started is as new as what Stoker did, and a service in a crash loop is up now and then.
        acted |= !service.stopped && (action != Action::Keep || applying.impact.is_due);
    }

    let settled_at = Instant::now() + if acted { applying.job.settle } else { Duration::ZERO };
    let checks = check::pass(step.checks.iter(), &step.shell, &applying.context.scripts);
    applying.context.stop.or(supervisor.stay_up_through(&applying.ledger, checks)).await?;
    if settled_at <= Instant::now() {
        return Ok(());
    }
    applying.begin_settling()?;
    let settled = async {
        tokio::time::sleep_until(settled_at).await;
        Ok(())
    };
    applying.context.stop.or(supervisor.stay_up_through(&applying.ledger, settled)).await
}

/// The next instance goes down only once this one has passed its own checks. Without any, it must settle.
async fn await_instance(
    instance: &str,
    supervisor: &Supervisor<'_>,
    applying: &mut Applying<'_>,
) -> Result<(), Failure> {
    let checks: Vec<_> = applying.step.checks.iter().filter(|check| check.instance == instance).collect();
    let settle = if checks.is_empty() { applying.job.settle } else { Duration::ZERO };
    let proof = async {
        tokio::time::sleep(settle).await;
        check::pass(checks.into_iter(), &applying.step.shell, &applying.context.scripts).await
    };
    applying.context.stop.or(supervisor.stay_up_through(&applying.ledger, proof)).await
}

/// The script may have installed or changed a unit.
async fn reload_if_stale(applying: &mut Applying<'_>) -> anyhow::Result<()> {
    if !applying.ledger.node.reload_owed {
        let units = units::observe(applying.step, &applying.ledger, applying.bus).await?;
        applying.ledger.node.reload_owed = units.iter().any(|unit| {
            unit.stale || !unit.loaded || unit.companions.iter().any(|it| it.status.stale || !it.status.loaded)
        });
    }
    applying.reload_if_owed().await
}

async fn is_in_same_start(applying: &Applying<'_>, before: &UnitStatus) -> bool {
    let Ok(now) = applying.bus.status(&before.name).await else { return false };
    before.running()
        && now.running()
        && now.invocation == before.invocation
        && !matches!(applying.bus.has_job(&before.name).await, Ok(true))
}

/// Gives the service's status. Enabling a unit makes its aliases anew, and systemd reads an alias's drop-ins only
/// after a reload.
async fn restore_alias(applying: &mut Applying<'_>, service: &Service) -> anyhow::Result<UnitStatus> {
    let status = applying.status(&service.unit).await?;
    if status.name == service.unit || service.stopped || !status.boot_differs(true) {
        return Ok(status);
    }
    units::set_boot(applying.bus, &status, true).await?;
    applying.ledger.node.reload_owed = true;
    applying.reload_if_owed().await?;
    applying.status(&service.unit).await
}
