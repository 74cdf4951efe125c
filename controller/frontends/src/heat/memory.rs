//! What a revision carries over from those before it, and the ids and secrets that follow from that.

use std::collections::{BTreeMap, BTreeSet};

use aws_lc_rs::hmac;
use serde::{Deserialize, Serialize};

use super::value::Path;

/// Its JSON form is stored.
#[derive(Default, Deserialize, Serialize)]
pub struct Memory {
    /// Random, and the same until the stack is destroyed. Empty where no controller has been asked.
    pub seed: String,
    pub groups: BTreeMap<Path, GroupMemory>,
    /// For each server, a digest of the user data that it was created with.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub user_data: BTreeMap<Path, String>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
pub struct GroupMemory {
    /// The names that no member gets.
    pub removed: BTreeSet<String>,
    /// The members that the removal policies name by their references. A later member may have the same.
    pub referred: BTreeMap<String, String>,
    /// A digest of its `resource_def`.
    pub definition: String,
    pub change: Change,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scaling: Option<ScalingMemory>,
}

/// Of an AutoScalingGroup. Its members are numbered from `oldest` on.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct ScalingMemory {
    pub oldest: usize,
    pub size: usize,
    /// No policy is applied before this time, in milliseconds since the Unix epoch.
    pub cools_until: i64,
}

/// Of a group's `resource_def`, from the revision before.
#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    #[default]
    New,
    Same,
    Other,
}

impl Memory {
    /// As good as random to whoever lacks the seed, and the same for the same purpose.
    pub fn draw(&self, purpose: &str) -> u128 {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, self.seed.as_bytes()), purpose.as_bytes());
        tag.as_ref().iter().fold(0, |number, byte| number << 8 | u128::from(*byte))
    }

    pub fn id(&self, path: &str) -> String {
        uuid::Builder::from_random_bytes(self.draw(&format!("id {path}")).to_be_bytes()).into_uuid().to_string()
    }
}
