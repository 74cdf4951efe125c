//! When a node leaves a stream that works: for another controller, or to show a new certificate.

use std::time::Duration;

use stoker_model::protocol::Welcome;
use tokio::time::Instant;

pub struct Move {
    /// That of the stream's controller.
    address: String,
    /// The first of the addresses that the controller has given.
    preferred: Option<String>,
    /// The nodes move at random moments within this time.
    spread: Duration,
    has_new_certificate: bool,
    at: Option<Instant>,
}

impl Move {
    pub fn from(address: String) -> Self {
        Self { address, preferred: None, spread: Duration::ZERO, has_new_certificate: false, at: None }
    }

    pub fn welcomed(&mut self, welcome: &Welcome) {
        self.preferred = welcome.addresses.first().cloned();
        self.spread = welcome.spread;
    }

    /// Only a new first address counts, so that a node which cannot reach it does not try without end.
    pub fn addresses_changed(&mut self, given: &[String]) {
        if self.preferred.as_ref() != given.first() {
            self.preferred = given.first().cloned();
            let must_move = self.preferred.as_ref() != Some(&self.address) || self.has_new_certificate;
            self.at = must_move.then(|| self.some_time());
        }
    }

    pub fn certificate_changed(&mut self) {
        self.has_new_certificate = true;
        self.at = Some(self.some_time());
    }

    pub async fn due(&self) {
        match self.at {
            Some(at) => tokio::time::sleep_until(at).await,
            None => std::future::pending().await,
        }
    }

    fn some_time(&self) -> Instant {
        Instant::now() + self.spread.mul_f64(fastrand::f64())
    }
}
