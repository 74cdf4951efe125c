//! What steps have done to this node: what each owns, what was there before, and what each service
//! was last started with. Only `apply` writes it, one step at a time.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use stoker_model::job::{HandedOver, Handover, Job, Work};
use stoker_model::step::{Service, Step};

use crate::durable;
use crate::state::StateDir;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Ledger {
    format: u32,
    /// Counts the attempts that have changed the node. Every `_at` and `since` is a reading of it.
    pub clock: u64,
    pub steps: BTreeMap<StepKey, StepRecord>,
    pub units: BTreeMap<String, UnitRecord>,
    /// The real names of the aliases that steps have used. They are never forgotten, since disabling a unit removes its
    /// aliases from the disk. The first release did not record them.
    pub aliases: Option<BTreeMap<String, String>>,
    /// By real name, the units that a package's upgrade would have restarted. That is left to their steps.
    #[serde(default)]
    pub restarts_owed: BTreeSet<String>,
    /// Units that ran before Stoker, and that the removal of a step could not bring back. Later removals try again.
    #[serde(default)]
    pub starts_owed: BTreeSet<String>,
    /// What was at each owned path before a step first wrote there.
    pub originals: BTreeMap<PathBuf, Original>,
    /// The paths whose original is a file that every user could read. A plan shows no other original.
    #[serde(default)]
    pub public_originals: BTreeSet<PathBuf>,
    /// Folders that Stoker made and no step declares. They go when they become empty.
    pub folders: BTreeSet<PathBuf>,
    /// The `once` scripts that succeeded and were not undone, of steps that have left the node.
    pub spent: BTreeMap<StepKey, Spent>,
    /// A unit file changed and systemd has not read it yet.
    pub reload_owed: bool,
    /// For each stack, the latest generation of a job that has changed the node.
    pub generations: BTreeMap<String, i64>,
}

/// A step's name on the node: `stack/step`.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct StepKey(String);

impl StepKey {
    pub fn new(stack: &str, step: &str) -> Self {
        Self(format!("{stack}/{step}"))
    }

    pub fn of(job: &Job) -> Self {
        Self::new(&job.stack, &job.step)
    }

    /// The stack and the step.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or_default()
    }
}

impl From<String> for StepKey {
    fn from(shown: String) -> Self {
        Self(shown)
    }
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct StepRecord {
    /// The fingerprint of the last attempt, if that succeeded.
    pub applied: Option<String>,
    pub changed_at: u64,
    /// When it last made a change of the kind that calls for a reboot.
    pub altered_at: u64,
    /// 0 if it never has.
    pub succeeded_at: u64,
    /// The steps that it needs and that were on this node when it last applied.
    pub needs: BTreeSet<StepKey>,
    /// Its script has been started here, so there may be something to undo.
    pub script_started: bool,
    pub once: bool,
    /// The boot in which it made a change that asks for a reboot.
    pub reboot_owed: Option<String>,
    /// What its script gave, once it has succeeded.
    pub outputs: Option<BTreeMap<String, String>>,
    pub slots: Vec<Slot>,
    pub units: Vec<String>,
    /// The digests of its `source` files, whose copies the node keeps.
    pub blobs: BTreeSet<String>,
    /// What it gives to services, by a name that reads well as the reason for a restart.
    pub inputs: BTreeMap<String, Input>,
}

impl StepRecord {
    /// Whether the step's script is marked `once`, and has succeeded here.
    pub fn has_spent(&self, step: &Step) -> bool {
        step.script.once && self.outputs.is_some()
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Spent {
    pub incarnation: String,
    pub outputs: BTreeMap<String, String>,
}

/// A path, or a block in one, that a step owns.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Slot {
    pub path: PathBuf,
    pub block: Option<Markers>,
    /// A block or a folder belongs at the end of a link; every other form replaces the link. So a link that
    /// becomes a folder is another slot, and the link is released first.
    pub follows_link: bool,
    /// The service whose definition it is part of.
    pub unit: Option<String>,
    /// Which attributes the step sets. One that it stops setting goes back to what it was.
    pub sets: Sets,
    pub secret: bool,
    /// What Stoker may have left there: what it wrote last, and what an unfinished attempt was about to write. Anything
    /// else is somebody else's work. The first release did not record it.
    #[serde(default)]
    pub contents: BTreeSet<Content>,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Absent,
    /// The SHA-256 of a file, or of a block with its marker lines.
    Digest(String),
    LinkOrFolder,
}

impl Slot {
    /// The name of the input that it is.
    pub fn input(&self) -> String {
        match &self.block {
            Some(markers) => format!("the block {} in {}", markers.marker, self.path.display()),
            None => self.path.display().to_string(),
        }
    }

    pub fn same_place(&self, other: &Self) -> bool {
        self.place() == other.place()
    }

    pub fn place(&self) -> (&PathBuf, &Option<Markers>, bool) {
        (&self.path, &self.block, self.follows_link)
    }
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Markers {
    pub comment: String,
    pub marker: String,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Sets {
    pub mode: bool,
    pub owner: bool,
    pub group: bool,
}

/// A file, script or definition whose change restarts the services that depend on it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Input {
    pub version: Version,
    /// When it last changed on the node; 0 if it was already so.
    pub since: u64,
}

const DEFINITION: &str = "the definition of ";

/// The name of the input that a service's definition is. The digest is in it because several steps may each add a
/// drop-in to one unit; what follows the tab is not shown.
pub fn definition_input(service: &Service) -> String {
    format!("{DEFINITION}{}\t{}", service.unit, service.definition)
}

/// The unit whose definition an input is, if it is one.
pub fn defined_unit(input: &str) -> Option<&str> {
    input.strip_prefix(DEFINITION)?.split('\t').next()
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Version {
    pub digest: String,
    /// How often somebody else's change to it was overwritten. A service may have loaded that change.
    pub repairs: u32,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct UnitRecord {
    pub was_running: bool,
    pub was_enabled: bool,
    /// The inputs that it was last started or reloaded with.
    pub started_with: BTreeMap<String, Version>,
    pub started_at: u64,
    /// systemd's id of that start.
    pub invocation: String,
    /// That start has not yet been seen to be healthy.
    pub unproven: bool,
    /// No socket was listening for it before Stoker. The first release did not record that.
    #[serde(default)]
    pub had_no_socket: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Original {
    Missing,
    /// Its content is in the state folder's `originals`.
    File(SavedAttributes),
    Folder(SavedAttributes),
    Link {
        target: PathBuf,
        attributes: Attributes,
    },
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Attributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct SavedAttributes {
    #[serde(flatten)]
    pub basic: Attributes,
    /// The first release did not record them.
    pub extended: Option<ExtendedAttributes>,
}

/// A file's extended attributes by name. Its ACL, its capabilities and its SELinux label are among them.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ExtendedAttributes(pub BTreeMap<String, Vec<u8>>);

impl Default for Ledger {
    fn default() -> Self {
        Self {
            format: FORMAT,
            clock: 0,
            steps: BTreeMap::new(),
            units: BTreeMap::new(),
            aliases: Some(BTreeMap::new()),
            restarts_owed: BTreeSet::new(),
            starts_owed: BTreeSet::new(),
            originals: BTreeMap::new(),
            public_originals: BTreeSet::new(),
            folders: BTreeSet::new(),
            spent: BTreeMap::new(),
            reload_owed: false,
            generations: BTreeMap::new(),
        }
    }
}

impl Ledger {
    pub fn load(state: &StateDir) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let path = state.ledger();
        let load = || {
            let Some(json) = durable::read(&path)? else {
                let applied = durable::found(std::fs::read_dir(state.applied()))?;
                ensure!(
                    applied.is_none_or(|mut jobs| jobs.next().is_none()),
                    "it is missing, though steps have been applied"
                );
                return Ok(Self::default());
            };
            let Header { format } = serde_json::from_slice(&json)?;
            ensure!(format == FORMAT, "it has format {format}, from a newer agent");
            Ok(serde_json::from_slice(&json)?)
        };
        load().with_context(|| format!("cannot read the node's ledger, {}", path.display()))
    }

    pub fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        let path = state.ledger();
        durable::write(&path, serde_json::to_vec(self)?.as_slice())
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn step(&mut self, key: &StepKey) -> &mut StepRecord {
        self.steps.entry(key.clone()).or_default()
    }

    pub fn note_generation(&mut self, job: &Job) {
        let latest = self.generations.entry(job.stack.clone()).or_default();
        *latest = job.generation.max(*latest);
    }

    /// The unit that a name stood for when it was last seen.
    pub fn real_name<'a>(&'a self, unit: &'a str) -> &'a str {
        self.aliases.as_ref().and_then(|aliases| aliases.get(unit)).map_or(unit, String::as_str)
    }

    pub fn note_real_name(&mut self, unit: &str, real_name: &str) {
        let aliases = self.aliases.get_or_insert_default();
        if unit == real_name {
            aliases.remove(unit);
        } else {
            aliases.insert(unit.into(), real_name.into());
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

    /// Brings the records into the state that a job starts from. For most jobs it is `self` as it is.
    pub fn for_job(&self, job: &Job) -> Cow<'_, Self> {
        let key = StepKey::of(job);
        let mut ledger = Cow::Borrowed(self);
        let returns = matches!(job.work, Work::Apply(_)) && self.spent.contains_key(&key);
        if returns
            && let Some(spent) = ledger.to_mut().spent.remove(&key).filter(|spent| spent.incarnation == job.incarnation)
        {
            let record = ledger.to_mut().step(&key);
            record.once = true;
            record.outputs = Some(spent.outputs);
        }
        if self.steps.contains_key(&key) {
            for handover in &job.handovers {
                ledger.to_mut().hand_over(&key, &StepKey::new(&job.stack, &handover.to), handover);
            }
        }
        ledger
    }

    fn hand_over(&mut self, from: &StepKey, to: &StepKey, handover: &Handover) {
        let moves_unit = |name: &str| matches!(&handover.what, HandedOver::Unit(unit) if unit == name);
        let moves = |slot: &Slot| match &handover.what {
            HandedOver::Path { path, marker } => {
                slot.path == *path && slot.block.as_ref().map_or("", |block| &block.marker) == marker
            }
            HandedOver::Unit(_) => slot.unit.as_deref().is_some_and(moves_unit),
        };
        let giver = self.step(from);
        let mut slots: Vec<_> = giver.slots.extract_if(.., |slot| moves(slot)).collect();
        let mut units: Vec<_> = giver.units.extract_if(.., |unit| moves_unit(unit)).collect();
        let goes_along = |name: &String| {
            slots.iter().any(|slot| slot.input() == *name) || defined_unit(name).is_some_and(moves_unit)
        };
        let inputs: Vec<_> = giver.inputs.extract_if(.., |name, _| goes_along(name)).collect();

        let taker = self.step(to);
        slots.retain(|slot| !taker.slots.iter().any(|held| held.same_place(slot)));
        units.retain(|unit| !taker.units.contains(unit));
        taker.slots.extend(slots);
        taker.units.extend(units);
        taker.inputs.extend(inputs);
    }

    /// The records of every step but one.
    pub fn others<'a>(&'a self, than: &'a StepKey) -> impl Iterator<Item = &'a StepRecord> {
        self.steps.iter().filter(move |(key, _)| *key != than).map(|(_, record)| record)
    }

    /// Every step's slots.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.steps.values().flat_map(|record| &record.slots)
    }
}
