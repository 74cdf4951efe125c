//! Environment files: values for parameters, and what stands for each type of resource.

use std::collections::BTreeMap;

use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::Node;

use super::document::{self, name};
use super::parameter::Type;
use super::template::{self, Files, Template};
use super::value::{Map, Value};

const SECTIONS: [&str; 7] = [
    "parameters",
    "parameter_defaults",
    "resource_registry",
    "parameter_merge_strategies",
    "encrypted_param_names",
    "event_sinks",
    "security_groups",
];

/// By parameter, with where it was given.
pub type Values = BTreeMap<String, (Value, Location)>;

#[derive(Default)]
pub struct Environment {
    pub parameters: Values,
    pub defaults: Values,
    pub registry: Registry,
    /// By name, the properties of the groups that a cloud would have had already. Heat has no such section.
    pub security_groups: BTreeMap<String, Node>,
}

/// A target is a type, or the path of a template.
#[derive(Clone, Default)]
pub struct Registry {
    types: BTreeMap<String, String>,
    /// Those for one resource, by its name.
    resources: BTreeMap<String, Registry>,
}

impl Environment {
    /// `main` says which types the parameters have, for merging them.
    pub fn read(paths: &[String], files: &Files, main: &Template) -> Result<Self, Problem> {
        let mut environment = Self::default();
        let mut strategies = BTreeMap::new();
        for path in paths {
            let root = document::parse(path, &files.text(path, &Location::new(path, 0))?)?;
            document::only(&root, "an environment", &SECTIONS)?;
            if let Some((key, _)) = root.entries()?.iter().find(|(_, section)| section.is_null()) {
                return Err(key.at.problem(format!("the section {} is empty", name(key))));
            }
            let named = |key: &str| root.get("parameter_merge_strategies")?.get(key)?.text().map(String::from);
            for (section, values) in
                [("parameters", &mut environment.parameters), ("parameter_defaults", &mut environment.defaults)]
            {
                for (key, node) in root.get(section).map_or(Ok(&[][..]), Node::entries)? {
                    let parameter = name(key).to_owned();
                    let new = document::value(node);
                    let strategy =
                        named(&parameter).or(strategies.get(&parameter).cloned()).or_else(|| named("default"));
                    let merged = match (values.get(&parameter), main.parameter(&parameter), strategy.as_deref()) {
                        _ if new.is_null() => continue,
                        (Some((old, _)), Some(declared), Some(how @ ("merge" | "deep_merge"))) => {
                            merge(old, &new, declared.kind, how == "deep_merge").ok_or_else(|| {
                                key.at.problem(format!("the values of `{parameter}` cannot be merged"))
                            })?
                        }
                        _ => new,
                    };
                    strategies.extend(strategy.map(|strategy| (parameter.clone(), strategy)));
                    values.insert(parameter, (merged, key.at.clone()));
                }
            }
            for (key, properties) in root.get("security_groups").map_or(Ok(&[][..]), Node::entries)? {
                environment.security_groups.insert(name(key).into(), properties.clone());
            }
            root.get("resource_registry").map_or(Ok(()), |registry| environment.registry.add(registry, path))?;
        }
        Ok(environment)
    }
}

fn merge(old: &Value, new: &Value, kind: Type, deep: bool) -> Option<Value> {
    let typed = |value: &Value| match (kind, value.text()) {
        (Type::Json, Some(text)) => super::python::load(text),
        (Type::List, Some(text)) => Some(super::parameter::split(text)),
        (Type::Number | Type::Boolean, _) => None,
        _ => Some(value.clone()),
    };
    Some(join(&typed(old)?, &typed(new)?, deep))
}

fn join(old: &Value, new: &Value, deep: bool) -> Value {
    match (old, new) {
        (Value::Text(old), Value::Text(new)) => format!("{old}{new}").into(),
        (Value::List(old), Value::List(new)) => old.iter().chain(new.iter()).cloned().collect(),
        (Value::Map(old), Value::Map(new)) => {
            let mut joined = Map::clone(old);
            for (key, value) in new.iter().filter(|(_, value)| !value.is_null()) {
                let value = match old.get(key) {
                    Some(old) if deep => join(old, value, deep),
                    _ => value.clone(),
                };
                joined.insert(key.clone(), value);
            }
            joined.into()
        }
        _ => new.clone(),
    }
}

impl Registry {
    fn add(&mut self, node: &Node, file: &str) -> Result<(), Problem> {
        let base = node
            .get("base_url")
            .and_then(Node::text)
            .map(|base| format!("{}/", base.trim_end_matches('/')))
            .unwrap_or_default();
        for (key, target) in node.entries()? {
            match name(key) {
                "base_url" => {}
                "hooks" | "restricted_actions" => {
                    return Err(key.at.problem(format!("`{}` is not supported", name(key))));
                }
                "resources" => {
                    for (resource, mappings) in target.entries()? {
                        self.resources.entry(name(resource).into()).or_default().add(mappings, file)?;
                    }
                }
                kind if target.is_null() => {
                    self.types.remove(kind);
                }
                kind => {
                    let text = target.text().ok_or_else(|| target.expected("a type or a template's path"))?;
                    let located =
                        || template::locate(file, &format!("{base}{text}")).map_err(|cause| target.at.problem(cause));
                    self.types.insert(kind.into(), if template::is_file(text) { located()? } else { text.into() });
                }
            }
        }
        Ok(())
    }

    pub fn templates(&self) -> Vec<String> {
        let own = self.types.values().filter(|target| template::is_file(target)).cloned();
        own.chain(self.resources.values().flat_map(Self::templates)).collect()
    }

    /// Follows the mappings. Those that lead to one of the templates that the resource is `inside` are passed over,
    /// so that a template can wrap the type that it stands for.
    pub fn resolve(&self, resource: &str, kind: &str, inside: &[String]) -> Option<String> {
        let mut kind = kind.to_owned();
        let own = self.resources.get(resource);
        for _ in 0..100 {
            let exact = own.into_iter().chain([self]).filter_map(|registry| registry.types.get(&kind).cloned());
            let by_prefix = self.types.iter().rev().filter_map(|(pattern, target)| {
                let rest = kind.strip_prefix(pattern.strip_suffix('*')?)?;
                Some(target.strip_suffix('*').map_or(target.clone(), |prefix| format!("{prefix}{rest}")))
            });
            match exact.chain(by_prefix).find(|target| *target != kind && !inside.contains(target)) {
                Some(target) if !template::is_file(&kind) => kind = target,
                _ => return Some(kind),
            }
        }
        None
    }
}
