//! Shows what a Heat template declares and Stoker does not carry out.

use std::collections::BTreeMap;

use serde_json::{Value as Json, json};
use stoker_proto::Unmanaged;

use super::text;

pub fn json(all: &[Unmanaged]) -> Json {
    all.iter().map(|it| json!({"name": it.name, "type": it.r#type, "property": it.property})).collect()
}

/// A line for each type of resource, and for each property. It is empty if there are none.
pub fn text(all: &[Unmanaged]) -> String {
    let mut types = BTreeMap::<_, Vec<_>>::new();
    let mut properties = BTreeMap::<_, Vec<_>>::new();
    for Unmanaged { name, r#type, property } in all {
        match property {
            None => types.entry(r#type).or_default().push(name.as_str()),
            Some(property) => properties.entry(property).or_default().push(name.as_str()),
        }
    }
    let row = |(key, names): (&&String, &Vec<&str>)| {
        format!("  {}\t{}", text::harmless(key), text::harmless(&text::some_of(names)))
    };
    let sections = [("Not managed, since these belong to the cloud:", types), ("Ignored properties:", properties)];
    let filled = sections.iter().filter(|(_, rows)| !rows.is_empty());
    Vec::from_iter(filled.map(|(heading, rows)| format!("{heading}\n{}", text::table(rows.iter().map(row))))).join("\n")
}
