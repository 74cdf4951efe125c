//! The id by which a join token is listed and revoked.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use stoker_model::digest;
use stoker_proto::{JoinToken, TOKEN_PREFIX};

/// Of a token that is given by its id, or whole. Other text may be most of a secret, so it is not repeated anywhere.
pub fn of(text: &str) -> Option<String> {
    let mut id = match text.strip_prefix(TOKEN_PREFIX) {
        Some(text) => digest::of(JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(text).ok()?.as_slice()).ok()?.secret),
        None => text.chars().all(|character| character.is_ascii_hexdigit()).then(|| text.into())?,
    };
    id.truncate(12);
    Some(id)
}
