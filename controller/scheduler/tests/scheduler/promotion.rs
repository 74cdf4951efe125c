//! A revision that awaits promotion, and what goes on at the last good one meanwhile.

use stoker_model::names::RunId;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{RunGoal, RunRequest};

use crate::bench::{deployment, name, plan_of, revision};
use crate::maintenance::{drain, resume};
use crate::model::Model;

/// `n1` is the balancer, and there are three members of `web` and one spare.
fn shop(version: &str, rollout: &str) -> String {
    format!(
        r#"groups: {{web: {{select: {{role: web}}, count: 3, replace_after: 30s}}, front: {{select: {{is: n1}}}}}}
steps:
  release: {{nodes: web, run: unpack, env: {{V: {version}}}}}
  migrate: {{nodes: web, needs: [release], once_per: {version}, run: migrate}}
  serve: {{nodes: web, needs: [migrate], run: {version}, env: {{V: {version}}}, services: {{a: {{exec: [a]}}}}, rollout: {{batch: 1, {rollout}}}}}
  balance: {{nodes: front, run: balance, env: {{V: "{version} {{{{ steps.serve.nodes | map(attribute='name') | join(' ') }}}}"}}}}"#
    )
}

const MANUAL: &str = "canary: 1, promote: manual";

fn established(rollout: &str) -> Model {
    let mut model = Model::new(1);
    for node in ["w1", "w2", "w3", "w4"] {
        model.enrol(node, &[("role", "web")]);
    }
    model.establish(&shop("v1", rollout));
    model.live(10);
    model
}

fn promote(model: &mut Model, stack: &str, ask: impl FnOnce(&mut RunRequest)) -> Result<RunId, String> {
    let revision_number = model.bench.scheduler.stack("s").unwrap().latest_revision();
    let plan = Box::new(plan_of(&revision(stack)));
    model.start(RunGoal::Promote { stack: "s".parse().unwrap(), revision: revision_number, plan }, ask)
}

fn limited_to(node: &str) -> impl FnOnce(&mut RunRequest) {
    |request| request.limit.names = [name(node)].into()
}

fn versions(model: &Model, step: &str) -> String {
    ["w1", "w2", "w3", "w4"].map(|node| model.value(node, step).unwrap_or("-")).join(" ")
}

#[test]
fn only_the_canary_gets_anything_until_the_promotion() {
    let mut model = established(MANUAL);
    let run = model.bench.deploy(&shop("v2", MANUAL));
    assert_eq!(model.waves(), ["w1 release", "w1 migrate", "w1 serve"]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::AwaitingPromotion));
    model.crash();
    assert_eq!(model.live(600), [""; 0]);

    let promotion = promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap();
    assert_eq!(model.waves(), ["w2 release, w3 release", "w2 serve", "w3 serve", "n1 balance"]);
    assert_eq!(model.bench.verdict(&promotion), Some(Verdict::Succeeded));
    assert_eq!(
        (model.bench.verdict(&run), &model.bench.run(&run).continued_by),
        (Some(Verdict::Succeeded), &Some(promotion))
    );
    assert_eq!(promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap_err(), "no revision of s awaits promotion");
    model.establish(&shop("v2", MANUAL));
}

#[test]
fn deploying_the_same_files_again_promotes_nothing() {
    let mut model = established(MANUAL);
    for _ in 0..2 {
        let run = model.bench.deploy(&shop("v2", MANUAL));
        model.waves();
        assert_eq!(model.bench.verdict(&run), Some(Verdict::AwaitingPromotion));
    }
    model.bench.disconnect("w2");
    model.live(60);
    assert_eq!(versions(&model, "serve"), "v2 v1 v1 v1");
}

#[test]
fn healing_goes_on_at_the_last_good_revision_and_leaves_the_canary_alone() {
    let mut model = established(MANUAL);
    model.bench.deploy(&shop("v2", MANUAL));
    model.waves();
    model.bench.disconnect("w2");
    assert_eq!(model.live(60), ["w4 release", "w4 serve", "n1 balance"]);
    assert_eq!(
        (versions(&model, "serve").as_str(), model.value("n1", "balance")),
        ("v2 v1 v1 v1", Some("v1 w1 w4 w3"))
    );

    promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap();
    model.live(10);
    assert_eq!(
        (versions(&model, "serve").as_str(), model.value("n1", "balance")),
        ("v2 v1 v2 v2", Some("v2 w1 w4 w3"))
    );
}

#[test]
fn a_rollback_abandons_the_revision() {
    let mut model = established(MANUAL);
    let run = model.bench.deploy(&shop("v2", MANUAL));
    model.waves();
    assert_eq!(model.bench.scheduler.stack("s").unwrap().revision_before(), Some(1));
    let plan = Box::new(plan_of(&revision(&shop("v1", MANUAL))));
    model.start(RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan }, |_| {}).unwrap();
    assert_eq!(model.waves(), ["w1 release", "w1 serve"]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Cancelled));
    assert!(promote(&mut model, &shop("v1", MANUAL), |_| {}).is_err());
}

#[test]
fn a_promotion_that_fails_is_rolled_back_on_the_canary_too() {
    let mut model = established(MANUAL);
    model.bench.deploy(&shop("v2", MANUAL));
    model.waves();
    promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap();
    assert_eq!(model.running(), ["w2", "w3"]);
    model.node("w3").broken = true;
    model.finish("w3");
    model.node("w3").broken = false;
    model.live(10);
    assert_eq!((versions(&model, "release"), versions(&model, "serve")), ("v1 v1 v1 -".into(), "v1 v1 v1 -".into()));
    assert_eq!(model.bench.history().last().unwrap(), "automatic_rollback succeeded");
}

#[test]
fn a_limit_can_be_widened_and_a_rerun_reaches_each_node_once() {
    let mut model = established("");
    let files = || deployment("s", &revision(&shop("v1", "")), true);
    model
        .start(files(), |request| {
            request.rerun = vec!["serve".into()];
            limited_to("w2")(request)
        })
        .unwrap();
    assert_eq!(model.waves(), ["w2 serve"]);
    promote(&mut model, &shop("v1", ""), limited_to("w3")).unwrap();
    assert_eq!(model.waves(), ["w3 serve"]);
    promote(&mut model, &shop("v1", ""), |_| {}).unwrap();
    assert_eq!(model.waves(), ["w1 serve"]);

    assert_eq!(
        model.start(files(), limited_to("w4")).unwrap_err(),
        "--limit picks none of the nodes that the steps are for"
    );
    assert!(model.start(files(), limited_to("w9")).unwrap_err().starts_with("there is no node w9"));
    assert!(model.start(files(), |request| request.rerun = vec!["serv".into()]).unwrap_err().contains("did you mean"));
}

#[test]
fn a_limited_node_does_not_go_ahead_of_a_script_that_it_needs() {
    let stack = |version: &str| {
        format!(
            "groups: {{db: {{select: {{is: n1}}}}, web: {{select: {{is: n2}}}}}}
steps:
  migrate: {{nodes: db, once_per: {version}, run: migrate}}
  serve: {{nodes: web, needs: [migrate], run: {version}}}"
        )
    };
    let mut model = Model::new(2);
    model.establish(&stack("v1"));
    let run = model.start(deployment("s", &revision(&stack("v2")), true), limited_to("n2")).unwrap();
    assert_eq!(model.waves(), [""; 0]);
    assert_eq!(
        model.bench.tasks(&run)[&(1, name("n2"))].report.message,
        "awaits promotion, since the step migrate does so on all of its nodes"
    );
    promote(&mut model, &stack("v2"), |_| {}).unwrap();
    assert_eq!(model.waves(), ["n1 migrate", "n2 serve"]);
}

#[test]
fn a_script_for_each_release_that_follows_the_manual_step_runs_with_the_promotion() {
    let stack = |version: &str| {
        format!(
            "groups: {{web: {{select: {{}}}}}}
steps:
  serve: {{nodes: web, run: {version}, rollout: {{{MANUAL}}}}}
  clean-up: {{nodes: web, needs: [serve], once_per: {version}, run: drop-old-columns}}"
        )
    };
    let mut model = Model::new(2);
    model.establish(&stack("v1"));
    model.bench.deploy(&stack("v2"));
    assert_eq!(model.waves(), ["n1 serve"]);
    promote(&mut model, &stack("v2"), |_| {}).unwrap();
    assert_eq!(model.waves(), ["n2 serve", "n1 clean-up"]);
}

#[test]
fn nothing_is_removed_before_the_promotion() {
    let mut model = Model::new(2);
    let stack = |steps: &str| format!("groups: {{all: {{select: {{}}}}}}\nsteps: {{{steps}}}");
    model.establish(&stack("a: {nodes: all, run: one}, old: {nodes: all, run: old}"));
    let new = stack("a: {nodes: all, run: two}");
    model.start(deployment("s", &revision(&new), true), limited_to("n1")).unwrap();
    assert_eq!(model.live(10), ["n1 a"]);
    promote(&mut model, &new, |_| {}).unwrap();
    assert_eq!(model.live(10), ["n2 a", "n1 remove old", "n2 remove old"]);
}

#[test]
fn a_promotion_is_refused_while_a_drained_node_fills_the_batch_and_the_canary_stays() {
    let mut model = established(MANUAL);
    model.bench.deploy(&shop("v2", MANUAL));
    model.waves();
    drain(&mut model, "w2").unwrap();
    model.waves();
    let refusal = promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap_err();
    assert!(refusal.contains("the step serve of the stack s has a batch of 1, which is full while w2"), "{refusal}");

    resume(&mut model, "w2").unwrap();
    model.live(10);
    assert_eq!(versions(&model, "serve"), "v2 v1 v1 -");
    promote(&mut model, &shop("v2", MANUAL), |_| {}).unwrap();
    model.live(10);
    assert_eq!(versions(&model, "serve"), "v2 v2 v2 -");
}
