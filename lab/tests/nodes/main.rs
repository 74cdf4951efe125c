//! End-to-end tests. Each boots its own machines, with real systemd and the real binaries.

#![cfg(test)]

mod faults;
mod files;
mod harness;
mod lab_itself;
mod operating;
mod scripts;
mod services;
mod text;
mod trust;
