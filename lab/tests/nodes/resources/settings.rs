//! `sysctl` and `unless`.

use super::{Contract, Revision, step};
use crate::harness::Lab;

/// Only the keys below `net` are a test node's own.
#[test]
fn a_sysctl_meets_the_contract() {
    let lab = Lab::new(1);
    lab.sh(1, "sysctl net.ipv4.tcp_keepalive_time=999");
    Contract {
        probe: "sysctl -n net.ipv4.tcp_keepalive_time; cat /etc/sysctl.d/*stoker* | grep -o '[0-9]*$'",
        first: Revision { parts: "sysctl: {net.ipv4.tcp_keepalive_time: 300}", state: "300 300" },
        second: Revision { parts: "sysctl: {net.ipv4.tcp_keepalive_time: 600}", state: "600 600" },
        planned: "set the sysctl net.ipv4.tcp_keepalive_time from 300 to 600",
        tamper: "sysctl net.ipv4.tcp_keepalive_time=5",
        drift: "the sysctl net.ipv4.tcp_keepalive_time was changed",
        removed: "999",
    }
    .verify(&lab);
}

#[test]
fn a_sysctl_is_set_at_boot_and_a_misspelt_one_fails_the_step() {
    let lab = Lab::new(1);
    lab.deploy(&step("sysctl: {net.ipv4.tcp_keepalive_time: 300, net.ipv4.ip_forward: true}")).ok();
    lab.sh(1, "sysctl net.ipv4.tcp_keepalive_time=5; systemctl restart systemd-sysctl");
    assert_eq!(lab.sh(1, "sysctl -n net.ipv4.tcp_keepalive_time net.ipv4.ip_forward"), "300\n1\n");
    lab.deploy(&step("sysctl: {net.ipv4.tcp_keepalive: 300}")).exits(1).says("the kernel has no such setting");
}

#[test]
fn unless_alone_says_whether_a_script_runs() {
    let lab = Lab::new(1);
    lab.sh(1, "touch /done");
    lab.deploy(&step("unless: test -e /done, run: echo ran >>/runs; touch /done")).ok();
    assert!(!lab.holds(1, "test -e /runs"));
    lab.sh(1, "rm /done");
    lab.run("plan . --exit-code").exits(3).says("run the script: its `unless` fails");
    lab.run("deploy .").ok();
    lab.run("deploy .").ok().says("1 unchanged");
    assert_eq!(lab.sh(1, "cat /runs"), "ran\n");

    lab.deploy(&step("unless: test -e /other, run: 'true'")).exits(1).says("the script has run, and yet");
}

#[test]
fn a_sysctl_that_the_kernel_does_not_take_back_stops_no_removal() {
    let lab = Lab::new(1);
    // The range must not start below the first unprivileged port.
    let range = "net.ipv4.ip_local_port_range: [50000, 60000]";
    let values = || lab.sh(1, "cd /proc/sys/net/ipv4; cat ip_local_port_range ip_unprivileged_port_start");
    let before = values();
    lab.deploy(&step(&format!("sysctl: {{{range}, net.ipv4.ip_unprivileged_port_start: 40000}}"))).ok();
    lab.run("destroy app --yes").ok();
    assert_eq!(values(), before);

    lab.deploy(&step(&format!("sysctl: {{{range}}}"))).ok();
    lab.sh(1, "echo 40000 >/proc/sys/net/ipv4/ip_unprivileged_port_start");
    let run = lab.run("destroy app --yes --json").ok().json();
    lab.run(&format!("logs {}", run["run"].as_str().unwrap()))
        .says("ip_local_port_range keeps its value until the next boot");
    assert!(!lab.holds(1, "ls /etc/sysctl.d/zz-stoker.*"));
}
