//! Checks after the deployment: slow ones, hanging ones, and what they print.

use std::time::Duration;

use crate::harness::{Lab, until};

#[test]
fn a_slow_check_that_passed_the_deployment_keeps_its_nodes_healthy_and_their_rollout_batched() {
    let lab = Lab::new(2);
    lab.stack(
        r#"
params: {version: {default: 1}}
steps:
  api:
    nodes: all
    settle: 100ms
    rollout: {batch: 1}
    services: {api: {exec: [sh, -c, "date +%s >/started; exec sleep 999{{ params.version }}"]}}
    check: {run: sleep 6; echo >>/checked}
"#,
    );
    lab.run("deploy .").ok();
    lab.await_that(1, "test $(wc -l </checked) -ge 2");
    lab.run("status app").never_says("unhealthy");
    lab.run("deploy . -p version=2").ok();
    let started = |node| Duration::from_secs(lab.sh(node, "cat /started").trim().parse().unwrap());
    assert!(started(1).abs_diff(started(2)) >= Duration::from_secs(6), "the second must wait for the first's check");
}

#[test]
fn an_http_check_may_take_as_long_as_its_timeout() {
    let lab = Lab::new(1);
    let server = "import http.server as h, time
class Slow(h.SimpleHTTPRequestHandler):
    def do_GET(self): time.sleep(5.5); super().do_GET()
h.ThreadingHTTPServer(('', 8000), Slow).serve_forever()";
    let steps = format!(
        "steps: {{a: {{nodes: all, services: {{slow: {{exec: [python3, -c, {server:?}]}}}}, check: {{http: 'http://127.0.0.1:8000/'}}}}}}"
    );
    lab.deploy(&steps).ok();
    lab.deploy(&steps).ok();
    assert_eq!(lab.states(), ["unchanged"]);
    lab.run("status app").never_says("unhealthy");
}

#[test]
fn checks_that_hang_hide_no_other_failure_and_status_shows_its_output() {
    let lab = Lab::new(1);
    let hanging = "{nodes: all, check: {run: 'test ! -e /hang || sleep 3000', timeout: 1h}}";
    lab.deploy(&format!("steps: {{a: {hanging}, b: {hanging}, c: {hanging}}}")).ok();
    lab.file(
        "other/stack.yaml",
        r#"
name: other
groups: {all: {select: {}}}
params: {password: {secret: true}}
steps:
  db:
    nodes: all
    env: {PASSWORD: "{{ params.password }}"}
    check: {run: 'seq 100; echo "refused $PASSWORD at the door"; test ! -e /fail'}
"#,
    );
    lab.run("deploy other -p password=open-sesame").ok();
    lab.sh(1, "touch /hang");
    lab.await_that(1, "test $(pgrep -cfx 'sleep 3000') = 3");
    lab.sh(1, "touch /fail");
    until("the failure shows", || lab.run("status other").stdout.contains("unhealthy"));
    lab.run("status other")
        .says("its script exited with status 1: 99 100 refused")
        .says("at the door")
        .never_says("sesame");
    assert_eq!(lab.sh(1, "pgrep -cfx 'sleep 3000'"), "3\n", "a check is not started while its last try runs");
}
