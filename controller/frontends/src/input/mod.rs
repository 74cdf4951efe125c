//! What every front end is given, and what it gives back.

mod given;
pub mod sources;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use stoker_model::bundle::{Bundle, CloudOptions};
use stoker_model::names::{Labels, StackName};
use stoker_model::problem::Problem;
use stoker_plan::Plan;

pub use self::given::{Entry, Given};
pub use self::sources::Sources;

/// What to make of a required parameter that has no value.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
pub enum Missing {
    Refuse,
    /// Whatever reads it is left blank.
    Allow,
}

pub struct Input<'a> {
    pub main: &'a str,
    pub sources: Arc<dyn Sources>,
    /// It replaces the stack's own.
    pub name: Option<StackName>,
    pub given: &'a Given,
    pub missing: Missing,
    /// These five are as in a [`Bundle`].
    pub environments: &'a [String],
    pub select: Option<&'a Labels>,
    pub cloud: Option<&'a CloudOptions>,
    pub memory: &'a str,
    pub stage: &'a str,
}

impl<'a> Input<'a> {
    /// Of a stack file, with nothing but its parameters.
    pub fn new(main: &'a str, sources: Arc<dyn Sources>, given: &'a Given, missing: Missing) -> Self {
        Self {
            main,
            sources,
            name: None,
            given,
            missing,
            environments: &[],
            select: None,
            cloud: None,
            memory: "",
            stage: "",
        }
    }

    /// Of a revision, with its parameters.
    pub fn stored(bundle: &'a Bundle, name: Option<StackName>, given: &'a Given) -> Self {
        Self {
            main: &bundle.main,
            sources: Arc::new(bundle.clone()),
            name,
            given,
            missing: Missing::Refuse,
            environments: &bundle.environments,
            select: bundle.select.as_ref(),
            cloud: bundle.cloud.as_ref(),
            memory: &bundle.memory,
            stage: &bundle.stage,
        }
    }
}

#[derive(Deserialize, Serialize)]
pub struct Compiled {
    pub name: StackName,
    pub plan: Plan,
    /// The parameters that were given, with their declared types.
    pub given: Map<String, Json>,
    /// A failed update is rolled back, unless the operator says not to.
    pub rolls_back: bool,
    /// Of a deploy that is given none.
    pub timeout: Option<Duration>,

    /// The names of the stack file's `stages`.
    pub stages: Vec<String>,
    /// What is valid, and is probably a mistake.
    pub warnings: Vec<Problem>,
}

/// An operator's call for a scaling policy to be applied.
#[derive(Deserialize, Serialize)]
pub struct Trigger {
    pub policy: String,
    /// In milliseconds since the Unix epoch.
    pub at: i64,
}

/// What the controller must know of a parameter before it can compile a stack.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct DeclaredParam {
    pub is_secret: bool,
    /// The controller makes up a value of so many characters.
    pub generated_length: Option<usize>,
}

/// By name.
pub type DeclaredParams = BTreeMap<String, DeclaredParam>;

/// The text of a secret value, or of each value in it.
pub fn leaves(json: &Json) -> Vec<String> {
    match json {
        Json::String(text) => vec![text.clone()],
        Json::Number(number) => vec![number.to_string()],
        Json::Array(items) => items.iter().flat_map(leaves).collect(),
        Json::Object(entries) => entries.values().flat_map(leaves).collect(),
        Json::Null | Json::Bool(_) => Vec::new(),
    }
}
