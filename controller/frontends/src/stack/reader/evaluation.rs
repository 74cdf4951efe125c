//! Evaluates a template, once it is known what that reads and whether all of it is known.

use minijinja::value::Serde;
use minijinja::{Value as Jinja, context};
use serde_json::Value as Json;
use stoker_model::names::StackName;
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::Origin;
use stoker_redaction::Secret;

use super::{HIDDEN_CAUSE, Reader};
use crate::input::leaves;
use crate::stack::reads::Dependence;
use crate::stack::template::{self, COMPUTED, CONTEXT, Cause, Template, holds_undefined};
use crate::stack::vars::Var;

impl Reader<'_> {
    /// Renders every variable, for the mistakes in those that nothing reads.
    pub fn check_vars(&mut self) -> Result<(), Problem> {
        self.vars.named(None).unwrap_or_default().into_iter().try_for_each(|position| self.var(position).map(drop))
    }

    fn var(&mut self, position: usize) -> Result<Var, Problem> {
        let key = (position, self.names_only);
        if let Some(var) = self.vars.rendered.get(&key) {
            return Ok(var.clone());
        }
        let outer_var = self.vars.rendering.replace(position);
        let outer_item = self.item.take();
        let node = self.vars.node(position);
        let (rendered, reads_nodes) = self.tracking_nodes(|reader| reader.tracking_secrets(|reader| reader.tree(node)));
        self.vars.rendering = outer_var;
        self.item = outer_item;
        let (tree, is_secret) = rendered?;
        let var = Var { value: tree.map(|tree| Jinja::from(Serde(tree.to_json()))), is_secret, reads_nodes };
        self.vars.rendered.insert(key, var.clone());
        Ok(var)
    }

    fn context(&self) -> Jinja {
        if self.vars.is_empty() && self.item.is_none() {
            return self.context.clone();
        }
        let item = self.item.as_ref().and_then(|item| item.value.clone()).unwrap_or_default();
        context! { vars => self.vars.value(), item => item, ..self.context.clone() }
    }

    /// Adds what a name that a template reads depends on.
    fn follow(&mut self, path: &[String], at: Location, dependence: &mut Dependence) -> Result<(), Problem> {
        match path.first().map(String::as_str) {
            Some("item") if self.item.is_some() => {}
            Some("item") => return Err(at.problem("`item` is undefined here; only an entry with `each` has it")),
            // A template may use the name for a variable of its own.
            Some("vars") if self.vars.is_empty() => {}
            Some("vars") => {
                for position in
                    self.vars.named(path.get(1).map(String::as_str)).map_err(|message| at.problem(message))?
                {
                    let var = self.var(position)?;
                    dependence.is_unknown |= var.value.is_none();
                    dependence.secret |= var.is_secret;
                    self.seen.reads_nodes |= var.reads_nodes;
                }
            }
            Some(name @ ("steps" | "feeds")) if self.vars.rendering.is_some() => {
                return Err(at.problem(format!("`vars` cannot read `{name}`; read it in the step that needs it")));
            }
            Some("stacks") => self.follow_shared_output(path, &at, dependence)?,
            Some(name) if self.vars.declares(name) && !CONTEXT.contains(&name) => {
                return Err(at.problem(format!("`{name}` is undefined; the variable is written `vars.{name}`")));
            }
            _ => self.names.follow(path, dependence).map_err(|message| at.problem(message))?,
        }
        Ok(())
    }

    /// For `stacks.STACK.outputs.NAME`. Which outputs a stack reads must be known before it is rendered.
    fn follow_shared_output(
        &mut self,
        path: &[String],
        at: &Location,
        dependence: &mut Dependence,
    ) -> Result<(), Problem> {
        let (stack, output) = match path {
            [_, stack, outputs, output, ..] if outputs == "outputs" => (stack, output),
            _ => return Err(at.problem("name the stack and the output, as in `stacks.STACK.outputs.NAME`")),
        };
        // Only a server has the value.
        dependence.nodes = true;
        let Some(stack) = self.stack_name(stack, at)? else {
            dependence.is_unknown = true;
            return Ok(());
        };
        match self.scope.shared_output(&stack, output) {
            Some(output) if output.secret => {
                dependence.secret = true;
                self.note_secrets(&output.value);
            }
            Some(_) => {}
            None => dependence.is_unknown = true,
        }
        self.seen.stacks.entry(stack).or_default().insert(output.clone());
        Ok(())
    }

    /// Gives `None` while a parameter that the name is computed from is not set.
    fn stack_name(&mut self, key: &str, at: &Location) -> Result<Option<StackName>, Problem> {
        let name = match key.strip_prefix(COMPUTED).map(|expression| Template::expression(expression, at)) {
            None => key.into(),
            Some(expression) => {
                let was_names_only = std::mem::take(&mut self.names_only);
                let found = self.dependence(&expression).and_then(|read| Ok((read, self.evaluate(&expression)?)));
                self.names_only = was_names_only;
                match found? {
                    (read, _) if read.nodes || read.secret || !read.steps.is_empty() => {
                        return Err(at.problem("the name of a stack can read only `params` that are not secret"));
                    }
                    (_, Some((value, _))) => template::print(&value),
                    (_, None) => return Ok(None),
                }
            }
        };
        name.parse().map(Some).map_err(|bad| at.problem(bad))
    }

    fn dependence(&mut self, template: &Template) -> Result<Dependence, Problem> {
        let secret = self.item.as_ref().is_some_and(|item| item.is_secret);
        let mut dependence = Dependence { secret, ..Dependence::default() };
        // A variable may hold the path of a file that the template includes, and that file may read more.
        loop {
            let rendered = self.vars.rendered.len();
            for read in self.templates.reads(template, &self.context())?.iter() {
                self.follow(&read.path, template.locate_read(read), &mut dependence)?;
            }
            if self.vars.rendered.len() == rendered {
                break;
            }
        }
        self.seen.steps.extend(&dependence.steps);
        self.seen.outputs_of.extend(&dependence.outputs_of);
        self.seen.feeds.extend(dependence.feeds.iter().cloned());
        self.seen.reads_nodes |= dependence.nodes;
        self.seen.secret_reads += usize::from(dependence.secret);
        self.seen.facts.extend(dependence.facts.iter().cloned());
        // A module's parameter counts as secret as a whole if a secret went into any part of it.
        if !self.in_module {
            dependence.secret_params.iter().for_each(|name| self.note_secret_param(name));
        }
        Ok(dependence)
    }

    fn note_secret_param(&mut self, name: &str) {
        if let Some(value) = self.names.params.get(name).and_then(|binding| binding.value.as_ref()) {
            self.note_secrets(value);
        }
    }

    fn note_secrets(&mut self, value: &Json) {
        for secret in leaves(value).into_iter().map(Secret::Text) {
            if !self.seen.secrets.contains(&secret) {
                self.seen.secrets.push(secret);
            }
        }
    }

    /// Gives `None` for a blank.
    pub(super) fn evaluate(&mut self, template: &Template) -> Result<Option<(Jinja, Origin)>, Problem> {
        let dependence = self.dependence(template)?;
        let origin = if dependence.secret { Origin::Secret } else { Origin::Data };
        let unknowable =
            self.names_only || dependence.is_unknown || dependence.steps.iter().any(|step| !self.scope.knows(*step));
        let made_up = dependence.nodes && self.scope.stand_in;
        match (!unknowable).then(|| self.templates.evaluate(template, self.context())) {
            Some(Ok(value)) if !made_up => return Ok(Some((value, origin))),
            Some(Ok(value)) if !value.is_undefined() && holds_undefined(&value) => {
                return Ok(Some((Jinja::UNDEFINED, origin)));
            }
            Some(Err(failure)) if !made_up || failure.cause != Cause::Values => {
                let may_quote_secret = dependence.secret && failure.cause != Cause::Mistake;
                return Err(if may_quote_secret { failure.problem.at.problem(HIDDEN_CAUSE) } else { failure.problem });
            }
            _ => self.seen.blanks += 1,
        }
        Ok(None)
    }
}
