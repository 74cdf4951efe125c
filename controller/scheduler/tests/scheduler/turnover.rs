//! A quorum whose size changes at random, while runs are cancelled, its nodes fail, return and enrol, and the controller crashes.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;

use crate::model::Model;
use crate::scaling::quorum;

const NODES: usize = 9;

/// Any majority by one member's list must meet any majority by another's. A spare votes as the member that it replaced.
fn assert_one_quorum(model: &Model, indexes: &impl Fn(&str) -> BTreeSet<u32>, seed: u64) {
    let membership = &model.bench.scheduler.stack("s").unwrap().members.current();
    let members = membership
        .values()
        .flat_map(|members| members.keys())
        .filter(|node| model.bench.scheduler.fleet().is_online(node));
    let lists: BTreeSet<_> = members.filter_map(|node| model.value(node, "q")).map(indexes).collect();
    for (a, b) in lists.iter().flat_map(|a| lists.iter().map(move |b| (a, b))) {
        assert!((a.len() / 2 + 1) + (b.len() / 2 + 1) > a.union(b).count(), "seed {seed}: {a:?} and {b:?}");
    }
}

/// Gives how many members were replaced.
fn one_schedule(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut model = Model::new(NODES);
    let mut count = 3;
    let stack = |count| quorum(count).replace("attribute='name'", "attribute='index'");
    let indexes = |list: &str| list.split(' ').map(|index| index.parse().unwrap()).collect();
    model.establish(&stack(count));
    let mut cut_off = None;
    for _ in 0..6000 {
        let node = format!("n{}", rng.usize(1..=NODES));
        match rng.u16(..1000) {
            0..2 => model.bench.crash(),
            2..5 => {
                cut_off = rng.bool().then(|| node.clone());
                model.bench.disconnect(&node);
            }
            5..8 => {
                let request = model.bench.request();
                let wanted = rng.usize(2..=6);
                count = model.bench.try_deploy(request, &stack(wanted)).map_or(count, |_| wanted);
            }
            8..20 if seed % 2 == 1 => {
                let last = model.bench.scheduler.stack("s").unwrap().record.last_run.clone();
                let _ = model.bench.cancel(&last);
            }
            8..150 => model.bench.pass(Duration::from_secs(1)),
            _ if cut_off.as_ref() == Some(&node) => {}
            _ if !model.bench.scheduler.fleet().is_online(&node) => model.reconnect(&node),
            150..250 => model.report(&node),
            250..450 => drop(model.finish(&node)),
            _ => drop(model.deliver(&node)),
        }
        assert_one_quorum(&model, &indexes, seed);
    }

    // Once all is calm, an operator's run cleans the replaced nodes, and the next needs nothing more.
    (1..=NODES).for_each(|node| model.reconnect(&format!("n{node}")));
    model.live(700);
    let runs = model.bench.history().len();
    model.live(400);
    let events = model.bench.events("run.ended");
    assert_eq!(events.len(), runs, "seed {seed}: the runs never end: {:?}", &events[runs.saturating_sub(9)..]);
    model.establish(&stack(count));
    model.live(100);
    let running = model.nodes.values().filter(|node| !node.steps.is_empty()).count();
    assert_eq!(
        (running, model.members("q").split(' ').count()),
        (count, count),
        "seed {seed}: {:?}",
        model.bench.history()
    );
    assert!(model.plan_is_empty(&stack(count)), "seed {seed}");
    model.bench.events("member.replaced").len()
}

#[test]
fn there_are_never_two_quorums_and_the_group_reaches_its_count() {
    let replaced: usize = (0..40).map(one_schedule).sum();
    assert!(replaced > 10, "the schedules must reach replacements: {replaced}");
}
