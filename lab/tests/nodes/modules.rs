//! A user's own module.

use crate::harness::Lab;

const MODULE: &str = r#"
description: Greets
params:
  greeting: {description: What it says}
  names: {type: hosts, default: "{{ peers }}"}
  token: {secret: true, default: null}
files:
  /etc/greeting: {template: parts/greeting.j2}
  /etc/token: {content: "{{ params.token }}", when: params.token}
script: note.sh
check: {run: "false", timeout: 1s}
outputs:
  count: "{{ params.names | length }}"
  host:
"#;

#[test]
fn a_module_has_its_own_parameters_files_and_outputs_and_a_revision_keeps_it() {
    let lab = Lab::new(2);
    lab.file("modules/greet/module.yaml", MODULE);
    lab.file("modules/greet/parts/greeting.j2", "{{ params.greeting }} {% include './names.j2' %}");
    lab.file("modules/greet/parts/names.j2", "{{ params.names | join(',', attribute='name') }}");
    lab.file("modules/greet/note.sh", "hostname >$STOKER_OUTPUTS/host");
    let stack = |keys: &str| {
        format!(
            "params: {{greeting: {{default: outer}}}}\nsteps:\n  hi: {{nodes: all, use: ./modules/greet, {keys}}}\n\
             outputs: {{all: \"{{{{ steps.hi.outputs.count + steps.hi.outputs.host }}}}\"}}"
        )
    };
    lab.run("modules ./modules/greet").ok().says("greeting (string, required)\n    What it says");
    lab.deploy(&stack("with: {greting: x}"))
        .exits(2)
        .says("stack.yaml:5: in the module ./modules/greet, there is no parameter `greting`");
    lab.deploy(&stack("with: {greeting: x}, run: mine")).exits(2).says("`run` comes from the module");
    lab.deploy(&stack("with: {greeting: NO}")).exits(1).says("the check did not pass");
    lab.deploy(&stack("with: {greeting: '{{ params.greeting }}', token: hunter2}, check: {run: 'true'}"))
        .ok()
        .says(r#"all = [2,2,"n1","n2"]"#);
    assert_eq!(lab.sh(1, "cat /etc/greeting; stat -c ' %a' /etc/token"), "outer n1,n2 600\n");
    lab.run("exec --all -- cat /etc/token").ok().never_says("hunter2");

    lab.file("modules/greet/parts/names.j2", "everybody");
    lab.run("deploy .").ok();
    lab.run("rollback app").ok();
    assert_eq!(lab.sh(1, "cat /etc/greeting"), "outer n1,n2");
}
