//! The rounds of probes that a run has out, and who gets the answers.

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_model::protocol::{Health, ProbeId};

use super::Run;
use crate::probes::{Question, Round};
use crate::{Now, World};

pub(super) enum Purpose {
    /// Slots for the held tasks of this step.
    Gate(usize),
    /// Which other stacks' steps are healthy on this node, before the run changes it.
    Neighbours(NodeName),
    Verification,
}

pub(super) struct Rounds {
    /// By number.
    open: BTreeMap<u32, (Purpose, Round)>,
    /// The numbers of those that await no more answers.
    complete: Vec<u32>,
    last_number: u32,
}

impl Rounds {
    pub fn new(now: Now) -> Self {
        // A stream can outlive a scheduler, and an answer to the last one must not pass for an answer to this one.
        Self { open: BTreeMap::new(), complete: Vec::new(), last_number: now.wall as u32 }
    }

    /// For a round, or for another request whose answer must be told from an earlier one's.
    pub fn next_number(&mut self) -> u32 {
        self.last_number = self.last_number.wrapping_add(1);
        self.last_number
    }

    pub fn has_complete(&self) -> bool {
        !self.complete.is_empty()
    }

    /// Does nothing to a round that has ended.
    fn update(&mut self, number: u32, update: impl FnOnce(&mut Round)) {
        if let Some((_, round)) = self.open.get_mut(&number) {
            update(round);
            self.complete.extend(round.is_complete().then_some(number));
        }
    }

    pub fn give_up_on_silent_nodes(&mut self, world: &World) {
        for number in Vec::from_iter(self.open.keys().copied()) {
            self.update(number, |round| round.give_up_on_silent_nodes(world));
        }
    }

    pub fn outdate(&mut self, number: u32, node: &NodeName) {
        self.update(number, |round| round.outdate(node));
    }

    pub fn ask_again(&self, node: &NodeName, world: &mut World) {
        self.open.values().for_each(|(_, round)| round.ask_again(node, world));
    }
}

impl Run {
    /// Gives the round's number. `check_limit` is as for [`Round::begin`].
    pub(super) fn begin_round(
        &mut self,
        purpose: Purpose,
        questions: Vec<Question>,
        check_limit: Duration,
        world: &mut World,
    ) -> u32 {
        let number = self.rounds.next_number();
        let round = Round::begin(self.record.id.clone(), number, questions, check_limit, world);
        self.rounds.complete.extend(round.is_complete().then_some(number));
        self.rounds.open.insert(number, (purpose, round));
        number
    }

    pub(crate) fn health_reported(&mut self, node: &NodeName, id: &ProbeId, health: Health) {
        self.rounds.update(id.round, |round| round.take_answer(node, id, health));
    }

    /// Tells whether there were any.
    pub(super) fn end_complete_rounds(&mut self, world: &mut World) -> bool {
        let complete = std::mem::take(&mut self.rounds.complete);
        for number in &complete {
            let Some((purpose, round)) = self.rounds.open.remove(number) else { continue };
            let answers = round.into_answers(world);
            match purpose {
                _ if self.record.verdict.is_some() => {}
                Purpose::Gate(step) => self.end_gate_round(step, answers, world),
                Purpose::Neighbours(node) => self.end_neighbours_round(&node, &answers, world),
                Purpose::Verification => self.end_verification_round(&answers, world),
            }
        }
        !complete.is_empty()
    }
}
