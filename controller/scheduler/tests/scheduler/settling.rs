//! Later steps go on while an earlier one settles.

use stoker_model::names::RunId;
use stoker_model::protocol::{AttemptId, Finding, FromNode, Outcome, ToNode};
use stoker_scheduler::records::Verdict;

use super::bench::Bench;

/// The step `a` is settling, and `b` has these keys.
fn settling(keys: &str) -> (Bench, RunId, AttemptId) {
    let mut bench = Bench::new(&["n1"]);
    let run = bench.deploy(&format!(
        "groups: {{all: {{select: {{}}}}}}\nsteps: {{a: {{nodes: all, services: [a]}}, b: {{nodes: all, {keys}}}}}"
    ));
    let a = bench.start("n1");
    assert_eq!(bench.take("n1"), None);
    bench.say("n1", FromNode::Settling(a.clone()));
    (bench, run, a)
}

#[test]
fn a_step_that_only_starts_a_service_goes_on_and_the_failure_of_the_first_still_fails_the_run() {
    let (mut bench, run, a) = settling("services: [b]");
    bench.work("n1", Outcome::Changed);
    assert_eq!(bench.verdict(&run), None);
    bench.finish("n1", a, Outcome::Failed);
    assert_eq!(
        (bench.verdict(&run), bench.run(&run).message.as_str()),
        (Some(Verdict::Failed), "the step a failed on n1")
    );
}

#[test]
fn a_step_waits_that_needs_it_runs_a_script_disrupts_or_shares_its_unit() {
    assert_eq!(settling("services: [b], needs: a").0.take("n1"), None);
    let cases = [
        ("run: x", Finding { runs_script: true, ..Finding::default() }),
        ("services: [b]", Finding { disrupts: true, ..Finding::default() }),
        ("services: [a]", Finding::default()),
        ("services: [b], confirm: 1m", Finding::default()),
    ];
    for (keys, finding) in cases {
        let (mut bench, _, a) = settling(keys);
        let Some(ToNode::Inspect(b, _)) = bench.take("n1") else { panic!("{keys}") };
        bench.say("n1", FromNode::Finding(b, finding));
        assert_eq!(bench.take("n1"), None, "{keys}");
        bench.finish("n1", a, Outcome::Changed);
        assert_eq!(bench.start("n1").step, 1);
    }
}

#[test]
fn both_attempts_carry_on_after_a_crash_and_both_are_cancelled() {
    let (mut bench, run, a) = settling("services: [b]");
    let b = bench.start("n1");
    bench.crash();
    bench.connect("n1", vec![a.clone(), b.clone()]);
    let sent: Vec<_> = std::iter::from_fn(|| bench.take("n1")).collect();
    let [ToNode::Start(first, first_job), ToNode::Start(second, second_job)] = &sent[..] else { panic!("{sent:?}") };
    assert_eq!(
        (first, first_job.turn.overlaps_settling, second, second_job.turn.overlaps_settling),
        (&a, false, &b, true)
    );
    bench.cancel(&run).unwrap();
    assert_eq!([bench.take("n1"), bench.take("n1")], [a, b].map(|attempt| Some(ToNode::Cancel(attempt))));
}
