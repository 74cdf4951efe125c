//! The *ledger*: what steps have done to this node. It has what each step owns, what was there before, and what each
//! service was last started with.
//!
//! Only an attempt's own process writes it, and one attempt at a time changes the node. Each entry is saved before the
//! change that it describes. So a crash leaves a ledger that asks for too much to be done again, never too little.
//!
//! [`storage`] has its layout on the disk. Read it with [`crate::load`], which also converts earlier formats.

mod accounts;
mod input;
mod key;
mod path;
mod records;
pub mod storage;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stoker_model::job::{HandedOver, Handover, Job, Recurrence, Work};
use stoker_model::step::{Kind, Step};

pub use self::accounts::{LocalGroup, Origin, Setting, Settings, UserRecord};
pub use self::input::{Input, InputKey, Version};
pub use self::key::StepKey;
pub use self::path::{
    Anchor, Attributes, Content, ExtendedAttributes, LineRecord, Markers, Original, OwnedPath, RemovedLine, Role,
    SavedAttributes, Sets, UnpackedFolder,
};
pub use self::records::{ScriptRecord, Spent, StepRecord, UnitRecord};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    pub steps: BTreeMap<StepKey, StepRecord>,
    /// By declared name. Several steps may have one unit.
    pub units: BTreeMap<String, UnitRecord>,
    /// What was at each owned path before a step first wrote there.
    pub originals: BTreeMap<PathBuf, Original>,
    /// The paths whose original is a file that every user could read. A plan shows no other original.
    pub public_originals: BTreeSet<PathBuf>,
    pub node: NodeRecord,
    /// What it was last read from or saved to.
    pub files: storage::KnownFiles,
}

/// What belongs to no one step.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct NodeRecord {
    /// Counts the attempts that have changed the node.
    pub clock: u64,
    /// For each stack, the latest generation of a job that has changed the node.
    pub generations: BTreeMap<String, i64>,
    /// The real names of the aliases that steps have used. They are never forgotten, since disabling a unit removes its
    /// aliases from the disk.
    pub aliases: BTreeMap<String, String>,
    /// Folders that Stoker made and no step declares. They go when they become empty.
    pub folders: BTreeSet<PathBuf>,
    pub spent: BTreeMap<StepKey, Spent>,
    /// A unit file changed and systemd has not read it yet.
    pub reload_owed: bool,
    /// By real name, the units that a package's upgrade would have restarted. That is left to their steps.
    pub restarts_owed: BTreeSet<String>,
    /// Units that ran before Stoker, and that the removal of a step could not bring back. Later removals try again.
    pub starts_owed: BTreeSet<String>,
    /// The packages that were installed until a step declared them absent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub removed_packages: BTreeSet<String>,
    /// The packages whose installation has removed others. A rollback may remove these in turn.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub replacing_packages: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub users: BTreeMap<String, UserRecord>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub original_groups: BTreeMap<String, LocalGroup>,
    /// What the kernel had before a step first set each.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub original_sysctls: BTreeMap<String, String>,
}

impl Ledger {
    /// The step's record, which is added if it has none.
    pub fn step(&mut self, key: &StepKey) -> &mut StepRecord {
        self.steps.entry(key.clone()).or_default()
    }

    pub fn note_generation(&mut self, job: &Job) {
        let latest = self.node.generations.entry(job.stack.clone()).or_default();
        *latest = job.generation.max(*latest);
    }

    /// The unit that a name stood for when it was last seen.
    pub fn real_name<'a>(&'a self, unit: &'a str) -> &'a str {
        self.node.aliases.get(unit).map_or(unit, String::as_str)
    }

    pub fn note_real_name(&mut self, unit: &str, real_name: &str) {
        if unit == real_name {
            self.node.aliases.remove(unit);
        } else {
            self.node.aliases.insert(unit.into(), real_name.into());
        }
    }

    /// The steps that have the unit, by this name or another.
    pub fn owners<'a>(&'a self, unit: &'a str) -> impl Iterator<Item = &'a StepKey> {
        let real_name = self.real_name(unit);
        let has = move |record: &StepRecord| record.units.iter().any(|held| self.real_name(held) == real_name);
        self.steps.iter().filter(move |(_, record)| has(record)).map(|(key, _)| key)
    }

    /// Whether any step has the unit.
    pub fn is_declared(&self, unit: &str) -> bool {
        self.owners(unit).next().is_some()
    }

    /// Whether any step but one has the unit.
    pub fn is_shared(&self, unit: &str, with: &StepKey) -> bool {
        self.owners(unit).any(|owner| owner != with)
    }

    /// Whether any step but one has what goes by that name.
    pub fn is_name_shared(&self, kind: Kind, name: &str, with: &StepKey) -> bool {
        self.others(with).any(|record| record.names(kind).any(|held| held == name))
    }

    /// Brings the records into the state that a job starts from. For most jobs it is `self` as it is.
    pub fn for_job(&self, job: &Job) -> Cow<'_, Self> {
        let key = StepKey::of(job);
        let mut ledger = Cow::Borrowed(self);
        // An earlier attempt was cut short before it could let go.
        if job.recurrence == Recurrence::OneOff && job.work.step().is_some() && self.steps.contains_key(&key) {
            ledger.to_mut().disown(&key);
        }
        let returns = matches!(job.work, Work::Apply(_)) && self.node.spent.contains_key(&key);
        if returns
            && let Some(spent) =
                ledger.to_mut().node.spent.remove(&key).filter(|spent| spent.incarnation == job.incarnation)
        {
            let record = ledger.to_mut().step(&key);
            record.script.once = true;
            record.script.outputs = Some(spent.outputs);
        }
        if self.steps.contains_key(&key) {
            for handover in &job.handovers {
                ledger.to_mut().hand_over(&key, &StepKey::new(&job.stack, &handover.to), handover);
            }
        }
        if let Work::Apply(step) = &job.work {
            for (sibling, path, rule) in self.held_by_siblings(&key, step) {
                ledger.to_mut().hand_over_path(sibling, &key, path, rule);
            }
        }
        ledger
    }

    /// The step's archives and rules for lines that other steps of its stack still hold, as after a renaming. Those
    /// steps have their turn later, and would take them back. An archive has an empty rule.
    fn held_by_siblings<'a>(&'a self, key: &StepKey, step: &Step) -> Vec<(&'a StepKey, &'a Path, &'a str)> {
        let has_archive = |folder: &&PathBuf| step.archives.iter().any(|archive| **folder == archive.path);
        let has_rule = |line: &&LineRecord| {
            let mut files = step.edited_files.iter().filter(|file| line.path == file.path);
            files.any(|file| file.rules.iter().any(|rule| rule.id() == line.rule))
        };
        let mut held = Vec::new();
        for (sibling, record) in self.steps.iter().filter(|(other, _)| other.stack() == key.stack() && *other != key) {
            held.extend(record.archives.keys().filter(has_archive).map(|folder| (sibling, folder.as_path(), "")));
            held.extend(record.lines.iter().filter(has_rule).map(|line| (sibling, line.path.as_path(), &*line.rule)));
        }
        held
    }

    fn hand_over(&mut self, from: &StepKey, to: &StepKey, handover: &Handover) {
        match &handover.what {
            HandedOver::Named(kind, name) => {
                let named = self.step(from).named.take(&(*kind, name.clone()));
                self.step(to).named.extend(named);
            }
            HandedOver::Path { path, marker } => self.hand_over_path(from, to, path.as_ref(), marker),
            HandedOver::Unit(_) => {}
        }
        self.hand_over_files_and_units(from, to, handover);
    }

    /// Moves the archive that is unpacked at the path, or the rule for one of its lines.
    fn hand_over_path(&mut self, from: &StepKey, to: &StepKey, path: &Path, rule: &str) {
        let giver = self.step(from);
        let lines: Vec<_> = giver.lines.extract_if(.., |line| line.path == path && line.rule == rule).collect();
        let folder = giver.archives.remove(path);
        let input = folder.as_ref().and_then(|_| giver.inputs.remove_entry(&InputKey::File(path.into())));

        let taker = self.step(to);
        taker.lines.extend(lines);
        taker.inputs.extend(input);
        if let Some(folder) = folder {
            taker.blobs.extend(folder.contents.iter().map(|(digest, _)| digest.clone()));
            taker.archives.insert(path.into(), folder);
        }
    }

    fn hand_over_files_and_units(&mut self, from: &StepKey, to: &StepKey, handover: &Handover) {
        let moves_unit = |name: &str| matches!(&handover.what, HandedOver::Unit(unit) if unit == name);
        let moves = |owned: &OwnedPath| match &handover.what {
            HandedOver::Path { path, marker } => {
                owned.path == *path && owned.block.as_ref().map_or("", |block| &block.marker) == marker
            }
            HandedOver::Unit(_) => owned.unit.as_deref().is_some_and(moves_unit),
            HandedOver::Named(..) => false,
        };
        let giver = self.step(from);
        let mut paths: Vec<_> = giver.paths.extract_if(.., |owned| moves(owned)).collect();
        let mut units: Vec<_> = giver.units.extract_if(.., |unit| moves_unit(unit)).collect();
        let goes_along = |input: &InputKey| {
            paths.iter().any(|owned| owned.input_key() == *input) || input.defined_unit().is_some_and(moves_unit)
        };
        let inputs: Vec<_> = giver.inputs.extract_if(.., |input, _| goes_along(input)).collect();

        let taker = self.step(to);
        paths.retain(|owned| !taker.paths.iter().any(|held| held.same_place(owned)));
        units.retain(|unit| !taker.units.contains(unit));
        taker.paths.extend(paths);
        taker.units.extend(units);
        taker.inputs.extend(inputs);
    }

    /// Forgets a step, and leaves on the node all that the step has put there. Only a reboot that it owes is remembered.
    pub fn disown(&mut self, key: &StepKey) {
        let Some(record) = self.steps.remove(key) else { return };
        for unit in &record.units {
            if !self.is_declared(unit) {
                self.units.remove(unit);
            } else if let Some(unit) = self.units.get_mut(unit) {
                unit.started_with.retain(|input, _| !record.inputs.contains_key(input));
            }
        }
        for (kind, name) in &record.named {
            match kind {
                _ if self.is_name_shared(*kind, name, key) => {}
                Kind::Package => drop(self.node.removed_packages.take(name)),
                Kind::Sysctl => drop(self.node.original_sysctls.remove(name)),
                Kind::User => drop(self.node.users.remove(name)),
                Kind::UserGroup => drop(self.node.original_groups.remove(name)),
            }
        }
        if record.reboot_owed.is_some() {
            self.step(key).reboot_owed = record.reboot_owed;
        }
    }

    /// Whether the step's services are stopped for the node's maintenance.
    pub fn is_drained(&self, key: &StepKey) -> bool {
        self.steps.get(key).is_some_and(|record| record.drained)
    }

    /// The records of every step but one.
    pub fn others<'a>(&'a self, than: &'a StepKey) -> impl Iterator<Item = &'a StepRecord> {
        self.steps.iter().filter(move |(key, _)| *key != than).map(|(_, record)| record)
    }

    /// The paths of every step.
    pub fn owned_paths(&self) -> impl Iterator<Item = &OwnedPath> {
        self.steps.values().flat_map(|record| &record.paths)
    }
}
