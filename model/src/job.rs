//! A job: all that a node is given for one task.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::step::{Claim, KillMode, Kind, Shell, Step};

/// What an agent of this version can carry out. An older agent would pass over a field that it does not know, so each
/// new one gets a name here, and a line in [`Job::needed_abilities`].
pub const ABILITIES: [&str; 28] = [
    "packages",
    "containers",
    "confirm",
    "drain",
    "reboot",
    "retire",
    "linger",
    "checks",
    "reboot-drain",
    TRAFFIC,
    "repositories",
    "package-states",
    "users",
    "url",
    "unpack",
    "lines",
    "initial",
    "on-change",
    "validate",
    "sysctl",
    "unless",
    "instances",
    "service-actions",
    "rerun",
    "one-off",
    TRANSFERS,
    INSPECT_AHEAD,
    AUTHORITIES,
];

/// The ability to move to a new certificate authority. No job needs it.
pub const AUTHORITIES: &str = "authorities";

/// The ability to run a balancer's `traffic` scripts. No job needs it.
pub const TRAFFIC: &str = "traffic";

/// The ability to stream a file or a journal. No job needs it.
pub const TRANSFERS: &str = "transfers";

/// The ability to inspect several jobs in one request. No job needs it.
pub const INSPECT_AHEAD: &str = "inspect-ahead";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    /// Empty for a command.
    pub stack: String,
    /// What the node calls the step in its records.
    pub step: String,
    /// Tells this stack from a destroyed one of the same name, whose `once` scripts do not count.
    pub incarnation: String,
    /// Grows with each run that an operator starts on the stack, and each rollback. A controller that was restored from
    /// a backup learns from it that a node is ahead.
    pub generation: i64,
    /// Identifies the work. The node does not read it, and gives it back with the result.
    pub digest: String,
    pub work: Work,
    pub timeout: Duration,
    /// How much of the timeout had passed when the job was sent. A command's timeout counts from its request.
    pub spent: Duration,
    /// How long the step's services must stay up.
    pub settle: Duration,
    /// Unless it is zero, the node reverts the step if it cannot open a new connection to the controller in this time.
    pub confirm: Duration,
    /// If the step changes anything, the node reboots between its script and its services.
    pub reboot: bool,
    /// The script for when the step is removed. It is no part of [`Step`], so editing it applies nothing again.
    pub undo: String,
    /// Likewise, the script for before the step's services are stopped or restarted.
    pub drain: String,
    /// By `stack/step`, the `drain` scripts of the node's other steps. The node runs those of the steps that it takes down.
    pub other_drains: BTreeMap<String, String>,
    pub recurrence: Recurrence,
    pub disclosure: Disclosure,
    pub prerequisites: Vec<Prerequisite>,
    pub turn: Turn,
    /// The package manager may remove packages that conflict.
    pub allow_removal: bool,
    /// It is of a rollback, which must get through. So it upgrades no `latest` package, and takes its `lines` back from other stacks.
    pub goes_back: bool,
    pub handovers: Vec<Handover>,
    /// The units that the stack's other steps declare on the node. Given if the step has packages or installed units.
    pub other_units: Vec<DeclaredUnit>,
}

/// What a plan may show of a step's scripts.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Disclosure {
    /// They are as the user wrote them, so no secret has been put into their text.
    pub shows_scripts: bool,
    /// The names of their variables that hold a secret.
    pub secret_variables: BTreeSet<String>,
}

/// A file that the step's script needs, and that no step declares. Only a plan looks for it.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Prerequisite {
    /// Any one of them will do.
    pub paths: Vec<String>,
    /// What the plan says if the node has none.
    pub warning: String,
}

/// When a step applies, and what the node keeps of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Recurrence {
    /// It applies if it differs from the node, and the node owns its resources afterwards.
    #[default]
    OnChange,
    /// As [`Self::OnChange`], and it counts as changed: its script runs, and its services restart.
    Rerun,
    /// Its script always runs. What it has put on the node stays there, and nothing owns that afterwards.
    OneOff,
}

/// What an operator can do to the services of a step, without applying the step.
#[derive(Clone, Copy, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub enum ServiceAction {
    Restart,
    /// Stops and disables them, for the node's maintenance.
    Stop,
    /// Takes [`Self::Stop`] back.
    Start,
}

/// When a job may begin on a node that is busy. A command never waits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Turn {
    /// It goes ahead of the jobs that are waiting.
    pub is_urgent: bool,
    /// It need not wait for steps of its stack that are only settling.
    pub overlaps_settling: bool,
}

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
#[expect(clippy::large_enum_variant, reason = "nearly all work is a step, so a box would save nothing")]
pub enum Work {
    Apply(Step),
    /// Runs a program once, with these arguments. It leaves no record in the node's ledger.
    Command(Vec<String>),
    /// Takes the step off the node. The shell is for `undo` and `drain`.
    Remove(Shell),
    /// Stops and disables the step's services and leaves all else, as on a node that has been replaced.
    Retire,
    /// Acts on the services of the step, as that last succeeded on the node.
    Services(ServiceAction),
    /// A kind that only a newer controller knows.
    #[default]
    Unknown,
}

/// What leaves the step only to go to a later one. It changes its owner and stays on the node.
#[derive(Clone, Debug, PartialEq)]
pub struct Handover {
    /// What the node calls the later step.
    pub to: String,
    pub what: HandedOver,
}

#[derive(Clone, Debug, PartialEq)]
pub enum HandedOver {
    /// The marker is that of a block, or the id of a line's rule. It is empty for a whole path.
    Path {
        path: String,
        marker: String,
    },
    Unit(String),
    Named(Kind, String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredUnit {
    pub step: String,
    pub unit: String,
    pub stopped: bool,
    /// That step comes after this one.
    pub is_later: bool,
}

impl Work {
    /// The step that it applies, if it applies one.
    pub fn step(&self) -> Option<&Step> {
        match self {
            Self::Apply(step) => Some(step),
            _ => None,
        }
    }

    pub fn claims(&self) -> Vec<Claim> {
        self.step().map(Step::claims).unwrap_or_default()
    }
}

impl From<&Claim> for HandedOver {
    fn from(claim: &Claim) -> Self {
        let (subject, marker) = claim.place();
        match claim {
            Claim::OwnUnit(_) | Claim::InstalledUnit { .. } => Self::Unit(subject.into()),
            Claim::Named { kind, .. } => Self::Named(*kind, subject.into()),
            _ => Self::Path { path: subject.into(), marker: marker.into() },
        }
    }
}

impl Job {
    pub fn kill_mode(&self) -> KillMode {
        match &self.work {
            Work::Apply(Step { shell, .. }) | Work::Remove(shell) => shell.kill_mode,
            _ => KillMode::All,
        }
    }

    /// Those of [`ABILITIES`] that an agent must have to carry it out.
    pub fn needed_abilities(&self) -> impl Iterator<Item = &'static str> {
        let of_step = self.work.step().into_iter().flat_map(Step::needed_abilities);
        let of_job = [
            ("confirm", !self.confirm.is_zero()),
            ("drain", !self.drain.is_empty()),
            ("reboot", self.reboot),
            (
                "reboot-drain",
                self.reboot && !self.drain.is_empty() && self.work.step().is_some_and(|step| step.services.is_empty()),
            ),
            ("linger", self.kill_mode() == KillMode::ScriptOnly),
            ("retire", self.work == Work::Retire),
            ("service-actions", matches!(self.work, Work::Services(_))),
            ("rerun", self.recurrence == Recurrence::Rerun),
            ("one-off", self.recurrence == Recurrence::OneOff),
        ];
        of_step.chain(of_job).filter(|(_, is_needed)| *is_needed).map(|(ability, _)| ability)
    }
}
