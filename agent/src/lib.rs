//! The agent's side of the connection to the controller. What it does to its machine is in [`stoker_node`].
//!
//! A task takes this way:
//!
//! 1. [`connection`] keeps the stream to the controller and receives the job.
//! 2. [`stoker_node::inspect`] compares the job with the node.
//! 3. If something must change, [`worker`] records the attempt in the journal and starts a transient unit.
//! 4. That unit runs [`stoker_node::apply`], which writes the log and the result into the journal.
//! 5. [`connection`] sends both until the controller acknowledges them.
//!
//! Afterwards `watch` reports on what the step left.

pub mod arguments;
pub mod connection;
pub mod dial;
pub mod enrol;
mod identity;
mod key;
pub mod program;
mod proxy_file;
pub mod redial;
mod service;
pub mod status;
pub mod upgrade;
mod watch;
pub mod worker;
