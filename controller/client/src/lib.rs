//! What every client of the controller's API needs: the command line, and a controller that relays to the leader.

pub mod address;
pub mod config;
pub mod dial;
pub mod options;
pub mod shown;
