//! A cloud image: cloud-init, real reboots, dbus-broker and cgroup v2.

use lab::machine::VirtualMachine;

use super::{boot_id, cloud_machine, with_virtual_node};
use crate::harness::GATED;
use crate::packaged;

const REBOOTING: &str = r#"
name: app
params: {version: {}}
groups: {web: {select: {role: web}, count: 2}}
steps:
  serve:
    nodes: web
    reboot: "{{ params.version != '1' }}"
    files: {/srv/app/index.html: {content: "{{ params.version }}"}}
    sysctl: {vm.swappiness: "{{ params.version }}"}
    services: {app: {exec: [busybox, httpd, -f, -p, "8080", -h, /srv/app]}}
    check: {http: "http://127.0.0.1:8080/"}
"#;

/// On each line, how many of the two nodes answer.
const WATCH: &str = "
    until [ -e /tmp/stop ]; do
      for host in 11 12; do bash -c \"timeout 2 bash -c ': </dev/tcp/10.77.0.$host/8080' && echo up\" 2>/dev/null; done | wc -l
      sleep 0.3
    done
";

#[test]
fn machines_enrol_from_a_nocloud_disk_and_reboot_one_at_a_time_in_a_rollout() {
    let mut lab = packaged::bare(0);
    let user_data = Some(lab.run("cloud-init --label role=web --uses 2").ok().stdout);
    let settings = VirtualMachine { user_data, ..cloud_machine() };
    let machines = [(); 2].map(|()| lab.cluster.add_virtual(settings.clone()).unwrap());
    lab.file("stack.yaml", REBOOTING);
    let deploy = lab.start("deploy . -p version=1 --timeout 10m");
    machines.iter().for_each(|machine| machine.power_on().unwrap());
    deploy.wait().ok().says("2 changed");
    assert_eq!(
        lab.sh(1, "cloud-id; cloud-init status || { cloud-init status --long; exit 1; }"),
        "nocloud\nstatus: done\n"
    );
    assert!(lab.holds(1, "dpkg -s stoker-agent && ! test -e /etc/stoker/join-token"));

    let before = machines.each_ref().map(boot_id);
    let watch = lab.spawn(lab.cluster.controller.command(&["sh", "-c", WATCH]).unwrap());
    watch.await_text("2\n");
    lab.run("deploy . -p version=2").ok().says("2 changed");
    lab.on_controller("touch /tmp/stop");
    let answering = watch.wait().stdout;
    assert!(answering.contains("1\n") && !answering.contains("0\n"), "{answering}");
    for (machine, before) in machines.iter().zip(before) {
        assert_ne!(boot_id(machine), before);
        assert_eq!(machine.sh("sysctl -n vm.swappiness; curl -s 127.0.0.1:8080").unwrap(), "2\n2");
    }
    lab.run("deploy . -p version=2").ok().says("2 unchanged");
}

#[test]
fn a_step_outlasts_a_restart_of_dbus_broker_and_a_service_over_its_memory_limit_fails() {
    let lab = with_virtual_node(cloud_machine());
    assert_eq!(
        lab.sh(1, "systemctl show --value -p Id dbus; stat -fc %T /sys/fs/cgroup"),
        "dbus-broker.service\ncgroup2fs\n"
    );
    let stack = |megabytes: u32| {
        let hold = format!("import time; held = b'x' * ({megabytes} << 20); open('/run/held', 'w'); time.sleep(9999)");
        let service = format!(r#"{{exec: [python3, -c, "{hold}"], unit: {{Service: {{MemoryMax: 48M}}}}}}"#);
        let check = "{run: test -e /run/held, timeout: 60s}";
        format!("steps:\n  {GATED}\n  hold: {{nodes: all, services: {{hold: {service}}}, check: {check}}}")
    };

    lab.stack(&stack(8));
    let deploy = lab.start("deploy .");
    lab.await_that(1, "test -e /runs");
    lab.sh(1, "systemctl restart dbus-broker; touch /go");
    deploy.wait().ok();
    assert_eq!(lab.sh(1, "cat /runs /sys/fs/cgroup/system.slice/hold.service/memory.max"), "ran\n50331648\n");

    lab.sh(1, "rm /run/held");
    lab.deploy(&stack(200)).exits(1).says("out of memory").says("the rollback of app to revision 1 succeeded");
}
