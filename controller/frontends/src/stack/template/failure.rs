//! Turns the engine's errors into problems, with the user's own line and words.

use std::borrow::Cow;

use minijinja::{Error, ErrorKind};
use stoker_model::problem::Problem;

use super::Template;
use super::files::Files;
use super::header::InHeader;
use super::limits::{FUEL, MAX_OUTPUT};

/// Why rendering failed.
pub struct Failure {
    pub problem: Problem,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// A wrong name or type, which other values would not fix. The message quotes no value.
    Mistake,
    /// An included file is missing. The message has its path, which may come from a value.
    MissingFile,
    /// The template may work with other values. The message may quote one.
    Values,
}

/// Marks an error as a [`Cause::Mistake`].
#[derive(Debug, thiserror::Error)]
#[error("a mistake in the template")]
struct Mistake;

/// An error with [`Cause::Values`].
pub fn invalid(message: impl Into<Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}

/// An error with [`Cause::Mistake`].
pub fn mistake(message: impl Into<Cow<'static, str>>) -> Error {
    invalid(message).with_source(Mistake)
}

impl Failure {
    pub(super) fn new(files: &Files, template: &Template, mut error: &Error) -> Self {
        while let Some(cause) = std::error::Error::source(error).and_then(|cause| cause.downcast_ref()) {
            error = cause;
        }
        let in_header = std::error::Error::source(error).and_then(|source| source.downcast_ref());
        let at = match (in_header, error.name(), error.line()) {
            (Some(InHeader(name)), ..) => template.locate(name, 1),
            (_, Some(name), Some(line)) => template.locate(name, line + files.header_lines(name)),
            _ => template.at.clone(),
        };
        Self { problem: at.problem(message(files, template, error)), cause: cause(error) }
    }
}

fn cause(error: &Error) -> Cause {
    match error.kind() {
        ErrorKind::UndefinedError | ErrorKind::UnknownFilter | ErrorKind::UnknownFunction | ErrorKind::UnknownTest => {
            Cause::Mistake
        }
        ErrorKind::TemplateNotFound => Cause::MissingFile,
        _ if std::error::Error::source(error).is_some_and(|source| source.is::<Mistake>()) => Cause::Mistake,
        _ => Cause::Values,
    }
}

/// The part of the user's source that an error is about.
struct Culprit {
    text: String,
    /// An inserted check has failed on it.
    checked: bool,
}

fn culprit(files: &Files, error: &Error) -> Option<Culprit> {
    let file = files.get(error.name()?).ok()?;
    let range = error.range()?;
    let check = file.insertions.check_at(&range);
    // The engine's own range may start anywhere in the expression, or before it.
    let original = file.insertions.original(&range);
    let expression = file.expressions.iter().find(|it| it.start < original.end && original.start < it.end);
    let text = file.source.get(check.clone().or(expression.cloned()).unwrap_or(original))?.trim().into();
    Some(Culprit { text, checked: check.is_some() })
}

fn message(files: &Files, template: &Template, error: &Error) -> String {
    match (error.kind(), error.detail(), culprit(files, error)) {
        (ErrorKind::UndefinedError, _, Some(culprit)) => format!("something is undefined in `{}`", culprit.text),
        (ErrorKind::OutOfFuel, ..) => format!("the template takes more than {FUEL} steps to render"),
        (ErrorKind::WriteFailure, ..) => format!("the template renders to more than {} MiB", MAX_OUTPUT >> 20),
        (ErrorKind::SyntaxError, Some(detail), _) if template.expression => {
            format!("the expression does not parse: {}", detail.replace("end of block", "its end"))
        }
        (ErrorKind::SyntaxError, Some(detail), _) => format!(
            "the template does not parse: {detail}; to keep `{{{{` or `{{#` as text, wrap it in {{% raw %}} and {{% endraw %}}"
        ),
        (ErrorKind::InvalidOperation, Some(detail), Some(culprit)) if culprit.checked => {
            format!("in `{}`, {detail}", culprit.text)
        }
        (ErrorKind::InvalidOperation, Some(detail), _) => detail.into(),
        (kind, Some(detail), _) => format!("{kind}: {detail}"),
        (kind, None, _) => kind.to_string(),
    }
}
