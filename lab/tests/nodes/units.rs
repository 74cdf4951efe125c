//! Units other than plain services, other names for a unit, and units that several stacks share.

use crate::harness::Lab;

const SOCKET: &str = r#"
params: {version: {default: 1}, port: {default: 8105}, services: {default: sk.socket}}
steps:
  sock:
    nodes: all
    settle: 300ms
    files:
      /opt/sk.py:
        content: |
          import socket
          listening = socket.socket(fileno=3)
          while True:
              client, _ = listening.accept()
              client.recv(999); client.sendall(b"HTTP/1.0 200 OK\r\n\r\nversion {{ params.version }}"); client.close()
      /etc/systemd/system/sk.service: {content: "[Service]\nExecStart=/usr/bin/python3 /opt/sk.py\n"}
      /etc/systemd/system/sk.socket: {content: "[Socket]\nListenStream={{ params.port }}\n[Install]\nWantedBy=sockets.target\n"}
    services: "{{ params.services | split(',') }}"
    check: {http: "http://127.0.0.1:{{ params.port }}/", timeout: 3s}
"#;

fn invocation(lab: &Lab, unit: &str) -> String {
    lab.sh(1, &format!("systemctl show --value -p InvocationID {unit}"))
}

#[test]
fn a_socket_activated_service_is_updated_rolled_back_and_removed() {
    let lab = Lab::new(1);
    lab.stack(SOCKET);
    for services in ["sk.socket", "sk.socket,sk.service", "sk.service,sk.socket"] {
        let deploy = |params: &str| lab.run(&format!("deploy . --reset-params -p services={services} {params}"));
        deploy("-p version=1").ok();
        let listening = invocation(&lab, "sk.socket");
        deploy("-p version=2").ok();
        assert_eq!(lab.sh(1, "curl -s localhost:8105"), "version 2");
        assert_eq!(invocation(&lab, "sk.socket"), listening, "new code must not close the socket");

        deploy("-p version=3 -p port=8106").ok();
        assert_eq!(lab.sh(1, "curl -s localhost:8106"), "version 3");
        deploy("-p version=\"é\" -p port=8107").exits(1);
        assert_eq!(lab.sh(1, "curl -s localhost:8106"), "version 3");

        lab.run("destroy app --yes").ok();
        assert!(!lab.holds(1, "pgrep -f '^/usr/bin/python3 /opt/sk.py' || systemctl is-active sk.socket"));
    }
}

fn with_units(files: &[(&str, &str)], services: &str) -> String {
    let files: Vec<_> =
        files.iter().map(|(name, text)| format!("/etc/systemd/system/{name}: {{content: {text:?}}}")).collect();
    format!("steps: {{a: {{nodes: all, settle: 1s, files: {{{}}}, services: {services}}}}}", files.join(", "))
}

#[test]
fn a_timer_fails_its_step_if_its_job_cannot_run() {
    let lab = Lab::new(1);
    let deploy = |when: &str, program: &str| {
        let timer = format!("[Timer]\nOnActiveSec={when}\nAccuracySec=1ms\n[Install]\nWantedBy=timers.target\n");
        let job = format!("[Service]\nType=oneshot\nExecStart={program}\n");
        lab.deploy(&with_units(&[("job.timer", &timer), ("job.service", &job)], "[job.timer]"))
    };
    deploy("1h", "/does/not/exist").exits(1).says("it starts job.service, whose program /does/not/exist is missing");
    deploy("1h", "/etc/passwd").exits(1).says("cannot be executed");
    deploy("100ms", "/bin/sh -c 'echo broken; exit 3'").exits(1).says("job.service, which has failed").says("| broken");
    deploy("1h", "/bin/false").ok();

    // A run that fails later is the job's matter. New code does not set the timer back either.
    lab.sh(1, "systemctl start job.service || true");
    let waiting = invocation(&lab, "job.timer");
    deploy("1h", "/bin/false").ok();
    assert_eq!(lab.states(), ["unchanged"]);
    deploy("1h", "true").ok();
    assert_eq!(invocation(&lab, "job.timer"), waiting);
}

#[test]
fn a_target_is_only_as_healthy_as_its_members() {
    let lab = Lab::new(1);
    let deploy = |part: &str, wanted: &str| {
        let target = "[Unit]\nWants=part.service wanted.service\n[Install]\nWantedBy=multi-user.target\n";
        let part = format!("[Unit]\nPartOf=app.target\n[Service]\nExecStart={part}\n");
        let wanted = format!("[Service]\nExecStart={wanted}\n");
        lab.deploy(&with_units(
            &[("app.target", target), ("part.service", &part), ("wanted.service", &wanted)],
            "[app.target]",
        ))
    };
    deploy("/bin/false", "/bin/sleep 9001")
        .exits(1)
        .says("its member part.service has failed: it exited with status 1");
    deploy("/bin/sleep 0.5", "/bin/sleep 9001").exits(1).says("its member part.service is down");
    deploy("/bin/sleep 9000", "/bin/sleep 9002").ok();
    assert_eq!(lab.sh(1, "pgrep -af '^/bin/sleep 900' | cut -d' ' -f3 | sort"), "9000\n9002\n");

    let other = lab.main_pid(1, "wanted");
    lab.sh(1, "systemctl kill -s KILL part");
    until_status_says(&lab, "app.target is not working: its member part.service has failed");
    deploy("/bin/sleep 9000", "/bin/sleep 9002").ok();
    assert!(lab.holds(1, "systemctl is-active part"));
    assert_eq!(lab.main_pid(1, "wanted"), other);

    lab.run("destroy app --yes").ok();
    assert!(!lab.holds(1, "pgrep -f '^/bin/sleep 900'"));
}

fn until_status_says(lab: &Lab, text: &str) {
    crate::harness::until(text, || lab.run("status app").stdout.contains(text));
}

#[test]
fn debians_postgresql_fails_its_step_when_its_cluster_does() {
    let lab = Lab::new(1);
    let folder = lab.sh(1, "pg_lsclusters -h | grep -q . || pg_createcluster $(ls /usr/lib/postgresql) main >&2; echo /etc/postgresql/*/main");
    let deploy = |setting: &str| {
        let files = format!("{}/conf.d/app.conf: {{content: {setting}}}", folder.trim());
        lab.deploy(&format!("steps: {{db: {{nodes: all, settle: 1s, files: {{{files}}}, services: [postgresql]}}}}"))
    };
    deploy("work_mem = 8MB").ok();
    deploy("work_mem = nonsense").exits(1).says("postgresql.service is not working: its member postgresql@");
    assert_eq!(lab.sh(1, "cd /; runuser -u postgres -- psql -Atc 'show work_mem'"), "8MB\n");
}

#[test]
fn a_mount_is_made_anew_only_when_its_own_unit_changes() {
    let lab = Lab::new(1);
    let deploy = |size: &str, other: &str| {
        let mount = format!("[Mount]\nWhat=tmpfs\nWhere=/srv/data\nType=tmpfs\nOptions=size={size}\n");
        lab.deploy(&with_units(&[("srv-data.mount", &mount), (other, "# text")], "[srv-data.mount]")).ok()
    };
    deploy("1m", "one.txt");
    lab.sh(1, "touch /srv/data/kept");
    deploy("1m", "two.txt");
    assert!(lab.holds(1, "test -e /srv/data/kept"));
    deploy("2m", "two.txt");
    assert!(lab.holds(1, "grep '/srv/data .*size=2048k' /proc/mounts"));

    lab.sh(1, "systemd-run --unit=user --service-type=exec sh -c 'cd /srv/data; touch in-use; exec sleep infinity'");
    lab.await_that(1, "test -e /srv/data/in-use");
    let changed = "[Mount]\nWhat=tmpfs\nWhere=/srv/data\nType=tmpfs\n";
    lab.deploy(&with_units(&[("srv-data.mount", changed)], "[srv-data.mount]"))
        .exits(1)
        .says("srv-data.mount did not stop for its restart")
        .says("the rollback of app to revision 3 succeeded");
    lab.run("destroy app --yes").exits(1).says("srv-data.mount did not stop; is it in use?");
    lab.sh(1, "systemctl stop user");
    lab.run("destroy app --yes").ok();
    assert!(!lab.holds(1, "grep /srv/data /proc/mounts"));
}

fn in_state(unit: &str, state: &str) -> String {
    format!("steps: {{a: {{nodes: all, settle: 100ms, services: {{{unit}: {{state: {state}}}}}}}}}")
}

fn deploy_other(lab: &Lab, steps: &str) -> crate::harness::Ended {
    lab.file("other/stack.yaml", format!("name: other\ngroups: {{all: {{select: {{}}}}}}\n{steps}"));
    lab.run("deploy other")
}

const WITH_ALIAS: &str =
    "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\nAlias=nick.service\n";

#[test]
fn an_alias_stands_for_its_unit_at_boot_and_between_stacks() {
    let lab = Lab::new(1);
    lab.node(1).write("/lib/systemd/system/real.service", WITH_ALIAS.as_bytes()).unwrap();
    lab.sh(1, "systemctl enable --now real");
    let state = || lab.sh(1, "systemctl is-enabled real || true; systemctl is-active real || true");

    lab.deploy(&in_state("nick", "stopped")).ok();
    assert_eq!(state(), "disabled\ninactive\n");
    deploy_other(&lab, &in_state("real", "running"))
        .exits(1)
        .says("real.service and nick.service are one unit, and the step app/a wants it stopped");
    // The alias has gone with the unit's other links.
    lab.sh(1, "systemctl daemon-reload");
    lab.deploy(&in_state("nick", "running")).ok();
    assert_eq!(state(), "enabled\nactive\n");
    lab.run("destroy app --yes").ok();
    assert_eq!(state(), "enabled\nactive\n");

    lab.sh(
        1,
        "systemctl disable --now real; ln -s real.service /lib/systemd/system/nick.service; systemctl daemon-reload",
    );
    lab.deploy(&in_state("nick", "running")).ok();
    deploy_other(&lab, &in_state("real", "running")).ok();
    let pid = lab.main_pid(1, "real");
    lab.run("destroy app --yes").ok();
    assert_eq!((state(), lab.main_pid(1, "real")), ("enabled\nactive\n".into(), pid));
    lab.run("destroy other --yes").ok();
    assert_eq!(state(), "disabled\ninactive\n");
}

#[test]
fn an_alias_that_went_with_its_units_removal_works_again_with_its_settings() {
    let lab = Lab::new(1);
    lab.node(1).write("/lib/systemd/system/real.service", WITH_ALIAS.as_bytes()).unwrap();
    lab.sh(1, "systemctl enable real; rm /etc/systemd/system/multi-user.target.wants/real.service");
    lab.deploy(&in_state("nick", "stopped")).ok();
    lab.run("destroy app --yes").ok();
    lab.sh(1, "systemctl disable real");
    lab.deploy("steps: {a: {nodes: all, settle: 100ms, services: {nick: {env: {MARK: set}}}}}").ok();
    assert!(lab.holds(1, &format!("grep -q MARK=set /proc/{}/environ", lab.main_pid(1, "real").trim())));
}

const INIT_SCRIPT: &str = "#!/bin/sh
### BEGIN INIT INFO
# Provides: old
# Default-Start: 2 3 4 5
# Default-Stop: 0 1 6
### END INIT INFO
# pidfile: /run/old.pid
case $1 in start) sleep infinity & echo $! >/run/old.pid;; esac
";

#[test]
fn an_init_script_is_enabled_and_disabled_in_its_runlevels() {
    let lab = Lab::new(1);
    lab.node(1).write("/etc/init.d/old", INIT_SCRIPT.as_bytes()).unwrap();
    lab.sh(1, "chmod +x /etc/init.d/old; update-rc.d old defaults; systemctl daemon-reload; systemctl start old");
    let link = || lab.sh(1, "ls /etc/rc3.d /etc/systemd/system/multi-user.target.wants | grep old");
    lab.deploy(&in_state("old", "stopped")).ok();
    assert_eq!(link(), "K01old\n");
    lab.deploy(&in_state("old", "running")).ok();
    assert_eq!(link(), "S01old\n");
    lab.deploy(&in_state("old", "stopped")).ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(link(), "S01old\n");
}

#[test]
fn a_shared_nginx_comes_back_when_the_stack_that_broke_it_is_rolled_back_or_destroyed() {
    let lab = Lab::new(1);
    deploy_other(&lab, "steps: {web: {nodes: all, settle: 100ms, services: [nginx], check: {tcp: 80}}}").ok();
    let broken = "files: {/etc/nginx/conf.d/app.conf: {content: nonsense}}";
    let in_one_step = format!("steps: {{a: {{nodes: all, {broken}, services: [nginx]}}}}");
    let in_two_steps =
        format!("steps: {{a: {{nodes: all, {broken}}}, b: {{nodes: all, needs: [a], services: [nginx]}}}}");
    let assert_serves = || {
        assert!(lab.holds(1, "curl -s localhost"));
        lab.run("deploy other").ok();
        assert_eq!(lab.run("status other --json").ok().stdout.matches("\"changed\"").count(), 0);
    };
    let without_needs = format!(
        "steps: {{a: {{nodes: all, {broken}}}, b: {{nodes: all, files: {{/etc/b: {{content: b}}}}, services: [nginx]}}}}"
    );
    for steps in [in_one_step, in_two_steps, without_needs] {
        lab.deploy(&steps).exits(1);
        assert!(!lab.holds(1, "curl -s localhost"));
        lab.run("destroy app --yes").ok();
        assert_serves();

        lab.deploy("steps: {a: {nodes: all, files: {/etc/nginx/conf.d/app.conf: {content: '# fine'}}}}").ok();
        lab.deploy(&steps).exits(1).says("the rollback of app to revision").says("succeeded");
        assert_serves();
        lab.run("destroy app --yes").ok();
    }

    lab.deploy(&format!("steps: {{a: {{nodes: all, {broken}, run: systemctl restart nginx}}}}")).exits(1);
    lab.run("destroy app --yes").ok();
    assert_serves();
}

#[test]
fn a_unit_that_refuses_to_be_stopped_is_started_and_removed() {
    let lab = Lab::new(1);
    let stack = |seconds| {
        format!(
            "steps: {{a: {{nodes: all, settle: 100ms, services: {{firm: {{exec: [sleep, '{seconds}'], unit: {{Unit: {{RefuseManualStop: 'yes'}}}}}}}}}}}}"
        )
    };
    lab.deploy(&stack(9000)).ok();
    assert!(lab.holds(1, "systemctl is-active firm"));
    lab.deploy(&stack(9001))
        .exits(1)
        .says("firm.service has RefuseManualStop, so it cannot be restarted")
        .says("the rollback of app to revision 1 succeeded");
    lab.run("destroy app --yes").ok();
    assert!(!lab.holds(1, "pgrep -f '^sleep 900'"));
}

/// Turns the ledger of one step into what the first release would have written.
const AS_FIRST_RELEASE: &str = r#"cd /var/lib/stoker-agent; python3 - <<'END'
import json
index = json.load(open('ledger.json'))
[(key, stored)] = index['inline'].items()
step, owned = stored['record'], stored['owned']
by_path = lambda inputs: {input['file']: value for input, value in inputs}
step.update(slots=step['paths'], inputs=by_path(step['inputs']), script_started=False, once=False, outputs=None)
for unit in owned['units'].values():
    unit.update(was_enabled=False, started_with=by_path(unit['started_with']))
json.dump({'format': 1, 'steps': {key: step}, **index['node'], **owned}, open('ledger.json', 'w'))
END
rm -r ledger
systemctl restart stoker-agent"#;

#[test]
fn what_the_first_release_applied_is_removed_without_disabling_or_deleting_what_was_there() {
    let lab = Lab::new(1);
    lab.node(1).write("/lib/systemd/system/real.service", WITH_ALIAS.as_bytes()).unwrap();
    lab.node(1).write("/etc/init.d/old", INIT_SCRIPT.as_bytes()).unwrap();
    lab.sh(1, "chmod +x /etc/init.d/old; update-rc.d old defaults; systemctl enable --now real; systemctl start old");
    lab.sh(1, "echo old >/etc/a; setfacl -m u:daemon:rw /etc/a");
    let files = "{/etc/a: {content: new}, /etc/b: {absent: true}}";
    lab.deploy(&format!("steps: {{a: {{nodes: all, settle: 100ms, files: {files}, services: [nick, old]}}}}")).ok();
    lab.sh(1, AS_FIRST_RELEASE);
    lab.sh(1, "touch /etc/b");
    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "systemctl is-enabled real && test -L /etc/rc3.d/S01old && test -e /etc/b"));
    assert!(lab.holds(1, "grep old /etc/a && getfacl /etc/a | grep user:daemon:rw"));
    assert_eq!(lab.sh(1, "ls /var/lib/stoker-agent/backups"), "");
}

#[test]
fn a_path_unit_needs_its_program_and_is_not_restarted_for_new_code() {
    let lab = Lab::new(1);
    let deploy = |program: &str| {
        let path = "[Path]\nPathChanged=/run/inbox\n[Install]\nWantedBy=paths.target\n";
        let job = format!("[Service]\nType=oneshot\nExecStart={program}\n");
        lab.deploy(&with_units(&[("job.path", path), ("job.service", &job)], "[job.path]"))
    };
    deploy("/does/not/exist").exits(1).says("job.path is not working: it starts job.service, whose program");
    deploy("/bin/true").ok();
    let watching = invocation(&lab, "job.path");
    deploy("/bin/touch /handled").ok();
    assert_eq!(invocation(&lab, "job.path"), watching);
    lab.sh(1, "echo >/run/inbox");
    lab.await_that(1, "test -e /handled");
}

#[test]
fn a_system_bus_that_does_not_answer_fails_the_task() {
    let lab = Lab::new(1);
    lab.sh(1, "pkill -STOP -x dbus-daemon");
    lab.run("exec --all -- true").exits(1).says("systemd did not answer over the system bus within 1m");
    lab.sh(1, "pkill -CONT -x dbus-daemon");
    lab.run("exec --all -- true").ok();
}

#[test]
fn a_service_that_has_refused_a_reload_is_not_restarted_by_the_next_deploy() {
    let lab = Lab::new(1);
    lab.sh(1, "systemctl start nginx");
    let pid = lab.main_pid(1, "nginx");
    let deploy = |text: &str| {
        let file = format!("files: {{/etc/nginx/conf.d/a.conf: {{content: '{text}'}}}}");
        lab.deploy(&format!(
            "steps: {{a: {{nodes: all, settle: 0s, {file}, services: {{nginx: {{on_change: reload}}}}}}}}"
        ))
    };
    for _ in 0..2 {
        deploy("typo;").exits(1).says("nginx.service did not reload");
    }
    deploy("server { listen 8001; }").ok();
    lab.await_that(1, "curl -s 127.0.0.1:8001");
    deploy("typo;").exits(1).says("the rollback of app to revision");
    assert_eq!(lab.main_pid(1, "nginx"), pid);
}

#[test]
fn a_drop_in_or_a_users_groups_restart_a_service_that_is_otherwise_reloaded() {
    let lab = Lab::new(1);
    let deploy = |limit: u32, groups: &str| {
        lab.deploy(&format!(
            r#"steps: {{a: {{nodes: all, settle: 0s, users: {{app: {{groups: [{groups}]}}}},
            files: {{/etc/systemd/system/app.service.d/limit.conf: {{content: "[Service]\nLimitNOFILE={limit}\n"}}}},
            services: {{app: {{exec: [env, --ignore-signal=HUP, sleep, infinity], user: app, on_change: reload}}}}}}}}"#
        ))
        .ok();
        let process = format!("/proc/{}", lab.main_pid(1, "app").trim());
        lab.sh(1, &format!("awk '/open files/ {{ print $4 }}' {process}/limits; grep ^Groups {process}/status | wc -w"))
    };
    assert_eq!([deploy(500, ""), deploy(600, ""), deploy(600, "adm")], ["500\n2\n", "600\n2\n", "600\n3\n"]);
}

#[test]
fn neither_a_socket_nor_a_generator_starts_the_service_of_a_drained_node() {
    let lab = Lab::new(1);
    lab.sh(
        1,
        r"pg_lsclusters -h | grep -q . || pg_createcluster 15 main; cd /etc/systemd/system
        printf '[Service]\nExecStart=/bin/sleep infinity\n' >sk.service
        printf '[Socket]\nListenStream=8105\n[Install]\nWantedBy=sockets.target\n' >sk.socket
        systemctl daemon-reload; systemctl enable postgresql; systemctl enable --now sk.socket",
    );
    lab.deploy("steps: {a: {nodes: all, settle: 0s, services: [sk, postgresql@15-main]}}").ok();
    let states = || lab.sh(1, "systemctl is-active sk.socket sk postgresql@15-main | xargs");
    let is_clean = || lab.holds(1, "! ls /etc/systemd/system/*.d/stoker-keep-down.conf");
    lab.run("node drain n1").ok();
    assert_eq!(states(), "inactive inactive inactive\n");
    crate::joining::restart(lab.node(1));
    lab.node(1).await_boot().unwrap();
    assert!(lab.holds(1, "journalctl --boot --unit postgresql@15-main | grep 'Assertion failed'"));
    assert_eq!(states(), "inactive inactive inactive\n");
    lab.await_agent(1, "connected");
    lab.run("node resume n1").ok();
    assert_eq!((states(), is_clean()), ("active active active\n".into(), true));

    lab.run("node drain n1").ok();
    lab.run("destroy app --yes").ok();
    lab.run("node resume n1").ok();
    lab.await_that(1, "! ls /etc/systemd/system/*.d/stoker-keep-down.conf && systemctl is-active sk.socket");
}
