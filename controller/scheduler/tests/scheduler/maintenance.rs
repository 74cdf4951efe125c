//! `restart`, `node drain` and `node resume`.

use stoker_model::names::RunId;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Command, RunGoal};

use crate::bench::{name, plan_of, revision};
use crate::model::Model;

pub fn site(version: &str, batch: u32) -> String {
    format!(
        r#"groups: {{web: {{select: {{role: web}}, count: 3, replace_after: 30s}}, front: {{select: {{is: n1}}}}}}
drift: repair
steps:
  cache: {{nodes: web, services: {{c: {{exec: [c]}}}}, rollout: {{batch: {batch}}}}}
  serve: {{nodes: web, run: serve, env: {{V: {version}}}, services: {{a: {{exec: [a]}}}}, rollout: {{batch: {batch}}}}}
  balance:
    nodes: front
    run: balance
    env: {{V: "{{{{ steps.serve.nodes | map(attribute='name') | join(' ') }}}}"}}
    traffic: {{for: serve, drain: drain, resume: resume}}"#
    )
}

/// With a spare.
pub fn established(batch: u32) -> Model {
    let mut model = Model::new(1);
    for node in ["w1", "w2", "w3", "w4"] {
        model.enrol(node, &[("role", "web")]);
    }
    model.establish(&site("v1", batch));
    model.live(10);
    model
}

pub fn drain(model: &mut Model, node: &str) -> Result<Vec<RunId>, String> {
    let request = Box::new(model.bench.request());
    model.bench.handle(Command::Drain { node: name(node), request }).map(|it| it.runs).map_err(|it| it.to_string())
}

pub fn resume(model: &mut Model, node: &str) -> Result<Vec<RunId>, String> {
    let request = Box::new(model.bench.request());
    model.bench.handle(Command::Resume { node: name(node), request }).map(|it| it.runs).map_err(|it| it.to_string())
}

fn restart(model: &mut Model, step: &str, nodes: &[&str]) -> Result<RunId, String> {
    let goal = RunGoal::Restart { stack: "s".parse().unwrap(), steps: vec![step.into()] };
    model.start(goal, |request| request.limit.names = nodes.iter().map(|node| name(node)).collect())
}

pub fn out_of_traffic(model: &Model) -> String {
    Vec::from_iter(model.nodes["n1"].drained.iter().cloned()).join(" ")
}

#[test]
fn a_restart_goes_node_by_node_out_of_traffic_and_through_a_crash() {
    let mut model = established(1);
    let run = restart(&mut model, "serve", &[]).unwrap();
    assert_eq!((model.running(), out_of_traffic(&model)), (vec!["w1".into()], "w1".into()));
    model.crash();
    assert_eq!(model.live(10), ["w1 restart serve", "w2 restart serve", "w3 restart serve"]);
    assert_eq!((model.bench.verdict(&run), out_of_traffic(&model)), (Some(Verdict::Succeeded), String::new()));
    assert!(restart(&mut model, "serv", &[]).unwrap_err().contains("did you mean"));
}

#[test]
fn a_restart_of_one_node_waits_for_the_others_and_a_failure_pauses_nothing() {
    let mut model = established(1);
    model.set_up("w3", "serve", false);
    let run = restart(&mut model, "serve", &["w1"]).unwrap();
    assert_eq!(model.live(5), [""; 0]);
    assert!(model.reasons(&run).concat().contains("w3 is not healthy"));
    model.set_up("w3", "serve", true);
    model.node("w1").broken = true;
    assert_eq!(model.live(5), ["w1 restart serve"]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));
    assert!(!model.bench.scheduler.stack("s").unwrap().is_paused());
}

#[test]
fn a_drained_node_is_out_of_traffic_and_is_neither_replaced_nor_repaired() {
    let mut model = established(1);
    let runs = drain(&mut model, "w2").unwrap();
    assert_eq!((model.running(), out_of_traffic(&model)), (vec!["w2".into()], "w2".into()));
    assert_eq!(model.waves(), ["w2 stop serve", "w2 stop cache"]);
    assert_eq!(model.bench.verdict(&runs[0]), Some(Verdict::Succeeded));
    model.report_drift("w2", "serve");
    assert_eq!(model.live(100), [""; 0]);
    model.crash();
    model.bench.disconnect("w2");
    assert_eq!(model.live(100), [""; 0]);
    assert_eq!(resume(&mut model, "w2").unwrap_err(), "w2 is offline; resume it when it is back");
    model.reconnect("w2");
    assert_eq!((model.live(10), out_of_traffic(&model)), (vec![], "w2".into()));

    let runs = resume(&mut model, "w2").unwrap();
    assert_eq!(model.live(10), ["w2 start cache", "w2 start serve"]);
    assert_eq!((model.bench.verdict(&runs[0]), out_of_traffic(&model)), (Some(Verdict::Succeeded), String::new()));
    assert_eq!(model.bench.events("member.unhealthy"), [""; 0]);
}

#[test]
fn a_drained_node_counts_against_every_budget() {
    let mut model = established(1);
    drain(&mut model, "w2").unwrap();
    model.waves();
    assert!(drain(&mut model, "w3").unwrap_err().contains("has a batch of 1, which is full while w2 is drained"));
    let run = restart(&mut model, "serve", &["w1"]).unwrap();
    assert_eq!(model.waves(), [""; 0]);
    assert!(model.bench.run(&run).message.contains("which is full while w2 is drained"));
}

#[test]
fn a_release_that_a_drained_node_would_stop_is_refused_before_its_migration() {
    let migrated = |version: &str, serve_reads: &str| {
        let migrate = format!(
            "steps:\n  migrate: {{nodes: web, once_per: {version}, run: go, env: {{V: {version}}}, outputs: [v]}}\n"
        );
        site(serve_reads, 1).replace("steps:\n", &migrate)
    };
    let output = r#""{{ steps.migrate.outputs.v[0] }}""#;
    for (old, new) in [("v1", "v2"), (output, output)] {
        let mut model = established(1);
        model.establish(&migrated("v1", old));
        drain(&mut model, "w2").unwrap();
        model.waves();
        let request = model.bench.request();
        let refusal = model.bench.try_deploy(request, &migrated("v2", new)).unwrap_err().to_string();
        assert!(
            refusal.contains("the step serve of the stack s has a batch of 1, which is full while w2"),
            "{refusal}"
        );
        assert_eq!(model.waves(), [""; 0]);
        // What disrupts no service still goes ahead.
        model.establish(&format!("{}\n  note: {{nodes: web, run: note}}", migrated("v1", old)));
    }
}

#[test]
fn a_rollback_gets_past_a_drained_node_and_one_that_has_failed_must_be_told_where_to_go() {
    let mut model = established(1);
    model.establish(&site("v2", 1));
    drain(&mut model, "w2").unwrap();
    model.waves();
    let roll_back = |model: &mut Model| {
        let plan = Box::new(plan_of(&revision(&site("v1", 1))));
        let run = model.start(RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan }, |_| {}).unwrap();
        (model.live(10), model.bench.verdict(&run))
    };
    let default = |model: &Model| {
        model.bench.scheduler.stack("s").unwrap().revision_to_roll_back_to().map_err(|it| it.to_string())
    };
    assert_eq!(default(&model), Ok(1));
    model.node("w1").broken = true;
    assert_eq!(roll_back(&mut model).1, Some(Verdict::Failed));
    assert!(restart(&mut model, "serve", &["w1"]).unwrap_err().contains("has not succeeded on w1"));
    model.crash();
    let refusal = default(&model).unwrap_err();
    assert!(
        refusal.contains("repeat it with `controller rollback s 1`, or give it up with `controller rollback s 2`"),
        "{refusal}"
    );

    model.node("w1").broken = false;
    assert_eq!(roll_back(&mut model), (vec!["w1 serve".into(), "w3 serve".into()], Some(Verdict::Succeeded)));
    assert!(default(&model).unwrap_err().contains("no earlier good revision"));
}

#[test]
fn a_drained_node_stays_in_the_balancers_list_and_resumes_at_the_current_revision() {
    let mut model = established(2);
    drain(&mut model, "w2").unwrap();
    model.waves();
    model.bench.deploy(&site("v2", 2));
    assert_eq!(model.live(10), ["w1 serve", "w3 serve"]);
    assert_eq!((model.value("n1", "balance"), out_of_traffic(&model).as_str()), (Some("w1 w2 w3"), "w2"));
    resume(&mut model, "w2").unwrap();
    assert_eq!(model.live(10), ["w2 cache", "w2 serve"]);
    assert_eq!((model.value("w2", "serve"), out_of_traffic(&model).as_str()), (Some("v2"), ""));
    assert_eq!(model.bench.history().last().unwrap(), "resume succeeded");
}

#[test]
fn a_drain_waits_for_an_offline_peer_and_an_offline_node_is_stopped_when_it_returns() {
    let mut model = established(1);
    model.bench.disconnect("w1");
    let runs = drain(&mut model, "w2").unwrap();
    assert_eq!(model.live(20), [""; 0]);
    assert!(model.reasons(&runs[0]).concat().contains("w1 is offline"));
    model.bench.cancel(&runs[0]).unwrap();
    let runs = resume(&mut model, "w2").unwrap();
    model.live(5);
    assert_eq!(model.bench.verdict(&runs[0]), Some(Verdict::Succeeded));

    assert_eq!(drain(&mut model, "w1").unwrap(), []);
    assert_eq!(model.live(100), [""; 0]);
    model.reconnect("w1");
    assert_eq!(model.live(10), ["w1 stop serve", "w1 stop cache"]);
}

const POOL: &str = "{nodes: web, services: {pool: {exec: [pool]}}, rollout: {batch: 100%}}";

#[test]
fn a_node_leaves_traffic_before_a_later_step_is_stopped() {
    let mut model = established(1);
    model.establish(&format!("{}\n  pool: {POOL}", site("v1", 1)));
    drain(&mut model, "w2").unwrap();
    assert_eq!((model.running(), out_of_traffic(&model)), (vec!["w2".into()], "w2".into()));
    assert_eq!(model.waves(), ["w2 stop pool", "w2 stop serve", "w2 stop cache"]);
}

#[test]
fn another_stacks_step_is_not_stopped_while_the_node_must_stay_in_traffic() {
    let mut model = established(1);
    model.establish_as("pool", &format!("groups: {{web: {{select: {{role: web}}}}}}\nsteps: {{pool: {POOL}}}"));
    model.set_up("w3", "serve", false);
    let runs = drain(&mut model, "w2").unwrap();
    assert_eq!((model.live(5), out_of_traffic(&model)), (vec![], String::new()));

    model.set_up("w3", "serve", true);
    let mut stopped = model.live(10);
    stopped.sort();
    assert_eq!(stopped, ["w2 stop cache", "w2 stop pool", "w2 stop serve"]);
    assert_eq!(Vec::from_iter(runs.iter().map(|run| model.bench.verdict(run))), [Some(Verdict::Succeeded); 2]);
    assert_eq!(out_of_traffic(&model), "w2");
}

#[test]
fn a_resumed_node_returns_to_traffic_only_once_its_later_steps_have_started() {
    let mut model = established(1);
    model.establish(&format!("{}\n  pool: {POOL}", site("v1", 1)));
    drain(&mut model, "w2").unwrap();
    model.live(10);
    let runs = resume(&mut model, "w2").unwrap();
    for _ in ["cache", "serve"] {
        model.running();
        model.finish("w2");
    }
    model.bench.pass(std::time::Duration::from_secs(5));
    assert_eq!((model.running(), out_of_traffic(&model)), (vec!["w2".into()], "w2".into()));
    assert_eq!(model.live(5), ["w2 start pool"]);
    assert_eq!((out_of_traffic(&model), model.bench.verdict(&runs[0])), (String::new(), Some(Verdict::Succeeded)));
}

#[test]
fn a_release_that_removes_the_drained_node_is_not_refused() {
    let mut model = established(1);
    drain(&mut model, "w2").unwrap();
    model.waves();
    let request = stoker_scheduler::RunRequest { remove: vec!["w2".into()], ..model.bench.request() };
    let run = model.bench.try_deploy(request, &site("v2", 1)).unwrap();
    model.live(20);
    assert_eq!((model.bench.verdict(&run), model.value("w3", "serve")), (Some(Verdict::Succeeded), Some("v2")));
}

#[test]
fn a_resume_starts_the_step_whose_drain_has_failed_halfway() {
    let mut model = established(1);
    let runs = drain(&mut model, "w2").unwrap();
    model.running();
    model.finish("w2");
    model.node("w2").broken = true;
    model.waves();
    assert_eq!(model.bench.verdict(&runs[0]), Some(Verdict::Failed));
    model.node("w2").broken = false;
    let runs = resume(&mut model, "w2").unwrap();
    assert_eq!(model.bench.run(&runs[0]).steps, ["cache", "serve"]);
}
