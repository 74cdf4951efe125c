//! What applying a step would have to do. Pure.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use stoker_model::job::Job;
use stoker_model::step::{Package, Step};

use super::inputs::OwnInputs;
use super::restart::{Action, Inputs};
use crate::files::{self, Wanted};
use crate::ledger::{Ledger, Slot, StepKey, StepRecord};
use crate::systemd::{Activity, UnitStatus};

const VOLATILE: [&str; 4] = ["/run", "/var/run", "/tmp", "/dev/shm"];

/// What was found on the node.
pub struct Observed {
    /// For each of the step's wanted files, whether it is as declared.
    pub files: Vec<bool>,
    /// For each of its services.
    pub units: Vec<UnitStatus>,
    /// The step's packages that are not installed as declared.
    pub missing: Vec<Package>,
}

#[derive(Debug)]
pub struct Diff {
    pub fingerprint: String,
    /// The step has not succeeded here as it now is, with what it needs as that now is.
    pub due: bool,
    pub install: Vec<Package>,
    /// Positions among the wanted files.
    pub write: Vec<usize>,
    /// What has left the step.
    pub release: Vec<Slot>,
    pub retire: Vec<(String, Leaving)>,
    pub script: bool,
    /// The files of units that systemd has never loaded. Writing them needs no reload, which is the costliest thing in
    /// most steps. It is empty if a script or a package could have systemd look for them first.
    unread: BTreeSet<PathBuf>,
    /// This step, or one that it needs, makes a change that outlasts a boot. Starting a service is none. Nor is a file
    /// that every boot loses, or each reboot would call for another.
    pub warrants_reboot: bool,
    /// For each service, as things stand before the script has run.
    pub actions: Vec<Action>,
    /// A service would not be as declared after a boot.
    pub boot_differs: bool,
    pub inputs: Inputs,
    /// The needed steps that are on this node.
    pub needs: BTreeSet<StepKey>,
}

/// What becomes of a unit that leaves a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaving {
    /// Stoker started it, and no other step has it.
    Stop,
    /// It goes on, without settings that it now runs with.
    Restart,
    Stay,
}

impl Diff {
    /// The units that would be restarted, reloaded or stopped, if they are running.
    pub fn disrupted<'a>(&'a self, units: &'a [UnitStatus]) -> impl Iterator<Item = &'a String> {
        let changed = units.iter().zip(&self.actions).filter(|(_, action)| action.disrupts()).map(|(unit, _)| unit);
        let with_companions = changed.flat_map(|unit| unit.companions.iter().map(|it| &it.status).chain([unit]));
        let leaving = self.retire.iter().filter(|(_, leaving)| *leaving != Leaving::Stay);
        with_companions.map(|unit| &unit.name).chain(leaving.map(|(unit, _)| unit))
    }

    /// Whether systemd must reload its unit files after a change at the path.
    pub fn calls_for_reload(&self, path: &Path) -> bool {
        files::is_unit_path(path) && !self.unread.contains(path)
    }

    /// Whether the job reboots the node, which is in this `boot`.
    pub fn reboots(&self, job: &Job, ledger: &Ledger, boot: &str) -> bool {
        let owed = |record: &StepRecord| record.reboot_owed.as_deref() == Some(boot);
        job.reboot && (self.warrants_reboot || ledger.steps.get(&StepKey::of(job)).is_none_or(owed))
    }

    pub fn is_empty(&self) -> bool {
        let services = self.boot_differs || self.actions.iter().any(|action| *action != Action::Keep);
        !self.due
            && !services
            && self.install.is_empty()
            && self.write.is_empty()
            && self.release.is_empty()
            && self.retire.is_empty()
    }
}

/// A step that is being removed is decided as an empty one.
pub fn decide(key: &StepKey, step: &Step, ledger: &Ledger, observed: &Observed) -> Diff {
    let never_applied = StepRecord::default();
    let record = ledger.steps.get(key).unwrap_or(&never_applied);
    let fingerprint = stoker_proto::fingerprint::of_step(step);
    let is_redeclared = record.applied.as_ref() != Some(&fingerprint);
    let needs = Needs::of(key, step, record, ledger);
    let due = is_redeclared || needs.have_changed;

    let wanted = files::wanted(key, step, ledger);
    let release = slots_that_left(record, &wanted);
    let matching = matching_after(&release, &wanted, &observed.files);
    let write: Vec<_> = (0..wanted.len()).filter(|position| !matching[*position]).collect();
    let written = || write.iter().map(|position| &wanted[*position].slot);
    let installs = !observed.missing.is_empty();

    // A service's own unit file is no input of the script.
    let has_drifted = installs || written().any(|slot| slot.unit.is_none());
    let script = !step.script.run.is_empty() && !record.has_spent(step) && (due || has_drifted);
    let warrants_reboot = (script && is_redeclared)
        || installs
        || !release.is_empty()
        || written().any(|slot| outlasts_a_boot(&slot.path))
        || needs.have_altered;

    let mut own = OwnInputs::new(record, ledger);
    own.add_files(step, &wanted, &matching);
    own.add_packages(key, step, installs);
    own.add_script(key, step);
    let inputs = Inputs::new(key, own.finish(), &needs.on_node, ledger);

    let services = || step.services.iter().zip(&observed.units);
    Diff {
        unread: if script || installs { BTreeSet::new() } else { files_of_unknown_units(step, &observed.units) },
        fingerprint,
        due,
        install: observed.missing.clone(),
        write,
        release,
        retire: retirements(key, step, &observed.units, record, &inputs, ledger),
        script,
        warrants_reboot,
        actions: services().map(|(service, status)| inputs.action(service, status, ledger)).collect(),
        boot_differs: services().any(|(service, status)| status.boot_differs(!service.stopped)),
        inputs,
        needs: needs.on_node,
    }
}

/// The steps that a step needs, and what has become of them.
struct Needs {
    on_node: BTreeSet<StepKey>,
    /// One has changed the node, or has left it, since this step last succeeded.
    have_changed: bool,
    /// One has made a change of the kind that calls for a reboot, since this step last changed the node.
    have_altered: bool,
}

impl Needs {
    fn of(key: &StepKey, step: &Step, record: &StepRecord, ledger: &Ledger) -> Self {
        let (stack, _) = key.parts();
        let mut needs = Self { on_node: BTreeSet::new(), have_changed: false, have_altered: false };
        for need in step.needs.iter().map(|need| StepKey::new(stack, need)) {
            match ledger.steps.get(&need) {
                Some(needed) => {
                    needs.have_changed |= needed.changed_at > record.succeeded_at;
                    needs.have_altered |= needed.altered_at > record.changed_at;
                    needs.on_node.insert(need);
                }
                None => needs.have_changed |= record.needs.contains(&need),
            }
        }
        needs
    }
}

fn slots_that_left(record: &StepRecord, wanted: &[Wanted]) -> Vec<Slot> {
    let places: BTreeSet<_> = wanted.iter().map(|wanted| wanted.slot.place()).collect();
    record.slots.iter().filter(|slot| !places.contains(&slot.place())).cloned().collect()
}

/// For each wanted file, whether it is as declared once the `released` slots are gone. What was seen at or through a
/// released path, such as a link, says nothing.
fn matching_after(released: &[Slot], wanted: &[Wanted], observed: &[bool]) -> Vec<bool> {
    if released.is_empty() {
        return observed.into();
    }
    let released: BTreeSet<_> = released.iter().map(|slot| slot.path.as_path()).collect();
    let is_affected = |wanted: &Wanted| wanted.slot.path.ancestors().any(|path| released.contains(path));
    wanted.iter().zip(observed).map(|(wanted, matches)| *matches && !is_affected(wanted)).collect()
}

fn outlasts_a_boot(path: &Path) -> bool {
    !VOLATILE.iter().any(|folder| path.starts_with(folder))
}

fn files_of_unknown_units(step: &Step, observed: &[UnitStatus]) -> BTreeSet<PathBuf> {
    let is_unknown =
        |status: &UnitStatus| !status.loaded && status.file.is_empty() && status.activity == Activity::Down;
    let unknown = step.services.iter().zip(observed).filter(|(_, status)| is_unknown(status));
    unknown.map(|(service, _)| Path::new("/etc/systemd/system").join(&service.unit)).collect()
}

/// What becomes of the units that the step lets go of, last first.
fn retirements(
    key: &StepKey,
    step: &Step,
    observed: &[UnitStatus],
    record: &StepRecord,
    inputs: &Inputs,
    ledger: &Ledger,
) -> Vec<(String, Leaving)> {
    // A unit that an earlier removal has left running may still run with this step's files. If a step of this stack
    // has it, that step restarts it.
    let left_running = ledger.units.iter().filter(|(name, unit)| {
        let loses_input =
            unit.started_with.keys().any(|input| record.inputs.contains_key(input) && !inputs.own.contains_key(input));
        loses_input && ledger.owners(name).all(|owner| owner.parts().0 != key.parts().0)
    });
    let leaving = record.units.iter().rev().chain(left_running.map(|(name, _)| name));
    let is_renamed = |name: &str| observed.iter().any(|status| status.name == ledger.real_name(name));
    let fate = |name: &String| match ledger.units.get(name) {
        _ if is_renamed(name) => Leaving::Stay,
        Some(unit) if !unit.was_running && !ledger.is_shared(name, key) => Leaving::Stop,
        Some(unit) if inputs.outlived(name, unit, ledger) => Leaving::Restart,
        _ => Leaving::Stay,
    };
    leaving
        .filter(|name| step.services.iter().all(|service| service.unit != **name))
        .map(|name| (name.clone(), fate(name)))
        .collect()
}
