//! A stack file and everything that it refers to, as an operator sends them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::names::Labels;
use crate::step::Blob;

/// Paths are relative to the stack file's folder.
#[derive(Clone, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Bundle {
    /// The stack file's name, a key of `texts`.
    pub main: String,
    /// The stack file, its templates and its scripts.
    pub texts: BTreeMap<String, String>,
    /// What `source` refers to, with all that is in its folders.
    pub sources: BTreeMap<String, Source>,
    /// A Heat template's environment files in order, each a key of `texts`.
    pub environments: Vec<String>,
    /// The labels of the nodes that a Heat template's servers may take.
    pub select: Option<Labels>,
    /// What the front end carries over from earlier revisions. The controller sets it.
    pub memory: String,
    /// Which of the stack file's `stages` it is for. Empty for none.
    pub stage: String,
}

#[derive(Clone, Debug, Deserialize, Hash, PartialEq, Serialize)]
pub enum Source {
    File(Blob),
    /// A file that is executable.
    Program(Blob),
    Link(String),
    Folder,
}

impl Bundle {
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.sources.values().filter_map(|source| match source {
            Source::File(blob) | Source::Program(blob) => Some(blob),
            Source::Link(_) | Source::Folder => None,
        })
    }
}
