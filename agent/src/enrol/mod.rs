//! `stoker-agent join`: from a join token to the node's identity.

mod identity;
mod pin;

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use rcgen::{CertificateParams, KeyPair};
use stoker_proto::enrolment_client::EnrolmentClient;
use stoker_proto::{EnrolRequest, JoinToken, TOKEN_PREFIX};

pub use self::identity::Identity;
use self::pin::Pinned;
use crate::link::dial;
use crate::state::StateDir;
use crate::{durable, facts};

pub async fn join(state: &StateDir, token: &str, name: Option<String>, address: Option<IpAddr>) -> anyhow::Result<()> {
    let token =
        read_token(token).context("this is not a whole join token; copy all that `controller token create` printed")?;
    state.create()?;
    let enrolled = Identity::load(state)?;
    if let Some(enrolled) = &enrolled {
        if !pin::matches_pem(&enrolled.authority, &token.pin) {
            bail!("this machine is already the node {} of another controller", enrolled.name);
        }
        if name.as_ref().is_some_and(|name| *name != enrolled.name) {
            bail!("this machine is already enrolled as {}", enrolled.name);
        }
    }
    let address = address.or(enrolled.as_ref().and_then(|enrolled| enrolled.address));
    let name = name.or(enrolled.map(|enrolled| enrolled.name)).map_or_else(facts::hostname, Ok)?;
    let key = key(state)?;

    let verifier = Arc::new(Pinned::new(token.pin));
    let (channel, reached) =
        dial::first(&token.addresses, |endpoint| endpoint.tls_config_with_verifier(dial::tls(), verifier.clone()))
            .await?;
    let request = EnrolRequest {
        secret: token.secret,
        name: name.clone(),
        signing_request: CertificateParams::default().serialize_request(&key)?.der().to_vec(),
        facts: Some(facts::gather(address, &reached)?),
    };
    let reply = EnrolmentClient::new(channel)
        .enrol(request)
        .await
        .map_err(|status| anyhow!("the controller at {reached} did not enrol {name}: {}", status.message()))?
        .into_inner();

    let identity = Identity {
        name,
        address,
        controllers: token.addresses,
        authority: reply.authority,
        certificate: reply.certificate,
    };
    identity.save(state)?;
    eprintln!("Enrolled as {} with the controller at {reached}.", identity.name);
    Ok(())
}

fn read_token(text: &str) -> Option<JoinToken> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim().strip_prefix(TOKEN_PREFIX)?).ok()?;
    let token = JoinToken::decode(bytes.as_slice()).ok()?;
    (!token.addresses.is_empty() && !token.pin.is_empty() && !token.secret.is_empty()).then_some(token)
}

fn key(state: &StateDir) -> anyhow::Result<KeyPair> {
    let path = state.key();
    let load = || match durable::found(std::fs::read_to_string(&path))? {
        Some(pem) => anyhow::Ok(KeyPair::from_pem(&pem)?),
        None => {
            let key = KeyPair::generate()?;
            durable::write(&path, key.serialize_pem().as_bytes())?;
            Ok(key)
        }
    };
    load().with_context(|| format!("cannot read or make the node's key, {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_read_through_white_space_and_refused_when_cut_short() {
        let token = JoinToken { addresses: vec!["controller:7470".into()], pin: vec![1; 32], secret: vec![2; 32] };
        let text = format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(token.encode_to_vec()));
        assert_eq!(read_token(&format!(" {text}\r\n")), Some(token));
        for length in 0..text.len() {
            assert_eq!(read_token(&text[..length]), None, "cut to {length}");
        }
    }
}
