//! Join tokens, as operators make, list and revoke them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use prost::Message;
use stoker_model::{digest, random, wall_clock};
use stoker_proto::{CreateTokenRequest, CreateTokenResponse, JoinToken, TOKEN_PREFIX, Token, TokenList};
use stoker_scheduler::Command;
use stoker_scheduler::records::TokenRecord;
use tokio::sync::watch;
use tonic::Status;

use super::access::{Audit, Call};
use super::authorities::Authorities;
use super::cluster::Roster;
use super::engine::Engine;
use super::status::{check_labels, internal, invalid};
use super::token_id;

fn show(token: &TokenRecord) -> Token {
    Token {
        id: token.id().into(),
        labels: token.labels.clone(),
        uses: token.uses,
        used: token.used,
        expires_at: token.expires_at,
        revoked: token.revoked,
    }
}

#[derive(Clone)]
pub struct Tokens {
    pub engine: Engine,
    pub audit: Audit,
    pub authorities: Authorities,
    pub roster: watch::Receiver<Roster>,
}

impl Tokens {
    pub async fn create(&self, call: &Call, request: CreateTokenRequest) -> Result<CreateTokenResponse, Status> {
        let CreateTokenRequest { labels, uses, ttl_ms } = request;
        check_labels(&labels)?;
        let secret = random::<24>().map_err(internal)?.to_vec();
        let expires_at = wall_clock().saturating_add_unsigned(ttl_ms);
        let token = TokenRecord { digest: digest::of(&secret), labels, uses, used: 0, expires_at, revoked: false };
        let shown = show(&token);
        self.audit.change(call, &format!("the token {}", shown.id), Command::AddToken(token)).await?;
        let trust = self.authorities.trust();
        let join = JoinToken {
            addresses: self.roster.borrow().addresses_for(&shown.id),
            pin: trust.for_servers().pin(),
            next_pin: trust.outgoing.is_some().then(|| trust.current.pin()),
            secret,
        };
        Ok(CreateTokenResponse {
            text: format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(join.encode_to_vec())),
            token: Some(shown),
        })
    }

    pub async fn list(&self) -> Result<TokenList, Status> {
        let mut tokens: Vec<_> = self.engine.look(|scheduler| scheduler.fleet().tokens().map(show).collect()).await?;
        tokens.sort_by_key(|token| token.expires_at);
        Ok(TokenList { tokens })
    }

    /// `token` is its id or its whole text.
    pub async fn revoke(&self, call: &Call, token: &str) -> Result<(), Status> {
        let id = token_id::of(token)
            .ok_or_else(|| invalid("give a whole token, or the id that `controller token list` shows"))?;
        self.audit.change(call, "", Command::RevokeToken(id)).await.map(drop)
    }
}
