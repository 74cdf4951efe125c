//! A deployment's scripts, and its attributes from their result.

use std::collections::BTreeSet;
use std::fmt::Write;

use indexmap::IndexMap;
use stoker_model::digest;
use stoker_model::job::Prerequisite;
use stoker_model::protocol::Outputs;

use super::{Folders, Scripts, files, quote, signals, start};
use crate::heat::deployment::{Config, Deployment, InputMarker, Output};
use crate::heat::python::{self, Keys};
use crate::heat::value::{Map, Value};

/// A shell refuses to set these, or gives them a meaning.
const SPECIAL: [&str; 9] =
    ["UID", "EUID", "PPID", "SHELLOPTS", "BASHOPTS", "BASH_VERSINFO", "OPTIND", "GROUPS", "RANDOM"];

/// By name, each with its type.
type Inputs = IndexMap<String, (String, Value)>;

pub fn scripts(deployment: &Deployment, folders: &Folders) -> Result<Scripts, String> {
    let Deployment { config, actions, marker, .. } = deployment;
    let fingerprint = |values: Vec<Value>| digest::of(python::json(&values.into(), Keys::Sorted));
    let given = inputs(deployment, "UPDATE");
    let replacing = config
        .inputs
        .iter()
        .filter(|input| input.replaces)
        .map(|input| (input.name.as_str(), given[&input.name].1.clone()));
    let identity =
        [&deployment.server_id, &deployment.key, &deployment.transport].map(|text| Value::from(text.as_str()));
    let identity = fingerprint(identity.into_iter().chain([replacing.collect()]).collect());
    let actions = actions.join(" ").into();
    let marker = marker.as_ref().map(|marker| marker.key.as_str().into()).unwrap_or_default();
    let definition = fingerprint(deployment.values().cloned().chain([actions, marker, config.path.clone()]).collect());

    let common = |folders: &Folders| {
        Ok::<_, String>(
            [
                start(folders),
                signals::definitions(&folders.handles)?,
                outputs(deployment)?,
                include_str!("action.sh").into(),
            ]
            .concat(),
        )
    };
    let deletes = !deployment.retained && entry(deployment, "DELETE").is_some();
    // With a folder of its own, so that what replaces it keeps its results.
    let deletion = match deletes {
        true => format!(
            "{}{}act DELETE\nrm -rf \"$state\"\n",
            common(&Folders { step: format!("{}/deleting", folders.step), ..folders.clone() })?,
            action(deployment, "DELETE")?
        ),
        false => String::new(),
    };
    let variables = format!("identity={identity} definition={definition} deletion={}\n", quote(&deletion)?);
    let run = [
        common(folders)?,
        action(deployment, "CREATE")?,
        action(deployment, "UPDATE")?,
        variables,
        include_str!("deployment.sh").into(),
    ];
    let undo = format!(
        "{}private \"$state\"\nprintf %s {} >\"$state/last\"\nsh \"$state/last\"\ndelete_replaced\nforget\n",
        start(folders),
        quote(&deletion)?
    );
    let tools: BTreeSet<_> =
        ["CREATE", "UPDATE"].iter().filter_map(|action| Some(tool_of(entry(deployment, action)?.0))).collect();
    let prerequisites = tools.iter().filter(|tool| *tool != "script").map(|tool| hook(tool)).collect();
    Ok(Scripts { run: run.concat(), undo, deletes, prerequisites })
}

/// The name of a group's hook.
fn tool_of(group: &str) -> String {
    let tool =
        String::from_iter(group.chars().filter(|character| character.is_alphanumeric() || "-_".contains(*character)));
    if tool.is_empty() { "ungrouped".into() } else { tool }
}

fn hook(tool: &str) -> Prerequisite {
    Prerequisite {
        paths: ["/usr/libexec", "/var/lib"].map(|folder| format!("{folder}/heat-config/hooks/{tool}")).into(),
        warning: format!(
            "the node has no hook for the group {tool}, so this fails unless an earlier step installs one"
        ),
    }
}

/// The group and the config that the action runs, if it runs any.
fn entry<'a>(deployment: &'a Deployment, action: &str) -> Option<(&'a str, &'a Value)> {
    let mut entries = deployment.config.entries.iter();
    let entry = entries
        .find(|entry| entry.actions.as_ref().unwrap_or(&deployment.actions).iter().any(|listed| listed == action))?;
    Some((&entry.group, &entry.body))
}

fn inputs(deployment: &Deployment, action: &str) -> Inputs {
    let declared =
        deployment.config.inputs.iter().map(|input| (input.name.clone(), (input.kind.clone(), input.default.clone())));
    let mut inputs = Inputs::from_iter(declared);
    for (name, value) in deployment.input_values.map().into_iter().flatten() {
        inputs.entry(python::text(name)).or_insert(("String".into(), Value::Null)).1 = value.clone();
    }
    // There is no Heat to signal, so these are there only to be read.
    let of_transport: &[_] = match deployment.transport.as_str() {
        "CFN_SIGNAL" => &[("signal_id", ""), ("signal_verb", "POST")],
        "TEMP_URL_SIGNAL" => &[("signal_id", ""), ("signal_verb", "PUT")],
        "NO_SIGNAL" => &[],
        "HEAT_SIGNAL" => {
            &["auth_url", "username", "user_id", "password", "project_id", "region_name"].map(|name| (name, ""))
        }
        _ => &["auth_url", "username", "user_id", "password", "project_id", "region_name", "queue_id"]
            .map(|name| (name, "")),
    };
    let own = [
        ("server_id", deployment.server_id.as_str()),
        ("action", action),
        ("stack_id", &deployment.stack),
        ("resource_name", &deployment.key),
        ("signal_transport", &deployment.transport),
    ];
    inputs.extend(
        own.iter()
            .chain(of_transport)
            .map(|(name, value)| (format!("deploy_{name}"), ("String".into(), (*value).into()))),
    );
    inputs
}

/// Puts the inputs into a structured config.
fn filled(config: &Value, marker: &InputMarker, inputs: &Inputs) -> Result<Value, String> {
    match (config, config.get(&marker.key).and_then(Value::text)) {
        (Value::Map(map), Some(name)) if map.len() == 1 => match inputs.get(name) {
            None if marker.is_strict => {
                Err(format!("the config reads the input {name}, which the deployment does not have"))
            }
            input => Ok(input.map(|(_, value)| value.clone()).unwrap_or_default()),
        },
        (Value::Map(map), _) => {
            map.iter().map(|(key, item)| Ok((key.clone(), filled(item, marker, inputs)?))).collect()
        }
        (Value::List(items), _) => items.iter().map(|item| filled(item, marker, inputs)).collect(),
        _ => Ok(config.clone()),
    }
}

/// The functions `load_ACTION` and `launch_ACTION`.
fn action(deployment: &Deployment, action: &str) -> Result<String, String> {
    let Some((group, body)) = entry(deployment, action) else { return Ok(format!("load_{action}() {{ tool=; }}\n")) };
    let mut inputs = inputs(deployment, action);
    let body = deployment.marker.as_ref().map_or(Ok(body.clone()), |marker| filled(body, marker, &inputs))?;
    inputs.values_mut().filter(|(kind, _)| kind == "String").for_each(|(_, value)| *value = python::text(value).into());
    let tool = tool_of(group);
    let load = |config: &str| {
        Ok::<_, String>(format!("load_{action}() {{ tool={} config={}; }}\n", quote(&tool)?, quote(config)?))
    };
    if tool != "script" {
        // The script puts the opening brace and the id before it.
        return load(&python::json(&derived(deployment, group, body, &inputs), Keys::AsGiven)[1..]);
    }
    let mut exported = String::new();
    let mut odd = String::new();
    for (name, (_, value)) in inputs.iter().filter(|(name, _)| *name != "heat_outputs_path") {
        if name.is_empty() || name.contains('=') {
            return Err(format!("the input {name:?} cannot be a variable's name"));
        }
        let text = match value {
            Value::List(_) | Value::Map(_) => python::json(value, Keys::AsGiven),
            Value::Null => String::new(),
            _ => python::text(value),
        };
        let is_plain = !name.starts_with(|first: char| first.is_ascii_digit())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
            && !SPECIAL.contains(&name.as_str());
        // Only what a shell cannot export is ever on a command line.
        let _ = write!(if is_plain { &mut exported } else { &mut odd }, " {}", quote(&format!("{name}={text}"))?);
    }
    let through = if odd.is_empty() { odd } else { format!(" /usr/bin/env --{odd}") };
    let script = body.text().ok_or("the group `script` takes text as its config")?;
    Ok(load(script)? + &format!("launch_{action}() {{ export{exported}; exec{through} \"$1\"; }}\n"))
}

/// What a hook reads, but for its id.
fn derived(deployment: &Deployment, group: &str, body: Value, inputs: &Inputs) -> Value {
    let config = &deployment.config;
    let pairs = |pairs: Vec<(&str, Value)>| Value::from_iter(pairs);
    let input = |(name, (kind, value)): (&String, &(String, Value))| {
        pairs(vec![("name", name.as_str().into()), ("type", kind.as_str().into()), ("value", value.clone())])
    };
    let output = |Output { name, is_error }: &Output| {
        pairs(vec![("name", name.as_str().into()), ("type", "String".into()), ("error_output", Value::Bool(*is_error))])
    };
    pairs(vec![
        ("name", if deployment.name.is_true() { deployment.name.clone() } else { config.name.as_str().into() }),
        ("group", group.into()),
        ("config", body),
        (
            "options",
            config.definition.get("options").filter(|options| options.is_true()).cloned().unwrap_or(Map::new().into()),
        ),
        ("inputs", inputs.iter().map(input).collect()),
        ("outputs", config.outputs.iter().map(output).collect()),
    ])
}

fn file_of(output: &str) -> String {
    format!("output.{}", &digest::of(output)[..16])
}

/// The function `each_output`, and whether a failure counts.
fn outputs(deployment: &Deployment) -> Result<String, String> {
    let call = |Output { name, is_error }: &Output| {
        Ok(format!("\"$1\" {} {} {} {is_error}; ", quote(name)?, file_of(name), quote(&regex::escape(name))?))
    };
    let calls = deployment.config.outputs.iter().map(call).collect::<Result<String, String>>()?;
    Ok(format!("unheard={}\neach_output() {{ {calls}:; }}\n", deployment.is_unheard()))
}

/// A map of its attributes. Gives `None` for what is no result.
pub fn result(outputs: &Outputs, config: &Config) -> Option<Value> {
    let files = files(outputs)?;
    let mut attributes = Map::new();
    // A hook's answers, the oldest first.
    for (_, answer) in files.iter().rev().filter(|(name, _)| name.starts_with("answer.")) {
        attributes.extend(python::load(answer).unwrap_or_default().map().cloned().unwrap_or_default());
    }
    let file = |wanted: &str| files.iter().find(|(name, _)| *name == wanted).map(|(_, text)| text.as_str());
    for Output { name, .. } in &config.outputs {
        attributes.extend(
            file(&file_of(name))
                .map(|text| (name.as_str().into(), text.replace("\r\n", "\n").replace('\r', "\n").into())),
        );
    }
    attributes.extend(
        ["stdout", "stderr"]
            .into_iter()
            .filter_map(|stream| Some((format!("deploy_{stream}").into(), file(stream)?.into()))),
    );
    attributes.extend(
        file("status").and_then(|status| Some(("deploy_status_code".into(), Value::Int(status.trim().parse().ok()?)))),
    );
    Some(attributes.into())
}
