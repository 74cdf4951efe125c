//! `controller exec`: its timeout counts from the request, and its batches stop at a failure.

use std::time::Duration;

use stoker_model::names::RunId;
use stoker_model::protocol::{Finding, FromNode, Outcome, ToNode};
use stoker_scheduler::RunGoal;
use stoker_scheduler::records::{CommandLine, Verdict};

use super::bench::Bench;

fn exec(bench: &mut Bench) -> RunId {
    exec_in_batches(bench, None)
}

fn exec_in_batches(bench: &mut Bench, batch: Option<u32>) -> RunId {
    let request = bench.request();
    let id = request.id.clone();
    let goal = RunGoal::Exec(CommandLine {
        select: Default::default(),
        arguments: vec!["true".into()],
        timeout: Duration::from_secs(10),
        batch,
    });
    bench.start_run(request, goal).unwrap();
    id
}

#[test]
fn a_node_that_answers_late_gets_only_the_rest_of_the_time() {
    let mut bench = Bench::new(&["n1"]);
    exec(&mut bench);
    let Some(ToNode::Inspect(attempt, _)) = bench.take("n1") else { panic!("it was not inspected") };
    bench.pass(Duration::from_secs(7));
    bench.say("n1", FromNode::Finding(attempt, Finding::default()));
    assert!(matches!(bench.take("n1"), Some(ToNode::Start(_, job)) if job.spent == Duration::from_secs(7)));
}

#[test]
fn a_node_that_returns_after_the_timeout_never_runs_it() {
    let mut bench = Bench::new(&["n1"]);
    bench.disconnect("n1");
    let run = exec(&mut bench);
    bench.pass(Duration::from_secs(10));
    bench.connect("n1", Vec::new());
    assert_eq!((bench.verdict(&run), bench.take("n1")), (Some(Verdict::Failed), None));
}

#[test]
fn the_time_that_the_controller_was_down_counts() {
    let mut bench = Bench::new(&["n1"]);
    let run = exec(&mut bench);
    let attempt = bench.start("n1");
    bench.move_clocks(Duration::ZERO, 60_000);
    bench.crash();
    bench.connect("n1", Vec::new());
    assert_eq!(bench.take("n1"), Some(ToNode::Cancel(attempt.clone())));
    bench.finish("n1", attempt, Outcome::Cancelled);
    assert_eq!(
        bench.tasks(&run).into_values().next().unwrap().report.message,
        "timed out after 10s, before the node could start it"
    );
}

#[test]
fn a_batch_admits_the_next_node_when_one_has_ended_and_none_after_a_failure() {
    let mut bench = Bench::new(&["n1", "n2", "n3", "n4"]);
    let run = exec_in_batches(&mut bench, Some(2));
    let first = bench.start("n1");
    let second = bench.start("n2");
    assert_eq!(bench.take("n3"), None);
    bench.finish("n2", second, Outcome::Changed);
    let third = bench.start("n3");
    assert_eq!(bench.take("n4"), None);
    bench.finish("n1", first, Outcome::Failed);
    bench.finish("n3", third, Outcome::Changed);
    assert_eq!(
        (bench.verdict(&run), bench.tasks(&run)[&(0, "n4".parse().unwrap())].attempts),
        (Some(Verdict::Failed), 0)
    );
}
