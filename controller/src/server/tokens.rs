//! Join tokens, as operators make, list and revoke them.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use stoker_model::{digest, names};
use stoker_proto::{CreateTokenRequest, CreateTokenResponse, JoinToken, TOKEN_PREFIX, Token};
use stoker_scheduler::records::TokenRecord;
use tonic::Status;

use super::access::Call;
use super::{Api, internal, invalid, random, wall_clock};

pub fn show(token: &TokenRecord) -> Token {
    Token {
        id: token.id().into(),
        labels: token.labels.clone(),
        uses: token.uses,
        used: token.used,
        expires_at: token.expires_at,
        revoked: token.revoked,
    }
}

impl Api {
    pub(super) async fn new_token(
        &self,
        call: Call,
        request: CreateTokenRequest,
    ) -> Result<CreateTokenResponse, Status> {
        let CreateTokenRequest { labels, uses, ttl_ms } = request;
        labels.iter().try_for_each(|(key, value)| names::check_label(key, value)).map_err(invalid)?;
        let secret = random::<24>().map_err(internal)?.to_vec();
        let expires_at = wall_clock().saturating_add_unsigned(ttl_ms);
        let token = TokenRecord { digest: digest::of(&secret), labels, uses, used: 0, expires_at, revoked: false };
        let shown = show(&token);
        self.change(call, format!("the token {}", shown.id), |scheduler| {
            scheduler.add_token(token);
            Ok(())
        })
        .await?;
        let join =
            JoinToken { addresses: self.roster.borrow().addresses_for(&shown.id), pin: self.authority.pin(), secret };
        Ok(CreateTokenResponse {
            text: format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(join.encode_to_vec())),
            token: Some(shown),
        })
    }
}
