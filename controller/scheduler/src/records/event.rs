//! An event, and a webhook that is told of events.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stoker_model::names::{Labels, WebhookName};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Event {
    pub sequence: i64,
    pub at: i64,
    pub kind: String,
    pub message: String,
    pub about: BTreeMap<String, String>,
    /// That of its stack, or else its node's labels.
    pub scope: Labels,
}

impl Event {
    pub fn is_audit(&self) -> bool {
        covers("audit", &self.kind)
    }
}

#[derive(Clone, Deserialize, Serialize)]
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

impl std::fmt::Debug for Webhook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Webhook").field("name", &self.name).finish_non_exhaustive()
    }
}

pub(crate) fn covers(wanted: &str, kind: &str) -> bool {
    kind == wanted || kind.split('.').next() == Some(wanted)
}
