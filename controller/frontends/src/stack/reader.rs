//! Reads typed values from a stack's tree, rendering templates on the way.
//!
//! A value that depends on something not known yet is left blank, and reading goes on, so that everything
//! else is still checked.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use minijinja::value::Serde;
use minijinja::{Value as Jinja, context};
use serde_json::Value as Json;
use stoker_model::names::{FeedName, Labels, StackName, check_label};
use stoker_model::problem::{Location, Problem};
use stoker_plan::yaml::{Node, Origin, Style, Value};
use stoker_redaction::Secret;

use super::fields::{Fields, one_or_many};
use super::keys::Shape;
use super::library;
use super::module::Module;
use super::node_value::OwnNode;
use super::outline::Outline;
use super::params::Params;
use super::reads::{Dependence, Names};
use super::scalar::{self, Expected};
use super::scope::Scope;
use super::template::{self, COMPUTED, CONTEXT, Cause, Template, Templates, Whitespace, holds_undefined};
use super::vars::{Var, Vars};
use crate::input::leaves;
use crate::input::sources::{Sources, within};

/// Linux passes no longer variable to a program.
const MAX_VARIABLE: usize = 128 << 10;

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
    doubting: bool,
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
    taints: usize,
    /// The secret parameters that have been read, and the values that were rendered from secrets.
    pub secrets: Vec<Secret>,
    /// The steps whose results have been read, and those among them whose scripts' outputs have.
    pub steps: BTreeSet<usize>,
    pub outputs_of: BTreeSet<usize>,
    pub feeds: BTreeSet<FeedName>,
    /// The outputs of other stacks that have been read, by stack.
    pub stacks: BTreeMap<StackName, BTreeSet<String>>,
    /// Whether `node`, `peers`, `groups`, a feed or another stack has been read.
    pub nodes: bool,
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
            doubting: false,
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
            doubting: self.doubting,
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
        let was_doubting = self.doubting;
        self.doubting |= item.value.is_none();
        let read = read(self);
        self.item = outer_item;
        self.doubting = was_doubting;
        read
    }

    /// Renders every variable, for the mistakes in those that nothing reads.
    pub fn check_vars(&mut self) -> Result<(), Problem> {
        self.vars.named(None).unwrap_or_default().into_iter().try_for_each(|position| self.var(position).map(drop))
    }

    fn var(&mut self, position: usize) -> Result<Var, Problem> {
        let key = (position, self.doubting);
        if let Some(var) = self.vars.rendered.get(&key) {
            return Ok(var.clone());
        }
        let outer_var = self.vars.rendering.replace(position);
        let outer_item = self.item.take();
        let had_read_nodes = std::mem::take(&mut self.seen.nodes);
        let node = self.vars.node(position);
        let rendered = self.tracking_secrets(|reader| reader.tree(node));
        let reads_nodes = std::mem::replace(&mut self.seen.nodes, had_read_nodes);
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
                    self.seen.nodes |= var.reads_nodes;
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
                let was_doubting = std::mem::take(&mut self.doubting);
                let found = self.dependence(&expression).and_then(|read| Ok((read, self.evaluate(&expression)?)));
                self.doubting = was_doubting;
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
        let before = self.seen.taints;
        Ok((read(self)?, self.seen.taints > before))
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
        let outer = self.doubting;
        self.doubting |= holds != Some(true);
        let read = read(self);
        self.doubting = outer;
        let read = read?;
        Ok(if holds == Some(false) { None } else { Some(read) })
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
        self.seen.nodes |= dependence.nodes;
        self.seen.taints += usize::from(dependence.secret);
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
    fn evaluate(&mut self, template: &Template) -> Result<Option<(Jinja, Origin)>, Problem> {
        let dependence = self.dependence(template)?;
        let origin = if dependence.secret { Origin::Secret } else { Origin::Data };
        let unknowable =
            self.doubting || dependence.is_unknown || dependence.steps.iter().any(|step| !self.scope.knows(*step));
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

    /// The node with its own text rendered. Gives `None` for a blank.
    pub fn resolve(&mut self, node: &Node) -> Result<Option<Node>, Problem> {
        self.seen.taints += usize::from(node.origin == Origin::Secret);
        let template = match (&node.value, node.origin) {
            (Value::Scalar { text, style }, Origin::Source) => Template::inline(text, &node.at, *style == Style::Lines),
            _ => None,
        };
        let Some(template) = template else { return Ok(Some(node.clone())) };
        let Some((value, origin)) = self.evaluate(&template.with_whitespace(self.whitespace))? else { return Ok(None) };
        if holds_undefined(&value) {
            return Err(node.at.problem(format!("something is undefined in {}", node.describe())));
        }
        let json = serde_json::to_value(&value)
            .map_err(|error| node.at.problem(format!("the value is not plain data: {error}")))?;
        Ok(Some(Node::from_json(&json, &node.at, origin)))
    }

    /// The value of an expression that the front end itself needs, as if the file had it at `node`.
    pub fn ask(&mut self, expression: &str, node: &Node) -> Result<Option<String>, Problem> {
        Ok(self.evaluate(&Template::expression(expression, &node.at))?.map(|(value, _)| template::print(&value)))
    }

    /// Gives `None` for a blank.
    pub fn known<T>(&mut self, node: &Node, parse: impl Fn(&str) -> Result<T, Expected>) -> Result<Option<T>, Problem> {
        self.resolve(node)?.map(|node| scalar::literal(&node, parse)).transpose()
    }

    /// Gives `None` for a blank, an absent key, or an expression that gives null.
    pub fn field<T>(
        &mut self,
        fields: &Fields,
        name: &str,
        parse: impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Option<T>, Problem> {
        self.present(fields.get(name))?.map(|node| scalar::literal(&node, parse)).transpose()
    }

    /// As [`Self::resolve`], and an expression that gives null leaves the value out.
    pub fn present(&mut self, node: Option<&Node>) -> Result<Option<Node>, Problem> {
        Ok(node.map(|node| self.resolve(node)).transpose()?.flatten().filter(|node| !node.is_left_out()))
    }

    /// A list's values, with lists in it spliced in and what is left out dropped.
    pub fn list<T>(
        &mut self,
        node: Option<&Node>,
        parse: &impl Fn(&str) -> Result<T, Expected>,
    ) -> Result<Vec<T>, Problem> {
        let mut values = Vec::new();
        match self.present(node)? {
            Some(Node { value: Value::List(items), .. }) => {
                items.iter().try_for_each(|item| self.list(Some(item), parse).map(|more| values.extend(more)))?
            }
            Some(node) => values.push(scalar::literal(&node, parse)?),
            None => {}
        }
        Ok(values)
    }

    /// The node rendered all the way down, with every value at its line. Gives `None` if any of it is blank.
    pub fn tree(&mut self, node: &Node) -> Result<Option<Node>, Problem> {
        let Some(node) = self.resolve(node)? else { return Ok(None) };
        let value = match &node.value {
            Value::List(items) if node.origin == Origin::Source => {
                let items = items.iter().map(|item| self.tree(item)).collect::<Result<Vec<_>, _>>()?;
                items.into_iter().collect::<Option<_>>().map(Value::List)
            }
            Value::Map(entries) if node.origin == Origin::Source => {
                let entries = entries
                    .iter()
                    .map(|(key, value)| Ok(self.tree(key)?.zip(self.tree(value)?)))
                    .collect::<Result<Vec<_>, _>>()?;
                entries.into_iter().collect::<Option<_>>().map(Value::Map)
            }
            value => Some(value.clone()),
        };
        Ok(value.map(|value| Node { value, ..node }))
    }

    pub fn text(&mut self, node: &Node) -> Result<String, Problem> {
        Ok(self.known(node, scalar::text)?.unwrap_or_default())
    }

    /// A single value counts as a list of one.
    pub fn items(&mut self, node: &Node) -> Result<Vec<Node>, Problem> {
        Ok(self.resolve(node)?.map(|node| one_or_many(&node).to_vec()).unwrap_or_default())
    }

    pub fn entries(&mut self, node: &Node) -> Result<Vec<(Node, Node)>, Problem> {
        self.resolve(node)?.map_or(Ok(Vec::new()), |node| node.entries().map(<[_]>::to_vec))
    }

    /// Gives `None` for a blank, or what is left out.
    pub fn fields(&mut self, node: &Node, shape: &Shape) -> Result<Option<Fields>, Problem> {
        self.present(Some(node))?.map(|node| Fields::of(&node, shape)).transpose()
    }

    /// An empty map must be written out, since it selects everything. `expected` says so.
    pub fn labels(&mut self, node: &Node, expected: &str) -> Result<Labels, Problem> {
        if node.is_null() {
            return Err(node.expected(expected));
        }
        let mut labels = Labels::new();
        for (key, value) in self.entries(node)? {
            if let (Some(label), Some(value)) = (self.known(&key, scalar::text)?, self.known(&value, scalar::text)?) {
                check_label(&label, &value).map_err(|cause| key.at.problem(cause))?;
                labels.insert(label, value);
            }
        }
        Ok(labels)
    }

    /// Environment variables.
    pub fn variables(&mut self, node: &Node) -> Result<BTreeMap<String, String>, Problem> {
        self.variables_and_secret_ones(node).map(|(variables, _)| variables)
    }

    /// With the names of those that hold a secret.
    pub fn variables_and_secret_ones(
        &mut self,
        node: &Node,
    ) -> Result<(BTreeMap<String, String>, BTreeSet<String>), Problem> {
        let mut variables = BTreeMap::new();
        let mut secret_ones = BTreeSet::new();
        for (key, value) in self.entries(node)? {
            let (resolved, secret) = self.tracking_secrets(|reader| reader.resolve(&value))?;
            if resolved.as_ref().is_some_and(Node::is_left_out) {
                continue;
            }
            let text = resolved.map(|node| scalar::literal(&node, scalar::text)).transpose()?.unwrap_or_default();
            // Such as a URL with an encoded password, which masking would not know from the password alone.
            self.seen.secrets.extend((secret && text.len() >= SHORTEST_DERIVED).then(|| Secret::Text(text.clone())));
            let Some(name) = self.known(&key, scalar::variable)? else { continue };
            if name.len() + text.len() + 2 > MAX_VARIABLE {
                return Err(value.at.problem(format!(
                    "a variable holds at most {} KiB; put this value in a file",
                    MAX_VARIABLE >> 10
                )));
            }
            secret_ones.extend(secret.then(|| name.clone()));
            if variables.insert(name.clone(), text).is_some() {
                return Err(key.at.problem(format!("the variable {name} is set twice")));
            }
        }
        Ok((variables, secret_ones))
    }

    /// A value of any shape. A blank is null.
    pub fn json(&mut self, node: &Node) -> Result<Json, Problem> {
        Ok(self.tree(node)?.as_ref().map(Node::to_json).unwrap_or_default())
    }

    /// Renders a template file. `at` is where the stack names it.
    pub fn template_file(&mut self, path: &str, at: &Node) -> Result<String, Problem> {
        self.source_text(path, at)?;
        let template = Template::file(path).with_whitespace(self.whitespace);
        Ok(self.evaluate(&template)?.map(|(text, _)| text.to_string()).unwrap_or_default())
    }

    pub fn source_text(&self, path: &str, at: &Node) -> Result<String, Problem> {
        self.sources().text(path).map_err(|cause| at.at.problem(format!("cannot read {path}: {cause}")))
    }

    /// Runs `read` on the file that `node` names. While the name is blank, validation runs it on every file that
    /// it could turn out to be, so that those are checked and sent along.
    pub fn with_source<T>(
        &mut self,
        node: &Node,
        read: impl Fn(&mut Self, &str) -> Result<T, Problem>,
    ) -> Result<Option<T>, Problem> {
        let outer = self.doubting;
        if let Some(path) = self.known(node, scalar::line)? {
            // Under a condition, only a node for which that holds needs the file.
            let read = read(self, &within(self.folder, &path));
            let absent = || self.sources().matching(&glob::Pattern::escape(&within(self.folder, &path))).is_empty();
            return if outer && read.is_err() && absent() { Ok(None) } else { read.map(Some) };
        }
        if self.scope.stand_in {
            let pattern = self.pattern(node)?;
            let candidates = self.sources().matching(&pattern);
            if candidates.is_empty() && !outer && !self.names.params.iter().any(|(_, param)| param.value.is_none()) {
                return Err(node.at.problem(format!("no file fits {pattern}")));
            }
            self.doubting = true;
            let read = candidates.iter().try_for_each(|path| read(self, path).map(drop));
            self.doubting = outer;
            read?;
        }
        Ok(None)
    }

    /// Runs `read` with paths relative to the folder that a `source` is read from.
    pub fn in_source_folder<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let outer = std::mem::replace(&mut self.folder, self.source_folder);
        let read = read(self);
        self.folder = outer;
        read
    }

    /// A glob for a templated path: what is known is filled in, and the rest is `*`.
    fn pattern(&mut self, node: &Node) -> Result<String, Problem> {
        let text = node.text().unwrap_or_default();
        if text.contains("{%") {
            return Err(node.at.problem("a path that differs by node can hold `{{ }}`, but not `{% %}`"));
        }
        let outer = std::mem::take(&mut self.doubting);
        let mut pattern = String::new();
        let mut done = 0;
        while let Some(found) = next_interpolation(text, done) {
            pattern += &glob::Pattern::escape(&text[done..found.start]);
            match self.evaluate(&Template::expression(&text[found.clone()], &node.at)) {
                Ok(Some((value, _))) => pattern += &glob::Pattern::escape(&template::print(&value)),
                _ if pattern.ends_with('*') => {}
                _ => pattern.push('*'),
            }
            done = found.end;
        }
        self.doubting = outer;
        Ok(within(&glob::Pattern::escape(self.folder), &(pattern + &glob::Pattern::escape(&text[done..]))))
    }
}

/// The first `{{ }}` at or after an offset.
fn next_interpolation(text: &str, from: usize) -> Option<Range<usize>> {
    let start = from + text[from..].find("{{")?;
    Some(start..start + text[start..].find("}}")? + "}}".len())
}

/// Whether a `when` with this value holds.
fn truth(value: &Jinja, origin: Origin, condition: &Node) -> Result<bool, Problem> {
    template::truth(value).map_err(|error| match origin {
        Origin::Secret => condition.at.problem(HIDDEN_CAUSE),
        _ => condition.at.problem(error.detail().unwrap_or_default()),
    })
}
