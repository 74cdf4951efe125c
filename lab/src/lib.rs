//! Throwaway nodes for the demo and the end-to-end tests.
//!
//! Each machine is Debian with systemd as PID 1, under systemd-nspawn, on its own overlay of one cached
//! image. A few tests have virtual machines instead. A lab's machines share a bridge that has no uplink.

pub mod chaos;
pub mod cluster;
pub mod command;
pub mod conda;
pub mod database;
pub mod fixture;
pub mod host;
pub mod image;
pub mod machine;
mod notices;
pub mod package;
pub mod relay;
pub mod site;
pub mod trial;
pub mod virtual_image;
