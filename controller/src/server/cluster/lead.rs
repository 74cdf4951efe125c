//! Seeking the lease, keeping it, and driving while it lasts.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout_at};
use tonic::Status;

use super::{Roster, Term};
use crate::server::{Api, describe};
use crate::store::{self, Candidate, LEASE, Roll, Trouble};

/// How often a controller calls in at the database, and how often while that fails or no controller drives.
const CALLS: (Duration, Duration) = (Duration::from_secs(2), Duration::from_millis(250));

/// A controller stops driving this long before its lease ends, in case its clock is slower than the database's.
const MARGIN: Duration = Duration::from_secs(1);

/// An agent takes this long to give up a controller that has fallen silent.
const SILENT_CONTROLLER: Duration = Duration::from_secs(20);

impl Api {
    /// Ends only with a fault that waiting will not mend.
    pub(in crate::server) async fn take_part(self, candidate: Option<Candidate>) -> anyhow::Result<()> {
        let Some(candidate) = candidate else {
            self.post.hold(Some(Term { number: 0, until: None }));
            return self.drive(0, Duration::ZERO).await;
        };
        tokio::spawn(self.clone().follow());
        // A task of its own, so that no long turn of the scheduler holds a renewal up.
        let calling = tokio::spawn(self.clone().keep_calling(candidate));
        tokio::select! {
            called = calling => called?,
            driven = self.drive_each_term() => driven,
        }
    }

    async fn keep_calling(self, mut candidate: Candidate) -> anyhow::Result<()> {
        loop {
            let (held, until) = (self.post.term(), Instant::now() + LEASE - MARGIN);
            let deadline = held.and_then(|term| term.until).unwrap_or(until);
            let called = timeout_at(deadline.into(), candidate.call_in(held.map(|term| term.number))).await;
            let pause =
                match called.unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer").context(Trouble::Away))) {
                    Ok(roll) => self.take_roll(roll, held, until),
                    Err(error) if matches!(Trouble::of(&error), Some(Trouble::Newer | Trouble::Damaged)) => {
                        return Err(error);
                    }
                    Err(error) => {
                        let message = format!("{}: {}", Trouble::Away, store::cause(&error));
                        if self.post.set_away(Some(Status::unavailable(&message))) {
                            tracing::warn!("{message}");
                        }
                        self.post.hold(None);
                        CALLS.1
                    }
                };
            // A term that ends between calls is sought again soon, but not in a tight loop.
            match self.post.term() {
                Some(term) if tokio::time::timeout(pause, self.post.ended(term.number)).await.is_ok() => {
                    self.post.resign(term.number);
                    sleep(CALLS.1).await
                }
                Some(_) => {}
                None => sleep(pause).await,
            }
        }
    }

    /// Gives the pause until the next call.
    fn take_roll(
        &self,
        Roll { term, is_own, left, controllers, admin_id }: Roll,
        held: Option<Term>,
        until: Instant,
    ) -> Duration {
        self.roster.send_if_modified(|roster| {
            let new = Roster { own: roster.own.clone(), controllers, term, admin_id: Some(admin_id) };
            std::mem::replace(roster, new) != *roster
        });
        match (is_own.then_some(Term { number: term, until: Some(until) }), held) {
            (Some(renewed), Some(_)) => self.post.extend(renewed),
            (taken, _) => self.post.hold(taken),
        }
        if self.post.set_away(None) {
            tracing::info!("the database is back");
        }
        left.clamp(CALLS.1, CALLS.0)
    }

    async fn drive_each_term(&self) -> anyhow::Result<()> {
        loop {
            let term = self.post.await_term().await;
            tracing::info!(term, "this controller drives");
            tokio::select! {
                biased;
                _ = self.post.ended(term) => {}
                Err(error) = self.drive(term, SILENT_CONTROLLER) => match Trouble::of(&error) {
                    Some(Trouble::Damaged) => return Err(error),
                    _ => tracing::warn!("{}", describe(&error)),
                },
            }
            self.post.resign(term);
            tracing::info!(term, "this controller no longer drives");
        }
    }

    /// Feeds, webhooks and upkeep belong to the term, so they act once for the cluster.
    async fn drive(&self, term: i64, grace: Duration) -> anyhow::Result<()> {
        let mut engine = tokio::task::JoinSet::new();
        let (driver, ended) =
            (self.engine.start(self.store.clone(), self.tally.clone(), grace).await?, self.post.ended(term));
        engine.spawn(async move {
            tokio::select! {
                biased;
                _ = ended => Err(Trouble::Deposed.into()),
                driven = driver => driven,
            }
        });
        self.spawn_in_term(self.clone().keep_up());
        self.log_events();
        self.resume_feeds().await?;
        self.resume_webhooks().await?;
        self.post.open(term);
        engine.join_next().await.transpose()?.unwrap_or(Ok(()))
    }

    /// The task ends with the present term.
    pub(in crate::server) fn spawn_in_term(&self, task: impl Future + Send + 'static) {
        let Some(ended) = self.post.term().map(|term| self.post.ended(term.number)) else { return };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = ended => {}
                _ = task => {}
            }
        });
    }
}
