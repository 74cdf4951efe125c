//! Steps without nodes, in which only time passes. A restart of the controller begins one again.

use std::time::Duration;

use super::World;
use super::records::Verdict;
use super::run::Run;
use crate::plan::Pause;

/// A pause that has begun.
pub(super) struct Passing {
    pause: Pause,
    length: Duration,
    /// On the steady clock.
    until: Duration,
}

impl Run {
    /// Begins and ends the pauses that are due. Tells whether any has ended.
    pub(super) fn work_pauses(&mut self, world: &mut World) -> bool {
        let (due, mut ended): (Vec<_>, _) = (self.pauses.keys().copied().collect(), false);
        for step in due {
            if matches!(self.pauses.get(&step), Some(None)) && self.blocker(step).is_none() {
                self.begin_pause(step, world);
            }
            let passing = self
                .pauses
                .get_mut(&step)
                .and_then(|passing| passing.take_if(|passing| passing.until <= world.now.steady));
            match passing.map(|passing| passing.pause) {
                Some(Pause { fails: true, .. }) => self.halt(
                    Verdict::Failed,
                    format!("the step {} failed, as it was told to", self.record.steps[step]),
                    world,
                ),
                Some(Pause { fingerprint, .. }) => {
                    let id = self.layout.stages[step].id.clone();
                    if self.last_pause(step, world) != Some(&fingerprint) {
                        world.update_stack(self.record.subject.stack(), |stack| {
                            stack.record.standing.pauses.extend([(id, fingerprint)])
                        });
                    }
                    self.pauses.remove(&step);
                    self.close_one(step);
                    ended = true;
                }
                None => {}
            }
        }
        ended
    }

    fn last_pause<'a>(&self, step: usize, world: &'a World) -> Option<&'a String> {
        self.stack(world)?.record.standing.pauses.get(&self.layout.stages[step].id)
    }

    fn begin_pause(&mut self, step: usize, world: &mut World) {
        let mut pause = match self.layout.pause(step) {
            Ok(pause) => pause,
            Err(problem) => return self.halt(Verdict::Failed, problem.to_string(), world),
        };
        let last = self.last_pause(step, world);
        pause.fails &= last != Some(&pause.fingerprint);
        let length =
            last.map_or(pause.first, |last| if *last == pause.fingerprint { Duration::ZERO } else { pause.again });
        self.pauses.insert(step, Some(Passing { pause, length, until: world.now.steady.saturating_add(length) }));
    }

    /// A line for each pause that has begun.
    pub(super) fn passing(&self) -> impl Iterator<Item = String> {
        self.pauses.iter().filter_map(|(step, passing)| {
            let length = passing.as_ref()?.length;
            let length =
                if length == Duration::MAX { "ever".into() } else { humantime::format_duration(length).to_string() };
            Some(format!("the step {} pauses for {length}", self.record.steps[*step]))
        })
    }
}
