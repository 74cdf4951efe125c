//! Reads typed values from a stack's tree, rendering templates on the way.
//!
//! A value that depends on something not known yet is left blank, and reading goes on, so that everything
//! else is still checked.

mod evaluation;
mod files;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use minijinja::{Value as Jinja, context};
use stoker_model::names::{FeedName, StackName};
use stoker_model::problem::Problem;
use stoker_plan::yaml::{Node, Origin};
use stoker_redaction::Secret;

use super::fields::Fields;
use super::library;
use super::module::Module;
use super::node_value::OwnNode;
use super::outline::Outline;
use super::params::Params;
use super::reads::Names;
use super::scalar::{self, Expected};
use super::scope::Scope;
use super::template::{self, Template, Templates, Whitespace};
use super::vars::Vars;
use crate::input::sources::Sources;

/// A shorter value, such as `true`, is not worth hiding wherever it appears because a secret went into it.
pub const SHORTEST_DERIVED: usize = 8;

const HIDDEN_CAUSE: &str = "the template fails; it reads a secret, so the cause is not shown";

pub struct Reader<'a> {
    templates: &'a Templates,
    pub names: Names<'a>,
    scope: &'a Scope,
    node: Arc<OwnNode>,
    /// All that templates can read, apart from `vars` and `item`.
    context: Jinja,
    vars: Vars<'a>,
    item: Option<Item>,
    whitespace: Whitespace,
    /// What the paths of files are relative to. Empty for the stack file's own folder.
    folder: &'a str,
    /// What the path of a `source` is relative to. The library has only texts, so in a built-in module this is the
    /// folder of the stack or module that uses it.
    source_folder: &'a str,
    /// Under a condition that may be false. Values are then checked for their names only.
    names_only: bool,
    /// `params` are a module's, and not the stack's own.
    in_module: bool,
    pub seen: Seen,
}

/// One item of an `each`.
#[derive(Clone)]
pub struct Item {
    /// Its key in a map, its own text, or its `name`.
    pub name: Option<String>,
    /// `None` while it is not known.
    pub value: Option<Jinja>,
    pub is_secret: bool,
}

impl Item {
    pub fn unknown() -> Self {
        Self { name: None, value: None, is_secret: false }
    }
}

/// What reading has come across.
#[derive(Default)]
pub struct Seen {
    blanks: usize,
    /// A condition was left blank.
    pub uncertain: bool,
    /// How often a secret has been read.
    secret_reads: usize,
    /// The secret parameters that have been read, and the values that were rendered from secrets.
    pub secrets: Vec<Secret>,
    /// The steps whose results have been read, and those among them whose scripts' outputs have.
    pub steps: BTreeSet<usize>,
    pub outputs_of: BTreeSet<usize>,
    pub feeds: BTreeSet<FeedName>,
    /// The outputs of other stacks that have been read, by stack.
    pub stacks: BTreeMap<StackName, BTreeSet<String>>,
    /// Whether `node`, `peers`, `groups`, a feed or another stack has been read.
    pub reads_nodes: bool,
    /// The facts that have been read, as in [`Dependence::facts`].
    pub facts: BTreeSet<String>,
    pub warnings: Vec<Problem>,
}

impl<'a> Reader<'a> {
    pub fn new(
        templates: &'a Templates,
        outline: &'a Outline,
        params: &'a Params,
        scope: &'a Scope,
        position: usize,
        node: Arc<OwnNode>,
    ) -> Self {
        let names = Names { outline, params, scope, position, node: node.is_defined(), module_step: None };
        let context = context! {
            params => params.value.clone(),
            secret_params => params.secret_names(),
            peers => scope.peers.get(position).cloned().unwrap_or_default(),
            groups => scope.groups.clone(),
            steps => scope.steps.clone(),
            stacks => scope.stacks.clone(),
            ..Jinja::from_dyn_object(node.clone())
        };
        Self {
            templates,
            names,
            scope,
            node,
            context,
            vars: Vars::new(&outline.vars),
            whitespace: outline.whitespace,
            item: None,
            folder: "",
            source_folder: "",
            names_only: false,
            in_module: false,
            seen: Seen::default(),
        }
    }

    pub fn has_read_own_node(&self) -> bool {
        self.node.was_read()
    }

    /// Runs `read` inside a module: with its parameters and `vars`, and with paths relative to its folder. If the module
    /// has steps, `step` names the step that uses it, and `steps` holds the module's own.
    pub fn inside<T>(
        &mut self,
        module: &Module,
        params: &Params,
        step: Option<&str>,
        read: impl FnOnce(&mut Reader) -> T,
    ) -> T {
        let inner =
            Reader::new(self.templates, self.names.outline, params, self.scope, self.names.position, self.node.clone());
        let module_step = step.or(self.names.module_step);
        let is_built_in = module.folder.starts_with(library::FOLDER);
        let mut inner = Reader {
            names: Names { module_step, ..inner.names },
            context: match module_step {
                Some(step) => context! { steps => self.scope.steps_within(step), ..inner.context },
                None => inner.context,
            },
            vars: Vars::new(&module.vars),
            whitespace: module.whitespace,
            folder: &module.folder,
            source_folder: if is_built_in { self.source_folder } else { module.folder.as_str() },
            names_only: self.names_only,
            in_module: true,
            seen: std::mem::take(&mut self.seen),
            ..inner
        };
        let read = read(&mut inner);
        self.seen = inner.seen;
        read
    }

    /// Runs `read` with `item` in its templates.
    pub fn with_item<T>(&mut self, item: &Item, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer_item = self.item.replace(item.clone());
        let was_names_only = self.names_only;
        self.names_only |= item.value.is_none();
        let read = read(self);
        self.item = outer_item;
        self.names_only = was_names_only;
        read
    }

    /// Runs `read`, and tells whether it has read what only a server knows. That is not added to [`Self::seen`].
    pub fn tracking_nodes<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        let outer = std::mem::take(&mut self.seen.reads_nodes);
        let read = read(self);
        (read, std::mem::replace(&mut self.seen.reads_nodes, outer))
    }

    pub fn sources(&self) -> &'a dyn Sources {
        &*self.templates.sources
    }

    /// What the nodes call the step at a position.
    pub fn id(&self, position: usize) -> &'a str {
        &self.scope.ids[position]
    }

    /// Whether it reads with stand-in nodes, as it does once for each stack.
    pub fn is_validating(&self) -> bool {
        self.scope.stand_in
    }

    pub fn left_blanks(&self) -> bool {
        self.seen.blanks > 0
    }

    /// Runs `read`, and tells too whether it read a secret.
    pub fn tracking_secrets<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<T, Problem>,
    ) -> Result<(T, bool), Problem> {
        let before = self.seen.secret_reads;
        Ok((read(self)?, self.seen.secret_reads > before))
    }

    /// Reads what every user of the node can see, such as a path or a line of a unit file.
    pub fn in_public<T>(
        &mut self,
        node: &Node,
        read: impl FnOnce(&mut Self) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        match self.tracking_secrets(read)? {
            (_, true) => Err(node.at.problem("this holds a secret, which every user of the node could read here; pass it in `env`, or put it in a file")),
            (read, false) => Ok(read),
        }
    }

    pub fn public<T>(
        &mut self,
        node: &Node,
        parse: impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Problem> {
        self.in_public(node, |reader| reader.known(node, parse))
    }

    pub fn public_field<T>(
        &mut self,
        fields: &Fields,
        name: &str,
        parse: impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Problem> {
        fields.get(name).map_or(Ok(None), |node| self.in_public(node, |reader| reader.field(fields, name, parse)))
    }

    /// Runs `read` unless the `when` among the fields is false.
    pub fn when<T>(
        &mut self,
        fields: &Fields,
        read: impl FnOnce(&mut Self) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        let holds = match fields.get("when") {
            None => Some(true),
            Some(node) if node.origin != Origin::Source => Some(scalar::literal(node, scalar::boolean)?),
            Some(node) => {
                let text =
                    node.text().filter(|text| !text.trim().is_empty()).ok_or_else(|| node.expected("a condition"))?;
                match scalar::boolean(text) {
                    Ok(literal) => Some(literal),
                    Err(_) => self
                        .evaluate(&Template::expression(text, &node.at))?
                        .map(|(value, origin)| truth(&value, origin, node))
                        .transpose()?,
                }
            }
        };
        // Validation looks under a false condition too.
        if holds == Some(false) && !self.scope.stand_in {
            return Ok(None);
        }
        self.seen.uncertain |= holds.is_none();
        let outer = self.names_only;
        self.names_only |= holds != Some(true);
        let read = read(self);
        self.names_only = outer;
        let read = read?;
        Ok(if holds == Some(false) { None } else { Some(read) })
    }
}

/// Whether a `when` with this value holds.
fn truth(value: &Jinja, origin: Origin, condition: &Node) -> Result<bool, Problem> {
    template::truth(value).map_err(|error| match origin {
        Origin::Secret => condition.at.problem(HIDDEN_CAUSE),
        _ => condition.at.problem(error.detail().unwrap_or_default()),
    })
}
