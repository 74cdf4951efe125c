//! A member's health, and since when it has been so.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Health {
    Healthy,
    Unhealthy,
    Offline,
    /// An operator has taken the node out of service.
    Drained,
}

impl Health {
    pub fn is_failing(self) -> bool {
        matches!(self, Self::Unhealthy | Self::Offline)
    }
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub health: Health,
    pub since: i64,
    /// Why it is unhealthy.
    pub trouble: String,
    /// Since when this controller has seen it healthy, or seen it not healthy, on the steady clock. It is not
    /// stored, so the time that the controller was down counts for nothing.
    pub seen_since: Option<Duration>,
}
