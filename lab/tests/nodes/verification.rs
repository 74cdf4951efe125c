//! A run succeeds only if everything is up at its end.

use crate::harness::{Lab, until};

#[test]
fn a_later_step_that_stops_an_earlier_steps_service_fails_the_run() {
    let lab = Lab::new(1);
    let steps = "steps:
  api: {nodes: all, settle: 0s, services: {api: {exec: [sleep, infinity]}}}
  later: {nodes: all, run: systemctl stop api}";
    lab.deploy(steps)
        .exits(1)
        .says("the step api on n1 is not healthy: api.service is down; the run's last change on n1 was the step later");
}

#[test]
fn a_service_that_dies_while_the_run_goes_on_is_rolled_back() {
    let lab = Lab::new(1);
    lab.stack(
        r#"
params: {v: {default: good}}
steps:
  api:
    nodes: all
    settle: 0s
    services:
      api:
        exec: [sh, -c, 'until [ {{ params.v }} = bad ] && [ -e /die ]; do sleep 0.05; done; exit 1']
        unit: {Service: {RestartSec: 30}}
  later:
    nodes: all
    env: {V: "{{ params.v }}"}
    run: '[ $V = good ] || { touch /die; while systemctl --quiet is-active api; do sleep 0.05; done; }'
"#,
    );
    lab.run("deploy .").ok();
    lab.run("deploy . -p v=bad")
        .exits(1)
        .says("api.service is down")
        .says("the rollback of app to revision 1 succeeded");
}

#[test]
fn a_failing_run_check_shows_in_an_unchanged_deploy_in_plan_and_at_the_top_of_status() {
    let lab = Lab::new(1);
    lab.deploy("steps: {db: {nodes: all, check: {run: 'test ! -e /fail || { echo no tables; exit 1; }'}}}").ok();
    lab.run("plan . --exit-code").ok();
    lab.sh(1, "touch /fail");
    lab.run("plan . --exit-code").exits(3).says("db on n1: unhealthy: its check fails").says("1 unhealthy");
    assert_eq!(lab.run("plan . --json").json()["changes"], false);
    lab.run("deploy .").exits(1).says("no tables; the run has changed nothing on n1");
    until("status to say so", || lab.run("status app").stdout.starts_with("app is not healthy: n1 is unhealthy\n"));
    lab.sh(1, "rm /fail");
    lab.run("deploy .").ok();
}

fn with_blog(lab: &Lab) {
    lab.file(
        "blog/stack.yaml",
        r#"
name: blog
groups: {all: {select: {}}}
steps:
  site:
    nodes: all
    settle: 0s
    files:
      /etc/nginx/conf.d/blog.conf: {content: "server { listen 8001; return 200 blog; }"}
    services: {nginx: {on_change: reload}}
    check: {http: "http://127.0.0.1:8001/", body: blog, timeout: 2s}
"#,
    );
    lab.run("deploy blog").ok();
}

#[test]
fn an_nginx_file_that_breaks_another_stacks_site_is_stopped_at_the_first_node_and_rolled_back() {
    let lab = Lab::new(2);
    with_blog(&lab);
    lab.stack(
        r#"
params: {listen: {default: "8002"}}
steps:
  shop:
    nodes: all
    settle: 500ms
    files:
      /etc/nginx/conf.d/shop.conf: {content: "server { listen {{ params.listen }}; return 200 shop; }"}
    services: {nginx: {on_change: reload}}
"#,
    );
    lab.run("deploy .").ok();
    lab.run_with(&["deploy", ".", "-p", "listen=8001 default_server"])
        .exits(1)
        .says("the step site of the stack blog on n1 is not healthy: its check fails")
        .says("does not contain `blog`; it is `shop`")
        .says("the rollback of app to revision 1 succeeded")
        .never_says("shop on n2: changed");
    assert_eq!(lab.sh(1, "curl -s 127.0.0.1:8001"), "blog");
}

#[test]
fn a_destroy_that_takes_another_stack_down_says_so() {
    let lab = Lab::new(1);
    with_blog(&lab);
    lab.deploy("steps: {a: {nodes: all, run: 'true', undo: systemctl stop nginx}}").ok();
    lab.run("destroy app --yes")
        .exits(1)
        .says("the step site of the stack blog on n1 is not healthy: nginx.service is down");
    // What was down before is not held against a run.
    lab.deploy("steps: {b: {nodes: all, run: 'true'}}").ok();
}

#[test]
fn a_service_that_keeps_crashing_is_unhealthy_while_it_is_up() {
    let lab = Lab::new(1);
    lab.deploy("steps: {api: {nodes: all, settle: 0s, services: {api: {exec: [sleep, infinity]}}}}").ok();
    let crash = || {
        let before = lab.main_pid(1, "api");
        lab.sh(1, "systemctl kill --signal KILL api");
        until("its restart", || ![before.as_str(), "0\n"].contains(&lab.main_pid(1, "api").as_str()));
    };
    crash();
    lab.run("deploy .").ok();
    crash();
    lab.run("deploy .").exits(1).says("api.service keeps crashing");
    until("status to say so", || lab.run("status app").stdout.contains("api.service keeps crashing"));
    lab.sh(1, "systemctl restart api");
    lab.run("deploy .").ok();
}
