//! What the lab needs from the machine that it runs on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{bail, ensure};

use crate::command;

pub(crate) const CACHE: &str = "/var/cache/stoker-lab";

/// Each program, with the Debian package that has it.
pub type Programs = [(&'static str, &'static str)];

pub const FOR_NODES: &Programs = &[
    ("systemd-nspawn", "systemd-container"),
    ("mmdebstrap", "mmdebstrap"),
    ("ip", "iproute2"),
    ("nsenter", "util-linux"),
    ("pgrep", "procps"),
    ("script", "bsdutils"),
];

pub const FOR_PACKAGING: &Programs = &[("dpkg-deb", "dpkg"), ("rpmbuild", "rpm"), ("objdump", "binutils")];
pub const FOR_SIGNING: &Programs =
    &[("gpg", "gnupg"), ("apt-ftparchive", "apt-utils"), ("createrepo_c", "createrepo-c")];
/// A package that has no program is known by a file's absolute path.
pub const FOR_PEERS: &Programs = &[("ssh", "openssh-client"), ("/usr/share/doc/python3-venv", "python3-venv")];
pub const FOR_PATCHES: &Programs = &[("rsync", "rsync")];
pub const FOR_TESTS: &Programs = &[
    ("lintian", "lintian"),
    ("rpmlint", "rpmlint"),
    ("chromium-headless-shell", "chromium-headless-shell"),
    ("ssh", "openssh-client"),
];
pub const FOR_VIRTUAL_MACHINES: &Programs = &[
    if cfg!(target_arch = "aarch64") {
        ("qemu-system-aarch64", "qemu-system-arm")
    } else {
        ("qemu-system-x86_64", "qemu-system-x86")
    },
    ("mkfs.ext4", "e2fsprogs"),
    ("genisoimage", "genisoimage"),
    ("ssh", "openssh-client"),
];

const KEYRING: (&str, &str) = ("/usr/share/keyrings/debian-archive-keyring.gpg", "debian-archive-keyring");

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub(crate) fn has(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).exists())
}

/// Fails, in one line, where the lab cannot work.
pub fn require_privileges() -> anyhow::Result<()> {
    ensure!(cfg!(target_os = "linux"), "the lab needs Linux: its nodes are systemd containers");
    let sudo = || Command::new("sudo").arg("true").stderr(Stdio::null()).status().is_ok_and(|status| status.success());
    ensure!(is_root() || sudo(), "the lab needs root or sudo, to make namespaces and boot containers");
    Ok(())
}

fn apt() -> Command {
    let mut apt = Command::new("apt-get");
    apt.env("DEBIAN_FRONTEND", "noninteractive")
        .args(["--quiet", "--yes", "-o", "DPkg::Lock::Timeout=300"])
        .stdin(Stdio::null());
    apt
}

/// Where [`unpack_packages`] puts a package's files.
pub fn unpacked(package: &str) -> PathBuf {
    Path::new(CACHE).join(package)
}

/// For packages that would start a service on this machine if they were installed.
pub fn unpack_packages(packages: &[&str]) -> anyhow::Result<()> {
    for package in packages.iter().filter(|package| !unpacked(package).exists()) {
        eprintln!("lab: unpacking the Debian package {package}, once, in {CACHE}");
        fs::create_dir_all(CACHE)?;
        let draft = tempfile::tempdir_in(CACHE)?;
        let download = || command::output(apt().args(["download", package]).current_dir(&draft));
        download().or_else(|_| command::output(apt().arg("update")).and_then(|_| download()))?;
        command::output(Command::new("sh").args(["-ec", "dpkg-deb --extract *.deb files"]).current_dir(&draft))?;
        fs::rename(draft.path().join("files"), unpacked(package))?;
    }
    Ok(())
}

pub fn install_packages(programs: &Programs) -> anyhow::Result<()> {
    let mut missing: Vec<_> =
        programs.iter().filter(|(program, _)| !has(program)).map(|(_, package)| *package).collect();
    missing.extend((!Path::new(KEYRING.0).exists()).then_some(KEYRING.1));
    if missing.is_empty() {
        return Ok(());
    }
    if !has("apt-get") {
        bail!("the lab needs what Debian's {} provide, and there is no apt-get to install them", missing.join(", "));
    }
    eprintln!("lab: installing the Debian packages {}", missing.join(", "));
    // One broken source fails the update, and need not keep the packages away.
    let updated = command::output(apt().arg("update"));
    command::output(apt().args(["install", "--no-install-recommends"]).args(&missing))
        .map_err(|error| updated.err().unwrap_or(error))?;
    Ok(())
}

/// The oldest Debian that can run what this machine's linker makes.
pub fn suite() -> anyhow::Result<&'static str> {
    let glibc = command::output(Command::new("getconf").arg("GNU_LIBC_VERSION"))?;
    let minor: u32 = glibc.trim().split('.').nth(1).unwrap_or_default().parse()?;
    Ok(if minor <= 36 { "bookworm" } else { "trixie" })
}
