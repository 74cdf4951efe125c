//! What a job would do, in words and diffs, for `controller plan`.

use std::time::Duration;

use stoker_model::job::Job;
use stoker_model::protocol::{Change, NewText};
use stoker_model::step::{Package, Step};

use super::{Action, Inspection, Leaving, bookkeeping, is_removal};
use crate::files::{self, Backup};
use crate::ledger::{Ledger, StepKey};
use crate::packages::{self, Installation, Transaction};
use crate::state::StateDir;

/// The most text that one step's diffs carry, in bytes. Further files are only named.
const MAX_DIFFS: usize = 2 << 20;

/// A plan waits a minute for its nodes.
const PACKAGE_MANAGER_LIMIT: Duration = Duration::from_secs(20);

/// What the package manager would do. It answers from the lists that the node has, which a deployment refreshes first.
pub(super) async fn package_changes(job: &Job, wanted: &[Package]) -> Vec<String> {
    if wanted.is_empty() {
        return Vec::new();
    }
    let mut changes = vec![format!("install {}", packages::list(wanted))];
    let rehearsal = tokio::time::timeout(PACKAGE_MANAGER_LIMIT, Installation::rehearse(wanted)).await;
    match rehearsal.unwrap_or_else(|_| Err(anyhow::anyhow!("the package manager did not answer"))) {
        Ok(Installation { transaction: Transaction { install, upgrade, remove }, .. }) => {
            let later = job.other_units.iter().filter(|other| other.is_later && !other.stopped && !upgrade.is_empty());
            let later: Vec<_> = later.map(|other| other.unit.as_str()).collect();
            let parts = [
                ("adds", install, ""),
                ("changes to", upgrade, ""),
                ("removes", remove, ", which needs --allow-removal"),
            ];
            for (verb, names, remark) in parts.into_iter().filter(|(_, names, _)| !names.is_empty()) {
                changes.push(format!("the package manager {verb} {}{remark}", Vec::from_iter(names).join(", ")));
            }
            if !later.is_empty() {
                changes.push(format!("if a package asks for it, a later step restarts {}", later.join(", ")));
            }
        }
        Err(error) => changes.push(format!("refresh the package lists; with those that the node has now, {error:#}")),
    }
    changes
}

/// Lists the changes in the order in which they would happen, and enters them in `ledger` as if they had.
pub(super) fn rehearse(
    job: &Job,
    step: &Step,
    inspection: &Inspection,
    packages: Vec<String>,
    ledger: &mut Ledger,
    state: &StateDir,
) -> anyhow::Result<Vec<Change>> {
    let key = StepKey::of(job);
    let work = &inspection.work;
    let note = |summary: String| Change { summary, ..Change::default() };
    let record = ledger.steps.get(&key).cloned().unwrap_or_default();
    let wanted = files::wanted(&key, step, ledger);
    let written = files::Written::new(&job.stack, state);
    let mut changes = Vec::new();
    super::units::refuse_conflicts(job, step, &inspection.observed.units, ledger, state)?;

    let halts = work.actions.iter().any(Action::halts);
    if !job.drain.is_empty() && (halts || work.retire.iter().any(|(_, leaving)| *leaving != Leaving::Stay)) {
        changes.push(note("run the drain script".into()));
    }
    changes.extend(packages.into_iter().map(note));
    for (unit, leaving) in &work.retire {
        match leaving {
            Leaving::Stop => changes.push(note(format!("stop and disable {unit}"))),
            Leaving::Restart => changes.push(note(format!("restart {unit}, without this step's settings"))),
            Leaving::Stay => {}
        }
    }
    if is_removal(job) && !job.undo.is_empty() && record.script_started {
        changes.push(note("run the undo script".into()));
    }
    let released = work
        .release
        .iter()
        .rev()
        .filter(|slot| !ledger.others(&key).flat_map(|other| &other.slots).any(|other| other.same_place(slot)));
    // What cannot be read gets no copy here. Its write fails with the reason.
    let keep = |backup: std::io::Result<Option<Backup>>| Some(note(format!("keep {}", backup.ok()??)));
    for slot in released {
        changes.extend(keep(Backup::before_release(slot, ledger, state)));
        changes.extend(files::describe_release(slot, ledger, state, &written));
    }
    for wanted in work.write.iter().filter_map(|at| wanted.get(*at)) {
        files::refuse_tightening(wanted, ledger)?;
        changes.extend(keep(Backup::before_write(wanted, ledger, state)));
        changes.push(files::describe_write(wanted, ledger, &written));
    }
    if work.script {
        let reason = match &record.applied {
            None if record.succeeded_at == 0 => "it has not succeeded here yet",
            None => "its last attempt did not succeed",
            Some(applied) if *applied != work.fingerprint => "the step changed",
            Some(_) if work.due => "a step that it needs changes",
            Some(_) => "a file or package of the step has drifted",
        };
        changes.push(note(format!("run the script: {reason}")));
    }
    changes.extend(inspection.finding.reboots.then(|| note("reboot the node".into())));
    for ((service, action), status) in step.services.iter().zip(&work.actions).zip(&inspection.observed.units) {
        let unit = &service.unit;
        match action {
            Action::Keep if status.boot_differs(!service.stopped) => {
                changes.push(note(format!("{} {unit}", if service.stopped { "disable" } else { "enable" })))
            }
            Action::Keep => {}
            Action::Start => changes.push(note(format!("start {unit}"))),
            Action::Repair(fault) => changes.push(note(format!("try to get {unit} working: {fault}"))),
            Action::RestartServer(reason) => changes.push(note(format!("restart the service behind {unit}: {reason}"))),
            Action::Stop => changes.push(note(format!("stop {unit}"))),
            Action::Restart(reason) => changes.push(note(format!("restart {unit}: {reason}"))),
            Action::Reload(reason) => changes.push(note(format!("reload {unit}: {reason}"))),
        }
    }
    changes
        .extend(inspection.check.as_ref().map(|error| note(format!("wait for the check, which fails now: {error:#}"))));
    if changes.is_empty() {
        changes.push(note("update its record on the node; no file or service changes".into()));
    }

    for (service, status) in step.services.iter().zip(&inspection.observed.units) {
        bookkeeping::found(ledger, &service.unit, status);
    }
    bookkeeping::begin(ledger, &key, step, work);
    bookkeeping::retired(ledger, &key, work);
    for ((service, action), status) in step.services.iter().zip(&work.actions).zip(&inspection.observed.units) {
        bookkeeping::starting(ledger, &work.inputs, service, action);
        bookkeeping::started(ledger, service, &status.invocation);
    }
    if is_removal(job) {
        bookkeeping::removed(ledger, job)
    } else {
        bookkeeping::succeed(ledger, &key, step, work)
    }

    let mut room = MAX_DIFFS;
    for change in &mut changes {
        let size = change.text.as_ref().map_or(0, |text| match &text.after {
            NewText::Text(after) => text.before.len() + after.len(),
            NewText::Blob(_) => text.before.len(),
        });
        match room.checked_sub(size) {
            Some(left) => room = left,
            None => change.text = None,
        }
    }
    Ok(changes)
}
