//! Where the operator file is, and whether a renewed one can take its place.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::unistd::{AccessFlags, access};
use stoker_client::config::ClientConfig;

use super::{Failure, Outcome, local};

const VARIABLE: &str = "STOKER_CONFIG_TEXT";

#[derive(Clone)]
pub enum OperatorFile {
    Path(PathBuf),
    /// Its content is in [`VARIABLE`], as in CI. A renewed copy would be lost with the job, while the controller counted
    /// the operator as renewed.
    Text(String),
}

impl OperatorFile {
    /// An empty value is refused. It is often a secret that CI lacks, and the default file may be another fleet's.
    pub fn find(named: Option<&Path>) -> Outcome<Self> {
        if let Some(path) = named {
            return Ok(Self::Path(path.into()));
        }
        if let Some(path) = std::env::var_os("STOKER_CONFIG") {
            if path.is_empty() {
                let message = "$STOKER_CONFIG is empty; give the operator file's path, or unset it";
                return Err(Failure::BadInput(message.into()));
            }
            return Ok(Self::Path(path.into()));
        }
        if let Ok(text) = std::env::var(VARIABLE) {
            if text.trim().is_empty() {
                let message = format!("${VARIABLE} is empty; give the operator file's content, or unset it");
                return Err(Failure::BadInput(message));
            }
            return Ok(Self::Text(text));
        }
        let defaults = ClientConfig::default_paths();
        if let Some(path) = defaults.iter().find(|path| path.exists()) {
            return Ok(Self::Path(path.clone()));
        }
        let looked: Vec<_> = defaults.iter().map(|path| path.display().to_string()).collect();
        let advice = match local::has_state() {
            true => "for the stacks that `apply` has put on this machine, pass --local",
            false => "get one from `controller operator add`, and save it as the first or name it with --config",
        };
        Err(Failure::BadInput(format!(
            "found no operator file that this user can read at {}; {advice}",
            looked.join(" or ")
        )))
    }

    pub fn read(&self) -> Outcome<ClientConfig> {
        let config = match self {
            Self::Path(path) => ClientConfig::read(path),
            Self::Text(text) => ClientConfig::parse(text).with_context(|| format!("cannot read ${VARIABLE}")),
        };
        config.map_err(|error| Failure::BadInput(format!("{error:#}")))
    }

    pub fn can_be_replaced(&self) -> bool {
        let Self::Path(file) = self else { return false };
        file.canonicalize().is_ok_and(|file| access(stoker_io::durable::parent(&file), AccessFlags::W_OK).is_ok())
    }

    pub fn replace(&self, renewed: &ClientConfig) -> anyhow::Result<()> {
        match self {
            Self::Path(path) => renewed.write(path),
            Self::Text(_) => bail!("it is in ${VARIABLE}, so put a new one there"),
        }
    }
}
