//! Events on their way out: to a caller, and to webhooks, which are signed as Standard Webhooks has it.

use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use stoker_proto::EventsRequest;
use tonic::Status;

use super::following::Out;
use super::{Api, http, internal, invalid, random, wall_clock};
use crate::scheduler::events::{Event, Webhook};

/// The pause before another try doubles from the first to the second. After the third, the event is given up.
const RETRIES: (Duration, Duration, Duration) =
    (Duration::from_secs(1), Duration::from_secs(60), Duration::from_secs(86_400));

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

/// As `controller events --json` prints it, and as a webhook gets it.
pub fn event_json(event: &stoker_proto::Event) -> serde_json::Value {
    let at = humantime::format_rfc3339_seconds(
        std::time::UNIX_EPOCH + Duration::from_millis(event.at.clamp(0, 253_402_300_799_000).unsigned_abs()),
    );
    let mut json = serde_json::json!({"sequence": event.sequence, "time": at.to_string(), "kind": event.kind, "message": event.message});
    event.about.iter().for_each(|(key, value)| json[key] = value.as_str().into());
    json
}

/// It blocks.
fn post(webhook: &Webhook, event: &stoker_proto::Event) -> Result<(), String> {
    // With the time, since a restored controller uses numbers again.
    let (id, now, body) =
        (format!("{}-{}", event.at, event.sequence), wall_clock() / 1000, event_json(event).to_string());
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

impl Api {
    async fn masked(
        &self,
        Event { sequence, at, kind, mut message, about }: Event,
    ) -> Result<stoker_proto::Event, Status> {
        self.masker().await?.mask(&mut message);
        Ok(stoker_proto::Event { sequence, at, kind, message, about })
    }

    pub(super) async fn stream_events(
        self,
        EventsRequest { mut after, follow }: EventsRequest,
        out: Out<stoker_proto::Event>,
    ) -> Result<(), Status> {
        let mut changes = self.engine.changes();
        loop {
            let events = self.store.events_after(after).await.map_err(internal)?;
            if events.is_empty() && (!follow || changes.changed().await.is_err()) {
                return Ok(());
            }
            for event in events {
                after = event.sequence;
                out.send(self.masked(event).await?).await?;
            }
        }
    }

    pub(super) async fn new_webhook(&self, given: stoker_proto::Webhook) -> Result<stoker_proto::Webhook, Status> {
        if !http::is_url(&given.url) {
            return Err(invalid("a webhook's URL is http://… or https://…"));
        }
        let (name, key) = (given.name.parse().map_err(invalid)?, random::<32>().map_err(internal)?.to_vec());
        let (api, webhook) =
            (self.clone(), Webhook { name, url: given.url, kinds: given.kinds, key, cursor: 0, error: String::new() });
        // A task of its own, so that a webhook that was added is served though its caller has gone.
        let added = tokio::spawn(async move {
            let webhook = api.engine.call(|scheduler| scheduler.add_webhook(webhook)).await??;
            tokio::spawn(api.serve_webhook(webhook.clone()));
            let secret = format!("whsec_{}", BASE64_STANDARD.encode(&webhook.key));
            Ok(stoker_proto::Webhook { secret, ..show_webhook(&webhook, 0) })
        });
        added.await.map_err(|error| internal(error.into()))?
    }

    pub(super) async fn resume_webhooks(&self) -> Result<(), Status> {
        for webhook in self.engine.look(|scheduler| Vec::from_iter(scheduler.webhooks().cloned())).await? {
            tokio::spawn(self.clone().serve_webhook(webhook));
        }
        Ok(())
    }

    /// Delivers the events in order, each at least once, until the webhook is removed.
    async fn serve_webhook(self, mut webhook: Webhook) {
        let (mut changes, mut failing) = (self.engine.changes(), None::<(Instant, u32)>);
        loop {
            let known = webhook.clone();
            if let Ok(false) = self.engine.look(move |scheduler| scheduler.has_webhook(&known)).await {
                return;
            }
            let (before, error) = (webhook.cursor, webhook.error.clone());
            let delivered =
                self.deliver_next(&mut webhook).await.unwrap_or_else(|status| Some(Err(status.message().into())));
            let (since, tries) = failing.unwrap_or((Instant::now(), 0));
            failing = matches!(delivered, Some(Err(_))).then_some((since, tries + 1));
            if let Some(delivered) = &delivered {
                webhook.error = delivered.clone().err().unwrap_or_default();
            }
            if failing.take_if(|(since, _)| since.elapsed() > RETRIES.2).is_some() {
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
                tokio::time::sleep(RETRIES.0.saturating_mul(2_u32.saturating_pow(tries)).min(RETRIES.1)).await;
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
                let (target, event) = (webhook.clone(), self.masked(event).await?);
                let delivered = tokio::task::spawn_blocking(move || post(&target, &event))
                    .await
                    .map_err(|error| internal(error.into()))?;
                webhook.cursor = sequence - i64::from(delivered.is_err());
                return Ok(Some(delivered));
            }
            webhook.cursor = sequence;
        }
        Ok(None)
    }
}
