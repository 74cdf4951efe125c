//! What applying a step would have to do. Pure.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use stoker_proto::Step;
use stoker_proto::file::Form;

use super::restart::{Action, Inputs};
use crate::ledger::{Input, Ledger, Slot, StepKey, StepRecord, Version};
use crate::systemd::UnitStatus;
use crate::{digest, files};

/// What was found on the node.
pub struct Observed {
    /// For each of the step's wanted files, whether it is as declared.
    pub files: Vec<bool>,
    /// For each of its services.
    pub units: Vec<UnitStatus>,
}

#[derive(Debug)]
pub struct Work {
    pub fingerprint: String,
    /// The step has not succeeded here as it now is, with what it needs as that now is.
    pub due: bool,
    /// Positions among the wanted files.
    pub write: Vec<usize>,
    /// What has left the step.
    pub release: Vec<Slot>,
    pub retire: Vec<String>,
    pub script: bool,
    /// For each service, as things stand before the script has run.
    pub actions: Vec<Action>,
    /// A service would not be as declared after a boot.
    pub boot_differs: bool,
    pub inputs: Inputs,
    /// The needed steps that are on this node.
    pub needs: BTreeSet<StepKey>,
}

impl Work {
    pub fn is_empty(&self) -> bool {
        let services = self.boot_differs || self.actions.iter().any(|action| *action != Action::Keep);
        !self.due && !services && self.write.is_empty() && self.release.is_empty() && self.retire.is_empty()
    }
}

pub fn decide(stack: &str, key: &StepKey, step: &Step, ledger: &Ledger, observed: &Observed) -> Work {
    let blank = StepRecord::default();
    let record = ledger.steps.get(key).unwrap_or(&blank);
    let wanted = files::wanted(step, ledger);
    let fingerprint = digest::of(step.encode_to_vec());

    let needs: Vec<_> = step.needs.iter().map(|need| StepKey::new(stack, need)).collect();
    let need_changed = needs.iter().any(|need| match ledger.steps.get(need) {
        Some(needed) => needed.changed_at > record.succeeded_at,
        None => record.needs.contains(need),
    });
    let needs: BTreeSet<_> = needs.into_iter().filter(|need| ledger.steps.contains_key(need)).collect();
    let due = record.applied.as_ref() != Some(&fingerprint) || need_changed;

    let write: Vec<_> = observed.files.iter().enumerate().filter(|(_, same)| !**same).map(|(at, _)| at).collect();
    let own_file_differs = write.iter().any(|at| wanted.get(*at).is_some_and(|wanted| wanted.slot.unit.is_none()));
    let spent = step.once && record.outputs.is_some();
    let script = !step.run.is_empty() && !spent && (due || own_file_differs);

    let mut own = Drafts { record, now: ledger.clock + 1, inputs: BTreeMap::new() };
    let mut rewritten_units = BTreeSet::new();
    for (wanted, same) in wanted.iter().zip(&observed.files) {
        match &wanted.slot.unit {
            // A folder's mode is nothing that a running service has read.
            None if matches!(wanted.file.form, Some(Form::Directory(_))) => {}
            None => own.add(file_input(&wanted.slot), digest::of(wanted.file.encode_to_vec()), !same),
            Some(unit) => rewritten_units.extend((!same).then_some(unit)),
        }
    }
    for service in step.services.iter().filter(|service| !service.definition.is_empty()) {
        own.add(Inputs::definition(service), service.definition.clone(), rewritten_units.contains(&service.unit));
    }
    let script_input = format!("the script of {key}");
    if spent {
        own.inputs.extend(record.inputs.get(&script_input).map(|input| (script_input, input.clone())));
    } else if !step.run.is_empty() {
        let digest =
            digest::of(Step { run: step.run.clone(), shell: step.shell.clone(), ..Step::default() }.encode_to_vec());
        let differs = record.inputs.get(&script_input).is_none_or(|input| input.version.digest != digest);
        own.add(script_input, digest, differs);
    }
    let inputs = Inputs::new(key, own.inputs, &needs, ledger);

    let places: BTreeSet<_> = wanted.iter().map(|wanted| (&wanted.slot.path, &wanted.slot.block)).collect();
    let services = || step.services.iter().zip(&observed.units);
    Work {
        fingerprint,
        due,
        write,
        release: record.slots.iter().filter(|slot| !places.contains(&(&slot.path, &slot.block))).cloned().collect(),
        retire: record
            .units
            .iter()
            .filter(|unit| step.services.iter().all(|service| service.unit != **unit))
            .cloned()
            .collect(),
        script,
        actions: services().map(|(service, status)| inputs.action(service, status, ledger)).collect(),
        boot_differs: services().any(|(service, status)| status.boot_differs(!service.stopped)),
        inputs,
        needs,
    }
}

fn file_input(slot: &Slot) -> String {
    match &slot.block {
        Some(markers) => format!("the block {} in {}", markers.marker, slot.path.display()),
        None => slot.path.display().to_string(),
    }
}

/// The step's inputs as they will be once it has applied.
struct Drafts<'a> {
    record: &'a StepRecord,
    now: u64,
    inputs: BTreeMap<String, Input>,
}

impl Drafts<'_> {
    fn add(&mut self, name: String, digest: String, changes: bool) {
        let previous = self.record.inputs.get(&name);
        let (repairs, since) = previous.map_or((0, 0), |input| (input.version.repairs, input.since));
        let version = match previous {
            // Declared in other words, it is the same on the node.
            Some(previous) if !changes => previous.version.clone(),
            Some(previous) if previous.version.digest == digest && self.record.applied.is_some() => {
                Version { digest, repairs: repairs + 1 }
            }
            _ => Version { digest, repairs },
        };
        self.inputs.insert(name, Input { version, since: if changes { self.now } else { since } });
    }
}
