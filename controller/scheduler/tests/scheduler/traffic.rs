//! The balancer follows the rollout.

use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Command, RunGoal, STALL_LIMIT};

use super::bench;
use super::model::Model;

const KERNEL: &str =
    "groups: {web: {select: {role: web}}}\nsteps: {kernel: {nodes: web, reboot: true, rollout: {batch: 100%}}}";

fn stack(script: &str, count: usize) -> String {
    format!(
        "groups: {{web: {{select: {{role: web}}, count: {count}}}, front: {{select: {{role: front}}}}}}
steps:
  api: {{nodes: web, run: {script}, services: [api], rollout: {{batch: 1}}}}
  proxy: {{nodes: front, needs: api, traffic: {{for: api, drain: drain, resume: resume}}}}"
    )
}

fn serving() -> Model {
    let mut model = Model::new(0);
    for node in ["n1", "n2", "n3"] {
        model.enrol(node, &[("role", "web")]);
    }
    model.enrol("lb", &[("role", "front")]);
    model.establish(&stack("v1", 3));
    model
}

fn drained(model: &Model) -> Vec<&str> {
    model.nodes["lb"].drained.iter().map(String::as_str).collect()
}

/// Each member in turn has an attempt, and is the only one out of traffic meanwhile.
fn assert_rolls_out_of_traffic(model: &mut Model) {
    for member in ["n1", "n2", "n3"] {
        assert_eq!(model.running(), [member]);
        assert_eq!(drained(model), [member]);
        model.finish(member);
    }
    model.waves();
    assert_eq!(drained(model), [""; 0]);
}

#[test]
fn each_member_is_out_of_traffic_for_its_update_and_back_before_the_next_goes() {
    let mut model = serving();
    let run = model.bench.deploy(&stack("v2", 3));
    for _ in 0..3 {
        ["n1", "n2", "n3"].iter().for_each(|member| while model.deliver(member) {});
    }
    assert!(model.reasons(&run).contains(&"the balancer lb is taking the node out of traffic".into()));
    assert!(model.nodes["n1"].running.is_none());
    assert_rolls_out_of_traffic(&mut model);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
}

#[test]
fn another_stacks_reboot_takes_the_members_out_too() {
    let mut model = serving();
    model.bench.deploy_as("os", KERNEL);
    assert_rolls_out_of_traffic(&mut model);
}

#[test]
fn a_member_stays_out_while_it_is_broken_and_comes_back_by_itself_when_it_is_healthy() {
    let mut model = serving();
    let request = model.bench.request();
    model.bench.start_run(request, bench::deployment("s", &bench::revision(&stack("bad", 3)), false)).unwrap();
    model.live(30);
    assert_eq!(drained(&model), ["n1"]);
    model.bench.crash();
    model.reconnect_all();
    model.set_up("n1", "api", true);
    model.live(3);
    assert_eq!(drained(&model), [""; 0]);
}

#[test]
fn a_cancel_puts_the_member_back_whenever_it_comes() {
    for deliveries in 0..30 {
        let mut model = serving();
        let run = model.bench.deploy(&stack("v2", 3));
        for node in ["n1", "n2", "n3", "lb"].into_iter().cycle().take(deliveries) {
            model.deliver(node);
        }
        model.bench.cancel(&run).unwrap();
        model.live(3);
        assert_eq!(drained(&model), [""; 0], "{deliveries}");
    }
}

#[test]
fn a_member_that_leaves_is_taken_out_first_and_is_put_back_if_it_returns() {
    let mut model = serving();
    model.bench.deploy(&stack("v1", 2));
    assert_eq!(model.running(), ["n3"]);
    assert_eq!(drained(&model), ["n3"]);
    model.live(10);
    assert_eq!(drained(&model), ["n3"]);
    model.establish(&stack("v1", 3));
    assert_eq!(drained(&model), [""; 0]);
}

#[test]
fn an_offline_balancer_holds_a_deploy_and_not_a_rollback() {
    let mut model = serving();
    model.establish(&stack("v2", 3));
    model.live(1);
    model.bench.disconnect("lb");
    let run = model.bench.deploy(&stack("v3", 3));
    assert_eq!(model.live(5), [""; 0]);
    assert!(model.reasons(&run).contains(&"the balancer lb is offline".into()));
    assert_eq!(model.waves_after(STALL_LIMIT), [""; 0]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));

    // Nor does it through another run that waits for it.
    model.bench.deploy_as("os", KERNEL);
    model.live(1);
    let request = model.bench.request();
    let plan = Box::new(bench::plan_of(&bench::revision(&stack("v1", 3))));
    model.bench.start_run(request, RunGoal::Rollback { stack: "s".parse().unwrap(), revision: 1, plan }).unwrap();
    assert_eq!(model.waves(), ["n1 api", "n2 api", "n3 api"]);
    assert_eq!(model.bench.history().last().unwrap(), "rollback succeeded");
}

#[test]
fn a_drain_that_fails_leaves_the_member_untouched_and_a_resume_that_fails_holds_the_rollout() {
    let mut model = serving();
    model.node("lb").failing_script = "drain";
    let run = model.bench.deploy(&stack("v2", 3));
    assert_eq!(model.live(3), [""; 0]);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Failed));

    model.node("lb").failing_script = "resume";
    let run = model.bench.deploy(&stack("v2", 3));
    assert_eq!(model.live(10), ["n1 api"]);
    let reason = "the batch of 1 is full: n1 is not back in the traffic of lb: `resume` failed: the script exited with status 1; \
        to correct the script, deploy that change alone";
    assert!(model.reasons(&run).contains(&reason.into()), "{:?}", model.reasons(&run));
    let shown = model.bench.scheduler.traffic_of(&bench::name("n1"), &"s".parse().unwrap());
    assert_eq!(shown.unwrap(), "out of the traffic of lb: `resume` failed: the script exited with status 1");
    model.node("lb").failing_script = "";
    assert_eq!(model.live(5), ["n2 api", "n3 api"]);
}

#[test]
fn no_script_runs_on_a_balancer_while_its_own_step_is_applied() {
    let mut model = serving();
    model.bench.deploy(&stack("v1", 3).replace("needs: api", "needs: api, run: reload"));
    assert_eq!(model.running(), ["lb"]);
    let run = model
        .bench
        .deploy_as("os", "groups: {web: {select: {role: web}}}\nsteps: {kernel: {nodes: web, reboot: true}}");
    assert_eq!((model.running(), drained(&model)), (vec!["lb".into()], vec![]));
    assert!(model.reasons(&run).contains(&"the balancer lb is being updated".into()));
    model.finish("lb");
    model.bench.pass(std::time::Duration::from_secs(1));
    assert_rolls_out_of_traffic(&mut model);
}

#[test]
fn a_member_that_is_replaced_is_taken_out_before_its_services_stop() {
    let mut model = serving();
    model.enrol("n4", &[("role", "web")]);
    model.bench.handle(Command::Replace { node: bench::name("n1"), access: Default::default() }).unwrap();
    assert_eq!(model.live(10), ["n4 api", "n1 stop api"]);
    assert_eq!(drained(&model), ["n1"]);
}

#[test]
fn a_run_outwaits_another_stacks_long_reboot_of_its_balancer() {
    let mut model = serving();
    let run = model.bench.deploy(&stack("v2", 3));
    assert_eq!(model.running(), ["n1"]);
    model.bench.deploy_as("os", &KERNEL.replace("role: web", "role: front"));
    assert_eq!(model.running(), ["lb", "n1"]);
    model.finish("n1");
    for _ in 0..3 {
        assert_eq!(model.running(), ["lb"]);
        model.bench.pass(STALL_LIMIT);
    }
    model.live(5);
    assert_eq!(model.bench.verdict(&run), Some(Verdict::Succeeded));
}

#[test]
fn a_broken_member_is_taken_out_again_after_a_reboot_that_its_balancer_forgets_it_in() {
    let mut model = serving();
    let request = model.bench.request();
    model.bench.start_run(request, bench::deployment("s", &bench::revision(&stack("bad", 3)), false)).unwrap();
    model.live(5);
    model.bench.deploy_as("os", &KERNEL.replace("role: web", "role: front"));
    assert_eq!(model.running(), ["lb"]);
    model.node("lb").drained.clear();
    model.live(5);
    assert_eq!(drained(&model), ["n1"]);
}

#[test]
fn a_member_stays_in_traffic_while_its_node_is_busy_and_the_others_go_first() {
    let mut model = serving();
    model
        .bench
        .deploy_as("jobs", "groups: {web: {select: {role: web}, count: 1}}\nsteps: {backup: {nodes: web, run: long}}");
    assert_eq!(model.running(), ["n1"]);
    let run = model.bench.deploy(&stack("v2", 3));
    for member in ["n2", "n3"] {
        assert_eq!((model.running(), drained(&model)), (vec!["n1".into(), member.into()], vec![member]));
        model.finish(member);
    }
    model.running();
    assert!(model.reasons(&run).contains(&"the node is busy with the step backup of the stack jobs".into()));
    assert_eq!(model.live(3), ["n1 backup", "n1 api"]);
}
