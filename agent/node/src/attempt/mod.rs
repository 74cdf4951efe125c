//! What an attempt works with in its own unit: its log, its time limit, and the processes that it starts.

pub mod check;
mod failure;
mod process;
mod scripts;
mod stop;
mod tail;
mod tree;

use std::collections::BTreeMap;

pub use self::failure::{Failure, ending};
pub use self::process::{Command, become_user};
pub use self::scripts::Scripts;
pub use self::stop::Stop;
pub use self::tail::Tail;
use crate::journal::{Entry, Log};
use crate::state::StateDir;

pub struct AttemptContext {
    pub entry: Entry,
    pub state: StateDir,
    pub scripts: Scripts,
    pub log: Log,
    pub stop: Stop,
    /// They are reported after a failure too, so that the controller can mask a secret one in the log.
    pub outputs: BTreeMap<String, String>,
}
