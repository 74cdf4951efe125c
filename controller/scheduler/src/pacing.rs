//! When a stack's automatic runs may start, and the one that is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::Backoff;
use stoker_model::names::NodeName;
use stoker_plan::RenderContext;

use super::Now;
use super::records::{Cause, Membership, RunInputs};
use super::ticket::Ticket;

/// Newcomers are gathered until none has come for this long.
const GATHERING_LULL: Duration = Duration::from_secs(2);
const MAX_GATHERING: Duration = Duration::from_secs(15);

/// The pause after an automatic run that has failed, or has only repeated an earlier one.
const REPEATS: Backoff = Backoff { initial: Duration::from_secs(5), max: Duration::from_secs(300) };

/// After this long without such a run, the pauses start over.
const FORGET_REPEATS_AFTER: Duration = Duration::from_secs(900);

/// When a stack's automatic runs may start. Every time is on the steady clock, and none is stored.
#[derive(Default)]
pub(super) struct Pacing {
    /// For every run: an operator is waiting for a turn.
    pub yields_until: Duration,
    /// For a run that only does again what an earlier one did.
    pub quiet_until: Duration,
    pub quiet_since: Duration,
    repeats: u32,
    /// When the first newcomer and the latest were seen, and how many there are.
    pub gathering: Option<(Duration, Duration, usize)>,
    /// While the one that cannot be laid out is looked for, so many newcomers are taken at once.
    pub admitted: Option<usize>,
    pub unfit: BTreeMap<NodeName, Duration>,
    /// Those that have been unfit. A group that has only these still needs a spare, though they are tried again.
    pub doubtful: BTreeSet<NodeName>,
    /// By what the run was for.
    pub refused: BTreeMap<String, Duration>,
    pub last_refusal: String,
    /// The run that starts once a worker has rehearsed it.
    pub rehearsing: Option<(Ticket, Arc<RenderContext>, RunProposal)>,
}

impl Pacing {
    pub fn awaited_ticket(&self) -> Option<&Ticket> {
        self.rehearsing.as_ref().map(|(ticket, ..)| ticket)
    }

    /// For when another run has started meanwhile.
    pub fn forget_rehearsal(&mut self) {
        self.rehearsing = None;
    }

    /// So that something that keeps failing, or keeps undoing a repair, is not fought without rest.
    pub fn back_off(&mut self, now: Now) {
        if now.steady > self.quiet_until + FORGET_REPEATS_AFTER {
            self.repeats = 0;
        }
        self.quiet_since = now.steady;
        self.quiet_until = now.steady + REPEATS.delay(self.repeats);
        self.repeats += 1;
    }

    pub fn has_gathered(&mut self, newcomers: usize, now: Duration) -> bool {
        let (first, latest, known) = self.gathering.filter(|_| newcomers > 0).unwrap_or((now, now, newcomers));
        let latest = if newcomers > known { now } else { latest };
        self.gathering = (newcomers > 0).then_some((first, latest, newcomers));
        newcomers == 0 || now >= (latest + GATHERING_LULL).min(first + MAX_GATHERING)
    }
}

/// A run that is due.
#[derive(Clone)]
pub(super) struct RunProposal {
    pub cause: Cause,
    pub what: String,
    pub membership: Membership,
    pub inputs: RunInputs,
}
