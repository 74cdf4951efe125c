//! Who this node is and whom it trusts, as enrolment left it on disk.

use std::net::IpAddr;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use crate::durable;
use crate::state::StateDir;

#[derive(Debug, Deserialize, Serialize)]
pub struct Identity {
    pub name: String,
    /// The address given to `join`, if any.
    pub address: Option<IpAddr>,
    pub controllers: Vec<String>,
    /// The certificate authority's certificate (PEM).
    pub authority: String,
    /// The node's certificate (PEM).
    pub certificate: String,
}

impl Identity {
    /// Gives `None` before enrolment.
    pub fn load(state: &StateDir) -> anyhow::Result<Option<Self>> {
        let path = state.identity();
        let load = || anyhow::Ok(durable::read(&path)?.map(|json| serde_json::from_slice(&json)).transpose()?);
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        let path = state.identity();
        durable::write(&path, serde_json::to_vec_pretty(self)?.as_slice())
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
