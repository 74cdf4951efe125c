//! `init` and `schema`.

use crate::harness::{Lab, example};

#[test]
fn the_stack_of_init_deploys_as_it_is_and_is_never_written_over() {
    let lab = Lab::labelled(&["role=hello"]);
    lab.run("init").ok();
    lab.run("deploy . -p greeting=Hi").ok().says(r#"greeters = ["n1"]"#);
    lab.await_that(1, "journalctl --unit hello | grep 'Hi from n1'");
    lab.file("stack.yaml", "mine");
    lab.run("init").exits(2).says("is there already");
    assert_eq!(std::fs::read_to_string(lab.folder().join("stack.yaml")).unwrap(), "mine");
}

#[test]
fn a_validator_accepts_every_example_and_module_by_the_schema_and_finds_mistakes() {
    let lab = Lab::unenrolled(0);
    lab.shell("controller init; controller schema --module >module.json; check-jsonschema --check-metaschema *.json")
        .ok();
    let stacks = example("*/stack.yaml");
    let modules = example("../controller/modules/*/module.yaml");
    lab.shell(&format!("check-jsonschema --schemafile stack.schema.json stack.yaml {stacks}; check-jsonschema --schemafile module.json {modules}")).ok();
    let mistakes = [
        "servces: [a]",
        "files: {/a: {contents: a}}",
        "services: {a: {state: up}}",
        "once: maybe",
        "timeout: 30",
        "use: zookeper",
    ];
    for (number, mistake) in mistakes.iter().enumerate() {
        lab.file(
            &format!("wrong{number}.yaml"),
            format!("groups: {{g: {{select: {{}}}}}}\nsteps: {{s: {{nodes: g, {mistake}}}}}"),
        );
    }
    let found = lab.shell("check-jsonschema --schemafile stack.schema.json wrong*.yaml").exits(1);
    (0..mistakes.len()).fold(found, |found, number| found.says(&format!("wrong{number}.yaml::$.steps.s")));
}
