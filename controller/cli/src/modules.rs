//! `modules`: what the library has, and what a module takes.

use serde_json::Value as Json;
use stoker_frontends::stack::library;
use stoker_frontends::stack::module::Module;
use stoker_model::problem::Location;

use super::disk::Disk;
use super::{Failure, Outcome, text};

pub fn modules(name: Option<String>, json: bool) -> Outcome {
    let disk = Disk::new(Default::default(), "");
    let describe = |name: &str| {
        let described = Module::load(name, &Location::new("modules", 0), &disk).and_then(|module| module.describe());
        described.map_err(|problem| Failure::BadInput(problem.to_string()))
    };
    let described = match &name {
        Some(name) => describe(name)?,
        None => library::names().map(describe).collect::<Outcome<_>>()?,
    };
    if json {
        return text::print_json(&described);
    }
    match described.as_array() {
        Some(all) => text::print(text::table(all.iter().map(|module| {
            format!("{}\t{}", word(&module["name"]), word(&module["description"]).lines().next().unwrap_or_default())
        }))),
        None => text::print(text::harmless(&manual(&described))),
    }
}

fn word(json: &Json) -> String {
    json.as_str().map_or_else(|| json.to_string(), Into::into)
}

fn manual(module: &Json) -> String {
    let mut lines = vec![word(&module["description"]), String::new()];
    parameters(&module["params"], "", &mut lines);
    let outputs: Vec<_> = module["outputs"].as_array().into_iter().flatten().map(word).collect();
    lines.extend((!outputs.is_empty()).then(|| format!("\nOutputs: {}", outputs.join(", "))));
    lines.join("\n")
}

fn parameters(params: &Json, indent: &str, lines: &mut Vec<String>) {
    for param in params.as_array().into_iter().flatten() {
        let choices =
            param["choices"].as_array().map(|choices| choices.iter().map(word).collect::<Vec<_>>().join(" | "));
        let default = match &param["default"] {
            _ if param["required"] == true => "required".into(),
            Json::Null => "optional".into(),
            default => format!("default {default}"),
        };
        let secret = if param["secret"] == true { ", secret" } else { "" };
        lines.push(format!(
            "{indent}{} ({}, {default}{secret})",
            word(&param["name"]),
            choices.unwrap_or_else(|| word(&param["type"]))
        ));
        lines.extend(word(&param["description"]).lines().map(|line| format!("{indent}    {line}")));
        parameters(&param["keys"], &format!("{indent}    "), lines);
    }
}
