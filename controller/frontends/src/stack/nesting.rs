//! Enters the modules that a step is nested in, so that its templates read what its own module gives them.

use std::sync::Arc;

use stoker_model::problem::Problem;
use stoker_plan::yaml::Node;

use super::outline::Entry;
use super::reader::Reader;
use super::{binding, rollout};

/// The keys that a step gives to each step of its module, in place of their own.
const INHERITED: [&str; 4] = ["timeout", "retries", "settle", "rollout"];

/// Those of [`INHERITED`] that the parents have, rendered. The outermost come first.
pub type Inherited = Vec<(Node, Node)>;

#[derive(Clone, Copy, PartialEq)]
pub enum Conditions {
    Heeded,
    Ignored,
}

pub type Read<'a, T> = &'a mut dyn FnMut(&mut Reader, &Inherited) -> Result<Option<T>, Problem>;

/// Runs `read` inside the module of the last of `parents`. Gives `None` if a condition on the way is false.
pub fn enter<T>(
    reader: &mut Reader,
    parents: &[Arc<Entry>],
    conditions: Conditions,
    mut inherited: Inherited,
    read: Read<T>,
) -> Result<Option<T>, Problem> {
    let Some((parent, module)) = parents.first().and_then(|parent| Some((parent, parent.module.as_ref()?))) else {
        return read(reader, &inherited);
    };
    let when = |reader: &mut Reader, fields, read: &mut dyn FnMut(&mut Reader) -> _| match conditions {
        Conditions::Heeded => Ok(reader.when(fields, |reader| read(reader))?.flatten()),
        Conditions::Ignored => read(reader),
    };
    with_item_of(parent, reader, |reader| {
        when(reader, &parent.fields, &mut |reader| {
            rollout::read(reader, parent.fields.get("rollout"))?;

            for (key, node) in
                parent.fields.entries.iter().filter(|(key, _)| INHERITED.contains(&key.text().unwrap_or_default()))
            {
                inherited.extend(reader.tree(node)?.map(|node| (key.clone(), node)));
            }
            let params = binding::bind(module, reader, parent.fields.get("with"))?;
            let inside = |reader: &mut Reader| {
                when(reader, &module.fields, &mut |reader| {
                    enter(reader, &parents[1..], conditions, inherited.clone(), read)
                })
            };
            reader.inside(module, &params, Some(&parent.name), inside).map_err(|problem| module.blame_user(problem))
        })
    })
}

pub fn with_item_of<T>(entry: &Entry, reader: &mut Reader, read: impl FnOnce(&mut Reader) -> T) -> T {
    match &entry.item {
        Some(item) => reader.with_item(item, |reader| read(reader)),
        None => read(reader),
    }
}
