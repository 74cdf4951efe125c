//! Reads a step's `services`.

use std::collections::BTreeMap;

use stoker_model::problem::Problem;
use stoker_model::step::{Notify, OnChange, Service, Step};
use stoker_plan::yaml::{Node, Value};

use super::fields::Fields;
use super::reader::Reader;
use super::scalar::{self, Expected};
use super::unit_file::{Definition, Directive, Program};
use super::unit_syntax::is_noncharacter;
use super::{container, each, keys};

/// Gives the step its services, after its files and users. `owner` names the step.
pub fn read(reader: &mut Reader, node: &Node, owner: &str, step: &mut Step) -> Result<(), Problem> {
    let is_reloaded = notifies(step).any(|notify| notify.on_change == Some(OnChange::Reload));
    let services = each::named(reader, node, &keys::SERVICE, |reader, key, fields, instance| {
        let Some((service, user)) = service(reader, key, fields, owner, is_reloaded)? else { return Ok(None) };
        step.users.iter_mut().filter(|it| Some(&it.name) == user.as_ref()).for_each(|it| it.runs_service = true);
        Ok(Some(Service { instance: instance.into(), ..service }))
    })?;
    step.services = each::distinct(reader, services, |service| &service.unit)?;
    Ok(())
}

fn notifies(step: &mut Step) -> impl Iterator<Item = &mut Notify> {
    let of_files = step.files.iter_mut().map(|file| &mut file.notify);
    let of_archives = step.archives.iter_mut().map(|archive| &mut archive.notify);
    of_files.chain(of_archives).chain(step.edited_files.iter_mut().map(|file| &mut file.notify))
}

/// A file or a check belongs to the services that are for the same item. If there are none, it belongs to all.
pub fn tie_instances(step: &mut Step) {
    let instances: std::collections::HashSet<_> =
        step.services.iter().map(|service| service.instance.clone()).collect();
    let untie = |instance: &mut String| {
        if !instances.contains(instance) {
            instance.clear();
        }
    };
    notifies(step).for_each(|notify| untie(&mut notify.instance));
    step.checks.iter_mut().for_each(|check| untie(&mut check.instance));
}

/// Gives the service and its user, or `None` if its name is blank. `is_reloaded` says that a file of the step asks for a
/// reload.
fn service(
    reader: &mut Reader,
    key: &Node,
    fields: &Fields,
    owner: &str,
    is_reloaded: bool,
) -> Result<Option<(Service, Option<String>)>, Problem> {
    let unit = reader.public(key, scalar::unit)?;
    if unit.as_ref().is_some_and(|unit| !unit.ends_with(".service")) {
        fields.refuse(
            &["exec", "container", "env", "user", "schedule"],
            "applies only to a unit whose name ends in .service",
        )?;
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
    let schedule = reader.public_field(fields, "schedule", schedule)?;
    if schedule.is_some() {
        fields.refuse(&["container", "on_change"], "cannot go with a `schedule`")?;
    }
    let definition = Definition {
        reload: reload || (is_reloaded && schedule.is_none() && matches!(program, Program::Exec(_))),
        schedule,
        program,
        env: env.unwrap_or_default(),
        secret,
        user: reader.public_field(fields, "user", scalar::account)?,
        directives: fields
            .get("unit")
            .map(|node| reader.in_public(node, |reader| directives(reader, node)))
            .transpose()?
            .unwrap_or_default(),
    };
    let Some(unit) = unit else { return Ok(None) };
    let mut service = Service {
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
        instance: String::new(),
    };
    definition.add_timer(&mut service);
    Ok(Some((service, definition.user)))
}

/// Only the node's systemd can tell whether it is valid.
fn schedule(text: &str) -> Result<String, Expected> {
    let is_cron = text.split_whitespace().count() == 5 || text.starts_with('@');
    let is_plain = !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || " *-:,./~_+".contains(it));
    if is_plain && !is_cron {
        Ok(text.into())
    } else {
        Err("a systemd calendar expression, such as 03:30, hourly or Mon *:0/15, and not cron's five fields")
    }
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
    let mut words = vec![program];
    for argument in rest {
        words.extend(reader.list(Some(argument), &scalar::text)?);
    }
    Ok(Some(words))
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
            let items = match reader.present(Some(&node))? {
                Some(node) if node.text().is_some() => vec![node],
                Some(node) => reader.items(&node)?,
                None => Vec::new(),
            };
            for item in items {
                let resolved = reader.resolve(&item)?;
                if resolved.as_ref().is_some_and(Node::is_left_out) {
                    continue;
                }
                let value = resolved.map(|item| scalar::literal(&item, value)).transpose()?.unwrap_or_default();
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
