//! The root file system that every machine starts from. It is built once and cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;

use crate::{command, host};

pub(crate) const CACHE: &str = "/var/cache/stoker-lab";

const PACKAGES: &[&str] = &[
    "systemd",
    "systemd-sysv",
    "dbus",
    "iproute2",
    "procps",
    "curl",
    "busybox",
    "nftables",
    "haproxy",
    "zookeeperd",
    "nginx",
    "podman",
    "crun",
    "docker-registry",
    "cloud-init",
    "dnf",
    "rpm",
    "createrepo-c",
    "python3-yaml",
];

/// Runs in the new image. A machine boots with nothing started that a test did not ask for, and with no identity.
const FINISH: &str = "
    systemctl --quiet disable zookeeper haproxy nftables nginx docker-registry
    touch /etc/cloud/cloud-init.disabled
    find /etc/systemd/system -name 'podman*' -delete
    systemctl --quiet mask console-getty.service apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer
    rm -f /var/lib/dbus/machine-id /etc/resolv.conf
    # No mirror is in reach, and a test adds the repository that it wants.
    : >/etc/apt/sources.list
    # What podman needs inside a container.
    printf '[storage]\\ndriver = \"vfs\"\\nrunroot = \"/run/containers/storage\"\\ngraphroot = \"/var/lib/containers/storage\"\\n' >/etc/containers/storage.conf
    printf '[containers]\\ncgroups = \"disabled\"\\n' >/etc/containers/containers.conf
    : >/etc/machine-id
    : >/etc/resolv.conf
";

/// The image's folder. Builds it if the cache has none.
pub fn ensure() -> anyhow::Result<PathBuf> {
    let suite = host::suite()?;
    let mut recipe = DefaultHasher::new();
    (PACKAGES, FINISH).hash(&mut recipe);
    let image = Path::new(CACHE).join(format!("{suite}-{:016x}", recipe.finish()));
    if image.exists() {
        return Ok(image);
    }
    fs::create_dir_all(CACHE)
        .with_context(|| format!("cannot make {CACHE}; the lab must run as root, as `cargo lab` arranges"))?;
    let lock = File::open(CACHE)?;
    lock.lock()?;
    if !image.exists() {
        eprintln!("lab: building the nodes' image of Debian {suite}, once, in {CACHE}");
        let draft = Path::new(CACHE).join("draft");
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        // In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
        let mut build = Command::new("unshare");
        build.args([
            "--mount",
            "mmdebstrap",
            "--quiet",
            "--variant=minbase",
            &format!("--include={}", PACKAGES.join(",")),
            suite,
        ]);
        command::output(build.arg(&draft).stdin(Stdio::null()))?;
        command::output(Command::new("chroot").arg(&draft).args(["sh", "-ec", FINISH]))?;
        fs::rename(&draft, &image)?;
    }
    Ok(image)
}
