//! Debian's SELinux policy, enforcing.

use lab::machine::VirtualMachine;

use super::{BUSYBOX_ROOT, install, server, with_virtual_node};
use crate::harness::Lab;

fn enforcing() -> Lab {
    let lab = with_virtual_node(VirtualMachine { selinux: true, ..server() });
    // The denials so far are those of Debian's own boot.
    assert_eq!(lab.sh(1, "getenforce; : >/var/log/audit/audit.log"), "Enforcing\n");
    lab
}

/// Debian's policy denies these programs such things with or without Stoker, and each works all the same.
const DENIED_ANYWAY: [&str; 4] = [
    "haproxy_t.*:(usr_t|sysctl_vm_t|urandom_device_t):",
    "dac_read_search.*useradd_t",
    "scontext=[^ ]*:systemd_generator_t:",
    "scontext=[^ ]*:syslogd_t:",
];

#[track_caller]
fn assert_no_denial(lab: &Lab) {
    let expected = DENIED_ANYWAY.join("|");
    let denials = format!("grep 'avc: *denied' /var/log/audit/audit.log | grep -Ev 'permissive=1|{expected}' || true");
    assert_eq!(lab.sh(1, &denials), "");
}

fn types(lab: &Lab, paths: &str) -> String {
    lab.sh(1, &format!("stat -c %C {paths} | cut -d: -f3 | xargs"))
}

const SITE: &str = r#"
params: {text: {}}
steps:
  site:
    nodes: all
    users: {ops: {ssh_keys: ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"]}}
    files:
      /srv/www/site/index.html: {content: "{{ params.text }}"}
      /srv/www/release: {source: release.tar, unpack: true}
      /data/index.html: {content: "{{ params.text }}"}
      /data/release: {source: release.tar, unpack: true}
      /etc/nginx/sites-available/default: {content: "server { listen 80; root /srv/www; location /data { root /; } }"}
      /etc/hosts: {block: "10.0.0.1 {{ params.text }}"}
    services: [nginx]
    check: {http: "http://127.0.0.1/site/", body: "{{ params.text }}"}
"#;

#[test]
fn a_confined_service_reads_new_and_replaced_files_and_those_in_a_folder_with_a_custom_label() {
    let lab = enforcing();
    lab.shell("echo packed >page; tar -cf release.tar page").ok();
    lab.sh(1, "mkdir /data; chcon -t httpd_sys_content_t /data");
    lab.stack(SITE);
    for text in ["one", "two"] {
        lab.run(&format!("deploy . -p text={text}")).ok();
        let served = lab
            .sh(1, "cd /; for path in site/ data/ release/page data/release/page; do curl -sS 127.0.0.1/$path; done");
        assert_eq!(served, format!("{text}{text}packed\npacked\n"));
    }
    assert!(lab.holds(1, "ps -eZ | grep 'httpd_t.*nginx'"));
    assert_eq!(types(&lab, "/etc/hosts /home/ops/.ssh/authorized_keys"), "net_conf_t ssh_home_t\n");
    assert_eq!(lab.sh(1, "restorecon -nvR /srv /etc/nginx /etc/systemd/system /etc/passwd /etc/shadow /home"), "");
    lab.run("destroy app --yes").ok();
    assert_eq!(lab.sh(1, "restorecon -nvR /etc/nginx /etc/hosts"), "");
    assert_no_denial(&lab);
}

const BALANCED: &str = r#"
params: {version: {}}
steps:
  api:
    nodes: all
    files: {/srv/api/index.html: {content: "{{ params.version }}"}}
    services: {api: {exec: [busybox, httpd, -f, -p, "7001", -h, /srv/api], env: {VERSION: "{{ params.version }}"}}}
    check: {tcp: 7001}
  balancer: {nodes: all, use: haproxy, with: {backends: "{{ steps.api.nodes }}", backend_port: 7001, port: 7000}}
  firewall: {nodes: all, use: firewall, with: {allow: [{ports: [7000]}]}}
"#;

#[test]
fn haproxy_reaches_its_backends_on_any_port_behind_the_firewall_and_after_a_reboot() {
    let lab = enforcing();
    lab.stack(BALANCED);
    for version in ["1", "2"] {
        lab.run(&format!("deploy . -p version={version}")).ok();
        assert_eq!(lab.on_controller("curl -sS 10.77.0.11:7000"), version);
    }
    assert!(lab.holds(1, "ps -eZ | grep 'haproxy_t.*haproxy' && systemctl reload haproxy"));
    assert_no_denial(&lab);

    lab.file("reboot", "name: reboot\ngroups: {all: {select: {}}}\nsteps: {a: {nodes: all, reboot: true}}");
    lab.run("deploy reboot").ok();
    lab.await_that(1, "curl -sf 127.0.0.1:7000");
    lab.run("deploy . -p version=2").ok().says("3 unchanged");
}

/// The modules' own images cannot be had here. This one uses each volume that it is given as the module's program
/// would, and then answers the module's check.
const STAND_IN: &str = r#"#!/bin/sh -e
for file in /etc/coredns/* /fluentd/etc/* /etc/telegraf/* /conf/* /data/myid /hostfs/proc/1/mounts /var/log/dpkg.log; do
  [ ! -d "/$(echo "$file" | busybox cut -d/ -f2,3)" ] && [ ! -e "$file" ] || busybox cat "$file" >/dev/null
done
for folder in /data /var/lib/fluentd-*; do
  [ ! -d "$folder" ] || busybox touch "$folder/written"
done
trap exit TERM
if [ -d /conf ]; then busybox nc -ll -p 2181 -e /bin/sh -c 'read -r command; echo Mode: standalone' & fi
if [ -d /etc/coredns ]; then busybox httpd -f -p 8181 -h /www & fi
if [ -d /etc/telegraf ]; then busybox httpd -f -p 9273 -h /www & fi
if [ -d /var/lib/fluentd-logger ]; then busybox httpd -f -p 24221 -h /www & fi
if [ -d /var/lib/fluentd-aggregator ]; then busybox httpd -f -p 24220 -h /www & fi
wait
"#;

const MODULES: &str = r#"
steps:
  zookeeper: {nodes: all, use: zookeeper, with: {image: localhost/stand-in}}
  dns: {nodes: all, use: coredns, with: {image: localhost/stand-in, ready_port: 8181}}
  metrics: {nodes: all, use: telegraf, with: {image: localhost/stand-in, port: 9273}}
  aggregator:
    nodes: all
    use: fluentd-aggregator
    with: {image: localhost/stand-in, monitor_port: 24220, shared_key: a-shared-key, elasticsearch: {host: es.test}}
  logger:
    nodes: all
    use: fluentd-logger
    with: {image: localhost/stand-in, monitor_port: 24221, shared_key: a-shared-key, aggregator: "{{ groups.all }}"}
"#;

#[test]
fn the_modules_containers_can_use_their_volumes() {
    let lab = enforcing();
    lab.node(1).write("/tmp/root/start", STAND_IN.as_bytes()).unwrap();
    lab.sh(1, "cd /tmp/root; chmod +x start; mkdir -p www/api; touch www/ready www/metrics www/api/plugins.json");
    // Debian's policy lets the engine itself neither relabel nor mount a volume. The RPM family's does not confine it.
    lab.sh(1, &format!("{BUSYBOX_ROOT} rm /usr/bin/docker; semanage permissive --add podman_t"));
    // As a service, so that the engine's files get their labels.
    let import = r#"podman import --change 'ENTRYPOINT ["/start"]' /var/tmp/image.tar localhost/stand-in"#;
    lab.sh(1, &format!("tar -C /tmp/root -cf /var/tmp/image.tar .; systemd-run --wait {import}"));
    lab.sh(1, ": >/var/log/audit/audit.log");
    let deployed = lab.deploy(MODULES);
    // The denials and the journal say more than a failed check does.
    println!("{}", lab.sh(1, "journalctl --lines 40 --output cat"));
    assert_no_denial(&lab);
    deployed.ok();
    assert!(lab.holds(1, "ps -eZ | grep container_t"));
    lab.sh(1, "ls /var/lib/zookeeper/written /var/lib/fluentd-aggregator/written /var/lib/fluentd-logger/written");
}

#[test]
fn apply_runs_its_copies_of_the_program() {
    let lab = enforcing();
    install(lab.node(1), "stoker-controller");
    let stack = "name: solo\ngroups: {all: {select: {}}}\nsteps: {a: {nodes: all, files: {/etc/solo: {content: x}}}}";
    lab.node(1).write("/srv/stack.yaml", stack.as_bytes()).unwrap();
    assert_eq!(lab.sh(1, "stoker-agent leave; controller apply /srv >&2; cat /etc/solo"), "x");
    assert_eq!(types(&lab, "/var/lib/stoker-local/stoker-local-*"), "bin_t bin_t\n");
}
