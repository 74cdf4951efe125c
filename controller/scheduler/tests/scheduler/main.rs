//! The scheduler through its commands: on a bench with model nodes, and in a simulation with the real agent.

#![cfg(test)]

mod ahead;
mod bench;
mod budgets;
mod changes;
mod commands;
mod coverage;
mod facts;
mod feeds;
mod golden;
mod groups;
mod guard;
mod healing;
mod jobs;
mod large_rollouts;
mod maintenance;
mod model;
mod once_per;
mod promotion;
mod random;
mod rendering;
mod rollouts;
mod runs;
mod scaling;
mod settling;
mod sharing;
mod simulation;
mod traffic;
mod turnover;
mod verification;
