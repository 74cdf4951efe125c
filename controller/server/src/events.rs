//! Events on their way out: to a caller, and to the log.

use stoker_engine::events::{AuditKind, Event};
use stoker_proto::EventsRequest;
use stoker_store::Store;
use tonic::Status;

use super::access::Call;
use super::engine::Engine;
use super::status::internal;
use super::streaming::Out;

pub fn show(Event { sequence, at, kind, message, about, .. }: Event) -> stoker_proto::Event {
    stoker_proto::Event { sequence, at, kind, message, about }
}

/// A confined operator is told of its own nodes, stacks and calls.
pub fn visible_to(call: &Call) -> impl Fn(&Event) -> bool {
    let access = call.access();
    let is_own = |event: &Event| {
        event.about.get("operator") == Some(&call.operator.name) && event.sequence > call.operator.since
    };
    move |event| access.covers(&event.scope) || is_own(event)
}

#[derive(Clone)]
pub struct Events {
    pub engine: Engine,
    pub store: Store,
}

impl Events {
    pub async fn stream(
        self,
        call: Call,
        EventsRequest { after, follow, audit }: EventsRequest,
        out: Out<stoker_proto::Event>,
    ) -> Result<(), Status> {
        let may_see = visible_to(&call);
        let wanted = |event: &Event| event.is_audit() == audit && may_see(event);
        self.each_event(after, follow, wanted, |event| out.send(event)).await
    }

    /// Logs each event from now on. Those of unauthenticated clients are left out, since the journal drops a unit's lines when there are too many.
    pub fn log(self) -> impl Future<Output = Result<(), Status>> {
        let after = *self.engine.last_event().borrow();
        let log = |event: stoker_proto::Event| {
            let field = |name: &str| event.about.get(name).filter(|value| !value.is_empty());
            let [stack, node, run, operator, address, action, target] =
                ["stack", "node", "run", "operator", "address", "action", "target"].map(field);
            tracing::info!(kind = event.kind, stack, node, run, operator, address, action, target, "{}", event.message);
            std::future::ready(Ok(()))
        };
        let turned_away = AuditKind::TurnedAway.to_string();
        async move { self.each_event(after, true, |event| event.kind != turned_away, log).await }
    }

    async fn each_event<F: Future<Output = Result<(), Status>>>(
        &self,
        mut after: i64,
        follow: bool,
        wanted: impl Fn(&Event) -> bool,
        take: impl Fn(stoker_proto::Event) -> F,
    ) -> Result<(), Status> {
        let mut news = self.engine.last_event();
        loop {
            let events = self.store.events_after(after).await.map_err(internal)?;
            match events.last() {
                Some(last) => after = last.sequence,
                None if !follow || news.changed().await.is_err() => return Ok(()),
                None => continue,
            }
            for event in events.into_iter().filter(&wanted) {
                take(show(event)).await?;
            }
        }
    }
}
