//! A virtual machine under QEMU, with a kernel and a page cache of its own.
//!
//! It is emulated in software, so it needs no KVM. Its only network is a tap device on the lab's bridge, and the lab
//! runs commands in it over SSH.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Context;
use nix::unistd::Pid;

use super::Machine;
use crate::command::{self, ip};
use crate::package::Architecture;

/// Joins the control groups that come before `--`, so that the lab's keeper can end the machine. Then runs the rest.
const IN_CGROUPS: &str = r#"
    while [ "$1" != -- ]; do [ -d "$1" ] || mkdir "$1"; echo $$ >"$1/cgroup.procs"; shift; done
    shift
    exec "$@"
"#;

#[derive(Clone, Debug)]
pub struct VirtualMachine {
    /// A folder from [`crate::virtual_image`].
    pub image: PathBuf,
    pub architecture: Architecture,
    /// SELinux is enforcing. The image must have a policy.
    pub selinux: bool,
    /// For cloud-init, which gets it on a NoCloud disk. Without any, cloud-init does not run.
    pub user_data: Option<String>,
}

impl VirtualMachine {
    pub fn new(image: PathBuf) -> Self {
        Self { image, architecture: Architecture::OWN, selinux: false, user_data: None }
    }

    /// Gives the machine its disks and its cable.
    pub(super) fn build(&self, machine: &Machine) -> anyhow::Result<()> {
        let name = &machine.name;
        let folder = machine.folder();
        fs::create_dir_all(&folder)?;
        command::output(Command::new("cp").arg("--sparse=always").arg(self.image.join("root.ext4")).arg(&folder))?;
        if let Some(user_data) = &self.user_data {
            fs::write(folder.join("user-data"), user_data)?;
            fs::write(folder.join("meta-data"), format!("instance-id: {name}\nlocal-hostname: {name}\n"))?;
            let pack = "-quiet -output seed.iso -volid cidata -joliet -rock user-data meta-data";
            command::output(Command::new("genisoimage").args(pack.split(' ')).current_dir(&folder))?;
        }
        let hub = machine.site.namespace("hub");
        ip(&format!("-n {hub} tuntap add to-{name} mode tap"))?;
        ip(&format!("-n {hub} link set to-{name} master bridge0 up"))
    }

    pub(super) fn boot(&self, machine: &Machine) -> Command {
        let name = &machine.name;
        let (board, console) = match self.architecture {
            Architecture::Amd64 => ("-machine q35 -cpu max", "ttyS0"),
            Architecture::Arm64 => ("-machine virt -cpu cortex-a72", "ttyAMA0"),
        };
        let mut kernel_options = vec![
            format!("console={console} quiet root=/dev/nvme0n1 rootwait rw mitigations=off"),
            format!("net.ifnames=0 ip={}:::255.255.255.0::eth0:off systemd.hostname={name}", machine.address),
            if self.selinux { "security=selinux enforcing=1" } else { "selinux=0" }.into(),
        ];
        let host: u8 = machine.address.rsplit('.').flat_map(str::parse).next().unwrap_or_default();
        let mut hardware = vec![
            format!("{board} -accel tcg -m 1536 -nodefaults -display none -serial stdio -pidfile qemu.pid"),
            "-drive file=root.ext4,format=raw,if=none,id=root -device nvme,drive=root,serial=root".into(),
            format!("-netdev tap,id=cable,ifname=to-{name},script=no,downscript=no"),
            format!(
                "-device virtio-net-pci,netdev=cable,mac=02:00:00:00:01:{host:02x},romfile= -device virtio-rng-pci"
            ),
        ];
        if self.user_data.is_some() {
            hardware.push("-drive file=seed.iso,format=raw,if=virtio,readonly=on".into());
        } else {
            kernel_options.push("cloud-init=disabled".into());
        }

        let mut boot = machine.site.in_hub("sh".as_ref());
        boot.args(["-ec", IN_CGROUPS, "sh"]).args(machine.site.cgroups().iter().map(|cgroup| cgroup.join(name)));
        boot.args(["--", &format!("qemu-system-{}", self.architecture.machine())]);
        boot.args(hardware.join(" ").split(' ')).current_dir(machine.folder());
        boot.arg("-kernel").arg(self.image.join("vmlinuz")).args(["-append", &kernel_options.join(" ")]);
        boot
    }

    /// QEMU's process.
    pub(super) fn process(machine: &Machine) -> anyhow::Result<Pid> {
        let pid = fs::read_to_string(machine.folder().join("qemu.pid"));
        Ok(Pid::from_raw(pid.with_context(|| format!("{} is not running", machine.name))?.trim().parse()?))
    }

    pub(super) fn command(&self, machine: &Machine, arguments: &[impl AsRef<OsStr>]) -> anyhow::Result<Command> {
        let words: Vec<_> = arguments.iter().map(|argument| argument.as_ref().to_string_lossy()).collect();
        let mut ssh = machine.site.in_hub("ssh".as_ref());
        ssh.args(["-F", "/dev/null", "-i"]).arg(self.image.join("key"));
        for option in [
            "BatchMode=yes",
            "ConnectTimeout=30",
            "KexAlgorithms=curve25519-sha256",
            "LogLevel=ERROR",
            "ServerAliveInterval=20",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
        ] {
            ssh.args(["-o", option]);
        }
        ssh.arg(format!("root@{}", machine.address)).arg(shlex::try_join(words.iter().map(AsRef::as_ref))?);
        Ok(ssh)
    }
}
