//! A machine under systemd-nspawn, on an overlay of its image. It boots in under a second, and shares the host's kernel.

use std::ffi::OsStr;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, ensure};
use nix::unistd::Pid;

use super::Machine;
use crate::command::{self, ip};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub image: PathBuf,
    /// Programs of the host that appear in the machine's `/usr/bin`.
    pub programs: Vec<PathBuf>,
}

impl Container {
    /// Gives the machine its disk and its cable.
    pub(super) fn build(machine: &Machine) -> anyhow::Result<()> {
        let name = &machine.name;
        for folder in ["disk", "work", "root"] {
            fs::create_dir_all(machine.folder().join(folder))?;
        }
        machine.preinstall("/etc/hostname", &format!("{name}\n"))?;
        machine.preinstall("/etc/hosts", &format!("127.0.0.1 localhost\n127.0.1.1 {name}\n"))?;

        let hub = machine.site.namespace("hub");
        let own = machine.site.namespace(name);
        ip(&format!("netns add {own}"))?;
        ip(&format!("-n {hub} link add name to-{name} master bridge0 up type veth peer name eth0 netns {own}"))?;
        ip(&format!("-n {own} address add {}/24 dev eth0", machine.address))?;
        ip(&format!("-n {own} link set lo up"))?;
        ip(&format!("-n {own} link set eth0 up"))
    }

    pub(super) fn boot(&self, machine: &Machine) -> Command {
        let cgroups: Vec<_> = machine.site.cgroups().iter().map(|cgroup| cgroup.display().to_string()).collect();
        let mut boot = Command::new("unshare");
        boot.args(["--mount", "sh", "-c", include_str!("boot.sh"), "boot.sh", &machine.name])
            .arg(machine.folder())
            .arg(&self.image)
            .arg(cgroups.join(" "));
        // nftables and podman need these.
        boot.args([
            "--capability=all",
            "--system-call-filter=@keyring",
            &format!("--network-namespace-path=/run/netns/{}", machine.site.namespace(&machine.name)),
        ]);
        for program in &self.programs {
            boot.arg(format!(
                "--bind-ro={}:/usr/bin/{}",
                program.display(),
                program.file_name().unwrap_or_default().display()
            ));
        }
        boot
    }

    /// The machine's PID 1, as the host numbers it.
    pub(super) fn init(machine: &Machine) -> anyhow::Result<Pid> {
        let nspawn = fs::read_to_string(machine.folder().join("nspawn.pid"))
            .with_context(|| format!("{} is not running", machine.name))?;
        ensure!(!nspawn.is_empty(), "{} is not running yet", machine.name);
        let found = command::output(Command::new("pgrep").args(["--exact", "--parent", nspawn.trim(), "systemd"]));
        Ok(Pid::from_raw(found.with_context(|| format!("{} is not running", machine.name))?.trim().parse()?))
    }

    pub(super) fn command(machine: &Machine, arguments: &[impl AsRef<OsStr>]) -> anyhow::Result<Command> {
        let mut command = Command::new("nsenter");
        // `timeout` does the fork. nsenter would stop itself for good if a shutdown stopped its child for a moment.
        command.args([
            "--all",
            "--no-fork",
            "--target",
            &Self::init(machine)?.to_string(),
            "/usr/bin/timeout",
            "--foreground",
            "0",
        ]);
        command.args(["env", "-i", &format!("PATH={PATH}"), "HOME=/root", "TERM=xterm"]).args(arguments);
        Ok(command)
    }
}
