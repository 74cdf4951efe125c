//! Outputs that one stack shares with another.

use stoker_scheduler::records::Verdict;
use stoker_scheduler::{AccessScope, RunGoal};

use crate::bench::{deployment, revision};
use crate::model::Model;

fn database(value: &str, share: &str) -> String {
    format!(
        "groups: {{db: {{select: {{is: n1}}}}}}\nsteps: {{db: {{nodes: db, run: db}}}}\noutputs: {{url: {{value: {value}, share: {share}}}, own: x}}"
    )
}

fn app(select: &str, output: &str) -> String {
    format!(
        r#"groups: {{web: {{select: {select}, optional: true}}}}
steps: {{serve: {{nodes: web, run: serve, env: {{V: "{{{{ stacks.db.outputs.{output} }}}}"}}, rollout: {{batch: 1}}}}}}
outputs: {{site: {{value: x, share: {{}}}}}}"#
    )
}

const APP: &str = "{team: app}";

fn both() -> Model {
    let mut model = Model::new(1);
    for node in ["w1", "w2"] {
        model.enrol(node, &[("team", "app")]);
    }
    model.establish_as("db", &database("one", APP));
    model.establish(&app(APP, "url"));
    model
}

fn refusal(model: &mut Model, name: &str, stack: &str) -> String {
    model.start(deployment(name, &revision(stack), true), |_| {}).unwrap_err()
}

#[test]
fn a_changed_value_updates_its_reader_in_batches_and_a_withdrawn_one_is_kept() {
    let mut model = both();
    model.establish_as("db", &database("two", APP));
    model.crash();
    assert_eq!(model.live(10), ["w1 serve", "w2 serve"]);
    assert_eq!(
        (model.value("w2", "serve"), model.bench.history().last().unwrap().as_str()),
        (Some("two"), "shared_outputs succeeded")
    );

    model.establish_as("db", &database("three", "{team: other}"));
    model.enrol("w3", &[("team", "app")]);
    assert_eq!(model.live(10), ["w3 serve"]);
    assert_eq!(model.value("w3", "serve"), Some("two"));
    assert_eq!(model.notices("s"), ["db no longer shares its output url, so the last value is kept"]);
    assert!(refusal(&mut model, "s", &app(APP, "url")).starts_with("no stack db shares an output `url`"));
}

#[test]
fn only_a_shared_output_can_be_read_and_only_from_the_nodes_that_it_is_for() {
    let mut model = both();
    assert!(refusal(&mut model, "b", &app(APP, "own")).starts_with("no stack db shares an output `own`"));
    assert!(refusal(&mut model, "b", &app("{}", "url")).contains("whose groups have no label in common"));

    // No node has both labels, so the operator could not have deployed the value to one.
    model.enrol("x1", &[("owner", "x")]);
    let files = deployment("b", &revision(&app("{team: app, owner: x}", "url")), true);
    let confined = model.start(files, |request| request.access = AccessScope([("owner".into(), "x".into())].into()));
    assert!(confined.unwrap_err().starts_with("no stack db shares an output `url`"));
}

#[test]
fn a_cycle_is_refused_and_so_is_destroying_what_is_read() {
    let mut model = both();
    let reads_app = database("'{{ stacks.s.outputs.site }}'", APP);
    assert!(refusal(&mut model, "db", &reads_app).starts_with("db cannot read s, whose own outputs come from db"));

    let destroy = |model: &mut Model, name: &str| model.start(RunGoal::Destroy(name.parse().unwrap()), |_| {});
    assert!(destroy(&mut model, "db").unwrap_err().starts_with("the outputs of db are read by s"));
    for name in ["s", "db"] {
        let run = destroy(&mut model, name).unwrap();
        model.waves();
        assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
    }
}
