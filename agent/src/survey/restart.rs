//! When a service must restart. Pure.
//!
//! The ledger holds what each service was last started with. A restart is due while that differs from
//! what is there now, so none is forgotten after a failure, and none happens for a change that was
//! taken back before it reached the service.

use std::collections::{BTreeMap, BTreeSet};

use stoker_proto::Service;

use crate::ledger::{Input, Ledger, StepKey, UnitRecord, Version, defined_unit, definition_input};
use crate::systemd::{Activity, UnitStatus};

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Keep,
    Start,
    /// With the reason.
    Restart(String),
    Reload(String),
    Stop,
}

/// All that a step's services depend on.
#[derive(Debug)]
pub struct Inputs {
    key: StepKey,
    pub own: BTreeMap<String, Input>,
    /// Those of the steps that it needs, and of the steps that they need.
    needed: BTreeMap<String, Input>,
}

impl Inputs {
    pub(super) fn new(key: &StepKey, own: BTreeMap<String, Input>, needs: &BTreeSet<StepKey>, ledger: &Ledger) -> Self {
        let (mut needed, mut seen) = (BTreeMap::new(), BTreeSet::from([key]));
        let mut next: Vec<_> = needs.iter().collect();
        while let Some(need) = next.pop() {
            if let Some(record) = ledger.steps.get(need).filter(|_| seen.insert(need)) {
                needed.extend(record.inputs.clone());
                next.extend(&record.needs);
            }
        }
        Self { key: key.clone(), own, needed }
    }

    /// The inputs of one service: not its siblings' definitions.
    fn watched(&self, service: &Service) -> impl Iterator<Item = (&String, &Input)> {
        let definition = definition_input(service);
        let own = self.own.iter().filter(move |(name, _)| defined_unit(name).is_none() || **name == definition);
        own.chain(self.needed.iter().filter(|(name, _)| !self.own.contains_key(*name)))
    }

    /// An input of this name that any step has.
    fn current<'a>(&'a self, name: &str, ledger: &'a Ledger) -> Option<&'a Input> {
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
            return Action::Start;
        }
        let blank = UnitRecord::default();
        let unit = ledger.units.get(&service.unit).unwrap_or(&blank);
        let succeeded_at = ledger.steps.get(&self.key).map_or(0, |record| record.succeeded_at);
        // Started by somebody else since, it may have read a change that was later taken back.
        let restarted = unit.invocation != status.invocation;
        let differs = |(name, input): &(&String, &Input)| match unit.started_with.get(*name) {
            Some(version) => *version != input.version || (restarted && input.since > unit.started_at),
            None => input.since > unit.started_at.max(succeeded_at),
        };
        let gone = unit.started_with.keys().filter(|name| self.current(name, ledger).is_none());
        let changed: BTreeSet<_> = self
            .watched(service)
            .filter(differs)
            .map(|(name, _)| name)
            .chain(gone)
            .filter_map(|name| name.split('\t').next())
            .collect();

        let reason = match (changed.first(), changed.len()) {
            (None, _) if unit.unproven => return Action::Restart("its last start never became healthy".into()),
            (None, _) => return Action::Keep,
            (Some(first), 1) => format!("{first} changed"),
            (Some(first), count) => format!("{first} and {} more changed", count - 1),
        };
        // A reload does not pick up a new command or environment.
        let redefined = changed.iter().any(|name| defined_unit(name) == Some(&service.unit));
        if service.reload && !redefined { Action::Reload(reason) } else { Action::Restart(reason) }
    }

    /// Whether something that a unit was started with is no longer on the node.
    pub fn outlived(&self, unit: &UnitRecord, ledger: &Ledger) -> bool {
        unit.started_with.keys().any(|name| self.current(name, ledger).is_none())
    }

    /// What the service runs with once this step is through with it.
    pub fn started_with(&self, service: &Service, action: &Action, ledger: &Ledger) -> BTreeMap<String, Version> {
        let mut versions = BTreeMap::new();
        // Other steps that manage an installed unit have entries there too. One that Stoker writes has one owner: any
        // other step is only yet to let go of it.
        let installed = !service.files.iter().any(|file| file.path.ends_with(&format!("/{}", service.unit)));
        if installed && ledger.is_shared(&service.unit, &self.key) {
            for (name, version) in ledger.units.get(&service.unit).into_iter().flat_map(|unit| &unit.started_with) {
                let current = self.current(name, ledger);
                versions.extend(current.map(|input| {
                    (name.clone(), if *action == Action::Keep { version } else { &input.version }.clone())
                }));
            }
        }
        versions.extend(self.watched(service).map(|(name, input)| (name.clone(), input.version.clone())));
        versions
    }
}
