//! One disruption budget for each step, whichever stack's run takes it down.

use stoker_scheduler::STALL_LIMIT;
use stoker_scheduler::records::Verdict;

use super::model::Model;

fn quorum(script: &str) -> String {
    let step =
        format!("nodes: all, when: \"node.name < 'n4'\", run: {script}, services: [vote], rollout: {{batch: 1}}");
    format!("groups: {{all: {{select: {{}}}}}}\nsteps: {{vote: {{{step}}}}}")
}

fn kernel(name: &str) -> String {
    format!(
        "groups: {{all: {{select: {{}}}}}}\nsteps: {{{name}: {{nodes: all, reboot: true, rollout: {{batch: 100%}}}}}}"
    )
}

fn with_quorum(nodes: usize) -> Model {
    let mut model = Model::new(nodes);
    model.establish(&quorum("v1"));
    model
}

#[test]
fn a_reboot_of_all_nodes_takes_another_stacks_quorum_one_at_a_time() {
    let mut model = with_quorum(5);
    let run = model.bench.deploy_as("os", &kernel("kernel"));
    assert_eq!(model.running(), ["n1", "n4", "n5"]);
    let reason = "it takes down the step vote of the stack s, whose batch of 1 is full: n1 is being updated";
    assert_eq!(model.reasons(&run), [reason]);
    assert_eq!(model.waves(), ["n1 kernel, n4 kernel, n5 kernel", "n2 kernel", "n3 kernel"]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
}

#[test]
fn while_a_member_is_down_only_that_one_reboots() {
    let mut model = with_quorum(3);
    model.set_up("n2", "vote", false);
    let run = model.bench.deploy_as("os", &kernel("kernel"));
    assert_eq!(model.live(10), ["n2 kernel"]);
    assert!(model.reasons(&run)[0].ends_with("n2 is not healthy: its service is down"));

    // The run that waits must not keep the fix out.
    model.establish(&quorum("v2"));
    model.live(5);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
}

#[test]
fn runs_that_want_the_same_slot_take_turns_and_none_gives_up() {
    let mut model = with_quorum(3);
    let runs = [
        model.bench.deploy(&quorum("v2")),
        model.bench.deploy_as("a", &kernel("ka")),
        model.bench.deploy_as("b", &kernel("kb")),
    ];
    let before = model.done.len();
    assert_eq!(model.running(), ["n1"]);
    assert!(
        model.reasons(&runs[2])[0].ends_with("n1 is being updated by the step vote of the stack s"),
        "{:?}",
        model.reasons(&runs[2])
    );
    for _ in 0..9 {
        let running = model.running();
        assert_eq!(running.len(), 1);
        model.bench.pass(STALL_LIMIT);
        assert_eq!(model.running(), running);
        model.finish(&running[0]);
    }
    model.waves();
    for round in model.done[before..].chunks(3) {
        let mut steps: Vec<_> = round.iter().map(|job| &job[3..]).collect();
        steps.sort();
        assert_eq!(steps, ["ka", "kb", "vote"], "{:?}", model.done);
    }
    assert!(runs.iter().all(|run| model.bench.verdict(run) == Some(Verdict::Succeeded)));
}

#[test]
fn a_rollback_gets_its_slots_before_a_run_that_has_waited_longer() {
    let mut model = with_quorum(3);
    model.establish(&quorum("v2"));
    model.bench.deploy_as("a", &kernel("ka"));
    model.bench.deploy_as("b", &kernel("kb"));
    assert_eq!(model.running(), ["n1"]);
    let request = model.bench.request();
    let plan = Box::new(super::bench::plan_of(&super::bench::revision(&quorum("v1"))));
    model
        .bench
        .start_run(request, stoker_scheduler::RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan })
        .unwrap();
    assert_eq!(model.waves()[1..4], ["n1 vote", "n2 vote", "n3 vote"]);
}

#[test]
fn a_quorum_that_arrives_while_the_reboots_are_held_is_kept_too() {
    let mut model = Model::new(4);
    let stack = kernel("kernel").replace("batch: 100%", "batch: 100%, canary: 1");
    model.bench.deploy_as("os", &stack);
    assert_eq!(model.running(), ["n1"]);
    model.bench.deploy(&quorum("v1").replace("< 'n4'", "> 'n1'"));
    for node in ["n2", "n3", "n4"] {
        model.running();
        model.finish(node);
    }
    assert_eq!(model.live(5), ["n1 kernel", "n2 kernel", "n3 kernel", "n4 kernel"]);
}
