//! Parameters as an operator gives them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::{self, Node, Origin, Style};
use stoker_plan::{SecretValues, StackFiles};

/// Values for parameters, before their types are known. A later one replaces an earlier one.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Given(BTreeMap<String, Entry>);

#[derive(Clone, Deserialize, Serialize)]
pub struct Entry {
    pub at: Location,
    pub value: Node,
    /// It was typed on the command line, where a list or a map is text too.
    typed: bool,
    secret: Secrecy,
}

#[derive(Clone, Deserialize, Serialize)]
enum Secrecy {
    Either,
    /// For a secret parameter, the text names a file. This is what reading that file gave.
    File(Result<String, String>),
    /// Only a secret parameter may have it.
    Required,
    /// For a secret parameter it is a stand-in, which is taken as it is.
    StandIn,
}

impl Given {
    pub fn iter(&self) -> impl Iterator<Item = (&String, &Entry)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.0.get(name)
    }

    /// Adds `-p name=text`.
    pub fn add_option(&mut self, name: &str, text: &str) {
        let at = Location::new(&format!("-p {name}"), 0);
        self.0.insert(
            name.into(),
            Entry {
                value: Node::scalar(text, Style::Quoted, &at, Origin::Data),
                at,
                typed: true,
                secret: Secrecy::Either,
            },
        );
    }

    /// Adds `-p name=@path`, with what reading the path gave. To a parameter that is not secret, `@daily` is text.
    pub fn add_option_or_file(&mut self, name: &str, text: &str, content: Result<String, String>) {
        self.add_option(name, text);
        self.0.entry(name.into()).and_modify(|entry| entry.secret = Secrecy::File(content));
    }

    /// Adds `--secret-env`.
    pub fn add_secret(&mut self, name: &str, text: &str) {
        let at = Location::new(&format!("--secret-env {name}"), 0);
        self.0.insert(
            name.into(),
            Entry {
                value: Node::scalar(text, Style::Quoted, &at, Origin::Secret),
                at,
                typed: true,
                secret: Secrecy::Required,
            },
        );
    }

    /// Adds a YAML map of names and values. A file of another shape is not quoted, since it may hold a secret.
    pub fn add_file(&mut self, file: &str, text: &str) -> Result<(), Problem> {
        for (key, value) in (Node { origin: Origin::Secret, ..yaml::parse(file, text)? }).entries()? {
            self.0.insert(
                key.text().unwrap_or_default().into(),
                Entry { at: key.at.clone(), value: value.clone(), typed: false, secret: Secrecy::Either },
            );
        }
        Ok(())
    }

    pub fn from_json(params: &serde_json::Map<String, Json>) -> Self {
        let mut given = Self::default();
        params.iter().for_each(|(name, value)| given.add_json(name, value));
        given
    }

    pub fn of_files(files: &StackFiles) -> Self {
        let mut given = Self::from_json(&files.params);
        if files.secrets == SecretValues::StandIns {
            given.0.values_mut().for_each(|entry| entry.secret = Secrecy::StandIn);
        }
        given
    }

    pub fn add_json(&mut self, name: &str, value: &Json) {
        let at = Location::new(&format!("parameter {name}"), 0);
        self.0.insert(
            name.into(),
            Entry { value: Node::from_json(value, &at, Origin::Data), at, typed: false, secret: Secrecy::Either },
        );
    }
}

impl Entry {
    /// Its value, if that only stands in for the value of a `secret` parameter.
    pub fn stand_in(&self, secret: bool) -> Option<Json> {
        (secret && matches!(self.secret, Secrecy::StandIn)).then(|| self.value.to_json())
    }

    /// The text, if it was typed on the command line, for a parameter that is `secret` or not.
    pub fn typed_text(&self, secret: bool) -> Result<Option<&str>, Problem> {
        let typed = self.value.text().unwrap_or_default();
        let text = match (&self.secret, secret) {
            // The newline that an editor or `echo` puts after a password is no part of it. A key of many lines keeps its last.
            (Secrecy::File(Ok(content)), true) => {
                content.strip_suffix('\n').filter(|line| !line.contains('\n')).unwrap_or(content)
            }
            (Secrecy::File(Err(cause)), true) => {
                return Err(self.at.problem(format!(
                    "cannot read the file named after `@`: {cause}; give a secret that starts with `@` by --secret-env"
                )));
            }
            (Secrecy::File(Ok(_)), false) => {
                return Err(self.at.problem(
                    "only a secret parameter is read from a file; to mean the text itself, put it in a `-f` file",
                ));
            }
            (Secrecy::Required, false) => {
                return Err(self
                    .at
                    .problem("that parameter is not secret, so it would be shown; declare it with `secret: true`, or in a Heat template `hidden: true`"));
            }
            _ => typed,
        };
        Ok(self.typed.then_some(text))
    }
}
