//! The rows of `tokens`, `nodes`, `conditions` and `feeds`.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use stoker_model::facts::Facts;
use stoker_model::names::{FeedName, Labels, NodeName};
use stoker_plan::feed::{Format, Profiles};
use stoker_scheduler::records::{Condition, Feed, Health, NodeRecord, TokenRecord};

use super::nested;

stored_as!(TokenRecord, TokenRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "TokenRecord")]
struct TokenRow {
    digest: String,
    labels: Labels,
    uses: Option<u32>,
    used: u32,
    expires_at: i64,
    revoked: bool,
}

stored_as!(NodeRecord, NodeRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "NodeRecord")]
struct NodeRow {
    name: NodeName,
    labels: Labels,
    key: String,
    machine: String,
    #[serde(rename = "copies")]
    clones: Vec<String>,
    previous_boot: String,
    token: String,
    address: String,
    facts: std::sync::Arc<Facts>,
    #[serde(default)]
    drained: bool,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    authority: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next_key: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    used_by: Option<stoker_model::names::StackName>,
}

stored_as!(Condition, ConditionRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Condition")]
struct ConditionRow {
    #[serde(with = "nested")]
    health: Health,
    since: i64,
    trouble: String,
    #[serde(skip)]
    seen_since: Option<Duration>,
}

stored_as!(Health, HealthRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Health", rename_all = "snake_case")]
enum HealthRow {
    Healthy,
    Unhealthy,
    Offline,
    Drained,
}

stored_as!(Feed, FeedRow);

#[derive(Deserialize, Serialize)]
#[serde(remote = "Feed")]
struct FeedRow {
    name: FeedName,
    id: u64,
    uri: String,
    poll: Option<Duration>,
    max_random_wait: Duration,
    format: Format,
    #[serde(default)]
    share: Option<Labels>,
    good: Option<(String, i64)>,
    error: String,
    seen: Profiles,
    #[serde(skip)]
    fetched: Option<(Instant, i64)>,
}
