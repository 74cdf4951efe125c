//! Commands and rollbacks do not queue behind other work.

use crate::harness::{GATED, Lab};

fn other_stack(lab: &Lab, name: &str) {
    let step = format!("{{nodes: all, env: {{V: '{{{{ params.v }}}}'}}, run: 'echo {name}$V >>/order'}}");
    lab.file(
        &format!("{name}/stack.yaml"),
        format!("name: {name}\nparams: {{v: {{}}}}\ngroups: {{all: {{select: {{}}}}}}\nsteps: {{note: {step}}}"),
    );
}

#[test]
fn a_command_runs_beside_a_step_and_a_rollback_goes_ahead_of_what_waits() {
    let lab = Lab::new(1);
    ["shop", "blog"].iter().for_each(|name| other_stack(&lab, name));
    lab.run("deploy shop -p v=1").ok();
    lab.run("deploy shop -p v=2").ok();
    lab.stack(&format!("steps: {{{GATED}}}"));
    let slow = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.run("exec --all -- echo here").ok().says("n1 | here");

    let busy = "the node is busy with the step work of the stack app";
    let deploy = lab.start("deploy blog -p v=1");
    deploy.await_text(busy);
    let rollback = lab.start("rollback shop");
    rollback.await_text(busy);
    lab.sh(1, "touch /go");
    [slow, deploy, rollback].into_iter().for_each(|command| drop(command.wait().ok()));
    assert_eq!(lab.sh(1, "xargs </order"), "shop1 shop2 shop1 blog1\n");
}

#[test]
fn a_command_whose_time_is_up_is_never_run() {
    let lab = Lab::new(1);
    lab.sh(1, "systemctl kill --signal STOP stoker-agent");
    lab.run("exec --all --timeout 1s -- touch /late")
        .exits(1)
        .says("timed out after 1s, before the node could start it");
    lab.sh(1, "systemctl kill --signal CONT stoker-agent");
    lab.run("exec --all -- true").ok();
    assert!(!lab.holds(1, "test -e /late"));
}
