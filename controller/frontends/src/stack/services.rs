//! Reads a step's `services`.

use std::collections::BTreeMap;

use stoker_model::problem::Problem;
use stoker_model::step::Service;
use stoker_plan::yaml::{Node, Origin, Style, Value};

use super::fields::Fields;
use super::reader::Reader;
use super::scalar::{self, Expected};
use super::unit_file::{Definition, Directive, Program};
use super::unit_syntax::is_noncharacter;
use super::{container, keys};

/// `owner` names the step.
pub fn read(reader: &mut Reader, node: &Node, owner: &str) -> Result<Vec<Service>, Problem> {
    let Some(node) = reader.resolve(node)? else { return Ok(Vec::new()) };
    let entries = match &node.value {
        Value::Map(entries) => entries.to_vec(),
        _ => reader
            .items(&node)?
            .into_iter()
            .map(|name| (name.clone(), Node::scalar("", Style::Plain, &name.at, Origin::Source)))
            .collect(),
    };
    let mut services: Vec<Service> = Vec::new();
    for (key, node) in entries {
        let Some(fields) = reader.fields(&node, &keys::SERVICE)? else { continue };
        let Some(Some(service)) = reader.when(&fields, |reader| service(reader, &key, &fields, owner))? else {
            continue;
        };
        if services.iter().any(|other| other.unit == service.unit) && !reader.left_blanks() {
            return Err(key.at.problem(format!("{} is declared twice in this step", service.unit)));
        }
        services.push(service);
    }
    Ok(services)
}

/// Gives `None` if its name is blank.
fn service(reader: &mut Reader, key: &Node, fields: &Fields, owner: &str) -> Result<Option<Service>, Problem> {
    let unit = reader.public(key, scalar::unit)?;
    if unit.as_ref().is_some_and(|unit| !unit.ends_with(".service")) {
        fields.refuse(&["exec", "container", "env", "user"], "applies only to a unit whose name ends in .service")?;
    }
    let stopped =
        reader.field(fields, "state", scalar::either("stopped", "running", "running or stopped"))?.unwrap_or_default();
    let reload = reader
        .field(fields, "on_change", scalar::either("reload", "restart", "restart or reload"))?
        .unwrap_or_default();
    let (env, secret) = reader.tracking_secrets(|reader| {
        fields.get("env").map(|node| reader.variables(node).and_then(|env| for_systemd(env, node))).transpose()
    })?;
    let exec =
        fields.get("exec").map(|node| reader.in_public(node, |reader| command(reader, node))).transpose()?.flatten();
    let container = fields
        .get("container")
        .map(|node| reader.in_public(node, |reader| container::read(reader, node)))
        .transpose()?
        .flatten();
    let program = match (exec, container) {
        (Some(_), Some(_)) if !reader.left_blanks() => {
            return Err(key.at.problem("a service cannot have both `exec` and `container`"));
        }
        (_, Some(_)) if reload => {
            return Err(key.at.problem("a container is restarted on a change; it cannot have `on_change: reload`"));
        }
        (_, Some(container)) => Program::Container(container),
        (Some(exec), None) => Program::Exec(exec),
        (None, None) => Program::Installed,
    };
    let definition = Definition {
        program,
        env: env.unwrap_or_default(),
        secret,
        user: reader.public_field(fields, "user", scalar::account)?,
        directives: fields
            .get("unit")
            .map(|node| reader.in_public(node, |reader| directives(reader, node)))
            .transpose()?
            .unwrap_or_default(),
        reload,
    };
    Ok(unit.map(|unit| Service {
        files: definition.files(&unit, owner),
        definition: definition.digest(&unit),
        image: if let Program::Container(container) = &definition.program {
            container.image.clone()
        } else {
            String::new()
        },
        has_directives: !definition.directives.is_empty(),
        unit,
        stopped,
        reload,
    }))
}

/// systemd refuses a whole environment file that has one of Unicode's noncharacters.
fn for_systemd(env: BTreeMap<String, String>, node: &Node) -> Result<BTreeMap<String, String>, Problem> {
    match env.iter().find(|(_, value)| value.contains(is_noncharacter)) {
        Some((name, _)) => {
            Err(node.at.problem(format!("{name} has a Unicode noncharacter, which systemd cannot pass to a service")))
        }
        None => Ok(env),
    }
}

fn command(reader: &mut Reader, node: &Node) -> Result<Option<Vec<String>>, Problem> {
    let Some(node) = reader.resolve(node)? else { return Ok(Some(Vec::new())) };
    if node.is_left_out() {
        return Ok(None);
    }
    let Some((first, rest)) = (if let Value::List(words) = &node.value { words.split_first() } else { None }) else {
        return Err(node.expected("a list of the program and its arguments, such as [/usr/bin/app, --port, 80]"));
    };
    let program = reader.known(first, program)?.unwrap_or_default();
    if rest.is_empty() && program.contains(' ') {
        return Err(first
            .at
            .problem("the program and each of its arguments are separate items, as in [/bin/sleep, 100]"));
    }
    [Ok(program)]
        .into_iter()
        .chain(rest.iter().map(|argument| reader.text(argument)))
        .collect::<Result<_, _>>()
        .map(Some)
}

/// systemd takes no other, and reads a first `-`, `@` or `+` as a flag.
fn program(text: &str) -> Result<String, Expected> {
    let bare = text.starts_with(|first: char| first.is_ascii_alphanumeric()) && !text.contains(['/', ' ']);
    let plain = !text.contains(|character: char| character.is_control() || "\"'\\".contains(character));
    if plain && (bare || text.starts_with('/')) {
        Ok(text.into())
    } else {
        Err("a program's absolute path or bare name, without its arguments")
    }
}

fn directives(reader: &mut Reader, node: &Node) -> Result<Vec<Directive>, Problem> {
    let name = |text: &str| {
        let valid = text.starts_with(|first: char| first.is_ascii_uppercase())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        if valid { Ok(text.to_owned()) } else { Err("a directive's name, such as LimitNOFILE") }
    };
    // A second line, or a backslash that swallows the next one, would be another directive.
    let value = |text: &str| {
        let valid = !text.contains(|c: char| c.is_control() && c != '\t') && !text.trim_end().ends_with('\\');
        if valid { Ok(text.to_owned()) } else { Err("one line that does not end in a backslash") }
    };
    let mut directives = Vec::new();
    for (section, node) in reader.fields(node, &keys::UNIT)?.map(|fields| fields.entries).unwrap_or_default() {
        for (key, node) in reader.entries(&node)? {
            let name = reader.known(&key, name)?.unwrap_or_default();
            // An empty value resets a directive, so it is one item and not none.
            let items = match reader.resolve(&node)? {
                Some(node) if node.text().is_some() => vec![node],
                Some(node) => reader.items(&node)?,
                None => Vec::new(),
            };
            for item in items {
                let value = reader.known(&item, value)?.unwrap_or_default();
                directives.push(Directive {
                    section: section.text().unwrap_or_default().into(),
                    name: name.clone(),
                    value,
                });
            }
        }
    }
    Ok(directives)
}
