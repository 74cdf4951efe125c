//! The disks that virtual machines start from. Each is built once and cached.
//!
//! An image is a folder with `root.ext4`, `vmlinuz`, and the `key` that root may log in with.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::package::Architecture;
use crate::{command, image};

/// Debian 13 is the first whose SELinux policy confines haproxy.
const SUITE: &str = "trixie";

/// As a cloud image has them. The kernel boots without an initramfs, and its package asks for a tool that makes one.
const CLOUD: &[&str] = &[
    "systemd",
    "systemd-sysv",
    "udev",
    "dbus-broker",
    "dbus-system-bus-common",
    "tiny-initramfs",
    "openssh-server",
    "cloud-init",
    "e2fsprogs",
    "curl",
    "iproute2",
    "procps",
    "busybox",
];

const SERVER: &[&str] = &[
    "docker.io",
    "docker-cli",
    "docker-registry",
    "podman",
    "crun",
    "nftables",
    "haproxy",
    "socat",
    "nginx",
    "selinux-policy-default",
    "policycoreutils",
    "policycoreutils-python-utils",
    "auditd",
];

const FINISH_CLOUD: &str = r#"
    systemctl --quiet enable systemd-networkd
    systemctl --quiet mask systemd-networkd-wait-online systemd-firstboot e2scrub_reap e2scrub_all.timer fstrim.timer getty.target
    rm /etc/hostname
    echo '127.0.0.1 localhost' >/etc/hosts
    ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
    cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
    # cloud-init asks no metadata address, and leaves the network and apt as they are.
    printf '%s\n' 'datasource_list: [NoCloud, None]' 'network: {config: disabled}' 'locale: false' \
        'apt: {preserve_sources_list: true}' 'ssh_genkeytypes: [ed25519]' >/etc/cloud/cloud.cfg.d/99-lab.cfg
"#;

/// Nothing starts that a test did not ask for. The labels come last, so that every file has one.
const FINISH_SERVER: &str = "
    systemctl --quiet disable docker.service docker.socket containerd docker-registry haproxy nginx nftables
    find /etc/systemd/system -name 'podman*' -delete
    setfiles -F /etc/selinux/default/contexts/files/file_contexts /
";

/// With cloud-init and dbus-broker, and little else.
pub fn cloud(architecture: Architecture) -> anyhow::Result<PathBuf> {
    cached(architecture, CLOUD, FINISH_CLOUD)
}

/// With Docker, podman, haproxy, nginx and SELinux's policy too.
pub fn server() -> anyhow::Result<PathBuf> {
    cached(Architecture::OWN, &[CLOUD, SERVER].concat(), &[FINISH_CLOUD, FINISH_SERVER].concat())
}

fn cached(architecture: Architecture, packages: &[&str], finish: &str) -> anyhow::Result<PathBuf> {
    let kernel = format!("linux-image-cloud-{}", architecture.debian_name());
    let packages = [packages, &[&kernel]].concat();
    let finish = [image::FINISH_BASE, finish].concat();
    image::build_once(SUITE, (&packages, &finish), |draft| {
        let root = draft.join("root");
        fs::create_dir(draft)?;
        image::bootstrap(SUITE, architecture, &packages, &finish, &root)?;
        let pack =
            "cp root/boot/vmlinuz-* vmlinuz; cp root/root/.ssh/id_ed25519 key; mkfs.ext4 -q -d root root.ext4 4G";
        command::output(Command::new("sh").args(["-ec", pack]).current_dir(draft))?;
        Ok(fs::remove_dir_all(root)?)
    })
}
