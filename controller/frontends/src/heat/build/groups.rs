//! ResourceGroup and ResourceChain, and how the members of any group are made.

use std::collections::BTreeMap;
use std::time::Duration;

use indexmap::IndexMap;
use stoker_model::digest;

use super::properties::Properties;
use super::{Builder, Definition, MAX_RESOURCES, Place, Stop};
use crate::heat::memory::{Change, GroupMemory};
use crate::heat::parameter::Type;
use crate::heat::python::{self, Keys};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{Frontier, Step, Work};
use crate::heat::value::{Map, Value};

/// One part of an `update_policy`.
pub struct Batching {
    pub size: usize,
    pub pause: Duration,
    min_in_service: usize,
}

impl Batching {
    /// `keys` are those that it may have.
    pub fn read(policy: &Properties, name: &str, keys: &str) -> Result<Option<Self>, Stop> {
        Self::of(policy.only("rolling_update batch_create")?, name, keys)
    }

    /// From the map under `name`, if there is one.
    pub fn of(policy: &Properties, name: &str, keys: &str) -> Result<Option<Self>, Stop> {
        let given = policy.inner(name)?;
        let batching = Self {
            size: given.only(keys)?.count("max_batch_size", 1, 1..=u32::MAX)?,
            pause: Duration::from_secs_f64(given.number("pause_time", 0.0, 0.0..=86_400.0)?),
            min_in_service: given.count("min_in_service", 0, 0..=u32::MAX)?,
        };
        Ok((!policy.raw(name).is_null()).then_some(batching))
    }
}

/// The members of a group that are to be made.
pub(super) struct Members {
    /// In the order of their turns.
    pub names: Vec<String>,
    /// Each one's `type`, `properties` and `metadata`.
    pub resource: Properties,
    /// Stands for a member's name in its properties.
    pub index_variable: Option<String>,
    /// Without it, all take their turn at once.
    pub batching: Option<Batching>,
}

pub(super) fn digest_of(resource: &Value) -> String {
    digest::of(python::json(resource, Keys::Sorted))
}

/// In values, and not in keys.
fn with_index(value: &Value, variable: &str, index: &str) -> Value {
    match value {
        Value::Text(text) if text.contains(variable) => text.replace(variable, index).into(),
        Value::List(items) => items.iter().map(|item| with_index(item, variable, index)).collect(),
        Value::Map(map) => map.iter().map(|(key, item)| (key.clone(), with_index(item, variable, index))).collect(),
        _ => value.clone(),
    }
}

impl Definition {
    /// One that is within this group.
    fn member(
        &self,
        name: &str,
        place: &Place,
        kind: String,
        properties: Properties,
        after: Frontier,
    ) -> Result<Self, Stop> {
        Ok(Self {
            name: name.into(),
            path: place.path(name),
            kind,
            properties,
            metadata: Map::new().into(),
            update_policy: Properties::new(&Value::Null, None, &self.at)?,
            after,
            ..self.clone()
        })
    }
}

impl Builder<'_> {
    pub(super) fn group(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties =
            definition.properties.only("count index_var resource_def removal_policies removal_policies_mode")?;
        let count = properties.count("count", 1, 0..=MAX_RESOURCES as u32)?;
        let variable = properties.text("index_var", "%index%")?;
        if variable.chars().count() < 3 {
            return Err(properties.problem("index_var", "must have at least 3 characters").into());
        }
        let resource = properties.require("resource_def")?.inner("resource_def")?;
        let memory = self.group_memory(definition, digest_of(&properties.raw("resource_def")))?;
        let names = Vec::from_iter(
            (0..).map(|index: usize| index.to_string()).filter(|name| !memory.removed.contains(name)).take(count),
        );
        let creating = Batching::read(&definition.update_policy, "batch_create", "max_batch_size pause_time")?;
        let updating =
            Batching::read(&definition.update_policy, "rolling_update", "max_batch_size pause_time min_in_service")?;
        if updating.is_some() {
            self.built.rolling_groups.push(definition.path.clone());
        }
        let (batching, names) = match memory.change {
            Change::New => (creating, names),
            Change::Same => (None, names),
            Change::Other => (updating, names.into_iter().rev().collect()),
        };
        let place = self.inside(definition, place)?;
        let (members, done) = self.make_members(
            definition,
            &place,
            Members { names, resource, index_variable: Some(variable), batching },
        )?;

        let references = members.iter().map(|(name, member)| (name.clone(), member.reference.clone()));
        self.built.members.insert(definition.path.clone(), references.collect());
        let complete = !self.program.memory.seed.is_empty() || properties.raw("removal_policies").is_null();
        let attributes = Attributes::Group { members, removed: memory.removed.iter().cloned().collect(), complete };
        self.built.groups.insert(definition.path.clone(), memory);
        Ok(Resource { done, ..definition.resource(place.id, attributes) })
    }

    /// Gives them in the order of their numbers, and what comes after the last batch. `place` is within the group.
    pub(super) fn make_members(
        &mut self,
        group: &Definition,
        place: &Place,
        Members { names, resource, index_variable, batching }: Members,
    ) -> Result<(IndexMap<String, Resource>, Frontier), Stop> {
        let kind = resource.only("type properties metadata")?.require("type")?.text("type", "")?;
        let kind = self.resolve("", &kind, &resource.at, place)?;
        let mut given = resource.inner("properties")?;
        let given_values = Value::from(Map::from_iter(given.values.drain(..).filter(|(_, value)| !value.is_null())));
        let size = batching
            .as_ref()
            .map_or(names.len(), |batching| batching.size.min(names.len().saturating_sub(batching.min_in_service)));
        let pause = batching.map_or(Duration::ZERO, |batching| batching.pause);

        let mut members = IndexMap::new();
        let mut after = group.after.clone();
        for (number, batch) in names.chunks(size.max(1)).enumerate() {
            if number > 0 && !pause.is_zero() {
                let work = Work::Pause { cause: given_values.clone(), first: pause, again: pause, fails: false };
                after = self.add_step(&place.path(&format!("pause-{number}")), Step::new(&group.at, after, work));
            }
            for name in batch {
                let values = index_variable
                    .as_ref()
                    .map_or(given_values.clone(), |variable| with_index(&given_values, variable, name));
                self.fuel.charge(&values, &group.at)?;
                let properties = Properties::new(&values, given.node.as_ref(), &given.at)?;
                let member = Definition {
                    metadata: resource.typed("metadata", Type::Json)?,
                    ..group.member(name, place, kind.clone(), properties, after.clone())?
                };
                members.insert(name.clone(), self.make(&member, place)?);
            }
            after = Frontier::of(batch.iter().map(|name| &members[name].done));
        }
        members.sort_by(|a, _, b, _| (a.len(), a).cmp(&(b.len(), b)));
        Ok((members, after))
    }

    pub(super) fn chain(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties =
            definition.properties.only("resources concurrent resource_properties")?.require("resources")?;
        let is_concurrent = properties.boolean("concurrent")?;
        let place = self.inside(definition, place)?;
        let mut members = IndexMap::<_, Resource>::new();
        for (number, kind) in properties.whole("resources", Type::List)?.list().into_iter().flatten().enumerate() {
            let kind = self.resolve("", &python::text(kind), &properties.at, &place)?;
            let previous = if is_concurrent { None } else { members.last() };
            let after = previous.map_or(&definition.after, |(_, previous)| &previous.done).clone();
            let member = definition.member(
                &number.to_string(),
                &place,
                kind,
                properties.inner("resource_properties")?,
                after,
            )?;
            members.insert(member.name.clone(), self.make(&member, &place)?);
        }
        let done = Frontier::of(members.values().map(|member| &member.done).chain([&definition.after]));
        Ok(Resource {
            done,
            ..definition.resource(place.id, Attributes::Group { members, removed: Vec::new(), complete: true })
        })
    }

    /// A removed member's name is never used again, unless the mode is `update`.
    fn group_memory(&self, definition: &Definition, digest: String) -> Result<GroupMemory, Stop> {
        let properties = &definition.properties;
        let known = self.program.memory.groups.get(&definition.path);
        let appends = properties.choice("removal_policies_mode", &["append", "update"])? == "append";
        let mut named = Vec::new();
        for policy in properties.each("removal_policies")? {
            named.extend(
                policy
                    .only("resource_list")?
                    .whole("resource_list", Type::List)?
                    .list()
                    .into_iter()
                    .flatten()
                    .map(python::text),
            );
        }
        let (known, members) = match (known, &self.knowledge.before) {
            (None, _) => {
                return Ok(GroupMemory {
                    removed: named.into_iter().collect(),
                    definition: digest,
                    ..GroupMemory::default()
                });
            }
            (Some(known), None) => return Ok(known.clone()),
            (Some(known), Some(before)) => (known, before.get(&definition.path).cloned().unwrap_or_default()),
        };
        let (names, references): (Vec<_>, Vec<_>) =
            named.into_iter().partition(|given| known.removed.contains(given) || members.contains_key(given));
        let member = |given: String| {
            let found = || members.iter().find(|(_, reference)| reference.text() == Some(&given)).map(|(name, _)| name);
            known.referred.get(&given).or_else(found).cloned().map(|name| (given, name))
        };
        let referred = BTreeMap::from_iter(references.into_iter().filter_map(member));
        let removed_before = if appends { known.removed.clone() } else { Default::default() };
        let removed = names.into_iter().chain(referred.values().cloned()).chain(removed_before).collect();
        let change = if known.definition == digest { Change::Same } else { Change::Other };
        Ok(GroupMemory { removed, referred, definition: digest, change, scaling: None })
    }
}
