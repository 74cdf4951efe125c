//! Jinja, set up for configuration files: nothing is escaped, and an undefined value is an error.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, ValueKind};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior, Value};
use regex::Regex;

use crate::input::sources::{Sources, normalise, within};
use crate::problem::{Location, Problem};

/// The most that one rendering may do. An instruction costs one, and so do 64 bytes that are made or read.
const FUEL: u64 = 20_000_000;

/// The most that one rendering may produce, in bytes.
const MAX_OUTPUT: usize = 16 << 20;

/// How many parts a value may have when it is printed or handed on, and how deep. A list can hold another many times
/// over at no cost, until then.
const MAX_PARTS: u64 = 2_000_000;
const MAX_DEPTH: usize = 64;

const MAX_INDENT: i64 = 16;

/// Starts the name of a template whose text is the rest of its name. The environment then compiles it once, like a file.
const INLINE: char = '\0';

/// The variable that an expression's value is caught in.
const RESULT: &str = "__result";

/// Stands for `-` while a subscript is analysed as if it were an attribute.
const DASH: &str = "__dash__";

fn regex(pattern: &str) -> Regex {
    #[allow(clippy::expect_used, reason = "the patterns are constants, and every test of a template compiles them")]
    Regex::new(pattern).expect("a valid pattern")
}

static SUBSCRIPT: LazyLock<Regex> = LazyLock::new(|| regex(r#"(\w)((?:\[\s*['"][\w-]+['"]\s*\])+)"#));
static QUOTED: LazyLock<Regex> = LazyLock::new(|| regex(r"[\w-]+"));
static INCLUDE: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"\{%[-+]?\s*(?:include|import|from|extends)\s+['"]([^'"]+)['"]"#));
static BINDING: LazyLock<Regex> =
    LazyLock::new(|| regex(r"\{%[-+]?\s*(?:set|import|from|macro|with|for|call)\b([^=%]*)"));
pub static INTERPOLATION: LazyLock<Regex> = LazyLock::new(|| regex(r"(?s)\{\{.*?\}\}"));

#[derive(Clone, Debug)]
pub struct Template {
    name: String,
    /// It gives a value of any type, not text.
    expression: bool,
    /// Where its text starts.
    at: Location,
    /// Its lines are the file's lines.
    aligned: bool,
}

impl Template {
    /// Gives `None` for text that is no template.
    pub fn inline(text: &str, at: &Location, aligned: bool) -> Option<Self> {
        if let Some(expression) = sole_expression(text) {
            return Some(Self::expression(expression, at));
        }
        let marked = ["{{", "{%", "{#"].iter().any(|mark| text.contains(mark));
        marked.then(|| Self { name: format!("{INLINE}{text}"), expression: false, at: at.clone(), aligned })
    }

    /// An expression, with or without `{{ }}` around it.
    pub fn expression(text: &str, at: &Location) -> Self {
        let text = sole_expression(text.trim()).unwrap_or(text);
        Self {
            name: format!("{INLINE}{{% set {RESULT} = {text} %}}"),
            expression: true,
            at: at.clone(),
            aligned: false,
        }
    }

    pub fn file(path: &str) -> Self {
        Self { name: path.into(), expression: false, at: Location::new(path, 1), aligned: true }
    }

    /// Where a line of this template, or of a file that it includes, is.
    fn locate(&self, name: &str, line: usize) -> Location {
        match name.starts_with(INLINE) {
            true if self.aligned => Location { line: self.at.line + line.saturating_sub(1), ..self.at.clone() },
            true => self.at.clone(),
            false => Location::new(name, line),
        }
    }

    pub fn locate_read(&self, read: &Read) -> Location {
        self.locate(&read.template, read.line)
    }
}

fn sole_expression(text: &str) -> Option<&str> {
    let inner = text.strip_prefix("{{")?.strip_suffix("}}")?;
    let trimmed = inner.strip_prefix('-').unwrap_or(inner);
    let trimmed = trimmed.strip_suffix('-').unwrap_or(trimmed);
    (!inner.contains("{{") && !inner.contains("}}")).then_some(trimmed)
}

/// A name that a template reads, with the attributes that follow it: `params`, `port`.
#[derive(Debug)]
pub struct Read {
    pub path: Vec<String>,
    template: Arc<str>,
    line: usize,
}

/// Why rendering failed.
pub struct Failure {
    pub problem: Problem,
    /// A name is unknown, which other values would not mend.
    pub unknown_name: bool,
}

pub struct Templates {
    pub sources: Arc<dyn Sources>,
    environment: Environment<'static>,
    reads: Mutex<HashMap<String, Arc<[Read]>>>,
}

impl Templates {
    pub fn new(sources: Arc<dyn Sources>) -> Self {
        let mut environment = Environment::new();
        minijinja_contrib::add_to_environment(&mut environment);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_fuel(Some(FUEL));
        environment.set_debug(true);
        environment.set_syntax(SyntaxConfig::builder().keep_trailing_newline(true).build().unwrap_or_default());
        environment.set_formatter(|out, state, value| match value.kind() {
            // It gets here only from an `if` without an `else`, and prints nothing.
            ValueKind::Undefined => minijinja::escape_formatter(out, state, value),
            _ => Ok(out.write_str(&print(defined(state, value)?))?),
        });
        // The built-in ones let an undefined item pass, as nothing or as null.
        environment.add_filter("string", |state: &State, value: &Value| defined(state, value).map(print));
        environment.add_filter("join", join);
        environment
            .add_function("fail", |message: String| Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message)));
        environment.add_filter("tojson", to_json);
        environment.set_path_join_callback(|name, including| included(name, including).into());
        let files = sources.clone();
        environment.set_loader(move |name| match name.strip_prefix(INLINE) {
            Some(text) => Ok(Some(text.to_owned())),
            None => files
                .text(name)
                .map(Some)
                .map_err(|cause| Error::new(ErrorKind::TemplateNotFound, format!("{name}: {cause}"))),
        });
        Self { sources, environment, reads: Mutex::default() }
    }

    /// What the template and the files that it includes read from outside.
    pub fn reads(&self, template: &Template) -> Result<Arc<[Read]>, Problem> {
        let mut cache = self.reads.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(reads) = cache.get(&template.name) {
            return Ok(reads.clone());
        }
        let (mut reads, mut bound) = (Vec::new(), BTreeSet::new());
        let (mut next, mut seen) = (vec![template.name.clone()], BTreeSet::new());
        while let Some(name) = next.pop() {
            let compiled =
                self.environment.get_template(&name).map_err(|error| self.failure(template, &error).problem)?;
            let source = compiled.source();
            let included = INCLUDE.captures_iter(source).map(|include| self::included(&include[1], &name));
            // One that is missing fails when it is reached, at its line.
            next.extend(included.filter(|file| self.sources.text(file).is_ok() && seen.insert(file.clone())));
            bound.extend(BINDING.captures_iter(source).flat_map(|binding| words(&binding[1])));
            reads.extend(self.own_reads(&name, source));
        }
        let global = |name: &str| {
            self.environment.globals().any(|(global, _)| global == name)
                || matches!(name, "loop" | "caller" | "self" | "super")
        };
        // The analysis takes a name that is set in one branch, or by an including template, for one from outside.
        let scoped = |name: &str| matches!(name, "params" | "node" | "peers" | "groups" | "steps" | "feeds");
        reads.retain(|read| scoped(&read.path[0]) || !(global(&read.path[0]) || bound.contains(&read.path[0])));
        // In `steps.first-one`, what is wrong with `steps.first` explains more than that `one` is undefined.
        reads.sort_by_key(|read| !scoped(&read.path[0]));
        Ok(cache.entry(template.name.clone()).or_insert(reads.into()).clone())
    }

    fn own_reads(&self, name: &str, source: &str) -> Vec<Read> {
        let dotted = SUBSCRIPT.replace_all(source, |found: &regex::Captures| {
            words(&found[2])
                .iter()
                .fold(found[1].to_owned(), |path, key| format!("{path}.{DASH}{}", key.replace('-', DASH)))
        });
        let analysed =
            self.environment.template_from_str(&dotted).or_else(|_| self.environment.template_from_str(source));
        let paths: BTreeSet<_> =
            analysed.map(|template| template.undeclared_variables(true)).unwrap_or_default().into_iter().collect();
        let template: Arc<str> = name.into();
        let read = |dotted_path: &String| {
            let path =
                dotted_path.split('.').map(|key| key.strip_prefix(DASH).unwrap_or(key).replace(DASH, "-")).collect();
            let in_code = |line: &&str| {
                line.split_once(dotted_path.as_str())
                    .is_some_and(|(before, _)| before.contains("{{") || before.contains("{%"))
            };
            let line = dotted
                .lines()
                .position(|line| in_code(&line))
                .or_else(|| dotted.lines().position(|line| line.contains(dotted_path)));
            Read { path, template: template.clone(), line: line.unwrap_or(0) + 1 }
        };
        paths.iter().map(read).collect()
    }

    /// An expression's value may be undefined; any other template gives text.
    pub fn evaluate(&self, template: &Template, context: Value) -> Result<Value, Failure> {
        let evaluate = || {
            let compiled = self.environment.get_template(&template.name)?;
            if template.expression {
                let value = compiled.render_captured(context)?.state().lookup(RESULT).unwrap_or_default();
                return Extent::of(&value).map(|_| value);
            }
            let mut output = Bounded(Vec::new());
            compiled.render_captured_to(context, &mut output)?;
            Ok(Value::from(String::from_utf8_lossy(&output.0).into_owned()))
        };
        evaluate().map_err(|error| self.failure(template, &error))
    }

    fn failure(&self, template: &Template, mut error: &Error) -> Failure {
        while let Some(cause) = std::error::Error::source(error).and_then(|cause| cause.downcast_ref()) {
            error = cause;
        }
        let culprit = error.template_source().zip(error.range()).and_then(|(source, range)| source.get(range));
        let message = match (error.kind(), error.detail(), culprit) {
            (ErrorKind::UndefinedError, _, Some(culprit)) => format!("something is undefined in `{}`", culprit.trim()),
            (ErrorKind::OutOfFuel, ..) => format!("the template takes more than {FUEL} steps to render"),
            (ErrorKind::WriteFailure, ..) => format!("the template renders to more than {} MiB", MAX_OUTPUT >> 20),
            (ErrorKind::SyntaxError, Some(detail), _) if template.expression => {
                format!("the expression does not parse: {}", detail.replace("end of block", "its end"))
            }
            (ErrorKind::SyntaxError, Some(detail), _) => {
                format!(
                    "the template does not parse: {}; to keep `{{{{` or `{{#` as text, wrap it in {{% raw %}} and {{% endraw %}}",
                    detail
                )
            }
            (ErrorKind::InvalidOperation, Some(detail), _) => detail.into(),
            (kind, Some(detail), _) => format!("{kind}: {detail}"),
            (kind, None, _) => kind.to_string(),
        };
        let at = error
            .name()
            .zip(error.line())
            .map_or_else(|| template.at.clone(), |(name, line)| template.locate(name, line));
        let unknown_name = matches!(
            error.kind(),
            ErrorKind::UndefinedError
                | ErrorKind::UnknownFilter
                | ErrorKind::UnknownFunction
                | ErrorKind::UnknownTest
                | ErrorKind::TemplateNotFound
        );
        Failure { problem: at.problem(message), unknown_name }
    }
}

/// A path that starts with a dot is relative to the template that names it, as a module needs; any other, to the stack file.
fn included(path: &str, including: &str) -> String {
    match including.rsplit_once('/') {
        Some((folder, _)) if (path.starts_with("./") || path.starts_with("../")) && !including.starts_with(INLINE) => {
            within(folder, path)
        }
        _ => normalise(path),
    }
}

fn words(text: &str) -> Vec<String> {
    QUOTED.find_iter(text).map(|word| word.as_str().into()).collect()
}

/// Configuration files want `true`, nothing and JSON, where Python prints `True`, `None` and single quotes.
fn print(value: &Value) -> String {
    match value.kind() {
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::None => String::new(),
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
            serde_json::to_string(value).unwrap_or_else(|_| value.to_string())
        }
        _ => value.to_string(),
    }
}

fn join(state: &State, items: &Value, separator: Option<&str>, options: Kwargs) -> Result<String, Error> {
    let (attribute, separator): (Option<&str>, _) = (options.get("attribute")?, separator.unwrap_or_default());
    options.assert_all_used()?;
    let part = |item| {
        let mut path = attribute.into_iter().flat_map(|path| path.split('.'));
        state.consume_fuel(separator.len() as u64 / 64)?;
        defined(state, &path.try_fold(item, |item: Value, key| item.get_attr(key))?).map(print)
    };
    let items = if items.is_undefined() { Err(ErrorKind::UndefinedError.into()) } else { items.try_iter() };
    Ok(items?.map(part).collect::<Result<Vec<_>, _>>()?.join(separator))
}

fn to_json(state: &State, value: &Value, indent: Option<Value>, options: Kwargs) -> Result<Value, Error> {
    // An indentation takes no fuel, so only this bounds it.
    let width = indent.clone().or(options.peek("indent")?).and_then(|width| width.as_i64());
    if width.is_some_and(|width| width > MAX_INDENT) {
        return Err(Error::new(ErrorKind::InvalidOperation, format!("tojson indents by at most {MAX_INDENT}")));
    }
    minijinja::filters::tojson(defined(state, value)?, indent, options)
}

fn defined<'a>(state: &State, value: &'a Value) -> Result<&'a Value, Error> {
    let extent = Extent::of(value)?;
    state.consume_fuel(extent.parts + extent.bytes as u64 / 64)?;
    if extent.undefined { Err(ErrorKind::UndefinedError.into()) } else { Ok(value) }
}

/// `map(attribute=…)` with a wrong name gives a list of undefined values, which must not pass as nulls.
pub fn holds_undefined(value: &Value) -> bool {
    Extent::of(value).is_ok_and(|extent| extent.undefined)
}

/// All that is in a value.
#[derive(Default)]
struct Extent {
    parts: u64,
    bytes: usize,
    undefined: bool,
}

impl Extent {
    /// Fails as soon as the value is past a limit.
    fn of(value: &Value) -> Result<Self, Error> {
        let mut extent = Self::default();
        extent.add(value, 0).map(|()| extent)
    }

    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.parts += 1;
        self.bytes += value.as_str().map_or(0, str::len);
        self.undefined |= value.is_undefined();
        let too =
            |what: String| Err(Error::new(ErrorKind::InvalidOperation, format!("a value of the template {what}")));
        let mut items = std::iter::once(value).flat_map(Value::try_iter).flatten();
        match value.kind() {
            _ if self.bytes > MAX_OUTPUT => Err(ErrorKind::WriteFailure.into()),
            _ if self.parts > MAX_PARTS => too(format!("has more than {MAX_PARTS} parts")),
            _ if depth > MAX_DEPTH => too(format!("is nested more than {MAX_DEPTH} deep")),
            ValueKind::Seq | ValueKind::Iterable => items.try_for_each(|item| self.add(&item, depth + 1)),
            ValueKind::Map => items.try_for_each(|key| {
                self.add(&key, depth + 1)?;
                self.add(&value.get_item(&key)?, depth + 1)
            }),
            _ => Ok(()),
        }
    }
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT {
            Err(std::io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
