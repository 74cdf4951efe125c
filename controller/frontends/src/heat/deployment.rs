//! A software deployment and its config, as a template has declared them.

use std::sync::Arc;

use super::value::{Path, Value};

#[derive(Default)]
pub struct Config {
    pub path: Value,
    pub name: String,
    pub entries: Vec<Entry>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    /// All of its properties.
    pub definition: Value,
}

/// What some actions run.
pub struct Entry {
    /// Only a component tells actions apart. `None` stands for those of the deployment.
    pub actions: Option<Vec<String>>,
    pub group: String,
    pub body: Value,
}

pub struct Output {
    pub name: String,
    /// A value in it fails the deployment.
    pub is_error: bool,
}

/// How a structured config reads its inputs.
#[derive(Clone)]
pub struct InputMarker {
    /// A map with only this key stands for an input.
    pub key: String,
    /// An unknown input is an error.
    pub is_strict: bool,
}

pub struct Input {
    pub name: String,
    pub kind: String,
    pub default: Value,
    pub replaces: bool,
}

#[derive(Clone)]
pub struct Deployment {
    pub server: Path,
    /// As the template has given it.
    pub server_id: String,
    /// The resource's name, or in a group its key.
    pub key: String,
    /// `NAME/ID`.
    pub stack: String,
    pub config: Arc<Config>,
    pub input_values: Value,
    pub name: Value,
    pub actions: Vec<String>,
    pub transport: String,
    /// Only a structured deployment has one.
    pub marker: Option<InputMarker>,
    pub retained: bool,
}

impl Deployment {
    /// Nothing waits for it, and nothing of its result is seen.
    pub fn is_unheard(&self) -> bool {
        self.transport == "NO_SIGNAL"
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        [&self.config.definition, &self.input_values, &self.name]
            .into_iter()
            .chain(self.config.entries.iter().map(|entry| &entry.body))
    }
}
