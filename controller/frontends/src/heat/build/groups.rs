//! ResourceGroup.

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
        let given = policy.only("rolling_update batch_create")?.inner(name)?;
        let batching = Self {
            size: given.only(keys)?.count("max_batch_size", 1, 1..=u32::MAX)?,
            pause: Duration::from_secs_f64(given.number("pause_time", 0.0, 0.0..=86_400.0)?),
            min_in_service: given.count("min_in_service", 0, 0..=u32::MAX)?,
        };
        Ok((!policy.raw(name).is_null()).then_some(batching))
    }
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

impl Builder<'_> {
    pub(super) fn group(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties =
            definition.properties.only("count index_var resource_def removal_policies removal_policies_mode")?;
        let count = properties.count("count", 1, 0..=MAX_RESOURCES as u32)?;
        let variable = properties.text("index_var", "%index%")?;
        if variable.chars().count() < 3 {
            return Err(properties.problem("index_var", "must have at least 3 characters").into());
        }
        let member = properties.require("resource_def")?.inner("resource_def")?;
        let place = self.inside(definition, place)?;
        let kind = self.resolve(
            "",
            &member.only("type properties metadata")?.require("type")?.text("type", "")?,
            &member.at,
            &place,
        )?;
        let mut given = member.inner("properties")?;
        let given_values = Value::from(Map::from_iter(given.values.drain(..).filter(|(_, value)| !value.is_null())));

        let memory =
            self.group_memory(definition, digest::of(python::json(&properties.raw("resource_def"), Keys::Sorted)))?;
        let names = Vec::from_iter(
            (0..).map(|index: usize| index.to_string()).filter(|name| !memory.removed.contains(name)).take(count),
        );
        let creating = Batching::read(&definition.update_policy, "batch_create", "max_batch_size pause_time")?;
        let updating =
            Batching::read(&definition.update_policy, "rolling_update", "max_batch_size pause_time min_in_service")?;
        let (batching, order) = match memory.change {
            Change::New => (creating, names),
            Change::Same => (None, names),
            Change::Other => (updating, names.into_iter().rev().collect()),
        };
        let size = batching
            .as_ref()
            .map_or(count, |batching| batching.size.min(count.saturating_sub(batching.min_in_service)))
            .max(1);

        let mut members = IndexMap::new();
        let mut after = definition.after.clone();
        for (number, batch) in order.chunks(size).enumerate() {
            if let Some(pause) =
                batching.as_ref().map(|batching| batching.pause).filter(|pause| number > 0 && !pause.is_zero())
            {
                let work = Work::Pause { cause: given_values.clone(), first: pause, again: pause, fails: false };
                after = self.add_step(&place.path(&format!("pause-{number}")), Step::new(&definition.at, after, work));
            }
            for name in batch {
                let values = with_index(&given_values, &variable, name);
                self.fuel.charge(&values, &definition.at)?;
                let member = Definition {
                    name: name.clone(),
                    path: place.path(name),
                    kind: kind.clone(),
                    properties: Properties::new(&values, given.node.as_ref(), &given.at)?,
                    metadata: member.typed("metadata", Type::Json)?,
                    update_policy: Properties::new(&Value::Null, None, &definition.at)?,
                    after: after.clone(),
                    ..definition.clone()
                };
                members.insert(name.clone(), self.make(&member, &place)?);
            }
            after = Frontier::of(batch.iter().map(|name| &members[name].done));
        }
        members.sort_by(|a, _, b, _| (a.len(), a).cmp(&(b.len(), b)));

        let references = members.iter().map(|(name, member)| (name.clone(), member.reference.clone()));
        self.built.members.insert(definition.path.clone(), references.collect());
        let complete = !self.program.memory.seed.is_empty() || properties.raw("removal_policies").is_null();
        let attributes = Attributes::Group { members, removed: memory.removed.iter().cloned().collect(), complete };
        self.built.groups.insert(definition.path.clone(), memory);
        Ok(Resource { done: after, ..definition.resource(place.id, attributes) })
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
        Ok(GroupMemory { removed, referred, definition: digest, change })
    }
}
