//! Jinja, set up for configuration files: nothing is escaped, and a template gives the right answer or an error.
//!
//! A template takes this way through the modules:
//!
//! 1. [`files`] parses it and its [`header`], [`survey`] lists the names that it uses, and [`rewrite`] inserts checks
//!    around its operands.
//! 2. [`names`] refuses unknown filters, tests and functions, and tells what the template reads from outside.
//! 3. The engine renders it, with [`operators`], [`logic`], [`printing`] and [`ansible`], within the limits of
//!    [`extent`].
//! 4. [`failure`] words what went wrong.

mod ansible;
mod changeable;
mod comparison;
mod extent;
mod failure;
mod files;
mod header;
mod limits;
mod logic;
mod lookup;
mod making;
mod meaning;
mod methods;
mod names;
mod operators;
mod printing;
#[cfg(test)]
mod reference;
mod rewrite;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod tree;
mod versions;
mod whitespace;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value};
use parking_lot::Mutex;
use stoker_model::problem::{Location, Problem};

pub use self::extent::holds_undefined;
use self::extent::{Bounded, Extent};
pub use self::failure::{Cause, Failure};
use self::files::Files;
use self::limits::FUEL;
pub use self::names::CONTEXT;
use self::names::{Family, Read};
pub use self::operators::truth;
use self::printing::PrintedValue;
pub use self::survey::COMPUTED;
pub use self::text::print;
use self::whitespace::Layout;
pub use self::whitespace::Whitespace;
use crate::input::sources::Sources;

/// Starts the name of a template whose text is the rest of its name. The environment then compiles it once, like a file.
const INLINE: char = '\0';

/// The variable that an expression's value is caught in.
const RESULT: &str = "__result";

#[derive(Clone, Debug)]
pub struct Template {
    name: String,
    /// It gives a value of any type, not text.
    expression: bool,
    /// Where its text starts.
    at: Location,
    /// Its lines are the file's lines.
    aligned: bool,
    whitespace: Whitespace,
}

impl Template {
    /// Gives `None` for text that is no template.
    pub fn inline(text: &str, at: &Location, aligned: bool) -> Option<Self> {
        if let Some(expression) = sole_expression(text) {
            return Some(Self::expression(expression, at));
        }
        let marked = ["{{", "{%", "{#"].iter().any(|mark| text.contains(mark));
        marked.then(|| Self {
            name: format!("{INLINE}{text}"),
            expression: false,
            at: at.clone(),
            aligned,
            whitespace: Whitespace::default(),
        })
    }

    /// An expression, with or without `{{ }}` around it.
    pub fn expression(text: &str, at: &Location) -> Self {
        let text = sole_expression(text.trim()).unwrap_or(text);
        Self {
            name: format!("{INLINE}{{% set {RESULT} = {text} %}}"),
            expression: true,
            at: at.clone(),
            aligned: false,
            whitespace: Whitespace::default(),
        }
    }

    pub fn file(path: &str) -> Self {
        Self {
            name: path.into(),
            expression: false,
            at: Location::new(path, 1),
            aligned: true,
            whitespace: Whitespace::default(),
        }
    }

    /// Sets the options for this template and the files that it includes. A file's `#jinja2:` line overrides them.
    pub fn with_whitespace(self, whitespace: Whitespace) -> Self {
        Self { whitespace, ..self }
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
        self.locate(&read.file, read.line)
    }
}

fn sole_expression(text: &str) -> Option<&str> {
    let inner = text.strip_prefix("{{")?.strip_suffix("}}")?;
    let trimmed = inner.strip_prefix('-').unwrap_or(inner);
    let trimmed = trimmed.strip_suffix('-').unwrap_or(trimmed);
    // A `}}` that closes two maps, or that is in quotes, ends nothing.
    let mut tokens = tokenize(text, false, SyntaxConfig::default()).map_while(Result::ok);
    let end = tokens.find(|(token, _)| matches!(token, Token::VariableEnd));
    end.is_none_or(|(_, span)| span.end_offset as usize == text.len()).then_some(trimmed)
}

pub struct Templates {
    pub sources: Arc<dyn Sources>,
    /// An environment has one syntax, so each layout that is used gets its own.
    environments: Mutex<HashMap<Layout, Arc<Environment<'static>>>>,
    files: Arc<Files>,
    /// By template, for those whose includes are all literal.
    reads: Mutex<HashMap<String, Arc<[Read]>>>,
}

impl Templates {
    pub fn new(sources: Arc<dyn Sources>) -> Self {
        let files = Files::new(sources.clone());
        Self { sources, environments: Mutex::default(), files, reads: Mutex::default() }
    }

    fn environment(&self, layout: Layout) -> Arc<Environment<'static>> {
        self.environments.lock().entry(layout).or_insert_with(|| Arc::new(environment(&self.files, layout))).clone()
    }

    /// What the template and the files that it includes read from outside, in every branch.
    ///
    /// The context matters only where the path of an included file is computed.
    pub fn reads(&self, template: &Template, context: &Value) -> Result<Arc<[Read]>, Problem> {
        crate::limits::note(&template.at);
        let cache = || self.reads.lock();
        if let Some(reads) = cache().get(&template.name) {
            return Ok(reads.clone());
        }
        let environment = self.environment(Layout::default());
        let family = Family::gather(&self.files, template, &BTreeSet::new())?;
        if family.computed_includes().next().is_some() {
            return Ok(self.family_in(template, context)?.reads(&environment, template)?.into());
        }
        let reads: Arc<[Read]> = family.reads(&environment, template)?.into();
        cache().insert(template.name.clone(), reads.clone());
        Ok(reads)
    }

    /// Finds the files that computed paths name.
    ///
    /// A trial rendering finds all that a rendering with this context loads. The trial may skip a branch, or stop at a
    /// value that is not known yet, so each path is also computed by itself.
    fn family_in(&self, template: &Template, context: &Value) -> Result<Family, Problem> {
        let mut computed = files::recording(|| drop(self.evaluate(template, context.clone())));
        loop {
            let family = Family::gather(&self.files, template, &computed)?;
            let known = computed.len();
            for (including, expression) in family.computed_includes() {
                let path = self.evaluate(&Template::expression(expression, &template.at), context.clone());
                computed.extend(path.unwrap_or_default().as_str().map(|path| files::included(path, including)));
            }
            if computed.len() == known {
                return Ok(family);
            }
        }
    }

    /// An expression's value may be undefined; any other template gives text.
    pub fn evaluate(&self, template: &Template, context: Value) -> Result<Value, Failure> {
        crate::limits::note(&template.at);
        let evaluate = || {
            let file = self.files.get(&template.name)?;
            let layout = Layout::new(template.whitespace, file.header);
            let environment = self.environment(layout);
            let compiled = environment.get_template(&template.name)?;
            if template.expression {
                let rendering = compiled.render_captured(context)?;
                let value = rendering.state().lookup(RESULT).unwrap_or_default();
                if printing::lacks_else(rendering.state(), &value) {
                    return Ok(Value::from(()));
                }
                return Extent::of(&value).map(|_| value);
            }
            let mut output = Bounded::default();
            let rendering = compiled.render_captured_to(context, &mut output)?;
            let printed_value = rendering.state().get_extension::<PrintedValue>().is_some();
            let mut text = output.into_text();
            if layout.for_ansible {
                whitespace::restore_ending(&mut text, &file.source, printed_value);
            }
            Ok(text.into())
        };
        evaluate().map_err(|error| Failure::new(&self.files, template, &error))
    }
}

fn environment(files: &Arc<Files>, layout: Layout) -> Environment<'static> {
    let mut environment = Environment::new();
    minijinja_contrib::add_to_environment(&mut environment);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    environment.set_fuel(Some(FUEL));
    environment.set_debug(true);
    environment.set_syntax(layout.syntax());
    environment.add_function("fail", |message: String| Err::<Value, _>(failure::invalid(message)));
    // It prints every variable, secrets included, without naming any.
    environment.remove_global("debug");
    operators::add_to(&mut environment);
    logic::add_to(&mut environment);
    printing::add_to(&mut environment);
    changeable::add_to(&mut environment);
    environment.set_unknown_method_callback(methods::call);
    ansible::add_to(&mut environment);
    if layout.for_ansible {
        ansible::replace_builtins(&mut environment);
    }
    files.install(&mut environment);
    environment
}
