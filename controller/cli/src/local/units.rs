//! The two transient units of `--local`, and the copy of this program that they run.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, ensure};
use stoker_io::durable;

use super::path;

pub struct Unit {
    pub name: &'static str,
    /// Its file's name in the state folder.
    program: &'static str,
}

pub const SERVER: Unit = Unit { name: "stoker-local-controller.service", program: "stoker-local-controller" };
pub const AGENT: Unit = Unit { name: "stoker-local-agent.service", program: "stoker-local-agent" };

/// Whether this program is the copy that is the agent. The agent runs its own file for each step.
pub fn is_local_agent() -> bool {
    // The kernel puts " (deleted)" after the name of a file that has been replaced.
    let agent = path(AGENT.program).into_os_string().into_encoded_bytes();
    std::env::current_exe().is_ok_and(|own| own.as_os_str().as_encoded_bytes().starts_with(&agent))
}

/// The units run a copy, so a run goes on if the operator's own file is moved or upgraded.
pub fn install_programs() -> io::Result<()> {
    let own = File::open("/proc/self/exe")?;
    let original = own.metadata()?;
    let version = |metadata: &fs::Metadata| (metadata.len(), metadata.modified().ok());
    let is_current =
        |unit: Unit| fs::metadata(path(unit.program)).is_ok_and(|copy| version(&copy) == version(&original));
    if is_current(SERVER) && is_current(AGENT) {
        return Ok(());
    }
    let mut draft = durable::draft_with_mode(&path(SERVER.program), "", 0o755)?;
    io::copy(&mut &own, draft.as_file_mut())?;
    draft.as_file().set_modified(original.modified()?)?;
    durable::put_in_place(draft, &path(SERVER.program))?;
    durable::found(fs::remove_file(path(AGENT.program)))?;
    fs::hard_link(path(SERVER.program), path(AGENT.program))
}

/// SELinux lets systemd execute nothing that has the label of /var/lib. If this fails, the start says why.
pub fn label_programs() {
    if Path::new("/sys/fs/selinux/enforce").exists() {
        drop(Command::new("chcon").arg("--type=bin_t").args([SERVER, AGENT].map(|unit| path(unit.program))).output());
    }
}

impl Unit {
    /// Returns once it is ready.
    pub fn start(&self, arguments: &[&str]) -> anyhow::Result<()> {
        let mut command = Command::new("systemd-run");
        command.args(["--quiet", "--collect", "--service-type=notify", "--unit", self.name]);
        let ended = command.arg(path(self.program)).args(arguments).output().context("cannot run systemd-run")?;
        succeeded(ended).with_context(|| format!("cannot start {0}; see `journalctl -u {0}`", self.name))
    }

    /// Runs its program to the end, outside of the unit.
    pub fn run(&self, arguments: &[&str], input: &str) -> anyhow::Result<()> {
        let mut command = Command::new(path(self.program));
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().with_context(|| format!("cannot run {}", path(self.program).display()))?;
        child.stdin.take().context("it has no input")?.write_all(input.as_bytes())?;
        succeeded(child.wait_with_output()?)
    }
}

pub fn are_running() -> anyhow::Result<bool> {
    Ok(systemctl("is-active")?.stdout == b"active\nactive\n")
}

pub fn stop() -> anyhow::Result<()> {
    // It fails for a unit that is not there, which is as good as stopped.
    systemctl("stop").map(drop)
}

fn systemctl(verb: &str) -> anyhow::Result<Output> {
    Command::new("systemctl").args([verb, AGENT.name, SERVER.name]).output().context("cannot run systemctl")
}

fn succeeded(ended: Output) -> anyhow::Result<()> {
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim().trim_start_matches("error: "));
    Ok(())
}
