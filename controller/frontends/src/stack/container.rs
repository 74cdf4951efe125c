//! A service that is a container: its keys, and the lines of its unit.

use std::collections::BTreeMap;

use stoker_model::problem::Problem;
use stoker_plan::yaml::Node;

use super::keys;
use super::reader::Reader;
use super::scalar::{self, Expected};
use super::unit_syntax::{Line, command_line};

/// The engine is picked on the node, at each start: an earlier step may be what installs it.
const ENGINE: &str = r#"/bin/sh -c 'exec "$$(command -v docker || command -v podman)" "$$@"' engine"#;

/// Stops and removes the container. Each service has its own copy, which comes and goes with its unit.
pub const SCRIPT: &str = include_str!("container.sh");

/// Marks a container as Stoker's. Its value is the unit that runs the container.
const LABEL: &str = "stoker.unit";

/// The engines read a line of their environment file into a buffer of 64 KiB.
const LONGEST_LINE: usize = 60 << 10;

pub struct Container {
    pub image: String,
    /// For `run`, before the image.
    options: Vec<String>,
    args: Vec<String>,
}

/// Gives `None` if it is left out, or its condition is false.
pub fn read(reader: &mut Reader, node: &Node) -> Result<Option<Container>, Problem> {
    let Some(fields) = reader.fields(node, &keys::CONTAINER)? else { return Ok(None) };
    reader.when(&fields, |reader| {
        let mut options = Vec::new();
        options.extend(reader.field(&fields, "network", word)?.map(|network| format!("--network={network}")));
        options.extend(
            reader.field(&fields, "privileged", scalar::boolean)?.filter(|yes| *yes).map(|_| "--privileged".into()),
        );
        options.extend(reader.list(fields.get("ports"), &port)?.into_iter().map(|port| format!("--publish={port}")));
        options.extend(
            reader.list(fields.get("volumes"), &volume)?.into_iter().map(|volume| format!("--volume={volume}")),
        );
        options.extend(reader.list(fields.get("options"), &scalar::text)?);
        let image = reader.known(fields.required("image")?, word)?.unwrap_or_default();
        Ok(Container { image, options, args: reader.list(fields.get("args"), &scalar::text)? })
    })
}

fn word(text: &str) -> Result<String, Expected> {
    let valid = text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|character| character.is_ascii_graphic());
    if valid { Ok(text.into()) } else { Err("a name without spaces") }
}

fn port(text: &str) -> Result<String, Expected> {
    let numbers = text.split('/').next().unwrap_or_default();
    let valid = numbers.contains(':')
        && numbers.ends_with(|last: char| last.is_ascii_digit())
        && numbers.chars().all(|c| c.is_ascii_hexdigit() || ":.-[]".contains(c));
    if valid {
        Ok(text.into())
    } else {
        Err("`NODE_PORT:CONTAINER_PORT`, with an address before it or /udp after it if need be")
    }
}

fn volume(text: &str) -> Result<String, Expected> {
    let valid = text
        .split_once(":/")
        .is_some_and(|(source, _)| source.starts_with('/') || (word(source).is_ok() && !source.contains('/')));
    if valid {
        scalar::line(text)
    } else {
        Err("`/PATH/ON/NODE:/PATH/IN/CONTAINER` or `VOLUME:/PATH`, with options such as :ro after it")
    }
}

/// The engines' file has no quoting. Any other value goes through systemd's file and the engine's own environment.
pub fn fits_env_file(value: &str) -> bool {
    value.len() <= LONGEST_LINE && !value.contains(char::is_control)
}

pub fn env_file(variables: &BTreeMap<String, String>) -> String {
    variables.iter().map(|(name, value)| format!("{name}={value}\n")).collect()
}

impl Container {
    /// `script` is where the node has [`SCRIPT`]. `inherited` names the variables that the engine passes on from its
    /// own environment.
    pub fn lines<'a>(
        &self,
        unit: &str,
        script: &str,
        user: Option<&str>,
        env_file: Option<String>,
        inherited: impl Iterator<Item = &'a String>,
    ) -> Vec<Line<'static>> {
        let name = self.name(unit);
        let label = format!("{LABEL}={unit}");
        let mut run = vec!["run".into(), "--rm".into(), format!("--name={name}"), format!("--label={label}")];
        run.extend(user.map(|user| format!("--user={user}")));
        run.extend(env_file.map(|path| format!("--env-file={path}")));
        run.extend(inherited.map(|variable| format!("--env={variable}")));
        run.extend(self.options.iter().chain([&self.image]).chain(&self.args).cloned());
        let script = |action: &str| command_line(&["/bin/sh", script, action, &name, &label].map(String::from));
        vec![
            ("Unit", "Wants", "docker.service".into()),
            ("Unit", "After", "docker.service".into()),
            // A crash can leave the container behind, holding its name.
            ("Service", "ExecStartPre", script("prepare")),
            ("Service", "ExecStart", format!("{ENGINE} {}", command_line(&run))),
            ("Service", "ExecStop", format!("-{}", script("stop"))),
            ("Service", "ExecStopPost", format!("-{}", script("remove"))),
        ]
    }

    /// The container's name: the last `--name` among its options, as the engines have it, or else the service's.
    fn name(&self, unit: &str) -> String {
        let given = self.options.iter().enumerate().rev().find_map(|(position, option)| match option.as_str() {
            "--name" => self.options.get(position + 1).map(String::as_str),
            other => other.strip_prefix("--name="),
        });
        match given {
            Some(name) => name.into(),
            None => {
                let is_forbidden = |character: char| !character.is_ascii_alphanumeric() && !"-_.".contains(character);
                unit.trim_end_matches(".service").replace(is_forbidden, "_")
            }
        }
    }
}
