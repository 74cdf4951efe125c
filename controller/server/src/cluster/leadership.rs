//! Where this controller stands: leading, relaying, or neither.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use stoker_client::dial::UNTRIED;
use stoker_store::LEASE;
use tokio::sync::watch;
use tonic::Status;
use tonic::transport::Channel;

/// A call waits this long for a controller to take over.
const HELD: Duration = LEASE.saturating_add(Duration::from_secs(5));

#[derive(Clone, Copy, PartialEq)]
pub struct Term {
    pub number: i64,
    /// By this machine's clock, and a little before the database would let another take over. `None` is for ever.
    pub until: Option<Instant>,
}

/// The way to the leader.
#[derive(Clone)]
pub struct Link {
    pub term: i64,
    /// The nodes' streams have a connection of their own, so that no file's transfer holds them up.
    pub streams: Channel,
    pub calls: Channel,
}

pub enum Route {
    Here(i64),
    Elsewhere(Link),
}

#[derive(Default)]
struct State {
    term: Option<Term>,
    /// The term has been prepared for, and calls may come.
    open: bool,
    link: Option<Link>,
    /// Why the database could not be reached at the last try.
    outage: Option<Status>,
}

impl State {
    /// It looks at the clock, so it is right at once in a process that has been frozen.
    fn held(&self) -> Option<i64> {
        self.term.filter(|term| term.until.is_none_or(|until| Instant::now() < until)).map(|term| term.number)
    }

    fn route(&self) -> Option<Route> {
        match self.held() {
            Some(held) if self.open => Some(Route::Here(held)),
            _ => self.link.clone().map(Route::Elsewhere),
        }
    }
}

#[derive(Clone, Default)]
pub struct Leadership(watch::Sender<State>);

impl Leadership {
    pub fn term(&self) -> Option<Term> {
        let state = self.0.borrow();
        if state.held().is_some() { state.term } else { None }
    }

    /// A renewal wakes nobody.
    pub fn hold(&self, term: Option<Term>) {
        self.0.send_if_modified(|state| {
            let is_new =
                std::mem::replace(&mut state.term, term).map(|term| term.number) != term.map(|term| term.number);
            state.open &= !is_new;
            is_new
        });
    }

    /// A term that has ended meanwhile stays ended.
    pub fn extend(&self, renewed: Term) {
        self.0.send_if_modified(|state| {
            if state.held() == Some(renewed.number) {
                state.term = Some(renewed);
            }
            false
        });
    }

    pub fn resign(&self, term: i64) {
        self.0.send_if_modified(|state| state.term.take_if(|held| held.number == term).is_some());
    }

    pub fn open(&self, term: i64) {
        self.0.send_modify(|state| state.open = state.held() == Some(term));
    }

    pub fn set_link(&self, link: Option<Link>) {
        self.0.send_modify(|state| state.link = link);
    }

    /// Tells whether that is news.
    pub fn set_outage(&self, outage: Option<Status>) -> bool {
        self.0
            .send_if_modified(|state| std::mem::replace(&mut state.outage, outage).is_some() != state.outage.is_some())
    }

    pub async fn await_term(&self) -> i64 {
        let mut changes = self.0.subscribe();
        loop {
            if let Some(term) = changes.borrow_and_update().held() {
                return term;
            }
            drop(changes.changed().await);
        }
    }

    pub fn route_now(&self) -> Option<Route> {
        self.0.borrow().route()
    }

    /// Waits out a takeover, but not the database's absence.
    pub async fn route(&self) -> Result<Route, Status> {
        let known = |state: &State| state.outage.is_some() || state.route().is_some();
        drop(tokio::time::timeout(HELD, self.0.subscribe().wait_for(known)).await);
        let state = self.0.borrow();
        let unreached = || Status::unavailable("this controller cannot reach the leader");
        state.route().ok_or_else(|| {
            let mut refusal = state.outage.clone().unwrap_or_else(unreached);
            refusal.metadata_mut().insert(UNTRIED, 1.into());
            refusal
        })
    }

    /// Is ready once this controller no longer holds the term. It looks each time that it is polled, so whatever is
    /// polled after it goes no further than the lease.
    pub fn ended(&self, term: i64) -> impl Future<Output = Status> + use<> {
        let leadership = self.clone();
        async move {
            let mut changes = leadership.0.subscribe();
            let mut resigned = pin!(changes.wait_for(|state| state.held() != Some(term)));
            poll_fn(|context| {
                if leadership.0.borrow().held() == Some(term) {
                    resigned.as_mut().poll(context).map(drop)
                } else {
                    Poll::Ready(())
                }
            })
            .await;
            leadership
                .0
                .borrow()
                .outage
                .clone()
                .unwrap_or_else(|| Status::unavailable("this controller is no longer the leader"))
        }
    }

    /// The task ends with the present term.
    pub fn spawn_in_term(&self, task: impl Future + Send + 'static) {
        let Some(ended) = self.term().map(|term| self.ended(term.number)) else { return };
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = ended => {}
                _ = task => {}
            }
        });
    }

    pub fn unlinked(&self, term: i64) -> impl Future<Output = Status> + use<> {
        let mut changes = self.0.subscribe();
        async move {
            drop(changes.wait_for(|state| state.link.as_ref().is_none_or(|link| link.term != term)).await);
            Status::unavailable("the leader has gone")
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, Bytes};
    use axum::response::Response;
    use futures_util::FutureExt;
    use http_body_util::BodyExt;

    use super::*;

    /// As in a process that was frozen between a commit and its messages: no timer has fired, and no task has run.
    #[tokio::test]
    async fn a_message_that_waits_to_be_sent_stays_behind_once_the_lease_is_past() {
        let leadership = Leadership::default();
        let (outbox, messages) = tokio::sync::mpsc::unbounded_channel::<Result<Bytes, Status>>();
        let term = |until| Term { number: 1, until: Some(until) };
        leadership.hold(Some(term(Instant::now() + Duration::from_secs(3600))));
        let response = Response::new(Body::from_stream(tokio_stream::wrappers::UnboundedReceiverStream::new(messages)));
        let mut body = crate::access::until(leadership.ended(1).boxed(), async { Ok(response) }.boxed())
            .await
            .unwrap()
            .into_body();
        outbox.send(Ok("in time".into())).unwrap();
        assert!(body.frame().await.unwrap().unwrap().is_data());

        outbox.send(Ok("too late".into())).unwrap();
        leadership.extend(term(Instant::now()));
        leadership.extend(term(Instant::now() + Duration::from_secs(3600)));
        assert!(body.frame().await.unwrap().unwrap().is_trailers() && body.frame().await.is_none());
    }
}
