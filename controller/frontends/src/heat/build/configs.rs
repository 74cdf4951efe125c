//! Software configs of every kind.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::properties::Properties;
use super::{Builder, Definition, Place, Stop, known};
use crate::heat::deployment::{Config, Entry, Input, Output};
use crate::heat::parameter::{self, Type};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::value::{Gap, UNKNOWN, Value};
use crate::heat::{document, mime};

pub const ACTIONS: [&str; 5] = ["CREATE", "UPDATE", "DELETE", "SUSPEND", "RESUME"];

pub const UNGROUPED: &str = "Heat::Ungrouped";

const TYPES: [&str; 5] = ["String", "Number", "CommaDelimitedList", "Json", "Boolean"];

fn input(given: &Properties) -> Result<Input, Stop> {
    let kind = given.only("name description type default replace_on_change")?.choice("type", &TYPES)?;
    let default = match (kind.as_str(), given.raw("default")) {
        ("CommaDelimitedList", Value::Text(text)) => parameter::split(&text),
        ("Json", default @ (Value::Text(_) | Value::List(_))) | ("Number" | "Boolean", default @ Value::Text(_))
            if !default.is_true() || kind == "Json" =>
        {
            default
        }
        ("Number", Value::Null) => "".into(),
        ("Number", _) => given.typed("default", Type::Number)?,
        ("Boolean", _) => given.typed("default", Type::Boolean)?,
        ("CommaDelimitedList", _) => given.typed("default", Type::List)?,
        ("Json", _) => given.typed("default", Type::Json)?,
        _ => given.typed("default", Type::String)?,
    };
    Ok(Input {
        name: given.require("name")?.text("name", "")?,
        kind,
        default,
        replaces: given.boolean("replace_on_change")?,
    })
}

fn output(given: &Properties) -> Result<Output, Stop> {
    given.only("name description type error_output")?.require("name")?.choice("type", &TYPES)?;
    Ok(Output { name: given.text("name", "")?, is_error: given.boolean("error_output")? })
}

/// Text that is made of some values, or a gap with a sketch of it.
fn drafted<'a>(text: String, values: impl IntoIterator<Item = &'a Value>) -> Value {
    match Gap::of(values) {
        Some(gap) => Gap { sketch: Some(text.into()), ..gap }.into(),
        None => text.into(),
    }
}

impl Builder<'_> {
    pub(super) fn config(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let mut attribute = "config";
        let whole = |group: String, body: Value| (vec![Entry { actions: None, group, body: body.clone() }], body);
        let (entries, shown) = match definition.kind.trim_start_matches("OS::Heat::") {
            "CloudConfig" => {
                let given = properties.only("cloud_config")?.typed("cloud_config", Type::Json)?;
                let text = format!(
                    "#cloud-config\n{}",
                    if given.is_gap() { String::new() } else { document::dump(&given, 0) }
                );
                whole(UNGROUPED.into(), drafted(text, [&given]))
            }
            "MultipartMime" => {
                whole(properties.only("group parts")?.text("group", UNGROUPED)?, self.multipart(properties)?)
            }
            "SoftwareComponent" => {
                attribute = "configs";
                components(properties.only("configs inputs outputs options")?.require("configs")?)?
            }
            kind => {
                let body = properties
                    .only("group config inputs outputs options")?
                    .typed("config", if kind == "SoftwareConfig" { Type::String } else { Type::Json })?;
                whole(properties.text("group", UNGROUPED)?, body)
            }
        };
        properties.typed("options", Type::Json)?;
        let config = Config {
            path: Value::Text(definition.path.clone()),
            name: self.physical_name(definition, place),
            entries,
            inputs: properties.each("inputs")?.iter().map(input).collect::<Result<_, _>>()?,
            outputs: properties.each("outputs")?.iter().map(output).collect::<Result<_, _>>()?,
            definition: properties.values.clone().into(),
        };
        let id = self.id(&definition.path);
        self.built.configs.insert(id.clone(), Arc::new(config));
        Ok(definition.resource(id, Attributes::Known(known([(attribute, shown)]))))
    }

    /// A config's id stands for its text.
    pub(super) fn text_of(&self, given: Value) -> Value {
        let config = given.text().and_then(|id| self.built.configs.get(id));
        config.and_then(|config| config.entries.first()).map_or(given.clone(), |entry| entry.body.clone())
    }

    fn multipart(&self, properties: &Properties) -> Result<Value, Stop> {
        let mut parts = Vec::new();
        let mut bodies = Vec::new();
        for given in properties.each("parts")? {
            let body = self
                .text_of(given.only("config filename type subtype")?.require("config")?.typed("config", Type::String)?);
            let text = body.sketch().unwrap_or(UNKNOWN);
            match given.choice("type", &["text", "multipart"])?.as_str() {
                "multipart" => parts.extend(mime::parts(text).map_err(|cause| given.at.problem(cause))?),
                _ => parts.push(mime::Part {
                    subtype: given.text("subtype", "")?,
                    filename: given.text("filename", "")?,
                    text: text.into(),
                }),
            }
            bodies.push(body);
        }
        let message = drafted(mime::message(&parts), &bodies);
        Ok(self.fuel.charge(&message, &properties.at).map(|()| message)?)
    }
}

fn components(properties: &Properties) -> Result<(Vec<Entry>, Value), Stop> {
    let mut entries = Vec::new();
    let mut shown = Vec::new();
    let mut seen = BTreeSet::new();
    for given in properties.each("configs")? {
        let actions =
            given.only("actions config tool")?.require("tool")?.choices("actions", &ACTIONS, &ACTIONS[..2])?;
        if actions.is_empty() || !actions.iter().all(|action| seen.insert(action.clone())) {
            return Err(properties
                .problem("configs", "must name each action at most once, and one in each entry")
                .into());
        }
        let tool = given.text("tool", "")?;
        let body = given.typed("config", Type::String)?;
        let listed = actions.iter().map(|action| Value::from(action.as_str())).collect();
        shown.push(Value::from(known([("actions", listed), ("config", body.clone()), ("tool", tool.as_str().into())])));
        entries.push(Entry { actions: Some(actions), group: tool, body });
    }
    if entries.is_empty() { Err(properties.problem("configs", "is empty").into()) } else { Ok((entries, shown.into())) }
}
