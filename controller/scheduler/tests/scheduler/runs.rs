use std::time::Duration;

use stoker_model::facts::Facts;
use stoker_model::protocol::{Finding, FromNode, Hello, Outcome, ToNode};
use stoker_scheduler::records::{Record, TaskState, Verdict};
use stoker_scheduler::{Command, OFFLINE_LIMIT, RunRequest};

use crate::bench::{Bench, facts_with, name};

fn stack(steps: &str) -> String {
    format!("groups: {{all: {{select: {{}}}}}}\nsteps: {{{steps}}}")
}

const ONE: &str = "a: {nodes: all, run: x}";

#[test]
fn a_node_goes_on_by_itself_until_a_step_needs_the_others() {
    let mut bench = Bench::new(&["n1", "n2"]);
    let run =
        bench.deploy(&stack("a: {nodes: all, run: x}, b: {nodes: all, run: x}, c: {nodes: all, run: x, needs: a}"));
    bench.work("n1", Outcome::Changed);
    bench.work("n1", Outcome::Changed);
    assert_eq!(bench.take("n1"), None);
    assert_eq!(bench.status(&run).tasks[4].message, "needs the step a on all of its nodes");
    bench.work("n2", Outcome::Changed);
    assert_eq!(bench.start("n1").step, 2);
}

#[test]
fn after_a_failure_running_tasks_finish_and_no_other_starts() {
    let mut bench = Bench::new(&["n1", "n2"]);
    let run = bench.deploy(&stack("a: {nodes: all, run: x}, b: {nodes: all, run: x}"));
    let running = bench.start("n2");
    bench.work("n1", Outcome::Failed);
    assert_eq!((bench.verdict(&run), bench.take("n2")), (None, None));
    bench.finish("n2", running, Outcome::Changed);
    assert_eq!((bench.verdict(&run), bench.take("n2")), (Some(Verdict::Failed), None));
    let states: Vec<_> = bench.tasks(&run).values().map(|task| task.state.clone()).collect();
    assert_eq!(states, [TaskState::FAILED, TaskState::Changed, TaskState::Cancelled, TaskState::Cancelled]);
}

#[test]
fn a_task_is_tried_as_often_as_its_retries_allow() {
    let mut bench = Bench::new(&["n1"]);
    let run = bench.deploy(&stack("a: {nodes: all, run: x, retries: 2}"));
    for outcome in [Outcome::Failed, Outcome::Interrupted, Outcome::Failed] {
        assert_eq!(bench.verdict(&run), None);
        bench.work("n1", outcome);
        bench.pass(Duration::from_secs(30));
    }
    assert_eq!((bench.verdict(&run), bench.tasks(&run)[&(0, name("n1"))].attempts), (Some(Verdict::Failed), 3));
}

#[test]
fn a_task_fails_when_its_node_has_been_offline_for_the_limit_since_its_turn_came() {
    let mut bench = Bench::new(&["n1"]);
    bench.disconnect("n1");
    bench.pass(OFFLINE_LIMIT * 2);
    let run = bench.deploy(&stack(ONE));
    bench.pass(OFFLINE_LIMIT - Duration::from_secs(1));
    assert_eq!(bench.status(&run).tasks[0].message, "the node is offline");
    bench.pass(Duration::from_secs(1));
    assert_eq!(bench.verdict(&run), Some(Verdict::Failed));
    bench.connect("n1", Vec::new());
    assert_eq!(bench.take("n1"), None);
}

#[test]
fn an_attempt_that_was_given_up_is_cancelled_when_its_node_returns_and_its_result_is_kept() {
    let mut bench = Bench::new(&["n1"]);
    let run = bench.deploy(&stack(ONE));
    let attempt = bench.start("n1");
    bench.disconnect("n1");
    bench.cancel(&run).unwrap();
    bench.pass(Duration::from_secs(10));
    assert_eq!(
        (bench.verdict(&run), bench.tasks(&run)[&(0, name("n1"))].state.clone()),
        (Some(Verdict::Cancelled), TaskState::INTERRUPTED)
    );

    bench.connect("n1", vec![attempt.clone()]);
    assert_eq!(bench.take("n1"), Some(ToNode::Cancel(attempt.clone())));
    bench.finish("n1", attempt, Outcome::Changed);
    assert!(matches!(bench.stored.last(), Some(Record::Ended { report, .. }) if report.outcome == Outcome::Changed));
}

#[test]
fn a_node_cannot_answer_for_another() {
    let mut bench = Bench::new(&["n1", "n2"]);
    let run = bench.deploy(&stack(ONE));
    let attempt = bench.start("n1");
    let before = bench.stored.len();
    bench.finish("n2", attempt, Outcome::Changed);
    assert_eq!((bench.stored.len(), bench.tasks(&run)[&(0, name("n1"))].state.is_running()), (before, true));
}

#[test]
fn a_timeout_runs_on_the_steady_clock_and_survives_a_restart() {
    let mut bench = Bench::new(&["n1"]);
    let request = RunRequest { timeout: Some(Duration::from_secs(60)), ..bench.request() };
    let run = bench.try_deploy(request, &stack(ONE)).unwrap();
    bench.move_clocks(Duration::ZERO, 1 << 50);
    bench.handle(Command::Tick).unwrap();
    bench.pass(Duration::from_secs(40));
    bench.crash();
    assert_eq!(bench.verdict(&run), None);
    bench.pass(Duration::from_secs(20));
    assert_eq!(bench.verdict(&run), Some(Verdict::TimedOut));
}

#[test]
fn a_stack_has_one_run_at_a_time_and_a_repeated_request_is_the_same_run() {
    let mut bench = Bench::new(&["n1"]);
    let first = bench.request();
    let second = bench.request();
    bench.try_deploy(first.clone(), &stack(ONE)).unwrap();
    let before = bench.stored.len();
    bench.try_deploy(first.clone(), &stack(ONE)).unwrap();
    assert!(bench.try_deploy(second, &stack(ONE)).unwrap_err().to_string().contains(&first.id.to_string()));
    assert_eq!(bench.stored.len(), before);
}

#[test]
fn a_step_that_cannot_be_rendered_for_one_node_touches_none() {
    let mut bench = Bench::new(&["n2"]);
    bench.enrol("n1", &[("zone", "a")]);
    let request = bench.request();
    let before = bench.stored.len();
    let refusal = bench.try_deploy(
        request,
        &stack("a: {nodes: all, run: x}, b: {nodes: all, run: x, env: {Z: '{{ node.labels.zone }}'}}"),
    );
    assert!(refusal.unwrap_err().to_string().contains("for the node n2"));
    assert_eq!((bench.stored.len(), bench.take("n1")), (before, None));
}

#[test]
fn a_step_that_the_agent_cannot_carry_out_is_never_started_unless_it_was_upgraded_meanwhile() {
    for upgraded in [false, true] {
        let mut bench = Bench::new(&["n1"]);
        let facts = facts_with(|facts| *facts = Facts { agent_version: "0.0.9".into(), ..Facts::default() });
        bench.say_hello("n1", Hello { facts, ..Hello::default() }).unwrap();
        let run = bench.deploy(&stack("a: {nodes: all, run: x}, b: {nodes: all, packages: [x], run: x}"));
        bench.work("n1", Outcome::Changed);
        if upgraded {
            bench.connect("n1", Vec::new());
            bench.work("n1", Outcome::Changed);
            assert_eq!(bench.verdict(&run), Some(Verdict::Succeeded));
            continue;
        }
        let Some(ToNode::Inspect(attempt, _)) = bench.take("n1") else { panic!("n1 was not asked to inspect") };
        // It does not see the packages, and so finds all in order.
        let finding = Finding { unchanged: true, ..Finding::default() };
        bench.say("n1", FromNode::Finding(attempt, finding));
        assert_eq!((bench.take("n1"), bench.verdict(&run)), (None, Some(Verdict::Failed)));
        assert!(bench.tasks(&run)[&(1, name("n1"))].report.message.contains("version 0.0.9, cannot do `packages`"));
    }
}

#[test]
fn a_timeout_counts_the_time_that_the_controller_has_run_whatever_the_clock_says() {
    let mut bench = Bench::new(&["n1"]);
    let request = RunRequest { timeout: Some(Duration::from_secs(100)), ..bench.request() };
    let run = bench.try_deploy(request, &stack("a: {nodes: all, run: x}")).unwrap();
    bench.pass(Duration::from_secs(60));
    bench.move_clocks(Duration::ZERO, 86_400_000);
    bench.crash();
    bench.pass(Duration::from_secs(39));
    assert_eq!(bench.verdict(&run), None);
    bench.pass(Duration::from_secs(1));
    assert_eq!(bench.verdict(&run), Some(Verdict::TimedOut));
}

#[test]
fn a_machine_that_takes_a_removed_nodes_name_gets_nothing_of_its_run() {
    let mut bench = Bench::new(&["n1", "n2"]);
    let run = bench.deploy(&stack("a: {nodes: all, run: x}, b: {nodes: all, needs: a, run: x}"));
    bench.work("n1", Outcome::Changed);
    bench.handle(Command::RemoveNode(name("n1"))).unwrap();
    bench.crash();
    bench.enrol("n1", &[]);
    bench.connect("n2", Vec::new());
    (0..2).for_each(|_| bench.work("n2", Outcome::Changed));
    bench.pass(Duration::from_secs(60));
    assert_eq!((bench.take("n1"), bench.verdict(&run)), (None, Some(Verdict::Succeeded)));
    assert!(!bench.scheduler.stack("s").unwrap().has(&name("n1")));
}
