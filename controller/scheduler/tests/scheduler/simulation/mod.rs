//! The real scheduler, and the real agent down to its journal, under every fault that the promise covers.
//!
//! `STOKER_SEED=N` runs one schedule, and `STOKER_SCHEDULES=N` that many.

mod disk;
mod fate;
mod judge;
mod machine;
mod network;
mod process;
mod restores;
mod schedule;
mod stacks;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use stoker_scheduler::records::{Record, Verdict};

use self::disk::Flaw;
use self::fate::{Blow, Crashes};
use self::judge::{BATCH, RETRIES};
use self::schedule::Schedule;

const SCHEDULES: u64 = 2000;

fn stack(first: &str, second: &str, reboot: bool) -> String {
    let common = format!("nodes: all, rollout: {{batch: {BATCH}}}");
    format!(
        "groups: {{all: {{select: {{}}}}}}
steps:
  a: {{{common}, run: {first}, services: [a], retries: {RETRIES}}}
  b: {{{common}, run: {second}, services: [b], reboot: {reboot}}}
  c: {{{common}, services: [c]}}"
    )
}

/// A first deployment, and an update that may fail, need its retry, reboot the nodes or be cancelled. If the stack
/// does not then stand at a revision, the next deploy must bring it there.
fn play(seed: u64, crashes: Crashes, flaw: Option<Flaw>) -> Schedule {
    let mut schedule = Schedule::new(seed, crashes, flaw);
    let mut rng = Rng::with_seed(!seed);
    schedule.deploy(&stack("v1", "v1", false), None);
    let (first, second) =
        rng.choice([("v2", "v2"), ("v2", "bad"), ("bad", "v1"), ("flaky", "flaky"), ("v2", "stop a")]).unwrap();
    let update = schedule.deploy(&stack(first, second, rng.u8(..4) == 0), (rng.u8(..3) == 0).then(|| rng.usize(..120)));
    schedule.calm_down();
    match schedule.bench.scheduler.stack("s").unwrap().record.allows_automatic_runs {
        true if schedule.bench.verdict(&update) == Some(Verdict::Succeeded) => {
            judge::is_running_everywhere(&schedule, first)
        }
        true => judge::is_running_everywhere(&schedule, "v1"),
        false => {
            let again = schedule.deploy(&stack("v1", "v1", false), None);
            schedule.calm_down();
            assert_eq!(schedule.bench.verdict(&again), Some(Verdict::Succeeded), "a calm deploy did not succeed");
            judge::is_running_everywhere(&schedule, "v1");
        }
    }
    judge::promise(&schedule);
    schedule
}

/// The seeds to play: so many, unless the environment says otherwise.
fn schedules(usual: u64) -> std::ops::Range<u64> {
    let number = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    number("STOKER_SEED").map_or(0..number("STOKER_SCHEDULES").unwrap_or(usual), |seed| seed..seed + 1)
}

fn random_crashes(seed: u64) -> Crashes {
    Crashes::Random([30, 100, 300][seed as usize % 3])
}

/// What the controller has stored after a schedule with random crashes.
pub fn bench_after(seed: u64) -> super::bench::Bench {
    play(seed, random_crashes(seed), None).bench
}

/// Gives what the judge said, if the schedule fails.
fn try_play(seed: u64, crashes: Crashes, flaw: Option<Flaw>) -> Result<Schedule, String> {
    catch_unwind(AssertUnwindSafe(|| play(seed, crashes, flaw))).map_err(|panic| {
        let said = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("seed {seed}, {crashes:?}: {}", said.unwrap_or_default())
    })
}

/// How often each kind of thing happened.
fn tally(schedule: &Schedule, counts: &mut BTreeMap<String, usize>) {
    let mut count = |what: String, times| *counts.entry(what).or_default() += times;
    count("crashes".into(), schedule.fate.counts().1);
    for node in schedule.nodes.values() {
        count("overlaps".into(), node.machine.truths.borrow().values().filter(|truth| truth.overlapped).count());
    }
    for record in &schedule.bench.stored {
        match record {
            Record::Ended { report, .. } => count(format!("attempts {:?}", report.outcome), 1),
            Record::Run(run) if run.ended_at.is_some() => {
                count(format!("runs {:?}", run.verdict.unwrap()), 1);
                count("rollbacks".into(), usize::from(run.rolled_back_by.is_some()));
            }
            _ => {}
        }
    }
}

#[test]
fn an_attempt_that_resumes_gives_its_true_result_though_systemds_answer_is_lost() {
    for seed in [2242, 12_529] {
        assert_eq!(try_play(seed, random_crashes(seed), None).err(), None);
    }
}

#[test]
fn the_promise_holds_and_every_run_ends_under_random_faults() {
    let seeds = schedules(SCHEDULES);
    let counts = std::sync::Mutex::default();
    let threads = std::thread::available_parallelism().unwrap().get();
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let seeds = seeds.clone().skip(thread).step_by(threads);
            let counts = &counts;
            let play = |seed| try_play(seed, random_crashes(seed), None).unwrap_or_else(|failure| panic!("{failure}"));
            scope.spawn(move || seeds.map(play).for_each(|schedule| tally(&schedule, &mut counts.lock().unwrap())));
        }
    });
    let (counts, schedules): (BTreeMap<_, _>, _) = (counts.into_inner().unwrap(), seeds.count());
    println!("{schedules} schedules: {counts:?}");
    for what in [
        "crashes",
        "overlaps",
        "rollbacks",
        "runs Cancelled",
        "runs Succeeded",
        "attempts Interrupted",
        "attempts Cancelled",
    ] {
        assert!(counts.get(what).copied().unwrap_or(0) >= schedules / 20, "too few {what}: {counts:?}");
    }
}

#[test]
fn the_promise_holds_with_a_crash_at_each_point_in_turn() {
    let rolls_back = |schedule: &Schedule| schedule.bench.scheduler.stack("s").unwrap().record.current == 1;
    let reboots = |schedule: &Schedule| schedule.nodes.values().any(|node| node.machine.boots > 0);
    let mut calm = (0..).map(|seed| (seed, play(seed, Crashes::At(usize::MAX, Blow::Kill), None)));
    let (seed, calm) = calm.find(|(_, schedule)| rolls_back(schedule) && reboots(schedule)).unwrap();
    for (point, blow) in (0..calm.fate.counts().0).flat_map(|point| [(point, Blow::Kill), (point, Blow::PowerCut)]) {
        let schedule = try_play(seed, Crashes::At(point, blow), None).unwrap_or_else(|failure| panic!("{failure}"));
        assert_eq!(schedule.fate.counts().1, 1, "there was no crash at the point {point}");
    }
    println!("{} points", calm.fate.counts().0);
}

#[test]
fn a_seed_gives_the_same_schedule_every_time() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| format!("{:?}", play(seed, random_crashes(seed), None).bench.stored));
        assert!(first == second, "seed {seed}");
    }
}

#[test]
fn the_simulation_fails_without_the_duplicate_check_a_sync_or_true_probes() {
    for flaw in [Flaw::DuplicateCheck, Flaw::FolderSync, Flaw::FileSync, Flaw::Probes] {
        let failure = (0..SCHEDULES).find_map(|seed| try_play(seed, random_crashes(seed), Some(flaw)).err());
        println!("{flaw:?}: {}", failure.unwrap_or_else(|| panic!("{flaw:?} went unnoticed")));
    }
}
