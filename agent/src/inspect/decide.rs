//! What applying a step would have to do. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use prost::Message;
use stoker_model::digest;
use stoker_proto::file::Form;
use stoker_proto::{File, Job, Package, Step};

use super::restart::{Action, Inputs};
use crate::files;
use crate::ledger::{Input, Ledger, Slot, StepKey, StepRecord, Version, definition_input};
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
pub struct Work {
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
    /// The files of units that systemd has never read. It finds those by itself, and a reload is the costliest thing
    /// in most steps. Should it not, that shows before the service is started, so nothing else may run in between.
    unread: BTreeSet<PathBuf>,
    /// It changes what a boot would find, or a step that it needs has. Starting a service does not, nor does putting
    /// back a file that every boot loses, with all that follows from that: a reboot for it would call for the next.
    pub alters: bool,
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

impl Work {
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
        job.reboot && (self.alters || ledger.steps.get(&StepKey::of(job)).is_none_or(owed))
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
pub fn decide(stack: &str, key: &StepKey, step: &Step, ledger: &Ledger, observed: &Observed) -> Work {
    let blank = StepRecord::default();
    let record = ledger.steps.get(key).unwrap_or(&blank);
    let wanted = files::wanted(key, step, ledger);
    let fingerprint = fingerprint(step);

    let needs: Vec<_> = step.needs.iter().map(|need| StepKey::new(stack, need)).collect();
    let need_changed = needs.iter().any(|need| match ledger.steps.get(need) {
        Some(needed) => needed.changed_at > record.succeeded_at,
        None => record.needs.contains(need),
    });
    let needs: BTreeSet<_> = needs.into_iter().filter(|need| ledger.steps.contains_key(need)).collect();
    let due = record.applied.as_ref() != Some(&fingerprint) || need_changed;

    let places: BTreeSet<_> = wanted.iter().map(|wanted| wanted.slot.place()).collect();
    let release: Vec<_> = record.slots.iter().filter(|slot| !places.contains(&slot.place())).cloned().collect();
    // What was seen at or through a path that is released first, such as a link, says nothing.
    let released: BTreeSet<_> = release.iter().map(|slot| slot.path.as_path()).collect();
    let stays = |path: &Path| released.is_empty() || !path.ancestors().any(|above| released.contains(above));
    let same: Vec<_> =
        wanted.iter().zip(&observed.files).map(|(wanted, same)| *same && stays(&wanted.slot.path)).collect();
    let write: Vec<_> = same.iter().enumerate().filter(|(_, same)| !**same).map(|(at, _)| at).collect();
    let own_file_differs = write.iter().any(|at| wanted.get(*at).is_some_and(|wanted| wanted.slot.unit.is_none()));
    let spent = step.once && record.outputs.is_some();
    let script = !step.run.is_empty() && !spent && (due || own_file_differs || !observed.missing.is_empty());

    let lasts = |wanted: &files::Wanted| !VOLATILE.iter().any(|folder| wanted.slot.path.starts_with(folder));
    let alters = (script && record.applied.as_ref() != Some(&fingerprint))
        || !observed.missing.is_empty()
        || !release.is_empty()
        || write.iter().filter_map(|at| wanted.get(*at)).any(lasts)
        || needs.iter().filter_map(|need| ledger.steps.get(need)).any(|needed| needed.altered_at > record.changed_at);

    let mut own = Drafts { record, now: ledger.clock + 1, inputs: BTreeMap::new() };
    let held: BTreeSet<_> = record.slots.iter().map(Slot::place).collect();
    let mut definitions = BTreeMap::new();
    for (wanted, same) in wanted.iter().zip(&same) {
        let touch = match same {
            true => Touch::None,
            false if held.contains(&wanted.slot.place()) => Touch::Rewrite,
            false => Touch::New,
        };
        match &wanted.slot.unit {
            // A folder's mode is nothing that a running service has read.
            None if matches!(wanted.file.form, Some(Form::Directory(_))) => {}
            None => own.add(wanted.slot.input(), digest::of(wanted.file.encode_to_vec()), touch),
            Some(unit) => drop(definitions.entry(unit).and_modify(|most| *most = touch.max(*most)).or_insert(touch)),
        }
    }
    for service in &step.services {
        if let Some(touch) = definitions.get(&service.unit) {
            own.add(definition_input(service), service.definition.clone(), *touch);
        }
    }
    if !step.packages.is_empty() {
        let digest = digest::of(Step { packages: step.packages.clone(), ..Step::default() }.encode_to_vec());
        own.add(
            format!("the packages of {key}"),
            digest,
            if observed.missing.is_empty() { Touch::None } else { Touch::Rewrite },
        );
    }
    let script_input = format!("the script of {key}");
    if spent {
        own.inputs.extend(record.inputs.get(&script_input).map(|input| (script_input, input.clone())));
    } else if !step.run.is_empty() {
        let digest =
            digest::of(Step { run: step.run.clone(), shell: step.shell.clone(), ..Step::default() }.encode_to_vec());
        let differs = record.inputs.get(&script_input).is_none_or(|input| input.version.digest != digest);
        own.add(script_input, digest, if differs { Touch::New } else { Touch::None });
    }
    let inputs = Inputs::new(key, own.inputs, &needs, ledger);

    let services = || step.services.iter().zip(&observed.units);
    let is_unknown =
        |status: &UnitStatus| !status.loaded && status.file.is_empty() && status.activity == Activity::Down;
    let unread = services()
        .filter(|(_, status)| is_unknown(status) && !script && observed.missing.is_empty())
        .map(|(service, _)| Path::new("/etc/systemd/system").join(&service.unit));
    Work {
        unread: unread.collect(),
        fingerprint,
        due,
        install: observed.missing.clone(),
        write,
        release,
        retire: retirements(key, step, &observed.units, record, &inputs, ledger),
        script,
        alters,
        actions: services().map(|(service, status)| inputs.action(service, status, ledger)).collect(),
        boot_differs: services().any(|(service, status)| status.boot_differs(!service.stopped)),
        inputs,
        needs,
    }
}

/// Whether a mode was given or implied makes no difference to a file, so it makes none here.
fn fingerprint(step: &Step) -> String {
    if step.files.iter().all(|file| !file.mode_is_implied) {
        return digest::of(step.encode_to_vec());
    }
    let files = step.files.iter().map(|file| File { mode_is_implied: false, ..file.clone() }).collect();
    digest::of(Step { files, ..step.clone() }.encode_to_vec())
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

/// What applying does to an input on the node.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Touch {
    None,
    New,
    /// It overwrites what the step had written.
    Rewrite,
}

/// The step's inputs as they will be once it has applied.
struct Drafts<'a> {
    record: &'a StepRecord,
    now: u64,
    inputs: BTreeMap<String, Input>,
}

impl Drafts<'_> {
    fn add(&mut self, name: String, digest: String, touch: Touch) {
        let previous = self.record.inputs.get(&name);
        let (repairs, since) = previous.map_or((0, 0), |input| (input.version.repairs, input.since));
        let version = match previous {
            // Declared in other words, it is the same on the node.
            Some(previous) if touch == Touch::None => previous.version.clone(),
            Some(previous)
                if touch == Touch::Rewrite && previous.version.digest == digest && self.record.applied.is_some() =>
            {
                Version { digest, repairs: repairs + 1 }
            }
            _ => Version { digest, repairs },
        };
        self.inputs.insert(name, Input { version, since: if touch == Touch::None { since } else { self.now } });
    }
}
