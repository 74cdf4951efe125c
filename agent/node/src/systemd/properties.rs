//! Reads values out of a unit's D-Bus properties. One that the unit's type or systemd's version lacks reads as empty.

use std::collections::HashMap;

use zbus::zvariant::{OwnedObjectPath, OwnedValue, Value};

pub(super) struct Properties(pub HashMap<String, OwnedValue>);

impl Properties {
    pub fn get<T: TryFrom<OwnedValue>>(&self, name: &str) -> Option<T> {
        T::try_from(self.0.get(name)?.try_clone().ok()?).ok()
    }

    pub fn text(&self, name: &str) -> &str {
        self.0.get(name).and_then(|value| <&str>::try_from(value).ok()).unwrap_or_default()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name).unwrap_or_default()
    }

    pub fn names(&self, name: &str) -> Vec<String> {
        self.get(name).unwrap_or_default()
    }

    /// The first string in a nest of arrays and structures, such as the program of `ExecStart`.
    pub fn first_text(&self, name: &str) -> Option<&str> {
        fn first<'a>(value: &'a Value) -> Option<&'a str> {
            match value {
                Value::Str(text) => Some(text.as_str()).filter(|text| !text.is_empty()),
                Value::Array(items) => first(items.first()?),
                Value::Structure(structure) => first(structure.fields().first()?),
                _ => None,
            }
        }
        first(self.0.get(name)?)
    }

    pub fn has_job(&self) -> bool {
        self.get::<(u32, OwnedObjectPath)>("Job").is_some_and(|(id, _)| id != 0)
    }
}
