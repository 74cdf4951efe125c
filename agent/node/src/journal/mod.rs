//! The durable record of attempts, shared by the agent and the `apply` process.
//!
//! An attempt is a folder. Its files appear in this order, and each says how far it got:
//!
//! | file | written by | means |
//! |---|---|---|
//! | `job` | agent | its unit may be started |
//! | `started` | either | it must never run again; whoever made this mark gives the result |
//! | `previous` | apply | with `confirm`, the job to go back to |
//! | `log` | apply | what it has printed so far |
//! | `settling` | apply | its checks have passed, and another attempt may begin |
//! | `reboot` | apply | it goes on after the next boot |
//! | `result` | either | it is over |
//!
//! `cancelled` tells `apply` why its unit is being stopped, and `waiting` tells the agent what holds `apply` up.
//! Once the controller has acknowledged the result, the folder goes and the result alone is kept, to answer a
//! repeated attempt. A result that a full disk will not take is kept in the same way under `/run`.

mod disk;
mod entry;
mod log;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use stoker_io::durable::found;
use stoker_model::protocol::AttemptId;

pub use self::disk::{Disk, Local};
pub use self::entry::{Ending, Entry, Reboot};
pub use self::log::{COMMAND_OUTPUT, Log, Lost};
use crate::state::StateDir;

/// How many acknowledged results are kept.
const SETTLED_KEPT: usize = 1000;

#[derive(Clone)]
pub struct Journal {
    disk: Arc<dyn Disk>,
    /// The state folder, and then its stand-in in memory.
    state_dirs: [StateDir; 2],
}

impl Journal {
    pub fn new(state: &StateDir) -> Self {
        Self::on(Arc::new(Local), [state.clone(), state.in_memory()])
    }

    pub fn on(disk: Arc<dyn Disk>, state_dirs: [StateDir; 2]) -> Self {
        Self { disk, state_dirs }
    }

    pub fn entry(&self, id: &AttemptId) -> Entry {
        Entry::new(self.disk.clone(), &self.state_dirs, id)
    }

    /// The attempts that have not been acknowledged.
    pub fn held(&self) -> io::Result<BTreeSet<AttemptId>> {
        let mut held = BTreeSet::new();
        for state_dir in &self.state_dirs {
            held.extend(self.list(state_dir.attempts())?.iter().flat_map(|name| name.parse()));
        }
        Ok(held)
    }

    /// Drops an acknowledged attempt's job and log, and the oldest results.
    pub fn settle(&self, id: &AttemptId) -> io::Result<()> {
        self.entry(id).settle()?;
        for state_dir in &self.state_dirs {
            let results = self.list(state_dir.settled())?;
            for name in &results[..results.len().saturating_sub(SETTLED_KEPT)] {
                self.disk.remove(&state_dir.settled().join(name))?;
            }
        }
        Ok(())
    }

    fn list(&self, folder: PathBuf) -> io::Result<Vec<String>> {
        Ok(found(self.disk.list(&folder))?.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests;
