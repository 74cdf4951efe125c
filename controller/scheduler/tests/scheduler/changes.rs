//! Rollback, removal, renaming, claims and drift.

use std::time::Duration;

use stoker_model::protocol::{FromNode, StepNote};
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{RunGoal, RunRequest};

use crate::bench;
use crate::bench::{plan_of, revision};
use crate::model::Model;

const MOMENT: Duration = Duration::from_secs(1);

/// Each step is a name and its keys.
fn stack(steps: &[(&str, &str)]) -> String {
    let steps: Vec<_> = steps.iter().map(|(name, keys)| format!("{name}: {{nodes: all, {keys}}}")).collect();
    format!("groups: {{all: {{select: {{}}}}}}\nsteps: {{{}}}", steps.join(", "))
}

fn refusal(model: &mut Model, steps: &[(&str, &str)]) -> String {
    let request = model.bench.request();
    let before = model.bench.stored.len();
    let refusal = model.bench.try_deploy(request, &stack(steps)).unwrap_err().to_string();
    assert_eq!(model.bench.stored.len(), before);
    refusal
}

#[test]
fn a_failed_first_deployment_stays_and_a_rollback_undoes_only_what_the_failed_run_added() {
    let mut model = Model::new(1);
    let first = model.bench.deploy(&stack(&[("a", "run: bad")]));
    assert_eq!((model.waves(), &model.bench.run(&first).rolled_back_by), (vec!["n1 a".into()], &None));
    model.establish(&stack(&[("a", "run: v1")]));

    let request = model.bench.request();
    let left = revision(&stack(&[("a", "run: v1"), ("left", "run: bad")]));
    model.bench.start_run(request, bench::deployment("s", &left, false)).unwrap();
    assert_eq!(model.waves(), ["n1 left"]);

    model.bench.deploy(&stack(&[("a", "run: v2"), ("added", "run: bad"), ("left", "run: x")]));
    assert_eq!(model.waves(), ["n1 a", "n1 added", "n1 a", "n1 remove added"]);
    assert_eq!(model.bench.scheduler.stack("s").unwrap().record.current, 2);
}

#[test]
fn rollback_goes_back_along_the_revisions_that_really_ran() {
    let mut model = Model::new(1);
    let version = |number: u32| stack(&[("a", &format!("run: v{number}"))]);
    let roll_back = |model: &mut Model| {
        let request = model.bench.request();
        let before = model.bench.scheduler.stack("s").unwrap().revision_before()?;
        let plan = plan_of(&revision(&version(before)));
        model
            .bench
            .start_run(
                request,
                RunGoal::Rollback { stack: "s".parse().unwrap(), revision: before, plan: Box::new(plan) },
            )
            .unwrap();
        model.waves();
        Some(before)
    };
    (1..=3).for_each(|number| drop(model.establish(&version(number))));
    assert_eq!(roll_back(&mut model), Some(2));
    model.establish(&version(4));
    assert_eq!([roll_back(&mut model), roll_back(&mut model), roll_back(&mut model)], [Some(2), Some(1), None]);
}

#[test]
fn removed_steps_go_last_in_reverse_order_and_destroy_does_not_batch() {
    let mut model = Model::new(2);
    model.establish(&stack(&[("a", "services: [a]"), ("b", "services: [b]"), ("c", "run: v1")]));
    model.bench.deploy(&stack(&[("c", "run: v2")]));
    assert_eq!(model.waves(), ["n1 c, n2 c", "n1 remove b", "n2 remove b", "n1 remove a", "n2 remove a"]);

    let request = model.bench.request();
    model.bench.start_run(request, RunGoal::Destroy("s".parse().unwrap())).unwrap();
    assert_eq!(model.waves(), ["n1 remove c, n2 remove c"]);
    assert!(model.bench.scheduler.stack("s").unwrap().is_gone());
}

#[test]
fn a_step_with_undo_or_once_is_not_dropped_silently() {
    for keys in ["run: x, undo: y", "run: x, once: true"] {
        let mut model = Model::new(1);
        model.establish(&stack(&[("old", keys)]));
        assert!(refusal(&mut model, &[("new", keys)]).contains("`was: old`"));
        let request = RunRequest { allow_removal: true, ..model.bench.request() };
        model.bench.try_deploy(request, &stack(&[("new", keys)])).unwrap();
        assert_eq!(model.waves(), ["n1 new", "n1 remove old"]);
    }
}

#[test]
fn a_renamed_step_keeps_its_history_through_a_rollback_and_when_its_old_name_is_reused() {
    let mut model = Model::new(1);
    model.establish(&stack(&[("a", "run: x")]));
    model.bench.deploy(&stack(&[("b", "run: x, was: a"), ("fails", "run: bad")]));
    assert_eq!(model.waves(), ["n1 fails", "n1 remove fails"]);
    for (steps, expected) in [
        (&[("b", "run: x, was: a"), ("a", "run: y")][..], &["n1 a.2"][..]),
        (&[("b", "run: x, was: a"), ("a", "run: y")], &[]),
        (&[("c", "run: x, was: b"), ("a", "run: y")], &[]),
        (&[("c", "run: x")], &["n1 remove a.2"]),
    ] {
        model.bench.deploy(&stack(steps));
        assert_eq!(model.waves(), expected);
    }
}

#[test]
fn two_owners_of_a_path_or_a_unit_are_refused_and_what_may_be_shared_is_not() {
    let mut model = Model::new(1);
    let clashes = [
        ("files: {/f: {content: a}}", "files: {/f: {content: a}}"),
        ("files: {/f: {content: a}}", "files: {/f: {block: b}}"),
        ("files: {/f: {block: a, marker: m}}", "files: {/f: {block: b, marker: m}}"),
        ("files: {/f: {directory: true, mode: 700}}", "files: {/f: {directory: true, mode: 755}}"),
        ("services: {f: {exec: [a]}}", "services: [f]"),
        ("services: {f: {exec: [a]}}", "files: {/etc/systemd/system/f.service: {content: x}}"),
        ("services: [f]", "services: {f: {state: stopped}}"),
    ];
    for (first, second) in clashes {
        assert!(
            refusal(&mut model, &[("a", first), ("b", second)])
                .starts_with("the step a of s and the step b of s both claim"),
            "{second}"
        );
    }
    let shared = "files: {/d: {directory: true}, /f: {block: x}}, services: {u: {env: {A: 1}}}";
    model.establish(&stack(&[("a", shared), ("b", shared)]));
}

#[test]
fn drift_is_repaired_only_where_the_stack_asks_and_ever_more_slowly() {
    let drift = |model: &mut Model| {
        model.node("n1").steps.get_mut("a").unwrap().up = false;
        let entries = vec![StepNote { stack: "s".into(), step: "a".into(), what: "a.service is down".into() }];
        model.bench.say("n1", FromNode::Drift(entries));
    };
    let mut model = Model::new(1);
    let reporting = stack(&[("a", "services: [a]")]);
    model.establish(&reporting);
    drift(&mut model);
    assert_eq!(model.waves_after(MOMENT * 100), [""; 0]);

    model.establish(&format!("drift: repair\n{reporting}"));
    let mut seconds_until_repair = || {
        drift(&mut model);
        (1..).find(|_| !model.waves_after(MOMENT).is_empty()).unwrap()
    };
    assert_eq!([(); 4].map(|()| seconds_until_repair()), [1, 5, 10, 20]);
}

#[test]
fn an_automatic_run_gives_way_to_an_operator() {
    let mut model = Model::new(1);
    model.bench.pass(MOMENT);
    model.bench.disconnect("n1");
    let request = RunRequest { skip_offline: true, ..model.bench.request() };
    model.bench.try_deploy(request, &stack(&[("a", "run: v1")])).unwrap();
    model.reconnect("n1");
    model.bench.pass(MOMENT);
    assert_eq!(model.running(), ["n1"]);

    let request = model.bench.request();
    assert!(matches!(
        model.bench.try_deploy(request.clone(), &stack(&[("a", "run: v2")])),
        Err(stoker_scheduler::Refusal::Soon(_))
    ));
    model.waves();
    let run = model.bench.try_deploy(request, &stack(&[("a", "run: v2")])).unwrap();
    assert_eq!((model.waves(), model.bench.verdict(&run)), (vec!["n1 a".into()], Some(Verdict::Succeeded)));
}

#[test]
fn the_undo_of_a_step_whose_condition_turns_false_waits_until_all_else_has_succeeded() {
    let mut model = Model::new(1);
    model.establish(&stack(&[("db", "run: x, undo: y"), ("app", "run: v1")]));
    for (app, expected) in [("run: bad", ["n1 app", "n1 app"]), ("run: v2", ["n1 app", "n1 remove db"])] {
        let request = RunRequest { allow_removal: true, ..model.bench.request() };
        model.bench.try_deploy(request, &stack(&[("db", "run: x, undo: y, when: false"), ("app", app)])).unwrap();
        assert_eq!(model.waves(), expected);
    }
}

#[test]
fn only_the_latest_revisions_and_the_good_ones_before_them_are_kept() {
    let mut model = Model::new(1);
    let stack =
        |script: String| format!("groups: {{all: {{select: {{}}}}}}\nsteps: {{a: {{nodes: all, run: {script}}}}}");
    (1..=25).for_each(|version| drop(model.establish(&stack(format!("v{version}")))));
    for version in 26..=60 {
        model.bench.deploy(&stack(format!("bad{version}")));
        model.waves();
    }
    model.bench.crash();
    let stack = model.bench.scheduler.stack("s").unwrap();
    assert_eq!(Vec::from_iter(stack.record.revisions.keys().copied()), Vec::from_iter((6..=25).chain(41..=60)));
    assert!(stack.keeps(5).unwrap_err().to_string().contains("no longer kept"));
    assert!(stack.keeps(61).unwrap_err().to_string().contains("has no revision 61"));
}
