//! A template that overruns a limit fails its task, and harms neither the controller nor other runs.

use crate::harness::{Lab, kill, until};

const OVERFLOWS: &str = "{% set a = namespace() %}{% set a.x = a %}{% set b = namespace() %}{% set b.x = b %}{{ [a, b] | unique | length }}";

const FILLS_MEMORY: &str =
    "{% set n = namespace(x=[]) %}{% for _ in range(200) %}{% set n.x = [n.x, 'x' * 15000000] %}{% endfor %}";

const NEVER_ENDS: &str = "{% set n = namespace(x=[1], y=[1]) %}{% for _ in range(50) %}{% set n.x = [n.x, n.x] %}{% set n.y = [n.y, n.y] %}{% endfor %}{{ [n.x, n.y] | unique | length }}";

/// The template is on line 5, and only the first step's output leads into it. So the run is accepted.
fn after_an_output(template: &str) -> String {
    let content = format!("{{% if steps.first.outputs.x[0] == 'go' %}}{template}{{% endif %}}");
    format!(
        "steps:
  first: {{nodes: all, run: 'echo go >$STOKER_OUTPUTS/x', outputs: [x]}}
  second: {{nodes: all, files: {{/second: {{content: \"{content}\"}}}}}}"
    )
}

fn controllers_pid(lab: &Lab) -> String {
    lab.on_controller("systemctl show --value --property MainPID stoker-controller")
}

/// The process id of a worker that has used more than a second of processor time.
fn busy_worker(lab: &Lab) -> Option<String> {
    let processes = lab.on_controller("ps -e -o pid=,times=,args=");
    processes.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [pid, seconds, "controller", "render-worker"] if seconds != "0" => Some(pid.into()),
        _ => None,
    })
}

#[test]
fn a_template_that_overflows_the_stack_or_fills_the_memory_fails_only_its_task() {
    let lab = Lab::new(1);
    let pid = controllers_pid(&lab);
    for (template, cause) in [(OVERFLOWS, "is nested too deeply"), (FILLS_MEMORY, "takes more than 1024 MiB")] {
        lab.deploy(&after_an_output(template)).exits(1).says(&format!("stack.yaml:5: the template {cause}"));
    }
    // Here only the node's name leads into it, so the command line cannot find it, and the controller refuses the run.
    let for_n1 = after_an_output(OVERFLOWS).replace("steps.first.outputs.x[0] == 'go'", "node.name == 'n1'");
    lab.deploy(&for_n1).exits(2).says("stack.yaml:5: the template is nested too deeply");
    lab.run("plan .").exits(2).says("stack.yaml:5: the template is nested too deeply");
    assert_eq!(controllers_pid(&lab), pid);

    kill(&lab.cluster.controller, "stoker-controller");
    lab.deploy(&after_an_output("fine")).ok();
    assert_eq!(lab.sh(1, "cat /second"), "fine");
}

#[test]
fn an_endless_template_holds_up_no_other_call_even_after_a_restart_and_cancel_ends_it() {
    let lab = Lab::new(1);
    lab.stack(&after_an_output(NEVER_ENDS));
    lab.run("deploy . --detach").ok();
    let await_worker = || lab::command::until("a busy worker", || busy_worker(&lab)).unwrap();
    await_worker();
    kill(&lab.cluster.controller, "stoker-controller");
    let worker = await_worker();

    lab.run("nodes").ok().says("n1");
    lab.stack("steps: {a: {nodes: all, files: {/other: {content: '{{ node.name }}'}}}}");
    lab.run("deploy . --name other").ok();
    assert_eq!(busy_worker(&lab), Some(worker.clone()), "the other calls have waited for the render");

    lab.run("cancel app").ok();
    assert_eq!(lab.history("app"), ["deploy cancelled"]);
    until("the worker to end", || lab.cluster.controller.sh(&format!("test ! -e /proc/{worker}")).is_ok());
}
