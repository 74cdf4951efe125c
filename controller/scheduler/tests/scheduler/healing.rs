//! Spares that take the places of lost members, and the limits on that.

use std::time::Duration;

use stoker_scheduler::Command;

use crate::bench;
use crate::bench::revision;
use crate::model::Model;
use crate::scaling::{WEB, quorum, site, web};

const THREE: &str = "count: 3, replace_after: 30s";

fn health(model: &Model, node: &str) -> (String, i64) {
    let condition = &model.bench.scheduler.stack("s").unwrap().conditions[node];
    (condition.health.to_string(), condition.since)
}

fn notices(model: &Model) -> String {
    model.notices("s").join("\n")
}

fn set_up(model: &mut Model, node: &str, up: bool) {
    model.node(node).steps.get_mut("serve").unwrap().up = up;
}

#[test]
fn a_spare_takes_a_lost_members_index_and_the_member_is_only_stopped_when_it_returns() {
    let mut model = web(4, THREE);
    model.bench.disconnect("w2");
    assert_eq!(model.live(29), [""; 0]);
    assert_eq!(health(&model, "w2"), ("offline".into(), 10_000));
    assert_eq!(model.live(1), ["w4 serve", "n1 balance"]);
    assert_eq!((model.members("web"), model.value("n1", "balance")), ("w1=0 w4=1 w3=2".into(), Some("w1 w4 w3")));
    assert_eq!(model.bench.events("member.replaced"), ["s: w4 replaces w2: it was offline for 30s"]);

    model.bench.crash();
    ["n1", "w1", "w2", "w3", "w4"].into_iter().for_each(|node| model.reconnect(node));
    assert_eq!(model.live(60), ["w2 stop serve"]);
    model.bench.disconnect("w3");
    assert_eq!(model.live(600), [""; 0]);
    assert_eq!(notices(&model), "w3 waits for a spare to take its place in the group web");

    model.reconnect("w3");
    model.bench.deploy(&site(THREE));
    assert_eq!(model.live(10), ["w2 remove serve"]);
    model.bench.disconnect("w3");
    assert_eq!(model.live(60), ["w2 serve", "n1 balance"]);
}

#[test]
fn an_unhealthy_member_is_replaced_unless_it_recovers_in_time() {
    let mut model = web(4, THREE);
    for up in [false, true, false] {
        set_up(&mut model, "w1", up);
        assert_eq!(model.live(25), [""; 0]);
    }
    assert_eq!(health(&model, "w1"), ("unhealthy".into(), 61_000));
    assert_eq!(model.live(10), ["w4 serve", "n1 balance"]);
    assert_eq!(model.bench.events("member.unhealthy"), ["s: w1 is unhealthy: serve: it is down"; 2]);
}

#[test]
fn without_replace_after_a_member_is_replaced_only_on_demand() {
    let mut model = web(3, "count: 2");
    model.bench.disconnect("w2");
    assert_eq!(model.live(1000), [""; 0]);
    let mut replace =
        |node: &str| model.bench.handle(Command::Replace { node: node.parse().unwrap(), access: Default::default() });
    assert!(replace("w3").is_err());
    assert_eq!(replace("w1").unwrap().lines, ["s: w3 takes the place of w1 in the group web"]);
    assert_eq!(model.live(5), ["w3 serve", "n1 balance", "w1 stop serve"]);

    model.bench.handle(Command::Replace { node: "w3".parse().unwrap(), access: Default::default() }).unwrap();
    model.bench.handle(Command::CancelReplacement { node: "w3".parse().unwrap(), access: Default::default() }).unwrap();
    model.enrol("w4", WEB);
    assert_eq!(model.live(60), [""; 0]);
}

#[test]
fn with_no_spare_that_is_said_once_and_the_next_node_to_enrol_fills_the_place() {
    let mut model = web(3, THREE);
    model.bench.disconnect("w1");
    assert_eq!(model.live(300), [""; 0]);
    assert_eq!(model.bench.events("group.needs_spare").len(), 1);
    model.enrol("w9", WEB);
    assert_eq!(model.live(10), ["w9 serve", "n1 balance"]);
    assert_eq!((model.members("web"), notices(&model)), ("w9=0 w2=1 w3=2".into(), String::new()));
}

#[test]
fn two_lost_members_are_replaced_one_after_the_other() {
    let mut model = web(7, "count: 5, replace_after: 30s");
    ["w1", "w2"].into_iter().for_each(|node| model.bench.disconnect(node));
    assert_eq!(model.live(60), ["w6 serve", "n1 balance", "w7 serve", "n1 balance"]);
}

#[test]
fn none_is_replaced_while_most_have_failed_and_each_gets_its_whole_time_afterwards() {
    let mut model = web(5, THREE);
    model.bench.disconnect("w1");
    set_up(&mut model, "w2", false);
    assert_eq!(model.live(600), [""; 0]);
    assert_eq!(
        model.bench.events("group.held"),
        ["s: more than half of the group web has failed, so no member is replaced"]
    );
    set_up(&mut model, "w2", true);
    assert_eq!(model.live(29), [""; 0]);
    assert_eq!(model.live(2), ["w4 serve", "n1 balance"]);
}

#[test]
fn the_time_that_the_controller_was_down_or_frozen_is_held_against_no_member() {
    for crashes in [true, false] {
        let mut model = web(4, THREE);
        model.bench.disconnect("w1");
        model.live(20);
        model.bench.move_clocks(Duration::from_secs(3600), 3_600_000);
        if crashes {
            model.bench.crash();
        }
        ["n1", "w2", "w3", "w4"].into_iter().for_each(|node| model.reconnect(node));
        assert_eq!(model.live(29), [""; 0]);
        assert_eq!(health(&model, "w1"), ("offline".into(), 10_000));
        assert_eq!(model.live(2), ["w4 serve", "n1 balance"]);
    }
}

#[test]
fn a_replacement_that_fails_uses_up_no_further_spare_until_an_operator_says_so() {
    let mut model = web(6, THREE);
    model.node("w4").broken = true;
    model.bench.disconnect("w1");
    model.live(2000);
    assert_eq!(model.members("web"), "w4=0 w2=1 w3=2");
    assert!(notices(&model).contains("run `controller node replace w4`"), "{}", notices(&model));
    model.bench.handle(Command::Replace { node: "w4".parse().unwrap(), access: Default::default() }).unwrap();
    assert_eq!(model.live(5), ["w5 serve", "n1 balance"]);
}

#[test]
fn a_spare_that_soon_turns_unhealthy_is_not_replaced_but_one_that_has_proved_itself_is() {
    for (healthy_for, membership) in [(60, "w4=0 w2=1 w3=2"), (700, "w5=0 w2=1 w3=2")] {
        let mut model = web(6, THREE);
        set_up(&mut model, "w1", false);
        model.live(healthy_for);
        set_up(&mut model, "w4", false);
        model.live(2000);
        assert_eq!(model.members("web"), membership);
    }
}

#[test]
fn a_quorums_spare_is_up_before_the_others_restart_one_at_a_time() {
    let mut model = Model::new(4);
    model.establish(&quorum(3));
    model.live(10);
    model.bench.disconnect("n1");
    assert_eq!(model.live(60), ["n4 q", "n2 q", "n3 q"]);
    assert_eq!(model.value("n2", "q"), Some("n4 n2 n3"));
}

#[test]
fn a_run_that_finds_a_step_unchanged_does_not_make_its_failing_check_pass() {
    let mut model = web(4, THREE);
    set_up(&mut model, "w1", false);
    model.live(1);
    // As with a `run` check, an inspection finds nothing wrong.
    set_up(&mut model, "w1", true);
    model.establish(&site(THREE));
    model.bench.pass(Duration::from_secs(1));
    assert_eq!(health(&model, "w1").0, "unhealthy");
}

#[test]
fn a_replaced_member_that_cannot_even_be_stopped_holds_up_nothing_and_is_tried_again() {
    let mut model = Model::new(4);
    model.establish(&quorum(3));
    model.node("n1").broken = true;
    model.bench.handle(Command::Replace { node: "n1".parse().unwrap(), access: Default::default() }).unwrap();
    assert_eq!(model.live(1), ["n1 stop q, n4 q", "n2 q", "n3 q"]);
    assert_eq!(model.live(30), ["n1 stop q"; 3]);
    assert!(model.bench.history().iter().all(|run| run.ends_with("succeeded")));
}

#[test]
fn a_spare_that_does_not_fit_is_no_reason_to_ask_for_another_again_and_again() {
    let mut model = Model::new(1);
    model.establish("groups: {g: {select: {}, count: 1, replace_after: 9s}}\nsteps: {a: {nodes: g, run: x, env: {V: '{{ node.labels.is }}'}}}");
    model.bench.disconnect("n1");
    model.enrol("n2", &[]);
    model.live(600);
    assert_eq!(model.bench.events("group.needs_spare").len(), 1);
}

#[test]
fn a_replaced_member_is_stopped_after_a_rollback_too_and_a_deploy_that_needs_it_takes_it() {
    let mut model = web(4, THREE);
    model.bench.disconnect("w1");
    model.live(40);
    model.bench.deploy(&site(THREE).replace("run: x, services: [balance]", "run: bad, services: [balance]"));
    model.live(10);
    model.reconnect("w1");
    assert_eq!(model.live(1), ["w1 stop serve"]);
    model.establish(&site("count: 4"));
    assert_eq!((model.live(60).len(), model.members("web")), (0, "w4=0 w2=1 w3=2 w1=3".into()));
}

#[test]
fn a_member_that_another_stack_reboots_is_not_replaced_however_long_that_takes() {
    let mut model = web(4, THREE);
    let request = model.bench.request();
    let revision =
        revision("groups: {g: {select: {role: web}, count: 1}}\nsteps: {k: {nodes: g, reboot: true, run: x}}");
    model.bench.start_run(request, bench::deployment("other", &revision, true)).unwrap();
    assert_eq!(model.running(), ["w1"]);
    model.bench.disconnect("w1");
    (0..200).for_each(|_| model.bench.pass(Duration::from_secs(1)));
    assert_eq!((health(&model, "w1").0, model.members("web")), ("offline".into(), "w1=0 w2=1 w3=2".into()));
}
