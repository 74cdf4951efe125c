//! The certificate authorities, as they are stored once the first has been replaced. The engine only commits them.

#[derive(Clone, PartialEq)]
pub struct AuthorityKeys {
    /// Counts the rotations and the retirements.
    pub generation: u32,
    /// Each is a certificate and its key, as PEM.
    pub current: String,
    pub outgoing: Option<String>,
    /// The ids of the join tokens that pin only the outgoing one.
    pub earlier_tokens: Vec<String>,
}

impl std::fmt::Debug for AuthorityKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AuthorityKeys").field("generation", &self.generation).finish_non_exhaustive()
    }
}
