//! What nodes do: enrol, connect, report, and leave the fleet.

use stoker_model::facts::ReportedFacts;
use stoker_model::names::{NodeName, StackName, show_labels};
use stoker_model::protocol::{AttemptId, FromNode, Hello, Outcome, Outputs, Report, StepNote, ToNode};
use stoker_redaction::{Secret, SecretSet};

use super::effects::Refusal;
use super::fleet::Applicant;
use super::records::{
    AttemptKey, EventKind, NodeRecord, OpenAttempt, Placement, PlacementEvent, Record, SyncState, Verdict,
};
use super::run::Run;
use super::runs::Runs;
use super::stack::Stack;
use super::{World, bounded, labels};
use crate::traffic;

/// The most drift that is kept for one node.
pub const MAX_DRIFT: usize = 1000;

pub(crate) fn enrol(applicant: Applicant, runs: &mut Runs, world: &mut World) -> Result<(), Refusal> {
    let node = applicant.name.clone();
    let before = record_of(&node, world);
    world.fleet.enrol(applicant, world.now, &mut world.effects)?;
    compare_facts(before.as_ref(), world);
    let labels = &world.fleet.enrolled(&node)?.record.labels.clone();
    match before {
        None => {
            let with =
                if labels.is_empty() { "no labels".into() } else { format!("the labels {}", show_labels(labels)) };
            let message = format!("{node} has enrolled, with {with}");
            world.emit(EventKind::NodeEnrolled, &[("node", &node)], message);
        }
        Some(before) if before.labels != *labels => labels::note_change(&node, world),
        Some(_) => {}
    }
    runs.each(world, |run, world| run.node_enrolled(labels, world));
    Ok(())
}

pub(crate) fn connect(
    node: &NodeName,
    key: &str,
    hello: Hello,
    runs: &mut Runs,
    world: &mut World,
) -> Result<(), Refusal> {
    let before = record_of(node, world);
    world.fleet.connect(node, key, hello.facts, world.now, &mut world.effects)?;
    compare_facts(before.as_ref(), world);

    // These were given up while the node was unreachable. One that has finished keeps its true result.
    let given_up =
        Vec::from_iter(world.open_attempts_on(node).filter(|key| !is_running(key, runs)).map(AttemptKey::attempt));
    // One that has begun and that the controller has no record of is from before a restore, and may finish.
    let is_unknown = |attempt: &AttemptId| !world.open_attempts.contains_key(&AttemptKey::new(node, attempt.clone()));
    for attempt in given_up.into_iter().chain(hello.unstarted.into_iter().filter(is_unknown)) {
        world.effects.send(node, ToNode::Cancel(attempt));
    }

    world.lost_runs.remove(node);
    for (stack, generation) in hello.generations {
        compare_generation(node, &stack, generation, runs, world);
    }
    world.traffic.node_connected(node);
    runs.each(world, |run, world| run.node_connected(node, world));
    Ok(())
}

fn record_of(node: &NodeName, world: &World) -> Option<NodeRecord> {
    world.fleet.node(node).map(|node| node.record.clone())
}

fn is_running(key: &AttemptKey, runs: &Runs) -> bool {
    runs.get(&key.run).is_some_and(|run| run.is_running(key))
}

/// Has each stack rendered again that reads a fact which differs from the node's record `before`.
fn compare_facts(before: Option<&NodeRecord>, world: &mut World) {
    let Some(before) = before else { return };
    let Some(node) = world.fleet.node(&before.name) else { return };
    let mut changed = before.facts.differences(&node.record.facts);
    if before.address != node.record.address {
        changed.push("address".into());
    }
    if changed.is_empty() {
        return;
    }
    for stack in world.stacks.values_mut().filter(|stack| stack.is_member(&before.name)) {
        let Some(plan) = stack.current_plan() else { continue };
        if let Some(fact) = changed.iter().rev().find(|fact| plan.reads_fact(fact)) {
            stack.record.reconcile.stale = Some(format!("the fact `{fact}` of {} has changed", before.name));
            stack.store(&mut world.effects);
        }
    }
}

/// A node that is ahead of a restored controller must not be taken back to an older revision by an automatic run.
fn compare_generation(node: &NodeName, name: &str, generation: i64, runs: &mut Runs, world: &mut World) {
    let stack = match world.stacks.get_mut(name) {
        Some(stack) if stack.record.generation >= generation => return,
        Some(stack) if stack.has(node) => stack,
        _ => {
            world.lost_runs.entry(node.clone()).or_default().insert(name.into(), generation);
            return;
        }
    };
    stack.members.set_sync(node, SyncState::Ahead { generation });
    stack.store(&mut world.effects);
    // A run that was lost may have put new data where a removal was due, so each removal has to be allowed again.
    stack.placements.update_node(node, &mut world.effects, |placement| {
        Some(Placement { state: placement.state.after(PlacementEvent::RemovalWithdrawn), ..placement })
    });
    if let Some(run) = runs.get_mut(&stack.record.last_run) {
        let message = format!("{node} has had a later run, which the restored controller does not know");
        run.halt(Verdict::Cancelled, message, world);
    }
}

pub(crate) fn leave(
    node: &NodeName,
    key: &str,
    facts: ReportedFacts,
    runs: &mut Runs,
    world: &mut World,
) -> Result<(), Refusal> {
    world.fleet.recognise(node, key, facts, world.now, &mut world.effects)?;
    remove(node, runs, world)
}

pub(crate) fn remove(node: &NodeName, runs: &mut Runs, world: &mut World) -> Result<(), Refusal> {
    let runs_on = world.fleet.is_online(node);
    world.fleet.remove(node, &mut world.effects)?;
    world.open_attempts.retain(|key, _| key.node != *node);
    world.lost_runs.remove(node);
    world.disruptions.forget_node(node);
    for stack in world.stacks.values_mut() {
        stack.forget(node, runs_on, &mut world.effects);
    }
    world.emit(EventKind::NodeRemoved, &[("node", node)], format!("{node} was removed"));
    runs.each(world, |run, world| run.node_removed(node, world));
    Ok(())
}

pub(crate) fn receive(node: &NodeName, message: FromNode, runs: &mut Runs, world: &mut World) {
    match message {
        FromNode::Hello(_) | FromNode::Preview(..) | FromNode::Transfer(..) | FromNode::Log(_) => {}
        FromNode::Facts(facts) => {
            let before = record_of(node, world);
            world.fleet.update_facts(node, *facts, &mut world.effects);
            compare_facts(before.as_ref(), world);
        }
        FromNode::Finding(attempt, finding) => {
            let key = AttemptKey::new(node, attempt);
            runs.with(&key.run, world, |run, world| run.inspected(&key, finding, world));
        }
        FromNode::FindingsAhead(id, findings) => {
            runs.with(&id.run, world, |run, world| run.inspected_ahead(node, id.number, findings, world));
        }
        FromNode::Waiting(attempt, reason) => {
            let key = AttemptKey::new(node, attempt);
            runs.with(&key.run, world, |run, _| run.set_waiting_reason(&key, reason));
        }
        FromNode::Finished(attempt, report) => take_result(node, attempt, report, runs, world),
        FromNode::Settling(attempt) => {
            let key = AttemptKey::new(node, attempt);
            runs.with(&key.run, world, |run, _| run.attempt_settles(&key));
        }
        FromNode::Health(probe, health) if runs.get(&probe.run).is_some() => {
            runs.with(&probe.run, world, |run, _| run.health_reported(node, &probe, health));
        }
        FromNode::Health(probe, health) => world.traffic.health_reported(node, &probe, health),
        FromNode::TrafficScriptEnded(id, ending) => traffic::script_ended(node, id, ending, world),
        FromNode::Drift(notes) => {
            for stack in world.stacks.values_mut() {
                let own = own_notes(stack, node, &notes);
                stack.set_drift(node, |drift| *drift = own);
            }
        }
        FromNode::Troubles(notes) => {
            for stack in world.stacks.values_mut() {
                let own = own_notes(stack, node, &notes);
                stack.set_troubles(node, own);
            }
            world.fleet.note_report(node);
        }
        FromNode::Present(boot) => world.fleet.answered(node, boot, &mut world.effects),
    }
}

/// Each as the step and what is said of it. A node can speak only of the steps that it has.
fn own_notes(stack: &Stack, node: &NodeName, notes: &[StepNote]) -> Vec<(String, String)> {
    let is_own = |note: &&StepNote| {
        note.stack == *stack.record.name
            && stack.placements.get(node, &note.step).is_some_and(|placement| !placement.state.is_kept())
    };
    notes.iter().take(MAX_DRIFT).filter(is_own).map(|note| (note.step.clone(), bounded(note.what.clone()))).collect()
}

pub(crate) fn take_result(node: &NodeName, attempt: AttemptId, mut report: Report, runs: &mut Runs, world: &mut World) {
    let key = AttemptKey::new(node, attempt.clone());
    if let Some(run) = runs.get_mut(&key.run).filter(|run| run.is_running(&key) && run.is_resuming(node)) {
        return run.hold_result(node, attempt, report);
    }
    if let Some(OpenAttempt { has_secret_outputs, .. }) = world.open_attempts.remove(&key) {
        if runs.get(&key.run).is_some_and(|run| run.is_of_another_job(&key, &report.job_digest)) {
            let message = "the node has the result of another job under this attempt's id, as after a restore; this job has not run";
            report = Report::new(Outcome::Failed, message);
        }
        let report = Report { message: bounded(report.message), tail: bounded(report.tail), ..report };
        if has_secret_outputs && !is_running(&key, runs) {
            keep_late_outputs(node, &report.outputs, world);
        }
        world.disruptions.note_result(node);
        note_once_per_result(&key, &report, runs, world);
        world.effects.store(Record::Ended { key: key.clone(), report: report.clone(), at: world.now.wall });
        runs.with(&key.run, world, |run, world| run.attempt_ended(&key, report.into(), world));
    }
    world.effects.send(node, ToNode::Acknowledge(attempt));
}

/// A result that comes after its run has ended may be of any stack.
fn note_once_per_result(key: &AttemptKey, report: &Report, runs: &Runs, world: &mut World) {
    let stacks = match runs.get(&key.run).map(|run| run.record().subject.stack()) {
        Some(Some(name)) => world.stacks.range_mut(name.clone()..=name.clone()),
        Some(None) => return,
        None => world.stacks.range_mut::<StackName, _>(..),
    };
    for (_, stack) in stacks {
        if stack.record.once_per.end(key, report) {
            stack.store(&mut world.effects);
        }
    }
}

/// For an attempt that its run has given up, so that its step is not known any more. All of its outputs count as
/// secrets of each step that has not succeeded on the node.
fn keep_late_outputs(node: &NodeName, outputs: &Outputs, world: &mut World) {
    let Some(set) = SecretSet::new(outputs.values().cloned().map(Secret::Text)) else { return };
    let id = world.effects.keep_secrets(&set);
    for stack in world.stacks.values_mut() {
        stack.placements.update_node(node, &mut world.effects, |mut placement| {
            if !placement.state.has_succeeded() {
                placement.secrets.failed(id.clone());
            }
            Some(placement)
        });
    }
}

pub(crate) fn may_fetch(
    node: &NodeName,
    key: &str,
    digests: &[String],
    runs: &Runs,
    world: &World,
) -> Result<Vec<StackName>, Refusal> {
    world.fleet.verify(node, key)?;
    let sent: foldhash::HashSet<_> = runs.iter().flat_map(|run| run.sent_blobs(node)).collect();
    if digests.iter().all(|digest| sent.contains(digest.as_str())) {
        let names_it =
            |run: &&Run| run.sent_blobs(node).any(|sent| digests.first().is_some_and(|digest| digest == sent));
        Ok(runs.iter().filter(names_it).filter_map(|run| run.record().subject.stack().cloned()).collect())
    } else if runs.iter().any(|run| run.is_resuming(node)) {
        Err(Refusal::Soon("the controller has restarted, and is rendering the node's task again".into()))
    } else {
        Err(Refusal::Denied("no running task of this node has that file".into()))
    }
}
