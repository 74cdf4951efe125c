//! How the ledger changes as a step applies. Pure.
//!
//! Each entry is made before the change that it describes, so a crash at any point leaves a ledger
//! that asks for too much to be done again, never too little.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::job::Job;
use stoker_model::step::{Form, Service, Step};

use super::{Action, Diff, Inputs, Leaving};
use crate::files;
use crate::ledger::{Ledger, Spent, StepKey, StepRecord, UnitRecord};
use crate::systemd::{Enablement, UnitStatus};

/// Notes how a unit is, unless that is known from before Stoker first touched it, by any of its names.
pub fn found(ledger: &mut Ledger, unit: &str, status: &UnitStatus) {
    let same_unit = ledger.units.iter().find(|(name, _)| *name != unit && ledger.real_name(name) == status.name);
    let (was_running, was_enabled) = match same_unit {
        Some((_, record)) => (record.was_running, record.was_enabled),
        None => (status.running(), status.enablement == Enablement::Enabled),
    };
    let had_no_socket = status.listening_sockets.is_empty();
    let record = UnitRecord { was_running, was_enabled, had_no_socket, ..UnitRecord::default() };
    ledger.units.entry(unit.into()).or_insert(record);
    ledger.note_real_name(unit, &status.name);
}

/// Before anything is touched: the step owns both what it had and what it will have.
pub fn begin(ledger: &mut Ledger, key: &StepKey, step: &Step, work: &Diff) {
    let wanted = files::wanted(key, step, ledger);
    let written = work.write.iter().filter_map(|at| wanted.get(*at)).map(|wanted| &wanted.slot);
    ledger.reload_owed |= written.chain(&work.release).any(|slot| work.calls_for_reload(&slot.path));
    let secret: BTreeSet<_> =
        wanted.iter().filter(|wanted| wanted.slot.secret).map(|wanted| wanted.slot.path.clone()).collect();
    ledger.clock += 1;

    let now = ledger.clock;
    let record = ledger.step(key);
    record.applied = None;
    record.changed_at = now;
    if work.warrants_reboot {
        record.altered_at = now;
    }
    record.needs = work.needs.clone();
    record.inputs = work.inputs.own.clone();
    let positions: BTreeMap<_, _> = record.slots.iter().enumerate().map(|(at, slot)| (slot.place(), at)).collect();
    let held_at: Vec<_> = wanted.iter().map(|wanted| positions.get(&wanted.slot.place()).copied()).collect();
    for (wanted, held_at) in wanted.into_iter().zip(held_at) {
        match held_at {
            // Either the old content or the new may be there after a crash.
            Some(at) => record.slots[at].contents.extend([wanted.content()]),
            None => record.slots.push(wanted.into_slot()),
        }
    }
    record.units = record
        .units
        .iter()
        .filter(|unit| work.retire.iter().any(|(leaving, _)| leaving == *unit))
        .chain(step.services.iter().map(|service| &service.unit))
        .cloned()
        .collect();
    for slot in &mut record.slots {
        slot.secret |= secret.contains(&slot.path);
    }
    // The last good job's stay too, for `confirm` to go back to.
    record.blobs.extend(blobs(step));
}

fn blobs(step: &Step) -> impl Iterator<Item = String> {
    step.files
        .iter()
        .filter_map(|file| if let Form::Blob(blob) = &file.form { Some(blob.digest.clone()) } else { None })
}

/// After what left the step has been dealt with.
pub fn retired(ledger: &mut Ledger, key: &StepKey, work: &Diff) {
    let record = ledger.step(key);
    record.slots.retain(|slot| !work.release.iter().any(|released| released.same_place(slot)));
    record.units.retain(|unit| work.retire.iter().all(|(leaving, _)| leaving != unit));
    for (unit, leaving) in &work.retire {
        work.inputs.forget_gone(unit, ledger);
        let as_found =
            *leaving == Leaving::Stop || ledger.units.get(unit).is_some_and(|unit| unit.started_with.is_empty());
        if as_found && !ledger.steps.values().any(|record| record.units.contains(unit)) {
            ledger.units.remove(unit);
        }
    }
}

/// After a step has been taken off the node.
pub fn removed(ledger: &mut Ledger, job: &Job) {
    let key = StepKey::of(job);
    if let Some(StepRecord { once: true, outputs: Some(outputs), .. }) = ledger.steps.remove(&key) {
        ledger.spent.insert(key, Spent { incarnation: job.incarnation.clone(), outputs });
    }
}

/// Before a service is started, restarted, reloaded or left alone.
pub fn starting(ledger: &mut Ledger, inputs: &Inputs, service: &Service, action: &Action) {
    let started_with = inputs.started_with(service, action, ledger);
    let unit = ledger.units.entry(service.unit.clone()).or_default();
    unit.started_with = started_with;
    unit.started_at = ledger.clock;
    unit.unproven |= *action != Action::Keep;
}

/// After a reboot, which has started the service with what is on the node.
pub fn booted(ledger: &mut Ledger, inputs: &Inputs, service: &Service) {
    starting(ledger, inputs, service, &Action::Start);
    ledger.units.entry(service.unit.clone()).or_default().unproven = false;
}

pub fn started(ledger: &mut Ledger, service: &Service, invocation: &str) {
    ledger.units.entry(service.unit.clone()).or_default().invocation = invocation.into();
    let real_name = ledger.real_name(&service.unit).to_owned();
    ledger.restarts_owed.remove(&real_name);
}

pub fn succeed(ledger: &mut Ledger, key: &StepKey, step: &Step, work: &Diff) {
    for service in &step.services {
        ledger.units.entry(service.unit.clone()).or_default().unproven = false;
    }
    let now = ledger.clock;
    let record = ledger.step(key);
    record.applied = Some(work.fingerprint.clone());
    record.succeeded_at = now;
    record.reboot_owed = None;
    record.blobs = blobs(step).collect();
}
