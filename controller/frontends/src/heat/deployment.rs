//! A software deployment and its config, as a template has declared them.

use std::sync::Arc;

use super::value::{Path, Value};

#[derive(Default)]
pub struct Config {
    pub path: Value,
    pub name: String,
    /// What each action runs: its group, and its config. Only a component tells actions apart.
    pub entries: Entries,
    pub inputs: Vec<Input>,
    /// Each with whether it tells of an error.
    pub outputs: Vec<(String, bool)>,
    /// All of its properties.
    pub definition: Value,
}

pub type Entries = Vec<(Option<Vec<String>>, String, Value)>;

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
    /// For a structured one: the key that marks an input, and whether an unknown input is an error.
    pub marker: Option<(String, bool)>,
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
            .chain(self.config.entries.iter().map(|(.., body)| body))
    }
}
