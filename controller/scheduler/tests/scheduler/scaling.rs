//! Groups that grow and shrink.

use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Command, Refusal, Relabelling, RunRequest};

use crate::model::Model;

pub const WEB: &[(&str, &str)] = &[("role", "web")];

/// `n1` balances over the group `web`, which has these further keys.
pub fn site(keys: &str) -> String {
    format!(
        r#"
groups: {{web: {{select: {{role: web}}, {keys}}}, front: {{select: {{is: n1}}}}}}
steps:
  serve: {{nodes: web, run: x, services: [serve]}}
  balance: {{nodes: front, run: x, services: [balance], env: {{V: "{{{{ steps.serve.nodes | join(' ', attribute='name') }}}}"}}}}"#
    )
}

/// With `w1` and so on enrolled.
pub fn web(nodes: usize, keys: &str) -> Model {
    let mut model = Model::new(1);
    (1..=nodes).for_each(|number| _ = model.enrol(&format!("w{number}"), WEB));
    model.establish(&site(keys));
    assert_eq!(model.live(10), [""; 0]);
    model
}

/// Each member of `q` knows them all.
pub fn quorum(count: usize) -> String {
    let step = r#"{nodes: q, run: x, services: [q], env: {V: "{{ groups.q | join(' ', attribute='name') }}"}}"#;
    format!("groups: {{q: {{select: {{}}, count: {count}, grow: 1, replace_after: 30s}}}}\nsteps: {{q: {step}}}")
}

#[test]
fn a_burst_of_newcomers_makes_one_run_which_also_updates_what_lists_them() {
    let mut model = web(1, "");
    for node in ["w2", "w3", "w4"] {
        model.enrol(node, WEB);
        assert_eq!(model.live(1), [""; 0]);
    }
    assert_eq!(model.live(60), ["w2 serve, w3 serve, w4 serve", "n1 balance"]);
    assert_eq!(model.value("n1", "balance"), Some("w1 w2 w3 w4"));
    assert_eq!(model.bench.history(), ["deploy succeeded", "scale succeeded"]);
}

#[test]
fn a_trickle_of_newcomers_does_not_put_the_run_off_for_ever() {
    let mut model = web(1, "");
    for number in 2..42 {
        model.enrol(&format!("w{number}"), WEB);
        model.live(1);
    }
    assert_eq!(model.bench.history().len(), 3);
}

#[test]
fn a_newcomer_that_fails_holds_up_no_other_and_is_tried_again_ever_more_rarely() {
    let mut model = web(1, "");
    model.enrol("w2", WEB).broken = true;
    model.enrol("w3", WEB);
    assert_eq!(model.live(4), ["w2 serve, w3 serve", "n1 balance"]);
    assert_eq!(model.value("n1", "balance"), Some("w1 w3"));
    assert_eq!(model.live(200), ["w2 serve"; 5]);

    model.node("w2").broken = false;
    assert_eq!(model.live(600), ["w2 serve", "n1 balance"]);
    assert!(model.bench.history().iter().all(|run| !run.contains("rollback")));
}

#[test]
fn a_newcomer_for_which_a_step_cannot_be_rendered_is_left_out() {
    let mut model = Model::new(1);
    model.establish("groups: {all: {select: {}}}\nsteps: {a: {nodes: all, run: x, env: {V: '{{ node.labels.is }}'}}}");
    for (node, label) in [("n2", "is"), ("n3", "other"), ("n4", "is")] {
        model.enrol(node, &[(label, "x")]);
    }
    model.live(200);
    assert_eq!(model.members("all"), "n1=0 n2=1 n4=2");
    let refusals = model.bench.events("run.refused");
    assert!(refusals.len() == 1 && refusals[0].contains("(for the node n3)"), "{refusals:?}");
}

#[test]
fn an_offline_member_holds_up_no_newcomer_and_stays_listed() {
    let mut model = web(2, "");
    model.bench.disconnect("w1");
    model.enrol("w3", WEB);
    assert_eq!(model.live(5), ["w3 serve", "n1 balance"]);
    assert_eq!(model.value("n1", "balance"), Some("w1 w2 w3"));
}

#[test]
fn an_event_waits_for_the_run_and_an_automatic_run_gives_way_to_an_operator() {
    let mut model = web(1, "");
    let update = model.bench.deploy(&site("").replace("run: x", "run: y"));
    model.enrol("w2", WEB);
    (0..30).for_each(|_| model.bench.pass(std::time::Duration::from_secs(1)));
    assert_eq!(model.bench.take("w2"), None);
    model.waves();
    assert_eq!(model.bench.verdict(&update), Some(Verdict::Succeeded));

    (0..4).for_each(|_| model.bench.pass(std::time::Duration::from_secs(1)));
    assert_eq!(model.running(), ["w2"]);
    let request = model.bench.request();
    assert!(matches!(model.bench.try_deploy(request.clone(), &site("")), Err(Refusal::Soon(_))));
    assert_eq!(model.live(8), ["w2 serve"]);
    model.bench.try_deploy(request, &site("")).unwrap();
    model.live(60);
    assert_eq!(model.bench.history()[2..], ["scale failed", "deploy succeeded"]);
}

#[test]
fn a_cancelled_run_pauses_scaling_and_healing_until_the_next_deploy() {
    let mut model = web(2, "count: 2, replace_after: 10s");
    let run = model.bench.deploy(&site("count: 2, replace_after: 10s"));
    model.bench.cancel(&run).unwrap();
    model.enrol("w3", WEB);
    model.node("w1").steps.get_mut("serve").unwrap().up = false;
    assert_eq!(model.live(100), [""; 0]);
    assert!(model.bench.scheduler.stack("s").unwrap().is_paused());

    model.establish(&site("count: 2, replace_after: 10s"));
    assert_eq!((model.live(100), model.members("web")), (Vec::new(), "w1=0 w2=1".into()));
    assert!(!model.bench.scheduler.stack("s").unwrap().is_paused());
}

#[test]
fn the_member_that_is_picked_leaves_the_balancer_before_its_service_stops() {
    let mut model = web(3, "count: 3");
    let request = RunRequest { remove: vec!["w2".into()], ..model.bench.request() };
    model.bench.try_deploy(request, &site("count: 2")).unwrap();
    assert_eq!(model.live(60), ["n1 balance", "w2 remove serve"]);
    assert_eq!(model.members("web"), "w1=0 w3=2");

    for (given, cause) in [("n1", "no group with a `count` has that member"), ("192.0.2.1", "several members")] {
        let request = RunRequest { remove: vec![given.into()], ..model.bench.request() };
        assert!(model.bench.try_deploy(request, &site("count: 1")).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn a_quorum_grows_and_shrinks_by_one_member_in_each_run() {
    let mut model = Model::new(5);
    model.establish(&quorum(3));
    model.bench.deploy(&quorum(5));
    let grown = ["n4 q", "n1 q", "n2 q", "n3 q", "n5 q", "n1 q", "n2 q", "n3 q", "n4 q"];
    assert_eq!(model.live(20), grown);
    assert_eq!(model.bench.history()[1..], ["deploy succeeded", "scale succeeded"]);

    model.bench.deploy(&quorum(3));
    let shrunk = ["n1 q", "n2 q", "n3 q", "n4 q", "n5 remove q", "n1 q", "n2 q", "n3 q", "n4 remove q"];
    assert_eq!(model.live(20), shrunk);
}

#[test]
fn a_quorum_takes_no_further_step_while_one_has_not_been_taken_by_all() {
    let mut model = Model::new(5);
    model.establish(&quorum(3));
    model.node("n4").broken = true;
    model.bench.deploy(&quorum(5));
    model.live(1000);
    assert!(!model.done.contains(&"n5 q".into()) && model.value("n1", "q") == Some("n1 n2 n3"), "{:?}", model.done);
}

#[test]
fn new_labels_move_a_node_and_a_dry_run_only_says_so() {
    let mut model = web(2, "");
    let said = ["s: w1 leaves the group web, and these steps are removed from it: serve"];
    let effects = crate::bench::rehearsed(|rehearsals| {
        let set = [("role".into(), "none".into())].into();
        let change = Relabelling {
            node: "w1".parse().unwrap(),
            set,
            unset: Vec::new(),
            allow_removal: false,
            force: false,
            rehearsals,
        };
        model.bench.handle(Command::PreviewLabels(change))
    });
    assert_eq!(effects.unwrap().lines, said);
    assert_eq!(model.live(10), [""; 0]);
    assert_eq!(model.bench.label("w1", "role", "none", false).unwrap(), said);
    assert_eq!(model.live(10), ["n1 balance", "w1 remove serve"]);
}

#[test]
fn a_removed_node_is_taken_out_of_the_balancer_and_a_spare_fills_its_place() {
    let mut model = web(3, "count: 2");
    model.bench.handle(Command::RemoveNode("w1".parse().unwrap())).unwrap();
    assert_eq!(model.live(10), ["w3 serve", "n1 balance"]);
    assert_eq!(model.members("web"), "w3=0 w2=1");
}

#[test]
fn a_newcomer_that_keeps_failing_does_not_fail_a_rollback() {
    let mut model = web(1, "");
    model.enrol("w2", WEB).broken = true;
    model.live(4);
    model.bench.deploy(&site("").replace("run: x", "run: y"));
    model.waves();
    assert_eq!(model.bench.history()[1..], ["scale failed", "deploy failed", "automatic_rollback succeeded"]);
}

#[test]
fn a_quorum_agrees_that_a_removed_member_has_left_before_its_index_is_given_out() {
    let mut model = Model::new(4);
    model.establish(&quorum(3));
    model.bench.handle(Command::RemoveNode("n1".parse().unwrap())).unwrap();
    assert_eq!(model.live(20), ["n2 q", "n3 q", "n4 q", "n2 q", "n3 q"]);
}

#[test]
fn a_run_that_only_waited_for_nodes_does_not_make_a_newcomer_established() {
    let mut model = web(1, "");
    model.enrol("w2", WEB).broken = true;
    model.live(4);
    let waiting = model.bench.deploy(&site("count: 9"));
    model.bench.cancel(&waiting).unwrap();
    model.waves();
    assert_eq!(model.bench.verdict(&waiting), Some(Verdict::Cancelled));

    model.bench.deploy(&site("").replace("run: x", "run: y"));
    model.waves();
    assert_eq!(model.bench.history().last().unwrap(), "automatic_rollback succeeded");
}

#[test]
fn a_rollback_keeps_voters_that_are_newcomers_to_another_group() {
    let stack = |script: &str| {
        let groups = "groups: {q: {select: {}, count: 5, grow: 1}, web: {select: {role: web}}}";
        format!("{groups}\nsteps: {{q: {{nodes: q, run: x}}, serve: {{nodes: web, run: {script}, services: [serve]}}}}")
    };
    let mut model = Model::new(4);
    model.enrol("w1", WEB);
    model.establish(&stack("x"));
    let voters = model.members("q");
    for node in ["n1", "n2"] {
        model.node(node).broken = true;
        model.bench.label(node, "role", "web", false).unwrap();
    }
    model.live(4);
    model.bench.deploy(&stack("y"));
    model.waves();
    assert_eq!(model.bench.history()[1..], ["scale failed", "deploy failed", "automatic_rollback succeeded"]);
    assert_eq!(model.members("q"), voters);
}

fn take_inspections(model: &mut Model) -> Vec<String> {
    let nodes = model.nodes.iter_mut();
    nodes.flat_map(|(name, node)| node.inspected.drain(..).map(move |step| format!("{name} {step}"))).collect()
}

#[test]
fn for_a_newcomer_only_its_own_steps_and_those_that_render_anew_are_inspected() {
    let mut model = web(20, "");
    model.crash();
    model.live(10);
    take_inspections(&mut model);
    model.enrol("w21", WEB);
    assert_eq!(model.live(10), ["w21 serve", "n1 balance"]);
    assert_eq!(take_inspections(&mut model), ["n1 balance", "w21 serve"]);

    model.establish(&site(""));
    assert_eq!(take_inspections(&mut model).len(), 22, "an operator's deploy inspects everything");
}

#[test]
fn once_a_newcomer_has_changed_a_member_its_later_steps_are_inspected_too() {
    let mut model = Model::new(2);
    model.establish(
        "groups: {all: {select: {}}}
steps:
  before: {nodes: all, run: x}
  list: {nodes: all, run: x, env: {COUNT: '{{ groups.all | length }}'}}
  after: {nodes: all, needs: [list], run: x}",
    );
    take_inspections(&mut model);
    model.enrol("n3", &[]);
    model.live(10);
    assert_eq!(take_inspections(&mut model)[..4], ["n1 list", "n1 after", "n2 list", "n2 after"]);
}

#[test]
fn a_deploy_that_waits_for_nodes_counts_them_at_each_tick_and_starts_with_the_last() {
    let mut model = Model::new(1);
    let run = model.bench.deploy(&site("count: 4"));
    for node in ["w1", "w2"] {
        model.enrol(node, WEB);
    }
    model.live(1);
    assert_eq!(model.bench.status(&run).waits, ["the group web lacks 2 of its 4 nodes; enrol more with role=web"]);
    for node in ["w3", "w4"] {
        model.enrol(node, WEB);
    }
    assert_eq!(model.waves(), ["w1 serve, w2 serve, w3 serve, w4 serve", "n1 balance"]);
}

#[test]
fn labels_that_would_stop_all_automatic_runs_are_refused_and_such_a_stop_is_shown() {
    let mut model = Model::new(0);
    model.enrol("n1", &[("role", "db")]);
    model.establish("groups: {db: {select: {role: db}}}\nsteps: {a: {nodes: db, run: x}}\noutputs: {host: '{{ groups.db[0].address }}'}");
    let refusal = model.bench.label("n1", "role", "none", true).unwrap_err().to_string();
    assert!(refusal.contains("with these labels, s could not be rendered"), "{refusal}");

    let forced = crate::bench::rehearsed(|rehearsals| {
        let unset = vec!["role".into()];
        let change = Relabelling {
            node: "n1".parse().unwrap(),
            set: [].into(),
            unset,
            allow_removal: true,
            force: true,
            rehearsals,
        };
        model.bench.handle(Command::Label(change))
    });
    assert!(forced.unwrap().lines.concat().contains("until the stack can be rendered"));
    model.live(10);
    assert!(model.notices("s").concat().contains("no run can start for this"), "{:?}", model.notices("s"));

    model.bench.label("n1", "role", "db", false).unwrap();
    model.live(5);
    assert_eq!(model.notices("s"), [""; 0]);
}
