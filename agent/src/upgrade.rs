//! `stoker-agent download`: one of the agent's own packages, from the controller.

use std::io::Write;

use anyhow::Context;
use stoker_node::facts;
use stoker_node::packages::Manager;
use stoker_node::state::StateDir;
use stoker_proto::PackageRequest;
use stoker_proto::agent_client::AgentClient;

use crate::dial::{self, refused};
use crate::identity::Identity;

/// Writes the package that suits this node to standard output.
pub async fn download(state: &StateDir, version: String) -> anyhow::Result<()> {
    let identity = Identity::load(state)?.context("this machine is not enrolled")?;
    let format = match Manager::required()? {
        Manager::Apt => "deb",
        Manager::Dnf => "rpm",
    };
    let request = PackageRequest { format: format.into(), architecture: facts::architecture()?, version };
    let (channel, _) = dial::as_node(state, &identity).await?;
    let mut chunks = AgentClient::new(channel).fetch_package(request).await.map_err(refused)?.into_inner();
    let mut out = std::io::stdout();
    while let Some(chunk) = chunks.message().await.map_err(refused)? {
        out.write_all(&chunk.data)?;
    }
    Ok(out.flush()?)
}
