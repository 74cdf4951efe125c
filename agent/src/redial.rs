//! How long to wait before dialling again.

use std::time::Duration;

use stoker_model::timeouts::REDIAL;

/// Doubles with each failure up to a cap. `chance`, from 0 to 1, spreads a fleet over the upper half of that, and
/// over the further time that the controller has asked for.
pub fn pause(failures: u32, spread: Duration, chance: f64) -> Duration {
    let half = REDIAL.delay(failures) / 2;
    half + (half + spread).mul_f64(chance)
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
            prop_assert!((REDIAL.initial / 2..=REDIAL.max).contains(&pause(failures, Duration::ZERO, chance)));
            prop_assert!(pause(failures, Duration::ZERO, chance) <= pause(failures + 1, Duration::ZERO, chance));
        }
    }

    #[test]
    fn ten_thousand_nodes_that_lose_the_controller_together_come_back_evenly() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut each_second = [0; 11];
        (0..10_000).for_each(|_| each_second[pause(0, Duration::from_secs(10), rng.f64()).as_secs() as usize] += 1);
        assert!(each_second.iter().all(|dialling| *dialling < 1100), "{each_second:?}");
    }
}
