//! Decides, at each point where something is stored or sent, whether there is a crash.

use std::sync::Mutex;

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Blow {
    /// The process ends.
    Kill,
    /// Every process of the machine ends, and what was not synced is lost.
    PowerCut,
}

#[derive(Clone, Copy, Debug)]
pub enum Crashes {
    Never,
    /// At one point in so many, by chance.
    Random(u32),
    /// At the point of that number, and no other.
    At(usize, Blow),
}

pub struct Fate(Mutex<State>);

struct State {
    crashes: Crashes,
    rng: Rng,
    points: usize,
    blows: usize,
}

impl Fate {
    pub fn new(crashes: Crashes, rng: Rng) -> Self {
        Self(Mutex::new(State { crashes, rng, points: 0, blows: 0 }))
    }

    pub fn point(&self) -> Option<Blow> {
        let state = &mut *self.0.lock().unwrap();
        let blow = match state.crashes {
            Crashes::Random(odds) if state.rng.u32(..odds) == 0 => state.rng.choice([Blow::Kill, Blow::PowerCut]),
            Crashes::At(point, blow) if point == state.points => Some(blow),
            _ => None,
        };
        state.points += usize::from(!matches!(state.crashes, Crashes::Never));
        state.blows += usize::from(blow.is_some());
        blow
    }

    /// Whether the answer to a call is lost, though the call has had its effect.
    pub fn loses_answer(&self) -> bool {
        let state = &mut *self.0.lock().unwrap();
        matches!(state.crashes, Crashes::Random(_)) && state.rng.u8(..40) == 0
    }

    pub fn relent(&self) {
        self.0.lock().unwrap().crashes = Crashes::Never;
    }

    /// How many points there have been at which a crash could come, and how many crashes.
    pub fn counts(&self) -> (usize, usize) {
        let state = self.0.lock().unwrap();
        (state.points, state.blows)
    }
}
