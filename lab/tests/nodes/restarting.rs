//! `restart`, `deploy --rerun` and `exec --batch`.

use crate::harness::Lab;

const STEPS: &str = "
steps:
  api: {nodes: all, settle: 0s, run: 'echo ran >>/runs', services: {api: {exec: [sleep, infinity]}}}
  worker: {nodes: all, settle: 0s, services: {worker: {exec: [sleep, infinity]}}}";

#[test]
fn a_restart_a_rerun_and_a_command_in_batches_touch_only_what_they_name() {
    let lab = Lab::new(2);
    lab.deploy(STEPS).ok();
    let services = [(1, "api"), (2, "api"), (1, "worker"), (2, "worker")];
    let restarted_by = |command: &str| {
        let before = services.map(|(node, unit)| lab.main_pid(node, unit));
        lab.run(command).ok();
        let restarted = services.iter().zip(before).filter(|((node, unit), pid)| lab.main_pid(*node, unit) != *pid);
        Vec::from_iter(restarted.map(|((node, unit), _)| format!("{unit} on n{node}")))
    };
    let script_runs = || [1, 2].map(|node| lab.sh(node, "cat /runs").lines().count());

    assert_eq!(restarted_by("restart app --step api --node n2"), ["api on n2"]);
    assert_eq!(restarted_by("restart app").len(), services.len());
    assert_eq!(script_runs(), [1, 1]);

    assert_eq!(restarted_by("deploy . --rerun api"), ["api on n1", "api on n2"]);
    assert_eq!(restarted_by("deploy ."), [""; 0]);
    assert_eq!(script_runs(), [2, 2]);

    lab.run("exec --node n2 -- hostname").ok().says("n2 | n2").never_says("n1");
    lab.run("exec --all --batch 1 -- hostname").ok().says("n1 | n1\nn2 | n2");
    lab.run("exec --all --batch 1 -- false").exits(1).says("n2: not started");
}
