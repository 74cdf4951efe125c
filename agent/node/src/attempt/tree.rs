//! The processes below this one.
//!
//! `apply` is a subreaper, so whatever a script starts stays below it, through `setsid` and double forks.

use std::collections::BTreeMap;
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, getpid};

use crate::systemd::Exit;

pub fn adopt_orphans() -> nix::Result<()> {
    nix::sys::prctl::set_child_subreaper(true)
}

/// Collects the children that have ended, noting how `main` did. Tells whether any process is left.
pub fn reap(main: Pid, exit: &mut Option<Exit>) -> bool {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, status)) if pid == main => *exit = Some(Exit::Status(status)),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == main => *exit = Some(Exit::Signal(signal as i32)),
            Ok(WaitStatus::StillAlive) => return true,
            Err(nix::Error::ECHILD) => return false,
            _ => {}
        }
    }
}

/// Sends a signal to every process below this one, and gives their ids and names.
pub fn signal_all(signal: Signal) -> Vec<(Pid, String)> {
    let mut children: BTreeMap<Pid, Vec<(Pid, String)>> = BTreeMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        if let Some((pid, name, parent)) = parse_stat(&String::from_utf8_lossy(&stat)) {
            children.entry(parent).or_default().push((pid, name.into()));
        }
    }
    let mut below = Vec::new();
    let mut parents = vec![getpid()];
    while let Some(parent) = parents.pop() {
        let found = children.remove(&parent).unwrap_or_default();
        parents.extend(found.iter().map(|(pid, _)| *pid));
        below.extend(found);
    }
    below.retain(|(pid, _)| kill(*pid, signal).is_ok());
    below
}

/// Reads `PID (NAME) STATE PARENT …`, where the name may hold anything.
fn parse_stat(stat: &str) -> Option<(Pid, &str, Pid)> {
    let (pid, rest) = stat.split_once(" (")?;
    let (name, rest) = rest.rsplit_once(") ")?;
    Some((Pid::from_raw(pid.parse().ok()?), name, Pid::from_raw(rest.split(' ').nth(1)?.parse().ok()?)))
}
