//! Works out a step's *inputs* as they will be once it has applied. Pure.
//!
//! An input is a file, a service's definition, the packages or the script. It has a version, and a service restarts
//! when a version differs from the one that it was started with.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::step::{Form, Step};
use stoker_proto::fingerprint;

use crate::files::Wanted;
use crate::ledger::{Input, Ledger, Slot, StepKey, StepRecord, Version, definition_input};

/// What applying does to an input on the node, from the least to the most.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Effect {
    Untouched,
    Changed,
    /// It is changed, and may have been right before. If its declaration is the same, this is a repair.
    MayBeRepair,
}

pub(super) struct OwnInputs<'a> {
    record: &'a StepRecord,
    /// The ledger's clock during the attempt.
    now: u64,
    inputs: BTreeMap<String, Input>,
}

impl<'a> OwnInputs<'a> {
    pub fn new(record: &'a StepRecord, ledger: &Ledger) -> Self {
        Self { record, now: ledger.clock + 1, inputs: BTreeMap::new() }
    }

    /// `matching` says for each wanted file whether it is as declared. A service's files are one input together.
    pub fn add_files(&mut self, step: &Step, wanted: &[Wanted], matching: &[bool]) {
        let owned: BTreeSet<_> = self.record.slots.iter().map(Slot::place).collect();
        let mut definitions = BTreeMap::new();
        for (wanted, matches) in wanted.iter().zip(matching) {
            let effect = match matches {
                true => Effect::Untouched,
                false if owned.contains(&wanted.slot.place()) => Effect::MayBeRepair,
                false => Effect::Changed,
            };
            match (&wanted.slot.unit, &wanted.file.form) {
                (Some(unit), _) => {
                    let greatest = definitions.entry(unit).or_insert(effect);
                    *greatest = effect.max(*greatest);
                }
                // A folder's mode is nothing that a running service has read.
                (None, Form::Directory) => {}
                (None, _) => self.add(wanted.slot.input(), fingerprint::of_file(wanted.file), effect),
            }
        }
        for service in &step.services {
            if let Some(effect) = definitions.get(&service.unit) {
                self.add(definition_input(service), service.definition.clone(), *effect);
            }
        }
    }

    pub fn add_packages(&mut self, key: &StepKey, step: &Step, installs: bool) {
        if step.packages.is_empty() {
            return;
        }
        let effect = if installs { Effect::MayBeRepair } else { Effect::Untouched };
        self.add(format!("the packages of {key}"), fingerprint::of_packages(&step.packages), effect);
    }

    pub fn add_script(&mut self, key: &StepKey, step: &Step) {
        let name = format!("the script of {key}");
        let previous = self.record.inputs.get(&name);
        if self.record.has_spent(step) {
            // It never runs again, so editing it changes nothing on the node.
            self.inputs.extend(previous.map(|input| (name, input.clone())));
        } else if !step.script.run.is_empty() {
            let digest = fingerprint::of_script(step);
            let is_same = previous.is_some_and(|input| input.version.digest == digest);
            self.add(name, digest, if is_same { Effect::Untouched } else { Effect::Changed });
        }
    }

    fn add(&mut self, name: String, digest: String, effect: Effect) {
        let input = match (self.record.inputs.get(&name), effect) {
            // It may be declared in other words, and is the same on the node.
            (Some(previous), Effect::Untouched) => previous.clone(),
            (None, Effect::Untouched) => Input { version: Version { digest, repairs: 0 }, since: 0 },
            (None, _) => Input { version: Version { digest, repairs: 0 }, since: self.now },
            (Some(previous), _) => {
                // Somebody else has changed it since the step succeeded, and a service may have loaded that change.
                let is_repair =
                    effect == Effect::MayBeRepair && previous.version.digest == digest && self.record.applied.is_some();
                let repairs = previous.version.repairs + u32::from(is_repair);
                Input { version: Version { digest, repairs }, since: self.now }
            }
        };
        self.inputs.insert(name, input);
    }

    pub fn finish(self) -> BTreeMap<String, Input> {
        self.inputs
    }
}
