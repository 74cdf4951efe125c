//! Delivers events to webhooks, signed as Standard Webhooks has it.

use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use stoker_client::shown::event_json;
use stoker_engine::Command;
use stoker_engine::webhooks::Webhook;
use stoker_model::{Backoff, random, wall_clock};
use stoker_proto::WebhookList;
use stoker_store::Store;
use tonic::Status;

use super::access::{Audit, Call};
use super::cluster::Leadership;
use super::engine::Engine;
use super::status::{internal, invalid};
use super::{events, http};

const RETRIES: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(60) };

/// How long an event that a webhook does not take is tried again.
const GIVE_UP_AFTER: Duration = Duration::from_secs(86_400);

fn show(webhook: &Webhook, last_event: i64) -> stoker_proto::Webhook {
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

#[derive(Clone)]
pub struct Webhooks {
    pub engine: Engine,
    pub store: Store,
    pub audit: Audit,
    pub leadership: Leadership,
}

impl Webhooks {
    pub async fn add(&self, call: Call, given: stoker_proto::Webhook) -> Result<stoker_proto::Webhook, Status> {
        if !http::is_url(&given.url) {
            return Err(invalid("a webhook's URL is http://… or https://…"));
        }
        let name = given.name.parse().map_err(invalid)?;
        let key = random::<32>().map_err(internal)?.to_vec();
        let webhooks = self.clone();
        let webhook = Webhook { name, url: given.url, kinds: given.kinds, key, cursor: 0, error: String::new() };
        // A task of its own, so that a webhook that was added is served though its caller has gone.
        let added = tokio::spawn(async move {
            webhooks.audit.change(&call, "", Command::AddWebhook(webhook.clone())).await?;
            // The engine has set its cursor.
            if let Some(stored) = webhooks.stored(webhook.clone()).await? {
                webhooks.leadership.spawn_in_term(webhooks.clone().serve(stored));
            }
            let secret = format!("whsec_{}", BASE64_STANDARD.encode(&webhook.key));
            Ok(stoker_proto::Webhook { secret, ..show(&webhook, 0) })
        });
        added.await.map_err(internal)?
    }

    pub async fn resume(&self) -> Result<(), Status> {
        for webhook in self.engine.look_at_state(|state| Vec::from_iter(state.webhooks.iter().cloned())).await? {
            self.leadership.spawn_in_term(self.clone().serve(webhook));
        }
        Ok(())
    }

    /// Delivers the events in order, each at least once, until the webhook is removed.
    async fn serve(self, mut webhook: Webhook) {
        let mut changes = self.engine.changes();
        let mut failing = None::<(Instant, u32)>;
        loop {
            if let Ok(None) = self.stored(webhook.clone()).await {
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
                // If this is not stored, a restart delivers the event again.
                let _ = self.engine.command(Command::UpdateWebhook(webhook.clone())).await;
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
                let event = events::show(event);
                let delivered = tokio::task::spawn_blocking(move || post(&target, &event)).await.map_err(internal)?;
                webhook.cursor = sequence - i64::from(delivered.is_err());
                return Ok(Some(delivered));
            }
            webhook.cursor = sequence;
        }
        Ok(None)
    }

    pub async fn list(&self) -> Result<WebhookList, Status> {
        let list = |state: &stoker_engine::State| {
            state.webhooks.iter().map(|webhook| show(webhook, state.events.last())).collect()
        };
        Ok(WebhookList { webhooks: self.engine.look_at_state(list).await? })
    }

    pub async fn remove(&self, call: &Call, name: String) -> Result<(), Status> {
        self.audit.change(call, "", Command::RemoveWebhook(name)).await.map(drop)
    }

    /// Gives `None` once it has been removed.
    async fn stored(&self, webhook: Webhook) -> Result<Option<Webhook>, Status> {
        self.engine.look_at_state(move |state| state.webhooks.current(&webhook).cloned()).await
    }
}
