//! Why a step is not healthy.

use std::time::Duration;

use stoker_model::protocol::Health;

#[derive(Clone, Debug)]
pub struct Trouble {
    pub reason: String,
    /// As in [`Health::Unhealthy`].
    pub grace: Duration,
}

impl Trouble {
    /// For what does not pass by itself.
    pub fn lasting(reason: String) -> Self {
        Self { reason, grace: Duration::ZERO }
    }
}

/// The step's health cannot be told, as while systemd is being upgraded.
impl From<anyhow::Error> for Trouble {
    fn from(error: anyhow::Error) -> Self {
        Self { reason: format!("{error:#}"), grace: Duration::from_secs(30) }
    }
}

impl From<Trouble> for Health {
    fn from(Trouble { reason, grace }: Trouble) -> Self {
        Self::Unhealthy { reason, grace }
    }
}
