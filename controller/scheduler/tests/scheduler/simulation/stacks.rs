//! Several stacks' runs at once, which want the same slots, with a balancer.

use fastrand::Rng;
use stoker_scheduler::records::{Record, Verdict};

use super::fate::{Blow, Crashes};
use super::schedule::Schedule;
use super::{judge, random_crashes, schedules};

const ALL: &str = "groups: {all: {select: {}}}\nsteps:";

fn served(script: &str) -> String {
    format!(
        "{ALL}
  a: {{nodes: all, rollout: {{batch: 1}}, run: {script}, services: [a], retries: 1}}
  proxy: {{nodes: all, when: node.name == 'n1', traffic: {{for: a, drain: drain, resume: resume}}}}"
    )
}

fn kernel(name: &str, version: u8) -> String {
    format!(
        "{ALL} {{{name}: {{nodes: all, run: v{version}, services: [{name}], reboot: true, rollout: {{batch: 100%}}}}}}"
    )
}

/// Three stacks are updated together, twice. The judges look at every turn, and the schedule fails if a run never ends.
fn play(seed: u64, crashes: Crashes) -> Schedule {
    let mut schedule = Schedule::new(seed, crashes, None);
    let mut rng = Rng::with_seed(!seed);
    schedule.deploy(&served("v1"), None);
    for version in [2, 3] {
        let script = rng.choice(["v2", "v3", "v4", "bad"]).unwrap();
        let mut stacks = [("s", served(script)), ("t", kernel("kt", version)), ("u", kernel("ku", version))];
        rng.shuffle(&mut stacks);
        let runs = stacks.map(|(name, stack)| schedule.start(name, &stack));
        let is_calm = matches!(crashes, Crashes::At(..));
        schedule.settle((!is_calm && rng.u8(..4) == 0).then(|| (rng.usize(..200), &runs[0])));
        schedule.calm_down();
    }
    for _ in 0..3 {
        schedule.pass(3);
        schedule.calm_down();
    }
    let drained = schedule.nodes["n1"].machine.system().node.drained.clone();
    for (name, node) in &schedule.nodes {
        let is_up = node.machine.system().node.steps.get("a").is_some_and(|step| step.up);
        assert!(!is_up || !drained.contains(&**name), "seed {seed}: {name} is healthy and out of traffic");
    }
    judge::promise(&schedule);
    schedule
}

#[test]
fn the_budget_holds_across_stacks_and_no_member_is_left_out_of_traffic_under_random_faults() {
    for seed in schedules(100) {
        println!("seed {seed}");
        play(seed, random_crashes(seed));
    }
}

#[test]
fn without_faults_no_run_starves_or_deadlocks() {
    for seed in schedules(30) {
        let schedule = play(seed, Crashes::At(usize::MAX, Blow::Kill));
        for record in &schedule.bench.stored {
            if let Record::Run(run) = record
                && run.ended_at.is_some()
                && run.verdict != Some(Verdict::Succeeded)
            {
                assert!(run.message.starts_with("the step a failed on"), "seed {seed}: {}", run.message);
            }
        }
    }
}
