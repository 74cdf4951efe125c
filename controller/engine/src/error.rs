//! Why the engine has not done what it was asked.

use std::sync::Arc;

use stoker_scheduler::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The store takes no writes, and nothing has changed.
    #[error("{0:#}")]
    NotStored(Arc<anyhow::Error>),
    /// A commit to a shared database has failed, and may have been stored all the same. The caller should ask again.
    #[error("{0}")]
    MayBeStored(String),
    #[error("this controller is no longer the leader")]
    Stopped,
}
