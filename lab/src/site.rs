//! One lab's footprint on the host: a folder, network namespaces and control groups, all named after it.
//!
//! A keeper process removes them when the pipe from the lab's owner closes, so they go however the owner
//! ends. Mounts are only ever made in a machine's own namespace, and go with its processes.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Context;
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::command::{self, ip};

const LABS: &str = "/var/tmp/stoker-lab";

/// What the owner writes to the keeper to have the lab left standing. The keeper then leaves a file of this name.
const KEEP: &str = "keep";

/// Hosts on the lab's network are at this prefix and a number.
pub const SUBNET: &str = "10.77.0";

#[derive(Clone, Debug)]
pub struct Site {
    name: String,
}

impl Site {
    pub fn named(name: &str) -> Self {
        Self { name: name.into() }
    }

    /// The labs that no process owns: kept ones, and any whose keeper was killed.
    pub fn unowned() -> Vec<Self> {
        let sites = fs::read_dir(LABS)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| Self::named(&entry.file_name().to_string_lossy()));
        sites.filter(|site| File::open(site.folder()).is_ok_and(|folder| folder.try_lock().is_ok())).collect()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn folder(&self) -> PathBuf {
        Path::new(LABS).join(&self.name)
    }

    /// The network namespace of a machine, or of `hub`, which holds the bridge and the operator.
    pub fn namespace(&self, machine: &str) -> String {
        format!("stoker.{}.{machine}", self.name)
    }

    /// A command on the host's files and the lab's network.
    pub fn in_hub(&self, program: &Path) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/run/netns/{}", self.namespace("hub"))).arg(program);
        command
    }

    /// Puts this thread, and those that it starts, on the lab's network.
    pub fn enter(&self) -> anyhow::Result<()> {
        self.enter_machine("hub")
    }

    pub fn enter_machine(&self, name: &str) -> anyhow::Result<()> {
        Ok(setns(File::open(format!("/run/netns/{}", self.namespace(name)))?, CloneFlags::CLONE_NEWNET)?)
    }

    /// One in each hierarchy that systemd uses.
    pub fn cgroups(&self) -> Vec<PathBuf> {
        let root = Path::new("/sys/fs/cgroup");
        let split: Vec<_> = ["systemd", "unified"]
            .map(|hierarchy| root.join(hierarchy))
            .into_iter()
            .filter(|path| path.exists())
            .collect();
        let roots = if split.is_empty() { vec![root.into()] } else { split };
        roots.into_iter().map(|root| root.join(format!("stoker-lab.{}", self.name))).collect()
    }

    /// Makes the folder and the network. `lab` is this crate's binary, which serves as the keeper.
    pub fn build(&self, lab: &Path) -> anyhow::Result<Keeper> {
        // In a process group of its own, out of Ctrl-C's reach.
        let process = Command::new(lab)
            .args(["keep", &self.name])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        let mut keeper = Keeper { process, _lock: None };
        fs::create_dir_all(self.folder())
            .context("cannot make the lab's folder; the lab must run as root, as `cargo lab` arranges")?;
        keeper._lock.insert(File::open(self.folder())?).lock()?;
        for cgroup in self.cgroups() {
            fs::create_dir_all(cgroup.join("boot")).context("the lab needs to make control groups, and cannot")?;
        }
        let hub = self.namespace("hub");
        ip(&format!("netns add {hub}")).context("the lab needs to make network namespaces, and cannot")?;
        ip(&format!("-n {hub} link set lo up"))?;
        // A link would get its IPv6 address a second or two late, and a browser drops its requests at such a change.
        ip(&format!("netns exec {hub} sysctl --quiet --ignore net.ipv6.conf.default.disable_ipv6=1"))?;
        ip(&format!("-n {hub} link add bridge0 address 02:00:00:00:00:01 up type bridge"))?;
        ip(&format!("-n {hub} address add {SUBNET}.1/24 dev bridge0"))?;
        Ok(keeper)
    }

    /// The keeper's whole life.
    pub fn keep(&self) -> anyhow::Result<()> {
        let mut last_word = String::new();
        std::io::stdin().read_to_string(&mut last_word)?;
        if last_word == KEEP { Ok(fs::write(self.folder().join(KEEP), "")?) } else { self.remove() }
    }

    /// On purpose, and not because its keeper was killed.
    pub fn was_left_standing(&self) -> bool {
        self.folder().join(KEEP).exists()
    }

    /// Ends the processes in the lab's control groups, which are all its own, and removes the rest.
    pub fn remove(&self) -> anyhow::Result<()> {
        command::until("the lab's processes to end", || {
            self.cgroups().iter().filter(|cgroup| !clear(cgroup)).count().eq(&0).then_some(())
        })?;
        for namespace in fs::read_dir("/run/netns").into_iter().flatten().flatten() {
            let name = namespace.file_name().to_string_lossy().into_owned();
            if name.starts_with(&self.namespace("")) {
                ip(&format!("netns delete {name}"))?;
            }
        }
        if self.folder().exists() {
            fs::remove_dir_all(self.folder())?;
        }
        Ok(())
    }
}

/// Kills what is in a control group and those below it. Tells whether they are all gone.
pub(crate) fn clear(cgroup: &Path) -> bool {
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members.lines().flat_map(str::parse).filter(|pid| *pid > 1) {
        // It may have ended by itself just now.
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for below in fs::read_dir(cgroup).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir()) {
        clear(&below.path());
    }
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}

/// Dropping it removes the lab.
pub struct Keeper {
    process: Child,
    _lock: Option<File>,
}

impl Keeper {
    pub fn leave_standing(mut self) -> std::io::Result<()> {
        self.process.stdin.take().map_or(Ok(()), |mut pipe| pipe.write_all(KEEP.as_bytes()))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // `wait` closes the pipe first. The keeper reports its own errors.
        let _ = self.process.wait();
    }
}
