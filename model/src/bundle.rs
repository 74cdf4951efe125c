//! A stack file and everything that it refers to, as an operator sends them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::names::{Labels, NodeName};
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
    /// `None` without `select`, and in a revision from before Stoker stood in for the cloud.
    pub cloud: Option<CloudOptions>,
    /// What the front end carries over from earlier revisions. The controller sets it.
    pub memory: String,
    /// Which of the stack file's `stages` it is for. Empty for none.
    pub stage: String,
}

/// How Stoker stands in for the resources of a Heat template that a cloud would provide.
#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct CloudOptions {
    /// The operator sees to these.
    pub leaves_security_groups: bool,
    pub leaves_balancers: bool,
    /// The block devices that the servers' nodes have in the place of volumes.
    pub devices: BTreeSet<String>,
    /// The node for the load balancers. Without one, each takes a free node.
    pub balancer: Option<NodeName>,
    /// Every server is replaced once it has been failing for so long.
    pub replace_after: Option<Duration>,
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
