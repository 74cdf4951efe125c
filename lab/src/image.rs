//! The root file system that every container starts from. It is built once and cached.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Context;

use crate::host::CACHE;
use crate::package::Architecture;
use crate::{command, host};

const BASE: &[&str] = &["systemd", "systemd-sysv", "dbus"];

const PACKAGES: &[&str] = &[
    "iproute2",
    "procps",
    "curl",
    "busybox",
    "nftables",
    "haproxy",
    "socat",
    "tinyproxy-bin",
    "zookeeperd",
    "nginx",
    "podman",
    "crun",
    "docker-registry",
    "cloud-init",
    "dnf",
    "rpm",
    "createrepo-c",
    "faketime",
    "postgresql",
    "acl",
    "attr",
    "libcap2-bin",
    "selinux-utils",
    "needrestart",
    "sudo",
    "libnss-extrausers",
    "ansible-core",
    "openssl",
    "openssh-server",
];

/// Runs in every new image. A machine boots with no identity.
pub(crate) const FINISH_BASE: &str = "
    systemctl --quiet mask console-getty.service apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer
    rm -f /var/lib/dbus/machine-id /etc/resolv.conf
    : >/etc/machine-id
    : >/etc/resolv.conf
    # No mirror is in reach, and a test adds the repository that it wants.
    : >/etc/apt/sources.list
";

/// Nothing starts that a test did not ask for.
const FINISH: &str = "
    systemctl --quiet disable zookeeper haproxy nftables nginx docker-registry postgresql ssh
    touch /etc/cloud/cloud-init.disabled
    mv /etc/apt/apt.conf.d/99needrestart /etc/apt/apt.conf.d/99needrestart.disabled
    find /etc/systemd/system -name 'podman*' -delete
    # What podman needs inside a container.
    printf '[storage]\\ndriver = \"vfs\"\\nrunroot = \"/run/containers/storage\"\\ngraphroot = \"/var/lib/containers/storage\"\\n' >/etc/containers/storage.conf
    printf '[containers]\\ncgroups = \"disabled\"\\n' >/etc/containers/containers.conf
";

/// The image with all that the tests use.
pub fn ensure() -> anyhow::Result<PathBuf> {
    cached(host::suite()?, &[BASE, PACKAGES].concat(), &[FINISH_BASE, FINISH].concat())
}

/// With what Salt, Ansible and pyinfra need on a node. Each is in `/opt/peers`, from PyPI.
pub fn with_peers() -> anyhow::Result<PathBuf> {
    let image =
        cached(host::suite()?, &[BASE, &["openssh-server", "python3", "procps", "iproute2"]].concat(), FINISH_BASE)?;
    for (name, packages) in [("salt", &["salt"][..]), ("ssh", &["ansible-core", "mitogen", "pyinfra"])] {
        let folder = image.join("opt/peers").join(name);
        if !folder.join("whole").exists() {
            eprintln!("lab: installing {} from PyPI, once, in {}", packages.join(", "), folder.display());
            // Debian's Python, which is the same on the host and on the nodes.
            command::output(Command::new("/usr/bin/python3").args(["-m", "venv", "--clear"]).arg(&folder))?;
            command::output(Command::new(folder.join("bin/pip")).args(["install", "--quiet"]).args(packages))?;
            File::create(folder.join("whole"))?;
        }
    }
    Ok(image)
}

/// An image of a Debian release, with only what a node must have.
pub fn minimal(suite: &str) -> anyhow::Result<PathBuf> {
    cached(suite, BASE, FINISH_BASE)
}

/// The image's folder. Builds it if the cache has none.
fn cached(suite: &str, packages: &[&str], finish: &str) -> anyhow::Result<PathBuf> {
    build_once(suite, (packages, finish), |draft| bootstrap(suite, Architecture::OWN, packages, finish, draft))
}

/// The folder that the cache has for a recipe. If there is none, `build` makes it, at the path that it is given.
pub(crate) fn build_once(
    suite: &str,
    recipe: impl Hash,
    build: impl FnOnce(&Path) -> anyhow::Result<()>,
) -> anyhow::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let image = Path::new(CACHE).join(format!("{suite}-{:016x}", hasher.finish()));
    if image.exists() {
        return Ok(image);
    }
    fs::create_dir_all(CACHE)
        .with_context(|| format!("cannot make {CACHE}; the lab must run as root, as `cargo lab` arranges"))?;
    let lock = File::open(CACHE)?;
    lock.lock()?;
    if !image.exists() {
        eprintln!("lab: building an image of Debian {suite}, once, in {CACHE}");
        let draft = Path::new(CACHE).join("draft");
        if draft.exists() {
            fs::remove_dir_all(&draft)?;
        }
        build(&draft)?;
        fs::rename(&draft, &image)?;
    }
    Ok(image)
}

/// Installs Debian into the new folder `root`, and runs the script `finish` in it.
pub(crate) fn bootstrap(
    suite: &str,
    architecture: Architecture,
    packages: &[&str],
    finish: &str,
    root: &Path,
) -> anyhow::Result<()> {
    // In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
    let mut build = Command::new("unshare");
    build.args(["--mount", "mmdebstrap", "--quiet", "--variant=minbase"]);
    build.arg(format!("--architectures={}", architecture.debian_name()));
    build.arg(format!("--include={}", packages.join(",")));
    command::output(build.arg(suite).arg(root).stdin(Stdio::null()))?;
    command::output(Command::new("chroot").arg(root).args(["sh", "-ec", finish])).map(drop)
}
