//! The ledger as the first release wrote it. These types never change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Ledger {
    pub clock: u64,
    pub steps: BTreeMap<String, Step>,
    pub units: BTreeMap<String, Unit>,
    pub originals: BTreeMap<PathBuf, Original>,
    pub folders: BTreeSet<PathBuf>,
    pub spent: BTreeMap<String, Spent>,
    pub reload_owed: bool,
    pub generations: BTreeMap<String, i64>,
}

#[derive(Deserialize)]
pub struct Step {
    pub applied: Option<String>,
    pub changed_at: u64,
    pub altered_at: u64,
    pub succeeded_at: u64,
    pub needs: Vec<String>,
    pub script_started: bool,
    pub once: bool,
    pub reboot_owed: Option<String>,
    pub outputs: Option<BTreeMap<String, String>>,
    pub slots: Vec<Slot>,
    pub units: Vec<String>,
    pub blobs: BTreeSet<String>,
    /// By a phrase such as "the script of app/web".
    pub inputs: BTreeMap<String, Input>,
}

#[derive(Deserialize)]
pub struct Spent {
    pub incarnation: String,
    pub outputs: BTreeMap<String, String>,
}

#[derive(Deserialize)]
pub struct Slot {
    pub path: PathBuf,
    pub block: Option<Markers>,
    pub follows_link: bool,
    pub unit: Option<String>,
    pub sets: Sets,
    pub secret: bool,
}

#[derive(Deserialize)]
pub struct Markers {
    pub comment: String,
    pub marker: String,
}

#[derive(Deserialize)]
pub struct Sets {
    pub mode: bool,
    pub owner: bool,
    pub group: bool,
}

#[derive(Deserialize)]
pub struct Input {
    pub version: Version,
    pub since: u64,
}

#[derive(Deserialize)]
pub struct Version {
    pub digest: String,
    pub repairs: u32,
}

#[derive(Deserialize)]
pub struct Unit {
    pub was_running: bool,
    pub was_enabled: bool,
    pub started_with: BTreeMap<String, Version>,
    pub started_at: u64,
    pub invocation: String,
    pub unproven: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Original {
    Missing,
    File(Attributes),
    Folder(Attributes),
    Link { target: PathBuf, attributes: Attributes },
}

#[derive(Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}
