//! The timeout of `controller exec` counts from the request.

use std::time::Duration;

use stoker_model::names::RunId;
use stoker_model::protocol::{Finding, FromNode, Outcome, ToNode};
use stoker_scheduler::RunGoal;
use stoker_scheduler::records::Verdict;

use super::bench::Bench;

fn exec(bench: &mut Bench) -> RunId {
    let request = bench.request();
    let id = request.id.clone();
    let goal =
        RunGoal::Exec { select: Default::default(), arguments: vec!["true".into()], timeout: Duration::from_secs(10) };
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
