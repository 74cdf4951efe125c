//! A check: what must hold before a step counts as up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub struct Check {
    pub probe: Probe,
    pub timeout: Duration,
}

#[derive(Clone, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub enum Probe {
    /// `host:port`.
    Tcp(String),
    /// A URL that must answer with a status from 200 to 399.
    Http(String),
    /// A script that must exit with 0.
    Run(String),
    /// A kind that only a newer controller knows.
    Unknown,
}
