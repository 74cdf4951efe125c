//! How the ledger changes as a step applies. Pure.
//!
//! Each entry is made before the change that it describes, so a crash at any point leaves a ledger
//! that asks for too much to be done again, never too little.

use std::collections::BTreeSet;

use stoker_proto::file::Form;
use stoker_proto::{Service, Step};

use crate::files;
use crate::ledger::{Ledger, StepKey};
use crate::survey::{Action, Inputs, Work};

/// Before anything is touched: the step owns both what it had and what it will have.
pub fn begin(ledger: &mut Ledger, key: &StepKey, step: &Step, work: &Work) {
    let wanted = files::wanted(step, ledger);
    let written = work.write.iter().filter_map(|at| wanted.get(*at)).map(|wanted| &wanted.slot);
    ledger.reload_owed |= written.chain(&work.release).any(|slot| files::is_unit_path(&slot.path));
    ledger.clock += 1;

    let now = ledger.clock;
    let record = ledger.step(key);
    record.applied = None;
    record.changed_at = now;
    record.needs = work.needs.clone();
    record.inputs = work.inputs.own.clone();
    let held: BTreeSet<_> = record.slots.iter().map(|slot| (slot.path.clone(), slot.block.clone())).collect();
    record.slots.extend(
        wanted
            .into_iter()
            .map(|wanted| wanted.slot)
            .filter(|slot| !held.contains(&(slot.path.clone(), slot.block.clone()))),
    );
    record.units = work.retire.iter().chain(step.services.iter().map(|service| &service.unit)).cloned().collect();
    let blobs = step.files.iter().filter_map(|file| match &file.form {
        Some(Form::Blob(blob)) => Some(blob.digest.clone()),
        _ => None,
    });
    record.blobs = blobs.collect();
}

/// After the services that left the step have been dealt with.
pub fn retired(ledger: &mut Ledger, key: &StepKey, work: &Work) {
    ledger.step(key).units.retain(|unit| !work.retire.contains(unit));
    for unit in &work.retire {
        if ledger.others(key).any(|other| other.units.contains(unit)) {
            work.inputs.forget_gone(unit, ledger);
        } else {
            ledger.units.remove(unit);
        }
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

pub fn started(ledger: &mut Ledger, service: &Service, invocation: &str) {
    ledger.units.entry(service.unit.clone()).or_default().invocation = invocation.into();
}

pub fn succeed(ledger: &mut Ledger, key: &StepKey, step: &Step, work: &Work) {
    for service in &step.services {
        ledger.units.entry(service.unit.clone()).or_default().unproven = false;
    }
    let now = ledger.clock;
    let record = ledger.step(key);
    record.applied = Some(work.fingerprint.clone());
    record.succeeded_at = now;
}
