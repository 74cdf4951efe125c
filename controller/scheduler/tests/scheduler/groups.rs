use std::time::Duration;

use stoker_scheduler::records::Record;

use crate::bench::Bench;

/// Each group's members as `name=index`.
fn members(bench: &mut Bench, groups: &str) -> Vec<String> {
    let run = bench.deploy(&format!("groups: {{{groups}}}\nsteps: {{}}"));
    let show = |members: &Vec<stoker_plan::Member>| {
        members.iter().map(|member| format!("{}={}", member.name, member.index)).collect::<Vec<_>>().join(" ")
    };
    let while_running = bench.stored.iter().find_map(|record| match record {
        Record::Run(record) if record.id == run => record.members.as_ref(),
        _ => None,
    });
    while_running.unwrap().iter().map(show).collect()
}

#[test]
fn members_keep_their_indexes_and_a_newcomer_takes_the_lowest_free_one() {
    let mut bench = Bench::new(&["n10", "n2", "n3", "n11"]);
    assert_eq!(members(&mut bench, "g: {select: {}, count: 3}"), ["n2=0 n3=1 n10=2"]);
    bench.enrol("n1", &[]);
    bench.disconnect("n3");
    assert_eq!(members(&mut bench, "g: {select: {}, count: 3}"), ["n2=0 n3=1 n10=2"]);
    assert_eq!(members(&mut bench, "g: {select: {}, count: 2}"), ["n2=0 n10=2"]);
    assert_eq!(members(&mut bench, "g: {select: {}, count: 4}"), ["n2=0 n1=1 n10=2 n11=3"]);
}

#[test]
fn counted_groups_share_no_node_and_a_broad_one_does_not_starve_a_narrow_one() {
    let mut bench = Bench::new(&["n2"]);
    bench.enrol("n1", &[("role", "db")]);
    let groups = "any: {select: {}, count: 1}, db: {select: {role: db}, count: 1}, all: {select: {}}";
    assert_eq!(members(&mut bench, groups), ["n2=0", "n1=0", "n1=0 n2=1"]);
}

#[test]
fn a_counted_group_waits_for_its_nodes_and_says_how_many() {
    let mut bench = Bench::new(&[]);
    let run = bench.deploy("groups: {db: {select: {role: db}, count: 2}}\nsteps: {a: {nodes: db, run: x}}");
    bench.enrol("n1", &[("role", "db")]);
    bench.pass(Duration::from_secs(1));
    assert_eq!(bench.status(&run).waits, ["the group db lacks 1 of its 2 nodes; enrol more with role=db"]);
    assert_eq!(bench.take("n1"), None);
    bench.enrol("n2", &[("role", "db")]);
    assert_eq!(bench.start("n1"), bench.start("n2"));
}

#[test]
fn an_empty_group_is_refused_unless_it_is_optional() {
    let mut bench = Bench::new(&["n1"]);
    let request = bench.request();
    let refusal = bench.try_deploy(request, "groups: {db: {select: {role: db}}}\nsteps: {}").unwrap_err();
    assert!(refusal.to_string().starts_with("stack.yaml:2: the group db is empty"), "{refusal}");
    assert_eq!(members(&mut bench, "db: {select: {role: db}, optional: true}"), [""]);
}
