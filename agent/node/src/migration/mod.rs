//! Converts the ledger of an earlier release. Only [`crate::load`] uses this.

mod format_1;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;

use self::format_1 as old;
use crate::ledger::{
    Attributes, Content, Input, InputKey, Ledger, Markers, NodeRecord, Original, OwnedPath, SavedAttributes,
    ScriptRecord, Sets, Spent, StepKey, StepRecord, UnitRecord, Version,
};
use crate::state::StateDir;
use crate::systemd::{Bus, Enablement, init_script_starts_at_boot};
use crate::{applied, files};

pub fn from_format_1(json: &[u8], state: &StateDir) -> anyhow::Result<Ledger> {
    let old: old::Ledger = serde_json::from_slice(json)?;
    let blocks = blocks_by_phrase(&old);
    let spent = |old: old::Spent| Spent { incarnation: old.incarnation, outputs: old.outputs };
    let mut ledger = Ledger {
        originals: old.originals.into_iter().map(|(path, old)| (path, original(old))).collect(),
        node: NodeRecord {
            clock: old.clock,
            generations: old.generations,
            folders: old.folders,
            spent: old.spent.into_iter().map(|(key, old)| (key.into(), spent(old))).collect(),
            reload_owed: old.reload_owed,
            ..NodeRecord::default()
        },
        ..Ledger::default()
    };
    for (key, old) in old.steps {
        let key = StepKey::from(key);
        let mut record = step(old, &blocks)?;
        complete_contents(&key, &mut record, state);
        ledger.steps.insert(key, record);
    }
    for (name, old) in old.units {
        ledger.units.insert(name, unit(old, &blocks)?);
    }
    Ok(ledger)
}

/// Fills in the real names of units. The first release neither read nor changed whether an alias or an init script
/// starts at boot, so what it is now is what it was before Stoker.
pub async fn complete_units(ledger: &mut Ledger, bus: &Bus) -> anyhow::Result<()> {
    for (unit, record) in &mut ledger.units {
        let status = bus.status(unit).await?;
        record.was_enabled |= status.is_init_script && init_script_starts_at_boot(unit);
        if status.name != *unit {
            record.was_enabled |= status.enablement == Enablement::Enabled;
            ledger.node.aliases.insert(unit.clone(), status.name);
        }
    }
    Ok(())
}

/// Fills in [`OwnedPath::contents`] from the job that last succeeded. Without that job, the step's files count as
/// changed by somebody else, which costs only a copy of each.
fn complete_contents(key: &StepKey, record: &mut StepRecord, state: &StateDir) {
    let Ok(Some(step)) = applied::step(state, key) else { return };
    let wanted = files::wanted(key, &step, &Ledger::default());
    let contents: BTreeMap<_, _> = wanted.iter().map(|wanted| (wanted.owned.place(), wanted.content())).collect();
    for owned in &mut record.paths {
        owned.contents = match contents.get(&owned.place()) {
            // An attempt that has failed since may have written there. That file must not pass for somebody else's.
            Some(Content::Absent) if record.applied.is_none() => BTreeSet::new(),
            content => content.cloned().into_iter().collect(),
        };
    }
}

type Blocks = BTreeMap<String, InputKey>;

/// A marker and a path may both hold " in ", so the phrase of a block that a step has is looked up and not parsed.
fn blocks_by_phrase(old: &old::Ledger) -> Blocks {
    let mut blocks = Blocks::new();
    for slot in old.steps.values().flat_map(|step| &step.slots) {
        if let Some(old::Markers { marker, .. }) = &slot.block {
            let phrase = format!("the block {marker} in {}", slot.path.display());
            blocks.insert(phrase, InputKey::Block { path: slot.path.clone(), marker: marker.clone() });
        }
    }
    blocks
}

fn input_key(phrase: &str, blocks: &Blocks) -> anyhow::Result<InputKey> {
    let parse = || {
        if phrase.starts_with('/') {
            return Some(InputKey::File(phrase.into()));
        }
        if let Some(step) = phrase.strip_prefix("the script of ") {
            return Some(InputKey::Script(step.to_owned().into()));
        }
        if let Some(step) = phrase.strip_prefix("the packages of ") {
            return Some(InputKey::Packages(step.to_owned().into()));
        }
        if let Some(definition) = phrase.strip_prefix("the definition of ") {
            let (unit, digest) = definition.split_once('\t')?;
            return Some(InputKey::Definition { unit: unit.into(), digest: digest.into() });
        }
        let (marker, path) = phrase.strip_prefix("the block ")?.split_once(" in /")?;
        Some(InputKey::Block { path: format!("/{path}").into(), marker: marker.into() })
    };
    blocks.get(phrase).cloned().or_else(parse).with_context(|| format!("{phrase:?} names no input"))
}

fn step(old: old::Step, blocks: &Blocks) -> anyhow::Result<StepRecord> {
    let mut inputs = BTreeMap::new();
    for (phrase, input) in old.inputs {
        inputs.insert(
            input_key(&phrase, blocks)?,
            Input { version: version(input.version), since: input.since, notify: Default::default() },
        );
    }
    Ok(StepRecord {
        drained: false,
        archives: Default::default(),
        lines: Vec::new(),
        named: Default::default(),
        succeeded_in: String::new(),
        applied: old.applied,
        changed_at: old.changed_at,
        altered_at: old.altered_at,
        succeeded_at: old.succeeded_at,
        needs: old.needs.into_iter().map(StepKey::from).collect(),
        reboot_owed: old.reboot_owed,
        inputs,
        paths: old.slots.into_iter().map(owned_path).collect(),
        blobs: old.blobs,
        downloads: Default::default(),
        earlier_downloads: Default::default(),
        script: ScriptRecord { started: old.script_started, once: old.once, outputs: old.outputs },
        units: old.units,
    })
}

fn owned_path(old: old::Slot) -> OwnedPath {
    OwnedPath {
        role: Default::default(),
        path: old.path,
        block: old.block.map(|old| Markers { comment: old.comment, marker: old.marker }),
        follows_link: old.follows_link,
        unit: old.unit,
        sets: Sets { mode: old.sets.mode, owner: old.sets.owner, group: old.sets.group },
        secret: old.secret,
        contents: BTreeSet::new(),
    }
}

fn unit(old: old::Unit, blocks: &Blocks) -> anyhow::Result<UnitRecord> {
    let mut started_with = BTreeMap::new();
    for (phrase, old) in old.started_with {
        started_with.insert(input_key(&phrase, blocks)?, version(old));
    }
    Ok(UnitRecord {
        was_running: old.was_running,
        was_enabled: old.was_enabled,
        had_no_socket: false,
        started_with,
        started_at: old.started_at,
        invocation: old.invocation,
        unproven: old.unproven,
    })
}

fn version(old: old::Version) -> Version {
    Version { digest: old.digest, repairs: old.repairs }
}

fn original(old: old::Original) -> Original {
    let basic = |old: old::Attributes| Attributes { mode: old.mode, uid: old.uid, gid: old.gid };
    let saved = |old| SavedAttributes { basic: basic(old), extended: None };
    match old {
        old::Original::Missing => Original::Missing,
        old::Original::File(attributes) => Original::File(saved(attributes)),
        old::Original::Folder(attributes) => Original::Folder(saved(attributes)),
        old::Original::Link { target, attributes } => Original::Link { target, attributes: basic(attributes) },
    }
}

#[cfg(test)]
mod tests;
