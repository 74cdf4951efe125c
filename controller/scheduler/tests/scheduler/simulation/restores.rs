//! The controller is restored from a backup, while the nodes keep their journals and their steps.

use std::collections::BTreeMap;
use std::panic::catch_unwind;

use fastrand::Rng;
use stoker_scheduler::records::{Cause, Record, RunRecord, Verdict};

use super::disk::Flaw;
use super::schedule::Schedule;
use super::{random_crashes, schedules};

/// Each node's step `app` has the node's label `v`.
const FIRST: &str = "groups: {all: {select: {}}}
steps:
  app: {nodes: all, run: x, env: {V: \"{{ node.labels.v | default('none') }}\"}}";

/// Adds a step with data, and then one with this script.
fn with_data(script: &str) -> String {
    format!("{FIRST}\n  data: {{nodes: all, run: x, undo: wipe}}\n  last: {{nodes: all, needs: data, run: {script}}}")
}

/// The backup is made at some commit of the first three runs. What follows the restore repeats them with differences.
fn play(seed: u64, flaw: Option<Flaw>) -> Schedule {
    let mut schedule = Schedule::new(seed, random_crashes(seed), flaw);
    let mut rng = Rng::with_seed(!seed);
    schedule.deploy(FIRST, None);
    let mut backups = vec![schedule.bench.stored.len()];
    schedule.label("n1", "lost");
    backups.push(schedule.bench.stored.len());
    schedule.deploy(&with_data(if rng.u8(..4) == 0 { "bad" } else { "good" }), None);
    backups.extend(rng.choice(schedule.commits.iter().filter(|commit| **commit > backups[0]).collect::<Vec<_>>()));
    backups.push(backups[backups.len() - 1]);
    if rng.bool() {
        // An operator's run makes the nodes show that they are ahead, and an automatic one does not.
        schedule.deploy(&with_data("good"), None);
        backups = vec![backups[rng.usize(..backups.len())], schedule.bench.stored.len()];
        schedule.label("n1", "lost-too");
    }

    schedule.restore(rng.choice(backups).unwrap());
    let before = last_run(&schedule).id.clone();
    schedule.label("n1", "new");
    let run = last_run(&schedule);
    let has_missed_none = schedule.bench.scheduler.stack("s").unwrap().members.behind().next().is_none();
    if run.id != before && run.verdict == Some(Verdict::Succeeded) && has_missed_none {
        assert_eq!(value_on_n1(&schedule), "new", "a run succeeded and applied nothing");
    }
    schedule.deploy(&with_data("bad"), None);
    schedule.calm_down();
    let last = schedule.deploy(&with_data("good"), None);
    schedule.calm_down();
    assert_eq!(schedule.bench.verdict(&last), Some(Verdict::Succeeded), "a calm deploy did not succeed");
    assert_eq!(value_on_n1(&schedule), "new", "a deploy succeeded and applied nothing");
    judge(&schedule);
    schedule
}

fn last_run(schedule: &Schedule) -> &RunRecord {
    schedule.bench.run(&schedule.bench.scheduler.stack("s").unwrap().record.last_run)
}

fn value_on_n1(schedule: &Schedule) -> String {
    schedule.nodes["n1"].machine.system().node.value("app").unwrap_or_default().into()
}

fn runs(records: &[Record]) -> BTreeMap<String, &RunRecord> {
    let runs = records.iter().filter_map(|record| if let Record::Run(run) = record { Some(run) } else { None });
    runs.map(|run| (run.id.to_string(), run)).collect()
}

fn judge(schedule: &Schedule) {
    let (backup, lost) = schedule.lost.as_ref().unwrap();
    let saved = runs(&schedule.bench.stored[..*backup]);
    let lost = runs(lost);
    let kept = runs(&schedule.bench.stored);
    for id in lost.keys().filter(|id| !saved.contains_key(*id)) {
        assert!(!kept.contains_key(id), "the id {id} was used again");
    }
    for (name, node) in &schedule.nodes {
        for undo in &node.machine.system().node.undos {
            let records = |id: &String| [kept.get(id), lost.get(id)].into_iter().flatten();
            let cause = records(&undo.run).next().unwrap().subject.cause();
            let is_allowed = match cause {
                Some(Cause::AutomaticRollback { of }) => of.to_string() == undo.added_by,
                // The node was offline during the rollback.
                Some(Cause::CatchUp | Cause::Scale) => records(&undo.added_by).any(|run| run.rolled_back_by.is_some()),
                _ => false,
            };
            assert!(is_allowed, "{cause:?} undid a step that {name} had before: {undo:?}");
        }
    }
}

fn failure(seed: u64, flaw: Option<Flaw>) -> Option<String> {
    let panic = catch_unwind(|| drop(play(seed, flaw))).err()?;
    Some(format!("seed {seed}: {}", panic.downcast_ref::<String>().map_or("", String::as_str)))
}

#[test]
fn a_restored_controller_undoes_no_older_step_repeats_no_id_and_applies_what_it_says() {
    let failures = Vec::from_iter(schedules(200).filter_map(|seed| failure(seed, None)));
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn the_restores_fail_without_the_salt_or_without_adoption() {
    for (flaw, expected) in [(Flaw::Salt, "was used again"), (Flaw::Adoption, "undid a step")] {
        let mut failures = (0..200).filter_map(|seed| failure(seed, Some(flaw)));
        assert!(failures.any(|failure| failure.contains(expected)), "{flaw:?} went unnoticed");
    }
}
