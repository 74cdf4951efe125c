//! One machine of a lab: a container, or a virtual machine.

mod container;
mod qemu;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use nix::sys::signal::{Signal, kill};

use self::container::Container;
pub use self::qemu::VirtualMachine;
use crate::command::{self, ip, until};
use crate::site::{SUBNET, Site};

#[derive(Clone, Debug)]
pub struct Machine {
    pub name: String,
    pub address: String,
    site: Site,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    Container(Container),
    Virtual(VirtualMachine),
}

impl Machine {
    /// A container that is off. `host` is the last number of its address. `programs` appear in its `/usr/bin`.
    pub fn build(site: &Site, name: &str, host: u8, image: &Path, programs: Vec<PathBuf>) -> anyhow::Result<Self> {
        Self::of_kind(site, name, host, Kind::Container(Container { image: image.into(), programs }))
    }

    /// A virtual machine that is off.
    pub fn build_virtual(site: &Site, name: &str, host: u8, settings: VirtualMachine) -> anyhow::Result<Self> {
        Self::of_kind(site, name, host, Kind::Virtual(settings))
    }

    fn of_kind(site: &Site, name: &str, host: u8, kind: Kind) -> anyhow::Result<Self> {
        let machine = Self { name: name.into(), address: format!("{SUBNET}.{host}"), site: site.clone(), kind };
        match &machine.kind {
            Kind::Container(_) => Container::build(&machine)?,
            Kind::Virtual(settings) => settings.build(&machine)?,
        }
        Ok(machine)
    }

    /// A container of a lab that another process left standing. To be powered on, it needs [`Self::with_software`].
    pub fn standing(site: &Site, name: &str) -> Self {
        Self {
            name: name.into(),
            address: String::new(),
            site: site.clone(),
            kind: Kind::Container(Container::default()),
        }
    }

    pub fn with_software(self, image: PathBuf, programs: Vec<PathBuf>) -> Self {
        Self { kind: Kind::Container(Container { image, programs }), ..self }
    }

    fn folder(&self) -> PathBuf {
        self.site.folder().join(&self.name)
    }

    /// Where a file that a container has written is on the host.
    pub fn on_disk(&self, path: &str) -> PathBuf {
        self.folder().join("disk").join(path.trim_start_matches('/'))
    }

    /// Puts a file on the disk of a container that is off.
    pub fn preinstall(&self, path: &str, content: &str) -> anyhow::Result<()> {
        let path = self.on_disk(path);
        fs::create_dir_all(path.parent().context("no folder")?)?;
        Ok(fs::write(path, content)?)
    }

    /// Installs and enables a unit on a container that is off.
    pub fn preinstall_unit(&self, name: &str, content: &str) -> anyhow::Result<()> {
        let unit = format!("/etc/systemd/system/{name}");
        let wants = self.on_disk("/etc/systemd/system/multi-user.target.wants");
        self.preinstall(&unit, content)?;
        fs::create_dir_all(&wants)?;
        Ok(std::os::unix::fs::symlink(unit, wants.join(name))?)
    }

    /// Returns at once; see [`Self::await_boot`].
    pub fn power_on(&self) -> anyhow::Result<()> {
        let console = File::create(self.folder().join("console.log"))?;
        let mut boot = match &self.kind {
            Kind::Container(container) => container.boot(self),
            Kind::Virtual(settings) => settings.boot(self),
        };
        let mut power =
            boot.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console).process_group(0).spawn()?;
        std::thread::spawn(move || power.wait());
        Ok(())
    }

    pub fn is_up(&self) -> bool {
        let state =
            self.command(&["systemctl", "is-system-running"]).ok().and_then(|mut command| command.output().ok());
        state.is_some_and(|state| matches!(state.stdout.trim_ascii(), b"running" | b"degraded"))
    }

    pub fn await_boot(&self) -> anyhow::Result<()> {
        let booted = until(&format!("{} to boot", self.name), || self.is_up().then_some(()));
        booted.with_context(|| {
            format!("its console says: {}", fs::read_to_string(self.folder().join("console.log")).unwrap_or_default())
        })
    }

    /// Ends every process at once. A virtual machine also loses its page cache, and a container does not.
    pub fn cut_power(&self) -> anyhow::Result<()> {
        let process = match self.kind {
            Kind::Container(_) => Container::init(self)?,
            Kind::Virtual(_) => VirtualMachine::process(self)?,
        };
        kill(process, Signal::SIGKILL)?;
        let gone = |cgroup: &PathBuf| crate::site::clear(&cgroup.join(&self.name));
        until("the machine's processes to end", || self.site.cgroups().iter().all(gone).then_some(()))
    }

    pub fn set_link(&self, up: bool) -> anyhow::Result<()> {
        ip(&format!("-n {} link set to-{} {}", self.site.namespace("hub"), self.name, if up { "up" } else { "down" }))
    }

    /// While it is silenced, its link stays up and every packet is lost.
    pub fn set_silenced(&self, silenced: bool) -> anyhow::Result<()> {
        let bridge = if silenced { "nomaster" } else { "master bridge0" };
        ip(&format!("-n {} link set to-{} {bridge}", self.site.namespace("hub"), self.name))
    }

    /// A command inside the machine, as root.
    pub fn command(&self, arguments: &[impl AsRef<std::ffi::OsStr>]) -> anyhow::Result<Command> {
        match &self.kind {
            Kind::Container(_) => Container::command(self, arguments),
            Kind::Virtual(settings) => settings.command(self, arguments),
        }
    }

    /// Runs a script under `sh -e` and gives its output.
    pub fn sh(&self, script: &str) -> anyhow::Result<String> {
        command::output(&mut self.command(&["sh", "-ec", script])?).with_context(|| format!("on {}", self.name))
    }

    /// Copies a file of the host into a folder of the machine, and gives its path there.
    pub fn copy(&self, file: &Path, folder: &str) -> anyhow::Result<String> {
        let path = format!("{folder}/{}", file.file_name().unwrap_or_default().display());
        self.write(&path, &fs::read(file)?).map(|()| path)
    }

    pub fn write(&self, path: &str, content: &[u8]) -> anyhow::Result<()> {
        let mut cat =
            self.command(&["sh", "-ec", r#"mkdir -p "${0%/*}/"; cat >"$0""#, path])?.stdin(Stdio::piped()).spawn()?;
        cat.stdin.take().context("no pipe")?.write_all(content)?;
        ensure!(cat.wait()?.success(), "cannot write {path} on {}", self.name);
        Ok(())
    }
}
