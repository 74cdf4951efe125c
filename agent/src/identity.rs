//! Who this node is and whom it trusts, as enrolment left it on disk.

use std::net::IpAddr;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use stoker_io::durable;
use stoker_node::state::StateDir;

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Identity {
    pub name: String,
    /// As in the facts, of the machine that enrolled.
    pub machine: String,
    /// The address given to `join`, if any.
    pub address: Option<IpAddr>,
    pub controllers: Vec<String>,
    /// The certificate authority's certificate (PEM). During a rotation there are two.
    pub authority: String,
    /// The node's certificate (PEM).
    pub certificate: String,
    /// A new key (PEM) is stored here first, so that it and its certificate change together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub new_key: Option<String>,
}

impl Identity {
    /// Gives `None` before enrolment.
    pub fn load(state: &StateDir) -> anyhow::Result<Option<Self>> {
        let path = state.identity();
        let load = || anyhow::Ok(durable::read(&path)?.map(|json| serde_json::from_slice(&json)).transpose()?);
        load().with_context(|| format!("cannot read {}", path.display()))
    }

    /// As [`Self::load`], and a copy of another machine's identity counts as none.
    pub fn own(state: &StateDir) -> anyhow::Result<Option<Self>> {
        Ok(Self::load(state)?.filter(|identity| identity.machine == stoker_node::facts::machine()))
    }

    pub fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        let _lock = state.lock_identity()?;
        self.write(state)
    }

    /// Stores what the controller has said, and tells whether that has worked. The controller says so again on the next
    /// stream, so a failure need not end this one.
    pub fn amend(state: &StateDir, change: impl FnOnce(&mut Self) -> anyhow::Result<()>) -> bool {
        Self::update(state, change)
            .inspect_err(|error| tracing::warn!("cannot update the node's identity: {error:#}"))
            .is_ok()
    }

    pub fn update(state: &StateDir, change: impl FnOnce(&mut Self) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let _lock = state.lock_identity()?;
        let before = Self::load(state)?.context("it is gone")?;
        let mut after = before.clone();
        change(&mut after)?;
        if after == before { Ok(()) } else { after.write(state) }
    }

    /// The node's private key, as PEM.
    pub fn key(&self, state: &StateDir) -> anyhow::Result<String> {
        let in_file =
            || std::fs::read_to_string(state.key()).with_context(|| format!("cannot read {}", state.key().display()));
        self.new_key.clone().map_or_else(in_file, Ok)
    }

    /// Moves any new key into the key's own file.
    pub fn put_key_in_place(state: &StateDir) -> anyhow::Result<()> {
        Self::update(state, |identity| match identity.new_key.take() {
            Some(key) => Ok(durable::write(&state.key(), key.as_bytes())?),
            None => Ok(()),
        })
    }

    /// The address that works stays, even if the controller no longer names it.
    pub fn learn_addresses(&mut self, in_use: &String, advertised: &[String]) {
        let unnamed = Some(in_use).filter(|address| !advertised.contains(address));
        self.controllers = advertised.iter().chain(unnamed).cloned().collect();
    }

    fn write(&self, state: &StateDir) -> anyhow::Result<()> {
        let path = state.identity();
        durable::write(&path, serde_json::to_vec_pretty(self)?.as_slice())
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
