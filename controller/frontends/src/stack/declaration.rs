//! What a parameter may be, and holding a value to that.

use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};
use stoker_model::problem::{Location, Problem, suggestion};
use stoker_plan::yaml::{self, Node, Origin, Style, Value};

use super::fields::Fields;
use super::keys;
use super::scalar::{self, Expected};
use crate::input::sources::{Sources, within};

/// How deep `keys` may name files that name further files.
const MAX_FILES: usize = 8;

/// How many characters a generated secret has by default, and may have.
const GENERATED_LENGTH: usize = 32;
const GENERATED_LENGTHS: RangeInclusive<usize> = 16..=1024;

const TYPES: [(&str, Type); 7] = [
    ("string", Type::String),
    ("integer", Type::Integer),
    ("number", Type::Number),
    ("boolean", Type::Boolean),
    ("list", Type::List),
    ("map", Type::Map),
    ("hosts", Type::Hosts),
];

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Type {
    #[default]
    String,
    Integer,
    Number,
    Boolean,
    List,
    Map,
    /// Nodes, names or addresses, which become a list of one shape.
    Hosts,
}

impl Type {
    pub fn name(self) -> &'static str {
        TYPES.iter().find(|(_, kind)| *kind == self).map_or("", |(name, _)| name)
    }

    fn parse(text: &str) -> Result<Self, Expected> {
        TYPES
            .iter()
            .find(|(name, _)| *name == text)
            .map(|(_, kind)| *kind)
            .ok_or("a type: string, integer, number, boolean, list, map or hosts")
    }
}

/// In the order in which they are written.
#[derive(Default)]
pub struct Declarations(Vec<(String, Declaration)>);

pub struct Declaration {
    pub at: Location,
    pub kind: Type,
    pub secret: bool,
    /// The controller makes up a value of so many characters.
    pub generated_length: Option<usize>,
    pub choices: Option<Vec<Json>>,
    /// Of each item of a list, or each value of a map.
    pub items: Option<Box<Declaration>>,
    /// The keys of a map that has fixed ones.
    pub keys: Option<Declarations>,
    /// An unquoted `yes`, `no`, `on` or `off` anywhere in the value is a boolean.
    reads_yes_and_no: bool,
    min: Option<f64>,
    max: Option<f64>,
    pattern: Option<regex::Regex>,
    fields: Fields,
}

/// Where declarations are being read from.
#[derive(Clone, Copy)]
struct Context<'a> {
    folder: &'a str,
    sources: &'a dyn Sources,
    files: usize,
}

impl Declarations {
    /// Paths in `keys` are relative to `folder`.
    pub fn read(node: Option<&Node>, folder: &str, sources: &dyn Sources) -> Result<Self, Problem> {
        node.map_or(Ok(Self::default()), |node| Self::read_in(node, Context { folder, sources, files: 0 }))
    }

    fn read_in(node: &Node, context: Context) -> Result<Self, Problem> {
        let one = |(key, node): &(Node, Node)| {
            Ok((scalar::literal(key, scalar::key)?, Declaration::read(&key.at, node, context)?))
        };
        node.entries()?.iter().map(one).collect::<Result<_, _>>().map(Self)
    }

    /// For the declarations of a module, or of a map's keys.
    pub fn refuse_generate(self) -> Result<Self, Problem> {
        self.0.iter().try_for_each(|(_, declaration)| declaration.refuse_generate())?;
        Ok(self)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Declaration)> {
        self.0.iter().map(|(name, declaration)| (name, declaration))
    }

    /// `at` is where the name is used.
    pub fn get(&self, name: &str, at: &Location) -> Result<&Declaration, Problem> {
        let unknown = || {
            at.problem(format!("there is no parameter `{name}`{}", suggestion(name, self.iter().map(|(name, _)| name))))
        };
        self.iter().find(|(declared, _)| *declared == name).map(|(_, declaration)| declaration).ok_or_else(unknown)
    }

    /// A map with these keys, the defaults filled in.
    fn check(&self, node: &Node, hide: bool) -> Result<Json, Problem> {
        let entries = node.entries()?;
        if let Some((key, _)) = entries.iter().find(|(key, _)| self.iter().all(|(name, _)| key.text() != Some(name))) {
            let advice = suggestion(key.text().unwrap_or_default(), self.iter().map(|(name, _)| name));
            return Err(key.at.problem(format!("{} is not a key here{advice}", key.describe())));
        }
        let value = |(name, declaration): (&String, &Declaration)| {
            let given = entries
                .iter()
                .find(|(key, value)| key.text() == Some(name) && !value.is_left_out())
                .map(|(_, value)| value);
            // Its hosts may have been commented out, and to leave the key out may admit everyone.
            if let Some(blank) = given.filter(|node| declaration.kind == Type::Hosts && node.text() == Some("")) {
                return Err(blank
                    .at
                    .problem(format!("`{name}` is blank; give it nodes or addresses, or `[]` for none")));
            }
            let value =
                given.or(declaration.default()).ok_or_else(|| node.at.problem(format!("`{name}` is missing")))?;
            Ok((
                name.clone(),
                declaration
                    .check_value(value, hide)
                    .map_err(|problem| problem.at.problem(format!("`{name}`: {}", problem.message)))?,
            ))
        };
        self.iter().map(value).collect()
    }
}

fn number(text: &str) -> Result<serde_json::Number, Expected> {
    let fraction = || serde_json::Number::from_f64(text.parse().ok()?);
    text.parse::<i64>().ok().map(Into::into).or_else(fraction).ok_or("a number")
}

fn generated_length(fields: &Fields, is_secret: bool) -> Result<Option<usize>, Problem> {
    let Some(node) = fields.get("generate") else { return Ok(None) };
    let in_range = |text: &str| {
        text.parse().ok().filter(|length| GENERATED_LENGTHS.contains(length)).ok_or("a number from 16 to 1024")
    };
    let length = match &node.value {
        Value::Map(_) => {
            Fields::of(node, &keys::GENERATE)?.get("length").map(|node| scalar::literal(node, in_range)).transpose()?
        }
        _ if scalar::literal(node, scalar::boolean)? => None,
        _ => return Ok(None),
    };
    if !is_secret {
        return Err(node.at.problem("`generate` needs `secret: true`"));
    }
    fields.refuse(&["default", "choices"], "cannot go with `generate`")?;
    Ok(Some(length.unwrap_or(GENERATED_LENGTH)))
}

impl Declaration {
    fn read(at: &Location, node: &Node, context: Context) -> Result<Self, Problem> {
        let fields = Fields::of(node, &keys::PARAMETER)?;
        let kind = fields.get("type").map(|node| scalar::literal(node, Type::parse)).transpose()?.unwrap_or_default();
        let only_for = |names: &[&str], kinds: &[Type]| match kinds.contains(&kind) {
            true => Ok(()),
            false => fields.refuse(names, &format!("does not apply to the type {}", kind.name())),
        };
        only_for(&["pattern"], &[Type::String, Type::Hosts])?;
        only_for(&["items"], &[Type::List, Type::Map])?;
        only_for(&["keys"], &[Type::Map])?;
        only_for(&["min", "max"], &[Type::String, Type::Integer, Type::Number, Type::List, Type::Map, Type::Hosts])?;
        only_for(&["yes_and_no"], &[Type::List, Type::Map])?;
        fields.at_most_one(&["items", "keys", "yes_and_no"])?;

        let bound = |name| {
            Ok(fields.get(name).map(|node| scalar::literal(node, number)).transpose()?.and_then(|bound| bound.as_f64()))
        };
        let choices = fields.get("choices").map(|node| match &node.value {
            Value::List(choices) if kind == Type::List => Ok(choices.iter().map(Node::to_json).collect()),
            Value::List(choices) => choices.iter().map(|choice| single(kind, choice)).collect(),
            _ => Err(node.expected("a list")),
        });
        let pattern = fields.get("pattern").map(|node| {
            let pattern = format!(r"\A(?:{})\z", scalar::literal(node, scalar::text)?);
            regex::Regex::new(&pattern).map_err(|_| node.expected("a regular expression"))
        });
        // A file of keys lets several modules take the same settings.
        let keys = fields.get("keys").map(|node| match node.text() {
            _ if node.is_null() => Declarations::read_in(node, context),
            Some(_) if context.files >= MAX_FILES => Err(node.at.problem("files of keys name each other without end")),
            Some(path) => {
                let path = within(context.folder, path);
                let text = context
                    .sources
                    .text(&path)
                    .map_err(|cause| node.at.problem(format!("cannot read {path}: {cause}")))?;
                Declarations::read_in(&yaml::parse(&path, &text)?, Context { files: context.files + 1, ..context })
            }
            None => Declarations::read_in(node, context),
        });
        let flag = |name| fields.get(name).map_or(Ok(false), |node| scalar::literal(node, scalar::boolean));
        only_for(&["generate"], &[Type::String])?;
        let items = fields.get("items").map(|node| Self::read(&node.at, node, context)).transpose()?;
        items.iter().try_for_each(Self::refuse_generate)?;
        let keys = keys.transpose()?.map(Declarations::refuse_generate).transpose()?;
        // A value is kept, shown and masked as a whole, so a secret part makes all of it secret.
        let has_secret_key = keys.iter().flat_map(Declarations::iter).any(|(_, key)| key.secret);
        let secret = flag("secret")? || has_secret_key || items.as_ref().is_some_and(|items| items.secret);
        Ok(Self {
            at: at.clone(),
            kind,
            secret,
            generated_length: generated_length(&fields, secret)?,
            choices: choices.transpose()?,
            items: items.map(Box::new),
            keys,
            reads_yes_and_no: flag("yes_and_no")?,
            min: bound("min")?,
            max: bound("max")?,
            pattern: pattern.transpose()?,
            fields,
        })
    }

    fn refuse_generate(&self) -> Result<(), Problem> {
        self.fields.refuse(&["generate"], "is only for a stack's own parameters")
    }

    pub fn default(&self) -> Option<&Node> {
        self.fields.get("default")
    }

    pub fn description(&self) -> &str {
        self.fields.get("description").and_then(Node::text).unwrap_or_default().trim()
    }

    /// Gives the value its type and holds it to the constraints.
    pub fn check(&self, node: &Node) -> Result<Json, Problem> {
        self.check_value(node, false)
    }

    /// With `hide`, a message does not show the value.
    fn check_value(&self, node: &Node, hide: bool) -> Result<Json, Problem> {
        // `default: null` makes a parameter optional, and then null is a value of it.
        if node.is_null() && self.default().is_some_and(|default| default.is_null() && default.text() != Some("")) {
            return Ok(Json::Null);
        }
        let hide = hide || self.secret;
        let node = &Node { origin: if hide { Origin::Secret } else { node.origin }, ..node.clone() };
        let item = |item: &Node| match &self.items {
            // It would be a map with every default, as when somebody has commented out all but an item's dash.
            Some(items)
                if self.kind == Type::List && items.keys.is_some() && item.is_null() && items.default().is_none() =>
            {
                Err(item.expected("a map"))
            }
            Some(items) => items.check_value(item, hide),
            None if self.reads_yes_and_no => Ok(with_yes_and_no(item)),
            None => Ok(item.to_json()),
        };
        let value = match (self.kind, &node.value, &self.keys) {
            (Type::Map, _, Some(keys)) => keys.check(node, hide)?,
            (Type::Map, Value::Map(entries), None) => entries
                .iter()
                .map(|(key, value)| Ok((key.text().unwrap_or_default(), item(value)?)))
                .collect::<Result<_, _>>()?,
            (Type::List, Value::List(items), _) => items.iter().map(item).collect::<Result<_, _>>()?,
            (Type::List, Value::Scalar { .. }, _) if self.has_integer_items() => json!([item(node)?]),
            (Type::Hosts, ..) => self.hosts(node)?,
            (kind, ..) => single(kind, node)?,
        };
        if let Some(choices) = &self.choices
            && !value
                .as_array()
                .map_or(std::slice::from_ref(&value), Vec::as_slice)
                .iter()
                .all(|item| choices.contains(item))
        {
            let choices: Vec<_> =
                choices.iter().map(|choice| choice.as_str().map_or_else(|| choice.to_string(), Into::into)).collect();
            return Err(node.expected(format!(
                "{} of: {}",
                if value.is_array() { "some" } else { "one" },
                choices.join(", ")
            )));
        }
        let (size, unit) = match &value {
            Json::String(text) => (text.chars().count() as f64, " characters"),
            Json::Array(items) => (items.len() as f64, " items"),
            Json::Object(entries) => (entries.len() as f64, " entries"),
            other => (other.as_f64().unwrap_or_default(), ""),
        };
        if let Some(min) = self.min.filter(|min| size < *min) {
            return Err(node.expected(format!("at least {min}{unit}")));
        }
        if let Some(max) = self.max.filter(|max| size > *max) {
            return Err(node.expected(format!("at most {max}{unit}")));
        }
        value.as_str().map_or(Ok(()), |text| self.fit(text, node))?;
        Ok(value)
    }

    /// Then a single value stands for a list of one. With text, `a, b` would be mistaken for one item.
    fn has_integer_items(&self) -> bool {
        self.items.as_ref().is_some_and(|items| items.kind == Type::Integer)
    }

    fn fit(&self, text: &str, node: &Node) -> Result<(), Problem> {
        match self.pattern.as_ref().zip(self.fields.get("pattern").and_then(Node::text)) {
            Some((pattern, written)) if !pattern.is_match(text) => {
                Err(node.expected(format!("text that fits `{written}`")))
            }
            _ => Ok(()),
        }
    }

    /// Each host as `name`, `address`, `index`, and `host`, which is the address as it stands before a port.
    fn hosts(&self, node: &Node) -> Result<Json, Problem> {
        let mut hosts = Vec::new();
        let mut next = vec![node];
        while let Some(node) = next.pop() {
            if let Value::List(items) = &node.value {
                next.extend(items.iter().rev());
                continue;
            }
            let given = node.to_json();
            let address = node.text().or(given["address"].as_str()).unwrap_or_default();
            let is_v6 = address.parse::<Ipv6Addr>().is_ok();
            let is_name = address.starts_with(|first: char| first.is_ascii_alphanumeric())
                && address.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
            if self.pattern.is_none() && !is_v6 && !is_name {
                return Err(node.expected("nodes such as \"{{ groups.web }}\", or names or addresses without a port"));
            }
            self.fit(address, node)?;
            let name = given["name"]
                .as_str()
                .filter(|name| name.parse::<stoker_model::names::NodeName>().is_ok())
                .unwrap_or(address);
            let index = given["index"].as_u64().unwrap_or(hosts.len() as u64);
            hosts.push(json!({"name": name, "address": address, "host": if is_v6 { format!("[{address}]") } else { address.into() }, "index": index}));
        }
        Ok(hosts.into())
    }
}

/// Reads booleans as YAML 1.1 does, and so as Ansible does.
fn with_yes_and_no(node: &Node) -> Json {
    match &node.value {
        Value::Scalar { text, style: Style::Plain } => match &**text {
            "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "True" | "TRUE" => true.into(),
            "no" | "No" | "NO" | "off" | "Off" | "OFF" | "False" | "FALSE" => false.into(),
            _ => node.to_json(),
        },
        Value::Scalar { .. } => node.to_json(),
        Value::List(items) => items.iter().map(with_yes_and_no).collect(),
        Value::Map(entries) => {
            entries.iter().map(|(key, value)| (key.text().unwrap_or_default(), with_yes_and_no(value))).collect()
        }
    }
}

/// A value of a type that has no parts.
fn single(kind: Type, node: &Node) -> Result<Json, Problem> {
    match kind {
        Type::String => scalar::literal(node, scalar::text).map(Json::from),
        Type::Integer => scalar::literal(node, |text| text.parse::<i64>().map_err(|_| "an integer")).map(Json::from),
        Type::Number => scalar::literal(node, number).map(Json::from),
        Type::Boolean => scalar::literal(node, scalar::boolean).map(Json::from),
        Type::List | Type::Hosts => Err(node.expected("a list")),
        Type::Map => Err(node.expected("a map")),
    }
}
