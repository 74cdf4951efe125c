//! What a pipeline uses: a planner's plan, Markdown, SOPS files and `render`.

use crate::harness::Lab;

const STACK: &str = "params: {password: {secret: true, pattern: '[a-z-]+'}, port: {default: 80}}
steps:
  keys: {nodes: all, run: 'echo made-on-the-node >$STOKER_OUTPUTS/key', outputs: {key: {secret: true}}}
  after: {nodes: all, needs: [keys], run: 'true'}
  site:
    nodes: all
    files:
      /etc/site/settings: {content: 'port {{ params.port }} on {{ node.name }}, and private words'}
      /etc/site/password: {content: '{{ params.password }}'}";

#[test]
fn a_planner_learns_what_would_change_and_neither_runs_a_script_nor_sees_a_secret_or_content() {
    let lab = Lab::new(1);
    lab.stack(STACK);
    lab.run("deploy . -p password=open-sesame").ok();
    lab.add_operator("planner", "--role planner");
    lab.run_as("planner", "plan . --reuse-params --exit-code").ok().says("app: no changes");
    lab.run_as("planner", "deploy . --reuse-params").exits(1).says("planner is a planner");
    lab.run_as("planner", "outputs app --reveal").exits(1);

    lab.file("payload", "a source file");
    lab.stack(&format!(
        "{STACK}
      /etc/shadow: {{source: payload, validate: [touch, /ran, '%s']}}
    run: touch /ran
    unless: touch /ran
  guessed-password: {{nodes: all, when: \"params.password[:4] == 'open'\", run: 'true'}}
  guessed-key: {{nodes: all, when: \"steps.keys.outputs.key[0][:4] == 'made'\", run: 'true'}}"
    ));
    let plan = |operator, options| lab.run_as(operator, &format!("plan . --reuse-params -p port=81 {options}")).ok();
    plan("planner", "--format markdown")
        .says("#### `site` on `n1`")
        .says("- `change /etc/site/settings`")
        .says("- `add /etc/shadow`")
        .never_says("/etc/site/password")
        .never_says("guessed")
        .never_says("private words")
        .never_says("root:");
    assert!(lab.holds(1, "test ! -e /ran"));

    lab.stack(&STACK.replace("made-on-the-node", "another"));
    plan("planner", "--format text").says("after on n1:\n  run the script: a step that it needs changes");

    lab.add_operator("deployer", "--role deployer");
    lab.stack(STACK);
    plan("deployer", "--format markdown").says("```diff\n").says("+port 81 on n1");
}

#[test]
fn a_sops_file_is_read_through_sops_and_render_writes_what_a_deploy_puts_on_the_node() {
    let lab = Lab::new(2);
    lab.stack(STACK);
    lab.file("clear.yaml", "password: open-sesame\nport: 8080\n");
    lab.shell("age-keygen -o key; sops --encrypt --age $(age-keygen -y key) clear.yaml >secrets.yaml").ok();
    let with_key = |command: &str| lab.shell(&format!("SOPS_AGE_KEY_FILE=key controller {command} -f secrets.yaml"));

    lab.shell("controller deploy . -f secrets.yaml").exits(2).says("secrets.yaml: `sops` cannot decrypt it");
    lab.shell("PATH=/none $(command -v controller) deploy . -f secrets.yaml").exits(2).says("there is no `sops`");
    lab.shell("cat secrets.yaml | SOPS_AGE_KEY_FILE=key controller check . -f /dev/stdin").ok();
    lab.shell("head -n 2 secrets.yaml >part.yaml; controller check . -f part.yaml").exits(2).says("SOPS has encrypted");
    with_key("deploy .").ok().never_says("sesame");
    assert_eq!(lab.sh(2, "cat /etc/site/password"), "open-sesame");

    with_key("render . --node n2 --out out").ok().says("Wrote 2 files");
    let on_node = lab.sh(2, "cd /etc/site; stat -c %a *; cat *");
    assert_eq!(lab.shell("cd out/etc/site; stat -c %a *; cat *").ok().stdout, on_node);
    with_key("--config none render . --out out").ok();
    assert_eq!(
        lab.shell("ls out; cat out/all/etc/site/settings").ok().stdout,
        "all\nport 8080 on all-0, and private words"
    );
    with_key("render . --out .").exits(2).says("files that `render` did not write");
    with_key("render . --node n3 --out out").exits(2).says("no node n3");
}

#[test]
fn actionlint_accepts_the_workflow_of_the_ci_guide() {
    let guide = include_str!("../../../docs/guides/ci.md");
    let (_, from_workflow) = guide.split_once("title=\".github/workflows/deploy.yml\"\n").unwrap();
    let (workflow, _) = from_workflow.split_once("\n```\n").unwrap();
    let file = tempfile::NamedTempFile::with_suffix(".yml").unwrap();
    std::fs::write(&file, workflow).unwrap();
    let actionlint = lab::conda::CLIENTS.prefix().join("bin/actionlint");
    assert_eq!(lab::command::output(std::process::Command::new(actionlint).arg(file.path())).unwrap(), "");
}
