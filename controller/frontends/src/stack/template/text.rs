//! The text of a value.

use minijinja::value::{Value, ValueKind};

use super::extent::is_collection;

/// Configuration files want `true`, nothing and JSON, where Python prints `True`, `None` and single quotes.
///
/// The value must be within the limits of [`super::extent::Extent`].
pub fn print(value: &Value) -> String {
    match value.kind() {
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::None => String::new(),
        _ if is_collection(value) => serde_json::to_string(value).unwrap_or_else(|_| value.to_string()),
        _ => value.to_string(),
    }
}
