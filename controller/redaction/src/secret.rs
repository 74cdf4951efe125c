//! A secret, and the lengths within which it can be recognised.

use serde::{Deserialize, Serialize};

/// Text that is shorter than this turns up by chance, so it is not recognised as a secret.
pub const SHORTEST_SECRET: usize = 3;

/// A longer secret is recognised by its lines alone.
pub const LONGEST_SECRET: usize = 64 << 10;

/// Something to mask wherever text is shown.
#[derive(Clone, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Secret {
    Text(String),
    /// A file that was rendered from a secret. Its lines are not secret one by one.
    Rendered(String),
    /// The content of a `source` file, by its digest. The server puts the text in its place, which a worker lacks.
    Blob(String),
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}
