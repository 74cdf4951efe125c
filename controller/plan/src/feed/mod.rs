//! A feed's document: what its bytes must be, and what a node sees of it.

mod profiles;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};
use stoker_model::digest;
use stoker_model::names::{FeedName, Labels};

pub use self::profiles::{Profile, Profiles};
use crate::yaml;

/// In bytes.
pub const MAX_DOCUMENT: u64 = 4 << 20;

/// The documents that a run renders with.
pub type Documents = BTreeMap<FeedName, Arc<Document>>;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Format {
    Data,
    DiskProfiles,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Document {
    Data(Json),
    /// The active ones.
    Profiles(Profiles),
}

impl Document {
    /// An error is a cause.
    pub fn parse(bytes: &[u8], format: Format) -> Result<Self, String> {
        let text = yaml::clean_text(std::str::from_utf8(bytes).map_err(|_| "it is not UTF-8 text")?);
        let as_json = || serde_json::from_str(&text).map_err(|error| format!("it is not valid JSON: {error}"));
        match format {
            Format::DiskProfiles => profiles::read(as_json()?).map(Self::Profiles),
            // Much that is broken JSON would pass for YAML.
            Format::Data if text.trim_start().starts_with(['{', '[']) => as_json().map(Self::Data),
            Format::Data => match yaml::parse("document", &text).map_err(|problem| problem.to_string())?.to_json() {
                data @ (Json::Object(_) | Json::Array(_)) => Ok(Self::Data(data)),
                _ => Err("it is neither a map nor a list".into()),
            },
        }
    }

    /// The same for two documents that differ only in layout or in the order of their keys.
    pub fn digest(&self) -> String {
        let mut content = self.view(None);
        content.sort_all_objects();
        digest::of(format!("{} {content}", self.varies()))
    }

    /// Whether nodes see different parts of it.
    pub fn varies(&self) -> bool {
        matches!(self, Self::Profiles(_))
    }

    /// What a node with these labels sees, or without any, all of it.
    pub fn view(&self, labels: Option<&Labels>) -> Json {
        match self {
            Self::Data(data) => data.clone(),
            Self::Profiles(_) => json!({"profile_matrix": self.profiles(labels).collect::<BTreeMap<_, _>>()}),
        }
    }

    pub fn profiles(&self, labels: Option<&Labels>) -> impl Iterator<Item = (&String, &Profile)> {
        let all = if let Self::Profiles(profiles) = self { Some(profiles) } else { None };
        all.into_iter().flatten().filter(move |(_, profile)| labels.is_none_or(|labels| profile.selects(labels)))
    }
}

#[cfg(test)]
mod tests;
