//! The ledger's record of one step, and of one unit. Every `_at` is a reading of the ledger's clock.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_with::{As, Same, Seq};
use stoker_model::step::{Kind, Script};

use super::input::{Input, InputKey, Version};
use super::key::StepKey;
use super::path::{LineRecord, OwnedPath, UnpackedFolder};

/// A JSON object's keys are strings, so a map with other keys is stored as a list of pairs.
type Pairs = As<Seq<(Same, Same)>>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepRecord {
    /// The fingerprint of the last attempt, if that succeeded.
    pub applied: Option<String>,
    /// When its last attempt began.
    pub changed_at: u64,
    /// When it last made a change of the kind that calls for a reboot.
    pub altered_at: u64,
    /// 0 if it never has.
    pub succeeded_at: u64,
    /// The id of the boot in which it last succeeded.
    #[serde(default)]
    pub succeeded_in: String,
    /// The steps that it needs and that were on this node when it last applied.
    pub needs: BTreeSet<StepKey>,
    /// The boot in which it made a change that asks for a reboot.
    pub reboot_owed: Option<String>,
    /// Its services are stopped for the node's maintenance. It has no drift then, and is not healthy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub drained: bool,
    /// What it gives to services.
    #[serde(with = "Pairs")]
    pub inputs: BTreeMap<InputKey, Input>,

    pub paths: Vec<OwnedPath>,
    /// The digests of its `source` files and downloads, whose copies the node keeps.
    pub blobs: BTreeSet<String>,
    /// The digests of the downloads with which it last succeeded.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub downloads: BTreeSet<String>,
    /// Those that it had before. The node keeps their copies too, so that a rollback needs no server.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub earlier_downloads: BTreeSet<String>,
    pub script: ScriptRecord,
    /// The units that it has, by their declared names.
    pub units: Vec<String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub archives: BTreeMap<PathBuf, UnpackedFolder>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lines: Vec<LineRecord>,
    /// Its users, user groups and sysctls, and the packages that it keeps absent.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub named: BTreeSet<(Kind, String)>,
}

impl StepRecord {
    pub fn names(&self, kind: Kind) -> impl Iterator<Item = &str> {
        self.named.iter().filter(move |(of, _)| *of == kind).map(|(_, name)| name.as_str())
    }

    /// The names of that kind which the step has, and which are not among `declared`.
    pub fn names_that_left<'a>(&self, kind: Kind, declared: impl Iterator<Item = &'a String>) -> Vec<String> {
        let declared: BTreeSet<_> = declared.map(String::as_str).collect();
        self.names(kind).filter(|name| !declared.contains(name)).map(Into::into).collect()
    }

    pub fn add_names<'a>(&mut self, kind: Kind, names: impl Iterator<Item = &'a String>) {
        self.named.extend(names.map(|name| (kind, name.clone())));
    }

    pub fn drop_name(&mut self, kind: Kind, name: &str) {
        self.named.remove(&(kind, name.into()));
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ScriptRecord {
    /// It has been started here, so there may be something to undo.
    pub started: bool,
    pub once: bool,
    /// What it gave, once it has succeeded.
    pub outputs: Option<BTreeMap<String, String>>,
}

impl ScriptRecord {
    /// Whether the script is marked `once`, and has succeeded here.
    pub fn has_spent(&self, script: &Script) -> bool {
        script.once && self.outputs.is_some()
    }

    /// A `once` script counts even if its step has left the node and come back, since it was not undone.
    pub fn has_ever_started(&self) -> bool {
        self.started || (self.once && self.outputs.is_some())
    }
}

/// A `once` script that succeeded and was not undone, of a step that has left the node.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Spent {
    /// The stack's incarnation. A stack that is destroyed and deployed again runs the script again.
    pub incarnation: String,
    pub outputs: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct UnitRecord {
    /// Before Stoker first touched it.
    pub was_running: bool,
    pub was_enabled: bool,
    /// It is known that no socket was listening for it then.
    pub had_no_socket: bool,

    /// The inputs that it was last started or reloaded with.
    #[serde(with = "Pairs")]
    pub started_with: BTreeMap<InputKey, Version>,
    pub started_at: u64,
    /// systemd's id of that start.
    pub invocation: String,
    /// That start has not yet been seen to be healthy.
    pub unproven: bool,
}
