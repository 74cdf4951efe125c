//! Holds what a template reads against what the stack declares, without rendering it.

use std::collections::BTreeSet;

use stoker_model::facts::ALL_FACTS;
use stoker_model::names::FeedName;
use stoker_model::problem::suggestion;

use super::outline::Outline;
use super::params::Params;
use super::scope::Scope;
use super::template::CONTEXT;

const NODE_KEYS: [&str; 5] = ["name", "address", "labels", "facts", "index"];
const FACTS: [&str; 16] = [
    "fqdn",
    "interfaces",
    "os_family",
    "os_codename",
    "kernel",
    "virtualization",
    "addresses",
    "hostname",
    "os",
    "os_version",
    "architecture",
    "cpus",
    "memory",
    "boot_id",
    "agent_version",
    "package_manager",
];

/// The names that are in scope at one place in a stack.
pub struct Names<'a> {
    pub outline: &'a Outline,
    pub params: &'a Params,
    pub scope: &'a Scope,
    /// Of the step that is being read. Only the steps above it can be read.
    pub position: usize,
    pub node: bool,
    /// Inside a module that has steps: the name of the step that uses it.
    pub module_step: Option<&'a str>,
}

/// What a template's value depends on.
#[derive(Default)]
pub struct Dependence {
    pub steps: BTreeSet<usize>,
    pub outputs_of: BTreeSet<usize>,
    pub feeds: BTreeSet<FeedName>,
    pub nodes: bool,
    /// It reads a value that is not known here, such as a parameter that is not set.
    pub is_unknown: bool,
    pub secret: bool,
    /// The names of the secret parameters that it reads.
    pub secret_params: BTreeSet<String>,
    /// `address` for `node.address`, `NAME` for `node.facts.NAME`, and [`ALL_FACTS`] where whole nodes are read.
    pub facts: BTreeSet<String>,
}

impl Names<'_> {
    /// Adds what `path` depends on. An error is a message.
    pub fn follow(&self, path: &[String], dependence: &mut Dependence) -> Result<(), String> {
        // A map's method reads all of it.
        let key = |at: usize| path.get(at).map(String::as_str);
        let is_method = |name| matches!(name, "items" | "keys" | "values" | "get");
        let unknown = |at: usize, known: Vec<&str>| {
            let name = key(at).unwrap_or_default();
            let hint =
                match known.iter().find(|known| known.strip_prefix(name).is_some_and(|rest| rest.starts_with('-'))) {
                    Some(dashed) => format!("; a name with a dash is written {}['{dashed}']", path[..at].join(".")),
                    None => suggestion(name, known),
                };
            Err(format!("`{}` is undefined{hint}", path[..=at].join(".")))
        };
        let among = |at: usize, known: Vec<&str>| match key(at) {
            Some(name) if !known.contains(&name) && !is_method(name) => unknown(at, known),
            _ => Ok(()),
        };
        match key(0).unwrap_or_default() {
            "params" => {
                let named = key(1).filter(|name| self.params.get(name).is_some());
                if named.is_none() {
                    among(1, self.params.iter().map(|(name, _)| name.as_str()).collect())?;
                }
                for (name, binding) in self.params.iter().filter(|(name, _)| named.is_none_or(|named| named == *name)) {
                    dependence.is_unknown |= binding.value.is_none();
                    dependence.secret |= binding.secret;
                    dependence.secret_params.extend(binding.secret.then(|| name.clone()));
                }
            }
            "secret_params" => {}
            "node" if self.node => {
                among(1, NODE_KEYS.into())?;
                if key(1) == Some("facts") {
                    among(2, FACTS.into())?;
                }
                dependence.nodes = true;
                let fact = match (key(1), key(2)) {
                    (Some("name" | "index" | "labels"), _) => None,
                    (Some("address"), _) => Some("address"),
                    (Some("facts"), Some(fact)) if !is_method(fact) => Some(fact),
                    _ => Some(ALL_FACTS),
                };
                dependence.facts.extend(fact.map(String::from));
            }
            "peers" if self.node => {
                dependence.nodes = true;
                dependence.facts.insert(ALL_FACTS.into());
            }
            name @ ("node" | "peers") => {
                return Err(format!("`{name}` is undefined here; only a step's own parts have it"));
            }
            "groups" => {
                among(1, self.outline.groups.iter().map(|group| &*group.name).collect())?;
                dependence.facts.insert(ALL_FACTS.into());
                dependence.nodes = true;
            }
            "feeds" => {
                let named =
                    key(1).filter(|name| !is_method(name)).ok_or("name the feed that is read, as in `feeds.NAME`")?;
                dependence.feeds.insert(named.parse::<FeedName>().map_err(|bad| bad.to_string())?);
                // What a node sees of it may depend on the node, and only a server has it.
                dependence.nodes = true;
                dependence.is_unknown |= self.scope.stand_in;
            }
            "steps" => match key(1).filter(|name| self.outline.has_step(self.module_step, name)) {
                Some(name) => {
                    let step = self.outline.step_to_read(self.module_step, name, self.position)?;
                    among(2, vec!["outputs", "nodes"])?;
                    if key(2) == Some("outputs") {
                        among(3, self.outline.steps[step].outputs.iter().map(|output| output.name.as_str()).collect())?;
                    }
                    dependence.steps.insert(step);
                    if key(2) != Some("outputs") {
                        dependence.facts.insert(ALL_FACTS.into());
                    }
                    if key(2) != Some("nodes") {
                        self.follow_outputs(
                            step,
                            key(3).filter(|name| key(2) == Some("outputs") && !is_method(name)),
                            dependence,
                        );
                    }
                }
                None => {
                    among(1, self.outline.names_above(self.module_step, self.position))?;
                    dependence.steps.extend(0..self.position);
                    dependence.facts.insert(ALL_FACTS.into());
                    (0..self.position).for_each(|step| self.follow_outputs(step, None, dependence));
                }
            },
            name if self.params.get(name).is_some() => {
                return Err(format!("`{name}` is undefined; the parameter is written `params.{name}`"));
            }
            name if name.starts_with("ansible_") || name == "inventory_hostname" => {
                return Err(format!("`{name}` is undefined; a node is described by `node.name` and `node.facts`"));
            }
            _ => return unknown(0, CONTEXT.into()),
        }
        Ok(())
    }

    /// Adds one output of a step, or all of them.
    fn follow_outputs(&self, step: usize, only: Option<&str>, dependence: &mut Dependence) {
        for output in
            self.outline.steps[step].outputs.iter().filter(|output| only.is_none_or(|name| name == output.name))
        {
            dependence.outputs_of.extend(output.value.is_none().then_some(step));
            dependence.secret |= output.secret || self.scope.holds_secret(step, &output.name);
        }
    }
}
