//! The JSON in the `record` column of each table. The row types here are the database's format, and nothing else is.
//!
//! A row that has the same fields as the type that it stores is declared with serde's `remote`, so the compiler
//! notices when the two differ. Any other row has a conversion each way. A row keeps the field names that it was
//! released with. A new field needs a default, or else a migration in [`crate::upgrade`].

/// Stores a type as a row that was declared with `#[serde(remote)]`.
macro_rules! stored_as {
    ($type:ty, $row:ident) => {
        impl $crate::format::Stored for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                $row::serialize(self, serializer)
            }

            fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                $row::deserialize(deserializer)
            }
        }
    };
}

/// Stores a type as a row that it converts to and from.
macro_rules! converted_to {
    ($type:ty, $row:ty) => {
        impl $crate::format::Stored for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serde::Serialize::serialize(&<$row>::from(self.clone()), serializer)
            }

            fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <$row as serde::Deserialize>::deserialize(deserializer).map(Self::from)
            }
        }
    };
}

/// Stores types in the form that they give themselves. Each is also a document that users or templates see.
macro_rules! stored_as_itself {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Serialize::serialize(self, serializer)
            }

            fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Deserialize::deserialize(deserializer)
            }
        }
    )*};
}

mod fleet;
mod member;
mod placement;
mod run;
mod stack;
mod task;
mod team;

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub trait Stored: Sized {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error>;
    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error>;
}

stored_as_itself!(
    stoker_plan::feed::Document,
    serde_json::Map<String, serde_json::Value>,
    stoker_redaction::Secret,
    std::sync::Arc<stoker_redaction::SecretSet>,
    crate::lease::Controller
);

pub fn to_json(value: &impl Stored) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&Writing(value))
}

pub fn from_json<T: Stored>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).map(|Reading(value)| value)
}

/// For `#[serde(with = "nested")]` on a field that has a row type of its own.
mod nested {
    use super::{Deserializer, Serializer, Stored};

    pub fn serialize<S: Serializer>(value: &impl Stored, serializer: S) -> Result<S::Ok, S::Error> {
        value.serialize(serializer)
    }

    pub fn deserialize<'de, T: Stored, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        T::deserialize(deserializer)
    }
}

struct Writing<'a, T>(&'a T);

struct Reading<T>(T);

impl<T: Stored> Serialize for Writing<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, T: Stored> Deserialize<'de> for Reading<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Self)
    }
}

impl<T: Stored> Stored for Option<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_ref().map(Writing).serialize(serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read: Option<Reading<T>> = Deserialize::deserialize(deserializer)?;
        Ok(read.map(|Reading(value)| value))
    }
}

impl<T: Stored> Stored for Box<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        T::serialize(self, serializer)
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        T::deserialize(deserializer).map(Box::new)
    }
}

impl<T: Stored> Stored for Vec<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter().map(Writing))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read: Vec<Reading<T>> = Deserialize::deserialize(deserializer)?;
        Ok(read.into_iter().map(|Reading(value)| value).collect())
    }
}

impl<K: Ord + Serialize + serde::de::DeserializeOwned, T: Stored> Stored for BTreeMap<K, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(key, value)| (key, Writing(value))))
    }

    fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let read: BTreeMap<K, Reading<T>> = Deserialize::deserialize(deserializer)?;
        Ok(read.into_iter().map(|(key, Reading(value))| (key, value)).collect())
    }
}

#[cfg(test)]
mod tests;
