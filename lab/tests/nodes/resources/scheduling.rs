//! A service's `schedule`.

use super::{Contract, Revision, step};
use crate::harness::{Lab, until};

#[test]
fn a_job_meets_the_contract_and_runs_only_on_its_schedule() {
    let lab = Lab::new(1);
    let parts = |schedule: &str| format!("services: {{job: {{exec: [touch, /ran], schedule: '{schedule}'}}}}");
    Contract {
        probe: "systemctl is-active job.timer; systemctl show -p TimersCalendar job.timer | grep -o '=209.'",
        first: Revision { parts: &parts("2091-01-01"), state: "active =2091" },
        second: Revision { parts: &parts("2092-01-01"), state: "active =2092" },
        planned: "+OnCalendar=2092-01-01",
        tamper: "systemctl stop job.timer",
        drift: "job.timer is down",
        removed: "inactive",
    }
    .verify(&lab);
    assert!(!lab.holds(1, "test -e /ran"));

    lab.deploy(&step(&parts("every day"))).exits(1).says("every day");
    lab.deploy(&step(&parts("*:*:*"))).ok();
    lab.await_that(1, "test -e /ran");
}

#[test]
fn a_drain_waits_for_a_job_that_is_running() {
    let lab = Lab::new(1);
    lab.file("job", "until [ -e /go ]; do sleep 0.05; done; touch /done");
    lab.deploy(&step("files: {/job: {source: job}}, services: {job: {exec: [sh, /job], schedule: '2091-01-01'}}")).ok();
    lab.sh(1, "systemctl start --no-block job");
    let drain = lab.start("node drain n1");
    let is_waited_for_by = |operator: &str| {
        let run = lab.run("status app --json").json();
        let logs = lab.run(&format!("logs {}", run["run"].as_str().unwrap()));
        run["operator"] == operator && logs.stdout.contains("waiting for job.service to finish")
    };
    until("the drain to wait", || is_waited_for_by("admin"));
    lab.run("cancel app");
    drain.wait().exits(1);
    until("its retry to wait", || is_waited_for_by("stoker"));
    lab.sh(1, "touch /go");
    lab.run("status app --wait").ok();
    assert!(lab.holds(1, "test -e /done && ! systemctl is-active job.timer"));
}

#[test]
fn a_job_fails_its_step_only_by_a_run_that_began_after_a_change() {
    let lab = Lab::new(1);
    let deploy = |script: &str, schedule: &str| {
        let job =
            format!("{{exec: [sh, -c, '{script}'], schedule: '{schedule}', unit: {{Timer: {{AccuracySec: 1ms}}}}}}");
        lab.stack(&format!("steps: {{a: {{nodes: all, settle: 2s, services: {{job: {job}}}}}}}"));
        lab.start("deploy . --no-rollback")
    };
    // The old job fails once the new timer has started.
    deploy(
        "until systemctl show -p TimersCalendar job.timer | grep -q 2092; do sleep 0.1; done; sleep 0.5; false",
        "2091-01-01",
    )
    .wait()
    .ok();
    lab.sh(1, "systemctl start --no-block job");
    deploy("true", "2092-01-01").wait().ok();
    lab.await_that(1, "systemctl is-failed job");

    deploy("test ! -e /broken || ! touch /failed", "*:*:*").wait().ok();
    lab.run("node drain n1").ok();
    lab.sh(1, "touch /broken");
    lab.run("node resume n1").ok();
    lab.await_that(1, "test -e /failed");
    deploy("false", "*:*:*").wait().exits(1).says("job.service, which has failed");
}
