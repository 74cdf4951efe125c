//! The ledger on the disk, in format 2.
//!
//! Each step has a file in the folder `ledger`, named by the SHA-256 of its content. `ledger.json` is the index: it
//! names each step's file, and has what belongs to no step. A save writes the files that are new, and then replaces the
//! index. So it writes only what has changed, and a change to several steps is stored whole or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use stoker_io::durable;
use stoker_model::digest;

use super::{Ledger, NodeRecord, Original, StepKey, StepRecord, UnitRecord};
use crate::state::StateDir;

const FORMAT: u32 = 2;

/// What every format has.
#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Deserialize, Serialize)]
struct Index {
    format: u32,
    /// The digest of each step's file.
    steps: BTreeMap<StepKey, String>,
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

/// The step files as they were last read or written. A file never changes, so a step that is as it
/// was is neither read nor written again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownFiles(BTreeMap<StepKey, Arc<KnownFile>>);

#[derive(Debug, PartialEq)]
struct KnownFile {
    name: String,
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
    let mut ledger = Ledger { node: index.node, ..Ledger::default() };
    index.unowned.add_to(&mut ledger);
    for (key, name) in index.steps {
        let step = match known.0.get(&key) {
            Some(known) if known.name == name => known.clone(),
            _ => Arc::new(KnownFile { file: read_step(&key, &name, state)?, name }),
        };
        step.file.owned.clone().add_to(&mut ledger);
        ledger.steps.insert(key.clone(), step.file.record.clone());
        ledger.files.0.insert(key, step);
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

impl Ledger {
    pub fn save(&mut self, state: &StateDir) -> anyhow::Result<()> {
        match write(self, state) {
            Ok(files) => {
                let before = std::mem::replace(&mut self.files, files);
                let is_replaced =
                    |key: &StepKey, old: &KnownFile| self.files.0.get(key).is_none_or(|new| new.name != old.name);
                for (_, old) in before.0.iter().filter(|(key, old)| is_replaced(key, old)) {
                    // The save has taken effect. The agent removes a file that stays, once the attempt has ended.
                    let _ = fs::remove_file(state.ledger_steps().join(&old.name));
                }
                Ok(())
            }
            Err(error) => {
                remove_unused(state);
                // The index may have been replaced all the same, and then some of the old files are gone.
                self.files.0.retain(|_, known| state.ledger_steps().join(&known.name).exists());
                Err(error.context(format!("cannot write {}", state.ledger_index().display())))
            }
        }
    }
}

fn write(ledger: &Ledger, state: &StateDir) -> anyhow::Result<KnownFiles> {
    let mut files = KnownFiles::default();
    for (key, record) in &ledger.steps {
        let owned = Shareable::owned_by(record, ledger);
        let known = match ledger.files.0.get(key) {
            Some(known) if known.file.record == *record && known.file.owned == owned => known.clone(),
            _ => Arc::new(write_step(StepFile { key: key.clone(), record: record.clone(), owned }, state)?),
        };
        files.0.insert(key.clone(), known);
    }
    let steps = files.0.iter().map(|(key, known)| (key.clone(), known.name.clone())).collect();
    let index = Index { format: FORMAT, steps, node: ledger.node.clone(), unowned: Shareable::unowned(ledger) };
    durable::write(&state.ledger_index(), serde_json::to_vec(&index)?.as_slice())?;
    Ok(files)
}

fn write_step(file: StepFile, state: &StateDir) -> anyhow::Result<KnownFile> {
    // After an upgrade, an attempt may begin before the new agent has set up the state folder.
    fs::create_dir_all(state.ledger_steps())?;
    let json = serde_json::to_vec(&file)?;
    let name = digest::of(&json);
    durable::write(&state.ledger_steps().join(&name), json.as_slice())?;
    Ok(KnownFile { name, file })
}

/// Removes the step files that the index on the disk does not name: earlier versions, which may hold a script's secret
/// outputs, and what a failed save has left. No attempt but the caller's may be running.
pub fn remove_unused(state: &StateDir) {
    let remove = || {
        let Some(json) = durable::read(&state.ledger_index())? else { return anyhow::Ok(()) };
        let used: BTreeSet<_> = match serde_json::from_slice::<Header>(&json)?.format {
            FORMAT => serde_json::from_slice::<Index>(&json)?.steps.into_values().map(OsString::from).collect(),
            1 => BTreeSet::new(),
            _ => return Ok(()),
        };
        for entry in durable::found(fs::read_dir(state.ledger_steps()))?.into_iter().flatten() {
            let entry = entry?;
            if !used.contains(&entry.file_name()) {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    };
    if let Err(error) = remove() {
        tracing::warn!("cannot remove unused files from {}: {error:#}", state.ledger_steps().display());
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn new_state() -> (tempfile::TempDir, StateDir) {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::new(folder.path().into());
        state.create().unwrap();
        (folder, state)
    }

    fn with_steps(count: u64) -> Ledger {
        let mut ledger = Ledger::default();
        for number in 0..count {
            let record = ledger.step(&StepKey::new("app", &number.to_string()));
            record.changed_at = number;
            record.units = vec![format!("{number}.service")];
            ledger.units.insert(format!("{number}.service"), UnitRecord::default());
        }
        ledger
    }

    fn current(state: &StateDir) -> anyhow::Result<Ledger> {
        let Stored::Current(ledger) = read(state, &KnownFiles::default())? else { panic!("it has an old format") };
        Ok(*ledger)
    }

    /// Each with its inode, which a rewrite would change.
    fn step_files(state: &StateDir) -> BTreeSet<(PathBuf, u64)> {
        let entries = fs::read_dir(state.ledger_steps()).unwrap().map(Result::unwrap);
        entries.map(|entry| (entry.path(), entry.metadata().unwrap().ino())).collect()
    }

    #[test]
    fn a_save_writes_only_the_step_that_has_changed() {
        let (_folder, state) = new_state();
        let mut ledger = with_steps(20);
        ledger.save(&state).unwrap();
        let before = step_files(&state);
        ledger.units.get_mut("7.service").unwrap().unproven = true;
        ledger.save(&state).unwrap();
        let after = step_files(&state);
        assert_eq!((after.len(), after.difference(&before).count()), (20, 1));
        assert_eq!(current(&state).unwrap(), ledger);
    }

    #[test]
    fn what_no_step_owns_is_kept() {
        let (_folder, state) = new_state();
        let mut ledger = with_steps(2);
        ledger.steps.pop_first();
        ledger.originals.insert("/etc/a".into(), Original::Missing);
        ledger.public_originals.insert("/etc/a".into());
        ledger.save(&state).unwrap();
        assert_eq!(current(&state).unwrap(), ledger);
    }

    #[test]
    fn a_damaged_or_missing_step_is_an_error_that_names_it() {
        let (_folder, state) = new_state();
        with_steps(1).save(&state).unwrap();
        let (path, _) = step_files(&state).pop_first().unwrap();
        let altered = fs::read_to_string(&path).unwrap().replace("false", "true");
        fs::write(&path, altered).unwrap();
        assert_eq!(
            current(&state).unwrap_err().to_string(),
            format!("the record of app/0, {}, is damaged", path.display())
        );
        fs::remove_file(&path).unwrap();
        assert!(current(&state).unwrap_err().to_string().starts_with("the record of app/0"));
    }

    #[test]
    fn a_save_that_fails_leaves_the_ledger_as_it_was_and_no_file_behind() {
        let (_folder, state) = new_state();
        let mut ledger = with_steps(1);
        ledger.save(&state).unwrap();
        let before = step_files(&state);
        fs::create_dir(durable::draft_of(&state.ledger_index())).unwrap();
        ledger.step(&StepKey::new("app", "new"));
        ledger.save(&state).unwrap_err();
        assert_eq!(step_files(&state), before);
        assert_eq!(current(&state).unwrap().steps, with_steps(1).steps);
    }

    #[test]
    fn a_reader_sees_each_save_whole() {
        let (_folder, state) = new_state();
        let mut ledger = with_steps(3);
        ledger.save(&state).unwrap();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                for _ in 0..50 {
                    ledger.steps.values_mut().for_each(|record| record.succeeded_at += 1);
                    ledger.save(&state).unwrap();
                }
            });
            while !writer.is_finished() {
                let seen: BTreeSet<_> = current(&state).unwrap().steps.values().map(|it| it.succeeded_at).collect();
                assert_eq!(seen.len(), 1);
            }
        });
    }
}
