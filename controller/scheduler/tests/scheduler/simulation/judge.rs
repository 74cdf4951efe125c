//! Holds what the controller has stored against what really happened on the machines.

use std::collections::BTreeMap;

use stoker_engine::logs::LogRecord;
use stoker_model::names::NodeName;
use stoker_model::protocol::{AttemptId, Outcome, Report};
use stoker_scheduler::records::{AttemptKey, Cause, Record, Verdict};

use super::machine::Truth;
use super::schedule::Schedule;
use crate::bench::Bench;

/// What every step of the simulation's stacks says.
pub const BATCH: usize = 1;
pub const RETRIES: u32 = 1;

/// When a node is told that it may drop a result.
pub fn acknowledged(bench: &Bench, node: &NodeName, attempt: &AttemptId) {
    let key = AttemptKey::new(node, attempt.clone());
    let stored =
        bench.stored.iter().rev().any(|record| matches!(record, Record::Ended { key: ended, .. } if *ended == key));
    assert!(stored, "{key:?} was acknowledged and not stored");
}

/// At every turn. A rollback leaves offline nodes out of its count, so only deployments are held to it here.
pub fn batches(schedule: &Schedule) {
    let mut disrupted = BTreeMap::new();
    for node in schedule.nodes.values() {
        for (id, step) in
            node.machine.truths.borrow().iter().filter_map(|(id, truth)| Some((id, truth.disrupting.clone()?)))
        {
            *disrupted.entry((id.run.clone(), step)).or_insert(0) += 1;
        }
    }
    for ((run, step), _) in disrupted.into_iter().filter(|(_, count)| *count > BATCH) {
        let cause = schedule.bench.run(&run).subject.cause();
        assert!(!matches!(cause, Some(Cause::Deploy { .. })), "the batch of {step} was exceeded in the run {run}");
    }
}

/// At every turn: the step `a` is taken down on one node at a time, whichever stack's deployment does so.
pub fn budget_across_stacks(schedule: &Schedule) {
    let is_awaited = |node: &NodeName, id: &AttemptId| {
        schedule.bench.scheduler.run(&id.run).is_some_and(|run| {
            let is_running = run.secret_outputs(&AttemptKey::new(node, id.clone())).is_some();
            is_running && matches!(run.record().subject.cause(), Some(Cause::Deploy { .. }))
        })
    };
    let down = schedule.nodes.iter().filter(|(name, node)| {
        node.machine
            .truths
            .borrow()
            .iter()
            .any(|(id, truth)| truth.takes_down_a && truth.result.is_none() && is_awaited(name, id))
    });
    let down = Vec::from_iter(down.map(|(name, _)| name));

    assert!(down.len() <= BATCH, "the step a was taken down on {down:?}");
}

/// When the records from this position on have been stored: a run that has succeeded has all of its services up. A node
/// that the controller cannot reach is left out only by a run that never waits for one.
pub fn successes(schedule: &Schedule, first_record: usize) {
    for record in &schedule.bench.stored[first_record..] {
        let Record::Run(run) = record else { continue };
        if run.ended_at.is_none() || run.verdict != Some(Verdict::Succeeded) || run.is_automatic() {
            continue;
        }
        let tasks = schedule.bench.tasks(&run.id);
        for (step, node) in tasks.keys().filter(|(step, _)| (*step as usize) < run.ids.len()) {
            let has_taken_part = tasks.iter().all(|((_, other), task)| other != node || !task.state.is_missed());
            let is_deploy = matches!(run.subject.cause(), Some(Cause::Deploy { .. }));
            let is_judged = has_taken_part && (is_deploy || schedule.bench.scheduler.fleet().is_online(node));
            let id = &run.ids[*step as usize];
            let is_up = schedule.nodes[node].machine.system().node.steps.get(id).is_some_and(|step| step.up);
            assert!(
                !is_judged || is_up || tasks[&(*step, node.clone())].is_absent,
                "{} succeeded with {id} down on {node}",
                run.id
            );
        }
    }
}

/// Once all is calm.
pub fn promise(schedule: &Schedule) {
    let mut results = BTreeMap::new();
    let mut logs = BTreeMap::<_, Vec<u8>>::new();
    for record in &schedule.bench.stored {
        match record {
            Record::Attempt { key, .. } => {
                assert!(results.insert(key, None).is_none(), "{key:?} was started twice");
                let before = results.get(&AttemptKey { number: key.number - 1, ..key.clone() });
                let failed = |result: &Option<&Report>| result.is_some_and(|result| result.outcome != Outcome::Changed);
                let allowed = if has_retries(key) { 1 + RETRIES } else { 1 };
                assert!(key.number <= allowed && before.is_none_or(failed), "{key:?} is a retry that nobody asked for");
            }
            Record::Ended { key, report: result, .. } => {
                assert_eq!(results.insert(key, Some(result)), Some(None), "{key:?} has two results")
            }
            _ => {}
        }
    }
    for (_, LogRecord { key, offset, data, .. }) in &schedule.stored_logs {
        let log = logs.entry(key).or_default();
        assert_eq!(*offset, log.len() as u64, "the log of {key:?} has a gap");
        log.extend(data);
    }
    for (key, result) in results {
        let truths = schedule.nodes[&key.node].machine.truths.borrow();
        let never = Truth::default();
        let truth = truths.get(&key.attempt()).unwrap_or(&never);
        assert!(truth.runs <= 1, "{key:?} ran twice");
        let result = result.unwrap_or_else(|| panic!("the result of {key:?} never arrived"));
        assert!(
            is_true(result, truth),
            "{key:?} has an untrue result: {:?}, {}, for {truth:?}",
            result.outcome,
            result.message
        );
        let log = logs.get(key).map_or(&[][..], Vec::as_slice);
        assert!(
            !truth.stored || truth.log_torn || log == truth.log.as_bytes(),
            "the log of {key:?} is {:?}, for {truth:?}",
            String::from_utf8_lossy(log)
        );
    }
    for run in
        schedule.bench.stored.iter().filter_map(|record| if let Record::Run(run) = record { Some(run) } else { None })
    {
        let tasks = || schedule.bench.tasks(&run.id).into_values();
        assert!(schedule.bench.verdict(&run.id).is_some(), "the run {} never ended", run.id);
        let succeeded = run.ended_at.is_some() && run.verdict == Some(Verdict::Succeeded);
        assert!(
            !succeeded || tasks().all(|task| task.state.succeeded() || task.state.is_missed() || task.is_absent),
            "{} succeeded with a task that did not",
            run.id
        );
    }
}

/// Only the first step does.
fn has_retries(key: &AttemptKey) -> bool {
    key.step == 0
}

fn is_true(result: &Report, truth: &Truth) -> bool {
    match (&truth.result, result.outcome) {
        (Some(real), outcome) if real.tail == result.tail => real.outcome == outcome,
        _ if truth.stored => false,
        (_, Outcome::Interrupted) => true,
        (_, Outcome::Cancelled) => truth.runs == 0 || result.message == "cancelled",
        (_, Outcome::Failed) => truth.runs == 0 || result.message.starts_with("cannot record the reboot"),
        _ => false,
    }
}

/// After a run that succeeded and left no node out.
pub fn is_running_everywhere(schedule: &Schedule, script: &str) {
    for (name, node) in &schedule.nodes {
        let steps = &node.machine.system().node.steps;
        let running = steps
            .values()
            .filter(|step| step.up && step.applied.as_ref().is_some_and(|step| step.script.run == script));
        assert_eq!(running.count(), 2, "the stack is not running on {name}");
    }
}
