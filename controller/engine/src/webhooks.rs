//! The webhooks that are told of events, and how far each has got. The server makes the deliveries.

use std::collections::BTreeMap;

use stoker_model::names::WebhookName;
use stoker_model::problem::suggestion;
use stoker_scheduler::Refusal;

use super::events::{self, Event, covers};

#[derive(Clone)]
pub struct Webhook {
    pub name: WebhookName,
    pub url: String,
    /// Each a kind, or the part of one before its dot. Empty for all but the audit.
    pub kinds: Vec<String>,
    /// Random, so it also tells this webhook from an earlier one of its name.
    pub key: Vec<u8>,
    /// The last event that it has dealt with.
    pub cursor: i64,
    /// Why the last try failed.
    pub error: String,
}

impl Webhook {
    pub fn wants(&self, event: &Event) -> bool {
        (self.kinds.is_empty() && !event.is_audit()) || self.kinds.iter().any(|wanted| covers(wanted, &event.kind))
    }
}

impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Webhook").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Each method that changes it gives what must be stored.
pub struct Webhooks(BTreeMap<WebhookName, Webhook>);

impl Webhooks {
    pub(crate) fn new(stored: Vec<Webhook>) -> Self {
        Self(stored.into_iter().map(|webhook| (webhook.name.clone(), webhook)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Webhook> {
        self.0.values()
    }

    /// The webhook as it is stored now. Gives `None` once it has been removed, even if another has taken its name.
    pub fn current(&self, webhook: &Webhook) -> Option<&Webhook> {
        self.0.get(&webhook.name).filter(|known| known.key == webhook.key)
    }

    pub(crate) fn add(&mut self, webhook: Webhook) -> Result<Webhook, Refusal> {
        if let Some(unknown) = webhook.kinds.iter().find(|wanted| !events::kinds().any(|kind| covers(wanted, kind))) {
            let hint = suggestion(unknown, events::kinds());
            return Err(Refusal::Invalid(format!("there is no kind of event `{unknown}`{hint}")));
        }
        if self.0.contains_key(&webhook.name) {
            return Err(Refusal::Invalid(format!("there is a webhook {} already; remove it first", webhook.name)));
        }
        self.0.insert(webhook.name.clone(), webhook.clone());
        Ok(webhook)
    }

    pub(crate) fn update(&mut self, webhook: Webhook) -> Option<Webhook> {
        self.current(&webhook)?;
        self.0.insert(webhook.name.clone(), webhook.clone());
        Some(webhook)
    }

    pub(crate) fn remove(&mut self, name: &str) -> Result<WebhookName, Refusal> {
        let unknown = || Refusal::Unknown(format!("there is no webhook {name}; `controller webhook list` shows them"));
        Ok(self.0.remove(name).ok_or_else(unknown)?.name)
    }
}
