//! A value as Heat's engine has it, which is as Python does, with gaps for what is not known yet.

pub mod python;

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value as Json;
use stoker_model::problem::Problem;

pub type Map = IndexMap<Value, Value>;

/// In a sketch, it stands for text that is not known yet.
pub const UNKNOWN: &str = "not-known-yet";

/// A resource's name, after those of the resources that it is nested in.
pub type Path = Arc<str>;

#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(Arc<str>),
    List(Arc<Vec<Value>>),
    Map(Arc<Map>),
    Gap(Arc<Gap>),
}

/// What a value waits for. With no field set, that is a server's node.
#[derive(Clone, Debug, Default)]
pub struct Gap {
    /// The steps whose results it needs.
    pub reads: BTreeSet<Path>,
    /// The wait handles whose `curl_cli` goes into it.
    pub handles: BTreeSet<Path>,
    /// It never will be known.
    pub unknowable: Option<Problem>,
    /// It needs a parameter that `check` was not given.
    pub unset: bool,
    /// It is text, and not empty, as an address is.
    pub is_word: bool,
    /// It is nothing but this server's address.
    pub address_of: Option<Path>,
    /// Text that it will be much like.
    pub sketch: Option<Arc<str>>,
}

impl Gap {
    pub fn word() -> Self {
        Self { is_word: true, ..Self::default() }
    }

    pub fn unset() -> Self {
        Self { unset: true, ..Self::default() }
    }

    pub fn reading(step: &Path) -> Self {
        Self { reads: [step.clone()].into(), ..Self::default() }
    }

    /// All that these values wait for, if they do.
    pub fn of<'a>(values: impl IntoIterator<Item = &'a Value>) -> Option<Self> {
        let mut next = Vec::from_iter(values);
        let mut all = None::<Self>;
        while let Some(value) = next.pop() {
            match value {
                Value::List(items) => next.extend(items.iter()),
                Value::Map(map) => next.extend(map.iter().flat_map(|(key, value)| [key, value])),
                Value::Gap(gap) => {
                    let all = all.get_or_insert_default();
                    all.reads.extend(gap.reads.iter().cloned());
                    all.handles.extend(gap.handles.iter().cloned());
                    all.unknowable = gap.unknowable.clone().or(all.unknowable.take());
                    all.unset |= gap.unset;
                }
                _ => {}
            }
        }
        all
    }
}

impl Value {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Its text, or what that will be much like.
    pub fn sketch(&self) -> Option<&str> {
        if let Self::Gap(gap) = self { gap.sketch.as_deref() } else { self.text() }
    }

    /// With each gap's sketch in its place, or else [`UNKNOWN`].
    pub fn sketched(&self) -> Self {
        match self {
            Self::Gap(_) => self.sketch().unwrap_or(UNKNOWN).into(),
            Self::List(items) => items.iter().map(Self::sketched).collect(),
            Self::Map(map) => map.iter().map(|(key, item)| (key.sketched(), item.sketched())).collect(),
            other => other.clone(),
        }
    }

    pub fn list(&self) -> Option<&[Self]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub fn map(&self) -> Option<&Map> {
        if let Self::Map(map) = self { Some(map) } else { None }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        self.map()?.get(&Self::from(key))
    }

    /// A boolean is one too.
    pub fn integer(&self) -> Option<i128> {
        match self {
            Self::Int(number) => Some(*number),
            Self::Bool(truth) => Some(i128::from(*truth)),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<f64> {
        if let Self::Float(number) = self { Some(*number) } else { self.integer().map(|number| number as f64) }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_gap(&self) -> bool {
        matches!(self, Self::Gap(_))
    }

    pub fn length(&self) -> Option<usize> {
        self.text().map(|text| text.chars().count()).or(self.list().map(<[_]>::len)).or(self.map().map(Map::len))
    }

    pub fn is_true(&self) -> bool {
        !self.is_null() && self.length() != Some(0) && self.number() != Some(0.0)
    }

    /// Python's `self[key]`.
    pub fn item(&self, key: &Self) -> Option<Self> {
        let position = || {
            let index = key.integer()?;
            let length = self.length()? as i128;
            usize::try_from(if index < 0 { index + length } else { index }).ok()
        };
        match self {
            _ if self.is_gap() || key.is_gap() => Gap::of([self, key]).map(Self::from),
            Self::Map(map) if key.text().is_some() || key.integer().is_some() => map.get(key).cloned(),
            Self::List(items) => items.get(position()?).cloned(),
            Self::Text(text) => text.chars().nth(position()?).map(|character| character.to_string().into()),
            _ => None,
        }
    }

    /// As `get_attr` follows a path.
    pub fn select(&self, path: &[Self]) -> Self {
        path.iter().try_fold(self.clone(), |value, key| value.item(key)).unwrap_or_default()
    }

    /// For a message. It does not quote the value, which may be a secret.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Int(_) | Self::Float(_) => "a number",
            Self::Text(_) => "text",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
            Self::Gap(_) => "a value that is not known yet",
        }
    }

    /// A gap is null.
    pub fn to_json(&self) -> Json {
        match self {
            Self::Null | Self::Gap(_) => Json::Null,
            Self::Bool(truth) => (*truth).into(),
            Self::Int(number) => serde_json::Number::from_i128(*number).map_or((*number as f64).into(), Json::Number),
            Self::Float(number) => (*number).into(),
            Self::Text(text) => (**text).into(),
            Self::List(items) => items.iter().map(Self::to_json).collect(),
            Self::Map(map) => map.iter().map(|(key, value)| (python::key(key), value.to_json())).collect(),
        }
    }
}

/// Python's: 1, 1.0 and true are equal.
impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Map(a), Self::Map(b)) => a == b,
            _ => self.number().is_some_and(|number| other.number() == Some(number)),
        }
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        // Adding zero makes one of the two zeros.
        (self.text(), self.list(), self.number().map(|number| (number + 0.0).to_bits())).hash(hasher);
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<Gap> for Value {
    fn from(gap: Gap) -> Self {
        Self::Gap(gap.into())
    }
}

impl From<Map> for Value {
    fn from(map: Map) -> Self {
        Self::Map(map.into())
    }
}

impl From<Vec<Value>> for Value {
    fn from(items: Vec<Value>) -> Self {
        Self::List(items.into())
    }
}

impl From<&Json> for Value {
    fn from(json: &Json) -> Self {
        match json {
            Json::Null => Self::Null,
            Json::Bool(truth) => Self::Bool(*truth),
            Json::Number(number) => {
                number.as_i128().map_or(Self::Float(number.as_f64().unwrap_or_default()), Self::Int)
            }
            Json::String(text) => text.as_str().into(),
            Json::Array(items) => items.iter().map(Self::from).collect(),
            Json::Object(map) => map.iter().map(|(key, value)| (key.as_str(), Self::from(value))).collect(),
        }
    }
}

impl FromIterator<Value> for Value {
    fn from_iter<I: IntoIterator<Item = Value>>(items: I) -> Self {
        Vec::from_iter(items).into()
    }
}

impl<K: Into<Value>> FromIterator<(K, Value)> for Value {
    fn from_iter<I: IntoIterator<Item = (K, Value)>>(entries: I) -> Self {
        Map::from_iter(entries.into_iter().map(|(key, value)| (key.into(), value))).into()
    }
}
