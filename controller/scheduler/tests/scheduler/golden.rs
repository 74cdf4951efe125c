//! Pins what the scheduler does on seeded schedules, so that a change which should keep its behaviour can be shown to.
//!
//! A trace has the scheduler's decisions, and none of its wording or its stored form. To see how a seed's trace has
//! changed, run its test with `STOKER_TRACES=FOLDER` before and after the change, and compare the two folders.

use std::collections::BTreeMap;
use std::fmt::Write;

use fastrand::Rng;
use stoker_model::names::NodeName;
use stoker_scheduler::records::{Membership, Record, TaskState};
use stoker_scheduler::{Command, RunGoal, RunRequest};

use crate::bench::{self, Bench};
use crate::model::Model;
use crate::{random, simulation};

/// One line for each decision that was stored.
fn trace(bench: &Bench) -> String {
    let mut lines = String::new();
    let mut members = BTreeMap::new();
    let mut last_of_stack = String::new();
    for record in &bench.stored {
        let line = match record {
            Record::Event(event) => {
                let about = event.about.iter().map(|(key, value)| format!(" {key}={value}"));
                format!("at {} {}{}", event.at, event.kind, String::from_iter(about))
            }
            Record::Attempt { key, step_name, .. } => format!("start {step_name} on {} #{}", key.node, key.number),
            Record::Task { step, node, task, .. } => format!("task {step} on {node}: {}", word(&task.state)),
            Record::Placement { node, step, placement: None, .. } => format!("{node} loses {step}"),
            Record::Placement { node, step, placement: Some(placement), .. } => {
                format!("{node} has {step} of revision {}", placement.revision)
            }
            Record::Member(_, node, member) => {
                members.insert(node, member);
                continue;
            }
            Record::Stack(stack) => {
                let mut filled = Membership::new();
                for (node, member) in &members {
                    for (group, indexes) in member.iter().flat_map(|member| &member.groups) {
                        if let Some(index) = indexes.current {
                            filled.entry(group.clone()).or_default().insert(NodeName::clone(node), index);
                        }
                    }
                }
                let line = format!("revision {}, members {:?}", stack.current, filled).replace(['"', '(', ')'], "");
                let line = line.replace("GroupName", "").replace("NodeName", "");
                if std::mem::replace(&mut last_of_stack, line.clone()) == line {
                    continue;
                }
                line
            }
            _ => continue,
        };
        writeln!(lines, "{line}").unwrap();
    }
    lines
}

/// As an operator sees it.
fn word(state: &TaskState) -> &'static str {
    match state {
        TaskState::Waiting | TaskState::Retrying { .. } => "Waiting",
        TaskState::Running { .. } => "Running",
        TaskState::Changed => "Changed",
        TaskState::Unchanged => "Unchanged",
        TaskState::Skipped(_) => "Skipped",
        TaskState::Failed { .. } => "Failed",
        TaskState::Interrupted { .. } => "Interrupted",
        TaskState::Cancelled => "Cancelled",
    }
}

/// Holds the digest of each seed's trace against the snapshot, and gives all the traces as one text.
fn pin(name: &str, seeds: std::ops::Range<u64>, play: impl Fn(u64) -> Bench) -> String {
    let mut digests = String::new();
    let mut all = String::new();
    for seed in seeds {
        let trace = trace(&play(seed));
        if let Some(folder) = std::env::var_os("STOKER_TRACES") {
            std::fs::write(std::path::Path::new(&folder).join(format!("{name}-{seed}")), &trace).unwrap();
        }
        writeln!(digests, "seed {seed}: {} lines, {}", trace.lines().count(), &stoker_model::digest::of(&trace)[..16])
            .unwrap();
        all += &trace;
    }
    insta::assert_snapshot!(name, digests);
    all
}

#[test]
fn rollouts_and_rollbacks_of_random_stacks() {
    pin("rollouts", 0..40, |seed| random::one_schedule(seed).bench);
}

#[test]
fn real_agents_under_crashes() {
    pin("crashes", 0..40, simulation::bench_after);
}

#[test]
fn a_fleet_that_grows_fails_and_is_operated() {
    let all = pin("fleet", 0..60, operate_a_fleet);
    let causes = ["deploy", "rollback", "automatic_rollback", "destroy", "catch_up", "repair", "scale", "replace"];
    let causes = causes.map(|cause| format!("cause={cause} "));
    let others = ["group.held", "group.needs_spare", "state=cancelled", "start stop ", "start remove "];
    for wanted in causes.iter().map(String::as_str).chain(others) {
        assert!(all.matches(wanted).count() >= 3, "the schedules must reach `{wanted}`");
    }
}

/// A counted group that heals, a quorum, and a group of all nodes with a step that has an `undo`.
fn random_stack(rng: &mut Rng) -> String {
    let web = rng.u8(2..5);
    let quorum = rng.choice([1, 3, 3, 5]).unwrap();
    let script = if rng.u8(..5) == 0 { "bad".into() } else { format!("v{}", rng.u8(..3)) };
    let drift = rng.choice(["repair", "report"]).unwrap();
    let tools = rng.choice(["true", "node.labels.role == 'web'"]).unwrap();
    format!(
        "drift: {drift}
groups:
  web: {{select: {{role: web}}, count: {web}, replace_after: 20s}}
  quorum: {{select: {{role: quorum}}, count: {quorum}, grow: 1, replace_after: 30s}}
  all: {{select: {{}}}}
steps:
  tools: {{nodes: all, when: \"{tools}\", run: install, undo: uninstall}}
  vote: {{nodes: quorum, env: {{V: \"{{{{ groups.quorum | map(attribute='name') | join(' ') }}}}\"}}, run: v, services: [vote]}}
  serve: {{nodes: web, needs: [vote], run: {script}, services: [serve], rollout: {{batch: 1}}}}"
    )
}

fn operate_a_fleet(seed: u64) -> Bench {
    let mut rng = Rng::with_seed(seed);
    let mut model = Model::new(0);
    for number in 1..=10 {
        model.enrol(&format!("n{number}"), &[("role", if number <= 5 { "web" } else { "quorum" })]);
    }
    deploy(&mut model, &mut rng);
    for _ in 0..40 {
        model.live(rng.choice([0, 1, 3, 10, 45]).unwrap());
        if rng.u8(..3) == 0 {
            give_a_command(&mut model, &mut rng);
        } else {
            disturb(&mut model, &mut rng);
        }
    }
    model.live(120);
    model.bench
}

/// A refusal is as much a part of the behaviour as a run: it leaves no line in the trace.
fn deploy(model: &mut Model, rng: &mut Rng) {
    let request = RunRequest { allow_removal: rng.bool(), skip_offline: rng.bool(), ..model.bench.request() };
    drop(model.bench.try_deploy(request, &random_stack(rng)));
}

fn give_a_command(model: &mut Model, rng: &mut Rng) {
    let node = rng.choice(model.nodes.keys()).unwrap().clone();
    let stack = "s".parse().unwrap();
    match rng.u8(..20) {
        0..8 => deploy(model, rng),
        8..10 => {
            let revisions: BTreeMap<_, _> = model.bench.stored.iter().filter_map(stored_revision).collect();
            let before = model.bench.scheduler.stack("s").ok().and_then(|stack| stack.revision_before());
            let Some((number, plan)) = before.map(|number| (number, bench::plan_of(revisions[&number]))) else {
                return;
            };
            let request = RunRequest { allow_removal: true, ..model.bench.request() };
            drop(model.bench.start_run(request, RunGoal::Rollback { stack, revision: number, plan: Box::new(plan) }));
        }
        10 => {
            let request = model.bench.request();
            drop(model.bench.start_run(request, RunGoal::Destroy(stack)));
        }
        11..13 => {
            let Ok(run) = model.bench.scheduler.stack("s").map(|stack| stack.record.last_run.clone()) else { return };
            drop(model.bench.cancel(&run));
        }
        13..16 => drop(model.bench.label(&node, "role", rng.choice(["web", "quorum", "none"]).unwrap(), rng.bool())),
        16..19 => drop(model.bench.handle(Command::Replace { node: bench::name(&node), access: Default::default() })),
        _ => {
            model.bench.handle(Command::RemoveNode(bench::name(&node))).unwrap();
            model.nodes.remove(&node);
        }
    }
}

fn stored_revision(record: &Record) -> Option<(u32, &stoker_scheduler::records::Revision)> {
    match record {
        Record::Revision { number, revision: Some(revision), .. } => Some((*number, revision)),
        _ => None,
    }
}

fn disturb(model: &mut Model, rng: &mut Rng) {
    let node = rng.choice(model.nodes.keys()).unwrap().clone();
    match rng.u8(..12) {
        0..3 => model.bench.disconnect(&node),
        3..6 => model.reconnect_all(),
        6..8 => {
            let name = format!("new{}", rng.u32(..));
            model.enrol(&name, &[("role", rng.choice(["web", "quorum"]).unwrap())]).broken = rng.u8(..5) == 0;
        }
        8..11 => {
            let Some(step) = rng.choice(model.nodes[&node].steps.keys()).cloned() else { return };
            model.node(&node).steps.get_mut(&step).unwrap().up = false;
            model.report_drift(&node, &step);
        }
        _ => {
            model.bench.crash();
            model.reconnect_all();
        }
    }
}
