//! The ledger on the disk, in format 2.
//!
//! `ledger.json` is the index. It has what belongs to no step, and the records of a few recently changed steps. Each
//! other step has a file in the folder `ledger`, named by the SHA-256 of its content. So most saves write only the
//! index, which stays small, and a change to several steps is stored whole or not at all.
//!
//! A save leaves alone the steps and units that the saving process has not changed. So an attempt that has settled can record its
//! success while another attempt is at work.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use stoker_io::durable;
use stoker_model::digest;

use super::{Ledger, NodeRecord, Original, StepKey, StepRecord, UnitRecord};
use crate::state::StateDir;

const FORMAT: u32 = 2;
/// How many bytes of step records the index may hold itself.
const INLINE_LIMIT: usize = 16 << 10;

/// What every format has.
#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Default, Deserialize, Serialize)]
struct Index {
    format: u32,
    /// Counts the saves, so that a process can tell that another has saved.
    #[serde(default)]
    version: u64,
    /// The name of each step's file, unless the step is `inline`.
    steps: BTreeMap<StepKey, String>,
    /// What those steps' files would hold.
    #[serde(default)]
    inline: BTreeMap<StepKey, Box<RawValue>>,
    node: NodeRecord,
    /// What no step has any more, such as a unit that a removal has left running.
    unowned: Shareable,
}

#[derive(Debug, Deserialize, PartialEq, Serialize)]
struct StepFile {
    /// With it, no two steps have the same file.
    key: StepKey,
    record: StepRecord,
    owned: Shareable,
}

/// The steps as they were last read or written. A step that is as it was is not written again, and a file is not read
/// again, since it never changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownFiles {
    steps: BTreeMap<StepKey, Arc<KnownFile>>,
    /// The [`Index::version`] that they are of.
    version: u64,
}

#[derive(Debug, PartialEq)]
struct KnownFile {
    /// `None` unless it was read from a file of its own.
    name: Option<String>,
    file: StepFile,
}

/// Entries for units and paths. An entry that several steps share is in the file of each.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
struct Shareable {
    units: BTreeMap<String, UnitRecord>,
    originals: BTreeMap<PathBuf, Original>,
    public_originals: BTreeSet<PathBuf>,
}

impl Shareable {
    fn pick<'a>(
        units: impl Iterator<Item = &'a String>,
        paths: impl Iterator<Item = &'a PathBuf>,
        ledger: &Ledger,
    ) -> Self {
        let mut picked = Self::default();
        for unit in units {
            picked.units.extend(ledger.units.get(unit).map(|record| (unit.clone(), record.clone())));
        }
        for path in paths {
            picked.originals.extend(ledger.originals.get(path).map(|original| (path.clone(), original.clone())));
            picked.public_originals.extend(ledger.public_originals.get(path).cloned());
        }
        picked
    }

    fn owned_by(record: &StepRecord, ledger: &Ledger) -> Self {
        Self::pick(record.units.iter(), record.paths.iter().map(|owned| &owned.path), ledger)
    }

    fn unowned(ledger: &Ledger) -> Self {
        let owned_units: BTreeSet<_> = ledger.steps.values().flat_map(|record| &record.units).collect();
        let owned_paths: BTreeSet<_> = ledger.owned_paths().map(|owned| &owned.path).collect();
        let units = ledger.units.keys().filter(|unit| !owned_units.contains(unit));
        let paths = ledger.originals.keys().filter(|path| !owned_paths.contains(path));
        Self::pick(units, paths, ledger)
    }

    fn add_to(self, ledger: &mut Ledger) {
        ledger.units.extend(self.units);
        ledger.originals.extend(self.originals);
        ledger.public_originals.extend(self.public_originals);
    }
}

pub enum Stored {
    Current(Box<Ledger>),
    /// The content of `ledger.json`, which in that format is the whole ledger.
    Format1(Vec<u8>),
}

/// It may run while an attempt saves.
pub fn read(state: &StateDir, known: &KnownFiles) -> anyhow::Result<Stored> {
    loop {
        let Some(json) = durable::read(&state.ledger_index())? else {
            let applied = durable::found(fs::read_dir(state.applied()))?;
            let is_new_node = applied.is_none_or(|mut jobs| jobs.next().is_none());
            ensure!(is_new_node, "it is missing, though steps have been applied");
            return Ok(Stored::Current(Box::default()));
        };
        match serde_json::from_slice::<Header>(&json)?.format {
            FORMAT => {}
            1 => return Ok(Stored::Format1(json)),
            format => bail!("it has format {format}, from a newer agent"),
        }
        match read_steps(serde_json::from_slice(&json)?, state, known) {
            Ok(ledger) => return Ok(Stored::Current(Box::new(ledger))),
            // A save has replaced the index meanwhile, and has removed a file that the old one named.
            Err(_) if durable::read(&state.ledger_index())? != Some(json) => {}
            Err(error) => return Err(error),
        }
    }
}

fn read_steps(index: Index, state: &StateDir, known: &KnownFiles) -> anyhow::Result<Ledger> {
    let mut steps = Vec::new();
    for (key, name) in index.steps {
        steps.push(match known.steps.get(&key) {
            Some(known) if known.name.as_ref() == Some(&name) => known.clone(),
            _ => Arc::new(KnownFile { file: read_step(&key, &name, state)?, name: Some(name) }),
        });
    }
    for (key, json) in index.inline {
        let file = serde_json::from_str(json.get()).with_context(|| format!("the record of {key}"))?;
        steps.push(Arc::new(KnownFile { file, name: None }));
    }
    let mut ledger = Ledger { node: index.node, ..Ledger::default() };
    ledger.files.version = index.version;
    index.unowned.add_to(&mut ledger);
    for step in steps {
        step.file.owned.clone().add_to(&mut ledger);
        ledger.steps.insert(step.file.key.clone(), step.file.record.clone());
        ledger.files.steps.insert(step.file.key.clone(), step);
    }
    Ok(ledger)
}

fn read_step(key: &StepKey, name: &str, state: &StateDir) -> anyhow::Result<StepFile> {
    let path = state.ledger_steps().join(name);
    let subject = || format!("the record of {key}, {}", path.display());
    let json = fs::read(&path).with_context(subject)?;
    ensure!(digest::of(&json) == name, "{}, is damaged", subject());
    serde_json::from_slice(&json).with_context(subject)
}

/// For a writer, which has read the ledger before. An index of format 1 names no step file.
fn read_index(state: &StateDir) -> anyhow::Result<Index> {
    let Some(json) = durable::read(&state.ledger_index())? else { return Ok(Index::default()) };
    match serde_json::from_slice::<Header>(&json)?.format {
        1 => Ok(Index::default()),
        FORMAT => Ok(serde_json::from_slice(&json)?),
        format => bail!("it has format {format}, from a newer agent"),
    }
}

/// Keeps other writers out for as long as the file is open.
fn lock(state: &StateDir) -> std::io::Result<File> {
    // After an upgrade, an attempt may begin before the new agent has set up the state folder.
    fs::create_dir_all(state.ledger_steps())?;
    let folder = File::open(state.ledger_steps())?;
    folder.lock().map(|()| folder)
}

impl Ledger {
    pub fn save(&mut self, state: &StateDir) -> anyhow::Result<()> {
        let saved = lock(state).map_err(Into::into).and_then(|_lock| self.write(state));
        saved.with_context(|| format!("cannot write {}", state.ledger_index().display()))
    }

    /// Changes the ledger as it is on the disk now, for a process that another may have overtaken. `change` must touch
    /// only one step and its units.
    pub fn amend(&mut self, state: &StateDir, change: impl FnOnce(&mut Self)) -> anyhow::Result<()> {
        let amend = || {
            let _lock = lock(state)?;
            *self = read_steps(read_index(state)?, state, &self.files)?;
            change(self);
            self.write(state)
        };
        amend().with_context(|| format!("cannot write {}", state.ledger_index().display()))
    }

    fn write(&mut self, state: &StateDir) -> anyhow::Result<()> {
        let stored = read_index(state)?;
        if stored.version != self.files.version {
            self.catch_up(read_steps(read_index(state)?, state, &self.files)?);
        }
        let changed = self.take_changed_steps();
        let written = self.replace_index(stored, &changed, state);
        if written.is_ok() {
            self.files.version += 1;
            self.files
                .steps
                .extend(changed.into_iter().map(|file| (file.key.clone(), Arc::new(KnownFile { name: None, file }))));
        } else {
            remove_unnamed(state);
        }
        written
    }

    /// Takes over what another process has saved, for the steps and units that this one has not changed since it read them.
    fn catch_up(&mut self, stored: Self) {
        for known in self.files.steps.values() {
            let StepFile { key, record, owned } = &known.file;
            if let Some((own, newer)) = self.steps.get_mut(key).zip(stored.steps.get(key))
                && own == record
            {
                own.clone_from(newer);
            }
            for (unit, record) in &owned.units {
                if let Some((own, newer)) = self.units.get_mut(unit).zip(stored.units.get(unit))
                    && own == record
                {
                    own.clone_from(newer);
                }
            }
        }
        self.files = stored.files;
    }

    /// They count as changed until a save has succeeded, since one that fails may have taken effect all the same.
    fn take_changed_steps(&mut self) -> Vec<StepFile> {
        let mut known = std::mem::take(&mut self.files.steps);
        let mut changed = Vec::new();
        for (key, record) in &self.steps {
            let owned = Shareable::owned_by(record, self);
            match known.remove_entry(key) {
                Some((key, step)) if step.file.record == *record && step.file.owned == owned => {
                    self.files.steps.insert(key, step);
                }
                _ => changed.push(StepFile { key: key.clone(), record: record.clone(), owned }),
            }
        }
        changed
    }

    fn replace_index(&self, stored: Index, changed: &[StepFile], state: &StateDir) -> anyhow::Result<()> {
        let is_unchanged = |key: &StepKey| self.files.steps.contains_key(key);
        let mut index = Index {
            format: FORMAT,
            version: stored.version + 1,
            node: self.node.clone(),
            unowned: Shareable::unowned(self),
            ..stored
        };
        let replaced: Vec<_> = index.steps.extract_if(.., |key, _| !is_unchanged(key)).collect();
        let mut inline = std::mem::take(&mut index.inline);
        inline.retain(|key, _| is_unchanged(key));

        // The changed steps have the first claim to a place in the index, since an attempt saves several times.
        let mut records = Vec::new();
        for file in changed {
            records.push((file.key.clone(), serde_json::value::to_raw_value(file)?));
        }
        let mut room = INLINE_LIMIT;
        for (key, json) in records.into_iter().chain(inline) {
            if let Some(left) = room.checked_sub(json.get().len()) {
                room = left;
                index.inline.insert(key, json);
            } else {
                let name = digest::of(json.get());
                durable::write(&state.ledger_steps().join(&name), json.get().as_bytes())?;
                index.steps.insert(key, name);
            }
        }
        durable::write(&state.ledger_index(), serde_json::to_vec(&index)?.as_slice())?;
        for (_, name) in replaced.iter().filter(|(key, name)| index.steps.get(key) != Some(name)) {
            // The save has taken effect. The agent removes a file that stays, once the attempt has ended.
            let _ = fs::remove_file(state.ledger_steps().join(name));
        }
        Ok(())
    }
}

/// Removes the step files that the index on the disk does not name: earlier versions, which may hold a script's secret
/// outputs, and what a failed save has left.
pub fn remove_unused(state: &StateDir) {
    if let Ok(_lock) = lock(state) {
        remove_unnamed(state);
    }
}

/// The caller holds the lock.
fn remove_unnamed(state: &StateDir) {
    let remove = || {
        let named: BTreeSet<_> = read_index(state)?.steps.into_values().collect();
        for entry in fs::read_dir(state.ledger_steps())? {
            let entry = entry?;
            if entry.file_name().to_str().is_none_or(|name| !named.contains(name)) {
                fs::remove_file(entry.path())?;
            }
        }
        anyhow::Ok(())
    };
    if let Err(error) = remove() {
        tracing::warn!("cannot remove unused files from {}: {error:#}", state.ledger_steps().display());
    }
}

#[cfg(test)]
mod tests;
