//! End-to-end tests. Each boots its own machines, with real systemd and the real binaries.

#![cfg(test)]

mod confirming;
mod containers;
mod drift;
mod faults;
mod files;
mod harness;
mod joining;
mod lab_itself;
mod library;
mod modules;
mod operating;
mod packaged;
mod packages;
mod planning;
mod removal;
mod rollback;
mod rollouts;
mod scripts;
mod secrets;
mod services;
mod text;
mod trust;
