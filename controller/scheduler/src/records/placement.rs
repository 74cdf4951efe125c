//! A placement: the record that a step is, or may be, on a node. It has all that it takes to remove the step.

use std::time::Duration;

use stoker_model::names::{RunId, StackName};
use stoker_model::protocol::Outputs;
use stoker_model::step::{Claim, Shell};
use stoker_plan::{RemovalGuard, Traffic};

use super::placed_secrets::PlacedSecrets;

#[derive(Clone, PartialEq)]
pub struct Placement {
    pub state: PlacementState,
    /// The step's name and position in the revision that it was last applied from.
    pub name: String,
    pub position: usize,
    pub revision: u32,
    /// The run that brought the step to the node. `None` if the step was found there, as after a restore.
    pub added_by: Option<RunId>,
    pub claims: Vec<Claim>,
    /// Its script is marked `once`.
    pub once: bool,
    pub removal_guard: RemovalGuard,
    pub undo: String,
    pub drain: String,
    /// As of its last success, since the scripts may need what the step has put on the node.
    pub traffic: Option<Traffic>,
    /// How long a try at its checks may take. It is zero if it has none.
    pub check_limit: Duration,
    /// How those scripts run, and for how long `undo` and `drain` may.
    pub shell: Shell,
    pub timeout: Duration,
    pub secrets: PlacedSecrets,
    /// What its script gave when it last succeeded.
    pub outputs: Outputs,
    /// As in [`stoker_plan::Rendered`], if its last task has succeeded. Otherwise it is empty.
    pub work_digest: String,
}

/// Names a step in the whole fleet.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct StepRef {
    pub stack: StackName,
    /// What the nodes call it.
    pub id: String,
}

impl StepRef {
    /// As a node names the step in its findings and its jobs.
    pub(crate) fn key_on_node(&self) -> String {
        format!("{}/{}", self.stack, self.id)
    }
}

impl Placement {
    /// Whether it keeps a service running.
    pub(crate) fn has_services(&self) -> bool {
        self.claims.iter().any(|claim| matches!(claim, Claim::OwnUnit(_) | Claim::InstalledUnit { stopped: false, .. }))
    }

    /// Whether a probe could find it unhealthy.
    pub(crate) fn has_health(&self) -> bool {
        !self.state.is_stopped() && (self.has_services() || !self.check_limit.is_zero())
    }
}

/// What is on the node, and whether it is to stay there. Each changes without the other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PlacementState {
    pub presence: Presence,
    pub removal: RemovalState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Presence {
    /// An attempt to apply or remove the step has started, and has not succeeded.
    #[default]
    Partial,
    Applied,
    /// Its services are stopped, since its node has been replaced or drained, or since it is kept.
    Stopped {
        was_applied: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum RemovalState {
    #[default]
    NotDue,
    /// It no longer belongs on the node, and only an operator may remove it.
    Kept,
    /// Its removal has passed the guard, so an automatic run may carry it out.
    Due { was_kept: bool },
}

#[derive(Clone, Copy, Debug)]
pub enum PlacementEvent {
    ApplyStarted,
    Applied,
    StopStarted,
    Stopped,
    /// Its services have been started again.
    Started,
    RemovalStarted,
    /// The guard has forbidden its removal.
    Kept,
    /// The guard has let its removal pass.
    Released,
    /// A run that was to remove it may not get that far.
    RemovalDue,
    /// A restore has made an earlier leave to remove it doubtful.
    RemovalWithdrawn,
}

impl PlacementState {
    pub fn after(self, event: PlacementEvent) -> Self {
        use PlacementEvent::*;
        let presence = match event {
            Applied => Presence::Applied,
            Started if self.has_succeeded() => Presence::Applied,
            StopStarted if self.has_succeeded() => Presence::Applied,
            Stopped => Presence::Stopped { was_applied: self.has_succeeded() },
            RemovalStarted if self.is_stopped() => Presence::Stopped { was_applied: false },
            ApplyStarted | StopStarted | Started | RemovalStarted => Presence::Partial,
            Kept | Released | RemovalDue | RemovalWithdrawn => self.presence,
        };
        let removal = match event {
            Kept if self.is_removal_due() => RemovalState::Due { was_kept: true },
            Released if self.is_removal_due() => RemovalState::Due { was_kept: false },
            RemovalDue => RemovalState::Due { was_kept: self.is_kept() },
            RemovalWithdrawn if self.is_kept() => RemovalState::Kept,
            Kept => RemovalState::Kept,
            ApplyStarted | Applied | Released | RemovalWithdrawn => RemovalState::NotDue,
            StopStarted | Stopped | Started | RemovalStarted => self.removal,
        };
        Self { presence, removal }
    }

    /// Whether the step was last applied whole, and no removal has started since.
    pub fn has_succeeded(self) -> bool {
        matches!(self.presence, Presence::Applied | Presence::Stopped { was_applied: true })
    }

    pub fn is_stopped(self) -> bool {
        matches!(self.presence, Presence::Stopped { .. })
    }

    pub fn is_kept(self) -> bool {
        matches!(self.removal, RemovalState::Kept | RemovalState::Due { was_kept: true })
    }

    pub fn is_removal_due(self) -> bool {
        matches!(self.removal, RemovalState::Due { .. })
    }
}

/// It shows no script, variable or output, since any may hold a secret.
impl std::fmt::Debug for Placement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Placement").field("name", &self.name).field("state", &self.state).finish_non_exhaustive()
    }
}
