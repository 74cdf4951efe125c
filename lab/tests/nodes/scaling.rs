//! Groups that grow and shrink, on real nodes.

use crate::harness::{Lab, example};

/// `front` lists the nodes that serve. A node with `/broken` fails.
const SITE: &str = r#"
name: app
params: {count: {type: integer, default: null}}
groups: {web: {select: {role: web}, count: "{{ params.count }}"}, front: {select: {role: front}}}
steps:
  serve:
    nodes: web
    settle: 0s
    files: {/index: {content: "{{ node.index }}"}}
    run: test ! -e /broken
    services: {serve: {exec: [sleep, infinity]}}
  list: {nodes: front, files: {/list: {content: "{{ steps.serve.nodes | join(' ', attribute='name') }}"}}}
"#;

#[test]
fn nodes_that_enrol_get_their_steps_automatically_and_one_that_fails_holds_up_no_other() {
    let lab = Lab::labelled(&["role=front", "role=web", "", ""]);
    lab.file("stack.yaml", SITE);
    lab.run("deploy .").ok();
    lab.sh(3, "touch /broken");
    lab.cluster.enrol(&lab.cluster.nodes[2..], &["role=web"]).unwrap();
    lab.await_that(1, "grep -x 'n2 n4' /list");
    lab.await_event("n3 is unhealthy: serve has not succeeded");
    lab.sh(3, "rm /broken");
    lab.await_that(1, "grep -x 'n2 n3 n4' /list");
    lab.run("history app").says("n3 joins web").never_says("rollback");
}

#[test]
fn an_operator_picks_who_leaves_by_address_or_by_label_and_is_shown_the_effect_first() {
    let lab = Lab::labelled(&["role=front", "role=web", "role=web", "role=web"]);
    lab.file("stack.yaml", SITE);
    lab.run("deploy . -p count=3").ok();
    lab.run("deploy . -p count=2 --remove n1").exits(2).says("no group with a `count` has that member");
    lab.run("plan . -p count=2 --remove 10.77.0.12").ok().says("+n3 n4");
    lab.run("deploy . -p count=2 --remove 10.77.0.12").ok();
    assert_eq!([lab.sh(1, "cat /list"), lab.sh(4, "cat /index")], ["n3 n4", "2"]);
    assert!(!lab.holds(2, "systemctl is-active serve || test -e /index"));

    let effect = "app: n3 leaves the group web, and these steps are removed from it: serve";
    lab.run("node label n3 role=front").exits(2).says(effect).says("--yes");
    lab.run("node label n3 role=front --dry-run")
        .ok()
        .says("app: n3 joins the group front, and gets these steps: list");
    lab.run("node show n3").ok().says("role=web").says("web[1]");
    lab.run("node label n3 role=front --yes").ok();
    lab.await_runs("app", &["deploy succeeded", "deploy succeeded", "scale succeeded"]);
    assert!(lab.holds(3, "grep -x n4 /list && ! systemctl is-active serve"));
    lab.await_event("the group web lacks 1 of its nodes");
}

/// On each line, how many of five servers say that they lead.
const WATCH_LEADERS: &str = r#"
    until [ -e /stop ]; do
      for host in 11 12 13 14 15; do echo srvr | timeout 1 busybox nc 10.77.0.$host 2181 2>/dev/null; done | grep -c '^Mode: leader'
      sleep 0.2
    done; true
"#;

pub fn zookeeper(lab: &Lab, node: usize, command: &str) -> String {
    lab.sh(node, &format!("/usr/share/zookeeper/bin/zkCli.sh -server 127.0.0.1 {command} 2>&1"))
}

#[test]
fn zookeeper_grows_from_three_to_five_a_member_at_a_time_with_never_two_leaders() {
    let lab = Lab::labelled(&["role=zookeeper"; 5]);
    let deploy = format!("deploy {}", example("zookeeper"));
    lab.run(&deploy).ok();
    zookeeper(&lab, 1, "create /kept precious");
    let watch = lab.spawn(lab.node(1).command(&["sh", "-c", WATCH_LEADERS]).unwrap());
    let grow = lab.start(&format!("{deploy} -p servers=5"));
    grow.await_text("n5 joins servers");
    grow.wait().ok().says("10.77.0.14:2181,10.77.0.15:2181");
    lab.sh(1, "touch /stop");
    let leaders = watch.wait().stdout;
    // A look at five servers takes a moment, in which the lead can pass on.
    assert!(leaders.contains("1\n") && !leaders.contains("2\n2\n"), "{leaders}");
    assert_eq!(lab.history("zookeeper"), ["deploy succeeded", "deploy succeeded", "scale succeeded"]);
    assert!(zookeeper(&lab, 5, "get /kept").contains("precious"));
    assert_eq!(lab.sh(1, "grep -c ^server /etc/zookeeper/conf/zoo.cfg"), "5\n");
}

#[test]
fn a_release_is_refused_if_its_migration_would_run_nowhere() {
    let lab = Lab::new(2);
    let release = |when: &str, version: u32| {
        format!(
            "steps:
  migrate: {{nodes: all, when: '{when}', run: 'echo {version} >/schema'}}
  app: {{nodes: all, needs: migrate, files: {{/version: {{content: v{version}}}}}}}"
        )
    };
    lab.deploy(&release("node.index == 0", 1)).ok();
    lab.stop_agent(1);
    lab.stack(&release("node.index == 0", 2));
    // Until n1 has been offline for a moment, the run is accepted, and then fails.
    let skipping = lab.run("deploy . --skip-offline").says("the step migrate, which would run nowhere");
    assert_ne!(skipping.status, Some(0));

    lab.run("node remove n1").ok();
    lab.run("deploy .").exits(2).says("picks the member with the index 0, which has left the group");
    assert_eq!(lab.sh(2, "cat /version"), "v1");
    lab.deploy(&release("node.name == peers[0].name", 2)).ok();
    assert_eq!(lab.sh(2, "cat /schema /version"), "2\nv2");
}

#[test]
fn a_node_whose_address_changes_is_updated_where_it_is_listed() {
    let lab = Lab::labelled(&["role=front", "role=web"]);
    lab.file("stack.yaml", SITE.replace("attribute='name'", "attribute='address'"));
    lab.run("deploy .").ok();
    assert_eq!(lab.sh(1, "cat /list"), "10.77.0.12");
    lab.sh(2, "ip address flush eth0; ip address add 10.77.0.99/24 dev eth0");
    lab.await_that(1, "grep -x 10.77.0.99 /list");
    lab.run("history app").says("of n2 has changed");
}
