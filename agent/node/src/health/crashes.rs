//! Tells a service that keeps crashing from one that has crashed once. Pure.
//!
//! A service in a crash loop is up most of the time. systemd counts its restarts and gives the time of the last, so the
//! time between crashes has to be remembered here.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A service that keeps crashing must stay up at least this long to be healthy again.
pub const RECOVERY: Duration = Duration::from_secs(30);
/// A crash after this long is no part of a loop.
const LONG_LIFE: Duration = Duration::from_secs(5 * 60);

/// By unit, the last restart that has been seen.
#[derive(Default)]
pub struct Crashes(HashMap<String, Restart>);

struct Restart {
    /// systemd's count.
    number: u32,
    seen_at: Instant,
    /// How long the service had been up then.
    up_for: Duration,
    must_stay_up: Duration,
}

impl Crashes {
    /// How much longer the unit must stay up to be healthy. It has been `up_for` since its restart of that `number`.
    pub fn time_to_recover(&mut self, unit: &str, number: u32, up_for: Duration, now: Instant) -> Duration {
        let must_stay_up = match self.0.get(unit) {
            Some(last) if last.number == number => last.must_stay_up,
            Some(last) if last.number < number => {
                let between_restarts =
                    (now - last.seen_at + last.up_for).saturating_sub(up_for) / (number - last.number);
                if between_restarts > LONG_LIFE { Duration::ZERO } else { RECOVERY.max(2 * between_restarts) }
            }
            _ if number > 1 => RECOVERY,
            _ => Duration::ZERO,
        };
        self.0.insert(unit.into(), Restart { number, seen_at: now, up_for, must_stay_up });
        must_stay_up.saturating_sub(up_for)
    }

    /// For a unit that somebody has started anew.
    pub fn forget(&mut self, unit: &str) {
        self.0.remove(unit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a service that crashes at these seconds is healthy, if it is probed every five.
    fn healthy_seconds(crashes: &[u64], until: u64) -> Vec<u64> {
        let start = Instant::now();
        let mut history = Crashes::default();
        let is_healthy = |second: &u64| {
            let past: Vec<_> = crashes.iter().filter(|crash| *crash <= second).collect();
            let Some(last) = past.last() else { return true };
            let now = start + Duration::from_secs(*second);
            history.time_to_recover("a", past.len() as u32, Duration::from_secs(second - *last), now).is_zero()
        };
        (0..=until).step_by(5).filter(is_healthy).collect()
    }

    #[test]
    fn a_service_that_keeps_crashing_is_never_healthy_after_its_second_crash() {
        for period in [1, 8, 45, 200] {
            let crashes: Vec<_> = (1..2000).map(|number| number * period).collect();
            assert!(healthy_seconds(&crashes, 1000).iter().all(|second| *second < 2 * period), "{period}");
        }
    }

    #[test]
    fn it_is_healthy_once_it_has_stayed_up() {
        assert_eq!(healthy_seconds(&[8, 16, 24], 60), [0, 5, 10, 15, 55, 60]);
    }

    #[test]
    fn crashes_that_are_far_apart_are_no_loop() {
        assert_eq!(healthy_seconds(&[8, 400, 800], 1000).len(), 201);
    }
}
