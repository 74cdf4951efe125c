//! A template's file: its version, its sections, and the files that it names.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::{self, Node};

use super::document::{self, name};
use super::parameter::Parameter;
use super::version::{NEWTON, Version};
use crate::input::Sources;
use crate::input::sources::within;

const VERSIONS: [&str; 11] = [
    "2013-05-23",
    "2014-10-16",
    "2015-04-30",
    "2015-10-15",
    "2016-04-08",
    "2016-10-14 newton",
    "2017-02-24 ocata",
    "2017-09-01 pike",
    "2018-03-02 queens",
    "2018-08-31 rocky",
    "2021-04-16 wallaby",
];

pub const MARK: &str = "heat_template_version";

/// The last of each came with Newton.
const SECTIONS: [&str; 7] =
    [MARK, "description", "parameter_groups", "parameters", "resources", "outputs", "conditions"];
const OUTPUT_KEYS: [&str; 3] = ["value", "description", "condition"];
/// The last two did.
const RESOURCE_KEYS: [&str; 9] = [
    "type",
    "properties",
    "metadata",
    "depends_on",
    "deletion_policy",
    "update_policy",
    "description",
    "external_id",
    "condition",
];

pub struct Template {
    pub path: String,
    pub version: Version,
    pub parameters: Vec<Parameter>,
    pub conditions: BTreeMap<String, Node>,
    /// Each with its name.
    pub resources: Vec<(Node, Node)>,
    pub outputs: Vec<(Node, Node)>,
    root: Node,
}

pub fn is_file(kind: &str) -> bool {
    kind.ends_with(".yaml") || kind.ends_with(".template")
}

/// A path or a `file:` URL, as the file `beside` names it.
pub fn locate(beside: &str, named: &str) -> Result<String, String> {
    match named.strip_prefix("file://").unwrap_or(named) {
        url if url.contains("://") => Err("Stoker fetches no URL for a template; save the file beside it".into()),
        path => Ok(within(beside.rsplit_once('/').map_or("", |(folder, _)| folder), path)),
    }
}

impl Template {
    fn read(path: &str, text: &str) -> Result<Self, Problem> {
        let root = document::parse(path, text)?;
        let given = root.get(MARK).ok_or_else(|| root.at.problem(format!("a template needs `{MARK}`")))?;
        let names = VERSIONS.iter().find(|names| names.split(' ').any(|known| given.text() == Some(known)));
        let version = names.and_then(|names| names[..10].replace('-', "").parse().ok()).map(Version);
        let version = version.ok_or_else(|| {
            given.expected(format_args!(
                "one of the versions {}",
                VERSIONS.join(", ").replace(", ", ",").replace(' ', " or ").replace(',', ", ")
            ))
        })?;
        let keys =
            |all: &'static [&'static str], new: usize| &all[..all.len() - if version < NEWTON { new } else { 0 }];
        document::only(&root, "a template of this version", keys(&SECTIONS, 1))?;

        let section = |key| root.get(key).map_or(Ok(&[][..]), Node::entries);
        for (what, entries, keys, required) in [
            ("a resource", section("resources")?, keys(&RESOURCE_KEYS, 2), "type"),
            ("an output", section("outputs")?, keys(&OUTPUT_KEYS, 1), "value"),
        ] {
            for (key, entry) in entries {
                document::only(entry, what, keys)?;
                entry.get(required).ok_or_else(|| key.at.problem(format!("{what} needs a `{required}`")))?;
            }
        }
        let parameters = section("parameters")?.iter().map(|(key, schema)| Parameter::read(key, schema, version));
        Ok(Self {
            path: path.into(),
            version,
            parameters: parameters.collect::<Result<_, _>>()?,
            conditions: section("conditions")?.iter().map(|(key, value)| (name(key).into(), value.clone())).collect(),
            resources: section("resources")?.into(),
            outputs: section("outputs")?.into(),
            root: root.clone(),
        })
    }

    pub fn parameter(&self, name: &str) -> Option<&Parameter> {
        self.parameters.iter().find(|parameter| parameter.name == name)
    }
}

/// Reads each file once.
pub struct Files {
    pub sources: Arc<dyn Sources>,
    texts: Mutex<BTreeMap<String, Arc<str>>>,
    templates: Mutex<BTreeMap<String, Arc<Template>>>,
}

impl Files {
    pub fn new(sources: Arc<dyn Sources>) -> Self {
        Self { sources, texts: Mutex::default(), templates: Mutex::default() }
    }

    /// `at` is where it is named.
    pub fn text(&self, path: &str, at: &Location) -> Result<Arc<str>, Problem> {
        let mut texts = self.texts.lock();
        if let Some(text) = texts.get(path) {
            return Ok(text.clone());
        }
        let named = |cause| at.problem(if *at.file == *path { cause } else { format!("cannot read {path}: {cause}") });
        Ok(texts.entry(path.into()).or_insert(self.sources.text(path).map_err(named)?.into()).clone())
    }

    pub fn template(&self, path: &str, at: &Location) -> Result<Arc<Template>, Problem> {
        let mut templates = self.templates.lock();
        if let Some(template) = templates.get(path) {
            return Ok(template.clone());
        }
        Ok(templates.entry(path.into()).or_insert(Template::read(path, &self.text(path, at)?)?.into()).clone())
    }

    /// Asks for every file that these templates name, whatever their conditions say, so that it goes to the
    /// controller. One that cannot be read fails where it is needed.
    pub fn gather(&self, mut templates: Vec<String>) {
        let mut seen = BTreeSet::new();
        while let Some(path) = templates.pop() {
            let Some(template) =
                seen.insert(path.clone()).then(|| self.template(&path, &Location::default()).ok()).flatten()
            else {
                continue;
            };
            let mut nodes = vec![&template.root];
            while let Some(node) = nodes.pop() {
                let named = |key| locate(&path, node.get(key)?.text()?).ok();
                templates.extend(named("type").filter(|kind| is_file(kind)));
                named("get_file").map(|file| self.text(&file, &node.at));
                match &node.value {
                    yaml::Value::List(items) => nodes.extend(items.iter()),
                    yaml::Value::Map(entries) => nodes.extend(entries.iter().map(|(_, value)| value)),
                    yaml::Value::Scalar { .. } => {}
                }
            }
        }
    }
}
