//! The built-in modules and the examples, with the real programs.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::{Lab, example, until};
use crate::joining::{restart_through_cloud_init, seed};
use crate::packages::{APT_REPOSITORY, DNF_REPOSITORY};

fn install(lab: &Lab, programs: &[&str]) {
    let folder = lab::conda::SERVERS.ensure().unwrap().join("bin");
    programs.iter().for_each(|program| {
        lab.node(1).write(&format!("/opt/{program}"), &std::fs::read(folder.join(program)).unwrap()).unwrap()
    });
    lab.sh(1, "chmod +x /opt/*");
}

pub fn reaches(lab: &Lab, node: usize, address: &str) -> bool {
    lab.holds(node, &format!("timeout 2 bash -c ': </dev/tcp/{}'", address.replace(':', "/")))
}

/// On each line, how many servers are part of a quorum.
const WATCH_QUORUM: &str = r#"
    for _ in $(seq 5000); do
      [ ! -e /stop ] || exit 0
      for host in 11 12 13; do echo srvr | busybox nc 10.77.0.$host 2181 2>/dev/null; done | grep -c ^Mode
      sleep 0.1
    done
"#;

#[test]
fn zookeeper_keeps_a_znode_and_its_quorum_through_a_rolling_restart() {
    let lab = Lab::labelled(&["role=zookeeper"; 3]);
    let deploy = format!("deploy {}", example("zookeeper"));
    lab.run(&deploy).ok().says("connect = 10.77.0.11:2181,10.77.0.12:2181,10.77.0.13:2181");
    let client = |node, command: &str| {
        lab.sh(node, &format!("/usr/share/zookeeper/bin/zkCli.sh -server 127.0.0.1 {command} 2>&1"))
    };
    client(1, "create /kept precious");
    let servers = || [1, 2, 3].map(|node| lab.sh(node, "pgrep -f '[Q]uorumPeerMain'"));
    let before = servers();

    let watch = lab.spawn(lab.node(1).command(&["sh", "-c", WATCH_QUORUM]).unwrap());
    watch.await_text("3\n");
    let rolled = lab.run(&format!("{deploy} -p max_client_connections=99")).ok();
    lab.sh(1, "touch /stop");
    // Restarting the leader makes the other two elect a new one, which is a gap of its own. That they do shows
    // that only one was down, and the next is restarted only once all three are back.
    let counts = watch.wait().stdout;
    assert!(
        counts.contains("2\n")
            && counts.matches("3\n2\n").count() + counts.matches("3\n1\n").count() + counts.matches("3\n0\n").count()
                >= 3,
        "{counts}"
    );
    rolled.says("the batch of 1 is full");
    assert!(servers().iter().zip(&before).all(|(after, before)| after != before));
    assert!(client(3, "get /kept").contains("precious"));
    lab.run(&format!("{deploy} --reuse-params")).ok().says("6 unchanged");
}

#[test]
fn zookeeper_is_skipped_for_an_ensemble_that_exists_and_still_gives_its_address() {
    let lab = Lab::new(1);
    let stack = "steps: {zk: {nodes: all, use: zookeeper, with: {connect: 'zk.example.com:2181'}}}\noutputs: {connect: '{{ steps.zk.outputs.connect[0] }}'}";
    lab.deploy(stack).ok().says("1 skipped").says("connect = zk.example.com:2181");
}

#[test]
fn haproxy_takes_turns_drops_a_dead_member_and_is_reloaded_for_a_new_one() {
    let lab = Lab::labelled(&["role=web", "role=web", "role=web", "role=balancer"]);
    let deploy = format!("deploy {}", example("web"));
    lab.run(&deploy).ok().says("url = http://10.77.0.14:80/");
    let answers = || lab.sh(4, "for _ in 1 2 3 4 5 6; do curl -s 127.0.0.1; done | sort | uniq -c | xargs");
    assert_eq!(answers(), "3 10.77.0.11::v1.0.0 3 10.77.0.12::v1.0.0\n");

    let master = lab.main_pid(4, "haproxy");
    lab.run(&format!("{deploy} -p servers=3")).ok();
    until("the third to be served", || answers() == "2 10.77.0.11::v1.0.0 2 10.77.0.12::v1.0.0 2 10.77.0.13::v1.0.0\n");
    assert_eq!(lab.main_pid(4, "haproxy"), master);

    lab.node(1).cut_power().unwrap();
    lab.await_that(4, "journalctl -u haproxy | grep 'service/n1 is DOWN'");
    assert_eq!(answers(), "3 10.77.0.12::v1.0.0 3 10.77.0.13::v1.0.0\n");
}

#[test]
fn the_firewall_admits_its_group_refuses_another_node_and_lasts_through_a_boot() {
    let lab = Lab::labelled(&["role=db", "role=app", "role=other"]);
    let stack = |with: &str| {
        let groups = "groups: {db: {select: {role: db}}, app: {select: {role: app}}, nobody: {select: {role: none}, optional: true}}";
        let listen = |port| format!("p{port}: {{exec: [busybox, httpd, -f, -p, {port}]}}");
        let steps = format!(
            "  listen: {{nodes: db, settle: 0s, services: {{{}}}, check: {{tcp: 9000}}}}\n  firewall: {{nodes: db, use: firewall, with: {{{with}}}}}",
            [22, 5432, 7000, 9000].map(listen).join(", ")
        );
        lab.file("stack.yaml", format!("name: app\n{groups}\nsteps:\n{steps}"));
        lab.run("deploy .").ok()
    };
    let allow = "allow: [{ports: [5432], from: '{{ groups.app }}'}, {ports: [6990-7010], from: 10.77.0.12/31}, {ports: [9000], from: '{{ groups.nobody }}'}]";
    let open = |node| [22, 5432, 7000, 9000].map(|port| reaches(&lab, node, &format!("10.77.0.11:{port}")));
    lab.sh(1, "nft add table inet theirs");
    stack(allow);
    assert_eq!([open(2), open(3)], [[true, true, true, false], [true, false, true, false]]);
    assert!(lab.holds(1, "nft list table inet theirs"));

    // The rules belong to the lab's network namespace, so a boot alone would not clear them.
    lab.sh(1, "nft flush ruleset; systemctl enable nftables");
    lab.node(1).cut_power().unwrap();
    lab.node(1).power_on().unwrap();
    lab.await_that(1, "curl -s 127.0.0.1:5432 && curl -s 127.0.0.1:22 && systemctl reload nftables");
    assert_eq!(open(3)[..2], [true, false]);
    lab.await_that(1, "systemctl is-active stoker-firewall-guard");

    stack(&format!("{allow}, ssh_from: []"));
    assert!(!reaches(&lab, 2, "10.77.0.11:22"));
    lab.run("destroy app --yes").ok();
    assert!(!lab.holds(1, "nft list table inet stoker"));
}

const FIREWALL_IS_LOADED: &str = "nft list chain inet stoker input | grep -q 'policy drop'";

#[test]
fn the_firewall_outlasts_whatever_flushes_it_and_is_unhealthy_while_it_cannot() {
    let lab = Lab::new(1);
    lab.deploy("steps: {firewall: {nodes: all, use: firewall}}").ok();

    // With the guard held still, only nftables.service itself can put the table back.
    lab.sh(1, "systemctl kill --signal STOP stoker-firewall-guard");
    for verb in ["start", "reload", "restart", "stop"] {
        lab.sh(1, &format!("systemctl {verb} nftables"));
        assert!(lab.holds(1, FIREWALL_IS_LOADED), "after {verb}");
    }
    lab.sh(1, "nft flush ruleset");
    until("the step to be unhealthy", || lab.run("status app").stdout.contains("its check fails"));
    lab.sh(1, "systemctl kill --signal CONT stoker-firewall-guard");
    lab.await_that(1, FIREWALL_IS_LOADED);
    lab.sh(1, "nft insert rule inet stoker input tcp dport 9999 accept");
    lab.await_that(1, "! nft list table inet stoker | grep 9999");
    until("the step to be healthy", || !lab.run("status app").stdout.contains("unhealthy"));

    // An operator can still switch it off, and on again.
    lab.sh(1, "systemctl stop stoker-firewall; systemctl start nftables");
    assert!(!lab.holds(1, "nft list table inet stoker || systemctl is-active stoker-firewall-guard"));
    lab.sh(1, "systemctl start stoker-firewall");
    lab.await_that(1, "systemctl is-active stoker-firewall-guard");

    lab.run("destroy app --yes").ok();
    lab.sh(1, "systemctl restart nftables");
    assert!(!lab.holds(1, "nft list table inet stoker || systemctl cat nftables | grep stoker"));
}

/// Prints the protocol and the sender of each packet of IP-in-IP (4), GRE (47) or an experiment (253, 254).
const LISTEN_RAW: &str = "import select, socket
sockets = [socket.socket(socket.AF_INET, socket.SOCK_RAW, protocol) for protocol in (4, 47, 253, 254)]
print('listening', flush=True)
while True:
    for ready in select.select(sockets, [], [])[0]:
        print(ready.proto, ready.recvfrom(100)[1][0], flush=True)";

#[test]
fn the_firewall_opens_ip_in_ip_and_other_protocols_without_ports() {
    let lab = Lab::new(3);
    let allow = "[{protocol: ipip, from: 10.77.0.12}, {protocol: 253, from: 10.77.0.12}, {protocol: 254}, {protocol: sctp, ports: [9]}]";
    lab.deploy(&format!(
        "steps: {{a: {{nodes: all, when: node.name == 'n1', use: firewall, with: {{allow: {allow}}}}}}}"
    ))
    .ok();
    let listener = lab.spawn(lab.node(1).command(&["python3", "-c", LISTEN_RAW]).unwrap());
    listener.await_text("listening");
    for (node, address) in [(3, "10.77.0.13"), (2, "10.77.0.12")] {
        for protocol in [4, 47, 253, 254] {
            let socket = format!("socket.socket(socket.AF_INET, socket.SOCK_RAW, {protocol})");
            lab.sh(node, &format!("python3 -c \"import socket; {socket}.sendto(bytes(20), ('10.77.0.11', 0))\""));
        }
        listener.await_text(&format!("254 {address}"));
    }
    assert_eq!(listener.printed(), "listening\n254 10.77.0.13\n4 10.77.0.12\n253 10.77.0.12\n254 10.77.0.12\n");
}

/// Puts `/repo` of the second node behind a proxy there that wants a password. `repo.test` resolves nowhere.
pub fn proxied_repository(lab: &Lab, repository: &str) {
    let expected = BASE64_STANDARD.encode("user:50%41@ff");
    let proxy = format!(
        "listen proxy\n mode http\n bind :3128\n timeout connect 5s\n timeout client 5s\n timeout server 5s\n \
         http-request return status 407 content-type text/plain string who hdr Proxy-Authenticate 'Basic realm=test' unless {{ req.hdr(proxy-authorization) -m end {expected} }}\n \
         http-request set-uri %[path]\n server repository 127.0.0.1:81\n"
    );
    lab.node(2).write("/etc/haproxy/haproxy.cfg", proxy.as_bytes()).unwrap();
    lab.sh(2, &format!("{repository} systemd-run busybox httpd -f -p 81 -h /repo; systemctl start haproxy"));
    lab.await_that(2, "curl -s 127.0.0.1:81");
}

pub const PROXY: &str = "http://user:50%2541%40ff@10.77.0.12:3128";

const BEHIND_PROXY: &str = r#"
name: app
params: {proxy: {secret: true}, direct: {default: "localhost,.example.com"}}
groups: {one: {select: {role: one}}}
steps:
  proxy: {nodes: one, use: add-proxy, with: {http_proxy: "{{ params.proxy }}", no_proxy: "{{ params.direct }}"}}
  install: {nodes: one, when: params.proxy, packages: [hello]}
"#;

/// An ordinary user can run `command` in a login shell, and can read the secret proxy nowhere.
#[track_caller]
fn assert_others_are_unaffected(lab: &Lab, command: &str) {
    lab.sh(1, &format!("useradd --create-home other; su --login other --command '{command}'"));
    let readable = "grep -rls 10.77.0.12:3128 /etc /var/log /var/cache; env | grep -i proxy; true";
    assert_eq!(lab.sh(1, &format!("su --login other --command '{readable}'")), "");
}

#[test]
fn apt_and_login_shells_go_through_a_proxy_whose_password_has_a_percent_sign() {
    let lab = Lab::labelled(&["role=one", "role=proxy"]);
    proxied_repository(&lab, APT_REPOSITORY);
    lab.sh(1, "echo 'deb [trusted=yes] http://repo.test/ ./' >/etc/apt/sources.list");
    // Docker does not run in the lab. This stands in for its unit, to show when that is restarted.
    lab.sh(1, "printf '[Service]\nExecStart=/bin/sleep infinity\n' >/lib/systemd/system/docker.service; systemctl start docker");
    lab.file("stack.yaml", BEHIND_PROXY);
    let engine = || lab.main_pid(1, "docker");
    let untouched = engine();
    lab.run("deploy . -p proxy= -p direct=").ok().says("2 skipped");
    assert_eq!(engine(), untouched);

    lab.run(&format!("deploy . -p proxy={PROXY} --reset-params")).ok();
    assert!(lab.holds(1, "dpkg -s hello && sh -lc 'curl -sf repo.test/Packages' && podman info"));
    assert_others_are_unaffected(&lab, "apt-cache policy hello && podman --help");
    let proxied = engine();
    assert!(lab.sh(1, &format!("cat /proc/{}/environ", proxied.trim())).contains(&format!("HTTP_PROXY={PROXY}\0")));
    lab.sh(1, "rm /etc/profile.d/stoker-proxy.sh");
    lab.run("deploy . --reuse-params").ok().says("1 changed");
    assert_eq!(engine(), proxied, "nothing of the engine's has changed");

    lab.run("deploy . -p proxy= -p direct= --allow-removal").ok();
    assert!(!lab.holds(1, &format!("grep -a PROXY /proc/{}/environ || grep -rl 10.77.0.12 /etc", engine().trim())));
}

/// The first node has dnf, and reaches its repository only through the proxy on the second.
fn dnf_behind_proxy() -> Lab {
    let lab = Lab::labelled(&["role=one", "role=proxy"]);
    proxied_repository(&lab, DNF_REPOSITORY);
    lab.sh(
        1,
        &format!("{DNF_REPOSITORY} rm -r /repo; sed -i 's|file:///repo|http://repo.test/|' /etc/yum.repos.d/test.repo"),
    );
    until("the node to say that it has dnf", || lab.run("nodes --json").json()[0]["facts"]["package_manager"] == "dnf");
    lab
}

#[test]
fn a_proxy_that_is_no_secret_goes_into_the_shared_settings_of_dnf_and_podman() {
    let lab = dnf_behind_proxy();
    lab.file("stack.yaml", BEHIND_PROXY.replace("{secret: true}", "{}"));
    lab.run(&format!("deploy . -p proxy={PROXY}")).ok();
    assert!(lab.holds(1, "rpm -q hello && dnf --refresh repoquery hello | grep hello"));
    assert!(lab.holds(1, "grep -r 10.77.0.12:3128 /etc/containers && podman info"));
}

#[test]
fn the_agent_gives_dnf_a_secret_proxy() {
    let lab = dnf_behind_proxy();
    lab.file("stack.yaml", BEHIND_PROXY);
    lab.run(&format!("deploy . -p proxy={PROXY}")).ok();
    assert!(lab.holds(1, "rpm -q hello"));
}

#[test]
fn a_secret_proxy_serves_dnf_and_leaves_its_shared_settings_alone() {
    let lab = dnf_behind_proxy();
    let settings = || lab.sh(1, "stat -c %a /etc/dnf/dnf.conf; cat /etc/dnf/dnf.conf");
    let before = settings();
    let script = "run: '. /etc/profile.d/stoker-proxy.sh; dnf install --assumeyes hello'";
    lab.file("stack.yaml", BEHIND_PROXY.replace("packages: [hello]", script));
    lab.run(&format!("deploy . -p proxy={PROXY}")).ok();
    assert!(lab.holds(1, "rpm -q hello"));
    assert_eq!(settings(), before);

    // From root's login shell, and from a unit that is named as dnf's own are.
    let query = "dnf --refresh --setopt=skip_if_unavailable=false repoquery hello";
    assert!(!lab.holds(1, query));
    lab.sh(1, &format!("sh -lc '{query}'; systemd-run --wait --unit dnf-query {query}"));
    assert_others_are_unaffected(&lab, "dnf repolist");
}

/// A SOCKS 5 proxy that takes one connection at a time, and leads each to the repository on its own node.
const SOCKS_PROXY: &str = r"import select, socket
server = socket.create_server(('', 1080))
print('listening', flush=True)
while True:
    with server.accept()[0] as client, socket.create_connection(('127.0.0.1', 81)) as repository:
        client.recv(99); client.sendall(b'\5\0')
        client.recv(999); client.sendall(b'\5\0\0\1' + bytes(6))
        other = {client: repository, repository: client}
        while data := (ready := select.select(list(other), [], [])[0][0]).recv(9999):
            other[ready].sendall(data)";

#[test]
fn apt_goes_through_a_socks5_proxy() {
    let lab = Lab::labelled(&["role=one", "role=proxy"]);
    proxied_repository(&lab, APT_REPOSITORY);
    let proxy = lab.spawn(lab.node(2).command(&["python3", "-c", SOCKS_PROXY]).unwrap());
    proxy.await_text("listening");
    lab.sh(1, "echo 'deb [trusted=yes] http://repo.test/ ./' >/etc/apt/sources.list");
    lab.file("stack.yaml", BEHIND_PROXY);
    lab.run("deploy . -p proxy=socks5://10.77.0.12:1080").ok();
    assert!(lab.holds(1, "dpkg -s hello"));
}

#[test]
fn coredns_answers_from_its_records_and_from_upstream() {
    let lab = Lab::new(2);
    install(&lab, &["coredns"]);
    lab.node(1).write("/etc/upstream", b".:5353 {\n hosts /dev/null {\n 192.0.2.7 far.test\n }\n}\n").unwrap();
    let stack = r#"
steps:
  upstream: {nodes: all, when: node.index == 0, settle: 0s, check: {tcp: 5353}, services: {upstream: {exec: [/opt/coredns, -conf, /etc/upstream]}}}
  dns:
    nodes: all
    when: node.index == 0
    use: coredns
    with: {program: /opt/coredns, bind: "{{ node.address }}", upstreams: ["127.0.0.1:5353"], records: {all.test: "{{ groups.all }}"}}
"#;
    lab.deploy(stack).ok();
    let resolve = |name: &str| {
        lab.sh(2, &format!("busybox nslookup -type=a {name} 10.77.0.11 | sed -n '3,$s/^Address: //p' | sort | xargs"))
    };
    assert_eq!([resolve("all.test"), resolve("far.test")], ["10.77.0.11 10.77.0.12\n", "192.0.2.7\n"]);
    lab.run("deploy .").ok().says("2 unchanged");
}

const API_SERVER: &str = r#"
steps:
  api:
    nodes: all
    files: {/etc/tokens.csv: {content: "token,admin,admin,system:masters\n"}}
    run: test -e /etc/accounts.key || openssl genrsa -out /etc/accounts.key
    services:
      etcd: {exec: [/opt/etcd, --data-dir, /run/etcd]}
      api:
        exec: [/opt/kube-apiserver, "--etcd-servers=http://127.0.0.1:2379", --cert-dir=/run/api, --token-auth-file=/etc/tokens.csv,
          --authorization-mode=RBAC, --service-account-key-file=/etc/accounts.key, --service-account-signing-key-file=/etc/accounts.key,
          "--service-account-issuer=https://api.test", --service-cluster-ip-range=10.254.0.0/16, "--advertise-address={{ node.address }}"]
    check: {run: "curl -ksf -H 'Authorization: Bearer token' https://127.0.0.1:6443/readyz", timeout: 100s}
  addons:
    nodes: all
    use: kube-addons
    with:
      calico: {etcd: {members: "{{ groups.all }}", tls: true}}
      coredns: {}
      fluentd: {elasticsearch: {host: es.test, user: logs}, sources: {container_format: json, journal_path: /run/log/journal}}
      elasticsearch_password: "p: \"w\" #d"
      telegraf: {global_tags: {dc: "a: b"}}
"#;

#[test]
fn a_real_api_server_accepts_the_manifests_without_a_warning() {
    let lab = Lab::new(1);
    install(&lab, &["etcd", "kube-apiserver", "kubectl"]);
    lab.deploy(API_SERVER).ok();
    let kubectl = |arguments: &str| {
        lab.sh(
            1,
            &format!(
                "/opt/kubectl --server https://127.0.0.1:6443 --insecure-skip-tls-verify --token token {arguments}"
            ),
        )
    };
    kubectl("apply --validate=strict --warnings-as-errors --filename /etc/kubernetes/addons");
    let workloads =
        kubectl("get deployments,daemonsets --all-namespaces --output name | sed 's/.*\\///' | sort | xargs");
    assert_eq!(workloads, "calico-kube-controllers coredns fluentd-aggregator fluentd-logger telegraf\n");
    assert_eq!(
        kubectl("auth can-i list endpointslices.discovery.k8s.io --as system:serviceaccount:kube-system:coredns"),
        "yes\n"
    );
    assert_eq!(
        kubectl("get -n stacklight secret fluentd-elasticsearch -o jsonpath={.data.password} | base64 -d"),
        "p: \"w\" #d"
    );
}

#[test]
fn the_mesos_example_configures_every_role_follows_a_renamed_cluster_and_leaves_nothing() {
    let lab = Lab::labelled(&["role=master", "role=worker", "role=balancer"]);
    let etc =
        || [1, 2, 3].map(|node| lab.sh(node, "cd /etc; find . -type f -exec cksum {} + | sort -k3; find . | sort"));
    let before = etc();
    let deploy = format!("deploy {} -p masters=1 -p services=zookeeper -p worker_services=", example("mesos"));
    lab.run(&deploy).ok().says("api_address = 10.77.0.13").says(r#"mesos_slaves = ["10.77.0.12"]"#);
    assert_eq!(
        lab.sh(2, ". /etc/sysconfig/heat-params; echo $MESOS_MASTERS_IPS; cat /etc/mesos/zk"),
        "10.77.0.11\nzk://10.77.0.11:2181/mesos\n"
    );
    assert!(
        reaches(&lab, 2, "10.77.0.11:2181")
            && lab.cluster.controller.sh("timeout 2 bash -c ': </dev/tcp/10.77.0.11/2181'").is_err()
    );
    lab.run(&deploy).ok().never_says(" changed");

    lab.run(&format!("{deploy} -p cluster_name=renamed")).ok();
    assert_eq!(
        lab.sh(
            1,
            "cat /etc/mesos-master/cluster; grep -c ^server /etc/zookeeper/conf/zoo.cfg; getent hosts n1 | xargs"
        ),
        "renamed\n1\n10.77.0.11 n1\n"
    );
    lab.run("destroy mesos --yes").ok();
    assert!(etc() == before);
}

#[test]
fn a_masters_name_resolves_to_its_address_after_cloud_init_has_rewritten_the_hosts_file() {
    let lab = Lab::new(3);
    lab.sh(3, "cd /etc/cloud/templates; cp hosts.redhat.tmpl hosts.debian.tmpl");
    lab.deploy("steps: {master: {nodes: all, use: configure-master}}").ok();
    let addresses = |machine: &lab::machine::Machine| {
        machine.sh(&format!("getent ahosts {} | cut -d' ' -f1 | sort -u | xargs", machine.name)).unwrap()
    };
    for (machine, mode) in lab.cluster.nodes.iter().zip(["true", "localhost", "true"]) {
        seed(machine, &format!("#cloud-config\nmanage_etc_hosts: {mode}\nfqdn: {}.test\n", machine.name), "");
        let hosts = [(); 2].map(|()| {
            restart_through_cloud_init(machine);
            machine.sh("cat /etc/hosts").unwrap()
        });
        assert!(hosts[0].contains(".test"), "cloud-init has not written it: {}", hosts[0]);
        assert_eq!(hosts[0].lines().count(), hosts[1].lines().count(), "it grows at each boot: {}", hosts[1]);
        assert_eq!(addresses(machine), format!("{}\n", machine.address), "{}", hosts[1]);
        machine.sh("getent ahostsv4 localhost | grep ^127.0.0.1").unwrap();
    }
    lab.run("deploy .").ok().says("3 unchanged");

    // The file is a mount, as it is in a container.
    lab.sh(1, "cp /etc/hosts /hosts; mount --bind /hosts /etc/hosts");
    lab.run("destroy app --yes").ok();
    assert_eq!(addresses(lab.node(1)), "127.0.1.1\n");
    assert_eq!(addresses(lab.node(2)), "127.0.1.1\n");
    assert_eq!(
        lab.sh(3, "grep n3 /etc/hosts; ls /etc/hosts.stoker* 2>/dev/null || true"),
        "127.0.0.1 n3.test n3\n::1 n3.test n3\n"
    );
}

#[test]
fn a_spare_without_the_data_does_not_become_postgresqls_primary() {
    let lab = Lab::new(2);
    lab.file(
        "stack.yaml",
        "name: app
groups: {primary: {select: {}, count: 1}}
steps: {db: {nodes: primary, use: postgresql, with: {version: 15, primary: '{{ groups.primary }}'}}}
outputs: {host: '{{ steps.db.outputs.host[0] }}'}",
    );
    lab.run("deploy .").ok().says("10.77.0.11");
    lab.run("node remove n1").ok();
    until("the spare to be refused", || {
        lab.run("logs app").stdout.contains("does not have the data of the stack's earlier primary")
    });
    lab.run("outputs app").ok().says("10.77.0.11");
    lab.run("deploy . --rerun db").ok().says("10.77.0.12");

    // Another version is refused before its package is asked for.
    let pid = lab.main_pid(2, "postgresql@15-main");
    lab.shell("sed -i 's/version: 15/version: 16/' stack.yaml; controller deploy . --allow-removal")
        .exits(1)
        .says("has a cluster of another version, in /etc/postgresql/15/main")
        .says("the rollback of app to revision");
    lab.run("status app").says("healthy").never_says("unhealthy");
    assert_eq!(lab.main_pid(2, "postgresql@15-main"), pid);
}

#[test]
fn postgresqls_primary_changes_places_with_a_replica_as_the_manual_says() {
    let lab = Lab::labelled(&["database=primary", "database=replica"]);
    lab.file(
        "stack.yaml",
        "name: app
groups: {primary: {select: {database: primary}}, replicas: {select: {database: replica}, optional: true}}
steps:
  db:
    nodes: [primary, replicas]
    use: postgresql
    with: {version: 15, primary: '{{ groups.primary }}', replication_password: not-a-real-one}",
    );
    lab.run("deploy .").ok();
    let psql = |query: &str| format!("cd /; runuser -u postgres -- psql -Atc '{query}'");
    lab.sh(1, &psql("create table kept as select 42"));
    lab.await_that(2, &psql("table kept"));
    lab.sh(1, "systemctl stop postgresql@15-main; mv /var/lib/postgresql/15/main /var/lib/postgresql/15/old");
    lab.sh(2, "pg_ctlcluster 15 main promote");

    lab.run("node label n1 database=replica --allow-removal --yes").exits(2).says("pass --force");
    lab.run("node label n1 database=replica --allow-removal --yes --force").ok();
    until("the stack to say why it waits", || lab.run("status app").stdout.contains("no run can start"));
    lab.run("node label n2 database=primary --allow-removal --yes").ok();
    lab.await_runs("app", &["deploy succeeded", "scale succeeded"]);
    lab.run("status app").ok().never_says("waiting for an operator");
    assert_eq!([1, 2].map(|node| lab.sh(node, &psql("select *, pg_is_in_recovery() from kept"))), ["42|t\n", "42|f\n"]);
}

#[test]
fn a_reload_of_haproxy_that_cannot_bind_a_port_fails_the_step() {
    let lab = Lab::new(1);
    let deploy = |listeners: &str| {
        let with = format!("{{backends: 127.0.0.1, port: 8001, backend_port: 80, listeners: [{listeners}]}}");
        lab.deploy(&format!("steps: {{a: {{nodes: all, use: haproxy, timeout: 10s, with: {with}}}}}"))
    };
    deploy("").ok();
    lab.sh(1, "busybox httpd -p 8002");
    deploy("{port: 8002, backends: 127.0.0.1}").exits(1).says("to revision 1 succeeded");
    deploy("{port: 8003, backends: 127.0.0.1}").ok();
    assert!(reaches(&lab, 1, "127.0.0.1:8003"));
}
