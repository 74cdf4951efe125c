//! Events on their way out: to a caller, to the log, and to webhooks, which are signed as Standard Webhooks has it.

use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use stoker_model::Backoff;
use stoker_proto::EventsRequest;
use stoker_scheduler::events::{Event, TURNED_AWAY, Webhook};
use tonic::Status;

use super::access::Call;
use super::following::Out;
use super::{Api, http, internal, invalid, random, wall_clock};
use crate::shown::event_json;

const RETRIES: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(60) };

/// How long an event that a webhook does not take is tried again.
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

pub(super) fn show_webhook(webhook: &Webhook, last_event: i64) -> stoker_proto::Webhook {
    stoker_proto::Webhook {
        name: webhook.name.to_string(),
        url: http::shown(&webhook.url),
        kinds: webhook.kinds.clone(),
        secret: String::new(),
        behind: if webhook.error.is_empty() { 0 } else { last_event - webhook.cursor },
        error: webhook.error.clone(),
    }
}

/// It blocks.
fn post(webhook: &Webhook, event: &stoker_proto::Event) -> Result<(), String> {
    // With the time, since a restored controller uses numbers again.
    let id = format!("{}-{}", event.at, event.sequence);
    let now = wall_clock() / 1000;
    let body = event_json(event).to_string();
    let signature =
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &webhook.key), format!("{id}.{now}.{body}").as_bytes());
    let request = http::client(&webhook.url, 0)
        .post(&webhook.url)
        .content_type("application/json")
        .header("webhook-id", id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
    http::succeeded(request.send(body)).map(drop)
}

fn show(Event { sequence, at, kind, message, about, .. }: Event) -> stoker_proto::Event {
    stoker_proto::Event { sequence, at, kind, message, about }
}

impl Api {
    /// A confined operator is told of its own nodes, stacks and calls.
    pub(super) async fn stream_events(
        self,
        call: Call,
        EventsRequest { after, follow, audit }: EventsRequest,
        out: Out<stoker_proto::Event>,
    ) -> Result<(), Status> {
        let access = call.access();
        let is_own = |event: &Event| {
            event.about.get("operator") == Some(&call.operator.name) && event.sequence > call.operator.since
        };
        let wanted = |event: &Event| event.is_audit() == audit && (access.covers(&event.scope) || is_own(event));
        self.each_event(after, follow, wanted, |event| out.send(event)).await
    }

    /// Those of unauthenticated clients are left out, since the journal drops a unit's lines when there are too many.
    pub(super) fn log_events(&self) {
        let api = self.clone();
        let after = *self.engine.published().last_event.borrow();
        let log = |event: stoker_proto::Event| {
            let field = |name: &str| event.about.get(name).filter(|value| !value.is_empty());
            let [stack, node, run, operator, address, action, target] =
                ["stack", "node", "run", "operator", "address", "action", "target"].map(field);
            tracing::info!(kind = event.kind, stack, node, run, operator, address, action, target, "{}", event.message);
            std::future::ready(Ok(()))
        };
        self.spawn_in_term(async move { api.each_event(after, true, |event| event.kind != TURNED_AWAY, log).await });
    }

    async fn each_event<F: Future<Output = Result<(), Status>>>(
        &self,
        mut after: i64,
        follow: bool,
        wanted: impl Fn(&Event) -> bool,
        take: impl Fn(stoker_proto::Event) -> F,
    ) -> Result<(), Status> {
        let mut news = self.engine.published().last_event.subscribe();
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

    pub(super) async fn new_webhook(
        &self,
        call: Call,
        given: stoker_proto::Webhook,
    ) -> Result<stoker_proto::Webhook, Status> {
        if !http::is_url(&given.url) {
            return Err(invalid("a webhook's URL is http://… or https://…"));
        }
        let name = given.name.parse().map_err(invalid)?;
        let key = random::<32>().map_err(internal)?.to_vec();
        let api = self.clone();
        let webhook = Webhook { name, url: given.url, kinds: given.kinds, key, cursor: 0, error: String::new() };
        // A task of its own, so that a webhook that was added is served though its caller has gone.
        let added = tokio::spawn(async move {
            let webhook = api.change(call, "", |scheduler| scheduler.add_webhook(webhook)).await?;
            api.spawn_in_term(api.clone().serve_webhook(webhook.clone()));
            let secret = format!("whsec_{}", BASE64_STANDARD.encode(&webhook.key));
            Ok(stoker_proto::Webhook { secret, ..show_webhook(&webhook, 0) })
        });
        added.await.map_err(internal)?
    }

    pub(super) async fn resume_webhooks(&self) -> Result<(), Status> {
        for webhook in self.engine.look(|scheduler| Vec::from_iter(scheduler.webhooks().cloned())).await? {
            self.spawn_in_term(self.clone().serve_webhook(webhook));
        }
        Ok(())
    }

    /// Delivers the events in order, each at least once, until the webhook is removed.
    async fn serve_webhook(self, mut webhook: Webhook) {
        let mut changes = self.engine.changes();
        let mut failing = None::<(Instant, u32)>;
        loop {
            let known = webhook.clone();
            if let Ok(false) = self.engine.look(move |scheduler| scheduler.has_webhook(&known)).await {
                return;
            }
            let before = webhook.cursor;
            let error = webhook.error.clone();
            let delivered =
                self.deliver_next(&mut webhook).await.unwrap_or_else(|status| Some(Err(status.message().into())));
            let (since, tries) = failing.unwrap_or((Instant::now(), 0));
            failing = matches!(delivered, Some(Err(_))).then_some((since, tries + 1));
            if let Some(delivered) = &delivered {
                webhook.error = delivered.clone().err().unwrap_or_default();
            }
            if failing.take_if(|(since, _)| since.elapsed() > GIVE_UP_AFTER).is_some() {
                tracing::warn!(
                    "the webhook {} is not given the event {}: {}",
                    webhook.name,
                    webhook.cursor + 1,
                    webhook.error
                );
                webhook.cursor += 1;
            }
            if matches!(delivered, Some(Ok(()))) || webhook.error != error {
                let stored = webhook.clone();
                // If this is not stored, a restart delivers the event again.
                let _ = self.engine.call(|scheduler| scheduler.update_webhook(stored)).await;
            }
            if failing.is_some() {
                tokio::time::sleep(RETRIES.delay(tries)).await;
            } else if webhook.cursor == before && changes.changed().await.is_err() {
                return;
            }
        }
    }

    /// Moves the cursor over the events that are not wanted, and over the next if that is delivered. Gives `None` if
    /// there was none to try.
    async fn deliver_next(&self, webhook: &mut Webhook) -> Result<Option<Result<(), String>>, Status> {
        for event in self.store.events_after(webhook.cursor).await.map_err(internal)? {
            let sequence = event.sequence;
            if webhook.wants(&event) {
                let target = webhook.clone();
                let event = show(event);
                let delivered = tokio::task::spawn_blocking(move || post(&target, &event)).await.map_err(internal)?;
                webhook.cursor = sequence - i64::from(delivered.is_err());
                return Ok(Some(delivered));
            }
            webhook.cursor = sequence;
        }
        Ok(None)
    }
}
