//! Keeps packages from starting the services that a stack declares, before their configuration is written.
//!
//! A unit that is down gets a drop-in under `/run`, whose condition makes systemd skip any start. On Debian a
//! `policy-rc.d` also turns packages' scripts away, so a running service is not stopped for a restart. A package
//! that stops a running service may start it again, since it would otherwise be down on all nodes at once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use stoker_io::durable::{self, found};

use crate::ledger::Ledger;
use crate::packages::Manager;
use crate::state::StateDir;
use crate::systemd::UnitStatus;

const RUNTIME_UNITS: &str = "/run/systemd/system";
const DROP_IN: &str = "stoker-hold.conf";

const POLICY: &str = "/usr/sbin/policy-rc.d";
const EARLIER_POLICY: &str = "/usr/sbin/policy-rc.d.before-stoker";
const OUR_POLICY: &str = include_str!("policy-rc.d.sh");

/// Holds the units until [`end`], and gives the variables for the package manager. Each unit is given by its
/// declared name. The drop-ins have no effect once `scratch` is gone, as after a crash.
pub fn begin(units: &[(String, UnitStatus)], scratch: &Path, state: &StateDir) -> io::Result<BTreeMap<String, String>> {
    // While this file is there, something may have to be cleaned up.
    durable::write(&state.denied_restarts(), io::empty())?;
    let mut down = Vec::new();
    let mut running = Vec::new();
    for (unit, status) in units {
        for name in [unit, &status.name] {
            // invoke-rc.d asks by the bare name. deb-systemd-invoke asks by the whole one, and then starts none of a
            // package's units, so it is turned away only where the drop-in cannot serve.
            let bare = name.strip_suffix(".service");
            if status.running() {
                running.extend(bare.into_iter().chain([name.as_str()]));
            } else {
                down.extend(bare);
                skip_starts(name, scratch)?;
            }
        }
    }
    if Manager::of_this_node() == Some(Manager::Apt) {
        install_policy()?;
    }
    let denied = state.denied_restarts().display().to_string();
    let variables = [
        ("STOKER_HELD_DOWN", down.join(" ")),
        ("STOKER_HELD_RUNNING", running.join(" ")),
        ("STOKER_DENIED_RESTARTS", denied),
    ];
    Ok(variables.map(|(name, value)| (name.into(), value)).into())
}

fn skip_starts(unit: &str, scratch: &Path) -> io::Result<()> {
    let folder = Path::new(RUNTIME_UNITS).join(format!("{unit}.d"));
    fs::create_dir_all(&folder)?;
    fs::write(folder.join(DROP_IN), format!("[Unit]\nConditionPathExists=!{}\n", scratch.display()))
}

fn install_policy() -> io::Result<()> {
    let draft = durable::draft_with_mode(POLICY.as_ref(), OUR_POLICY, 0o755)?;
    // A second name and not a rename, so that the node is never without its own policy.
    found(fs::remove_file(EARLIER_POLICY))?;
    found(fs::hard_link(POLICY, EARLIER_POLICY))?;
    durable::put_in_place(draft, POLICY.as_ref())
}

/// Ends a hold, which may be one that a crash has left. The restarts that it turned away are then owed.
pub fn end(ledger: &mut Ledger, state: &StateDir) -> anyhow::Result<()> {
    let Some(denied) = found(File::open(state.denied_restarts()))? else { return Ok(()) };
    let owed = io::read_to_string(denied)?;
    ledger.node.restarts_owed.extend(owed.lines().map(Into::into));
    for drop_in in drop_ins()? {
        fs::remove_file(&drop_in)?;
        // Unless it holds somebody else's too.
        drop(fs::remove_dir(durable::parent(&drop_in)));
        ledger.node.reload_owed = true;
    }
    remove_policy()?;
    ledger.save(state)?;
    Ok(fs::remove_file(state.denied_restarts())?)
}

fn drop_ins() -> io::Result<Vec<PathBuf>> {
    let folders = fs::read_dir(RUNTIME_UNITS)?.flatten();
    Ok(folders.map(|folder| folder.path().join(DROP_IN)).filter(|drop_in| drop_in.exists()).collect())
}

/// A package may have brought a policy of its own meanwhile, which stays.
fn remove_policy() -> io::Result<()> {
    let is_ours =
        durable::read(POLICY.as_ref())?.is_some_and(|text| String::from_utf8_lossy(&text).contains("STOKER_HELD"));
    if is_ours && found(fs::rename(EARLIER_POLICY, POLICY))?.is_none() {
        fs::remove_file(POLICY)?;
    }
    found(fs::remove_file(EARLIER_POLICY))?;
    durable::sync_parent(POLICY.as_ref())
}
