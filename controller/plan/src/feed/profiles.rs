//! Mesos's disk profiles. The document is a protocol buffer in JSON, so a field may be in camel case or null, an
//! enumeration may be a number, and unknown fields are passed over.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value as Json;
use stoker_model::names::Labels;

/// The labels by which a node says what Mesos would know of its resource provider.
const PLUGIN_TYPE: &str = "csi_plugin_type";
const PROVIDER_TYPE: &str = "resource_provider_type";
const PROVIDER_NAME: &str = "resource_provider_name";

/// In bytes, all together.
const MAX_MOUNT_FLAGS: usize = 4096;

/// CSI's, numbered from 1.
const MODES: [&str; 5] = [
    "SINGLE_NODE_WRITER",
    "SINGLE_NODE_READER_ONLY",
    "MULTI_NODE_READER_ONLY",
    "MULTI_NODE_SINGLE_WRITER",
    "MULTI_NODE_MULTI_WRITER",
];

pub type Profiles = BTreeMap<String, Profile>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Profile {
    #[serde(default, alias = "resourceProviderSelector", skip_serializing_if = "Option::is_none")]
    resource_provider_selector: Option<ProviderSelector>,
    #[serde(default, alias = "csiPluginTypeSelector", skip_serializing_if = "Option::is_none")]
    csi_plugin_type_selector: Option<PluginSelector>,
    #[serde(default, alias = "volumeCapabilities")]
    pub volume_capabilities: Option<Capability>,
    #[serde(default, alias = "createParameters", deserialize_with = "or_default")]
    pub create_parameters: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct ProviderSelector {
    #[serde(default, alias = "resourceProviders", deserialize_with = "or_default")]
    resource_providers: Vec<Provider>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Provider {
    #[serde(default, deserialize_with = "or_default")]
    r#type: String,
    #[serde(default, deserialize_with = "or_default")]
    name: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct PluginSelector {
    #[serde(default, alias = "pluginType", deserialize_with = "or_default")]
    plugin_type: String,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Capability {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    block: Option<Block>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    mount: Option<Mount>,
    #[serde(default, alias = "accessMode")]
    access_mode: Option<AccessMode>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct Block {}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct Mount {
    #[serde(default, alias = "fsType", deserialize_with = "or_default")]
    fs_type: String,
    #[serde(default, alias = "mountFlags", deserialize_with = "or_default")]
    mount_flags: Vec<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
struct AccessMode {
    /// `None` if it is not one of [`MODES`].
    #[serde(default, deserialize_with = "mode")]
    mode: Option<String>,
}

fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

fn mode<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let given = Json::deserialize(from)?;
    Ok(MODES
        .into_iter()
        .zip(1..)
        .find(|(name, number)| given == *name || given == *number)
        .map(|(name, _)| name.into()))
}

pub(super) fn read(document: Json) -> Result<Profiles, String> {
    let Json::Object(mut document) = document else { return Err("it is not a JSON object".into()) };
    let matrix = match document.remove("profile_matrix").or_else(|| document.remove("profileMatrix")) {
        Some(Json::Object(matrix)) => matrix,
        None | Some(Json::Null) => Default::default(),
        Some(_) => return Err("`profile_matrix` is not an object".into()),
    };
    let profile = |(name, json): (String, Json)| {
        let profile = serde_json::from_value(json).map_err(|error| error.to_string()).and_then(Profile::validated);
        profile.map_err(|cause| format!("the profile {name:?}: {cause}")).map(|profile| (name, profile))
    };
    matrix.into_iter().map(profile).collect()
}

impl Profile {
    fn validated(self) -> Result<Self, String> {
        let is_blank = |provider: &Provider| provider.r#type.is_empty() || provider.name.is_empty();
        let flags = |mount: &Mount| mount.mount_flags.iter().map(String::len).sum::<usize>();
        let cause = match (&self.resource_provider_selector, &self.csi_plugin_type_selector, &self.volume_capabilities)
        {
            (None, None, _) | (Some(_), Some(_), _) => {
                "it needs one of `resource_provider_selector` and `csi_plugin_type_selector`"
            }
            (Some(selector), ..) if selector.resource_providers.iter().any(is_blank) => {
                "a resource provider needs a `type` and a `name`"
            }
            (_, Some(selector), _) if selector.plugin_type.is_empty() => "its selector needs a `plugin_type`",
            (.., None) => "it needs `volume_capabilities`",
            (.., Some(Capability { block: Some(_), mount: Some(_), .. })) => "it cannot be both `block` and `mount`",
            (.., Some(Capability { mount: Some(mount), .. })) if flags(mount) > MAX_MOUNT_FLAGS => {
                "its `mount_flags` are over 4 KiB"
            }
            (.., Some(Capability { access_mode: Some(AccessMode { mode: Some(_) }), .. })) => return Ok(self),
            _ => return Err(format!("its `access_mode.mode` must be one of: {}", MODES.join(", "))),
        };
        Err(cause.into())
    }

    pub(super) fn selects(&self, labels: &Labels) -> bool {
        let has = |label: &str, value: &String| labels.get(label) == Some(value);
        let mut providers = self.resource_provider_selector.iter().flat_map(|selector| &selector.resource_providers);
        providers.any(|provider| has(PROVIDER_TYPE, &provider.r#type) && has(PROVIDER_NAME, &provider.name))
            || self.csi_plugin_type_selector.as_ref().is_some_and(|selector| has(PLUGIN_TYPE, &selector.plugin_type))
    }

    /// Volumes have been made by it, so only whom it selects may change.
    pub fn means_the_same(&self, other: &Self) -> bool {
        (&self.volume_capabilities, &self.create_parameters) == (&other.volume_capabilities, &other.create_parameters)
    }
}
