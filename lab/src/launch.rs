//! Builds what a task needs. Building is left to the user's own account; only what needs root gets it.

use std::path::Path;
use std::process::Command;
use std::thread;

use anyhow::{Context, anyhow};
use lab::package::{self, Architecture, Packer};
use lab::{command, host};

/// Set for this program when it runs itself again.
pub const BUILT: &str = "STOKER_LAB_BUILT";

pub struct Launcher<'a> {
    /// This program.
    pub lab: &'a Path,
    pub programs: &'a Path,
    pub workspace: &'a Path,
}

impl Launcher<'_> {
    pub fn cargo(&self) -> Command {
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo.current_dir(self.workspace);
        // `cargo run` describes this package in the environment, and build scripts that watch it would run again.
        for (name, _) in std::env::vars_os().filter(|(name, _)| {
            name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        }) {
            cargo.env_remove(name);
        }
        cargo
    }

    pub fn packer(&self) -> Packer<'_> {
        Packer { workspace: self.workspace, debug: self.programs }
    }

    /// Builds both packages into `dist`. With a key, it signs them and writes repositories.
    pub fn package(&self, architectures: &[Architecture], key: Option<&str>) -> anyhow::Result<()> {
        for architecture in architectures {
            self.prepare(&["--packaging", architecture.machine()])?;
        }
        // Before the minutes that the build takes.
        if let Some(key) = key {
            self.prepare(&["--signing"])?;
            let listed = command::output(Command::new("gpg").args(["--list-secret-keys", "--", key]));
            listed.with_context(|| format!("gpg has no secret key {key}"))?;
        }
        let packer = self.packer();
        for architecture in architectures {
            for program in [package::AGENT, package::CONTROLLER] {
                packer.stage_release(program, *architecture, || self.cargo())?;
            }
        }
        // They write the man pages and the completions, also for a program that cannot run here.
        command::show(self.cargo().args(["build", "--locked", "--workspace"]))?;
        let dist = self.workspace.join("dist");
        command::show(packer.assemble(architectures, &dist)?.arg("1").env("SIGNING_KEY", key.unwrap_or_default()))?;
        key.map_or(Ok(()), |key| command::show(&mut packer.repositories(&dist, key)))
    }

    pub fn prepare(&self, needs: &[&str]) -> anyhow::Result<()> {
        command::show(as_root(self.lab).arg("prepare").args(needs))
    }

    /// Fetches what `needs` names while cargo builds.
    pub fn build(&self, needs: &[&str], targets: &[&str]) -> anyhow::Result<()> {
        let build = || command::show(self.cargo().args(["build", "--locked", "--workspace"]).args(targets));
        beside(|| self.prepare(needs), build)
    }
}

/// Does both at once. Of two errors it gives the first's.
pub fn beside(
    first: impl FnOnce() -> anyhow::Result<()> + Send,
    second: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        first.join().map_err(|_| anyhow!("a thread has panicked"))?.and(second)
    })
}

pub fn as_root(program: &Path) -> Command {
    if host::is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    // With the user's PATH, where micromamba may be, and root's own, where the lab's other programs are.
    let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    sudo.args(["env", &format!("{BUILT}=1"), &path]).arg(program);
    sudo
}
