//! When a service must restart. Pure.
//!
//! The ledger holds what each service was last started with. A restart is due while that differs from
//! what is there now, so none is forgotten after a failure, and none happens for a change that was
//! taken back before it reached the service.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use stoker_model::step::{OnChange, Service};

use crate::ledger::{Input, InputKey, Ledger, StepKey, UnitRecord, Version};
use crate::resources::impact::Comparison;
use crate::systemd::{Activity, UnitStatus};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Keep,
    Start,
    /// The unit is active, and has this [fault](UnitStatus::fault). Its members that are down are started.
    Repair(String),
    /// With the reason.
    Restart(String),
    /// A socket goes on listening, and the service behind it is restarted.
    RestartServer(String),
    Reload(String),
    Stop,
}

impl Action {
    /// Whether it stops a process.
    pub fn halts(&self) -> bool {
        matches!(self, Self::Restart(_) | Self::RestartServer(_) | Self::Stop)
    }

    /// Whether the unit goes on with the inputs that it was started with.
    fn leaves_it_running(&self) -> bool {
        matches!(self, Self::Keep | Self::Repair(_))
    }

    pub fn disrupts(&self) -> bool {
        self.halts() || matches!(self, Self::Reload(_))
    }
}

/// A unit that a step lets go of.
#[derive(Clone, Debug)]
pub struct LeavingUnit {
    pub unit: String,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// Stoker started it, and no other step has it.
    Stop,
    /// It goes on, without settings that it now runs with.
    Restart,
    Stay,
}

/// Whether a change of the input calls for a restart of the unit, or of the service behind a socket. A timer or a
/// mount runs none of the step's code, so it depends on its own unit files alone.
fn concerns(input: &InputKey, unit: &str) -> bool {
    runs_code(unit) || defines(input, unit)
}

fn runs_code(unit: &str) -> bool {
    [".service", ".target", ".socket"].iter().any(|kind| unit.ends_with(kind))
}

/// Whether the input is the unit's file, its template, or a drop-in for either.
fn defines(input: &InputKey, unit: &str) -> bool {
    let template =
        unit.split_once('@').zip(unit.rsplit_once('.')).map(|((name, _), (_, kind))| format!("{name}@.{kind}"));
    let path = input.path().and_then(Path::to_str).unwrap_or_default();
    let is_file_of = |unit: &str| path.ends_with(&format!("/{unit}")) || path.contains(&format!("/{unit}.d/"));
    input.defined_unit() == Some(unit) || is_file_of(unit) || template.as_deref().is_some_and(is_file_of)
}

/// Whether only a start picks up the input, as for a limit in a drop-in, or a user's groups.
fn is_read_at_start(input: &InputKey, unit: &str) -> bool {
    defines(input, unit) || matches!(input, InputKey::User(_))
}

/// All that a step's services depend on.
#[derive(Debug)]
pub struct Inputs {
    key: StepKey,
    own: BTreeMap<InputKey, Input>,
    /// Those of the steps that it needs, and of the steps that they need.
    needed: BTreeMap<InputKey, Input>,
    /// An operator wants the services restarted, whatever they were started with.
    pub forces_restart: bool,
}

impl Inputs {
    pub fn new(key: &StepKey, own: BTreeMap<InputKey, Input>, needs: &BTreeSet<StepKey>, ledger: &Ledger) -> Self {
        let mut needed = BTreeMap::new();
        let mut seen = BTreeSet::from([key]);
        let mut next: Vec<_> = needs.iter().collect();
        while let Some(need) = next.pop() {
            if let Some(record) = ledger.steps.get(need)
                && seen.insert(need)
            {
                needed.extend(record.inputs.clone());
                next.extend(&record.needs);
            }
        }
        Self { key: key.clone(), own, needed, forces_restart: false }
    }

    /// The inputs of one service: not its siblings' definitions, nor the files that are nothing to it.
    fn watched(&self, service: &Service) -> impl Iterator<Item = (&InputKey, &Input)> {
        let definition = InputKey::definition_of(service);
        let own = self.own.iter().filter(move |(name, _)| name.defined_unit().is_none() || **name == definition);
        let needed = self.needed.iter().filter(|(name, _)| !self.own.contains_key(*name));
        let unit = service.unit.clone();
        let instance = service.instance.clone();
        own.chain(needed).filter(move |(name, input)| concerns(name, &unit) && input.notify.reaches(&instance))
    }

    /// An input of this name that any step has.
    fn current<'a>(&'a self, name: &InputKey, ledger: &'a Ledger) -> Option<&'a Input> {
        self.own
            .get(name)
            .or_else(|| self.needed.get(name))
            .or_else(|| ledger.others(&self.key).find_map(|other| other.inputs.get(name)))
    }

    /// Drops from the record of a unit that has left the step what is the step's, or is no longer on the node.
    pub fn forget_gone(&self, unit: &str, ledger: &mut Ledger) {
        if let Some(mut record) = ledger.units.remove(unit) {
            record.started_with.retain(|name, _| !self.own.contains_key(name) && self.current(name, ledger).is_some());
            ledger.units.insert(unit.into(), record);
        }
    }

    pub fn action(&self, service: &Service, status: &UnitStatus, ledger: &Ledger) -> Action {
        if service.stopped {
            return if status.activity == Activity::Down { Action::Keep } else { Action::Stop };
        }
        if !status.running() {
            return match status.live_servers().next() {
                Some(server) => Action::Restart(format!("{} runs without it", server.status.name)),
                None => Action::Start,
            };
        }
        let blank = UnitRecord::default();
        let unit = ledger.units.get(&service.unit).unwrap_or(&blank);
        if ledger.node.restarts_owed.contains(&status.name) && !status.refuses_stop {
            return Action::Restart("its package was upgraded".into());
        }
        if self.forces_restart && runs_code(&service.unit) && !status.refuses_stop {
            let reason = "an operator asked for it".into();
            return if service.unit.ends_with(".socket") {
                Action::RestartServer(reason)
            } else {
                Action::Restart(reason)
            };
        }
        let changed = self.changed(service, unit, status, ledger);
        // A mount is either there or not, and making it anew stops all that uses it.
        let is_mount = [".mount", ".automount", ".swap"].iter().any(|kind| service.unit.ends_with(kind));
        // The old and the new definition of a unit are two inputs of one name.
        let names: BTreeSet<_> = changed.iter().map(ToString::to_string).collect();
        let reason = match (names.first(), names.len()) {
            (None, _) if unit.unproven && !is_mount && !status.refuses_stop => {
                return Action::Restart("its last start never became healthy".into());
            }
            (None, _) => return status.fault().map_or(Action::Keep, Action::Repair),
            (Some(first), 1) => format!("{first} changed"),
            (Some(first), count) => format!("{first} and {} more changed", count - 1),
        };
        if service.unit.ends_with(".socket") && !changed.iter().any(|name| defines(name, &service.unit)) {
            // A server that a step declares is that step's to restart.
            let has_server = status.live_servers().any(|server| !ledger.is_declared(&server.status.name));
            return if has_server {
                Action::RestartServer(reason)
            } else {
                status.fault().map_or(Action::Keep, Action::Repair)
            };
        }
        // A reload does not pick up a new command or environment.
        let redefined = changed.iter().any(|name| name.defined_unit() == Some(&service.unit));
        let reloads = |name: &&InputKey| match self.current(name, ledger).and_then(|input| input.notify.on_change) {
            Some(on_change) => on_change == OnChange::Reload && status.can_reload,
            None => service.reload && (status.refuses_stop || !is_read_at_start(name, &service.unit)),
        };
        if changed.iter().all(reloads) && !redefined { Action::Reload(reason) } else { Action::Restart(reason) }
    }

    /// The inputs that differ from those that a running service was started with.
    fn changed<'a>(
        &'a self,
        service: &'a Service,
        unit: &'a UnitRecord,
        status: &UnitStatus,
        ledger: &Ledger,
    ) -> BTreeSet<&'a InputKey> {
        let succeeded_at = ledger.steps.get(&self.key).map_or(0, |record| record.succeeded_at);
        // Started by somebody else since, it may have read a change that was later taken back.
        let was_started_by_another = unit.invocation != status.invocation;
        let differs = |(name, input): &(&InputKey, &Input)| match unit.started_with.get(*name) {
            Some(version) => *version != input.version || (was_started_by_another && input.since > unit.started_at),
            // The service has no recorded version of it. It counts only if it has changed after both the service's last
            // start and the step's last success.
            None => input.since > unit.started_at.max(succeeded_at),
        };
        let gone = unit
            .started_with
            .keys()
            .filter(|name| concerns(name, &service.unit) && self.current(name, ledger).is_none());
        let changed = self.watched(service).filter(differs).map(|(name, _)| name);
        changed.chain(gone).collect()
    }

    /// Whether a unit that leaves the step was started with something that this step changes, or that is gone.
    fn outlived(&self, name: &str, unit: &UnitRecord, ledger: &Ledger) -> bool {
        unit.started_with.iter().filter(|(input, _)| concerns(input, name)).any(|(input, version)| {
            self.current(input, ledger).is_none() || self.own.get(input).is_some_and(|own| own.version != *version)
        })
    }

    /// What the service runs with once this step has finished with it.
    pub fn started_with(&self, service: &Service, action: &Action, ledger: &Ledger) -> BTreeMap<InputKey, Version> {
        let mut versions = BTreeMap::new();
        // Other steps that manage an installed unit have entries there too. One that Stoker writes has one owner: any
        // other step is only yet to let go of it.
        let installed = !service.files.iter().any(|file| file.path.ends_with(&format!("/{}", service.unit)));
        if installed && ledger.is_shared(&service.unit, &self.key) {
            for (name, version) in ledger.units.get(&service.unit).into_iter().flat_map(|unit| &unit.started_with) {
                let Some(input) = self.current(name, ledger) else { continue };
                let running_version = if action.leaves_it_running() { version } else { &input.version };
                versions.insert(name.clone(), running_version.clone());
            }
        }
        versions.extend(self.watched(service).map(|(name, input)| (name.clone(), input.version.clone())));
        versions
    }
}

/// What becomes of the units that the step lets go of, last first.
pub fn leaving_units(comparison: &Comparison, observed: &[UnitStatus], inputs: &Inputs) -> Vec<LeavingUnit> {
    let Comparison { key, step, ledger, record, .. } = comparison;
    // A unit that an earlier removal has left running may still run with this step's files. If a step of this stack
    // has it, that step restarts it.
    let left_running = ledger.units.iter().filter(|(name, unit)| {
        let loses_input =
            unit.started_with.keys().any(|input| record.inputs.contains_key(input) && !inputs.own.contains_key(input));
        loses_input && ledger.owners(name).all(|owner| owner.stack() != key.stack())
    });
    let leaving = record.units.iter().rev().chain(left_running.map(|(name, _)| name));
    // The step still has the unit under another name, such as an alias.
    let is_still_declared = |name: &str| observed.iter().any(|status| status.name == ledger.real_name(name));
    let fate = |name: &String| match ledger.units.get(name) {
        _ if is_still_declared(name) => Fate::Stay,
        Some(unit) if !unit.was_running && !ledger.is_shared(name, key) => Fate::Stop,
        Some(unit) if inputs.outlived(name, unit, ledger) => Fate::Restart,
        _ => Fate::Stay,
    };
    leaving
        .filter(|name| step.services.iter().all(|service| service.unit != **name))
        .map(|name| LeavingUnit { unit: name.clone(), fate: fate(name) })
        .collect()
}
