//! Updates of nodes that serve.

use crate::harness::Lab;

/// A server that takes a moment to come up, notes each of its starts, and exits on the version `crash`.
/// On the version `deaf` it stays up and listens elsewhere.
pub const SERVER: &str = r#"
    settle: 1s
    files:
      /srv/version: {content: "{{ params.version }}"}
    services:
      web:
        exec:
          - sh
          - -ec
          - |
            version=$(cat /srv/version); echo $version >>/starts
            test $version != crash; test $version != deaf || exec sleep infinity
            mkdir -p /run/www; echo $version >/run/www/index.html
            sleep 0.5; exec busybox httpd -f -p 8080 -h /run/www
    check: {http: "http://127.0.0.1:8080/", timeout: 4s}
"#;

pub fn web(keys: &str) -> String {
    format!("params: {{version: {{}}}}\nsteps:\n  web:\n    nodes: all{SERVER}{keys}")
}

pub fn starts(lab: &Lab, node: usize) -> String {
    lab.sh(node, "xargs </starts").trim().into()
}

const BALANCER: &str = r#"
  balancer:
    nodes: balancer
    settle: 0s
    files:
      /etc/haproxy/haproxy.cfg:
        content: |
          listen web
            mode http
            bind :80
            timeout connect 1s
            timeout client 10s
            timeout server 10s
            retries 3
            retry-on all-retryable-errors
            option redispatch 1
          {% for member in steps.web.nodes %}
            server {{ member.name }} {{ member.address }}:8080 check inter 200ms
          {% endfor %}
    services: [haproxy]
    check: {http: "http://127.0.0.1/"}
"#;

/// On each line: how many of the three answer, and what the balancer does.
const REQUESTS: &str = r#"
    for _ in $(seq 5000); do
      [ ! -e /stop ] || exit 0
      serving=0
      for host in 11 12 13; do curl -sf -o /dev/null 10.77.0.$host:8080 && serving=$((serving + 1)); done
      echo "$serving $(curl -sf 127.0.0.1 || echo FAILED)"
      sleep 0.05
    done
"#;

#[test]
fn behind_haproxy_a_good_update_and_a_bad_one_both_leave_two_serving() {
    let lab = Lab::unenrolled(4);
    lab.cluster.enrol(&lab.cluster.nodes[..3], &["role=web"]).unwrap();
    lab.cluster.enrol(&lab.cluster.nodes[3..], &["role=balancer"]).unwrap();
    let groups = "groups: {all: {select: {role: web}}, balancer: {select: {role: balancer}}}";
    lab.file("stack.yaml", format!("name: app\n{groups}\n{}", web(BALANCER)));
    lab.run("deploy . -p version=v1").ok();

    let requests = lab.spawn(lab.node(4).command(&["sh", "-c", REQUESTS]).unwrap());
    requests.await_text("3 v1");
    lab.run("deploy . -p version=v2").ok().says("the batch of 1 is full: n1 is being updated");
    lab.run("deploy . -p version=crash")
        .exits(1)
        .says("web failed on n1")
        .says("the rollback of app to revision 2 succeeded");
    lab.sh(4, "touch /stop");

    let seen = requests.wait().ok().never_says("FAILED").says("2 v").says("3 v2").stdout;
    assert!(seen.lines().all(|line| line.starts_with(['2', '3'])), "{seen}");
    assert!(starts(&lab, 1).starts_with("v1 v2 crash") && starts(&lab, 1).ends_with("crash v2"), "{}", starts(&lab, 1));
    assert_eq!([starts(&lab, 2), starts(&lab, 3)], ["v1 v2", "v1 v2"]);
    lab.run("status app --wait").exits(1);
}

#[test]
fn no_healthy_member_is_restarted_before_a_broken_one_is_mended() {
    let lab = Lab::new(3);
    lab.stack(&web("    run: 'until [ ! -e /hold ]; do sleep 0.05; done'"));
    lab.run("deploy . -p version=v1").ok();
    lab.sh(3, "systemctl stop web; touch /hold");

    let deploy = lab.start("deploy . -p version=v2");
    deploy
        .await_text("web on n3: running")
        .await_text("the batch of 1 is full: n3 is not healthy: web.service is down");
    assert_eq!([starts(&lab, 1), starts(&lab, 2)], ["v1", "v1"]);
    lab.sh(3, "rm /hold");
    let report = deploy.wait().ok();
    let at = |text: &str| report.stderr.find(text).unwrap();
    assert!(at("web on n3: changed") < at("web on n1: running"));
    assert_eq!([1, 2, 3].map(|node| starts(&lab, node)), ["v1 v2"; 3]);
}

#[test]
fn a_member_that_only_its_check_script_shows_to_be_broken_keeps_its_place() {
    let lab = Lab::new(2);
    let stack = |value| {
        format!(
            "steps: {{a: {{nodes: all, settle: 0s, check: {{run: 'test ! -e /sick'}}, services: {{a: {{exec: [sleep, infinity], env: {{V: \"{value}\"}}}}}}}}}}"
        )
    };
    lab.deploy(&stack("1")).ok();
    lab.sh(2, "touch /sick");
    let pid = lab.main_pid(1, "a");
    lab.stack(&stack("{{ 1 if node.index else 2 }}"));
    let deploy = lab.start("deploy .");
    deploy.await_text("n2 is not healthy: its check fails: its script exited with status 1");
    assert_eq!(lab.main_pid(1, "a"), pid);
    lab.sh(2, "rm /sick");
    deploy.wait().ok();
    assert_ne!(lab.main_pid(1, "a"), pid);
}

#[test]
fn an_offline_member_holds_an_update_up_unless_it_is_skipped_and_then_it_catches_up() {
    let lab = Lab::new(2);
    lab.stack(&web(""));
    lab.run("deploy . -p version=v1").ok();
    lab.stop_agent(2);
    let deploy = lab.start("deploy . -p version=v2");
    deploy.await_text("the batch of 1 is full: n2 is offline");
    lab.run("cancel app").ok();
    deploy.wait().exits(1).never_says("rollback");
    assert_eq!(starts(&lab, 1), "v1");

    lab.run("deploy . -p version=v2 --skip-offline")
        .ok()
        .says("n2: the node is offline, and catches up when it returns");
    lab.run("status app").says("n2: missed the last run");
    lab.sh(2, "systemctl start stoker-agent");
    lab.await_that(2, "curl -s 127.0.0.1:8080 | grep v2");
    lab.run("status app --wait").ok();
    lab.run("history app").says("catch up").says("n2 returned");
    assert_eq!([starts(&lab, 1), starts(&lab, 2)], ["v1 v2"; 2]);
}

#[test]
fn drain_runs_before_each_stop_or_restart_and_not_before_a_first_start() {
    let lab = Lab::new(1);
    lab.stack(&web("    drain: echo drain-$(curl -s 127.0.0.1:8080) >>/starts"));
    lab.run("deploy . -p version=v1").ok();
    lab.run("deploy . -p version=v2").ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(starts(&lab, 1), "v1 drain-v1 v2 drain-v2");
}

#[test]
fn a_new_step_that_restarts_an_older_steps_service_is_batched() {
    let lab = Lab::new(2);
    lab.cluster.nodes.iter().for_each(|node| {
        node.write("/lib/systemd/system/app.service", b"[Service]\nExecStart=/bin/sleep infinity\n").unwrap()
    });
    let base = "steps:\n  base: {nodes: all, settle: 0s, services: [app]}\n";
    lab.deploy(base).ok();
    lab.deploy(&format!("{base}  tuning: {{nodes: all, settle: 2s, services: {{app: {{env: {{A: 1}}}}}}}}"))
        .ok()
        .says("the batch of 1 is full");
}

#[test]
fn a_canary_that_crashes_in_its_pause_keeps_the_others_from_the_update() {
    let lab = Lab::new(2);
    let stack = |life| {
        format!(
            "steps: {{a: {{nodes: all, settle: 0s, rollout: {{canary: 1, pause: 5s}}, services: {{a: {{exec: [sleep, {life}], unit: {{Service: {{RestartSec: 0}}}}}}}}}}}}"
        )
    };
    lab.deploy(&stack("infinity")).ok();
    let pid = lab.main_pid(2, "a");
    lab.stack(&stack("3"));
    lab.start("deploy .").await_text("n1 is not healthy: a.service has crashed since its update");
    assert_eq!(lab.main_pid(2, "a"), pid);
}

#[test]
fn a_failing_drain_stops_the_update_of_a_healthy_node_and_not_that_of_a_hung_one() {
    let lab = Lab::new(1);
    lab.stack(&web("    drain: 'false'"));
    lab.run("deploy . -p version=v1").ok();
    lab.run("deploy . -p version=v2").exits(1).says("the drain script exited with status 1");
    lab.sh(1, "rm /run/www/index.html");
    lab.run("deploy . -p version=v2").ok();
    assert_eq!(starts(&lab, 1), "v1 v2");
}
