//! Tests of `stages`, `once_per`, shared outputs and `generate`.

use serde_json::json;
use stoker_model::names::show_labels;

use super::tests::{applied, bundle, content, member};
use super::*;
use crate::input::Given;

const HEAD: &str = "name: s\ngroups: {all: {select: {role: web}}}\n";
const STEPS: &str = "steps: {a: {nodes: all, run: x}}";

fn compile_stage(rest: &str, stage: &str, options: &[(&str, &str)]) -> Result<(Compiled, Arc<dyn Recipe>), Problem> {
    let mut given = Given::default();
    options.iter().for_each(|(name, text)| given.add_option(name, text));
    let sources = Arc::new(bundle(&format!("{HEAD}{rest}")));
    compile(Input { stage, ..Input::new("stack.yaml", sources, &given, Missing::Refuse) })
}

#[track_caller]
fn assert_refused(rest: &str, stage: &str, expected: &str) {
    let message = compile_stage(rest, stage, &[]).map(drop).unwrap_err().message;
    assert!(message.contains(expected), "{rest}: {message}");
}

fn context() -> RenderContext {
    RenderContext { members: vec![vec![member(0)]], ids: vec!["a".into()], ..RenderContext::default() }
}

const STAGED: &str = "
stages: {prod: {select: {env: prod}, params: {size: large}}, staging: {}}
params: {size: {default: small}}
steps: {a: {nodes: all, files: {/size: {content: '{{ params.size }}'}}}}";

#[test]
fn a_stage_names_the_stack_narrows_its_groups_and_replaces_defaults() {
    let describe = |stage, options| {
        let (compiled, recipe) = compile_stage(STAGED, stage, options).unwrap();
        let step = applied(recipe.bind(&context()).step(0, &member(0)).unwrap());
        format!("{} {} {}", compiled.name, show_labels(&compiled.plan.groups[0].select), content(&step.files[0]))
    };
    assert_eq!(describe("prod", &[]), "s-prod env=prod,role=web large");
    assert_eq!(describe("prod", &[("size", "given")]), "s-prod env=prod,role=web given");
    assert_eq!(describe("staging", &[]), "s-staging role=web small");
}

#[test]
fn a_missing_or_mistaken_stage_is_refused() {
    assert_refused(STAGED, "", "pass --stage with one of: prod, staging");
    assert_refused(STAGED, "prd", "did you mean `prod`?");
    assert_refused(STEPS, "prod", "the stack has no `stages`");
    assert_refused(&STAGED.replace("env: prod", "role: db"), "prod", "the stage prod selects role=db");
    // A mistake in one stage shows while another is deployed.
    assert_refused(&STAGED.replace("size: large", "sise: large"), "staging", "did you mean `size`?");
}

fn migration(keys: &str) -> String {
    let params = "params: {version: {default: v1}, key: {secret: true, default: sesame}}";
    format!("{params}\nsteps: {{a: {{nodes: all, run: x, {keys}}}}}")
}

#[test]
fn once_per_takes_its_value_from_parameters_that_are_not_secret() {
    let stack = migration("once_per: '{{ params.version }}'");
    let (compiled, _) = compile_stage(&stack, "", &[("version", "v2")]).unwrap();
    assert_eq!(compiled.plan.steps[0].once_per.as_deref(), Some("v2"));

    assert_refused(&migration("once_per: '{{ node.name }}'"), "", "can read only `params`");
    assert_refused(&migration("once_per: '{{ params.key }}'"), "", "cannot hold a secret");
    assert_refused(&migration("once_per: x, services: [a]"), "", "cannot go with `once_per`");
}

#[test]
fn only_an_output_with_exactly_value_and_share_is_shared_and_a_near_miss_is_a_warning() {
    let stack = format!(
        "{STEPS}
outputs:
  shared: {{value: 1, share: {{team: app}}}}
  map: {{value: 1, unit: s}}
  mistyped: {{value: 1, shared: {{}}}}"
    );
    let (compiled, recipe) = compile_stage(&stack, "", &[]).unwrap();
    let outputs = recipe.bind(&context()).outputs().unwrap();
    let shares = Vec::from_iter(outputs.iter().map(|output| output.share.as_ref().map(show_labels)));
    assert_eq!(shares, [Some("team=app".into()), None, None]);
    assert_eq!(outputs[1].value, json!({"value": 1, "unit": "s"}));
    let [warning] = &compiled.warnings[..] else { panic!("{:?}", compiled.warnings) };
    assert!(warning.to_string().starts_with("stack.yaml:7: this output is a map"), "{warning}");
}

fn reader(expression: &str) -> String {
    let value = format!("\"{{{{ {expression} }}}}\"");
    format!(
        "params: {{database: {{default: db-prod}}}}
steps: {{a: {{nodes: all, files: {{/url: {{content: {value}}}}}}}}}
outputs: {{copy: {value}}}"
    )
}

#[test]
fn a_secret_that_is_read_from_another_stack_stays_secret() {
    let (compiled, recipe) = compile_stage(&reader("stacks[params.database].outputs.url"), "", &[]).unwrap();
    let provider: StackName = "db-prod".parse().unwrap();
    assert_eq!(compiled.plan.stacks, [(provider.clone(), ["url".into()].into())].into());

    let url =
        StackOutput { name: "url".into(), value: json!("sesame"), secret: true, from_scripts: false, share: None };
    let shared = [(provider, [("url".into(), url)].into())].into();
    let render = recipe.bind(&RenderContext { shared, ..context() });
    let rendered = render.step(0, &member(0)).unwrap();
    assert!(!rendered.secrets.is_empty());
    assert_eq!(content(&applied(rendered).files[0]), "sesame");
    assert!(render.outputs().unwrap()[0].secret);
}

#[test]
fn what_a_stack_reads_from_another_must_be_known_before_it_is_rendered() {
    assert_refused(&reader("stacks.db.outputs"), "", "name the stack and the output");
    assert_refused(&reader("stacks[node.name].outputs.url"), "", "can read only `params`");
}

#[test]
fn a_generated_parameter_is_a_secret_string_that_needs_no_value() {
    let stack = |declaration: &str| format!("params: {{key: {declaration}}}\n{STEPS}");
    let length = |declaration| {
        compile_stage(&stack(declaration), "", &[]).unwrap();
        declared_params(&bundle(&format!("{HEAD}{}", stack(declaration)))).unwrap()["key"].generated_length
    };
    assert_eq!(length("{secret: true, generate: true}"), Some(32));
    assert_eq!(length("{secret: true, generate: {length: 40}}"), Some(40));

    assert_refused(&stack("{generate: true}"), "", "needs `secret: true`");
    assert_refused(&stack("{secret: true, generate: {length: 8}}"), "", "from 16 to 1024");
    assert_refused(&stack("{secret: true, generate: true, default: x}"), "", "cannot go with `generate`");
    assert_refused(&stack("{type: list, items: {secret: true, generate: true}}"), "", "a stack's own parameters");
    let staged = format!("stages: {{prod: {{params: {{key: x}}}}}}\n{}", stack("{secret: true, generate: true}"));
    assert_refused(&staged, "prod", "each stage gets a value of its own");
}
