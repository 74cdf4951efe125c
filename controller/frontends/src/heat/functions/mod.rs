//! The intrinsic functions that depend on their arguments alone. An error is a cause.

mod collections;
mod text;
mod url;

use super::value::{Gap, Value};
use crate::heat::version::{JUNO, KILO, LIBERTY, MITAKA, NEWTON, OCATA, PIKE, Version};

/// The most text that a function may give, in bytes, and the most parts.
pub const MAX_TEXT: usize = 16 << 20;
const MAX_PARTS: usize = 2_000_000;

type Outcome = Result<Value, String>;

/// How the arguments must be written: as a list or a map, and not as a call that gives one.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Any,
    List,
    Map,
}

pub struct Function {
    pub name: &'static str,
    pub since: Version,
    /// The first version in which it is an error.
    pub until: Version,
    pub form: Form,
    /// `None` for one that needs the stack.
    apply: Option<fn(&Value, Version) -> Outcome>,
}

const FIRST: Version = Version(0);
const NEVER: Version = Version(u32::MAX);

const fn pure(name: &'static str, since: Version, form: Form, apply: fn(&Value, Version) -> Outcome) -> Function {
    Function { name, since, until: NEVER, form, apply: Some(apply) }
}

const fn bound(name: &'static str, since: Version, form: Form) -> Function {
    Function { name, since, until: NEVER, form, apply: None }
}

const fn until(until: Version, function: Function) -> Function {
    Function { until, ..function }
}

#[rustfmt::skip]
const FUNCTIONS: [Function; 30] = [
    bound("get_param", FIRST, Form::Any),
    bound("get_resource", FIRST, Form::Any),
    bound("get_attr", FIRST, Form::List),
    bound("get_file", FIRST, Form::Any),
    bound("resource_facade", FIRST, Form::Any),
    bound("if", NEWTON, Form::List),
    bound("yaql", NEWTON, Form::Any),
    pure("list_join", FIRST, Form::List, text::join),
    pure("str_replace", FIRST, Form::Map, |arguments, version| text::replace(arguments, version, text::Strictness::Lax)),
    pure("str_replace_strict", OCATA, Form::Map, |arguments, version| text::replace(arguments, version, text::Strictness::Used)),
    pure("str_replace_vstrict", PIKE, Form::Map, |arguments, version| text::replace(arguments, version, text::Strictness::Filled)),
    pure("str_split", LIBERTY, Form::Any, text::split),
    pure("digest", KILO, Form::Any, text::digest),
    pure("make_url", PIKE, Form::Map, url::make),
    pure("repeat", KILO, Form::Map, collections::repeat),
    pure("map_merge", MITAKA, Form::Any, collections::merge),
    pure("map_replace", NEWTON, Form::Any, collections::rename),
    pure("filter", OCATA, Form::List, collections::filter),
    pure("list_concat", PIKE, Form::Any, collections::concat),
    pure("list_concat_unique", PIKE, Form::Any, collections::concat_unique),
    pure("contains", PIKE, Form::List, collections::contains),
    until(LIBERTY, pure("Fn::Select", FIRST, Form::List, collections::select)),
    until(JUNO, bound("Ref", FIRST, Form::Any)),
    until(JUNO, bound("Fn::ResourceFacade", FIRST, Form::Any)),
    until(JUNO, bound("Fn::GetAZs", FIRST, Form::Any)),
    until(JUNO, pure("Fn::Join", FIRST, Form::List, text::join)),
    until(JUNO, pure("Fn::Split", FIRST, Form::List, text::old_split)),
    until(JUNO, pure("Fn::Replace", FIRST, Form::List, text::old_replace)),
    until(JUNO, pure("Fn::Base64", FIRST, Form::Any, |given, _| given.text().map(Value::from).ok_or_else(|| expected("text", given)))),
    until(JUNO, pure("Fn::MemberListToMap", FIRST, Form::List, collections::members)),
];

/// One from a later version is none, and its call is plain data.
pub fn find(name: &str, version: Version) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.name == name && function.since <= version)
}

impl Function {
    /// Gives `None` if it needs the stack.
    pub fn apply(&self, arguments: &Value, version: Version) -> Option<Outcome> {
        let apply = self.apply?;
        // These two only move values about, so they can move gaps.
        let is_open = |items: &[Value]| {
            !items.iter().any(|item| item.is_gap() || item.map().is_some_and(|map| map.keys().any(Value::is_gap)))
        };
        let moves = matches!(self.name, "map_merge" | "list_concat") && arguments.list().is_some_and(is_open);
        Some(match Gap::of([arguments]) {
            Some(gap) if !moves => {
                let makes_text = self.name.starts_with("str_replace")
                    || matches!(self.name, "list_join" | "Fn::Join" | "Fn::Replace");
                let rough = makes_text.then(|| apply(&arguments.sketched(), version).ok()).flatten();
                let sketch = rough.as_ref().or(arguments.get("template")).and_then(Value::sketch);
                Ok(Gap { sketch: sketch.map(Into::into), ..gap }.into())
            }
            _ => apply(arguments, version),
        })
    }
}

fn expected(what: &str, found: &Value) -> String {
    format!("expected {what}, found {}", found.kind())
}

fn exactly<'a, const N: usize>(arguments: &'a Value, usage: &str) -> Result<&'a [Value; N], String> {
    arguments.list().and_then(|items| items.try_into().ok()).ok_or_else(|| format!("it takes {usage}"))
}

fn within_limit(bytes: usize) -> Result<(), String> {
    if bytes > MAX_TEXT { Err(format!("it would give more than {} MiB", MAX_TEXT >> 20)) } else { Ok(()) }
}
