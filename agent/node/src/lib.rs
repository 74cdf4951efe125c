//! What the agent does to its own machine. Nothing here talks to the controller.
//!
//! A step is a list of `resources`. [`inspect`] compares them with the node and with the [`ledger`], and changes
//! nothing. [`apply`] makes the same comparison in an attempt's own unit, carries it out, and writes the log and the
//! result into the [`journal`]. Afterwards [`health`] answers for the step.
//!
//! The resources are built on `files`, `archives`, `accounts`, `packages`, `units` and [`systemd`], and on the processes of an `attempt`.

mod accounts;
mod applied;
pub mod apply;
mod archives;
mod attempt;
pub mod blobs;
pub mod cloud_init;
mod download;
pub mod facts;
pub mod files;
pub mod health;
pub mod inspect;
pub mod journal;
pub mod ledger;
pub mod load;
mod migration;
pub mod needrestart;
pub mod packages;
mod probe;
mod proxy;
mod record;
mod resources;
mod stamp;
pub mod standalone;
pub mod state;
pub mod systemd;
mod units;

/// The unit that runs the agent.
pub const AGENT_UNIT: &str = "stoker-agent.service";
