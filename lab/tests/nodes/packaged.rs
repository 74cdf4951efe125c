//! The packages, and real cloud-init, which has the NoCloud source alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::machine::Machine;
use lab::package::{Architecture, Packer};
use lab::{command, host, package, trial};

use crate::harness::{Lab, programs, until};
use crate::joining::{behind_proxy, restart, seed};
use crate::library::{PROXY, proxied_repository};
use crate::packages::{DNF_REPOSITORY, HOLD_LOCK};

const SERVED_PACKAGES: &str = "/usr/share/stoker/packages";
const SERVICE: &str = "serve: {nodes: all, settle: 0s, services: {app: {exec: [sleep, infinity], env: {A: b}}}}";

/// Once the packages are in it.
pub fn dist() -> PathBuf {
    package::await_build(programs()).unwrap();
    package::for_tests(programs())
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn packer() -> Packer<'static> {
    package::await_build(programs()).unwrap();
    Packer { workspace: workspace(), debug: programs() }
}

pub fn agent(format: &str) -> PathBuf {
    package::find(&dist(), "stoker-agent", format).unwrap()
}

/// The controller has the agent's packages, and the machines are off and have no agent.
pub fn bare(machines: usize) -> Lab {
    let packages = ["deb", "rpm"].map(agent);
    let mut lab = Lab::unenrolled(0);
    (0..machines).for_each(|_| drop(lab.cluster.add_bare().unwrap()));
    for package in packages {
        lab.cluster.controller.copy(&package, SERVED_PACKAGES).unwrap();
    }
    lab
}

pub fn boot(machine: &Machine) {
    machine.power_on().and_then(|()| machine.await_boot()).unwrap();
}

/// Makes a machine look like one of the RPM family, whose database has what the agent's package requires.
fn as_rpm_family(lab: &Lab, node: usize) {
    let rpm = lab.node(node).copy(&agent("rpm"), "/tmp").unwrap();
    lab.sh(node, &DNF_REPOSITORY.replace("systemctl restart stoker-agent", ""));
    lab.sh(
        node,
        &format!(
            r"{{ printf 'Name: base\nVersion: 1\nRelease: 1\nSummary: a test\nLicense: none\nBuildArch: noarch\n'
               rpm -qp --requires {rpm} | sed '/^rpmlib/d; s/>=/=/; s/^/Provides: /'; printf '%%description\n%%files\n'; }} >/tmp/base.spec
              rpmbuild --quiet -bb --define '_rpmdir /tmp' /tmp/base.spec; rpm -i /tmp/noarch/base-*; rm {rpm}"
        ),
    );
}

#[test]
fn the_agent_needs_no_glibc_after_2_28_and_is_small() {
    assert!(fs::metadata(agent("deb")).unwrap().len() < 3_600_000);
    assert!(package::newest_glibc(&packer().staged(Architecture::OWN).join("stoker-agent")).unwrap() <= 28);
}

#[test]
fn each_package_has_the_notices_of_its_own_crates_and_of_the_c_libraries_in_them() {
    let [of_agent, of_controller] = ["stoker-agent", "stoker-controller"].map(|name| {
        let read = format!(
            "dpkg-deb --fsys-tarfile {name}_*.deb | tar -xO ./usr/share/doc/{name}/third-party-notices.gz | gunzip"
        );
        command::output(Command::new("sh").args(["-c", &read]).current_dir(dist())).unwrap()
    });
    for text in ["\ntokio v1.", "Tokio Contributors", "For Zstandard software", "Apache License"] {
        assert!(of_agent.contains(text) && of_controller.contains(text), "{text}");
    }
    assert!(of_controller.contains("\nsqlx v") && !of_agent.contains("sqlx"));
    assert!(!of_controller.contains("\nproptest v") && !of_controller.contains("\nstoker-"));
}

#[test]
fn the_agent_is_installed_and_upgraded_from_signed_repositories_and_a_changed_one_is_refused() {
    let lab = bare(2);
    lab.cluster.nodes.iter().for_each(boot);
    as_rpm_family(&lab, 2);
    let home = tempfile::tempdir().unwrap();
    let with_key =
        |command: &mut Command| command::output(command.env("GNUPGHOME", home.path()).env("SIGNING_KEY", "test"));
    with_key(Command::new("gpg").args(["--batch", "--passphrase=", "--quick-generate-key", "test", "rsa2048"]))
        .unwrap();
    let signed = ["1", "2"].map(|build| {
        let folder = lab.folder().join(build);
        with_key(packer().assemble(&[Architecture::OWN], &folder)?.args([build, "agent"]))?;
        with_key(&mut packer().repositories(&folder, "test"))
    });
    with_key(Command::new("gpgconf").args(["--kill", "gpg-agent"])).unwrap();
    signed.into_iter().for_each(|signed| drop(signed.unwrap()));
    lab.shell("tar -cf both.tar 1 2").ok();
    for node in [1, 2] {
        lab.node(node).copy(&lab.folder().join("both.tar"), "/srv").unwrap();
        lab.sh(node, "cd /srv; tar -xf both.tar; ln -s 1 stoker; systemd-run busybox httpd -f -p 81 -h /srv");
        lab.await_that(node, "curl -s 127.0.0.1:81");
    }

    // As the manual has them, with the node as its own server.
    let page = fs::read_to_string(workspace().join("docs/guides/repositories.md")).unwrap();
    let page = page.replace("https://packages.example.com", "http://127.0.0.1:81");
    let block = |heading| page.split(heading).nth(1).unwrap().split("```").nth(1).unwrap().trim_start_matches("sh");
    lab.sh(1, &format!(": >/etc/apt/sources.list; {}", block("## With apt")));
    lab.sh(2, block("## With dnf"));
    let version = |node| {
        lab.sh(node, "dpkg-query -W -f '${Version}' stoker-agent 2>/dev/null || rpm -q --qf '%{VERSION}-%{RELEASE}' stoker-agent")
    };
    assert_eq!([1, 2].map(version), [(); 2].map(|()| format!("{}-1", env!("CARGO_PKG_VERSION"))));

    let upgrades = [
        (1, "apt-get update && apt-get install --yes stoker-agent"),
        (2, "dnf --refresh --assumeyes upgrade stoker-agent"),
    ];
    let forge = "cd /srv; cp -r 2 forged; ln -sfn forged stoker; sed -i s/Stoker/Other/ forged/apt/dists/stable/InRelease; echo >>forged/dnf/repodata/repomd.xml";
    for (node, upgrade) in upgrades {
        lab.sh(node, forge);
        lab.try_on(lab.node(node), upgrade).says("signature");
        assert!(version(node).ends_with("-1"));
        // apt would take the forged file for the start of the true one.
        let printed =
            lab.sh(node, &format!("rm -f /var/lib/apt/lists/partial/*; ln -sfn 2 /srv/stoker; {upgrade} 2>&1"));
        assert!(version(node).ends_with("-2"), "{printed}");
    }
}

#[test]
fn the_checksums_hold_and_lintian_and_rpmlint_find_no_error() {
    let check = "sha256sum --check SHA256SUMS && lintian --allow-root --fail-on error *.deb && rpmlint --rpmlintrc \"$0\"/packaging/rpmlintrc *.rpm";
    let said = command::output(Command::new("sh").args(["-c", check]).arg(workspace()).current_dir(dist())).unwrap();
    assert!(said.contains("2 packages") && said.contains(" 0 errors"), "{said}");
}

#[test]
fn the_installation_page_leads_to_a_deployment_with_the_controller_from_its_package() {
    let name = format!("test-{}-page", std::process::id());
    let printed = trial::run(&name, host::suite().unwrap(), workspace(), &dist(), &programs().join("lab")).unwrap();
    assert!(printed.contains("hello revision 1 succeeded"), "{printed}");
}

#[test]
fn a_bare_machine_boots_into_a_deployment_that_waits_for_it_and_for_cloud_init() {
    let lab = bare(1);
    let machine = lab.node(1);
    boot(machine);
    seed(machine, &lab.run("cloud-init --label role=zookeeper --uses 1").ok().stdout, "scripts-per-once");
    // Another module is slow and then fails, and something holds the package manager's lock.
    machine
        .write("/var/lib/cloud/scripts/per-once/slow", b"#!/bin/sh\nuntil test -e /go; do sleep 0.1; done; exit 1")
        .unwrap();
    machine.write("/hold", HOLD_LOCK.as_bytes()).unwrap();
    let holder = "[Unit]\nBefore=cloud-config.service\n[Service]\nExecStart=/usr/bin/python3 /hold\n\
                  ExecStartPost=/bin/sh -c 'until lslocks --notruncate | grep -q lock-frontend; do sleep 0.1; done'\n[Install]\nWantedBy=multi-user.target";
    machine.write("/etc/systemd/system/hold.service", holder.as_bytes()).unwrap();
    lab.sh(1, "chmod +x /var/lib/cloud/scripts/per-once/slow; systemctl enable hold");

    let deploy = lab.start(&format!("deploy {}/examples/terraform -p image= --timeout 5m", workspace().display()));
    deploy.await_text("the group zookeeper lacks 1");
    restart(machine);
    lab.await_that(1, "journalctl -u stoker-bootstrap | grep -q 'Waiting for cache lock'");
    lab.sh(1, "rm /hold");
    deploy.await_text("cloud-init has not finished");
    lab.run("exec --all -- stoker-agent status").ok().says("steps wait for it");
    assert!(!lab.holds(1, "grep Stoker /etc/zookeeper/conf/zoo.cfg"));
    lab.sh(1, "touch /go");
    deploy.wait().ok().says("connect = 10.77.0.11:2181");
    assert!(lab.holds(1, "systemctl is-failed cloud-final && dpkg -s stoker-agent"));
    assert!(!lab.holds(1, "test -e /etc/stoker/join-token -o -e /var/lib/stoker-bootstrap"));
}

#[test]
fn existing_machines_are_added_over_ssh_side_by_side_and_one_that_is_down_does_not_stop_them() {
    let lab = bare(2);
    let key = lab.shell("ssh-keygen -q -t ed25519 -N '' -f key; cat key.pub").ok().stdout;
    for node in [1, 2] {
        boot(lab.node(node));
        lab.node(node).write("/etc/ssh/keys", key.as_bytes()).unwrap();
        lab.node(node).write("/etc/ssh/sshd_config.d/keys.conf", b"AuthorizedKeysFile /etc/ssh/keys").unwrap();
        lab.sh(node, "chmod 644 /etc/ssh/keys; useradd -m ops; echo 'ops ALL=NOPASSWD:ALL' >/etc/sudoers.d/ops; systemctl start ssh");
    }
    lab.file("config", "Host first\n  HostName 10.77.0.11\nHost *\n  IdentityFile key\n  UserKnownHostsFile /dev/null\n  StrictHostKeyChecking no\n  ConnectTimeout 2");
    // It stands in for the user's home, and notes each command line.
    lab.file("ssh", "#!/bin/sh\necho \"$@\" >>arguments\nexec /usr/bin/ssh -F config \"$@\"");
    let add = |machines: &str| {
        lab.shell(&format!("chmod +x ssh; PATH=.:$PATH controller node add {machines} --label role=web"))
    };

    add("ssh://root@first ssh://ops@10.77.0.12:22 ssh://10.77.0.99")
        .exits(1)
        .says("ssh://root@first: is the node n1")
        .says("ssh://10.77.0.99: failed: ssh: connect to host")
        .says("Added 2 of 3 machines");
    lab.run("exec --select role=web -- dpkg -s stoker-agent").ok().says("n1").says("n2");
    lab.run("node label n1 zone=a --yes").ok();
    add("ssh://root@first").ok().says("is already the node n1");
    lab.run("node show n1").says("zone=a");
    add("ssh://root@first --controller-proxy http://10.77.0.12:1").exits(1).says("through the proxy 10.77.0.12:1");
    lab.await_agent(1, "connected to");
    lab.shell("cat arguments").ok().says("first").never_says(stoker_proto::TOKEN_PREFIX);
    assert!(
        lab.holds(2, &format!("! grep -rs {} /tmp /etc/stoker && ! journalctl | grep {0}", stoker_proto::TOKEN_PREFIX))
    );
    lab.run("node remove n1").ok();
    lab.await_agent(1, "is not enrolled with this key");
    add("ssh://root@first").ok().says("ssh://root@first: is the node n1");
    lab.run("node add first").exits(2).says("ssh://first");
}

#[test]
fn copies_of_a_baked_image_boot_while_the_controller_is_down_and_become_two_nodes() {
    let lab = bare(2);
    let user_data = lab.run("cloud-init --uses 2").ok().stdout;
    let token = lab.cluster.token(&[]).unwrap();
    lab.cluster.controller.sh("systemctl stop stoker-controller").unwrap();
    let original = lab.node(1);
    let copy = lab.node(2);
    boot(original);
    lab.sh(1, &format!("apt-get install --yes {}", original.copy(&agent("deb"), "/tmp").unwrap()));
    // Not even trying to enrol leaves an identity in the image.
    original.write("/etc/stoker/join-token", token.as_bytes()).unwrap();
    lab.await_that(1, "stoker-agent status | grep 'cannot reach'");
    lab.sh(1, "rm /etc/stoker/join-token");
    original.cut_power().unwrap();
    command::output(
        Command::new("cp")
            .args(["--archive", "--no-target-directory"])
            .args([original.on_disk("/"), copy.on_disk("/")]),
    )
    .unwrap();
    for machine in [original, copy] {
        boot(machine);
        seed(machine, &user_data, "");
        restart(machine);
        machine.await_boot().unwrap();
        machine.sh("cloud-init status --wait").unwrap();
    }
    lab.cluster.controller.sh("systemctl start stoker-controller").unwrap();
    [original, copy].iter().for_each(|machine| lab.cluster.await_state(machine, "online").unwrap());
    let key = |node| lab.sh(node, "cat /var/lib/stoker-agent/key.pem");
    assert_ne!(key(1), key(2));
}

#[test]
fn an_rpm_from_a_url_comes_through_a_proxy_and_is_installed_only_if_it_is_the_right_one() {
    let lab = bare(2);
    lab.cluster.nodes.iter().for_each(boot);
    as_rpm_family(&lab, 1);
    let rpm = lab.node(2).copy(&agent("rpm"), "/repo").unwrap();
    lab.sh(2, &format!("mv {rpm} /right; cp /right {rpm}; echo >>{rpm}"));
    proxied_repository(&lab, "");

    let url = rpm.replace("/repo", "http://repo.test");
    seed(lab.node(1), &lab.run(&format!("cloud-init --package-url {url} --proxy {PROXY}")).ok().stdout, "");
    restart(lab.node(1));
    lab.await_that(1, "journalctl -u stoker-bootstrap | grep -q 'does not have the SHA-256'");
    assert!(!lab.holds(1, "rpm -q stoker-agent"));
    lab.sh(2, &format!("mv /right {rpm}"));
    lab.cluster.await_state(lab.node(1), "online").unwrap();
}

#[test]
fn a_machine_behind_a_proxy_fetches_the_agent_from_the_controller_and_enrols() {
    let lab = bare(2);
    lab.cluster.nodes.iter().for_each(boot);
    let proxy = behind_proxy(&lab, 2);
    lab.run("cloud-init --controller-proxy proxy").exits(2).says("HOST:PORT");
    seed(lab.node(1), &lab.run(&format!("cloud-init --controller-proxy {proxy}")).ok().stdout, "");
    restart(lab.node(1));
    lab.cluster.await_state(lab.node(1), "online").unwrap();
}

#[test]
fn the_presets_of_a_first_boot_leave_both_rpms_services_enabled() {
    let lab = bare(1);
    boot(lab.node(1));
    as_rpm_family(&lab, 1);
    for name in ["stoker-agent", "stoker-controller"] {
        let rpm = lab.node(1).copy(&package::find(&dist(), name, "rpm").unwrap(), "/tmp").unwrap();
        lab.sh(1, &format!("rpm --install --nodeps {rpm}"));
    }
    // This is Fedora's last rule, and what its systemd does at a machine's first boot.
    lab.node(1).write("/usr/lib/systemd/system-preset/99-default-disable.preset", b"disable *\n").unwrap();
    lab.sh(1, "systemctl enable nginx; systemctl preset-all");
    let states = lab.sh(1, "systemctl is-enabled stoker-agent stoker-controller nginx | xargs");
    assert_eq!(states, "enabled enabled disabled\n");
}

#[test]
fn a_step_upgrades_the_agent_once_and_neither_that_nor_its_removal_stops_a_service() {
    let lab = bare(2);
    lab.cluster.nodes.iter().for_each(boot);
    as_rpm_family(&lab, 2);
    lab.sh(1, &format!("apt-get install --yes {}", lab.node(1).copy(&agent("deb"), "/tmp").unwrap()));
    lab.sh(2, &format!("rpm --install {}", lab.node(2).copy(&agent("rpm"), "/tmp").unwrap()));
    lab.cluster.enrol(&lab.cluster.nodes, &[]).unwrap();
    lab.deploy(&format!("steps:\n  {SERVICE}")).ok();
    let pids = |unit| [1, 2].map(|node| lab.main_pid(node, unit));
    let services = pids("app");
    let agents = pids("stoker-agent");

    let version = format!("{}-2", env!("CARGO_PKG_VERSION"));
    lab.stack(&format!(
        "steps:\n  {SERVICE}\n  upgrade: {{nodes: all, use: upgrade-agent, with: {{version: {version}}}}}\n  next: {{nodes: all, run: echo ran >>/next}}"
    ));
    // The canary is whichever node answers first, so the missing package is a deb or an rpm.
    lab.run("deploy .").exits(1).says("the controller has no ").says(&format!(" of the agent {version}"));
    let newer = lab.folder().join("newer");
    command::output(packer().assemble(&[Architecture::OWN], &newer).unwrap().args(["2", "agent"])).unwrap();
    for format in ["deb", "rpm"] {
        lab.cluster.controller.copy(&package::find(&newer, "stoker-agent", format).unwrap(), SERVED_PACKAGES).unwrap();
    }
    lab.run("deploy .").ok();
    assert_eq!(
        lab.sh(
            1,
            "dpkg-query -W -f '${Version} ' stoker-agent; grep -c ' upgrade stoker-agent' /var/log/dpkg.log; cat /next"
        ),
        format!("{version} 1\nran\n")
    );
    assert_eq!(lab.sh(2, "rpm -q --qf '%{VERSION}-%{RELEASE} ' stoker-agent; cat /next"), format!("{version} ran\n"));
    assert!(pids("stoker-agent").iter().zip(&agents).all(|(new, old)| new != old));
    lab.run("deploy .").ok().says("6 unchanged");

    lab.sh(1, "dpkg --remove stoker-agent");
    lab.sh(2, "rpm --erase stoker-agent");
    for node in [1, 2] {
        assert!(lab.holds(node, "! pgrep stoker-agent && test -f /var/lib/stoker-agent/key.pem"));
    }
    lab.sh(1, "dpkg --purge stoker-agent");
    assert!(!lab.holds(1, "test -e /var/lib/stoker-agent"));
    assert_eq!(pids("app"), services);
    lab.sh(1, "systemctl restart app");
    until("both to be offline", || !lab.run("nodes").stdout.contains("online"));
}
