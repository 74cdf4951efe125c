//! `controller run`.

use std::sync::Arc;

use stoker_model::names::RunId;
use stoker_scheduler::records::Verdict;
use stoker_scheduler::{Deployment, RunGoal, RunRequest};

use crate::bench::{name, plan_of, revision};
use crate::maintenance::{drain, established, out_of_traffic};
use crate::model::Model;

fn run_as(model: &mut Model, job: &str, script: &str, ask: impl FnOnce(&mut RunRequest)) -> Result<RunId, String> {
    let revision = revision(&format!(
        "groups: {{web: {{select: {{role: web}}}}}}\nsteps: {{patch: {{nodes: web, run: {script}, rollout: {{batch: 100%}}}}}}"
    ));
    let plan = plan_of(&revision);
    let files = Deployment {
        stack: job.parse().unwrap(),
        revision: Arc::new(revision),
        digest: script.into(),
        plan,
        roll_back: true,
        first_generated: Vec::new(),
    };
    model.start(RunGoal::Job(Box::new(files)), ask)
}

#[test]
fn a_job_keeps_to_the_budgets_of_the_nodes_stacks_and_runs_anew_each_time() {
    let mut model = established(1);
    for _ in 0..2 {
        let run = run_as(&mut model, "patch", "go", |_| {}).unwrap();
        assert_eq!((model.running(), out_of_traffic(&model)), (vec!["w1".into(), "w4".into()], "w1".into()));
        model.crash();
        assert_eq!(model.live(10), ["w1 patch, w4 patch", "w2 patch", "w3 patch"]);
        assert_eq!((model.bench.verdict(&run), out_of_traffic(&model)), (Some(Verdict::Succeeded), String::new()));
        assert!(model.bench.scheduler.stack("patch").unwrap().is_gone());
    }
    assert!(run_as(&mut model, "s", "go", |_| {}).unwrap_err().starts_with("s is a deployed stack"));
}

#[test]
fn a_failed_job_is_not_rolled_back_and_a_missed_node_never_gets_it() {
    let mut model = established(1);
    model.bench.disconnect("w4");
    model.live(20);
    run_as(&mut model, "patch", "go", |request| request.skip_offline = true).unwrap();
    assert_eq!(model.live(10), ["w1 patch", "w2 patch", "w3 patch"]);
    run_as(&mut model, "patch", "bad", |request| request.skip_offline = true).unwrap();
    assert_eq!(model.live(10), ["w1 patch"]);
    model.reconnect("w4");
    model.enrol("w5", &[("role", "web")]);
    assert_eq!(model.live(600), [""; 0]);
    assert_eq!(model.bench.history()[1..], ["job succeeded", "job failed"]);
    let job = model.bench.scheduler.stack("patch").unwrap();
    assert!(job.keeps(1).is_err());
    assert!(job.revision_to_roll_back_to().unwrap_err().to_string().starts_with("patch is a job"));
}

#[test]
fn a_job_can_be_limited_to_a_drained_node_which_stays_out_of_traffic() {
    let mut model = established(1);
    drain(&mut model, "w2").unwrap();
    model.waves();
    let run = run_as(&mut model, "patch", "go", |request| request.limit.names = [name("w2")].into()).unwrap();
    assert_eq!(model.live(10), ["w2 patch"]);
    assert_eq!((model.bench.verdict(&run), out_of_traffic(&model)), (Some(Verdict::Succeeded), "w2".into()));
}
