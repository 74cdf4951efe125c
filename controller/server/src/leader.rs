//! Seeking the lease, keeping it, and leading while it lasts.

use std::time::{Duration, Instant};

use stoker_engine::Setup;
use stoker_model::timeouts::SILENT_CONTROLLER;
use stoker_store::{self as store, Candidate, LEASE, Roll, Store, StoreError, describe};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::{sleep, timeout_at};
use tonic::Status;

use crate::authorities::Authorities;
use crate::cluster::{Follower, Leadership, Roster, Term};
use crate::engine::Engine;
use crate::events::Events;
use crate::feeds::Feeds;
use crate::metrics::Metrics;
use crate::plans;
use crate::renderer::Renderer;
use crate::upkeep::Upkeep;
use crate::webhooks::Webhooks;

/// How often a controller calls in at the database.
const CALL_INTERVAL: Duration = Duration::from_secs(2);

/// How often it does while that fails, or while there is no leader.
const URGENT_CALL_INTERVAL: Duration = Duration::from_millis(250);

/// A controller stops leading this long before its lease ends, in case its clock is slower than the database's.
const MARGIN: Duration = Duration::from_secs(1);

/// How long a controller that is told to stop tries to hand its lease over.
const HANDOVER_LIMIT: Duration = Duration::from_secs(3);

/// Takes this controller's part in the cluster. All below `follower` is started anew for each term.
#[derive(Clone)]
pub struct Leader {
    pub leadership: Leadership,
    pub roster: watch::Sender<Roster>,
    pub authorities: Authorities,
    pub follower: Follower,
    pub engine: Engine,
    pub store: Store,
    pub renderer: Renderer,
    pub metrics: Metrics,
    pub upkeep: Upkeep,
    pub events: Events,
    pub feeds: Feeds,
    pub webhooks: Webhooks,
}

impl Leader {
    /// Ends only with a fault that waiting will not fix or, on a shared database, at SIGTERM.
    pub async fn take_part(self, candidate: Option<Candidate>) -> anyhow::Result<()> {
        let Some(candidate) = candidate else {
            self.leadership.hold(Some(Term { number: 0, until: None }));
            return self.lead(0, Duration::ZERO).await;
        };
        tokio::spawn(self.follower.clone().follow());
        // A task of its own, so that no long turn of the scheduler holds a renewal up.
        let calling = tokio::spawn(self.clone().call_until_stopped(candidate));
        tokio::select! {
            called = calling => called?,
            ended = self.lead_each_term() => ended,
        }
    }

    async fn call_until_stopped(self, mut candidate: Candidate) -> anyhow::Result<()> {
        let mut stop = signal(SignalKind::terminate())?;
        tokio::select! {
            ended = self.keep_calling(&mut candidate) => return ended,
            _ = stop.recv() => {}
        }
        // First, so that it has stopped sending before another controller can start.
        self.leadership.hold(None);
        if !matches!(tokio::time::timeout(HANDOVER_LIMIT, candidate.leave()).await, Ok(Ok(()))) {
            tracing::warn!("cannot tell the database that this controller stops; any lease of its own runs out");
        }
        Ok(())
    }

    async fn keep_calling(&self, candidate: &mut Candidate) -> anyhow::Result<()> {
        loop {
            candidate.own.authority.clone_from(&self.authorities.trust().current.name);
            let held = self.leadership.term();
            let until = Instant::now() + LEASE - MARGIN;
            let deadline = held.and_then(|term| term.until).unwrap_or(until);
            let called = timeout_at(deadline.into(), candidate.call_in(held.map(|term| term.number))).await;
            let pause = match called
                .unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer").context(StoreError::Unreachable)))
            {
                Ok(mut roll) => {
                    self.authorities.adopt(roll.authorities.take())?;
                    self.take_roll(roll, held, until)
                }
                Err(error) if matches!(StoreError::of(&error), Some(StoreError::Newer | StoreError::Damaged)) => {
                    return Err(error);
                }
                Err(error) => {
                    let message = format!("{}: {}", StoreError::Unreachable, store::cause(&error));
                    if self.leadership.set_outage(Some(Status::unavailable(&message))) {
                        tracing::warn!("{message}");
                    }
                    self.leadership.hold(None);
                    URGENT_CALL_INTERVAL
                }
            };
            // A term that ends between calls is sought again soon, but not in a tight loop.
            match self.leadership.term() {
                Some(term) if tokio::time::timeout(pause, self.leadership.ended(term.number)).await.is_ok() => {
                    self.leadership.resign(term.number);
                    sleep(URGENT_CALL_INTERVAL).await
                }
                Some(_) => {}
                // A leader that has gone may be about to release its lease.
                None => {
                    sleep(URGENT_CALL_INTERVAL).await;
                    let rest = pause.saturating_sub(URGENT_CALL_INTERVAL);
                    drop(tokio::time::timeout(rest, self.leadership.unlinked(self.roster_term())).await)
                }
            }
        }
    }

    fn roster_term(&self) -> i64 {
        self.roster.borrow().term
    }

    /// Gives the pause until the next call.
    fn take_roll(
        &self,
        Roll { term, is_own, left, controllers, admin_id, .. }: Roll,
        held: Option<Term>,
        until: Instant,
    ) -> Duration {
        self.roster.send_if_modified(|roster| {
            let new = Roster { own: roster.own.clone(), controllers, term, admin_id: Some(admin_id) };
            std::mem::replace(roster, new) != *roster
        });
        match (is_own.then_some(Term { number: term, until: Some(until) }), held) {
            (Some(renewed), Some(_)) => self.leadership.extend(renewed),
            (taken, _) => self.leadership.hold(taken),
        }
        if self.leadership.set_outage(None) {
            tracing::info!("the database is back");
        }
        left.clamp(URGENT_CALL_INTERVAL, CALL_INTERVAL)
    }

    async fn lead_each_term(&self) -> anyhow::Result<()> {
        loop {
            let term = self.leadership.await_term().await;
            tracing::info!(term, "this controller is the leader");
            tokio::select! {
                biased;
                _ = self.leadership.ended(term) => {}
                Err(error) = self.lead(term, SILENT_CONTROLLER) => match StoreError::of(&error) {
                    Some(StoreError::Damaged) => return Err(error),
                    _ => tracing::warn!("{}", describe(&error)),
                },
            }
            self.leadership.resign(term);
            tracing::info!(term, "this controller is no longer the leader");
        }
    }

    /// Feeds, webhooks and upkeep belong to the term, so they act once for the cluster.
    async fn lead(&self, term: i64, grace: Duration) -> anyhow::Result<()> {
        let mut engine = tokio::task::JoinSet::new();
        self.store.finish_migrations().await?;
        let metrics = self.metrics.clone();
        let setup = Setup {
            plans: plans::compile_all(&self.store, &self.renderer).await?,
            store: self.store.clone(),
            renderer: self.renderer.clone(),
            grace,
            on_commit: Box::new(move |records| metrics.count(records)),
        };
        let driver = self.engine.inner.start(setup).await?;
        let ended = self.leadership.ended(term);
        engine.spawn(async move {
            tokio::select! {
                biased;
                _ = ended => Err(StoreError::Deposed.into()),
                ended = driver => ended,
            }
        });
        self.leadership.spawn_in_term(self.upkeep.clone().run());
        self.leadership.spawn_in_term(self.events.clone().log());
        self.feeds.resume().await?;
        self.webhooks.resume().await?;
        self.leadership.open(term);
        engine.join_next().await.transpose()?.unwrap_or(Ok(()))
    }
}
