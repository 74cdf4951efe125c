//! The private filters that [`super::rewrite`] puts around operands. Most hand their value on, or fail.
//!
//! Outside a condition, an undefined value passes, so that the operator itself decides about it.

use minijinja::{Environment, Error, State, Value};

use super::failure::{invalid, mistake};
use super::{comparison, lookup, meaning, printing};

/// The left operands whose right operands are being evaluated, the innermost last.
#[derive(Default)]
struct Waiting(Vec<Value>);

pub fn add_to(environment: &mut Environment) {
    environment.add_filter("__truth", |value: Value| truth(&value).map(|_| value));
    environment.add_filter("__text", text);
    environment.add_filter("__factor", factor);
    environment.add_filter("__left", left);
    environment.add_filter("__middle", middle);
    environment.add_filter("__right", right);
    environment.add_filter("__key", |state: &mut State, key: Value| lookup::key_in(&take_left(state), key));
    environment.add_filter("__dividend", dividend);
    environment.add_filter("__divisor", divisor);
    environment.add_filter("__remainder", remainder);
}

/// A value as a condition. Text that reads as false is refused, because Jinja would take it for true. So is an
/// undefined value, because a misspelt key would count as false.
pub fn truth(value: &Value) -> Result<bool, Error> {
    if value.is_undefined() {
        return Err(mistake(
            "the condition is undefined; if its key may be missing, add `| default(false)` or test `is defined`",
        ));
    }
    match value.as_str() {
        Some(text) if meaning::reads_as_false(text) => Err(invalid(format!(
            "the condition gives the text `{}`, which is not a boolean and would count as true; add `| bool`, give \
             the parameter a `type:`, or write `!= ''` to test for empty text",
            text.trim()
        ))),
        _ => Ok(value.is_true()),
    }
}

fn text(state: &State, value: Value) -> Result<Value, Error> {
    if value.is_undefined() { Ok(value) } else { printing::as_text(state, &value) }
}

fn factor(value: Value) -> Result<Value, Error> {
    match number_in_text(&value) {
        Some(text) => Err(invalid(format!(
            "`{text}` is text, which `*` would repeat; convert it with `| int` or `| float`, or add `| string` to \
             repeat it"
        ))),
        None => Ok(value),
    }
}

pub fn left(state: &mut State, value: Value) -> Value {
    state.get_or_insert_extension_with(Waiting::default).0.push(value.clone());
    value
}

/// `b` in `a < b < c`. The engine evaluates `c` only if `a < b` holds, so only then does `b` wait for it.
fn middle(state: &mut State, value: Value, operator: &str) -> Result<Value, Error> {
    let before = take_checked_left(state, operator, &value)?;
    let goes_on = comparison::answer(state, &before, operator, &value)?;
    Ok(if goes_on { left(state, value) } else { value })
}

fn right(state: &mut State, value: Value, operator: &str) -> Result<Value, Error> {
    take_checked_left(state, operator, &value).map(|_| value)
}

/// The engine's `%` takes only numbers. If `a` in `a % b` is text, this and [`divisor`] give the engine `0 % 1` to
/// compute, and [`remainder`] replaces the result with the formatted text.
fn dividend(state: &mut State, value: Value) -> Value {
    let value = left(state, value);
    if value.as_str().is_some() { 0.into() } else { value }
}

fn divisor(state: &mut State, value: Value) -> Result<Value, Error> {
    let dividend = take_left(state);
    if dividend.as_str().is_none() {
        left(state, dividend);
        return Ok(value);
    }
    let formatted = printing::percent(state, &dividend, &value)?;
    left(state, formatted);
    Ok(1.into())
}

fn remainder(state: &mut State, value: Value) -> Value {
    let waiting = take_left(state);
    if waiting.as_str().is_some() { waiting } else { value }
}

fn take_left(state: &mut State) -> Value {
    state.get_extension_mut::<Waiting>().and_then(|waiting| waiting.0.pop()).unwrap_or_default()
}

fn take_checked_left(state: &mut State, operator: &str, right: &Value) -> Result<Value, Error> {
    let left = take_left(state);
    if operator == "+" {
        check_sum(&left, right)?;
    } else if !left.is_undefined() && !right.is_undefined() {
        comparison::check(state, &left, operator, right)?;
    }
    Ok(left)
}

fn check_sum(left: &Value, right: &Value) -> Result<(), Error> {
    match number_in_text(left).zip(number_in_text(right)) {
        Some((left, right)) => Err(invalid(format!(
            "`{left}` and `{right}` are text, which `+` would join; convert both with `| int` or `| float`, or join \
             them with `~`"
        ))),
        None => Ok(()),
    }
}

/// The text of a value that is text and looks like a number.
pub fn number_in_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| meaning::number(text).is_some())
}
