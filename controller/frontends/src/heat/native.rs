//! Renders a step that is written with the keys of a stack file, such as `use` or `users`. So what stands in for the
//! cloud is the same firewall, balancer and accounts that a stack file gets.

use std::sync::Arc;

use serde_json::{Value as Json, json};
use stoker_model::bundle::Source;
use stoker_model::problem::Problem;
use stoker_plan::{Member, Recipe, RenderContext, Rendered};

use super::Program;
use crate::input::{Given, Input, Missing, Sources};
use crate::stack;

const FILE: &str = "<generated>";

/// A stack file that exists only here, beside the revision's own files, which include the modules that it uses.
struct Generated {
    text: String,
    revision: Arc<dyn Sources>,
}

impl Sources for Generated {
    fn text(&self, path: &str) -> Result<String, String> {
        if path == FILE { Ok(self.text.clone()) } else { self.revision.text(path) }
    }

    fn tree(&self, path: &str) -> Result<Vec<(String, Source)>, String> {
        self.revision.tree(path)
    }

    fn matching(&self, pattern: &str) -> Vec<String> {
        self.revision.matching(pattern)
    }
}

/// These keys are never templated in a stack file, so they are written out.
const LITERAL: [&str; 3] = ["use", "run", "undo"];

/// The other keys' values come through a parameter, so that none of a user's text is taken for a template. The step
/// is the file's second. The first stands for the steps that a balancer takes out of traffic.
fn compile(keys: &Json, program: &Program) -> Result<Arc<dyn Recipe>, String> {
    let mut step = json!({"nodes": "server"});
    for (key, value) in keys.as_object().into_iter().flatten() {
        step[key] = if LITERAL.contains(&key.as_str()) {
            value.clone()
        } else {
            format!("{{{{ params.step['{key}'] }}}}").into()
        };
    }
    if keys["use"] == "haproxy" {
        step["traffic"] = json!({"for": "members"});
    }
    let file = json!({
        "params": {"step": {"type": "map"}},
        "groups": {"server": {"select": {}}},
        "steps": {"members": {"nodes": "server", "run": "true"}, "own": step},
    });
    let sources = Arc::new(Generated { text: file.to_string(), revision: program.files.sources.clone() });
    let mut given = Given::default();
    given.add_json("step", keys);
    let input = Input { name: Some(program.name.clone()), ..Input::new(FILE, sources, &given, Missing::Refuse) };
    stack::compile(input).map(|(_, recipe)| recipe).map_err(cause)
}

/// Its place is in no file of the user's.
fn cause(problem: Problem) -> String {
    problem.message
}

/// This also has the revision gather the files of the step's module.
pub fn check(keys: &Json, program: &Program) -> Result<(), String> {
    compile(keys, program).map(drop)
}

/// `id` is what the node calls the step.
pub fn render(keys: &Json, program: &Program, id: &str, node: &Member) -> Result<Rendered, String> {
    let context = RenderContext {
        members: vec![vec![node.clone()]],
        ids: vec![String::new(), id.into()],
        ..RenderContext::default()
    };
    let rendered = compile(keys, program)?.bind(&context).step(1, node).map_err(cause)?;
    Ok(Rendered { is_same_for_all: false, ..rendered })
}
