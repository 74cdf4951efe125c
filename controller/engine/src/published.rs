//! What the engine tells after each commit without being asked, so that reading it waits for no other commit.

use std::sync::Arc;

use tokio::sync::watch;

use super::state::State;
use super::team::Team;

#[derive(Clone, Default)]
pub struct PublishedState {
    team: watch::Sender<Arc<Team>>,
    last_event: watch::Sender<i64>,
    is_stalled: watch::Sender<bool>,
    changes: watch::Sender<()>,
}

impl PublishedState {
    pub(crate) fn publish(&self, state: &State) {
        let is_stalled = state.stalled.is_some();
        self.team.send_if_modified(|team| !Arc::ptr_eq(&std::mem::replace(team, state.team.clone()), team));
        self.last_event.send_if_modified(|last| std::mem::replace(last, state.events.last()) != *last);
        self.is_stalled.send_if_modified(|known| std::mem::replace(known, is_stalled) != is_stalled);
    }

    pub(crate) fn announce_change(&self) {
        self.changes.send_replace(());
    }

    pub fn team(&self) -> watch::Receiver<Arc<Team>> {
        self.team.subscribe()
    }

    /// The number of the latest event.
    pub fn last_event(&self) -> watch::Receiver<i64> {
        self.last_event.subscribe()
    }

    pub fn is_stalled(&self) -> watch::Receiver<bool> {
        self.is_stalled.subscribe()
    }

    /// Wakes when a run's state or logs may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }
}
