//! `apply` and `--local`, inside a node.

use crate::harness::{Lab, programs};

const STACK: &str = r#"name: solo
params: {word: {default: one}, password: {secret: true, generate: true}}
groups:
  web: {select: {role: web}, count: 3}
  database: {select: {role: database}, count: 1}
  replica: {select: {role: replica}, optional: true}
steps:
  data: {nodes: database, files: {/etc/solo/password: {content: "{{ params.password }}"}}}
  copy: {nodes: replica, files: {/etc/solo/replica: {content: "yes"}}}
  serve:
    nodes: web
    user: nobody
    settle: 0s
    files: {/etc/solo/word: {content: "{{ params.word }}"}}
    run: test "$WORD" != bad; while [ "$WORD" = slow ] && [ ! -e /go ]; do touch /tmp/waiting; sleep 0.05; done
    env: {WORD: "{{ params.word }}"}
    services: {solo: {exec: [sleep, infinity]}}
"#;

#[test]
fn one_machine_is_planned_applied_rolled_back_and_destroyed_with_no_server_and_not_while_it_is_enrolled() {
    let lab = Lab::unenrolled(1);
    let machine = lab.node(1);
    machine.copy(&programs().join("controller"), "/usr/local/bin").unwrap();
    lab.sh(1, "chmod +x /usr/local/bin/controller");
    machine.write("/srv/stack.yaml", STACK.as_bytes()).unwrap();
    let controller = |arguments: &str| lab.try_on(machine, &format!("cd /srv; controller {arguments}"));
    let word = || lab.sh(1, "cat /etc/solo/word");
    let is_at_rest = || lab.holds(1, "! pgrep -f '^/var/lib/stoker-local'");

    controller("--local plan .").ok().says("/etc/solo/word");
    controller("apply .").ok().says("solo revision 1 succeeded");
    assert!(is_at_rest() && lab.holds(1, "systemctl is-active solo && test ! -e /etc/solo/replica"));
    let password = lab.sh(1, "cat /etc/solo/password");
    lab.sh(1, "systemctl stop solo");
    controller("--local status solo").says("unhealthy");
    lab.sh(1, "systemctl start solo");
    controller("apply .").ok().never_says(" changed");
    controller("apply . -p word=two --label role=replica").ok();
    assert!(lab.holds(1, "test -e /etc/solo/replica"));
    controller("apply . -p word=bad").exits(1).says("whole log: controller --local logs");
    assert_eq!(word(), "two");
    controller("status").exits(2).says("pass --local");
    controller("--local rollback solo").ok();
    assert_eq!(word(), "one");

    controller("apply . -p word=slow --detach").ok().says("`controller --local status solo --wait`");
    lab.await_that(1, "test -e /tmp/waiting");
    lab.sh(1, "systemctl kill --signal KILL stoker-local-controller stoker-local-agent; touch /go");
    controller("--local status solo --wait").ok();
    assert_eq!((word(), lab.sh(1, "cat /etc/solo/password")), ("slow".into(), password));

    // As on a copy of its disk.
    lab.sh(
        1,
        "echo 0123456789abcdef0123456789abcdef >/other-id; mount --bind /other-id /etc/machine-id; hostname copy",
    );
    controller("apply . -p word=slow").ok().never_says(" changed");
    controller("--local backup /backup --unencrypted").ok();
    controller("restore /backup --state-dir /var/lib/stoker-local/controller").ok();
    controller("--local status solo").ok().says("healthy");

    let join = format!("stoker-agent join {}", lab.cluster.token(&[]).unwrap());
    lab.try_on(machine, &join).exits(1).says("has stacks from `controller apply`");
    controller("--local destroy solo --yes").ok();
    assert!(is_at_rest() && lab.holds(1, "! systemctl is-active solo && test ! -e /etc/solo"));
    lab.try_on(machine, &join).ok();
    controller("apply .").exits(2).says("this machine is enrolled");
}
