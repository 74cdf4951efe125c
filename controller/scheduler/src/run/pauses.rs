//! Steps without nodes, in which only time passes. A restart of the controller begins one again.

use std::time::Duration;

use stoker_plan::Pause;

use super::Run;
use crate::World;
use crate::records::Verdict;

/// A pause that has begun.
pub(super) struct Passing {
    pause: Pause,
    length: Duration,
    /// On the steady clock.
    until: Duration,
}

impl Run {
    /// Ends the pauses that are over. Tells whether any has ended.
    pub(super) fn work_pauses(&mut self, world: &mut World) -> bool {
        let due: Vec<_> = self.pauses.keys().copied().collect();
        let mut ended = false;
        for step in due {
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
                    let id = self.layout.steps[step].id.clone();
                    if self.last_pause(step, world) != Some(&fingerprint) {
                        world.update_stack(self.record.subject.stack(), |stack| {
                            stack.record.reconcile.pauses.extend([(id, fingerprint)])
                        });
                    }
                    self.pauses.remove(&step);
                    self.close_one(step, world);
                    ended = true;
                }
                None => {}
            }
        }
        ended
    }

    fn last_pause<'a>(&self, step: usize, world: &'a World) -> Option<&'a String> {
        self.stack(world)?.record.reconcile.pauses.get(&self.layout.steps[step].id)
    }

    /// A pause that can begin as soon as it has been rendered.
    pub(super) fn due_pause(&self) -> Option<usize> {
        let mut waiting = self.pauses.iter().filter(|(_, passing)| passing.is_none()).map(|(step, _)| *step);
        waiting.find(|step| self.blocker(*step).is_none())
    }

    pub(super) fn begin_pause(&mut self, step: usize, mut pause: Pause, world: &mut World) {
        if !self.pauses.contains_key(&step) {
            return;
        }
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
