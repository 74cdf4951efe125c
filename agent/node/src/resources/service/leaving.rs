//! Deals with the units that leave a step.

use std::collections::BTreeSet;

use stoker_model::job::Work;

use super::restart::{Fate, LeavingUnit};
use crate::attempt::Failure;
use crate::resources::applying::Applying;
use crate::systemd::{Activity, Companion, Enablement, UnitStatus};
use crate::units::{self, failure};

/// Before the step's files change.
pub async fn stop_what_left(applying: &mut Applying<'_>, leaving: &[LeavingUnit]) -> Result<(), Failure> {
    for LeavingUnit { unit, fate } in leaving {
        if is_last_owner(applying, unit) {
            units::let_start(applying.bus, applying.ledger.real_name(unit)).await?;
        }
        let status = applying.status(unit).await?;
        if *fate != Fate::Stay && status.running() {
            applying.drain(unit).await?;
        }
        if let Some(record) = applying.ledger.units.get(unit)
            && is_last_owner(applying, unit)
            && status.enablement != Enablement::Masked
        {
            units::set_boot(applying.bus, &status, record.was_enabled && status.loaded).await?;
        }
        if *fate == Fate::Stop && !status.refuses_stop {
            stop_for_good(applying, unit, &status).await?;
        }
    }
    Ok(())
}

/// With it go the services that it has started as a socket, and those whose unit file leaves too.
async fn stop_for_good(applying: &mut Applying<'_>, unit: &str, status: &UnitStatus) -> Result<(), Failure> {
    applying.context.log.note(format_args!("stopping {unit}, which has left the step"));
    let declared = |companion: &&Companion| is_still_declared(applying, &companion.status.name);
    let staying: Vec<_> = status.companions.iter().filter(declared).map(|it| it.status.name.as_str()).collect();
    let goes = |companion: &Companion| {
        let UnitStatus { name, file, .. } = &companion.status;
        let loses_file = applying.impact.released.iter().any(|owned| owned.block.is_none() && owned.path == *file);
        (companion.is_socket_activated() || loses_file) && !staying.contains(&name.as_str())
    };
    // A socket that has come with the service would start it again.
    let had_no_socket = applying.ledger.units.get(unit).is_some_and(|record| record.had_no_socket);
    let sockets: Vec<_> =
        if had_no_socket { units::undeclared_sockets(status, &applying.ledger).collect() } else { Vec::new() };
    let stop = async {
        for socket in sockets {
            units::stop(applying.bus, &applying.bus.status(socket).await?).await?;
        }
        Ok(units::stop_with_companions(applying.bus, status, goes).await?)
    };
    for name in applying.context.stop.or(stop).await? {
        applying.context.log.note(format_args!("stopped {name}, which {unit} had started"));
    }
    Ok(())
}

/// Whether this step or another will have the unit, by any name, once this step has applied.
fn is_still_declared(applying: &Applying<'_>, unit: &str) -> bool {
    let real_name = applying.ledger.real_name(unit);
    applying.step.services.iter().any(|service| applying.ledger.real_name(&service.unit) == real_name)
        || applying.ledger.is_shared(unit, applying.key)
}

fn is_last_owner(applying: &Applying<'_>, unit: &String) -> bool {
    applying.ledger.steps.get(applying.key).is_some_and(|record| record.units.contains(unit))
        && !is_still_declared(applying, unit)
}

/// After the step's files have changed.
pub async fn settle_what_left(applying: &mut Applying<'_>, leaving: &[LeavingUnit]) -> Result<(), Failure> {
    for LeavingUnit { unit, fate } in leaving.iter().rev() {
        if *fate == Fate::Stop {
            stop_what_refused(applying, unit).await?;
        } else {
            revive(applying, unit, *fate).await?;
        }
    }
    Ok(())
}

/// `RefuseManualStop` may have gone with the step's files.
async fn stop_what_refused(applying: &mut Applying<'_>, unit: &str) -> Result<(), Failure> {
    let status = applying.status(unit).await?;
    if !status.refuses_stop || status.activity == Activity::Down {
        return Ok(());
    }
    applying.reload_if_owed().await?;
    let status = applying.status(unit).await?;
    if status.refuses_stop {
        applying.context.log.note(format_args!("{unit} has RefuseManualStop, and runs on until the next boot"));
        return Ok(());
    }
    stop_for_good(applying, unit, &status).await
}

/// A unit that ran before Stoker, or that another step wants running, runs on as it would without this step.
async fn revive(applying: &mut Applying<'_>, unit: &String, fate: Fate) -> Result<(), Failure> {
    let status = applying.status(unit).await?;
    let record = applying.ledger.units.get(unit).cloned().unwrap_or_default();
    let is_wanted = units::is_wanted_by_others(unit, applying.key, &applying.ledger, &applying.context.state)
        || (record.was_running && !is_still_declared(applying, unit));
    let is_sound = status.running() && status.fault().is_none() && !record.unproven;
    let is_outdated = status.running() && fate == Fate::Restart;
    if !is_outdated && (is_sound || !is_wanted || !status.loaded) {
        return Ok(());
    }
    applying.reload_if_owed().await?;
    applying.context.log.note(format_args!("starting {unit} again, without this step's settings"));
    let since = std::time::SystemTime::now();
    let status = applying.status(unit).await?;
    let revive = async {
        if status.refuses_stop && status.running() {
            // A unit that can be neither restarted nor reloaded runs on as it is.
            return Ok(units::reload(applying.bus, &status).await.unwrap_or(true));
        }
        Ok(units::restart(applying.bus, &status, |_| false).await?)
    };
    let done = applying.context.stop.or(revive).await?;
    let status = applying.status(unit).await?;
    if done && status.running() {
        applying.ledger.units.entry(unit.clone()).or_default().unproven = false;
        return Ok(());
    }
    let failure = failure(&format!("{unit} did not start without this step's settings"), &status, since);
    // Another step has the unit, and this one had changed nothing for it.
    let is_others_doing = fate == Fate::Stay && applying.ledger.is_shared(unit, applying.key);
    if has_siblings_to_remove(applying) {
        applying.ledger.node.starts_owed.insert(unit.clone());
    } else if !is_others_doing {
        return Err(failure);
    }
    applying.context.log.note(failure.message());
    Ok(())
}

/// Whether a file of another step of the stack may be what keeps a unit down. Steps are removed last first, so the
/// step with the configuration comes after the one with the service.
fn has_siblings_to_remove(applying: &Applying<'_>) -> bool {
    let mut siblings =
        applying.ledger.steps.iter().filter(|(key, _)| *key != applying.key && key.stack() == applying.job.stack);
    matches!(applying.job.work, Work::Remove(_)) && siblings.any(|(_, sibling)| !sibling.paths.is_empty())
}

/// A file that has just been put back may be what had broken a unit that this step does not declare. So each
/// failed unit that should run gets another start. If that fails too, the cause is not this step's.
pub async fn restart_failed_units(applying: &mut Applying<'_>) -> Result<(), Failure> {
    if applying.impact.released.is_empty() {
        return Ok(());
    }
    let of_other_stacks = applying.ledger.steps.iter().filter(|(key, _)| key.stack() != applying.job.stack);
    let candidates: BTreeSet<_> = of_other_stacks
        .flat_map(|(_, record)| &record.units)
        .chain(&applying.ledger.node.starts_owed)
        .cloned()
        .collect();
    for unit in candidates {
        let status = applying.status(&unit).await?;
        let is_owed = applying.ledger.node.starts_owed.remove(&unit);
        if !status.failing
            || !(is_owed || units::is_wanted_by_others(&unit, applying.key, &applying.ledger, &applying.context.state))
        {
            continue;
        }
        applying.reload_if_owed().await?;
        let restart = async { Ok(units::restart(applying.bus, &status, |_| false).await.unwrap_or(false)) };
        if applying.context.stop.or(restart).await? {
            applying.context.log.note(format_args!("started {unit}, which had failed"));
            if let Some(record) = applying.ledger.units.get_mut(&unit) {
                record.unproven = false;
            }
        } else {
            applying
                .context
                .log
                .note(format_args!("{unit} has failed, and does not start without this step's files either"));
            if is_owed && has_siblings_to_remove(applying) {
                applying.ledger.node.starts_owed.insert(unit);
            }
        }
    }
    Ok(())
}
