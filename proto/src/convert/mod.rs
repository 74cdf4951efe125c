//! Conversions between the messages and the types of `stoker_model`.
//!
//! A node's ledger has fingerprints of encoded steps. So a step must come back from its message with nothing lost, and
//! must encode as it did in every earlier release.

/// Converts both ways between two structs whose fields have the same names.
macro_rules! same_fields {
    ($model:ty, $message:ty, [$($field:ident),*]) => {
        impl From<$model> for $message {
            fn from(value: $model) -> Self {
                Self { $($field: value.$field),* }
            }
        }

        impl From<$message> for $model {
            fn from(value: $message) -> Self {
                Self { $($field: value.$field),* }
            }
        }
    };
}

mod bundle;
mod facts;
mod file;
mod job;
mod protocol;
mod step;
mod transfer;

fn each<T, U: From<T>>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}

fn millis(duration: std::time::Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}
