//! The rows of `placements`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stoker_model::names::{RunId, StackName};
use stoker_model::protocol::Outputs;
use stoker_model::step::{Attributes, Claim, KillMode, Kind, Shell};
use stoker_plan::{RemovalGuard, Traffic};
use stoker_scheduler::records::{PlacedSecrets, Placement, PlacementState, Presence, RemovalState, StepRef};

use super::nested;

converted_to!(Placement, PlacementRow);
stored_as!(Claim, ClaimRow);

#[derive(Deserialize, Serialize)]
struct PlacementRow {
    name: String,
    position: usize,
    revision: u32,
    succeeded: bool,
    stopped: bool,
    /// Its removal is due.
    doomed: bool,
    #[serde(default)]
    kept: bool,
    added_by: Option<RunId>,
    #[serde(with = "nested")]
    claims: Vec<Claim>,
    once: bool,
    /// Its removal is not guarded.
    expendable: bool,
    undo: String,
    drain: String,
    #[serde(default, with = "nested", skip_serializing_if = "Option::is_none")]
    traffic: Option<Traffic>,
    #[serde(default = "unknown_check_limit")]
    check_limit: Duration,
    env: BTreeMap<String, String>,
    user: String,
    /// Only a script itself ends with it.
    lingers: bool,
    timeout_ms: u64,
    #[serde(default, with = "PlacedSecretsRow")]
    secrets: PlacedSecrets,
    outputs: Outputs,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    work_digest: String,
}

/// A row of format 4 does not say whether the step has a check, so it counts as having a usual one.
fn unknown_check_limit() -> Duration {
    Duration::from_secs(60)
}

stored_as!(Traffic, TrafficRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Traffic")]
struct TrafficRow {
    steps: Vec<String>,
    drain: String,
    resume: String,
    timeout: Duration,
}

stored_as!(StepRef, StepRefRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "StepRef")]
struct StepRefRow {
    stack: StackName,
    id: String,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "PlacedSecrets")]
struct PlacedSecretsRow {
    latest: BTreeSet<String>,
    of_once_script: BTreeSet<String>,
    of_failures: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replaced: Vec<BTreeSet<String>>,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Claim", rename_all = "snake_case")]
enum ClaimRow {
    Path(String),
    Folder { path: String, attributes: Attributes },
    Block { path: String, marker: String, attributes: Attributes },
    Line { path: String, rule: String },
    OwnUnit(String),
    InstalledUnit { name: String, stopped: bool },
    Named { kind: Kind, name: String, shared_as: Option<String> },
}

impl From<Placement> for PlacementRow {
    fn from(placement: Placement) -> Self {
        Self {
            name: placement.name,
            position: placement.position,
            revision: placement.revision,
            succeeded: placement.state.has_succeeded(),
            stopped: placement.state.is_stopped(),
            doomed: placement.state.is_removal_due(),
            kept: placement.state.is_kept(),
            added_by: placement.added_by,
            claims: placement.claims,
            once: placement.once,
            expendable: placement.removal_guard == RemovalGuard::Unguarded,
            undo: placement.undo,
            drain: placement.drain,
            traffic: placement.traffic,
            check_limit: placement.check_limit,
            env: placement.shell.env,
            user: placement.shell.user,
            lingers: placement.shell.kill_mode == KillMode::ScriptOnly,
            timeout_ms: placement.timeout.as_millis().try_into().unwrap_or(u64::MAX),
            secrets: placement.secrets,
            outputs: placement.outputs,
            work_digest: placement.work_digest,
        }
    }
}

impl From<PlacementRow> for Placement {
    fn from(row: PlacementRow) -> Self {
        let presence = match (row.stopped, row.succeeded) {
            (true, was_applied) => Presence::Stopped { was_applied },
            (false, true) => Presence::Applied,
            (false, false) => Presence::Partial,
        };
        let removal = match (row.doomed, row.kept) {
            (true, was_kept) => RemovalState::Due { was_kept },
            (false, true) => RemovalState::Kept,
            (false, false) => RemovalState::NotDue,
        };
        let kill_mode = if row.lingers { KillMode::ScriptOnly } else { KillMode::All };
        Self {
            state: PlacementState { presence, removal },
            name: row.name,
            position: row.position,
            revision: row.revision,
            added_by: row.added_by,
            claims: row.claims,
            once: row.once,
            removal_guard: if row.expendable { RemovalGuard::Unguarded } else { RemovalGuard::Guarded },
            undo: row.undo,
            drain: row.drain,
            traffic: row.traffic,
            check_limit: row.check_limit,
            shell: Shell { env: row.env, user: row.user, kill_mode },
            timeout: Duration::from_millis(row.timeout_ms),
            secrets: row.secrets,
            outputs: row.outputs,
            work_digest: row.work_digest,
        }
    }
}
