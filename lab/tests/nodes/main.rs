//! End-to-end tests. Each boots its own machines, with real systemd and the real binaries.

#![cfg(test)]

mod backups;
mod browser;
mod certificates;
mod checks;
mod confirming;
mod connections;
mod containers;
mod controllers;
mod disks;
mod drift;
mod events;
mod faults;
mod feeds;
mod files;
mod formats;
mod harness;
mod healing;
mod heat;
mod joining;
mod lab_itself;
mod library;
mod limits;
mod modules;
mod monitoring;
mod operating;
mod packaged;
mod packages;
mod planning;
mod rebooting;
mod removal;
mod rollback;
mod rollouts;
mod scaling;
mod scripts;
mod secrets;
mod services;
mod starting;
mod team;
mod templates;
mod text;
mod trust;
mod units;
mod web;
