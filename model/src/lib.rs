//! What the controller and the agent both build on. It knows neither the network nor a database.

mod backoff;
pub mod bundle;
pub mod digest;
pub mod facts;
pub mod folders;
pub mod job;
pub mod names;
pub mod problem;
pub mod protocol;
pub mod script_changes;
pub mod step;
pub mod timeouts;
pub mod transfer;

use std::time::{SystemTime, UNIX_EPOCH};

pub use self::backoff::Backoff;

/// Milliseconds since the Unix epoch.
pub fn wall_clock() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}

#[derive(Debug, thiserror::Error)]
#[error("the system gives no random numbers")]
pub struct NoRandomness;

/// Bytes that are fit for a key.
pub fn random<const N: usize>() -> Result<[u8; N], NoRandomness> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| NoRandomness)?;
    Ok(bytes)
}
