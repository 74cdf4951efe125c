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

#[test]
fn a_body_check_catches_a_reload_that_nginx_accepts_and_does_not_apply() {
    let lab = Lab::new(1);
    lab.stack(
        r#"
params: {version: {default: v1}, also: {default: "8003"}}
steps:
  taken: {nodes: all, settle: 0s, services: {taken: {exec: [busybox, httpd, -f, -p, "8002"]}}, check: {tcp: 8002}}
  site:
    nodes: all
    settle: 0s
    files:
      /etc/nginx/conf.d/site.conf:
        content: "server { listen 8001; listen {{ params.also }}; location /gone { return 410; } location / { return 200 {{ params.version }}; } }"
    services: {nginx: {on_change: reload}}
    check:
      - {http: "http://127.0.0.1:8001/gone", status: [404, 410]}
      - {http: "http://127.0.0.1:8001/", body: "{{ params.version }}", timeout: 2s}
"#,
    );
    lab.run("deploy .").ok();
    lab.run("deploy . -p version=v2 -p also=8002").exits(1).says("does not contain `v2`; it is `v1`");
    lab.run("deploy . -p version=v2").ok();
}

#[test]
fn each_check_is_tried_at_its_own_interval_and_for_its_own_time() {
    let lab = Lab::new(1);
    let checks = "[{run: 'echo >>/often; test ! -e /hang || sleep 3000', interval: 1s, probe_timeout: 1s}, {run: echo >>/seldom, interval: 1h}]";
    lab.deploy(&format!("steps: {{a: {{nodes: all, check: {checks}}}}}")).ok();
    lab.await_that(1, "test $(wc -l </often) -ge 6");
    let seldom = lab.sh(1, "wc -l </seldom");
    lab.await_that(1, "test $(wc -l </often) -ge 13");
    assert_eq!(lab.sh(1, "wc -l </seldom"), seldom);
    lab.sh(1, "touch /hang");
    until("the check to time out", || lab.run("status app").stdout.contains("its script did not end within 1s"));
}
