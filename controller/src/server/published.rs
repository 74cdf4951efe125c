//! What the engine tells after each commit without being asked, so that reading it waits for no other commit.

use std::sync::Arc;

use stoker_scheduler::Scheduler;
use stoker_scheduler::team::{Operator, Team};
use tokio::sync::watch;
use tonic::Status;

#[derive(Clone)]
pub struct PublishedState {
    pub team: watch::Sender<Arc<Team>>,
    pub last_event: watch::Sender<i64>,
    /// The store takes writes.
    pub storing: watch::Sender<bool>,
}

impl PublishedState {
    pub fn new() -> Self {
        Self { team: watch::Sender::default(), last_event: watch::Sender::new(0), storing: watch::Sender::new(true) }
    }

    pub fn publish(&self, scheduler: &Scheduler, storing: bool) {
        self.team.send_if_modified(|team| !Arc::ptr_eq(&std::mem::replace(team, scheduler.team().clone()), team));
        self.last_event.send_if_modified(|last| std::mem::replace(last, scheduler.last_event()) != *last);
        self.storing.send_if_modified(|known| std::mem::replace(known, storing) != storing);
    }

    pub fn recognise(&self, name: &str, id: &str) -> Result<Operator, Status> {
        self.team.borrow().recognise(name, id).cloned().map_err(|revoked| Status::unauthenticated(revoked.to_string()))
    }

    /// Is ready once the operator has been revoked.
    pub fn revocation(&self, operator: &Operator) -> impl Future<Output = Status> + use<> {
        let published = self.clone();
        let Operator { name, id, .. } = operator.clone();
        async move {
            let mut changes = published.team.subscribe();
            loop {
                match published.recognise(&name, &id) {
                    Ok(_) => drop(changes.changed().await),
                    Err(revoked) => return revoked,
                }
            }
        }
    }
}
