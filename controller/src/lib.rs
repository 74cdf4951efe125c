//! Stoker's controller: it decides, and never touches a node itself.
//!
//! A deployment takes this way through the modules, and imports point back along it:
//!
//! 1. [`stack`] reads a stack file into a [`plan`], inside a [`worker`] process.
//! 2. [`scheduler`] turns the plan and what agents say into records and messages, with no I/O.
//! 3. [`store`] keeps the records.
//! 4. [`server`] stores, then sends, and serves the API.
//! 5. [`cli`] is a client of that API.

pub mod cli;
mod config;
mod dial;
mod digest;
pub mod feed;
pub mod front;
mod heat;
pub mod input;
mod limits;
pub mod names;
pub mod plan;
pub mod problem;
pub mod redaction;
pub mod scheduler;
pub mod server;
mod shown;
pub mod stack;
pub mod store;
pub mod worker;
mod yaml;
