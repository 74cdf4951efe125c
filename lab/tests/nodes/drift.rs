//! Changes made behind Stoker's back.

use crate::harness::{Lab, until};

const STACK: &str = "steps: {a: {nodes: all, settle: 0s, files: {/etc/app.conf: {content: \"right\\n\"}}, services: {app: {exec: [sleep, infinity]}}}}";

#[test]
fn drift_is_shown_by_status_and_plan_and_left_for_deploy_to_repair() {
    let lab = Lab::new(2);
    lab.deploy(STACK).ok();
    lab.sh(1, "echo wrong >/etc/app.conf");
    lab.sh(2, "systemctl stop app");
    until("the drift to be reported", || lab.run("status").stdout.contains("2 nodes with drift"));
    lab.run("status app")
        .ok()
        .says("n1: drift in a: /etc/app.conf was changed")
        .says("n2: drift in a: app.service is down");
    lab.run("plan . --exit-code").exits(3).says("    -wrong\n    +right\n").says("a on n2:\n  start app.service");
    assert_eq!(lab.sh(1, "cat /etc/app.conf"), "wrong\n");

    lab.run("deploy .").ok();
    lab.run("status app").never_says("drift");
    assert!(lab.holds(1, "grep right /etc/app.conf") && lab.holds(2, "systemctl is-active app"));
}

#[test]
fn drift_is_repaired_automatically_if_the_stack_says_so() {
    let lab = Lab::new(1);
    lab.deploy(&format!("drift: repair\n{STACK}")).ok();
    lab.sh(1, "rm /etc/app.conf");
    lab.await_that(1, "grep right /etc/app.conf");
    lab.run("status app --wait").ok();
    lab.sh(1, "systemctl stop app");
    lab.await_that(1, "systemctl is-active app");
    lab.run("history app").says("repair").says("on n1, /etc/app.conf was deleted").says("on n1, app.service is down");
}

#[test]
fn a_large_folder_arrives_whole_its_drift_is_seen_and_it_is_taken_off_again() {
    let lab = Lab::new(1);
    (0..600).for_each(|number| lab.file(&format!("tree/{}/{number}", number % 7), "x".repeat(number)));
    lab.deploy("steps: {tree: {nodes: all, files: {/srv/tree: {source: tree}}}}").ok();
    let list = "find . -type f | LC_ALL=C sort | xargs sha256sum";
    assert_eq!(lab.sh(1, &format!("cd /srv/tree; {list}")), lab.shell(&format!("cd tree; {list}")).ok().stdout);

    // Only then does the agent rely on inotify.
    lab.await_that(1, "test $(grep -h '^inotify' /proc/$(pgrep -o stoker-agent)/fdinfo/* | wc -l) -gt 8");
    lab.sh(1, "rm /srv/tree/1/8; mv /srv/tree/2 /srv/tree/moved; cp -a /srv/tree/moved /srv/tree/2");
    let await_drift = |drift: &str| until(drift, || lab.run("status app").stdout.contains(drift));
    await_drift("/srv/tree/1/8 was deleted");
    lab.sh(1, "rm -r /srv/tree/moved; echo >>/srv/tree/2/9");
    await_drift("/srv/tree/2/9 was changed");

    lab.run("destroy app --yes").ok();
    assert!(lab.holds(1, "test ! -e /srv/tree"));
}
