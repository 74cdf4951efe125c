//! `stoker-agent download`: one of the agent's own packages, from the controller.

use std::io::Write;

use anyhow::{Context, ensure};
use stoker_node::facts;
use stoker_node::packages::Manager;
use stoker_node::state::StateDir;
use stoker_proto::PackageRequest;
use stoker_proto::agent_client::AgentClient;

use crate::dial::{self, refused};
use crate::identity::Identity;

/// The first version, as major and minor number, that reads the ledger which this agent writes.
const OLDEST_COMPATIBLE: [u32; 2] = [0, 2];

/// An agent that cannot read the ledger fails every step, also the one that would upgrade it again.
fn refuse_incompatible(version: &str) -> anyhow::Result<()> {
    let numbers: Vec<u32> =
        version.split(|character: char| !character.is_ascii_digit()).map_while(|number| number.parse().ok()).collect();
    let [major, minor] = OLDEST_COMPATIBLE;
    ensure!(
        numbers.as_slice() >= OLDEST_COMPATIBLE.as_slice(),
        "the agent {version} could not read this node's ledger; the oldest version that can is {major}.{minor}"
    );
    Ok(())
}

/// Writes the package that suits this node to standard output.
pub async fn download(state: &StateDir, version: String) -> anyhow::Result<()> {
    refuse_incompatible(&version)?;
    let identity = Identity::load(state)?.context("this machine is not enrolled")?;
    let format = match Manager::required()? {
        Manager::Apt => "deb",
        Manager::Dnf => "rpm",
    };
    let request = PackageRequest { format: format.into(), architecture: facts::architecture()?, version };
    let channel = dial::as_node(state, &identity).await?.channel;
    let mut chunks = AgentClient::new(channel).fetch_package(request).await.map_err(refused)?.into_inner();
    let mut out = std::io::stdout();
    while let Some(chunk) = chunks.message().await.map_err(refused)? {
        out.write_all(&chunk.data)?;
    }
    Ok(out.flush()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_version_that_reads_the_ledger_is_downloaded() {
        for version in [env!("CARGO_PKG_VERSION"), "0.2", "0.2.0-2", "0.10.0~rc1", "1"] {
            refuse_incompatible(version).unwrap();
        }
        for version in ["0.1.0", "0.1.0-2", "0.1.12"] {
            assert!(
                refuse_incompatible(version).unwrap_err().to_string().ends_with("the oldest version that can is 0.2")
            );
        }
    }
}
