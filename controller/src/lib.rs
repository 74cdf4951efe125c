//! Stoker's controller: the [`server`] with its API, and the [`cli`] that is a client of that API.
//!
//! `CONTRIBUTING.md` has the map of the crates that it is built on.

pub mod cli;
mod config;
mod dial;
pub mod server;
mod shown;
