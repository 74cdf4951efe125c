//! Secrets that come and go together, such as those of a revision or those that a step has put on a node.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use stoker_model::digest::Hasher;

use super::{Patterns, SHORTEST_SECRET, Secret};

#[derive(Deserialize, Serialize)]
pub struct SecretSet {
    /// A digest of the secrets. Records name the set by it, and are sealed, so it gives nothing away.
    id: String,
    secrets: Vec<Secret>,
    #[serde(skip)]
    patterns: OnceLock<Arc<Patterns>>,
}

impl SecretSet {
    /// Gives `None` if there is nothing that masking could recognise.
    pub fn new(secrets: impl IntoIterator<Item = Secret>) -> Option<Arc<Self>> {
        let secrets: BTreeSet<_> = secrets.into_iter().collect();
        let mut hasher = Hasher::new();
        let mut kept = Vec::new();
        for secret in secrets {
            let (kind, text) = match &secret {
                Secret::Text(text) => ("text", text),
                Secret::Rendered(text) => ("rendered", text),
                Secret::Blob(_) => continue,
            };
            if text.len() >= SHORTEST_SECRET {
                hasher.update(format!("{kind} {} ", text.len()).as_bytes());
                hasher.update(text.as_bytes());
                kept.push(secret);
            }
        }
        (!kept.is_empty()).then(|| Arc::new(Self { id: hasher.finish(), secrets: kept, patterns: OnceLock::new() }))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// The first call builds them, which takes a while for a large set.
    pub fn patterns(&self) -> Arc<Patterns> {
        self.patterns.get_or_init(|| Arc::new(Patterns::new(&self.secrets))).clone()
    }
}

impl std::fmt::Debug for SecretSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SecretSet").finish_non_exhaustive()
    }
}
