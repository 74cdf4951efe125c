//! A fact that changes updates the steps that read it.

use stoker_model::facts::ReportedFacts;
use stoker_model::protocol::{FromNode, Hello};

use crate::bench::{facts, facts_with};
use crate::model::Model;

/// `n1` has the value of this expression, which reads the group `other` of `n2`.
fn reading(expression: &str) -> Model {
    let mut model = Model::new(2);
    model.establish(&format!(
        "groups: {{reader: {{select: {{is: n1}}}}, other: {{select: {{is: n2}}}}}}
steps:
  serve: {{nodes: other, run: x}}
  list: {{nodes: reader, run: x, env: {{V: \"{{{{ {expression} }}}}\"}}}}"
    ));
    model
}

fn reconnect_with(model: &mut Model, facts: ReportedFacts) {
    model.bench.disconnect("n2");
    let hello = Hello { facts, ..Hello::default() };
    model.bench.say_hello("n2", hello).unwrap();
}

#[test]
fn a_changed_fact_updates_its_readers_however_they_read_it() {
    let changed = ReportedFacts { address: "192.0.2.9".into(), ..facts_with(|facts| facts.cpus = 9) };
    for (expression, expected) in [
        ("groups.other[0].address", "192.0.2.9"),
        ("groups.other | map(attribute='address') | join", "192.0.2.9"),
        ("steps.serve.nodes | join(' ', attribute='address')", "192.0.2.9"),
        ("(groups.other | first)['address']", "192.0.2.9"),
        ("groups.other[0].facts.cpus", "9"),
        ("groups.other | map(attribute='facts.cpus') | sum", "9"),
    ] {
        for while_connected in [true, false] {
            let mut model = reading(expression);
            match while_connected {
                true => model.bench.say("n2", FromNode::Facts(Box::new(changed.clone()))),
                false => reconnect_with(&mut model, changed.clone()),
            }
            assert_eq!(model.live(30), ["n1 list"], "{expression}");
            assert_eq!(model.value("n1", "list"), Some(expected));
        }
    }
}

#[test]
fn a_fact_that_changes_during_a_run_is_taken_up_after_it() {
    let mut model = reading("groups.other[0].address");
    for address in ["192.0.2.8", "192.0.2.9"] {
        model.bench.say("n2", FromNode::Facts(Box::new(ReportedFacts { address: address.into(), ..facts() })));
        model.bench.pass(std::time::Duration::from_secs(1));
        assert_eq!(model.running(), ["n1"]);
    }
    model.live(30);
    assert_eq!(model.value("n1", "list"), Some("192.0.2.9"));
}

#[test]
fn a_reboot_or_a_fact_that_no_template_reads_starts_no_run() {
    for (expression, changed) in [
        ("groups.other | tojson", facts_with(|facts| facts.boot_id = "next".into())),
        ("node.address", facts_with(|facts| facts.cpus = 9)),
        ("node.facts.cpus", ReportedFacts { address: "192.0.2.9".into(), ..facts() }),
    ] {
        let mut model = reading(expression);
        reconnect_with(&mut model, changed);
        model.live(30);
        assert_eq!(model.bench.history(), ["deploy succeeded"], "{expression}");
    }
}
