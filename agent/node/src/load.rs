//! Reads the ledger, whichever release wrote it.

use anyhow::Context;

use crate::ledger::Ledger;
use crate::ledger::storage::{self, KnownFiles, Stored};
use crate::migration;
use crate::state::StateDir;
use crate::systemd::Bus;

/// For a reader. An earlier format is converted in memory only: during `upgrade-agent`, the old program may still be
/// writing it.
pub fn ledger(state: &StateDir) -> anyhow::Result<Ledger> {
    ledger_again(state, &KnownFiles::default())
}

/// As [`ledger`], without reading the `known` files of an earlier reading.
pub fn ledger_again(state: &StateDir, known: &KnownFiles) -> anyhow::Result<Ledger> {
    let load = || match storage::read(state, known)? {
        Stored::Current(ledger) => Ok(*ledger),
        Stored::Format1(json) => migration::from_format_1(&json, state),
    };
    load().with_context(|| unreadable(state))
}

/// For an attempt, whose first save stores the ledger in the current format.
pub async fn ledger_to_change(state: &StateDir, bus: &Bus) -> anyhow::Result<Ledger> {
    match storage::read(state, &KnownFiles::default()).with_context(|| unreadable(state))? {
        Stored::Current(ledger) => Ok(*ledger),
        Stored::Format1(json) => {
            let mut ledger = migration::from_format_1(&json, state).with_context(|| unreadable(state))?;
            migration::complete_units(&mut ledger, bus).await?;
            Ok(ledger)
        }
    }
}

fn unreadable(state: &StateDir) -> String {
    format!("cannot read the node's ledger, {}", state.ledger_index().display())
}
