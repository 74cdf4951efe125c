//! What all runs know of each other's rollouts: which nodes they are making unavailable, and which wait for their turn.
//!
//! A task gets all the slots that it needs at once or none, so no two runs can deadlock over slots. A rollout that is
//! kept from a slot by another run joins a queue. Other runs then disrupt none of its nodes until it has had a slot, so no
//! run can starve it. A rollout that waits only for a node to recover leaves the queue, since another run may be the fix.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use stoker_model::names::{NodeName, RunId};

/// One step of one run.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct RolloutId {
    pub run: RunId,
    pub step: usize,
}

/// A moment among the ends of disruptions and attempts.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) struct Mark(u64);

#[derive(Default)]
pub(crate) struct Disruptions {
    /// Each with its title, as in a [`Waiter`]. A node without any has no entry.
    running: HashMap<NodeName, BTreeMap<RolloutId, String>>,
    last_ended: HashMap<NodeName, (Mark, RunId)>,
    /// For attempts of any kind.
    last_result: HashMap<NodeName, Mark>,
    /// It moves when a disruption or an attempt ends, and when a rollout leaves the queue.
    now: Mark,
    queue: Vec<Waiter>,
    /// These two are what the rest of the scheduler has yet to hear of.
    ended: BTreeSet<NodeName>,
    has_news: bool,
}

pub(crate) struct Waiter {
    pub id: RolloutId,
    pub is_urgent: bool,
    /// Such as "the step api of the stack shop".
    pub title: String,
    /// Those whose disruption could keep it from a slot.
    pub nodes: HashSet<NodeName>,
}

impl Disruptions {
    pub fn has(&self, node: &str) -> bool {
        self.running.contains_key(node)
    }

    pub fn mark(&self) -> Mark {
        self.now
    }

    /// Whether the node has been disrupted at any time since the mark.
    pub fn has_had(&self, node: &str, since: Mark) -> bool {
        self.has(node) || self.last_ended.get(node).is_some_and(|(ended, _)| *ended > since)
    }

    /// As [`Self::has_had`], by another run than this one.
    pub fn has_had_from_other(&self, node: &str, run: &RunId, since: Mark) -> bool {
        self.of_other_run(node, run).is_some()
            || self.last_ended.get(node).is_some_and(|(ended, other)| *ended > since && other != run)
    }

    /// The title of another run's step that is disrupting the node.
    pub fn of_other_run(&self, node: &str, run: &RunId) -> Option<&String> {
        self.running.get(node)?.iter().find(|(other, _)| other.run != *run).map(|(_, title)| title)
    }

    pub fn begin(&mut self, node: &NodeName, id: RolloutId, title: String) {
        self.running.entry(node.clone()).or_default().insert(id, title);
    }

    /// Does nothing if it had not begun.
    pub fn end(&mut self, node: &NodeName, id: &RolloutId) {
        let Some(running) = self.running.get_mut(node).filter(|running| running.contains_key(id)) else { return };
        running.remove(id);
        if running.is_empty() {
            self.running.remove(node);
        }
        self.move_on();
        self.has_news |= !self.queue.is_empty();
        self.last_ended.insert(node.clone(), (self.now, id.run.clone()));
        self.ended.insert(node.clone());
    }

    pub fn note_result(&mut self, node: &NodeName) {
        self.move_on();
        self.last_result.insert(node.clone(), self.now);
    }

    pub fn has_had_result(&self, node: &str, since: Mark) -> bool {
        self.last_result.get(node).is_some_and(|ended| *ended > since)
    }

    fn move_on(&mut self) {
        self.now.0 += 1;
    }

    pub fn forget_node(&mut self, node: &NodeName) {
        self.last_ended.remove(node);
        self.last_result.remove(node);
    }

    /// A rollout that is in the queue already keeps its place.
    pub fn wait(&mut self, waiter: Waiter) {
        match self.queue.iter_mut().find(|known| known.id == waiter.id) {
            Some(known) => *known = waiter,
            None => self.queue.insert(self.end_of_queue(waiter.is_urgent), waiter),
        }
    }

    fn end_of_queue(&self, is_urgent: bool) -> usize {
        self.queue.partition_point(|waiter| waiter.is_urgent || !is_urgent)
    }

    pub fn is_waiting(&self, id: &RolloutId) -> bool {
        self.queue.iter().any(|waiter| waiter.id == *id)
    }

    pub fn stop_waiting(&mut self, id: &RolloutId) {
        self.leave_queue(|waiter| waiter == id);
    }

    pub fn forget_waiting(&mut self, run: &RunId) {
        self.leave_queue(|waiter| waiter.run == *run);
    }

    fn leave_queue(&mut self, leaves: impl Fn(&RolloutId) -> bool) {
        if self.queue.extract_if(.., |waiter| leaves(&waiter.id)).count() > 0 {
            self.move_on();
            self.has_news |= !self.queue.is_empty();
        }
    }

    /// The rollout of another run that is ahead of this one in the queue, and needs the node to be left alone.
    pub fn ahead_of(&self, id: &RolloutId, is_urgent: bool, node: &str) -> Option<&Waiter> {
        let place =
            self.queue.iter().position(|waiter| waiter.id == *id).unwrap_or_else(|| self.end_of_queue(is_urgent));
        self.queue[..place].iter().find(|waiter| waiter.id.run != id.run && waiter.nodes.contains(node))
    }

    /// The nodes on which a disruption has ended since the last call.
    pub fn take_ended(&mut self) -> BTreeSet<NodeName> {
        std::mem::take(&mut self.ended)
    }

    /// Whether a rollout in the queue may be able to go on, since the last call.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }
}
