//! Whose turn it is to change the node. One attempt does at a time. Once it only settles, a job of the same stack may
//! begin beside it, if the controller says that the two do not interfere.

use std::sync::Arc;

use stoker_model::job::{self, Job};
use stoker_model::protocol::AttemptId;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Turns(Arc<watch::Sender<Queue>>);

/// Those that have their turn come first, and the others in the order in which they get it.
type Queue = Vec<Place>;

struct Place {
    id: AttemptId,
    stack: String,
    step: String,
    rules: job::Turn,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Waiting,
    Working,
    Settling,
}

/// An attempt's place in the queue, which it leaves when this is dropped.
pub struct Turn {
    turns: Turns,
    id: AttemptId,
}

impl Turns {
    /// An attempt that `has_begun`, under an earlier agent, has its turn at once.
    pub fn join(&self, id: &AttemptId, job: &Job, has_begun: bool) -> Turn {
        let state = if has_begun { State::Working } else { State::Waiting };
        let place = Place { id: id.clone(), stack: job.stack.clone(), step: job.step.clone(), rules: job.turn, state };
        let rank =
            |place: &Place| (place.state == State::Waiting, place.state == State::Waiting && !place.rules.is_urgent);
        self.change(|queue| queue.insert(queue.partition_point(|other| rank(other) <= rank(&place)), place));
        Turn { turns: self.clone(), id: id.clone() }
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        self.0.send_modify(|queue| {
            change(queue);
            let Some(next) = queue.iter().position(|place| place.state == State::Waiting) else { return };
            let (holders, waiting) = queue.split_at_mut(next);
            let next = &mut waiting[0];
            let makes_room = |holder: &Place| {
                holder.state == State::Settling && holder.stack == next.stack && next.rules.overlaps_settling
            };
            if holders.iter().all(makes_room) {
                next.state = State::Working;
            }
        });
    }
}

impl Turn {
    /// `waiting` is told what the node is busy with, whenever that changes.
    pub async fn wait(&self, waiting: impl Fn(&str)) {
        let mut queue = self.turns.0.subscribe();
        loop {
            let Some(reason) = self.obstacle(&queue.borrow_and_update()) else { return };
            waiting(&reason);
            // This turn holds the sender.
            drop(queue.changed().await);
        }
    }

    fn obstacle(&self, queue: &Queue) -> Option<String> {
        queue.iter().find(|place| place.id == self.id && place.state == State::Waiting)?;
        let Place { stack, step, .. } = queue.iter().rfind(|place| place.state != State::Waiting)?;
        Some(format!("the node is busy with the step {step} of the stack {stack}"))
    }

    pub fn begin_settling(&self) {
        let is_working = |place: &Place| place.id == self.id && place.state == State::Working;
        let position = self.turns.0.borrow().iter().position(is_working);
        if let Some(position) = position {
            self.turns.change(|queue| queue[position].state = State::Settling);
        }
    }

    /// Whether it has its turn, and no other attempt has.
    pub fn is_alone(&self) -> bool {
        self.turns.0.borrow().iter().all(|place| (place.id == self.id) == (place.state != State::Waiting))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.change(|queue| queue.retain(|place| place.id != self.id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn join(turns: &Turns, number: u32, stack: &str, turn: job::Turn) -> Turn {
        let id = AttemptId { run: [0; 6].into(), step: 0, number };
        turns.join(&id, &Job { stack: stack.into(), step: format!("s{number}"), turn, ..Job::default() }, false)
    }

    fn obstacle(turn: &Turn) -> Option<String> {
        turn.obstacle(&turn.turns.0.borrow())
    }

    #[test]
    fn an_urgent_job_goes_ahead_of_those_that_wait_and_not_of_the_one_that_runs() {
        let turns = Turns::default();
        let first = join(&turns, 1, "a", job::Turn::default());
        let second = join(&turns, 2, "b", job::Turn::default());
        let urgent = join(&turns, 3, "c", job::Turn { is_urgent: true, overlaps_settling: false });
        assert_eq!(obstacle(&urgent).unwrap(), "the node is busy with the step s1 of the stack a");
        drop(first);
        assert_eq!(obstacle(&urgent), None);
        assert_eq!(obstacle(&second).unwrap(), "the node is busy with the step s3 of the stack c");
    }

    #[test]
    fn only_a_job_of_the_same_stack_that_may_overlap_begins_beside_one_that_settles() {
        let overlaps = job::Turn { is_urgent: false, overlaps_settling: true };
        for (stack, turn, begins) in [("a", overlaps, true), ("b", overlaps, false), ("a", job::Turn::default(), false)]
        {
            let turns = Turns::default();
            let first = join(&turns, 1, "a", job::Turn::default());
            let second = join(&turns, 2, stack, turn);
            assert!(obstacle(&second).is_some());
            first.begin_settling();
            assert_eq!((obstacle(&second).is_none(), first.is_alone()), (begins, !begins));
        }
    }
}
