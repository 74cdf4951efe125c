//! Tells whether a step is up on this node: its [`services`], and then its checks.

mod check;
mod crashes;
mod monitor;
mod running_checks;
mod services;
mod trouble;

pub use self::monitor::Monitor;
