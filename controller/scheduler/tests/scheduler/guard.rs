//! What needs `--allow-removal`, by every route, and what does not.

use std::time::Duration;

use stoker_model::names::RunId;
use stoker_model::protocol::Hello;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Command, Refusal, RunGoal, RunRequest};

use crate::bench::{self, plan_of, revision};
use crate::model::Model;
use crate::scaling::WEB;

const NONE: [&str; 0] = [];

/// The group `web` has these further keys, and these steps.
fn web(keys: &str, steps: &str) -> String {
    format!("groups: {{web: {{select: {{role: web}}, {keys}}}}}\nsteps: {{{steps}}}")
}

const APP: &str = "app: {nodes: web, run: x, services: [app]}";

/// A step with data, and with these further keys.
fn data(keys: &str) -> String {
    format!("data: {{nodes: web, run: x, undo: wipe, services: [data], {keys}}}")
}

/// With `w1` and so on, which have the stack.
fn deployed(nodes: usize, stack: &str) -> Model {
    let mut model = Model::new(0);
    for number in 1..=nodes {
        model.enrol(&format!("w{number}"), WEB);
    }
    model.establish(stack);
    model
}

fn allowing(model: &mut Model) -> RunRequest {
    RunRequest { allow_removal: true, ..model.bench.request() }
}

fn removing(model: &mut Model, nodes: &[&str]) -> RunRequest {
    RunRequest { remove: nodes.iter().map(ToString::to_string).collect(), ..model.bench.request() }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    model: &mut Model,
    expected: &str,
    command: impl FnOnce(&mut Model) -> Result<T, Refusal>,
) {
    let before = model.bench.stored.len();
    let refusal = command(model).unwrap_err().to_string();
    assert!(refusal.contains(expected) && refusal.contains("--allow-removal"), "{refusal}");
    assert_eq!(model.bench.stored.len(), before, "the refused command has stored something");
    assert_eq!(model.waves(), NONE);
}

#[track_caller]
fn assert_deploy_refused(model: &mut Model, stack: &str, expected: &str) {
    let request = model.bench.request();
    assert_refused(model, expected, |model| model.bench.try_deploy(request, stack));
}

fn deploy_with_flag(model: &mut Model, stack: &str) -> RunId {
    let request = allowing(model);
    model.bench.try_deploy(request, stack).unwrap()
}

fn notices(model: &Model) -> String {
    model.notices("s").concat()
}

#[test]
fn a_condition_that_turns_false_runs_no_undo_and_drops_no_once_step_without_the_flag() {
    for (keys, expected) in [
        ("undo: wipe", "run the `undo` script of the step data on w1, w2"),
        ("once: true", "drop the step data, which has `once`, from w1, w2"),
    ] {
        let stack = |when: bool| web("", &format!("{APP}, data: {{nodes: web, run: x, when: {when}, {keys}}}"));
        let mut model = deployed(2, &stack(true));
        assert_deploy_refused(&mut model, &stack(false), expected);
        deploy_with_flag(&mut model, &stack(false));
        assert_eq!(model.waves().join(", "), "w1 remove data, w2 remove data");
    }
}

#[test]
fn a_deploy_that_selects_other_nodes_is_refused_even_while_its_group_lacks_nodes() {
    let staging = |keys: &str| web(keys, APP).replace("role: web", "role: staging");
    let mut model = deployed(2, &web("", APP));
    model.enrol("s1", &[("role", "staging")]);
    for keys in ["", "count: 1", "count: 3", "count: 1, grow: 1"] {
        assert_deploy_refused(&mut model, &staging(keys), "every member of the group web, and remove app from w1, w2");
    }
    deploy_with_flag(&mut model, &staging(""));
    assert_eq!(model.waves(), ["s1 app", "w1 remove app", "w2 remove app"]);
}

#[test]
fn members_that_stay_for_another_group_do_not_hide_that_their_group_moves() {
    let stack = |role: &str| {
        format!(
            "groups: {{web: {{select: {{role: {role}}}}}, all: {{select: {{}}}}}}\nsteps: {{{APP}, watch: {{nodes: all, run: x}}}}"
        )
    };
    let mut model = Model::new(0);
    model.enrol("w1", WEB);
    model.enrol("s1", &[("role", "staging")]);
    model.establish(&stack("web"));
    assert_deploy_refused(&mut model, &stack("staging"), "every member of the group web, and remove app from w1");
}

#[test]
fn a_stack_is_not_replaced_by_one_that_shares_no_step_with_it() {
    let mut model = deployed(1, &web("", APP));
    assert_deploy_refused(&mut model, &web("", "other: {nodes: web, run: x}"), "shares no step");
}

#[test]
fn a_rollback_to_a_revision_without_the_step_needs_the_flag() {
    let mut model = deployed(1, &web("", APP));
    model.establish(&web("", &format!("{APP}, {}", data(""))));
    let plan = plan_of(&revision(&web("", APP)));
    let roll_back = |model: &mut Model, request| {
        model.bench.start_run(
            request,
            RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan: Box::new(plan.clone()) },
        )
    };
    let request = model.bench.request();
    assert_refused(&mut model, "`undo` script of the step data on w1", |model| roll_back(model, request));
    let request = allowing(&mut model);
    roll_back(&mut model, request).unwrap();
    assert_eq!(model.waves(), ["w1 remove data"]);
}

#[test]
fn ordinary_changes_need_no_flag() {
    let toggled = |when: bool| format!("extra: {{nodes: web, run: x, when: {when}}}");
    let first = web("count: 3", &format!("{APP}, {}", toggled(true)));
    for (next, expected) in [
        (web("count: 3", APP), "w1 remove extra, w2 remove extra, w3 remove extra"),
        (first.replace("when: true", "when: false"), "w1 remove extra, w2 remove extra, w3 remove extra"),
        (first.replace("count: 3", "count: 2"), "w3 remove extra, w3 remove app"),
        (first.replace("web: {select", "front: {select").replace("nodes: web", "nodes: front"), ""),
        (first.replace("app: {", "serve: {was: app, ").replace("extra: {", "more: {was: extra, "), ""),
    ] {
        let mut model = deployed(3, &first);
        model.bench.deploy(&next);
        assert_eq!(model.waves().join(", "), expected, "{next}");
    }
}

#[test]
fn remove_exempts_only_the_nodes_that_it_names() {
    let mut model = deployed(3, &web("count: 3", &data("")));
    assert_deploy_refused(&mut model, &web("count: 2", &data("")), "step data on w3");
    let request = removing(&mut model, &["w1"]);
    assert_refused(&mut model, "step data on w3\n", |model| {
        model.bench.try_deploy(request, &web("count: 1", &data("")))
    });
    let request = removing(&mut model, &["w1"]);
    model.bench.try_deploy(request, &web("count: 2", &data(""))).unwrap();
    assert_eq!(model.waves(), ["w1 remove data"]);
}

#[test]
fn remove_exempts_a_node_for_that_command_only() {
    let stack = |count: usize| {
        format!(
            "groups: {{some: {{select: {{}}, count: {count}}}, web: {{select: {{role: web}}}}}}\nsteps: {{work: {{nodes: some, run: x}}, {}}}",
            data("")
        )
    };
    let mut model = deployed(2, &stack(2));
    let request = removing(&mut model, &["w1"]);
    model.bench.try_deploy(request, &stack(1)).unwrap();
    assert_eq!(model.waves(), ["w1 remove work"]);

    assert_refused(&mut model, "step data on w1", |model| model.bench.label("w1", "role", "wbe", false));
    model.enrol_again("w1", &[("role", "wbe")]);
    assert_eq!(model.live(10), ["w1 stop data"]);
}

#[test]
fn remove_exempts_a_once_step_whose_condition_turns_false_on_that_node() {
    let stack = |count: usize| {
        let seed = "seed: {nodes: web, run: x, once: true, when: \"node.name in groups.some | map(attribute='name')\"}";
        format!(
            "groups: {{some: {{select: {{}}, count: {count}}}, web: {{select: {{role: web}}}}}}\nsteps: {{{APP}, {seed}}}"
        )
    };
    let mut model = deployed(2, &stack(2));
    let request = removing(&mut model, &["w1"]);
    let run = model.bench.try_deploy(request, &stack(1)).unwrap();
    assert_eq!((model.waves(), model.bench.verdict(&run)), (vec!["w1 remove seed".into()], Some(Verdict::Succeeded)));
}

#[test]
fn one_command_covers_every_run_in_which_a_quorum_shrinks() {
    let quorum = |count: usize| web(&format!("count: {count}, grow: 1"), &data(""));
    for names_them in [false, true] {
        let mut model = deployed(5, &quorum(5));
        assert_deploy_refused(&mut model, &quorum(3), "step data on w4, w5");
        let request = if names_them { removing(&mut model, &["w4", "w5"]) } else { allowing(&mut model) };
        model.bench.try_deploy(request, &quorum(3)).unwrap();
        model.bench.crash();
        model.reconnect_all();
        let mut removals = model.live(60);
        removals.sort();
        assert_eq!(removals, ["w4 remove data", "w5 remove data"]);
        assert_eq!(model.bench.history()[1..], ["deploy succeeded", "scale succeeded"]);
    }
}

#[test]
fn a_label_that_would_run_an_undo_is_refused_and_with_the_flag_is_carried_out() {
    let by_condition = data("when: \"node.labels.keep | default('yes') == 'yes'\"");
    for (step, key) in [(data(""), "role"), (by_condition, "keep")] {
        let mut model = deployed(2, &web("", &format!("{APP}, {step}")));
        let undo = "run the `undo` script of the step data on w1";
        assert_refused(&mut model, undo, |model| model.bench.label("w1", key, "typo", false));
        assert_eq!(model.live(10), NONE);
        assert!(model.bench.label("w1", key, "typo", true).unwrap().concat().contains(undo));
        model.bench.crash();
        model.reconnect_all();
        assert_eq!(model.live(10)[0], "w1 remove data");
    }
}

#[test]
fn a_label_needs_the_flag_only_for_the_last_member_of_a_group_without_data() {
    let mut model = deployed(2, &web("", APP));
    model.bench.label("w1", "role", "other", false).unwrap();
    assert_eq!(model.live(10), ["w1 remove app"]);
    assert_refused(&mut model, "every member of the group web", |model| model.bench.label("w2", "role", "x", false));
}

#[test]
fn two_labels_in_quick_succession_cannot_empty_a_group() {
    let mut model = deployed(2, &web("", APP));
    model.bench.label("w1", "role", "other", false).unwrap();
    assert_refused(&mut model, "every member of the group web", |model| model.bench.label("w2", "role", "x", false));
}

#[test]
fn what_a_label_allowed_lapses_when_the_label_is_put_back() {
    let step = data("when: \"groups.web | length > 1\"");
    let mut model = deployed(2, &web("", &format!("{APP}, {step}")));
    assert_refused(&mut model, "step data on w1, w2", |model| model.bench.label("w1", "role", "typo", false));
    model.bench.label("w1", "role", "typo", true).unwrap();
    model.bench.label("w1", "role", "web", false).unwrap();
    assert_eq!(model.live(10), NONE);

    model.enrol_again("w1", &[("role", "typo")]);
    model.live(10);
    assert_eq!(model.undos(), NONE);
}

#[test]
fn a_node_that_enrols_again_with_other_labels_keeps_its_data_until_an_operator_decides() {
    let stack = web("", &format!("{}, {APP}", data("")));
    let mut model = deployed(2, &stack);
    model.enrol_again("w1", &[("role", "wbe")]);
    assert_eq!(model.live(60), ["w1 stop data", "w1 remove app"]);
    assert!(notices(&model).contains("waiting for an operator: data should leave w1"), "{}", notices(&model));

    model.bench.label("w1", "role", "web", false).unwrap();
    assert_eq!(model.live(60), ["w1 data", "w1 app"]);
    assert_eq!(notices(&model), "");

    model.enrol_again("w1", &[("role", "wbe")]);
    model.live(60);
    model.bench.crash();
    model.reconnect_all();
    assert_eq!(model.live(600), NONE);
    assert_deploy_refused(&mut model, &stack, "step data on w1");
    assert_eq!(model.undos(), NONE);
    deploy_with_flag(&mut model, &stack);
    assert_eq!((model.waves(), notices(&model)), (vec!["w1 remove data".into()], String::new()));
    assert_eq!(model.bench.events("member.unhealthy"), NONE);
}

#[test]
fn a_group_whose_members_all_enrol_again_is_stopped_and_kept() {
    let mut model = deployed(2, &web("", APP));
    model.enrol_again("w1", &[]);
    model.enrol_again("w2", &[]);
    assert_eq!(model.live(600).join(", "), "w1 stop app, w2 stop app");
}

#[test]
fn a_member_whose_step_is_kept_is_healthy_and_is_neither_replaced_nor_repaired() {
    let step = data("when: \"'bare' not in node.labels\"");
    let stack = format!("drift: repair\n{}", web("count: 2, replace_after: 30s", &format!("{step}, {APP}")));
    let mut model = deployed(3, &stack);
    model.enrol_again("w1", &[("role", "web"), ("bare", "yes")]);
    assert_eq!(model.live(600), ["w1 stop data"]);
    assert_eq!(model.bench.events("member.unhealthy"), NONE);

    model.bench.label("w2", "other", "label", false).unwrap();
    assert_eq!(model.live(60), NONE);
    model.enrol_again("w1", WEB);
    assert_eq!(model.live(60), ["w1 data"]);
}

#[test]
fn a_node_that_is_offline_when_it_leaves_is_stopped_when_it_returns() {
    let mut model = deployed(2, &web("", &data("")));
    model.enrol_again("w1", &[]);
    model.bench.disconnect("w1");
    assert_eq!(model.live(100), NONE);
    model.reconnect("w1");
    assert_eq!(model.live(600), ["w1 stop data"]);
}

#[test]
fn a_feed_that_turns_a_condition_false_stops_the_step_and_keeps_it() {
    let mut model = super::feeds::with_feed(0, stoker_plan::feed::Format::Data, Duration::ZERO);
    model.enrol("w1", WEB);
    super::feeds::fetch(&mut model, "want: data");
    model.establish(&web("", &format!("{APP}, {}", data("when: \"feeds.f.want == 'data'\""))));
    super::feeds::fetch(&mut model, "want: dtaa");
    assert_eq!(model.live(60), ["w1 stop data"]);
    super::feeds::fetch(&mut model, "want: data");
    assert_eq!(model.live(60), ["w1 data"]);
}

/// The step `data` is there if the step `ask` gives the output `want=yes`, which it takes from `value`.
fn by_output(value: &str) -> String {
    let ask = format!("ask: {{nodes: web, run: x, env: {{V: \"{value}\"}}, outputs: [v]}}");
    web("", &format!("{ask}, {}", data("when: \"steps.ask.outputs.v[0] == 'keep'\"")))
}

#[test]
fn a_condition_that_an_output_turns_false_fails_a_deploy_without_the_flag() {
    let mut model = deployed(1, &by_output("keep"));
    let run = model.bench.deploy(&by_output("typo"));
    assert_eq!(model.waves(), ["w1 ask", "w1 ask"]);
    let messages = String::from_iter(model.bench.tasks(&run).into_values().map(|task| task.report.message));
    assert!(messages.contains("`undo` script of the step data on w1; to go ahead, pass --allow-removal"), "{messages}");

    deploy_with_flag(&mut model, &by_output("typo"));
    assert_eq!(model.waves(), ["w1 ask", "w1 remove data"]);
}

#[test]
fn a_condition_that_an_output_turns_false_in_an_automatic_run_only_stops_the_step() {
    let mut model = deployed(1, &by_output("{{ node.labels.want | default('keep') }}"));
    model.bench.label("w1", "want", "typo", false).unwrap();
    assert_eq!(model.live(60), ["w1 ask", "w1 stop data"]);
    model.bench.label("w1", "want", "keep", false).unwrap();
    assert_eq!(model.live(60), ["w1 ask", "w1 data"]);
}

#[test]
fn an_automatic_rollback_undoes_only_what_its_own_run_first_ran() {
    let failing = web("", &format!("{APP}, {}, last: {{nodes: web, run: bad}}", data("")));
    let mut model = deployed(1, &web("", APP));
    model.bench.deploy(&failing);
    model.waves();
    assert_eq!(model.undos(), ["w1 data"]);

    let request = model.bench.request();
    let left = revision(&failing);
    model.bench.start_run(request, bench::deployment("s", &left, false)).unwrap();
    model.waves();
    model.bench.deploy(&failing);
    model.live(600);
    assert_eq!(model.bench.history().last().unwrap(), "automatic_rollback succeeded");
    assert_eq!(model.undos(), ["w1 data"]);
}

#[test]
fn the_flag_of_a_deploy_that_was_rolled_back_allows_nothing_later() {
    let mut model = deployed(2, &web("", &format!("{APP}, {}", data(""))));
    deploy_with_flag(&mut model, &web("", &APP.replace("run: x", "run: bad")));
    model.waves();
    model.enrol_again("w1", &[]);
    model.live(60);
    assert_eq!(model.undos(), NONE);
}

#[test]
fn a_replaced_member_is_undone_only_with_the_flag_or_by_its_name() {
    let stack = web("count: 2", &data(""));
    let mut model = deployed(3, &stack);
    model.bench.handle(Command::Replace { node: bench::name("w1"), access: Default::default() }).unwrap();
    assert_eq!(model.live(10), ["w3 data", "w1 stop data"]);
    assert_deploy_refused(&mut model, &stack, "step data on w1");
    let request = removing(&mut model, &["w1"]);
    model.bench.try_deploy(request, &stack).unwrap();
    assert_eq!(model.waves(), ["w1 remove data"]);
}

#[test]
fn a_deploy_that_is_refused_does_not_stop_a_healing_run() {
    let stack = web("count: 2", &format!("{}, {APP}", data("")));
    let mut model = deployed(3, &stack);
    model.bench.handle(Command::Replace { node: bench::name("w1"), access: Default::default() }).unwrap();
    model.bench.pass(Duration::from_secs(1));
    assert_eq!(model.running(), ["w3"]);

    let unrenderable = stack.replace("services: [app]", "env: {V: '{{ node.labels.missing }}'}");
    let clashing = stack.replace("services: [app]", "services: {data: {exec: [a]}}");
    for (refused, allow_removal) in [(web("count: 2", APP), false), (unrenderable, true), (clashing, true)] {
        let request = RunRequest { allow_removal, ..model.bench.request() };
        let refusal = model.bench.try_deploy(request, &refused).unwrap_err();
        assert!(!matches!(refusal, Refusal::Soon(_)), "{refused}");
    }
    model.waves();
    assert_eq!(model.bench.history(), ["deploy succeeded", "replace succeeded"]);
}

#[test]
fn a_removal_that_was_due_at_a_backup_needs_the_flag_again_on_a_node_that_has_had_a_later_run() {
    let with = web("", &format!("{APP}, {}", data("")));
    let without = web("", APP);
    let mut model = deployed(2, &with);
    model.bench.disconnect("w1");
    model.bench.pass(Duration::from_secs(60));
    let request = RunRequest { skip_offline: true, ..allowing(&mut model) };
    model.bench.try_deploy(request, &without).unwrap();
    assert_eq!(model.waves(), ["w2 remove data"]);
    let backup = model.bench.stored.len();

    model.reconnect("w1");
    assert_eq!(model.live(10), ["w1 remove data"]);
    model.establish(&with);
    model.bench.stored.truncate(backup);
    model.bench.crash();
    let hello = Hello { facts: bench::facts(), generations: model.node("w1").generations.clone(), ..Hello::default() };
    model.bench.say_hello("w1", hello).unwrap();
    assert_eq!(model.live(60), NONE);
    assert_deploy_refused(&mut model, &without, "step data on w1");
}
