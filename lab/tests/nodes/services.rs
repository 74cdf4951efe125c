//! Green means running.

use crate::harness::Lab;

fn service(definition: &str) -> String {
    format!("steps: {{serve: {{nodes: all, settle: 2s, services: {{app: {definition}}}}}}}")
}

#[test]
fn a_service_that_does_not_stay_up_fails_its_step_and_the_fix_works_at_once() {
    let lab = Lab::new(1);
    lab.deploy(&service("{exec: [/opt/missing]}"))
        .exits(1)
        .says("its program /opt/missing is missing or cannot be executed");
    lab.deploy(&service("{exec: [sh, -c, 'seq 100; echo goodbye']}"))
        .exits(1)
        .says("exited with status 0")
        .says("| goodbye");
    lab.deploy(&service("{exec: [sh, -c, 'sleep 0.5; exit 3']}"))
        .exits(1)
        .says("serve failed on n1: app.service did not stay up");
    // Restarted at once, it is up whenever anybody looks.
    lab.deploy(&service("{exec: [sleep, '0.5'], unit: {Service: {RestartSec: 0}}}")).exits(1).says("did not stay up");
    lab.deploy(&service("{exec: [sleep, infinity]}")).ok();
    assert!(lab.holds(1, "systemctl is-active app && systemctl is-enabled app"));
}

#[test]
fn an_installed_unit_that_has_hit_its_start_limit_takes_the_fix() {
    let lab = Lab::new(1);
    let unit = "[Unit]\nStartLimitIntervalSec=1h\n[Service]\nExecStart=/bin/sh -c 'test \"$FIXED\" && exec sleep infinity'\nRestart=always\n[Install]\nWantedBy=multi-user.target\n";
    lab.node(1).write("/lib/systemd/system/app.service", unit.as_bytes()).unwrap();
    lab.deploy(&service("{}")).exits(1);
    lab.await_that(1, "journalctl -u app | grep 'repeated too quickly'");
    lab.deploy(&service("{env: {FIXED: 1}}")).ok();
    assert_eq!(lab.sh(1, "cat /lib/systemd/system/app.service"), unit);
    lab.deploy("steps: {serve: {nodes: all, services: [no-such-unit]}}")
        .exits(1)
        .says("has no unit no-such-unit.service");
}

#[test]
fn an_init_script_whose_daemon_dies_is_not_taken_for_running() {
    let lab = Lab::new(1);
    let stack = |config: &str| {
        format!(
            "steps: {{zk: {{nodes: all, files: {{/etc/zookeeper/conf/zoo.cfg: {{content: \"{config}\"}}}}, services: [zookeeper], check: {{tcp: 2181}}}}}}"
        )
    };
    lab.deploy(&stack("nonsense")).exits(1).says("zookeeper.service did not");
    lab.deploy(
        &stack(r"dataDir=/var/lib/zookeeper\nclientPort=2181\nadmin.enableServer=false\n")
            .replace("/var/lib/zookeeper", "/tmp/zk"),
    )
    .ok();
}

const WEB: &str = r#"
params: {greeting: {default: hello}, port: {default: 8080}}
steps:
  web:
    nodes: all
    settle: 0s
    files:
      /srv/index.html: {content: "{{ params.greeting }}"}
    run: echo ran >>/runs
    services:
      web: {exec: [busybox, httpd, -f, -p, 8080, -h, /srv], user: nobody}
      no-install: {}
    check: {http: "http://127.0.0.1:{{ params.port }}/", timeout: 3s}
"#;

fn web_lab() -> Lab {
    let lab = Lab::new(1);
    lab.node(1).write("/etc/systemd/system/no-install.service", b"[Service]\nExecStart=/bin/sleep infinity\n").unwrap();
    lab.deploy(WEB).ok();
    lab
}

#[test]
fn a_second_deploy_starts_no_unit_reloads_nothing_and_writes_nothing() {
    let lab = web_lab();
    lab.await_that(
        1,
        "test -z \"$(ls /var/lib/stoker-agent/attempts; systemctl list-units --no-legend 'stoker-step-*')\"",
    );
    let trace = || {
        lab.sh(
            1,
            "journalctl --sync; journalctl -q _PID=1; find /etc /srv /runs /var/lib/stoker-agent -printf '%p %i %C@\n'",
        )
    };
    let before = trace();
    let pid = lab.main_pid(1, "web");
    lab.run("deploy .").ok();
    assert_eq!(lab.states(), ["unchanged"]);
    assert_eq!((trace(), lab.main_pid(1, "web")), (before, pid));
}

#[test]
fn systemd_reloads_once_for_a_changed_unit_and_not_for_a_new_one() {
    let lab = Lab::new(1);
    let reloads = || {
        lab.sh(1, "journalctl --sync; journalctl -q _PID=1 | grep -E ': Reloading(\\.|$)' | wc -l")
            .trim()
            .parse::<usize>()
            .unwrap()
    };
    let runs =
        |seconds: &str| lab.holds(1, &format!("grep -qa {seconds} /proc/{}/cmdline", lab.main_pid(1, "app").trim()));
    let before = reloads();
    lab.deploy(&service("{exec: [sleep, '1111']}")).ok();
    assert_eq!((reloads() - before, runs("1111")), (0, true));
    lab.deploy(&service("{exec: [sleep, '2222']}")).ok();
    assert_eq!((reloads() - before, runs("2222")), (1, true));
}

#[test]
fn a_changed_file_restarts_the_service_and_a_stopped_one_is_started() {
    let lab = web_lab();
    let pid = lab.main_pid(1, "web");
    lab.run("deploy . -p greeting=hi").ok();
    assert_ne!(lab.main_pid(1, "web"), pid);
    lab.run("logs app").says("restarting web.service: /srv/index.html changed");

    lab.sh(1, "systemctl disable --now web");
    lab.run("deploy . -p greeting=hi").ok();
    assert_eq!(lab.sh(1, "curl -s 127.0.0.1:8080; ps -o user= -C busybox; cat /runs"), "hinobody\nran\nran\n");
    lab.run("deploy . -p greeting=hi -p port=9")
        .exits(1)
        .says("the check did not pass within 3s")
        .says("http://127.0.0.1:9/");
}

#[test]
fn services_start_again_after_a_boot() {
    let lab = web_lab();
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    lab.node(1).await_boot().unwrap();
    lab.await_that(1, "curl -s 127.0.0.1:8080 && systemctl is-active no-install");
    lab.run("deploy .").ok();
    assert_eq!(lab.states(), ["unchanged"]);
}

#[test]
fn a_service_can_be_reloaded_in_place_and_stopped() {
    let lab = Lab::new(1);
    let stack = |content, state| {
        format!(
            "steps: {{a: {{nodes: all, settle: 0s, files: {{/etc/app: {{content: {content}}}}}, check: {{run: 'test {state} = stopped || test -e /ready'}}, services: {{app: {{
               exec: [sh, -c, 'trap \"echo hup >>/hups\" HUP; touch /ready; while :; do sleep 0.1; done'], on_change: reload, state: {state}}}}}}}}}"
        )
    };
    lab.deploy(&stack("one", "running")).ok();
    let pid = lab.main_pid(1, "app");
    lab.deploy(&stack("two", "running")).ok();
    lab.await_that(1, "test -s /hups");
    assert_eq!(lab.main_pid(1, "app"), pid);
    lab.deploy(&stack("two", "stopped")).ok();
    assert!(!lab.holds(1, "systemctl is-active app || systemctl is-enabled app"));
    lab.run("deploy .").ok().says("1 unchanged");
}

#[test]
fn a_directive_that_systemd_would_skip_fails_the_step_and_a_one_shot_passes() {
    let lab = Lab::new(1);
    for _ in 0..2 {
        lab.deploy(&service("{exec: [sleep, infinity], unit: {Service: {LimitNOFLIE: 1}}}"))
            .exits(1)
            .says("does not understand a directive")
            .says("LimitNOFLIE");
    }
    lab.deploy(&service("{exec: [sleep, infinity], unit: {Service: {Type: oneshot, Restart: always}}}"))
        .exits(1)
        .says("systemd refuses")
        .says("Restart=");
    lab.deploy(&service("{exec: [sleep, infinity], user: ghost}")).exits(1).says("its user or group does not exist");
    lab.deploy(&service("{exec: ['true'], unit: {Service: {Type: oneshot, RemainAfterExit: yes}}}")).ok();
}
