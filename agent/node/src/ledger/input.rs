//! *Inputs*: the things whose change restarts the services that depend on them.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stoker_model::step::{Notify, Service};

use super::key::StepKey;

/// Which input it is. Its `Display` completes "restarting UNIT: … changed", and may be reworded freely.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum InputKey {
    File(PathBuf),
    Block {
        path: PathBuf,
        marker: String,
    },
    /// The digest is part of the key, because several steps may each add a drop-in to one unit.
    Definition {
        unit: String,
        digest: String,
    },
    Packages(StepKey),
    Script(StepKey),
    /// The lines that a step keeps in a file.
    Lines {
        path: PathBuf,
        step: StepKey,
    },
    /// The ids and groups of a user that a service runs as.
    User(String),
}

impl InputKey {
    pub fn definition_of(service: &Service) -> Self {
        Self::Definition { unit: service.unit.clone(), digest: service.definition.clone() }
    }

    /// The unit whose definition it is, if it is one.
    pub fn defined_unit(&self) -> Option<&str> {
        match self {
            Self::Definition { unit, .. } => Some(unit),
            _ => None,
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) | Self::Block { path, .. } | Self::Lines { path, .. } => Some(path),
            _ => None,
        }
    }
}

impl fmt::Display for InputKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::User(name) => write!(f, "the user {name}"),
            Self::File(path) | Self::Lines { path, .. } => write!(f, "{}", path.display()),
            Self::Block { path, marker } => write!(f, "the block {marker} in {}", path.display()),
            Self::Definition { unit, .. } => write!(f, "the definition of {unit}"),
            Self::Packages(step) => write!(f, "the packages of {step}"),
            Self::Script(step) => write!(f, "the script of {step}"),
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Input {
    pub version: Version,
    /// When it last changed on the node; 0 if it was already so.
    pub since: u64,
    #[serde(default, skip_serializing_if = "Notify::is_default")]
    pub notify: Notify,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Version {
    pub digest: String,
    /// How often somebody else's change to it was overwritten. A service may have loaded that change.
    pub repairs: u32,
}

impl Version {
    /// It differs from that of every input.
    pub fn unknown() -> Self {
        Self { digest: String::new(), repairs: u32::MAX }
    }
}
