//! `stoker-agent rotate-key`. The controller takes both keys until the node has connected with the new one, so the
//! command can be cut short at any point.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use rcgen::{CertificateParams, KeyPair};
use stoker_node::facts;
use stoker_node::state::StateDir;
use stoker_proto::ReplaceKeyRequest;
use stoker_proto::agent_client::AgentClient;

use crate::identity::Identity;
use crate::{dial, service, status};

const CONNECT_LIMIT: Duration = Duration::from_secs(60);

pub async fn rotate(state: &StateDir) -> anyhow::Result<()> {
    let _turn =
        state.lock_key_rotation().context("this machine is not enrolled, or the command does not run as root")?;
    let before = Identity::own(state)?.context("this machine is not enrolled")?;
    let reached = dial::as_node(state, &before).await?;
    let key = KeyPair::generate()?;
    let request = ReplaceKeyRequest {
        signing_request: CertificateParams::default().serialize_request(&key)?.der().to_vec(),
        facts: Some(facts::gather(&reached.address_source(before.address).await?)?.into()),
    };
    let reply = AgentClient::new(reached.channel).replace_key(request).await.map_err(dial::refused)?.into_inner();
    Identity::update(state, |identity| {
        identity.new_key = Some(key.serialize_pem());
        identity.certificate = reply.certificate;
        identity.authority = reply.authority;
        Ok(())
    })?;
    Identity::put_key_in_place(state)?;

    if !service::serves(state) {
        eprintln!("{} has a new key. Restart the agent, so that the controller refuses the old one.", before.name);
        return Ok(());
    }
    service::restart().with_context(|| format!("cannot restart {}", stoker_node::AGENT_UNIT))?;
    let began = Instant::now();
    while !fs::read_to_string(state.status()).is_ok_and(|line| line.starts_with(status::CONNECTED)) {
        ensure!(
            began.elapsed() < CONNECT_LIMIT,
            "the node has a new key, but the old one counts until the agent has connected; see `stoker-agent status`"
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    eprintln!("{} has a new key, and the controller refuses the old one.", before.name);
    Ok(())
}
