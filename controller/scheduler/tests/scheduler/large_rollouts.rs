//! A rollout over more nodes than each of its rounds asks.

use stoker_scheduler::records::Verdict;

use crate::model::Model;

fn stack(version: &str) -> String {
    format!(
        "groups: {{all: {{select: {{}}}}}}
steps: {{serve: {{nodes: all, run: {version}, services: {{a: {{exec: [a]}}}}, rollout: {{batch: 1}}}}}}"
    )
}

fn established(nodes: usize) -> Model {
    let mut model = Model::new(nodes);
    model.establish(&stack("v1"));
    model.live(2);
    model.nodes.values_mut().for_each(|node| node.probes = 0);
    model
}

#[test]
fn the_probes_grow_no_faster_than_the_nodes() {
    let probes = |nodes| {
        let mut model = established(nodes);
        let run = model.bench.deploy(&stack("v2"));
        assert_eq!((model.waves().len(), model.bench.verdict(&run)), (nodes, Some(Verdict::Succeeded)));
        model.nodes.values().map(|node| node.probes).sum::<usize>()
    };
    let [fifty, hundred] = [50, 100].map(probes);
    assert!(fifty < 20 * 50 && hundred < 20 * 100, "{fifty} and {hundred}");
}

#[test]
fn a_node_that_reports_trouble_or_goes_offline_fills_the_batch_in_the_very_next_round() {
    for victim in (1..=40).step_by(7).map(|number| format!("n{number}")) {
        for goes_offline in [false, true] {
            let mut model = established(40);
            model.bench.deploy(&stack("v2"));
            for _ in 0..20 {
                let running = model.running();
                model.finish(&running[0]);
            }
            let running = model.running().remove(0);
            if running == victim {
                continue;
            } else if goes_offline {
                model.bench.disconnect(&victim);
            } else {
                model.node(&victim).steps.get_mut("serve").unwrap().up = false;
                model.report(&victim);
            }
            model.finish(&running);
            let next = model.running();
            assert!(next.iter().all(|node| *node == victim), "{next:?} is disrupted while {victim} is down");
        }
    }
}
