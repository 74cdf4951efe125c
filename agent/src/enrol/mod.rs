//! From a join token to the node's identity, and back: `join`, a token that was left in a file, and `leave`.

mod pin;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use prost::Message;
use rcgen::{CertificateParams, KeyPair};
use stoker_io::durable;
use stoker_io::proxy::Proxy;
use stoker_node::facts;
use stoker_node::state::StateDir;
use stoker_proto::agent_client::AgentClient;
use stoker_proto::enrolment_client::EnrolmentClient;
use stoker_proto::{EnrolRequest, JoinToken, TOKEN_PREFIX};
use tonic::transport::Channel;

use self::pin::Pinned;
use crate::arguments::JoinOptions;
use crate::identity::Identity;
use crate::{dial, proxy_file, redial, service};

const TOKEN_FILE: &str = "/etc/stoker/join-token";

/// A clock that is further off than this is worth a warning.
const SKEW: Duration = Duration::from_secs(30 * 60);

/// How often a controller that is at its limit is asked again.
const BUSY_TRIES: u32 = 10;

pub async fn join(state: &StateDir, token: &str, options: JoinOptions) -> anyhow::Result<()> {
    ensure!(
        options.proxy.is_none() || state.is_default(),
        "--proxy is for the machine's own agent, so it takes no --state-dir"
    );
    let earlier = Identity::own(state)?;
    let has_new_address = options.address.is_some() && earlier.is_some_and(|node| node.address != options.address);
    enrol(state, read_token(token)?, options).await?;
    if !service::serves(state) {
        eprintln!("No {} runs on this state folder, so start `stoker-agent run` yourself.", stoker_node::AGENT_UNIT);
        return Ok(());
    }
    // An agent that is connected would go on reporting the address that it had.
    if has_new_address {
        service::restart().with_context(|| format!("cannot restart {}", stoker_node::AGENT_UNIT))?;
    }
    service::start().with_context(|| format!("cannot start {}", stoker_node::AGENT_UNIT))
}

/// The token is for the machine's own agent, and not for one that somebody runs on another folder.
fn token_file(state: &StateDir) -> Option<PathBuf> {
    state.is_default().then(|| TOKEN_FILE.into())
}

/// Enrols with the token in [`TOKEN_FILE`], if there is one, and deletes it.
pub async fn use_token_file(state: &StateDir) -> anyhow::Result<()> {
    let attempt = async {
        let Some(path) = token_file(state) else { return Ok(()) };
        let Some(text) = durable::found(fs::read_to_string(&path))? else { return Ok(()) };
        let token = read_token(&text)?;
        // A node needs no token from its own controller, and must not take new labels from one by itself.
        if !Identity::own(state)?.is_some_and(|node| Pinned::new(&token).matches_any_of(&node.authority)) {
            // A name is for good, and DHCP or cloud-init may be about to set one.
            ensure!(
                facts::hostname()?.split('.').next() != Some("localhost"),
                "this machine has no host name of its own yet"
            );
            enrol(state, token, JoinOptions::default()).await?;
        }
        anyhow::Ok(fs::remove_file(path)?)
    };
    attempt.await.with_context(|| format!("cannot use {TOKEN_FILE}"))
}

/// What steps have put on the node stays, and so does the record of it.
pub async fn leave(state: &StateDir) -> anyhow::Result<()> {
    state.create()?;
    if service::serves(state) {
        service::stop().with_context(|| format!("cannot stop {}", stoker_node::AGENT_UNIT))?;
    }
    let _claim = state.claim()?.context("an agent is running on this state folder; stop it first")?;
    match Identity::own(state)? {
        None => eprintln!("This machine is not enrolled."),
        Some(node) => {
            let tell = async {
                let reached = dial::as_node(state, &node).await?;
                let source = reached.address_source(node.address).await?;
                AgentClient::new(reached.channel)
                    .leave(stoker_proto::Facts::from(facts::gather(&source)?))
                    .await
                    .map_err(dial::refused)
            };
            match tell.await {
                Ok(_) => eprintln!("This machine is no longer the node {}, and that name is free.", node.name),
                Err(error) => eprintln!(
                    "This machine is no longer the node {}, but the controller keeps that node until `controller node remove`: {error:#}",
                    node.name
                ),
            }
        }
    }
    forget(state, token_file(state))
}

/// Removes the node's key and identity, and one more file. In that order, so that no crash leaves a copied key to be
/// taken for this machine's own.
fn forget(state: &StateDir, also: Option<PathBuf>) -> anyhow::Result<()> {
    for path in also.into_iter().chain([state.key(), state.identity()]) {
        durable::found(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    Ok(durable::sync_folder(state.root())?)
}

async fn enrol(state: &StateDir, token: JoinToken, options: JoinOptions) -> anyhow::Result<()> {
    let JoinOptions { name, address, proxy: given_proxy, new_authority } = options;
    let proxy = match &given_proxy {
        Some(url) => Some(Proxy::new(url)?),
        None => proxy_file::configured(state)?,
    };
    state.create()?;
    if state.is_default() {
        refuse_beside_local_stacks()?;
    }
    let verifier = Arc::new(Pinned::new(&token));
    let enrolled = Identity::own(state)?;
    if let Some(enrolled) = &enrolled {
        Identity::put_key_in_place(state)?;
        if !new_authority && !verifier.matches_any_of(&enrolled.authority) {
            bail!(
                "this machine is already the node {} of another controller; run `stoker-agent leave` first or, if that controller has replaced its authority, pass --new-authority",
                enrolled.name
            );
        }
        if name.as_ref().is_some_and(|name| *name != enrolled.name) {
            bail!("this machine is already enrolled as {}", enrolled.name);
        }
    }
    let address = address.or(enrolled.as_ref().and_then(|enrolled| enrolled.address));
    let named = name.is_some();
    let name = name.or(enrolled.map(|enrolled| enrolled.name)).map_or_else(facts::hostname, Ok)?;
    let copied = Identity::load(state)?.filter(|identity| identity.machine != facts::machine());
    ensure!(
        named || copied.as_ref().is_none_or(|copied| copied.name != name),
        "this machine has a copy of the state of {name}, and its host name too; pick another with --name, or pass `--name {name}` if it takes that machine's place"
    );

    let dial = async |addresses: &[String]| {
        dial::first(addresses, proxy.as_ref(), |endpoint| {
            endpoint.tls_config_with_verifier(dial::tls(), verifier.clone())
        })
        .await
    };
    let mut addresses = token.addresses;
    let mut reached = dial(&addresses).await?;
    if let Some(copied) = copied.filter(|copied| copied.name != name) {
        eprintln!("The identity here is a copy of {}'s, and is dropped.", copied.name);
        forget(state, None)?;
    }
    // Only now, so that an image that was made while no controller was in reach holds no key for its clones to share.
    let key = key(state)?;
    let request = EnrolRequest {
        secret: token.secret,
        name: name.clone(),
        signing_request: CertificateParams::default().serialize_request(&key)?.der().to_vec(),
        facts: Some(facts::gather(&reached.address_source(address).await?)?.into()),
    };
    let ask = async |channel: &Channel| EnrolmentClient::new(channel.clone()).enrol(request.clone()).await;
    let mut reply = ask(&reached.channel).await;
    for failures in 0..BUSY_TRIES {
        match reply.as_ref().map_err(tonic::Status::code) {
            Err(tonic::Code::ResourceExhausted) => {}
            // Another controller may be able to serve, or be about to take over.
            Err(tonic::Code::Unavailable) => {
                addresses.sort_by_key(|address| *address == reached.address);
                reached = dial(&addresses).await?;
            }
            _ => break,
        }
        tokio::time::sleep(redial::pause(failures, Duration::ZERO, fastrand::f64())).await;
        reply = ask(&reached.channel).await;
    }
    let reached = reached.address;
    let reply = reply
        .map_err(|status| anyhow!("the controller at {reached} did not enrol {name}: {}", status.message()))?
        .into_inner();

    let mut identity = Identity {
        name,
        machine: facts::machine(),
        address,
        controllers: Vec::new(),
        authority: reply.authority,
        certificate: reply.certificate,
        new_key: None,
    };
    identity.learn_addresses(&reached, &reply.addresses);
    if let (Some(proxy), Some(_)) = (&proxy, given_proxy) {
        proxy_file::keep(proxy)?;
    }
    identity.save(state)?;
    eprintln!("Enrolled as {} with the controller at {reached}.", identity.name);
    let here = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let skew = Duration::from_secs(here.abs_diff(reply.now.unsigned_abs() / 1000));
    if skew > SKEW {
        eprintln!("warning: this machine's clock is {} off the controller's; set it", humantime::format_duration(skew));
    }
    Ok(())
}

/// Neither agent would know what the other owns.
fn refuse_beside_local_stacks() -> anyhow::Result<()> {
    let local = StateDir::new(stoker_model::folders::LOCAL_AGENT.into());
    if !local.root().exists() {
        return Ok(());
    }
    ensure!(
        stoker_node::load::ledger(&local)?.steps.is_empty(),
        "this machine has stacks from `controller apply`; `controller --local status` lists them, and `controller --local destroy` removes one"
    );
    Ok(())
}

/// A token that an editor has wrapped, or given a byte order mark, is still that token.
fn read_token(text: &str) -> anyhow::Result<JoinToken> {
    let text = text.replace(|character: char| character.is_whitespace() || character == '\u{feff}', "");
    let decode =
        || JoinToken::decode(BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(TOKEN_PREFIX)?).ok()?.as_slice()).ok();
    decode()
        .filter(|token| !token.addresses.is_empty() && !token.pin.is_empty() && !token.secret.is_empty())
        .context("this is not a whole join token; copy all that `controller token create` printed")
}

fn key(state: &StateDir) -> anyhow::Result<KeyPair> {
    let path = state.key();
    let _lock = state.lock_identity()?;
    let load = || match durable::found(fs::read_to_string(&path))? {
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
        let token = JoinToken {
            addresses: vec!["controller:7470".into()],
            pin: vec![1; 32],
            secret: vec![2; 32],
            next_pin: None,
        };
        let text = format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(token.encode_to_vec()));
        assert_eq!(read_token(&format!("\u{feff} {}\r\n{}\r\n", &text[..76], &text[76..])).unwrap(), token);
        for length in 0..text.len() {
            assert_eq!(read_token(&text[..length]).ok(), None, "cut to {length}");
        }
    }
}
