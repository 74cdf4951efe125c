//! The join tokens, which admit nodes to the fleet.

use std::collections::HashMap;

use crate::Now;
use crate::effects::{Effects, Refusal};
use crate::records::{Record, TokenRecord};

/// How long an expired token is listed, in milliseconds.
const LISTED_AFTER_EXPIRY: i64 = 30 * 86_400_000;

/// By the digest of their secret.
pub struct Tokens(HashMap<String, TokenRecord>);

fn denied(cause: &str) -> Refusal {
    Refusal::Denied(format!("the token {cause}; make a new one with `controller token create`"))
}

impl Tokens {
    pub(super) fn new(tokens: Vec<TokenRecord>) -> Self {
        Self(tokens.into_iter().map(|token| (token.digest.clone(), token)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &TokenRecord> {
        self.0.values()
    }

    pub(crate) fn add(&mut self, token: TokenRecord, now: Now, effects: &mut Effects) {
        let oldest = now.wall.saturating_sub(LISTED_AFTER_EXPIRY);
        for (digest, _) in self.0.extract_if(|_, token| token.expires_at < oldest) {
            effects.store(Record::TokenDropped(digest));
        }
        effects.store(Record::Token(token.clone()));
        self.0.insert(token.digest.clone(), token);
    }

    /// `id` is a token's id or its whole digest.
    pub(crate) fn revoke(&mut self, id: &str, effects: &mut Effects) -> Result<(), Refusal> {
        let unknown = || Refusal::Unknown("there is no such token; `controller token list` shows their ids".into());
        let token = self.0.values_mut().find(|token| token.id() == id || token.digest == id).ok_or_else(unknown)?;
        token.revoked = true;
        effects.store(Record::Token(token.clone()));
        Ok(())
    }

    /// A token that is known and has not been revoked. A node that has enrolled with it may do so again.
    pub(super) fn unrevoked(&mut self, digest: &str) -> Result<&mut TokenRecord, Refusal> {
        let token = self.0.get_mut(digest).ok_or_else(|| denied("is not known"))?;
        if token.revoked { Err(denied("has been revoked")) } else { Ok(token) }
    }
}

/// Whether the token admits one more node.
pub(super) fn check_usable(token: &TokenRecord, now: Now) -> Result<(), Refusal> {
    token.why_spent(now.wall).map_or(Ok(()), |why| Err(denied(why)))
}
