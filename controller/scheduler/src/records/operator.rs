//! An operator, and the role that says what the operator may do.

use serde::{Deserialize, Serialize};
use stoker_model::names::Labels;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Viewer,
    Deployer,
    Admin,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Operator {
    pub name: String,
    /// Its certificates carry this, so those of a revoked operator do not pass for a later one of its name.
    pub id: String,
    pub role: Role,
    /// It is confined to the nodes with these labels.
    pub select: Labels,
    pub added_by: String,
    /// The last event from before it was added.
    pub since: i64,
    /// Of the latest certificate that it has been given at first, or has shown.
    pub expires_at: Option<i64>,
}
