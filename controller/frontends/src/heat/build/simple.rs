//! Value, RandomString, TestResource and Delay.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Builder, Definition, Place, Stop, known};
use crate::heat::parameter::{TYPES, Type};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{Step, Work};
use crate::heat::value::{Gap, Value};

const CLASSES: [&str; 7] = ["lettersdigits", "letters", "lowercase", "uppercase", "digits", "hexdigits", "octdigits"];

/// The longest wait, in seconds.
const YEAR: f64 = 365.0 * 86_400.0;

fn class(name: &str) -> BTreeSet<char> {
    let is_in = |character: &char| match name {
        "letters" => character.is_ascii_alphabetic(),
        "lowercase" => character.is_ascii_lowercase(),
        "uppercase" => character.is_ascii_uppercase(),
        "digits" => character.is_ascii_digit(),
        "hexdigits" => matches!(character, '0'..='9' | 'A'..='F'),
        "octdigits" => character.is_digit(8),
        _ => character.is_ascii_alphanumeric(),
    };
    ('0'..='z').filter(is_in).collect()
}

impl Builder<'_> {
    pub(super) fn value(&self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties = definition.properties.only("value type")?.require("value")?;
        let value = if properties.raw("type").is_null() {
            properties.raw("value")
        } else {
            let named = properties.choice("type", &TYPES.map(|(name, _)| name))?;
            let kind = TYPES.iter().find(|(name, _)| *name == named).map_or(Type::String, |(_, kind)| *kind);
            properties.typed("value", kind)?
        };
        Ok(definition.resource(self.physical_name(definition, place), Attributes::Known(known([("value", value)]))))
    }

    pub(super) fn random_string(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = definition.properties.only("length sequence character_classes character_sequences salt")?;
        let length = properties.count("length", 32, 1..=512)?;
        let mut sets = Vec::new();
        for given in properties.each("character_sequences")? {
            let characters = given.only("sequence min")?.text("sequence", "")?.chars().collect();
            sets.push((characters, given.count("min", 1, 1..=512)?));
        }
        for given in properties.each("character_classes")? {
            sets.push((class(&given.only("class min")?.choice("class", &CLASSES)?), given.count("min", 1, 1..=512)?));
        }
        if properties.raw("character_classes").is_null() || !properties.raw("sequence").is_null() {
            sets.push((class(&properties.choice("sequence", &CLASSES)?), 1));
        }
        if sets.iter().map(|(_, least)| least).sum::<usize>() > length {
            return Err(properties.problem("length", "is less than the classes and sequences need").into());
        }
        if sets.is_empty() || sets.iter().any(|(characters, _)| characters.is_empty()) {
            return Err(properties.problem("character_sequences", "needs some characters").into());
        }
        let salt = properties.typed("salt", Type::String)?;
        let value = match Gap::of([&salt]) {
            Some(gap) => Value::from(Gap { is_word: true, ..gap }),
            None => {
                let shown =
                    Vec::from_iter(sets.iter().map(|(characters, least)| (String::from_iter(characters), least)));
                let purpose =
                    serde_json::json!(["random", &*definition.path, length, shown, salt.to_json()]).to_string();
                let mut draws = (0..).map(|count| self.program.memory.draw(&format!("{purpose} {count}")));
                let mut below = |limit: usize| (draws.next().unwrap_or_default() % limit as u128) as usize;
                let all = sets.iter().flat_map(|(characters, _)| characters).copied().collect();
                let sources = sets
                    .iter()
                    .flat_map(|(characters, least)| std::iter::repeat_n(characters, *least))
                    .chain(std::iter::repeat(&all));
                let mut picked = Vec::new();
                for characters in sources.take(length) {
                    let character = characters.iter().nth(below(characters.len()));
                    picked.insert(below(picked.len() + 1), character);
                }
                let text = String::from_iter(picked.into_iter().flatten());
                self.built.secrets.push(text.clone());
                text.into()
            }
        };
        Ok(definition.resource(value.clone(), Attributes::Known(known([("value", value)]))))
    }

    pub(super) fn test_resource(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties = definition.properties.only(
            "value update_replace fail client_name entity_name wait_secs action_wait_secs attr_wait_secs constraint_prop_secs update_replace_value",
        )?;
        let waits = properties.inner("action_wait_secs")?;
        let usual = properties.number("wait_secs", 0.0, -YEAR..=YEAR)?;
        let wait = |action| {
            Ok::<_, Stop>(
                Duration::try_from_secs_f64(waits.only("create update delete")?.number(action, usual, -YEAR..=YEAR)?)
                    .unwrap_or(Duration::MAX),
            )
        };
        let value = if properties.raw("value").is_null() {
            "test_string".into()
        } else {
            properties.typed("value", Type::String)?
        };
        let first = wait("create")?;
        let again = wait(if properties.boolean("update_replace")? { "create" } else { "update" })?;
        let resource = definition
            .resource(self.physical_name(definition, place), Attributes::Known(known([("output", value.clone())])));
        // It waits for something of the cloud's to take effect, such as an alarm.
        if Gap::of([&value]).is_some_and(|gap| gap.unknowable.is_some()) {
            return Ok(resource);
        }
        Ok(self.pausing(
            definition,
            resource,
            Work::Pause { cause: value, first, again, fails: properties.boolean("fail")? },
        ))
    }

    pub(super) fn delay(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = definition.properties.only("min_wait max_jitter jitter_multiplier actions")?;
        let seconds = |name, default| properties.number(name, default, 0.0..=YEAR);
        let chance = self.program.memory.draw(&format!("jitter {}", definition.path)) as f64 / u128::MAX as f64;
        let wait =
            seconds("min_wait", 0.0)? + chance * seconds("max_jitter", 0.0)? * seconds("jitter_multiplier", 1.0)?;
        let creates = properties
            .choices("actions", &["CREATE", "DELETE", "SUSPEND", "RESUME"], &["CREATE"])?
            .iter()
            .any(|action| action == "CREATE");
        let first = if creates { Duration::from_millis((wait * 1000.0) as u64) } else { Duration::ZERO };
        let resource = definition.resource(definition.name.as_str(), Attributes::Known(known([])));
        Ok(self.pausing(
            definition,
            resource,
            Work::Pause { cause: Value::Null, first, again: Duration::ZERO, fails: false },
        ))
    }

    fn pausing(&mut self, definition: &Definition, resource: Resource, work: Work) -> Resource {
        match work {
            Work::Pause { first: Duration::ZERO, again: Duration::ZERO, fails: false, .. } => resource,
            _ => Resource {
                done: self.add_step(&definition.path, Step::new(&definition.at, definition.after.clone(), work)),
                ..resource
            },
        }
    }
}
