//! When a stack's automatic runs may start, and the one that is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use stoker_model::Backoff;
use stoker_model::names::NodeName;
use stoker_plan::RenderContext;

use crate::Now;
use crate::effects::Ticket;
use crate::records::{Cause, Membership, RunInputs};

/// Newcomers are gathered until none has come for this long.
const GATHERING_LULL: Duration = Duration::from_secs(2);
const MAX_GATHERING: Duration = Duration::from_secs(15);

/// The pause after an automatic run that has failed, or has only repeated an earlier one.
const REPEATS: Backoff = Backoff { initial: Duration::from_secs(5), max: Duration::from_secs(300) };

/// After this long without such a run, the pauses start over.
const FORGET_REPEATS_AFTER: Duration = Duration::from_secs(900);

/// How long a run that cannot be laid out, or the newcomer that was the cause, is left alone.
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

/// When a stack's automatic runs may start. Every time is on the steady clock, and none is stored.
#[derive(Default)]
pub(crate) struct Pacing {
    /// For every run: an operator is waiting for a turn.
    pub yields_until: Duration,
    /// For a run that only does again what an earlier one did.
    pub quiet_until: Duration,
    pub quiet_since: Duration,
    repeats: u32,
    /// When the first newcomer and the latest were seen, and how many there are.
    gathering: Option<(Duration, Duration, usize)>,
    /// While the one that cannot be laid out is looked for, so many newcomers are taken at once.
    pub admitted: Option<usize>,
    /// The newcomers with which a run could not be laid out, and until when each is left alone.
    pub unfit: BTreeMap<NodeName, Duration>,
    /// Those that have been unfit. A group that has only these still needs a spare, though they are tried again.
    pub doubtful: BTreeSet<NodeName>,
    /// By what the run was for.
    pub refused: BTreeMap<String, Duration>,
    last_refusal: String,
    /// No run of the stack has started since the last refusal.
    is_still_refused: bool,
    /// The run that starts once a worker has rehearsed it.
    pub rehearsing: Option<(Ticket, Arc<RenderContext>, RunProposal)>,
}

impl Pacing {
    pub fn awaited_ticket(&self) -> Option<&Ticket> {
        self.rehearsing.as_ref().map(|(ticket, ..)| ticket)
    }

    /// For when another run has started meanwhile.
    pub fn note_accepted_run(&mut self) {
        self.rehearsing = None;
        self.is_still_refused = false;
    }

    /// Why the automatic run that is due cannot start.
    pub fn standing_refusal(&self) -> Option<&str> {
        (self.is_still_refused && !self.refused.is_empty()).then_some(&self.last_refusal)
    }

    pub fn note_start(&mut self) {
        self.admitted = None;
        self.gathering = None;
    }

    /// For an automatic run that cannot be laid out. If it has several newcomers, one of them may be the cause, so the
    /// next try takes half. Otherwise the run is left alone for a while. Tells whether operators must hear the message.
    pub fn note_refusal(&mut self, what: String, newcomers: BTreeSet<NodeName>, message: &str, now: Now) -> bool {
        self.admitted = (newcomers.len() > 1).then_some(newcomers.len() / 2);
        if self.admitted.is_some() {
            return false;
        }
        let until = now.steady + AFTER_REFUSAL;
        self.doubtful.extend(newcomers.iter().cloned());
        self.unfit.extend(newcomers.into_iter().map(|node| (node, until)));
        self.refused.insert(what, until);
        self.is_still_refused = true;
        std::mem::replace(&mut self.last_refusal, message.into()) != message
    }

    /// For when the cause may have gone, as when a member has other labels.
    pub fn forget_refusals(&mut self) {
        self.unfit.clear();
        self.refused.clear();
    }

    /// What was refused a while ago is tried again.
    pub fn forget_old_refusals(&mut self, now: Now) {
        self.unfit.retain(|_, until| *until > now.steady);
        self.refused.retain(|_, until| *until > now.steady);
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
        if newcomers == 0 {
            self.gathering = None;
            return true;
        }
        let (first, latest, known) = self.gathering.unwrap_or((now, now, newcomers));
        let latest = if newcomers > known { now } else { latest };
        self.gathering = Some((first, latest, newcomers));
        now >= (latest + GATHERING_LULL).min(first + MAX_GATHERING)
    }
}

/// A run that is due.
#[derive(Clone)]
pub(crate) struct RunProposal {
    pub cause: Cause,
    pub what: String,
    pub membership: Membership,
    pub inputs: RunInputs,
}
