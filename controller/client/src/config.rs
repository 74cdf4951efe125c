//! A client's configuration: where the controller is, and the certificate that says who calls.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use stoker_io::durable::write_private;

pub const PORT: u16 = 7470;
pub const WEB_PORT: u16 = 7471;
pub const ADMIN_FILE: &str = "admin.toml";
pub const SYSTEM_STATE: &str = "/var/lib/stoker-controller";

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct ClientConfig {
    /// Each as `host:port`, tried in order.
    pub addresses: Vec<String>,
    /// These three are PEM. In this order, the file itself serves curl and others as certificate, key and authority.
    pub certificate: String,
    pub authority: String,
    pub key: String,
}

impl ClientConfig {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        // The parser's own message would quote the line, which may be the key.
        toml::from_str(&stoker_plan::yaml::clean_text(text))
            .map_err(|error| anyhow::anyhow!("it is not an operator file, such as admin.toml: {}", error.message()))
    }

    pub fn text(&self) -> anyhow::Result<String> {
        Ok(format!(
            "# Keep this file private: whoever holds it acts as its operator.\n{}",
            toml::to_string_pretty(self)?
        ))
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        write_private(path, &self.text()?).with_context(|| format!("cannot write {}", path.display()))
    }

    /// Where a configuration is looked for when none is named, in order.
    pub fn default_paths() -> Vec<PathBuf> {
        let own = std::env::home_dir().map(|home| home.join(".config/stoker/config.toml"));
        let mut paths: Vec<_> = own
            .into_iter()
            .chain([default_state_dir(), SYSTEM_STATE.into()].map(|state| state.join(ADMIN_FILE)))
            .collect();
        paths.dedup();
        paths
    }
}

pub fn default_state_dir() -> PathBuf {
    match std::env::home_dir() {
        Some(home) if !nix::unistd::geteuid().is_root() => home.join(".local/state/stoker-controller"),
        _ => SYSTEM_STATE.into(),
    }
}
