//! The rows of `operators`, `authorities`, `webhooks` and `events`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use stoker_engine::authorities::AuthorityKeys;
use stoker_engine::events::Event;
use stoker_engine::team::{Operator, Role};
use stoker_engine::webhooks::Webhook;
use stoker_model::names::{Labels, WebhookName};

use super::nested;

stored_as!(Operator, OperatorRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Operator")]
struct OperatorRow {
    name: String,
    id: String,
    #[serde(with = "nested")]
    role: Role,
    select: Labels,
    added_by: String,
    since: i64,
    expires_at: Option<i64>,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    authority: String,
}

stored_as!(AuthorityKeys, AuthoritiesRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "AuthorityKeys")]
struct AuthoritiesRow {
    generation: u32,
    current: String,
    outgoing: Option<String>,
    earlier_tokens: Vec<String>,
}

stored_as!(Role, RoleRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Role", rename_all = "snake_case")]
enum RoleRow {
    Viewer,
    Planner,
    Deployer,
    Admin,
}

stored_as!(Webhook, WebhookRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Webhook")]
struct WebhookRow {
    name: WebhookName,
    url: String,
    kinds: Vec<String>,
    key: Vec<u8>,
    cursor: i64,
    error: String,
}

stored_as!(Event, EventRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Event")]
struct EventRow {
    sequence: i64,
    at: i64,
    kind: String,
    message: String,
    about: BTreeMap<String, String>,
    scope: Labels,
}
