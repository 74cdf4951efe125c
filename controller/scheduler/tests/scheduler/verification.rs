//! A run succeeds only if everything is up at its end.

use std::time::Duration;

use stoker_scheduler::records::Verdict;
use stoker_scheduler::{OFFLINE_LIMIT, RunGoal, RunRequest};

use super::model::Model;

const ALL: &str = "groups: {all: {select: {}}}\nsteps:";

fn api_then(script: &str, keys: &str) -> String {
    format!("{ALL} {{api: {{nodes: all, services: [api], {keys}}}, later: {{nodes: all, run: {script}}}}}")
}

fn with_site(nodes: usize) -> Model {
    let mut model = Model::new(nodes);
    model.establish_as("blog", &format!("{ALL} {{site: {{nodes: all, services: [site]}}}}"));
    model.establish(&api_then("v1", ""));
    model
}

#[test]
fn a_later_step_that_stops_an_earlier_one_fails_the_run_and_is_rolled_back() {
    let mut model = Model::new(2);
    model.establish(&api_then("v1", ""));
    let run = model.bench.deploy(&api_then("stop api", ""));
    model.waves();
    let message =
        "the step api on n1, n2 is not healthy: its service is down; the run's last change on n1 was the step later";
    assert_eq!(model.bench.run(&run).message, message);
    assert_eq!(model.bench.history()[1..], ["deploy failed", "automatic_rollback succeeded"]);
}

#[test]
fn a_rollout_stops_at_the_first_node_where_it_breaks_another_step() {
    for victim in ["api", "site"] {
        let mut model = with_site(3);
        model.live(1);
        let run = model.bench.deploy(&api_then(&format!("stop {victim}, rollout: {{batch: 1}}"), ""));
        model.waves();
        assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));
        assert!(
            model.nodes["n2"].steps[victim].up && !model.done[9..].contains(&"n2 later".into()),
            "{:?}",
            model.done
        );
    }
}

#[test]
fn breaking_another_stack_fails_the_run_and_its_rollback_too_even_through_a_crash() {
    let mut model = with_site(1);
    let run = model.bench.deploy(&api_then("stop site", ""));
    model.running();
    model.bench.crash();
    model.reconnect_all();
    model.waves();
    assert!(model.bench.run(&run).message.starts_with("the step site of the stack blog on n1 is not healthy"));
    assert_eq!(model.bench.history()[2..], ["deploy failed", "automatic_rollback failed"]);

    let request = model.bench.request();
    model.bench.start_run(request, RunGoal::Destroy("s".parse().unwrap())).unwrap();
    model.waves();
    assert_eq!(model.bench.history()[4..], ["destroy failed"]);
}

#[test]
fn another_stack_that_was_down_before_does_not_count_although_no_report_said_so() {
    let mut model = with_site(1);
    model.set_up("n1", "site", false);
    model.establish(&api_then("v2", ""));
}

#[test]
fn max_failures_allows_for_a_node_that_is_down_at_the_end() {
    for (down, verdict) in [(&["n1"][..], Verdict::Succeeded), (&["n1", "n2"], Verdict::Failed)] {
        let mut model = Model::new(3);
        let run = model.bench.deploy(&api_then("v1", "rollout: {max_failures: 1}"));
        model.running().iter().for_each(|node| assert!(model.finish(node)));
        down.iter().for_each(|node| model.set_up(node, "api", false));
        model.waves();
        assert_eq!(model.bench.verdict(&run), Some(verdict));
        assert!(model.bench.run(&run).message.contains("the step api on n1"));
    }
}

#[test]
fn a_deploy_waits_for_a_node_that_goes_offline_before_it_has_answered() {
    for (returns, verdict) in [(true, Verdict::Succeeded), (false, Verdict::Failed)] {
        let mut model = Model::new(1);
        let run = model.bench.deploy(&format!("{ALL} {{api: {{nodes: all, services: [api]}}}}"));
        model.running();
        model.finish("n1");
        model.bench.disconnect("n1");
        model.live(3);
        assert_eq!(
            model.bench.status(&run).waits,
            ["the step api on n1 is not known to be healthy: the node is offline"]
        );
        if returns {
            model.reconnect("n1");
            model.waves();
        }
        model.waves_after(OFFLINE_LIMIT + Duration::from_secs(1));
        assert_eq!(model.bench.verdict(&run), Some(verdict));
    }
}

#[test]
fn a_member_that_was_down_already_does_not_fail_the_scaling() {
    let mut model = Model::new(2);
    model.establish(&api_then("v1", ""));
    model.set_up("n1", "api", false);
    model.enrol("n3", &[]);
    model.live(20);
    assert_eq!(model.bench.history(), ["deploy succeeded", "scale succeeded"]);
}

#[test]
fn nothing_is_removed_once_the_run_has_broken_something() {
    let mut model = Model::new(1);
    model.establish(&api_then("v1}, old: {nodes: all, run: x, undo: wipe", ""));
    let request = RunRequest { allow_removal: true, ..model.bench.request() };
    let run = model.bench.try_deploy(request, &api_then("stop api", "")).unwrap();
    model.waves();
    assert_eq!((model.bench.verdict(&run), model.undos()), (Some(Verdict::Failed), vec![]));
}

#[test]
fn the_run_ends_although_a_node_is_gone_with_an_attempt_whose_failure_is_allowed() {
    let mut model = Model::new(2);
    let run = model.bench.deploy(&api_then("v1, rollout: {max_failures: 1}", ""));
    model.running().iter().for_each(|node| assert!(model.finish(node)));
    model.running();
    model.bench.disconnect("n1");
    for _ in 0..3 {
        model.waves_after(OFFLINE_LIMIT);
    }
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));
}

#[test]
fn a_run_does_not_quote_a_stack_that_its_own_operators_may_not_see() {
    let mut model = with_site(1);
    let run = model.bench.deploy(&api_then("stop site", "").replace("select: {}", "select: {is: n1}"));
    model.waves();
    let message = &model.bench.run(&run).message;
    assert!(
        message.starts_with("the step site of the stack blog on n1 is not healthy (see `controller status blog`);"),
        "{message}"
    );
}
