//! How long to wait before trying something again.

use std::time::Duration;

/// A delay that doubles with each try, up to a limit.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    pub initial: Duration,
    pub max: Duration,
}

impl Backoff {
    /// The delay after `earlier_delays` others. The first is `initial`.
    pub fn delay(self, earlier_delays: u32) -> Duration {
        self.initial.saturating_mul(2_u32.saturating_pow(earlier_delays)).min(self.max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_limit_and_stays_there() {
        let backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(5) };
        let delays = [0, 1, 2, 3, 64, u32::MAX].map(|earlier| backoff.delay(earlier).as_secs());
        assert_eq!(delays, [1, 2, 4, 5, 5, 5]);
    }
}
