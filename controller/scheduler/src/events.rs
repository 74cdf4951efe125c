//! What has happened to the fleet, the audit of who asked for what, and the webhooks that are told.

use std::collections::BTreeMap;

use stoker_model::problem::suggestion;

pub use super::records::{Event, Webhook};
use super::records::{Record, covers};
use super::{Refusal, Scheduler, World};

/// The audit's kinds: a change that was made, an operator's call that was refused, and anybody else's.
pub const DONE: &str = "audit.done";
pub const REFUSED: &str = "audit.refused";
pub const TURNED_AWAY: &str = "audit.turned_away";

pub const KINDS: [&str; 17] = [
    DONE,
    REFUSED,
    TURNED_AWAY,
    "node.enrolled",
    "node.labelled",
    "node.removed",
    "member.healthy",
    "member.unhealthy",
    "member.offline",
    "member.replaced",
    "group.needs_spare",
    "group.held",
    "run.started",
    "run.ended",
    "run.refused",
    "feed.changed",
    "feed.failed",
];

/// What an event is about, such as its `node`.
pub type About<'a> = &'a [(&'static str, &'a str)];

impl Webhook {
    pub fn wants(&self, event: &Event) -> bool {
        (self.kinds.is_empty() && !event.is_audit()) || self.kinds.iter().any(|wanted| covers(wanted, &event.kind))
    }
}

impl World {
    pub(super) fn emit(&mut self, kind: &'static str, about: About, message: String) {
        debug_assert!(KINDS.contains(&kind));
        self.last_event += 1;
        let about: BTreeMap<_, _> = about.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let scope = match (about.get("stack"), about.get("node")) {
            (Some(stack), _) => self.stacks.get(&**stack).map(|stack| stack.record.scope.clone()),
            (None, node) => node.and_then(|node| self.fleet.node(node)).map(|node| node.record.labels.clone()),
        };
        self.store(Record::Event(Event {
            sequence: self.last_event,
            at: self.now.wall,
            kind: kind.into(),
            message,
            about,
            scope: scope.unwrap_or_default(),
        }));
    }
}

impl Scheduler {
    pub fn audit(&mut self, kind: &'static str, about: About, message: String) {
        self.world.emit(kind, about, message);
    }

    pub fn last_event(&self) -> i64 {
        self.world.last_event
    }

    pub fn webhooks(&self) -> impl Iterator<Item = &Webhook> {
        self.world.webhooks.values()
    }

    /// Gives it as it is stored.
    pub fn add_webhook(&mut self, webhook: Webhook) -> Result<Webhook, Refusal> {
        if let Some(unknown) = webhook.kinds.iter().find(|wanted| !KINDS.iter().any(|kind| covers(wanted, kind))) {
            return Err(Refusal::Invalid(format!(
                "there is no kind of event `{unknown}`{}",
                suggestion(unknown, KINDS)
            )));
        }
        if self.world.webhooks.contains_key(&webhook.name) {
            return Err(Refusal::Invalid(format!("there is a webhook {} already; remove it first", webhook.name)));
        }
        let webhook = Webhook { cursor: self.world.last_event, ..webhook };
        self.keep_webhook(webhook.clone());
        Ok(webhook)
    }

    /// Stores how far a webhook has got. Tells whether it is still there.
    pub fn update_webhook(&mut self, webhook: Webhook) -> bool {
        let known = self.has_webhook(&webhook);
        if known {
            self.keep_webhook(webhook);
        }
        known
    }

    pub fn has_webhook(&self, webhook: &Webhook) -> bool {
        self.world.webhooks.get(&webhook.name).is_some_and(|known| known.key == webhook.key)
    }

    pub fn remove_webhook(&mut self, name: &str) -> Result<(), Refusal> {
        let unknown = || Refusal::Unknown(format!("there is no webhook {name}; `controller webhook list` shows them"));
        let webhook = self.world.webhooks.remove(name).ok_or_else(unknown)?;
        self.world.store(Record::Webhook(webhook.name, None));
        Ok(())
    }

    fn keep_webhook(&mut self, webhook: Webhook) {
        self.world.store(Record::Webhook(webhook.name.clone(), Some(webhook.clone())));
        self.world.webhooks.insert(webhook.name.clone(), webhook);
    }
}
