//! A node, and a token that admits nodes.

use std::sync::Arc;

use stoker_model::facts::Facts;
use stoker_model::names::{Labels, NodeName, StackName};

#[derive(Clone, Debug)]
pub struct TokenRecord {
    /// Of the secret, which is not kept.
    pub digest: String,
    pub labels: Labels,
    pub uses: Option<u32>,
    pub used: u32,
    pub expires_at: i64,
    pub revoked: bool,
}

impl TokenRecord {
    pub fn id(&self) -> &str {
        self.digest.get(..12).unwrap_or(&self.digest)
    }

    /// Why it admits no further machine at that time of day, apart from being revoked. It completes "the token".
    pub fn why_spent(&self, now: i64) -> Option<&'static str> {
        if now >= self.expires_at {
            Some("has expired")
        } else if self.uses.is_some_and(|uses| self.used >= uses) {
            Some("is used up")
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeRecord {
    pub name: NodeName,
    pub labels: Labels,
    /// The digest of its public key.
    pub key: String,
    /// As in the facts that it enrolled with.
    pub machine: String,
    /// The ids of boots that dialled as this node while it was connected from another.
    pub clones: Vec<String>,
    /// The id of the boot before the one in its facts.
    pub previous_boot: String,
    /// The digest of the token that enrolled it.
    pub token: String,
    pub address: String,
    pub facts: Arc<Facts>,
    /// An operator has taken it out of service, for maintenance.
    pub drained: bool,
    /// The name of the authority whose certificate it has last shown. It is kept up only during a rotation.
    pub authority: String,
    /// The digest of a key that takes the place of `key` once the node connects with it. Until then both count.
    pub next_key: Option<String>,
    /// The stack that has had it as a whole machine. What that stack's scripts wrote may still be there.
    pub used_by: Option<StackName>,
}

impl NodeRecord {
    pub fn has_key(&self, key: &str) -> bool {
        self.key == key || self.next_key.as_deref() == Some(key)
    }
}
