//! Turns values into text in one way, in `{{ }}` and in every filter and method that takes text.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{
    Enumerator, Kwargs, Object, ObjectRepr, Rest, StringInput, ValueKind, ValueOrKwargs, from_args,
};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters, tests};
use minijinja_contrib::pycompat;

use super::extent::{Extent, defined, is_collection};
use super::failure::invalid;
use super::limits::BYTES_PER_FUEL;
use super::text::print;

const MAX_JSON_INDENT: i64 = 16;

/// A rendering has this once a `{{ }}` has printed a value other than null.
pub struct PrintedValue;

pub fn add_to(environment: &mut Environment<'static>) {
    environment.set_formatter(|out, state, value| match value.kind() {
        // It gets here only from an `if` without an `else`, and prints nothing.
        ValueKind::Undefined => minijinja::escape_formatter(out, state, value),
        ValueKind::None => Ok(()),
        _ => {
            state.get_or_insert_extension(PrintedValue);
            Ok(out.write_str(&print(defined(state, value)?))?)
        }
    });

    // The built-in ones let an undefined item pass, as nothing or as null.
    environment.add_filter("string", |state: &State, value: &Value| defined(state, value).map(print));
    environment.add_filter("join", join);
    environment.add_filter("tojson", to_json);

    environment.add_filter("format", format);
    environment.add_filter("indent", indent);
    environment.add_filter("replace", replace);
    environment.add_filter("urlencode", url_encode);
    environment.add_filter("pprint", |state: &State, value: &Value| {
        Extent::charge(state, value).map(|_| format!("{value:#?}"))
    });
    let of_text = [
        ("capitalize", Value::from_function(filters::capitalize)),
        ("e", Value::from_function(filters::escape)),
        ("escape", Value::from_function(filters::escape)),
        ("lower", Value::from_function(filters::lower)),
        ("safe", Value::from_function(filters::safe)),
        ("striptags", Value::from_function(minijinja_contrib::filters::striptags)),
        ("title", Value::from_function(filters::title)),
        ("trim", Value::from_function(filters::trim)),
        ("truncate", Value::from_function(minijinja_contrib::filters::truncate)),
        ("upper", Value::from_function(filters::upper)),
    ];
    for (name, builtin) in of_text {
        environment.add_filter(name, move |state: &mut State, value: &Value, rest: Rest<ValueOrKwargs>| {
            let arguments: Vec<_> = [as_text(state, value)?].into_iter().chain(rest.into_values()).collect();
            builtin.call(state, &arguments)
        });
    }
    let of_two_texts = [
        ("startingwith", Value::from_function(tests::is_startingwith)),
        ("endingwith", Value::from_function(tests::is_endingwith)),
    ];
    for (name, builtin) in of_two_texts {
        environment.add_test(name, move |state: &mut State, value: &Value, part: &Value| {
            let arguments = [as_text(state, value)?, as_text(state, part)?];
            builtin.call(state, &arguments).map(|answer| answer.is_true())
        });
    }
}

/// Whether it is the result of an `if` without an `else`. Only the engine can tell that from an unknown name.
pub fn lacks_else(state: &State, value: &Value) -> bool {
    value.is_undefined() && StringInput::new(state, value).is_ok()
}

/// The text that `{{ value }}` prints.
pub fn as_text(state: &State, value: &Value) -> Result<Value, Error> {
    match value.kind() {
        ValueKind::String => Ok(value.clone()),
        ValueKind::Undefined if lacks_else(state, value) => Ok("".into()),
        _ => Ok(print(defined(state, value)?).into()),
    }
}

pub fn join(state: &State, items: &Value, separator: Option<&str>, options: Kwargs) -> Result<String, Error> {
    let attribute: Option<&str> = options.get("attribute")?;
    let separator = separator.unwrap_or_default();
    options.assert_all_used()?;
    let part = |item| {
        let mut path = attribute.into_iter().flat_map(|path| path.split('.'));
        state.consume_fuel((separator.len() / BYTES_PER_FUEL) as u64)?;
        defined(state, &path.try_fold(item, |item: Value, key| item.get_attr(key))?).map(print)
    };
    let items = if items.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { items.try_iter() };
    Ok(items?.map(part).collect::<Result<Vec<_>, _>>()?.join(separator))
}

fn to_json(state: &State, value: &Value, indent: Option<Value>, options: Kwargs) -> Result<Value, Error> {
    // An indentation takes no fuel, so only this bounds it.
    let width = indent.clone().or(options.peek("indent")?).and_then(|width| width.as_i64());
    if width.is_some_and(|width| width > MAX_JSON_INDENT) {
        return Err(invalid(format!("tojson indents by at most {MAX_JSON_INDENT}")));
    }
    filters::tojson(defined(state, value)?, indent, options)
}

fn indent(state: &State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let rest = rest.into_values();
    let (width, first, blank, options): (Option<usize>, Option<bool>, Option<bool>, Kwargs) = from_args(&rest)?;
    let text = as_text(state, value)?;
    let text = StringInput::new(state, &text)?;
    let spaces = width.or(options.peek("width")?).unwrap_or_default();
    let added = spaces.saturating_mul(text.as_str().split('\n').count());
    state.consume_fuel((added / BYTES_PER_FUEL) as u64)?;
    filters::indent(text, width, first, blank, options)
}

fn replace(state: &mut State, value: &Value, rest: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let rest = rest.into_values();
    let (old, new, count, options): (&Value, &Value, Option<i32>, Kwargs) = from_args(&rest)?;
    let count = count.or(options.get("count")?).unwrap_or(-1);
    options.assert_all_used()?;
    let text = as_text(state, value)?;
    let arguments = [as_text(state, old)?, as_text(state, new)?, count.into()];
    pycompat::unknown_method_callback(state, &text, "replace", &arguments)
}

/// A map becomes a query, without the entries that are null.
fn url_encode(state: &State, value: &Value) -> Result<String, Error> {
    if value.kind() != ValueKind::Map {
        return filters::urlencode(&as_text(state, value)?);
    }
    let mut entries = Vec::new();
    for key in value.try_iter()? {
        let item = value.get_item(&key)?;
        if !item.is_none() {
            entries.push((as_text(state, &key)?, as_text(state, &item)?));
        }
    }
    filters::urlencode(&Value::from_pairs(entries))
}

/// `pattern % values`. A tuple holds the values, and anything else is one value.
pub fn percent(state: &mut State, pattern: &Value, values: &Value) -> Result<Value, Error> {
    let mut arguments = if values.is_tuple() { values.try_iter()?.collect() } else { vec![values.clone()] };
    let places = pattern.as_str().unwrap_or_default().replace("%%", "");
    let places: Vec<_> = places.split('%').skip(1).collect();
    // The filter `format` would ignore the rest.
    if arguments.len() > places.len() && values.kind() != ValueKind::Map {
        return Err(invalid(
            "`%` is given more values than its text has places for; for a remainder, convert the text with `| int`",
        ));
    }
    // Python's `%d` drops a fraction, where the engine's fails.
    for (place, argument) in places.iter().zip(&mut arguments) {
        let conversion = place.chars().find(char::is_ascii_alphabetic);
        if matches!(conversion, Some('d' | 'i')) && argument.is_number() {
            *argument = state.apply_filter("int", std::slice::from_ref(argument))?;
        }
    }
    format_with(state, pattern, &arguments)
}

fn format(state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    format_with(state, pattern, &arguments.into_values())
}

fn format_with(state: &mut State, pattern: &Value, arguments: &[Value]) -> Result<Value, Error> {
    let mut arguments = format_arguments(state, arguments)?;
    arguments.insert(0, pattern.clone());
    Value::from_function(filters::format).call(state, &arguments)
}

pub fn format_arguments(state: &State, arguments: &[Value]) -> Result<Vec<Value>, Error> {
    let convert = |argument: &Value| {
        if argument.is_undefined() {
            return as_text(state, argument);
        }
        defined(state, argument)?;
        if !argument.is_kwargs() {
            return Ok(printable(argument.clone()));
        }
        let named = |name: Value| Ok((name.to_string(), printable(argument.get_item(&name)?)));
        argument.try_iter()?.map(named).collect::<Result<Kwargs, Error>>().map(Value::from)
    };
    arguments.iter().map(convert).collect()
}

/// Numbers stay numbers, for `%05d`, and lists and maps keep their items, for `{0[1]}` and `%(name)s`.
fn printable(value: Value) -> Value {
    match value.kind() {
        ValueKind::Bool | ValueKind::None => print(&value).into(),
        _ if is_collection(&value) => Value::from_object(PrintedAsJson(value)),
        _ => value,
    }
}

#[derive(Debug)]
struct PrintedAsJson(Value);

impl Object for PrintedAsJson {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.0.kind() == ValueKind::Map { ObjectRepr::Map } else { ObjectRepr::Seq }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get_item(key).ok().filter(|item| !item.is_undefined()).map(printable)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.0.try_iter().into_iter().flatten().collect())
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&print(&self.0))
    }
}
