//! What happens while a render is at work.

use std::collections::VecDeque;
use std::time::Duration;

use stoker_model::names::RunId;
use stoker_model::problem::Location;
use stoker_model::protocol::{Outcome, ToNode};
use stoker_plan::RenderRequest;
use stoker_scheduler::records::{Record, Verdict};
use stoker_scheduler::{Command, Refusal, Rehearsals, RunRequest};

use crate::bench::{self, revision};
use crate::model::Model;
use crate::scaling::{WEB, site, web};

const NONE: [&str; 0] = [];

/// The second step can be rendered only when the first has finished.
const CHAIN: &str = "groups: {all: {select: {}}}
steps:
  first: {nodes: all, run: x, env: {V: value}, outputs: [v]}
  second: {nodes: all, run: x, env: {V: '{{ steps.first.outputs.v[0] }}'}}";

fn hold_renders(model: &mut Model) {
    model.bench.held_renders = Some(VecDeque::new());
}

/// The controller has restarted while `n1` runs the step, and has yet to render it again.
fn resuming(step: &str) -> (Model, RunId) {
    let mut model = Model::new(1);
    let run = model.bench.deploy(CHAIN);
    model.running();
    if step == "second" {
        model.finish("n1");
        model.running();
    }
    hold_renders(&mut model);
    model.bench.crash();
    model.reconnect("n1");
    (model, run)
}

#[test]
fn a_result_that_arrives_before_its_task_is_rendered_again_counts_once() {
    for step in ["first", "second"] {
        let (mut model, run) = resuming(step);
        let ended =
            |model: &Model| model.bench.stored.iter().filter(|record| matches!(record, Record::Ended { .. })).count();
        let before = ended(&model);
        assert!(model.finish("n1"));
        assert_eq!(ended(&model), before, "a result was stored before its job was known");
        model.bench.release_renders();
        model.waves();
        assert_eq!(model.done, ["n1 first", "n1 second"]);
        assert_eq!((model.bench.verdict(&run), ended(&model)), (Some(Verdict::Succeeded), 2));
        assert_eq!(model.value("n1", "second"), Some("value"));
    }
}

#[test]
fn a_node_is_told_to_fetch_later_while_its_task_is_rendered_again() {
    let (mut model, _) = resuming("second");
    let fetch = |model: &Model| model.bench.scheduler.may_fetch(&bench::name("n1"), "n1", &["digest".into()]);
    assert!(matches!(fetch(&model), Err(Refusal::Soon(_))));
    model.bench.release_renders();
    assert!(matches!(fetch(&model), Err(Refusal::Denied(_))));
}

#[test]
fn a_cancel_reaches_an_attempt_whose_task_is_rendered_again() {
    let (mut model, run) = resuming("second");
    model.bench.cancel(&run).unwrap();
    let Some(ToNode::Cancel(attempt)) = model.bench.take("n1") else { panic!("n1 was not told to stop") };
    model.bench.finish("n1", attempt, Outcome::Cancelled);
    model.bench.release_renders();
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Cancelled));
}

#[test]
fn a_restored_run_ends_if_its_worker_dies() {
    let (mut model, run) = resuming("second");
    model.finish("n1");
    while let Some((ticket, _)) = model.bench.held_renders.as_mut().unwrap().pop_front() {
        let death = Location::new("stack.yaml", 3).problem("the worker died");
        model.bench.handle(Command::Rendered { ticket, reply: Err(death) }).unwrap();
    }
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));
    assert!(model.bench.run(&run).message.contains("stack.yaml:3: the worker died"));
}

#[test]
fn a_cancel_does_not_wait_for_a_render() {
    let mut model = Model::new(1);
    let run = model.bench.deploy(CHAIN);
    hold_renders(&mut model);
    assert_eq!(model.waves(), ["n1 first"]);
    let (ticket, _) = model.bench.held_renders.as_ref().unwrap()[0].clone();
    assert!(model.bench.scheduler.awaits(&ticket));
    model.bench.cancel(&run).unwrap();
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Cancelled));
    assert!(!model.bench.scheduler.awaits(&ticket));
    model.bench.release_renders();
    assert_eq!(model.waves(), NONE);
}

#[test]
fn a_deploy_is_rehearsed_again_if_a_member_has_left_meanwhile() {
    let mut model = Model::new(1);
    model.enrol("w1", WEB);
    model.enrol("w2", WEB);
    let request = model.bench.request();
    let goal = bench::deployment("s", &revision(&site("")), true);
    let mut rehearsals = Rehearsals::default();
    let mut count = 0;
    while let Err(refusal) = model.bench.handle(Command::Start {
        request: Box::new(RunRequest { rehearsals: rehearsals.clone(), ..request.clone() }),
        goal: goal.clone(),
    }) {
        let Refusal::Unrehearsed(context) = refusal else { panic!("{refusal}") };
        assert!(count < 5, "the rehearsals do not end");
        rehearsals.add(context.clone(), bench::render(RenderRequest::rehearsal(context)));
        count += 1;
        model.bench.label("w1", "role", "other", false).unwrap();
        model.enrol(&format!("late{count}"), WEB);
    }
    assert_eq!((count, model.waves()), (2, vec!["w2 serve".into(), "n1 balance".into()]));
    model.live(10);
    assert_eq!(model.value("n1", "balance"), Some("w2 late1 late2"));
}

#[test]
fn a_member_whose_label_is_put_back_during_the_rehearsal_loses_nothing() {
    let mut model = web(2, "");
    model.bench.label("w2", "role", "typo", false).unwrap();
    hold_renders(&mut model);
    model.bench.pass(Duration::from_secs(1));
    let held = model.bench.held_renders.take().unwrap();
    assert_eq!(held.len(), 1);
    model.bench.label("w2", "role", "web", false).unwrap();
    model.bench.held_renders = Some(held);
    model.bench.release_renders();
    assert_eq!(model.live(30), NONE);
}

#[test]
fn an_automatic_run_that_was_rehearsed_before_a_deploy_does_not_start_during_it() {
    let mut model = web(1, "");
    hold_renders(&mut model);
    model.enrol("w2", WEB);
    model.live(5);
    assert_eq!(model.bench.held_renders.as_ref().unwrap().len(), 1);
    model.bench.deploy(&site("").replace("run: x", "run: y"));
    model.bench.release_renders();
    model.live(30);
    assert_eq!(model.bench.history(), ["deploy succeeded"; 2]);
}
