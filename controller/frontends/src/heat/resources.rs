//! What `get_resource` and `get_attr` give.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use stoker_model::problem::{Location, Problem, suggestion};

use super::steps::Frontier;
use super::value::{Gap, Map, Value};

pub struct Resource {
    pub name: String,
    pub reference: Value,
    pub attributes: Attributes,
    /// What a resource that depends on it comes after.
    pub done: Frontier,
}

pub enum Attributes {
    /// These, and no other.
    Known(Map),
    /// These, and others that only the cloud would know.
    Partial(Map),
    /// Whatever is asked for has this value.
    Any(Value),
    /// Its node is on every network, at its one address.
    Server {
        known: Map,
        networks: Vec<Value>,
        address: Value,
        port: Value,
    },
    /// An output that cannot be evaluated is an error only when it is read.
    Nested {
        outputs: IndexMap<String, Result<Value, Problem>>,
        resources: BTreeMap<String, Resource>,
    },
    /// If it is not `complete`, the members that earlier revisions removed are not known.
    Group {
        members: IndexMap<String, Resource>,
        removed: Vec<String>,
        complete: bool,
    },
    /// An AutoScalingGroup's members, the oldest first.
    Scaling(IndexMap<String, Resource>),
    Deployments(IndexMap<String, Resource>),
}

pub fn unknowable(what: String, at: &Location) -> Gap {
    Gap { unknowable: Some(at.problem(format!("only the cloud would know {what}"))), ..Gap::default() }
}

impl Resource {
    pub fn is_group(&self) -> bool {
        matches!(self.attributes, Attributes::Group { .. } | Attributes::Scaling(_) | Attributes::Deployments(_))
    }

    /// `path` starts with the attribute's name. An empty one gives a map of them all.
    pub fn attribute(&self, path: &[Value], at: &Location) -> Result<Value, Problem> {
        let Some((first, rest)) = path.split_first() else { return self.all_attributes(at) };
        let Some(name) = first.text() else {
            return Gap::of([first]).map(Value::from).ok_or_else(|| at.problem("an attribute's name is text"));
        };
        let unknown = |known: Vec<&str>| {
            at.problem(format!("{} has no attribute `{name}`{}", self.name, suggestion(name, known)))
        };
        let from_cloud = || Value::from(unknowable(format!("the attribute `{name}` of {}", self.name), at));
        let inner = |find: &dyn Fn(&str) -> Option<Result<Value, Problem>>| {
            let member = name.split('.').nth(1).unwrap_or_default();
            find(member).unwrap_or_else(|| Err(at.problem(format!("{} has no resource `{member}`", self.name))))
        };
        let of_inner = |inner: &Resource| match Vec::from_iter(
            name.splitn(3, '.').skip(2).map(Value::from).chain(rest.iter().cloned()),
        ) {
            path if path.is_empty() => Ok(inner.reference.clone()),
            path => inner.attribute(&path, at),
        };
        let by_name = |members: &IndexMap<String, Resource>, path: &[Value]| {
            members
                .iter()
                .map(|(name, member)| Ok((name.as_str(), member.attribute(path, at)?)))
                .collect::<Result<Value, Problem>>()
        };
        let value = match (&self.attributes, name) {
            (Attributes::Any(value), _) => value.clone(),
            (Attributes::Known(known) | Attributes::Partial(known) | Attributes::Server { known, .. }, _)
                if known.contains_key(first) =>
            {
                known[first].clone()
            }
            (Attributes::Server { networks, address, port, .. }, "networks" | "addresses") => {
                let version = address
                    .text()
                    .map_or(address.clone(), |address| Value::Int(if address.contains(':') { 6 } else { 4 }));
                let described = [
                    ("addr", address.clone()),
                    ("version", version),
                    ("port", port.clone()),
                    ("OS-EXT-IPS:type", "fixed".into()),
                ];
                let on_each = Value::from(vec![if name == "networks" {
                    address.clone()
                } else {
                    described.into_iter().collect()
                }]);
                return Ok(match rest {
                    [] => networks.iter().map(|network| (network.clone(), on_each.clone())).collect(),
                    [_, rest @ ..] => on_each.select(rest),
                });
            }
            (Attributes::Partial(_), _)
            | (Attributes::Server { .. }, "show" | "instance_name" | "console_urls" | "os_collect_config") => {
                from_cloud()
            }
            (Attributes::Nested { outputs, .. }, _) if outputs.contains_key(name) => outputs[name].clone()?,
            (_, "show") => Value::Null,
            (Attributes::Known(known) | Attributes::Server { known, .. }, _) => {
                return Err(unknown(known.keys().filter_map(Value::text).collect()));
            }
            (Attributes::Nested { resources, .. }, _) if name.starts_with("resource.") => {
                return inner(&|name| resources.get(name).map(of_inner));
            }
            (Attributes::Nested { outputs, .. }, _) => {
                return Err(unknown(outputs.keys().map(String::as_str).collect()));
            }
            (Attributes::Group { members, complete, .. }, _) if name.starts_with("resource.") => {
                return inner(&|name| members.get(name).map(of_inner).or((!complete).then(|| Ok(Gap::unset().into()))));
            }
            (Attributes::Group { members, .. } | Attributes::Scaling(members), "refs") => {
                members.values().map(|member| member.reference.clone()).collect()
            }
            (Attributes::Group { members, .. } | Attributes::Scaling(members), "refs_map") => {
                members.iter().map(|(name, member)| (name.as_str(), member.reference.clone())).collect()
            }
            (Attributes::Group { removed, .. }, "removed_rsrc_list") => {
                removed.iter().map(|name| Value::from(name.as_str())).collect()
            }
            (Attributes::Group { .. }, "attributes") if rest.is_empty() => {
                return Err(at.problem("`attributes` must be followed by an attribute's name"));
            }
            (Attributes::Group { members, .. }, "attributes") => return by_name(members, rest),
            (Attributes::Group { members, .. }, _) => {
                return members.values().map(|member| member.attribute(path, at)).collect();
            }
            (Attributes::Scaling(members), "current_size") => Value::Int(members.len() as i128),
            (Attributes::Scaling(members), "outputs") if !rest.is_empty() => return by_name(members, rest),
            (Attributes::Scaling(members), "outputs_list") if !rest.is_empty() => {
                return members.values().map(|member| member.attribute(rest, at)).collect();
            }
            // Its members are counted from the oldest, whatever their names.
            (Attributes::Scaling(members), _) if name.starts_with("resource.") => {
                return inner(&|position| {
                    members.get_index(position.parse().ok()?).map(|(_, member)| of_inner(member))
                });
            }
            (Attributes::Scaling(_), _) => {
                return Err(unknown(vec!["current_size", "refs", "refs_map", "outputs", "outputs_list"]));
            }
            (Attributes::Deployments(members), "deploy_stdouts" | "deploy_stderrs" | "deploy_status_codes") => {
                by_name(members, &[name[..name.len() - 1].into()])?
            }
            (Attributes::Deployments(members), _) => by_name(members, &path[..1])?,
        };
        Ok(value.select(rest))
    }

    fn all_attributes(&self, at: &Location) -> Result<Value, Problem> {
        let names: Vec<&str> = match &self.attributes {
            Attributes::Any(value) => return Ok(if value.is_gap() { value.clone() } else { Map::new().into() }),
            Attributes::Partial(_) => return Ok(unknowable(format!("the attributes of {}", self.name), at).into()),
            Attributes::Known(known) => return Ok(known.clone().into()),
            Attributes::Server { known, .. } => {
                known.keys().filter_map(Value::text).chain(["networks", "addresses"]).collect()
            }
            Attributes::Nested { outputs, .. } => outputs.keys().map(String::as_str).collect(),
            Attributes::Group { .. } => vec!["refs", "refs_map", "removed_rsrc_list"],
            Attributes::Scaling(_) => vec!["current_size", "refs", "refs_map"],
            Attributes::Deployments(_) => vec!["deploy_stdouts", "deploy_stderrs", "deploy_status_codes"],
        };
        names.into_iter().map(|name| Ok((name, self.attribute(&[name.into()], at)?))).collect()
    }
}
