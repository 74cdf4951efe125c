//! A step that should have run somewhere is not skipped in silence.

use std::time::Duration;

use stoker_model::names::RunId;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Command, RunGoal, RunRequest};

use crate::bench::{self, plan_of, revision};
use crate::model::Model;
use crate::scaling::WEB;

const NONE: [&str; 0] = [];

/// Longer than a node takes to dial again.
const A_WHILE: Duration = Duration::from_secs(60);

/// A release of the group `web`, whose migration has this condition.
fn release(when: &str, version: &str) -> String {
    format!(
        "groups: {{web: {{select: {{role: web}}}}}}
steps:
  migrate: {{nodes: web, when: \"{when}\", run: {version}}}
  app: {{nodes: web, needs: migrate, run: {version}}}"
    )
}

/// The step `app` on the group `web` needs the step `db` on `n1`.
fn two_tiers(version: &str) -> String {
    format!(
        "groups: {{db: {{select: {{is: n1}}}}, web: {{select: {{role: web}}}}}}
steps:
  first: {{nodes: web, run: {version}}}
  db: {{nodes: db, needs: first, run: {version}}}
  app: {{nodes: web, needs: db, run: {version}}}"
    )
}

/// With `n1`, `w1`, `w2` and `w3`, which have the stack.
fn deployed(stack: &str) -> Model {
    let mut model = Model::new(1);
    for node in ["w1", "w2", "w3"] {
        model.enrol(node, WEB);
    }
    model.establish(stack);
    model.done.clear();
    model
}

fn remove(model: &mut Model, node: &str) {
    model.bench.handle(Command::RemoveNode(bench::name(node))).unwrap();
    model.nodes.remove(node);
}

fn skipping_offline(model: &mut Model, stack: &str) -> Result<RunId, String> {
    let request = RunRequest { skip_offline: true, ..model.bench.request() };
    model.bench.try_deploy(request, stack).map_err(|refusal| refusal.to_string())
}

#[track_caller]
fn assert_failed_before_app(model: &Model, run: &RunId, expected: &str) {
    let message = &model.bench.run(run).message;
    assert!(model.bench.verdict(run) == Some(Verdict::Failed) && message.contains(expected), "{message}");
    assert!(!model.done.iter().any(|job| job.ends_with(" app")), "{:?}", model.done);
}

#[test]
fn a_release_is_refused_once_the_member_that_migrates_has_left() {
    for (when, expected) in [
        ("node.index == 0", "picks the member with the index 0"),
        ("node.index < 1", "picks the member with the index 0"),
        ("node.name == 'w1'", "picks w1"),
    ] {
        for by_label in [true, false] {
            let mut model = deployed(&release(when, "v1"));
            match by_label {
                true => drop(model.bench.label("w1", "role", "other", false).unwrap()),
                false => remove(&mut model, "w1"),
            }
            model.live(10);
            assert_eq!(model.bench.history(), ["deploy succeeded", "scale succeeded"]);
            let refusal = skipping_offline(&mut model, &release(when, "v2")).unwrap_err();
            assert!(refusal.contains("the step migrate would run nowhere") && refusal.contains(expected), "{refusal}");
            model.establish(&release("node.name == peers[0].name", "v2"));
            assert!(model.done.contains(&"w2 migrate".into()));
        }
    }
}

#[test]
fn a_release_that_itself_drops_the_member_that_migrates_is_refused() {
    let counted =
        |count: usize, version| release("node.index == 0", version).replace("web}", &format!("web}}, count: {count}"));
    let mut model = deployed(&counted(3, "v1"));
    let request = RunRequest { remove: vec!["w1".into()], ..model.bench.request() };
    let refusal = model.bench.try_deploy(request, &counted(2, "v2")).unwrap_err().to_string();
    assert!(refusal.contains("the step migrate would run nowhere"), "{refusal}");
}

#[test]
fn a_release_does_not_skip_the_offline_member_that_migrates() {
    for needs in ["needs: migrate, ", ""] {
        let release = |version| release("node.index == 0", version).replace("needs: migrate, ", needs);
        let mut model = deployed(&release("v1"));
        model.bench.disconnect("w1");
        model.bench.pass(A_WHILE);
        let refusal = skipping_offline(&mut model, &release("v2")).unwrap_err();
        assert!(refusal.contains("migrate") && refusal.contains("offline or removed (w1)"), "{refusal}");
    }
}

#[test]
fn a_release_fails_if_the_member_that_migrates_is_lost_during_it() {
    for is_removed in [true, false] {
        let mut model = deployed(&release("node.index == 0", "v1"));
        let run = skipping_offline(&mut model, &release("node.index == 0", "v2")).unwrap();
        match is_removed {
            true => remove(&mut model, "w1"),
            false => model.bench.disconnect("w1"),
        }
        model.live(60);
        assert_failed_before_app(&model, &run, "would run nowhere");
    }
}

#[test]
fn a_restart_does_not_hide_that_the_member_that_migrates_is_offline() {
    let mut model = deployed(&release("node.index == 0", "v1"));
    let run = skipping_offline(&mut model, &release("node.index == 0", "v2")).unwrap();
    model.bench.crash();
    model.reconnect("w2");
    model.reconnect("w3");
    model.live(120);
    assert_failed_before_app(&model, &run, "would run nowhere");
}

#[test]
fn a_step_does_not_run_if_all_the_nodes_of_one_that_it_needs_are_offline() {
    let expected = "the step app needs the step db, which would run nowhere";
    let mut model = deployed(&two_tiers("v1"));
    let run = skipping_offline(&mut model, &two_tiers("v2")).unwrap();
    model.bench.disconnect("n1");
    model.live(60);
    assert_failed_before_app(&model, &run, expected);
    assert_eq!(model.bench.history().last().unwrap(), "automatic_rollback succeeded");

    assert!(skipping_offline(&mut model, &two_tiers("v2")).unwrap_err().contains(expected));
}

#[test]
fn a_run_fails_when_a_required_group_loses_its_last_member() {
    let mut model = deployed(&two_tiers("v1"));
    let run = model.bench.deploy(&two_tiers("v2"));
    model.running();
    remove(&mut model, "n1");
    model.waves();
    assert_failed_before_app(&model, &run, "the group db has lost its last member: n1 was removed");
}

#[test]
fn a_run_goes_on_when_a_group_loses_one_of_several_members() {
    let mut model = deployed(&two_tiers("v1"));
    let run = model.bench.deploy(&two_tiers("v2"));
    remove(&mut model, "w1");
    model.waves();
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
}

#[test]
fn a_condition_that_picks_no_lost_member_may_be_false_everywhere() {
    for when in ["false", "false and node.index == 0", "node.index > 5", "node.labels.role == 'db'"] {
        let mut model = deployed(&release(when, "v1"));
        remove(&mut model, "w1");
        model.live(10);
        model.establish(&release(when, "v2"));
    }
    for when in ["node.index > 0", "node.name != 'w1'"] {
        let mut model = deployed(&release(when, "v1"));
        remove(&mut model, "w2");
        remove(&mut model, "w3");
        model.live(10);
        model.establish(&release(when, "v2"));
    }
}

#[test]
fn an_offline_member_that_does_not_migrate_is_skipped() {
    let mut model = deployed(&release("node.index == 0", "v1"));
    model.bench.disconnect("w2");
    model.bench.pass(A_WHILE);
    skipping_offline(&mut model, &release("node.index == 0", "v2")).unwrap();
    assert_eq!(model.waves(), ["w1 migrate", "w1 app, w3 app"]);
}

#[test]
fn a_newcomer_gets_its_steps_while_the_nodes_of_a_needed_step_are_offline() {
    for (stack, offline) in [(release("node.index == 0", "v1"), "w1"), (two_tiers("v1"), "n1")] {
        let mut model = deployed(&stack);
        model.bench.disconnect(offline);
        model.bench.pass(A_WHILE);
        model.enrol("w4", WEB);
        assert_eq!(model.live(10).last().unwrap(), "w4 app");
    }
}

#[test]
fn a_rollback_goes_ahead_without_the_member_that_migrates() {
    let mut model = deployed(&release("node.index == 0", "v1"));
    model.establish(&release("node.index == 0", "v2"));
    remove(&mut model, "w1");
    assert_eq!(model.live(10), NONE);
    let request = model.bench.request();
    let plan = plan_of(&revision(&release("node.index == 0", "v1")));
    let name = "s".parse().unwrap();
    model.bench.start_run(request, RunGoal::Rollback { stack: name, revision: 1, plan: Box::new(plan) }).unwrap();
    assert_eq!(model.waves(), ["w2 app, w3 app"]);
}

#[test]
fn a_release_is_refused_once_the_only_member_that_a_label_or_the_last_index_picked_has_left() {
    for when in ["node.labels.primary is defined", "node.index == 3"] {
        let mut model = deployed(&release(when, "v1"));
        model.enrol("w4", &[("role", "web"), ("primary", "yes")]);
        model.establish(&release(when, "v2"));
        remove(&mut model, "w4");
        model.live(10);
        let refusal = skipping_offline(&mut model, &release(when, "v3")).unwrap_err();
        assert!(refusal.contains("picks w4, which has left"), "{refusal}");
        model.establish(&release(&format!("false and {when}"), "v3"));
    }
}

#[test]
fn a_class_of_nodes_may_shrink_to_none() {
    let when = "node.labels.gpu is defined";
    let mut model = deployed(&release(when, "v1"));
    for node in ["g1", "g2"] {
        model.enrol(node, &[("role", "web"), ("gpu", "yes")]);
    }
    model.establish(&release(when, "v2"));
    for node in ["g1", "g2"] {
        remove(&mut model, node);
        model.live(10);
    }
    model.establish(&release(when, "v3"));
}
