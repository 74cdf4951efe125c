//! Stoker's agent: it does on one node what the controller decides.
//!
//! A task takes this way through the modules:
//!
//! 1. [`connection`] keeps the stream to the controller and receives the job.
//! 2. [`inspect`] compares it with the node and with the [`ledger`] of what steps have done here.
//! 3. If something must change, [`worker`] records the attempt in the [`journal`] and starts a
//!    transient unit.
//! 4. That unit runs [`apply`], which writes the log and the result into the journal.
//! 5. [`connection`] sends both until the controller acknowledges them.
//!
//! Afterwards `watch` reports on what the step left, and [`health`] answers for it during a rollout.

mod applied;
pub mod apply;
mod blobs;
mod cloud_init;
pub mod connection;
mod dial;
mod durable;
pub mod enrol;
mod facts;
mod files;
pub mod health;
mod identity;
pub mod inspect;
pub mod journal;
pub mod ledger;
mod needrestart;
mod packages;
mod probe;
mod proxy;
mod record;
pub mod redial;
mod service;
pub mod state;
pub mod status;
mod systemd;
pub mod upgrade;
mod watch;
pub mod worker;
