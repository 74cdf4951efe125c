//! What a job would do, in words and diffs, for `controller plan`.

use std::path::Path;

use stoker_model::protocol::{Change, NewText};
use stoker_model::script_changes;

use crate::applied;
use crate::files::Written;
use crate::resources::{Declared, Diff, Inspecting, Phase, change};

/// The most text that one step's diffs carry, in bytes. Further files are only named.
const MAX_DIFFS: usize = 2 << 20;

/// What the inspection has found beside the diff.
pub struct Extras {
    pub reboots: bool,
    /// Why the check fails, where nothing else differs.
    pub failing_check: Option<anyhow::Error>,
}

/// Lists the changes in the order in which they would happen.
pub async fn changes(
    diff: &Diff,
    extras: &Extras,
    inspecting: &Inspecting<'_>,
    written: &Written<'_>,
) -> anyhow::Result<Vec<Change>> {
    diff.verify(inspecting).await?;
    let Declared { job, key, .. } = inspecting.declared;
    let last = applied::load(inspecting.state, key)?;
    let mut changes = last.map(|last| script_changes::between(&last, job)).unwrap_or_default();
    if (diff.impact.halts_a_service || extras.reboots) && !job.drain.is_empty() {
        changes.push(change("run the drain script"));
    }
    for phase in Phase::UP_TO_REBOOT.into_iter().chain([Phase::Start]) {
        if phase == Phase::Start && extras.reboots {
            changes.push(change("reboot the node"));
        }
        for resource in diff.turns(phase) {
            changes.extend(resource.describe(phase, inspecting, written).await);
        }
    }
    for needed in &job.prerequisites {
        if diff.impact.runs_script && !needed.paths.iter().any(|path| Path::new(path).exists()) {
            changes.push(change(format!("warning: {}", needed.warning)));
        }
    }
    if let Some(error) = &extras.failing_check {
        changes.push(change(format!("wait for the check, which fails now: {error:#}")));
    }
    if changes.is_empty() {
        changes.push(change("update its record on the node; no file or service changes"));
    }
    limit_diffs(&mut changes);
    Ok(changes)
}

fn limit_diffs(changes: &mut [Change]) {
    let mut room = MAX_DIFFS;
    for change in changes {
        let size = change.text.as_ref().map_or(0, |text| match &text.after {
            NewText::Text(after) => text.before.len() + after.len(),
            NewText::Blob(_) => text.before.len(),
        });
        match room.checked_sub(size) {
            Some(left) => room = left,
            None => change.text = None,
        }
    }
}
