//! Modules: a step's parts or several steps, written once, with parameters.

use serde_json::{Value as Json, json};
use stoker_model::problem::{Location, Problem, suggestion};
use stoker_plan::yaml;
use stoker_plan::yaml::Node;

use super::declaration::{Declaration, Declarations};
use super::fields::Fields;
use super::template::Whitespace;
use super::{jinja, keys, library, vars};
use crate::input::sources::{Sources, normalise, within};

pub struct Module {
    pub name: String,
    pub(super) folder: String,
    pub(super) fields: Fields,
    pub params: Declarations,
    pub(super) vars: Vec<(String, Node)>,
    pub(super) whitespace: Whitespace,
    /// Where it is named.
    pub used_at: Location,
}

impl Module {
    /// The module of a step that says `use`. `folder` is that of the file which has the step.
    pub(super) fn used_by(step: &Fields, folder: &str, sources: &dyn Sources) -> Result<Option<Self>, Problem> {
        let Some(node) = step.get("use") else {
            return step.refuse(&["with"], "gives a module its parameters, and this step has no `use`").map(|()| None);
        };
        step.refuse(&keys::names(&keys::PARTS), "comes from the module; put your own in a step of its own")?;
        let name = node.text().ok_or_else(|| node.expected("a module's name, or a folder such as ./my-module"))?;
        let name =
            if name.contains('/') && !folder.is_empty() { format!("./{}", within(folder, name)) } else { name.into() };
        Self::load(&name, &node.at, sources).map(Some)
    }

    /// `name` is that of a built-in module, or a path with a `/` in it.
    pub fn load(name: &str, used_at: &Location, sources: &dyn Sources) -> Result<Self, Problem> {
        let folder = if name.contains('/') { normalise(name) } else { format!("{}/{name}", library::FOLDER) };
        let path = normalise(&format!("{folder}/module.yaml"));
        let text = sources.text(&path).map_err(|cause| match name.contains('/') {
            true => used_at.problem(format!("cannot read {path}: {cause}")),
            false => used_at.problem(format!(
                "there is no built-in module `{name}`{} (a folder of your own is written ./{name})",
                suggestion(name, library::names())
            )),
        })?;
        let fields = Fields::of(&yaml::parse(&path, &text)?, &keys::MODULE)?;
        if fields.get("steps").is_some() {
            let of_one_step = [keys::names(&keys::PARTS), keys::names(&keys::LIMITS)].concat();
            fields.refuse(&of_one_step, "belongs in one of the module's `steps`")?;
        }
        let vars = vars::read(&fields)?;
        let whitespace = jinja::read(&fields)?;
        let params = Declarations::read(fields.get("params"), &folder, sources)?.refuse_generate()?;
        Ok(Self { name: name.into(), folder, fields, params, vars, whitespace, used_at: used_at.clone() })
    }

    /// A built-in module is not the user's to edit, so what goes wrong inside it is reported where it is used.
    pub(super) fn blame_user(&self, problem: Problem) -> Problem {
        match problem.at.file.starts_with(library::FOLDER) {
            true => self.used_at.problem(format!("in the module {}: {}", self.name, problem.message)),
            false => problem,
        }
    }

    /// For `controller modules`.
    pub fn describe(&self) -> Result<Json, Problem> {
        let steps = self.fields.get("steps").map(Node::entries).transpose()?;
        let outputs = steps.map_or(self.fields.get("outputs"), |steps| steps.last()?.1.get("outputs"));
        let outputs = outputs.map(super::outputs::read).transpose()?.unwrap_or_default();
        Ok(json!({
            "name": self.name,
            "description": self.fields.get("description").and_then(Node::text).unwrap_or_default().trim(),
            "params": describe_all(&self.params),
            "outputs": outputs.iter().map(|output| &output.name).collect::<Vec<_>>(),
        }))
    }
}

fn describe_all(declarations: &Declarations) -> Json {
    let describe = |(name, declaration): (&String, &Declaration)| {
        let keys = declaration.keys.as_ref().or(declaration.items.as_ref().and_then(|items| items.keys.as_ref()));
        json!({
            "name": name,
            "type": declaration.kind.name(),
            "description": declaration.description(),
            "required": declaration.default().is_none(),
            "default": declaration.default().map(Node::to_json),
            "secret": declaration.secret,
            "choices": declaration.choices,
            "keys": keys.map(describe_all),
        })
    };
    declarations.iter().map(describe).collect()
}
