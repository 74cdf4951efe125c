//! Random stacks on model nodes, with connections that break and a controller that crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use stoker_proto::to_agent::Message;
use stoker_proto::{Attempt, Finding, Outcome, from_agent};

use super::bench::Bench;
use crate::scheduler::records::Verdict;

const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

struct Step {
    /// Bit `n` is set if node `n` has the step.
    nodes: u8,
    needs: Vec<usize>,
}

fn stack(steps: &[Step]) -> String {
    let groups = NODES.map(|node| format!("{node}: {{select: {{is: {node}}}}}")).join(", ");
    let step = |(position, step): (usize, &Step)| {
        let nodes: Vec<_> =
            (0..NODES.len()).filter(|node| step.nodes >> node & 1 == 1).map(|node| NODES[node]).collect();
        let needs: Vec<_> = step.needs.iter().map(|need| format!("s{need}")).collect();
        format!("  s{position}: {{nodes: {nodes:?}, needs: {needs:?}, run: x}}\n")
    };
    format!("groups: {{{groups}}}\nsteps:\n{}", steps.iter().enumerate().map(step).collect::<String>())
}

fn one_schedule(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let steps: Vec<_> = (0..rng.usize(1..6))
        .map(|position| Step { nodes: rng.u8(1..16), needs: (0..position).filter(|_| rng.u8(..3) == 0).collect() })
        .collect();
    let mut bench = Bench::new(&[]);
    NODES.iter().for_each(|node| bench.enrol(node, &[("is", node)]));
    let run = bench.deploy(&stack(&steps));

    // What the nodes know: the attempt that each has, and the tasks that have been done.
    let mut held: BTreeMap<usize, Attempt> = BTreeMap::new();
    let mut done: BTreeSet<(usize, usize)> = BTreeSet::new();
    for _ in 0..10_000 {
        let node = rng.usize(..NODES.len());
        let online = bench.scheduler.fleet().is_online(NODES[node]);
        match rng.u8(..40) {
            _ if bench.verdict(&run).is_some() => break,
            0 => bench.crash(),
            1..3 => bench.disconnect(NODES[node]),
            3 => bench.pass(Duration::from_secs(1)),
            _ if !online => bench.connect(NODES[node], held.get(&node).cloned().into_iter().collect()),
            4..16 if held.contains_key(&node) => {
                let attempt = held.remove(&node).unwrap();
                done.insert((attempt.step as usize, node));
                bench.inboxes.remove(NODES[node]);
                bench.finish(NODES[node], attempt, Outcome::Changed);
            }
            _ => match bench.take(NODES[node]) {
                Some(Message::Inspect(inspect)) => bench.say(
                    NODES[node],
                    from_agent::Message::Finding(Finding { attempt: inspect.attempt, ..Finding::default() }),
                ),
                Some(Message::Start(start)) => {
                    let attempt = start.attempt.unwrap();
                    let (position, has) =
                        (attempt.step as usize, |step: usize, node: usize| steps[step].nodes >> node & 1 == 1);
                    let own_earlier = (0..position).map(|step| (step, node));
                    let needed =
                        steps[position].needs.iter().flat_map(|need| (0..NODES.len()).map(|node| (*need, node)));
                    assert!(
                        own_earlier.chain(needed).all(|(step, node)| !has(step, node) || done.contains(&(step, node))),
                        "seed {seed}: too early"
                    );
                    assert!(!done.contains(&(position, node)), "seed {seed}: started twice");
                    assert!(
                        held.insert(node, attempt.clone()).is_none_or(|other| other == attempt),
                        "seed {seed}: two at once"
                    );
                }
                other => assert_eq!(other, None, "seed {seed}"),
            },
        }
    }
    assert_eq!(bench.verdict(&run), Some(Verdict::Succeeded), "seed {seed}");
    assert_eq!(done.len(), steps.iter().map(|step| step.nodes.count_ones() as usize).sum::<usize>(), "seed {seed}");
}

#[test]
fn every_task_starts_once_after_what_it_needs_whatever_breaks() {
    (0..300).for_each(one_schedule);
}
