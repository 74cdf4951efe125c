//! How long to wait before dialling again.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(5);

/// Doubles with each failure up to a cap. `chance`, from 0 to 1, spreads a fleet over the upper half of that.
pub fn pause(failures: u32, chance: f64) -> Duration {
    FIRST.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST).mul_f64(0.5 + chance / 2.0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pauses_grow_and_stay_within_bounds(failures in prop_oneof![0..10_u32, 0..u32::MAX], chance in 0.0..1.0) {
            prop_assert!((FIRST / 2..=LONGEST).contains(&pause(failures, chance)));
            prop_assert!(pause(failures, chance) <= pause(failures + 1, chance));
        }
    }
}
