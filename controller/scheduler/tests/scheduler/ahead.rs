//! Tasks that are inspected before their turn.

use std::time::Duration;

use stoker_model::job::ABILITIES;
use stoker_model::protocol::{Finding, FromNode, Health, Hello, InspectAhead, Outcome, ToNode};
use stoker_scheduler::records::Verdict;

use crate::bench::{Bench, facts_with};
use crate::model::Model;

/// `third` has the further keys of the third step.
fn stack(third: &str) -> String {
    format!(
        "groups: {{one: {{select: {{is: n1}}}}, two: {{select: {{is: n2}}}}}}
steps:
  other: {{nodes: two, run: a}}
  first: {{nodes: one, run: a}}
  second: {{nodes: one, run: a}}
  third: {{nodes: one, run: a, {third}}}"
    )
}

/// Only `n1` can inspect ahead.
fn established(stack: &str) -> Bench {
    let mut model = Model::new(2);
    model.establish(stack);
    model.waves();
    connect(&mut model.bench);
    model.bench
}

fn connect(bench: &mut Bench) {
    let facts = facts_with(|facts| facts.abilities = ABILITIES.map(Into::into).into());
    bench.disconnect("n1");
    bench.say_hello("n1", Hello { facts, ..Hello::default() }).unwrap();
}

/// The node's next message that asks for something.
fn next(bench: &mut Bench, node: &str) -> Option<ToNode> {
    std::iter::from_fn(|| bench.take(node))
        .find(|message| !matches!(message, ToNode::Welcome(_) | ToNode::Acknowledge(_)))
}

#[track_caller]
fn asked_ahead(bench: &mut Bench, steps: &[&str]) -> InspectAhead {
    let Some(ToNode::InspectAhead(request)) = next(bench, "n1") else { panic!("n1 was not asked ahead") };
    assert_eq!(Vec::from_iter(request.jobs.iter().map(|job| &job.step)), steps);
    *request
}

#[track_caller]
fn is_asked_again(bench: &mut Bench, step: &str) {
    let Some(ToNode::Inspect(_, job)) = next(bench, "n1") else { panic!("n1 was not asked to inspect") };
    assert_eq!(job.step, step);
}

fn unchanged() -> Finding {
    Finding { unchanged: true, health: Some(Health::Healthy), ..Finding::default() }
}

fn find_other_unchanged(bench: &mut Bench) {
    let Some(ToNode::Inspect(attempt, _)) = next(bench, "n2") else { panic!("n2 was not asked to inspect") };
    bench.say("n2", FromNode::Finding(attempt, unchanged()));
}

#[test]
fn unchanged_steps_take_one_request_even_past_a_step_that_they_need() {
    let stack = stack("needs: [other]");
    let mut bench = established(&stack);
    let run = bench.deploy(&stack);
    let request = asked_ahead(&mut bench, &["first", "second", "third"]);
    bench.say("n1", FromNode::FindingsAhead(request.id, vec![unchanged(); 3]));
    find_other_unchanged(&mut bench);
    assert_eq!((next(&mut bench, "n1"), bench.verdict(&run)), (None, Some(Verdict::Succeeded)));
}

#[test]
fn a_finding_is_not_used_once_it_is_old_or_a_needed_step_has_changed_or_the_stream_is_new() {
    let stack = stack("needs: [other]");
    for cause in ["time", "change", "stream"] {
        let mut bench = established(&stack);
        bench.deploy(&stack);
        let request = asked_ahead(&mut bench, &["first", "second", "third"]);
        bench.say("n1", FromNode::FindingsAhead(request.id, vec![unchanged(); 3]));
        match cause {
            "time" => bench.pass(Duration::from_secs(3)),
            "stream" => connect(&mut bench),
            _ => {}
        }
        if cause == "change" {
            bench.work("n2", Outcome::Changed)
        } else {
            find_other_unchanged(&mut bench)
        }
        is_asked_again(&mut bench, "third");
    }
}

#[test]
fn an_unless_script_does_not_run_before_the_steps_that_it_needs() {
    let stack = stack("needs: [other], unless: test");
    let mut bench = established(&stack);
    bench.deploy(&stack);
    asked_ahead(&mut bench, &["first", "second"]);
}

#[test]
fn the_next_step_is_inspected_after_an_attempt_and_what_was_found_before_it_is_dropped() {
    let stack = stack("");
    let mut bench = established(&stack);
    bench.deploy(&stack);
    let before = asked_ahead(&mut bench, &["first", "second", "third"]);
    bench.say("n1", FromNode::FindingsAhead(before.id.clone(), vec![Finding::default(), unchanged(), unchanged()]));
    let Some(ToNode::Start(first, _)) = next(&mut bench, "n1") else { panic!("the first step was not started") };
    let after = asked_ahead(&mut bench, &["second"]);
    assert_eq!(after.after.as_ref(), Some(&first));

    bench.finish("n1", first, Outcome::Changed);
    bench.say("n1", FromNode::FindingsAhead(before.id, vec![unchanged(); 3]));
    assert_eq!(next(&mut bench, "n1"), None);
    bench.say("n1", FromNode::FindingsAhead(after.id, vec![Finding::default()]));
    let Some(ToNode::Start(second, _)) = next(&mut bench, "n1") else { panic!("the second step was not started") };

    let unanswered = asked_ahead(&mut bench, &["third"]);
    bench.say("n1", FromNode::FindingsAhead(unanswered.id, Vec::new()));
    bench.finish("n1", second, Outcome::Changed);
    is_asked_again(&mut bench, "third");
}
