//! How a machine becomes a node, and stops being one.

use lab::machine::Machine;

use crate::harness::{Ended, Lab, until};

/// Has real cloud-init run at the machine's next boot, with the NoCloud source alone. `modules` are those of its last
/// stage, after the user's scripts.
pub fn seed(machine: &Machine, user_data: &str, modules: &str) {
    let settings = format!(
        "datasource_list: [NoCloud, None]\nnetwork: {{config: disabled}}\n\
         cloud_init_modules: [write-files, set_hostname, update_etc_hosts]\n\
         cloud_config_modules: [runcmd]\ncloud_final_modules: [scripts-user, {modules}]\n"
    );
    machine.write("/etc/cloud/cloud.cfg.d/99-lab.cfg", settings.as_bytes()).unwrap();
    machine.write("/var/lib/cloud/seed/nocloud/user-data", user_data.as_bytes()).unwrap();
    let meta_data = format!("instance-id: {0}\nlocal-hostname: {0}\n", machine.name);
    machine.write("/var/lib/cloud/seed/nocloud/meta-data", meta_data.as_bytes()).unwrap();
    machine.sh("rm /etc/cloud/cloud-init.disabled").unwrap();
}

pub fn restart(machine: &Machine) {
    machine.cut_power().and_then(|()| machine.power_on()).unwrap();
}

/// Restarts a seeded machine, and waits until cloud-init has finished without an error.
pub fn restart_through_cloud_init(machine: &Machine) {
    restart(machine);
    machine.await_boot().unwrap();
    machine.sh("cloud-init status --wait").unwrap();
}

fn agent(lab: &Lab, node: usize, command: &str) -> Ended {
    lab.try_on(lab.node(node), command)
}

#[test]
fn join_starts_the_service_status_says_how_it_is_and_leave_frees_the_name() {
    let lab = Lab::unenrolled(2);
    lab.sh(1, "systemctl disable --now stoker-agent");
    agent(&lab, 1, "stoker-agent status").exits(1).says("enrolled: no").says("not running");
    lab.cluster.enrol(&lab.cluster.nodes[..1], &[]).unwrap();
    assert!(lab.holds(1, "systemctl is-enabled stoker-agent"));
    lab.await_agent(1, "connected to 10.77.0.2:7470 (controller ");
    agent(&lab, 1, "stoker-agent status").ok().says("enrolled: as n1");
    lab.deploy("steps: {a: {nodes: all, settle: 0s, services: {app: {exec: [sleep, infinity]}}}}").ok();

    lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
    lab.await_agent(1, "not connected: cannot reach the controller at 10.77.0.2:7470: Connection refused");
    lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();

    lab.sh(1, "cp -a /var/lib/stoker-agent /old");
    agent(&lab, 1, "stoker-agent leave").ok().says("that name is free");
    agent(&lab, 1, "stoker-agent leave").ok().says("not enrolled");
    assert!(lab.holds(
        1,
        "systemctl is-active app && ! systemctl is-active stoker-agent && ! grep -rl PRIVATE /var/lib/stoker-agent"
    ));
    lab.sh(1, "systemd-run stoker-agent --state-dir /old run");
    until("the old key to be refused", || {
        agent(&lab, 1, "stoker-agent --state-dir /old status").stdout.contains("not enrolled with this key")
    });

    lab.run("plan .").exits(2).says("the group all is empty");
    agent(&lab, 2, &format!("stoker-agent join {} --name n1", lab.cluster.token(&["role=other"]).unwrap())).ok();
    lab.run("deploy .").ok();
    assert!(lab.holds(2, "systemctl is-active app"));
}

#[test]
fn a_token_that_was_left_is_used_once_the_controller_is_there_and_then_deleted() {
    let lab = Lab::unenrolled(1);
    let leave = |text: String| lab.node(1).write("/etc/stoker/join-token", text.as_bytes()).unwrap();
    leave(lab.run("token create --ttl 1ms").ok().stdout);
    lab.await_agent(1,
        "not enrolled: cannot use /etc/stoker/join-token: the controller at 10.77.0.2:7470 did not enrol n1: the token has expired",
    );

    let token = lab.cluster.token(&["role=left"]).unwrap();
    lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
    lab.sh(1, "hostname localhost.localdomain");
    leave(format!("\u{feff}{token}\r\n"));
    lab.await_agent(1, "has no host name of its own yet");
    lab.sh(1, "hostname n1");
    lab.await_agent(1, "cannot reach the controller at 10.77.0.2:7470");
    lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();
    lab.cluster.await_state(lab.node(1), "online").unwrap();
    assert!(!lab.holds(1, "test -e /etc/stoker/join-token"));
    assert_eq!(lab.run("nodes --json").json()[0]["labels"]["role"], "left");
}

#[test]
fn a_clock_that_is_hours_off_is_named_and_one_that_is_minutes_off_does_no_harm() {
    let lab = Lab::unenrolled(1);
    let token = lab.run("token create --uses 1").ok().stdout;
    let join = |skew| agent(&lab, 1, &format!("faketime --exclude-monotonic -f {skew} stoker-agent join {token}"));
    join("-5h").exits(1).says("this machine's clock is far behind the controller's");
    join("-10m").ok().never_says("clock");
    join("+10m").ok().never_says("clock");
    join("+5h").ok().says("this machine's clock is ").says(" off the controller's");
}

#[test]
fn cloud_init_needs_a_package_and_makes_no_token_without_one() {
    let lab = Lab::unenrolled(0);
    lab.run("cloud-init").exits(2).says("has no packages of the agent");
    lab.run("cloud-init --package-url http://packages.test/agent.deb").exits(2).says("needs https");
    assert_eq!(lab.run("token list --json").json(), serde_json::json!([]));
}

/// Somebody else's configuration, which leaves two files in `/seen`. It does not say how it is to be merged.
fn other_config(name: &str) -> String {
    format!(
        "#cloud-config\nwrite_files: [{{path: /seen/{name}-file, content: x}}]\nruncmd: [[touch, /seen/{name}-command]]\n"
    )
}

/// cloud-init tells each part's type from its first line.
fn multipart(parts: [&str; 2]) -> String {
    let parts = parts.map(|part| format!("--next\nContent-Type: text/plain\n\n{part}\n")).concat();
    format!("Content-Type: multipart/mixed; boundary=next\nMIME-Version: 1.0\n\n{parts}--next--\n")
}

#[test]
fn the_user_data_works_before_and_after_another_part_and_beside_vendor_data() {
    let lab = Lab::unenrolled(4);
    // The nodes have the agent, so no package is fetched.
    let ours = lab.run("cloud-init --uses 4 --package-url https://127.0.0.1/agent.deb").ok().stdout;
    let theirs = other_config("other");
    let user_and_vendor_data = [
        (multipart([&ours, &theirs]), ""),
        (multipart([&theirs, &ours]), ""),
        (ours.clone(), &theirs),
        (theirs.clone(), &ours),
    ];
    for (machine, (user_data, vendor_data)) in lab.cluster.nodes.iter().zip(user_and_vendor_data) {
        seed(machine, &user_data, "scripts-vendor");
        machine.write("/var/lib/cloud/seed/nocloud/vendor-data", vendor_data.as_bytes()).unwrap();
        restart_through_cloud_init(machine);
        assert_eq!(machine.sh("ls /seen | xargs").unwrap(), "other-command other-file\n", "on {}", machine.name);
        lab.cluster.await_state(machine, "online").unwrap();
    }
}

#[test]
fn the_user_data_keeps_its_token_and_its_proxy_from_other_users() {
    let lab = Lab::unenrolled(1);
    let proxy = "http://user:a'$b`c@127.0.0.1:3128";
    let script = lab.run(&format!("cloud-init --package-url https://127.0.0.1/agent.deb --proxy {proxy}")).ok().stdout;
    // The files stay only until the unit has succeeded, so it is kept from doing anything.
    let idle = "[Service]\nExecStart=\nExecStart=/bin/rm awaited\n";
    lab.node(1).write("/etc/systemd/system/stoker-bootstrap.service.d/idle.conf", idle.as_bytes()).unwrap();
    seed(lab.node(1), &script, "");
    restart_through_cloud_init(lab.node(1));
    assert_eq!(
        lab.sh(1, "cd /var/lib/stoker-bootstrap; stat -c %a join-token proxy; cat proxy"),
        format!("600\n600\n{proxy}\n")
    );
}

/// Starts a proxy on a node, and keeps the other nodes from reaching the controller by themselves. Gives its URL.
pub fn behind_proxy(lab: &Lab, proxy: usize) -> String {
    let address = &lab.node(proxy).address;
    lab.node(proxy).write("/etc/proxy.conf", b"Port 3128\nConnectPort 7470\nBasicAuth node hunter2\n").unwrap();
    lab.sh(proxy, "systemd-run --unit proxy tinyproxy -d -c /etc/proxy.conf");
    lab.await_that(proxy, "ss -Hltn sport 3128 | grep .");
    let rule = format!("tcp dport 7470 ip saddr != {{ {address}, 10.77.0.1 }} reject");
    lab.on_controller(&format!(
        "nft 'table ip test {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'"
    ));
    format!("http://node:hunter%32@{address}:3128")
}

#[test]
fn a_node_joins_and_is_deployed_to_through_a_proxy_and_a_step_that_names_a_wrong_one_is_taken_back() {
    let lab = Lab::unenrolled(2);
    let proxy = behind_proxy(&lab, 2);
    let token = lab.cluster.token(&[]).unwrap();
    let join = |options: &str| lab.try_on(lab.node(1), &format!("stoker-agent join {token} {options}"));
    join("").exits(1).says("Connection refused");
    join("--proxy socks5://node:hunter2@10.77.0.12:3128").exits(1).says("a proxy is written").never_says("hunter");
    join("--proxy 10.77.0.12:3128").exits(1).says("through the proxy 10.77.0.12:3128: it wants a user and a password");
    assert!(!lab.holds(1, "test -e /etc/stoker/controller-proxy"));
    join(&format!("--proxy {proxy}")).ok();
    assert_eq!(lab.sh(1, "stat -c %a /etc/stoker/controller-proxy"), "600\n");

    lab.file("data", vec![7; 3 << 20]);
    lab.deploy("steps: {a: {nodes: all, files: {/data: {source: data}, /address: {content: '{{ node.address }}'}}}}")
        .ok();
    assert_eq!(lab.sh(1, "cat /address"), "10.77.0.11");
    let wrong = "{nodes: all, confirm: 3s, files: {/etc/stoker/controller-proxy: {content: '10.77.0.12:1'}}}";
    lab.deploy(&format!("steps: {{a: {wrong}}}")).exits(1);
    lab.sh(1, "systemctl restart stoker-agent");
    lab.run("exec --all -- true").ok();

    lab.on_controller("systemctl stop stoker-controller");
    lab.await_agent(1, "it refused the tunnel, or cannot reach the controller");
}

#[test]
fn joining_again_gives_a_running_agent_another_address() {
    let lab = Lab::unenrolled(1);
    let join = format!("stoker-agent join {}", lab.cluster.token(&[]).unwrap());
    let has = |address: &str| lab.run("nodes --json").json()[0]["address"] == address;
    lab.try_on(lab.node(1), &join).ok();
    until("the node to be online", || lab.run("nodes --json").json()[0]["state"] == "online");
    lab.try_on(lab.node(1), &format!("{join} --address 192.0.2.7")).ok();
    until("the new address", || has("192.0.2.7"));
}
