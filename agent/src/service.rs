//! The agent's own unit, as its commands switch it on and off.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};
use stoker_node::state::StateDir;

/// Whether systemd is there, with a unit that runs an agent on this folder.
pub fn serves(state: &StateDir) -> bool {
    state.is_default() && Path::new("/run/systemd/system").exists() && systemctl(&["cat"]).is_ok()
}

pub fn start() -> anyhow::Result<()> {
    systemctl(&["enable", "--now"])
}

pub fn restart() -> anyhow::Result<()> {
    systemctl(&["restart"])
}

pub fn stop() -> anyhow::Result<()> {
    systemctl(&["disable", "--now"])
}

fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let ended = Command::new("systemctl")
        .args(arguments)
        .arg(stoker_node::AGENT_UNIT)
        .output()
        .context("cannot run systemctl")?;
    ensure!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr).trim());
    Ok(())
}
