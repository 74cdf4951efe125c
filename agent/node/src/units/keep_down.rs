//! Keeps down a unit of a drained or replaced node, where disabling it is not enough.
//!
//! A socket starts its service whether or not that is enabled. A generator enables a unit at each boot, as Debian's does for
//! PostgreSQL. Such a unit gets a drop-in that fails every start. The drop-in also lists the sockets that were stopped.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use stoker_io::durable;

use super::control;
use super::observe::undeclared_sockets;
use crate::ledger::Ledger;
use crate::systemd::{Bus, UnitStatus};

const SOCKET_MARK: &str = "# Stopped with it: ";

fn drop_in(unit: &str) -> PathBuf {
    Path::new("/etc/systemd/system").join(format!("{unit}.d/stoker-keep-down.conf"))
}

/// Call it once the unit is disabled, and before it stops. A socket that a step declares is that step's to stop.
pub async fn keep_down(bus: &Bus, status: &UnitStatus, ledger: &Ledger) -> anyhow::Result<()> {
    let unit = &status.name;
    let mut sockets = stopped_sockets(unit)?.unwrap_or_default();
    sockets.extend(undeclared_sockets(status, ledger).cloned());
    sockets.sort();
    sockets.dedup();
    if sockets.is_empty() && !bus.call(|systemd| async move { systemd.is_enabled_at_runtime(unit).await }).await? {
        return Ok(());
    }
    let mut text = format!(
        "# Written by Stoker, since the node is drained or replaced. `controller node resume` or a deploy removes it.\n\
         [Unit]\nAssertPathExists=!{}\n",
        drop_in(unit).display().to_string().replace('%', "%%")
    );
    text.extend(sockets.iter().map(|socket| format!("{SOCKET_MARK}{socket}\n")));
    for path in [unit].into_iter().chain(&sockets).map(|name| drop_in(name)) {
        fs::create_dir_all(durable::parent(&path))?;
        durable::put_in_place(durable::draft_with_mode(&path, &text, 0o644)?, &path)?;
        durable::sync_parent(durable::parent(&path))?;
    }
    bus.daemon_reload().await?;
    for socket in &sockets {
        control::stop(bus, &bus.status(socket).await?).await?;
    }
    Ok(())
}

/// Takes [`keep_down`] back, if it has done anything. The unit itself is left to the caller.
pub async fn let_start(bus: &Bus, unit: &str) -> anyhow::Result<()> {
    let Some(sockets) = stopped_sockets(unit)? else { return Ok(()) };
    for path in sockets.iter().map(String::as_str).chain([unit]).map(drop_in) {
        durable::found(fs::remove_file(&path))?;
        // Unless it holds somebody else's too.
        drop(fs::remove_dir(durable::parent(&path)));
    }
    bus.daemon_reload().await?;
    for socket in &sockets {
        let status = bus.status(socket).await?;
        if status.loaded {
            control::restart(bus, &status, |_| true).await?;
        }
    }
    Ok(())
}

/// Gives `None` if the unit is not kept down.
fn stopped_sockets(unit: &str) -> io::Result<Option<Vec<String>>> {
    let text = durable::found(fs::read_to_string(drop_in(unit)))?;
    Ok(text.map(|text| text.lines().filter_map(|line| line.strip_prefix(SOCKET_MARK)).map(Into::into).collect()))
}
