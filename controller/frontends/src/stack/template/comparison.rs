//! Finds the comparisons that Jinja would answer wrongly without a word, because a value has another type than meant.

use std::cmp::Ordering;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use super::extent::{Extent, is_collection};
use super::failure::{invalid, mistake};
use super::meaning;

/// Whether an order of two values makes a comparison true. Gives `None` for an unknown operator.
pub fn holds(operator: &str, order: Ordering) -> Option<bool> {
    match operator {
        "==" | "=" | "eq" => Some(order.is_eq()),
        "!=" | "<>" | "ne" => Some(order.is_ne()),
        "<" | "lt" => Some(order.is_lt()),
        "<=" | "le" => Some(order.is_le()),
        ">" | "gt" => Some(order.is_gt()),
        ">=" | "ge" => Some(order.is_ge()),
        _ => None,
    }
}

/// Fails if `left operator right` would mislead.
pub fn check(state: &State, left: &Value, operator: &str, right: &Value) -> Result<(), Error> {
    match operator {
        "==" | "!=" => match likeness(state, left, right)? {
            Likeness::InMeaning(error) => Err(error),
            Likeness::Equal | Likeness::Different => Ok(()),
        },
        "in" | "not in" => check_membership(state, left, right),
        _ => {
            Extent::charge(state, left)?;
            Extent::charge(state, right)?;
            check_order(left, operator, right)
        }
    }
}

/// Jinja's own answer.
pub fn answer(state: &State, left: &Value, operator: &str, right: &Value) -> Result<bool, Error> {
    match operator {
        "==" => Ok(left == right),
        "!=" => Ok(left != right),
        "in" => minijinja::tests::is_in(state, left, right),
        "not in" => minijinja::tests::is_in(state, left, right).map(|found| !found),
        _ => Ok(holds(operator, left.cmp(right)).unwrap_or_default()),
    }
}

fn check_membership(state: &State, item: &Value, collection: &Value) -> Result<(), Error> {
    if item.is_undefined() || item.as_str().is_some_and(meaning::is_only_a_word) {
        return Ok(());
    }
    match collection.kind() {
        ValueKind::String if !matches!(item.kind(), ValueKind::String | ValueKind::Number) => {
            return Err(invalid(format!("{} is looked for in text; convert it with `| string`", kind(item))));
        }
        ValueKind::Map => {
            Extent::charge(state, item)?;
            if !collection.get_item(item)?.is_undefined() {
                return Ok(());
            }
        }
        ValueKind::Seq | ValueKind::Iterable => {}
        _ => return Ok(()),
    }
    let mut outcome = Ok(());
    for candidate in collection.try_iter()? {
        state.consume_fuel(1)?;
        match likeness(state, item, &candidate)? {
            Likeness::Equal => return Ok(()),
            Likeness::InMeaning(error) => outcome = Err(error),
            Likeness::Different => {}
        }
    }
    outcome
}

enum Likeness {
    Equal,
    /// Only types keep the values from being equal. The error says which.
    InMeaning(Error),
    Different,
}

fn likeness(state: &State, left: &Value, right: &Value) -> Result<Likeness, Error> {
    let mut extent = Extent::default();
    let likeness = likeness_within(&mut extent, left, right, 0)?;
    state.consume_fuel(extent.fuel().saturating_sub(1))?;
    Ok(likeness)
}

/// Stops at the first difference, as `==` does, so only what is compared counts against the limits.
fn likeness_within(extent: &mut Extent, left: &Value, right: &Value, depth: usize) -> Result<Likeness, Error> {
    extent.count(left, depth)?;
    if !is_collection(left) || !is_collection(right) {
        return Ok(match confusion(left, right).or_else(|| confusion(right, left)) {
            Some(error) => Likeness::InMeaning(error),
            None if left == right => Likeness::Equal,
            None => Likeness::Different,
        });
    }
    if kind(left) != kind(right) {
        return Ok(Likeness::Different);
    }
    let mut likeness = Likeness::Equal;
    let mut others = right.try_iter()?;
    for item in left.try_iter()? {
        let Some(other) = others.next() else { return Ok(Likeness::Different) };
        let (item, other) = match left.kind() {
            ValueKind::Map => (left.get_item(&item)?, right.get_item(&item)?),
            _ => (item, other),
        };
        match likeness_within(extent, &item, &other, depth + 1)? {
            Likeness::Equal => {}
            Likeness::Different => return Ok(Likeness::Different),
            in_meaning => likeness = in_meaning,
        }
    }
    Ok(if others.next().is_some() { Likeness::Different } else { likeness })
}

/// The error for a text that spells the number or boolean which it is compared with.
fn confusion(text: &Value, other: &Value) -> Option<Error> {
    let text = text.as_str()?;
    let (name, filter) = match other.kind() {
        ValueKind::Bool if meaning::boolean(text)? == other.is_true() => ("boolean", "`| bool`"),
        ValueKind::Number if Value::from(meaning::number(text)?) == *other => ("number", "`| int` or `| float`"),
        _ => return None,
    };
    let other = super::text::print(other);
    Some(invalid(format!(
        "the text `{text}` never equals the {name} {other}; convert the text with {filter}, or the {name} with `| string`"
    )))
}

fn check_order(left: &Value, operator: &str, right: &Value) -> Result<(), Error> {
    if let (Some(left), Some(right)) = (left.as_str(), right.as_str()) {
        return check_order_of_texts(left, operator, right);
    }
    match (kind(left), kind(right)) {
        (TEXT, NUMBER) | (NUMBER, TEXT) => Err(mistake(
            "text is compared with a number; convert the text with `| int` or `| float`, or use a test such as \
             `is version('13', '>=')`",
        )),
        (LIST, LIST) => match left.try_iter()?.zip(right.try_iter()?).find(|(left, right)| left != right) {
            Some((left, right)) => check_order(&left, operator, &right),
            None => Ok(()),
        },
        (NUMBER, BOOLEAN) | (BOOLEAN, NUMBER) => Ok(()),
        (left, right) if left == right => Ok(()),
        (left, right) => Err(invalid(format!(
            "`{operator}` cannot compare {left} with {right}; make both the same type, for example with `| int`"
        ))),
    }
}

fn check_order_of_texts(left: &str, operator: &str, right: &str) -> Result<(), Error> {
    let as_numbers = meaning::number(left).zip(meaning::number(right)).and_then(|(a, b)| a.partial_cmp(&b));
    let are_versions = meaning::is_digits_and_dots(left) && meaning::is_digits_and_dots(right);
    let as_versions = are_versions.then(|| meaning::version_order(left, right));
    let alphabetical = holds(operator, left.cmp(right));
    if as_numbers.into_iter().chain(as_versions).all(|order| holds(operator, order) == alphabetical) {
        return Ok(());
    }
    Err(invalid(format!(
        "`{left}` and `{right}` are text, and would be compared letter by letter; convert both with `| int` or \
         `| float`, or use the test `version`"
    )))
}

const TEXT: &str = "text";
const NUMBER: &str = "a number";
const BOOLEAN: &str = "a boolean";
const LIST: &str = "a list";

/// What a message calls a value's type.
pub fn kind(value: &Value) -> &'static str {
    match value.kind() {
        ValueKind::String => TEXT,
        ValueKind::Number => NUMBER,
        ValueKind::Bool => BOOLEAN,
        ValueKind::Seq | ValueKind::Iterable => LIST,
        ValueKind::Map => "a map",
        ValueKind::None => "null",
        ValueKind::Undefined => "an undefined value",
        _ => "a value that is not data",
    }
}
