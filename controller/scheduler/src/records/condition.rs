//! A member's health, and since when it has been so.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Healthy,
    Unhealthy,
    Offline,
}

impl Health {
    pub fn word(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "unhealthy",
            Self::Offline => "offline",
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Condition {
    pub health: Health,
    pub since: i64,
    /// Why it is unhealthy.
    pub trouble: String,
    /// Since when this controller has seen it healthy, or seen it not healthy, on the steady clock. It is not
    /// stored, so the time that the controller was down counts for nothing.
    #[serde(skip)]
    pub(crate) seen_since: Option<Duration>,
}
