//! A package of the node's package manager. It claims nothing, since any number of steps may want it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Deserialize, Hash, PartialEq, Serialize)]
pub struct Package {
    pub name: String,
    /// Empty for any. It may end in `*`.
    pub version: String,
}
