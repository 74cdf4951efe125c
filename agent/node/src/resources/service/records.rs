//! How the ledger's records of units change as a step applies. Pure.

use stoker_model::step::{Service, Step};

use super::restart::{Action, Fate, Inputs, LeavingUnit};
use crate::ledger::{Ledger, StepKey, UnitRecord, Version};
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

/// After the units that leave the step have been dealt with.
pub fn left(ledger: &mut Ledger, key: &StepKey, inputs: &Inputs, leaving: &[LeavingUnit]) {
    ledger.step(key).units.retain(|unit| leaving.iter().all(|leaving| leaving.unit != *unit));
    for LeavingUnit { unit, fate } in leaving {
        inputs.forget_gone(unit, ledger);
        let is_as_found =
            *fate == Fate::Stop || ledger.units.get(unit).is_some_and(|unit| unit.started_with.is_empty());
        if is_as_found && !ledger.steps.values().any(|record| record.units.contains(unit)) {
            ledger.units.remove(unit);
        }
    }
}

/// Before a service is started, restarted, reloaded or left alone.
pub fn starting(ledger: &mut Ledger, inputs: &Inputs, service: &Service, action: &Action) {
    let started_with = inputs.started_with(service, action, ledger);
    let unit = ledger.units.entry(service.unit.clone()).or_default();
    unit.started_with = started_with;
    unit.started_at = ledger.node.clock;
    unit.unproven |= *action != Action::Keep;
}

/// After an action that has failed, and has left the service running. `before` is its record from before [`starting`].
pub fn refused(ledger: &mut Ledger, service: &Service, action: &Action, mut before: UnitRecord) {
    let unit = ledger.units.entry(service.unit.clone()).or_default();
    match action {
        // It could not be stopped, as a busy mount cannot, so a rollback has nothing to restart.
        Action::Restart(_) => *unit = before,
        // It may have read some of the change. So the next attempt reloads it, whichever way that goes. A restart would
        // take it down over a configuration that it has just refused.
        Action::Reload(_) => {
            for (input, version) in &unit.started_with {
                if before.started_with.get(input) != Some(version) {
                    before.started_with.insert(input.clone(), Version::unknown());
                }
            }
            *unit = before;
        }
        _ => {}
    }
}

/// After a reboot, which has started the service with what is on the node.
pub fn booted(ledger: &mut Ledger, inputs: &Inputs, service: &Service) {
    starting(ledger, inputs, service, &Action::Start);
    ledger.units.entry(service.unit.clone()).or_default().unproven = false;
}

pub fn started(ledger: &mut Ledger, service: &Service, invocation: &str) {
    ledger.units.entry(service.unit.clone()).or_default().invocation = invocation.into();
    let real_name = ledger.real_name(&service.unit).to_owned();
    ledger.node.restarts_owed.remove(&real_name);
}

/// After the step's services have stayed up, and its checks have passed.
pub fn proved(ledger: &mut Ledger, step: &Step) {
    for service in &step.services {
        ledger.units.entry(service.unit.clone()).or_default().unproven = false;
    }
}
