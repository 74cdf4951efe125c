//! A migration runs once for each value, on one node, and only in a deploy.

use std::time::Duration;

use stoker_model::protocol::{Hello, Outcome, Report};
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{OFFLINE_LIMIT, RunGoal};

use crate::bench::{deployment, facts, plan_of, revision};
use crate::model::Model;

fn stack(version: &str, script: &str, other: &str) -> String {
    format!(
        r#"groups: {{all: {{select: {{}}}}}}
steps:
  migrate: {{nodes: all, once_per: {version}, run: {script}, env: {{V: "schema-{version}", W: "{other}"}}, outputs: [v], retries: 1}}
  serve: {{nodes: all, run: serve, env: {{V: "{{{{ steps.migrate.outputs.v[node.index] }}}} {other}"}}}}"#
    )
}

fn migrations(model: &Model) -> usize {
    model.done.iter().filter(|job| job.ends_with("migrate")).count()
}

fn rerun(model: &mut Model, stack: &str) -> Result<stoker_model::names::RunId, String> {
    model.start(deployment("s", &revision(stack), true), |request| request.rerun = vec!["migrate".into()])
}

#[test]
fn it_runs_once_for_each_value_and_later_steps_keep_its_outputs() {
    let mut model = Model::new(3);
    model.establish(&stack("v1", "go", "a"));
    assert_eq!((migrations(&model), model.value("n3", "serve")), (1, Some("schema-v1 a")));

    model.crash();
    model.establish(&stack("v1", "edited", "b"));
    model.enrol("n4", &[]);
    assert_eq!(model.live(10), ["n4 serve"]);
    assert_eq!((migrations(&model), model.value("n4", "serve")), (1, Some("schema-v1 b")));
    assert!(model.plan_is_empty(&stack("v1", "edited", "b")) && !model.plan_is_empty(&stack("v2", "edited", "b")));

    model.establish(&stack("v2", "go", "b"));
    let plan = Box::new(plan_of(&revision(&stack("v1", "go", "a"))));
    model.start(RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan }, |_| {}).unwrap();
    model.waves();
    assert_eq!((migrations(&model), model.value("n1", "serve")), (2, Some("schema-v1 a")));
    model.establish(&stack("v2", "go", "b"));
    assert_eq!(migrations(&model), 2);

    rerun(&mut model, &stack("v2", "go", "b")).unwrap();
    assert_eq!(model.waves(), ["n1 migrate"]);
}

#[test]
fn any_online_node_runs_it_and_the_one_that_catches_up_does_not() {
    let mut model = Model::new(2);
    model.establish(&stack("v1", "go", "a"));
    model.bench.disconnect("n1");
    model.live(60);
    model
        .start(deployment("s", &revision(&stack("v2", "go", "a")), true), |request| request.skip_offline = true)
        .unwrap();
    assert_eq!(model.waves(), ["n2 migrate", "n2 serve"]);
    model.reconnect("n1");
    assert_eq!(model.live(10), ["n1 serve"]);
}

#[test]
fn a_script_that_has_failed_runs_again_in_the_next_deploy() {
    let mut model = Model::new(2);
    model.establish(&stack("v1", "go", "a"));
    let run = model.bench.deploy(&stack("v2", "bad", "a"));
    assert_eq!(model.live(5), ["n1 migrate", "n1 migrate"]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));
    model.establish(&stack("v2", "go", "a"));
    assert_eq!(model.value("n2", "serve"), Some("schema-v2 a"));
}

#[test]
fn an_unknown_outcome_is_never_tried_again_without_rerun() {
    let mut model = Model::new(2);
    model.establish(&stack("v1", "go", "a"));
    let run = model.bench.deploy(&stack("v2", "go", "a"));
    assert_eq!(model.running(), ["n1"]);
    model.crash();
    assert_eq!(model.running(), ["n1"]);
    let (attempt, _) = model.node("n1").running.take().unwrap();
    model.bench.finish("n1", attempt, Outcome::Interrupted);
    assert_eq!(model.live(10), [""; 0]);
    assert!(
        model
            .bench
            .run(&run)
            .message
            .contains("is not known; find out what it has done, and then deploy with `--rerun migrate`")
    );

    let refusal = model.start(deployment("s", &revision(&stack("v2", "go", "a")), true), |_| {}).unwrap_err();
    assert!(refusal.contains(r#"was started for "v2" on n1"#), "{refusal}");
    let run = rerun(&mut model, &stack("v2", "go", "a")).unwrap();
    model.waves();
    assert_eq!((model.bench.verdict(&run), migrations(&model)), (Some(Verdict::Succeeded), 2));
}

#[test]
fn a_result_that_comes_after_its_run_settles_the_question() {
    let mut model = Model::new(2);
    model.establish(&stack("v1", "go", "a"));
    model.bench.deploy(&stack("v2", "go", "a"));
    model.running();
    let (attempt, _) = model.node("n1").running.take().unwrap();
    model.bench.disconnect("n1");
    model.waves_after(OFFLINE_LIMIT + Duration::from_secs(1));
    model.reconnect("n1");
    let outputs = [("v".into(), "late".into())].into();
    model.bench.report("n1", attempt, Report { outcome: Outcome::Changed, outputs, ..Report::default() });
    model.live(30);
    model.establish(&stack("v2", "go", "a"));
    assert_eq!((migrations(&model), model.value("n1", "serve")), (1, Some("late a")));
}

#[test]
fn a_step_that_gains_once_per_leaves_its_node() {
    let mut model = Model::new(2);
    model.establish("groups: {all: {select: {}}}\nsteps: {migrate: {nodes: all, when: node.index == 0, run: go}, serve: {nodes: all, run: serve}}");
    model.establish(&stack("v1", "go", "a"));
    assert_eq!(model.done.last().unwrap(), "n1 remove migrate");
}

#[test]
fn a_stack_that_a_restore_has_lost_neither_migrates_nor_generates_a_secret_unasked() {
    let mut model = Model::new(2);
    let backup = model.bench.stored.len();
    model.establish(&stack("v1", "go", "a"));
    model.bench.stored.truncate(backup);
    model.bench.crash();
    for node in ["n1", "n2"] {
        let hello = Hello { facts: facts(), generations: model.node(node).generations.clone(), ..Hello::default() };
        model.bench.say_hello(node, hello).unwrap();
    }
    let mut deploy = |first_generated: &[&str], rerun: &[&str]| {
        let RunGoal::Deploy(mut files) = deployment("s", &revision(&stack("v1", "go", "a")), true) else { panic!() };
        files.first_generated = first_generated.iter().map(|name| name.to_string()).collect();
        model.start(RunGoal::Deploy(files), |request| {
            request.rerun = rerun.iter().map(|step| step.to_string()).collect()
        })
    };
    assert!(deploy(&["key"], &["migrate"]).unwrap_err().contains("may have a value for `key` already"));
    assert!(deploy(&[], &[]).unwrap_err().contains("in a run that the restored controller does not know"));
    deploy(&[], &["migrate"]).unwrap();
    model.waves();
    model.establish(&stack("v2", "go", "a"));
    assert_eq!(migrations(&model), 3);
}
