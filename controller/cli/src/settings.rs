//! The server's settings file. It has the values of those options of `serve` that are not given.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use stoker_client::address;
use stoker_client::config::{PORT, SYSTEM_STATE, default_state_dir};
use stoker_model::problem::suggestion;
use stoker_plan::yaml::clean_text;
use toml::{Spanned, Value};

use super::arguments::{self, DatabaseOptions, ServeOptions};
use super::server::{Database, Server};
use super::{Failure, Outcome};

/// It goes with the system's state folder alone, so that a server for a trial does not take the fleet's database.
const SYSTEM_FILE: &str = "/etc/stoker/controller.toml";

const KEYS: [&str; 9] = [
    "advertise",
    "certificate_lifetime",
    "database",
    "database_password_file",
    "listen",
    "packages",
    "web",
    "web_certificate",
    "web_url",
];

#[derive(Default)]
pub struct Settings {
    pub state_dir: PathBuf,
    database: DatabaseOptions,
    serve: ServeOptions,
}

impl Settings {
    pub fn new(given: arguments::State) -> Outcome<Self> {
        let state_dir = given.state_dir.unwrap_or_else(default_state_dir);
        let is_system = state_dir == Path::new(SYSTEM_STATE);
        let in_file = match given.settings {
            Some(path) => Self::read(&path),
            None if is_system && Path::new(SYSTEM_FILE).try_exists().unwrap_or(true) => {
                Self::read(SYSTEM_FILE.as_ref())
            }
            None => Ok(Self::default()),
        };
        let in_file = in_file.map_err(Failure::BadInput)?;
        let database = DatabaseOptions {
            url: given.database.url.or(in_file.database.url),
            password_file: given.database.password_file.or(in_file.database.password_file),
        };
        Ok(Self { state_dir, database, serve: in_file.serve })
    }

    pub fn database<S: Server>(&self) -> Outcome<Option<S::Database>> {
        let DatabaseOptions { url, password_file } = &self.database;
        let Some(url) = url.clone() else {
            return match password_file {
                Some(_) => Err(Failure::BadInput("--database-password-file needs --database".into())),
                None => Ok(None),
            };
        };
        let password = password_file.as_deref().map(read_text).transpose().map_err(Failure::BadInput)?;
        let password = password.map(|text| text.trim_end_matches('\n').into());
        let checked = S::database(Database { url, password });
        checked.map(Some).map_err(|cause| Failure::BadInput(format!("--database: {cause}")))
    }

    pub fn fill_in(&self, given: ServeOptions) -> ServeOptions {
        let own = self.serve.clone();
        ServeOptions {
            listen: given.listen.or(own.listen),
            advertise: if given.advertise.is_empty() { own.advertise } else { given.advertise },
            packages: given.packages.or(own.packages),
            certificate_lifetime: given.certificate_lifetime.or(own.certificate_lifetime),
            web: given.web.or(own.web),
            web_certificate: given.web_certificate.or(own.web_certificate),
            web_url: given.web_url.or(own.web_url),
        }
    }

    fn read(path: &Path) -> Result<Self, String> {
        Self::parse(&read_text(path)?, path)
    }

    /// No message quotes a line, since a URL may hold a password.
    fn parse(text: &str, path: &Path) -> Result<Self, String> {
        let place = |offset: usize| format!("{}:{}", path.display(), text[..offset].matches('\n').count() + 1);
        let entries: BTreeMap<Spanned<String>, Value> = toml::from_str(text).map_err(|error| {
            let place = place(error.span().unwrap_or_default().start);
            format!("{place}: {}; write each setting as KEY = \"VALUE\"", error.message().trim())
        })?;
        let folder = path.parent().unwrap_or(path);
        let mut settings = Self::default();
        for (key, value) in entries {
            let set = settings.set(&key.get_ref().replace('-', "_"), value, folder);
            set.map_err(|cause| format!("{}: {}: {cause}", place(key.span().start), key.get_ref()))?;
        }
        Ok(settings)
    }

    /// A relative path starts from `folder`.
    fn set(&mut self, key: &str, value: Value, folder: &Path) -> Result<(), String> {
        let Self { database, serve, .. } = self;
        let text = || as_text(&value);
        let path = || text().map(|path| Some(folder.join(path)));
        let listening = || text().and_then(|text| address::listening(&text, PORT).map(|_| Some(text)));
        match key {
            "advertise" => {
                let hosts = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
                serve.advertise =
                    hosts.iter().map(|host| address::advertised(&as_text(host)?)).collect::<Result<_, _>>()?
            }
            "certificate_lifetime" => serve.certificate_lifetime = Some(arguments::lifetime(&text()?)?),
            "database" => database.url = Some(text()?),
            "database_password_file" => database.password_file = path()?,
            "listen" => serve.listen = listening()?,
            "packages" => serve.packages = path()?,
            "web" => serve.web = listening()?,
            "web_certificate" => serve.web_certificate = path()?,
            "web_url" => serve.web_url = Some(address::web_url(&text()?)?),
            _ => return Err(format!("there is no such setting{}", suggestion(key, KEYS))),
        }
        Ok(())
    }
}

fn as_text(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.trim().into()),
        Value::Integer(port) => Ok(port.to_string()),
        other => Err(format!("expected text in quotes, and found a value of the type {}", other.type_str())),
    }
}

/// Without a byte order mark or carriage returns.
pub fn read_text(path: &Path) -> Result<String, String> {
    let text = std::fs::read_to_string(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    Ok(clean_text(&text))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, String> {
        Settings::parse(&clean_text(text), "/etc/a.toml".as_ref())
    }

    #[test]
    fn settings_are_read_as_people_type_them_and_an_option_wins() {
        let settings =
            parse("\u{feff}advertise = 'a.test'\r\nweb = 8000\r\nweb-certificate = 'page.pem'\r\nlisten = ':1'")
                .unwrap();
        let options = settings.fill_in(ServeOptions { listen: Some(":2".into()), ..ServeOptions::default() });
        assert_eq!(options.advertise, [("a.test".into(), None)]);
        assert_eq!([options.web, options.listen].map(Option::unwrap), ["8000", ":2"]);
        assert_eq!(options.web_certificate, Some("/etc/page.pem".into()));
    }

    #[test]
    fn a_mistake_is_named_with_its_line_and_no_password_is_shown() {
        let cases = [
            ("\nadvertize = 'a'", "/etc/a.toml:2: advertize: there is no such setting; did you mean `advertise`?"),
            ("advertise = ['a', 'https://b']", "/etc/a.toml:1: advertise: expected HOST or HOST:PORT"),
            ("web = true", "/etc/a.toml:1: web: expected text in quotes"),
            ("# a\ndatabase = postgres://u:hunter2@db/s", "/etc/a.toml:2: "),
        ];
        for (text, start) in cases {
            let message = parse(text).err().unwrap();
            assert!(message.starts_with(start) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn the_packaged_file_sets_nothing_and_has_a_valid_example_of_every_key() {
        let file = include_str!("../../../packaging/controller.toml");
        assert!(file.parse::<toml::Table>().unwrap().is_empty());
        let examples = Vec::from_iter(
            file.lines().filter_map(|line| line.strip_prefix('#')).filter(|line| !line.starts_with(' ')),
        );
        parse(&examples.join("\n")).unwrap();
        let mut keys = Vec::from_iter(examples.iter().filter_map(|line| line.split(' ').next()));
        keys.sort();
        assert_eq!(keys, KEYS);
    }
}
