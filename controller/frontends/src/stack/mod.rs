//! The front end for stack files.
//!
//! One [`reader`] walks a step for three purposes, so that they cannot disagree. With stand-in nodes it
//! validates the file, finds what each step waits for, and asks for every file that it refers to. With
//! the real nodes and no outputs it rehearses a run. With outputs it renders a task.

mod accounts;
mod binding;
mod checks;
mod container;
mod declaration;
mod each;
mod fields;
mod files;
mod jinja;
mod keys;
pub mod library;
mod lines;
pub mod module;
mod nesting;
mod node_value;
mod outline;
mod outlining;
mod outputs;
mod packages;
mod params;
mod reader;
mod reads;
mod rollout;
mod scalar;
pub mod schema;
mod scope;
mod scripts;
mod services;
mod stages;
mod step;
mod sysctl;
mod template;
mod traffic;
mod unit_file;
mod unit_syntax;
mod vars;

use std::collections::BTreeSet;
use std::sync::Arc;

use stoker_model::bundle::Bundle;
use stoker_model::names::StackName;
use stoker_model::problem::{Location, Problem};
use stoker_model::protocol::Outputs;
use stoker_plan::yaml::{self, Node};
use stoker_plan::{
    Member, OutputPlan, Plan, Recipe, Render, RenderContext, Rendered, Rollout, StackOutput, StepKind, StepPlan,
};

use self::declaration::Declarations;
use self::node_value::OwnNode;
use self::outline::Outline;
use self::params::Params;
use self::reader::{Reader, Seen};
use self::scope::Scope;
use self::stages::Stages;
use self::template::Templates;
use crate::input::{Compiled, DeclaredParam, DeclaredParams, Input, Missing, Sources};

fn top_level(main: &str, sources: &dyn Sources) -> Result<fields::Fields, Problem> {
    let text = sources.text(main).map_err(|cause| Location::new(main, 0).problem(cause))?;
    fields::Fields::of(&yaml::parse(main, &text)?, &keys::STACK)
}

/// The parameters that a stack declares.
pub fn declared_params(bundle: &Bundle) -> Result<DeclaredParams, Problem> {
    let params = Declarations::read(top_level(&bundle.main, bundle)?.get("params"), "", bundle)?;
    let declared =
        |it: &declaration::Declaration| DeclaredParam { is_secret: it.secret, generated_length: it.generated_length };
    Ok(params.iter().map(|(name, declaration)| (name.clone(), declared(declaration))).collect())
}

pub fn compile(
    Input { main, sources, name, given, missing, stage, .. }: Input,
) -> Result<(Compiled, Arc<dyn Recipe>), Problem> {
    let top = top_level(main, &*sources)?;
    let declarations = Declarations::read(top.get("params"), "", &*sources)?;
    let stages = Stages::read(&top, &declarations)?;
    let stage = stages.pick(stage, missing == Missing::Refuse, &top)?;
    let name = match name {
        Some(name) => name,
        None => {
            let unnamed = || top.at.problem("the stack has no name; give it `name`, or pass --name");
            let name: StackName = scalar::name(top.get("name").ok_or_else(unnamed)?)?;
            stage.map_or(Ok(name.clone()), |stage| stage.stack_name(&name, &top))?
        }
    };
    let params = Params::resolve(&declarations, stage, given, missing)?;
    let templates = Templates::new(sources);
    let mut outline = outlining::read(&top, name.clone(), &templates, &params)?;
    if let Some(stage) = stage {
        outline.groups.iter_mut().try_for_each(|group| stage.narrow(group))?;
    }
    let outputs = top.get("outputs").cloned();
    let mut stack = Stack { templates, params, outline, outputs, passes_on_outputs: Vec::new() };

    let scope = Scope::stand_in(&stack.outline);
    stack.reader(&scope, 0, Some(scope::stand_in_node())).check_vars()?;
    let mut plan = Plan::empty();
    let mut warnings = Vec::new();
    for position in 0..stack.outline.steps.len() {
        let (step, mut seen) = stack.plan_step(&scope, position)?;
        plan.steps.push(step);
        warnings.append(&mut seen.warnings);
        add_reads(&mut plan, seen);
    }
    let computes = |outline: &outline::StepOutline| outline.outputs.iter().any(|output| output.value.is_some());
    stack.passes_on_outputs = plan
        .steps
        .iter()
        .zip(&stack.outline.steps)
        .map(|(step, outline)| step.reads_steps && computes(outline))
        .collect();
    let mut reader = stack.reader(&scope, plan.steps.len(), None);
    stack.outputs(&mut reader)?;
    add_reads(&mut plan, reader.seen);

    let mut reader = stack.reader(&scope, 0, None);
    plan.repairs_drift =
        reader.field(&top, "drift", scalar::either("repair", "report", "report or repair"))?.unwrap_or_default();
    let rolls_back = reader.field(&top, "rollback", scalar::boolean)?.unwrap_or(true);
    plan.groups = stack.outline.groups.clone();
    plan.secrets = stack.params.secrets().into_iter().map(stoker_redaction::Secret::Text).collect();
    plan.has_outputs = stack.outputs.is_some();
    let outputs = stack.outputs.as_ref().map(Node::entries).transpose()?.unwrap_or_default();
    warnings.extend(outputs.iter().filter_map(|(key, node)| warn_if_not_shared(key, node)));
    // Steps that share a module or a file share its warnings.
    let mut said = BTreeSet::new();
    warnings.retain(|warning| said.insert(warning.to_string()));
    let given = stack.params.given();
    let compiled = Compiled { name, given, plan, rolls_back, timeout: None, stages: stages.names(), warnings };
    Ok((compiled, Arc::new(stack)))
}

fn add_reads(plan: &mut Plan, Seen { feeds, facts, stacks, .. }: Seen) {
    plan.feeds.extend(feeds);
    plan.facts.extend(facts);
    for (stack, outputs) in stacks {
        plan.stacks.entry(stack).or_default().extend(outputs);
    }
}

/// An output is `{value, share}` only if it has exactly those keys. Any other map is the value itself.
fn value_and_share(node: &Node) -> (&Node, Option<&Node>) {
    let entries = node.entries().unwrap_or_default();
    let get = |name| entries.iter().find(|(key, _)| key.text() == Some(name)).map(|(_, value)| value);
    match (get("value"), get("share"), entries.len()) {
        (Some(value), Some(share), 2) => (value, Some(share)),
        _ => (node, None),
    }
}

/// A mistyped or a further key turns `{value, share}` into an ordinary map, which no stack may read.
fn warn_if_not_shared(key: &Node, node: &Node) -> Option<Problem> {
    let entries = node.entries().ok()?;
    let mentions_sharing = entries.iter().any(|(key, _)| key.text().is_some_and(|key| key.starts_with("shar")));
    let has_value = entries.iter().any(|(key, _)| key.text() == Some("value"));
    let is_almost_shared = has_value && mentions_sharing && value_and_share(node).1.is_none();
    let message =
        "this output is a map that no other stack may read; to share it, give it exactly the keys `value` and `share`";
    is_almost_shared.then(|| key.at.problem(message))
}

struct Stack {
    templates: Templates,
    params: Params,
    outline: Outline,
    outputs: Option<Node>,
    /// For each step, whether it has outputs that are expressions, and may make them of a script's.
    passes_on_outputs: Vec<bool>,
}

impl Stack {
    fn reader<'a>(&'a self, scope: &'a Scope, position: usize, node: Option<minijinja::Value>) -> Reader<'a> {
        Reader::new(&self.templates, &self.outline, &self.params, scope, position, OwnNode::new(node, scope))
    }

    /// Validates the step, and gives what it reads too.
    fn plan_step(&self, scope: &Scope, position: usize) -> Result<(StepPlan, Seen), Problem> {
        let outline = &self.outline.steps[position];
        let reader = || self.reader(scope, position, Some(scope::stand_in_node()));
        let once_per = step::once_per(&mut reader(), outline)?;
        let mut whole = reader();
        step::read(&mut whole, outline)?;
        let seen = whole.seen;
        let written = outline.outputs.iter().filter(|output| output.value.is_none());
        let step = StepPlan {
            name: outline.name.clone(),
            groups: outline.groups.clone(),
            waits_for: Vec::from_iter(&seen.steps | &outline.needs.iter().copied().collect()),
            reads_outputs_of: seen.outputs_of.iter().copied().collect(),
            reads_steps: !seen.steps.is_empty(),
            picks_nodes: step::picks_nodes(&mut reader(), outline)?,
            reads_feeds: !seen.feeds.is_empty(),
            outputs: written.map(|output| OutputPlan { name: output.name.clone(), secret: output.secret }).collect(),
            was: outline.was.clone(),
            kind: StepKind::tasks(if once_per.is_some() {
                Rollout::default()
            } else {
                step::rollout(&mut reader(), outline)?
            }),
            once_per,
        };
        Ok((step, seen))
    }

    fn outputs(&self, reader: &mut Reader) -> Result<Vec<StackOutput>, Problem> {
        let declared = self.outputs.as_ref().map(Node::entries).transpose()?.unwrap_or_default();
        let output = |(key, value): &(Node, Node)| {
            reader.seen.steps.clear();
            reader.seen.outputs_of.clear();
            let (value, share) = value_and_share(value);
            let (value, secret) = reader.tracking_secrets(|reader| reader.json(value))?;
            let passes_on = |step: &usize| self.passes_on_outputs.get(*step) == Some(&true);
            let from_scripts = !reader.seen.outputs_of.is_empty() || reader.seen.steps.iter().any(passes_on);
            let share = share.map(|share| reader.labels(share, "labels, or `{}` for every stack")).transpose()?;
            Ok(StackOutput { name: reader.text(key)?, value, secret, from_scripts, share })
        };
        declared.iter().map(output).collect()
    }
}

impl Recipe for Stack {
    fn bind(self: Arc<Self>, context: &RenderContext) -> Box<dyn Render> {
        Box::new(Bound { scope: Scope::new(&self.outline, context, self.params.secrets()), stack: self })
    }
}

struct Bound {
    stack: Arc<Stack>,
    scope: Scope,
}

impl Render for Bound {
    fn learn(&mut self, step: usize, results: &[(&Member, Option<&Outputs>)]) {
        let outline = &self.stack.outline.steps[step];
        // A step that cannot be rendered has failed its task, and has no outputs there.
        let compute = |member| {
            crate::limits::restart_clock();
            step::read(&mut self.stack.reader(&self.scope, step, Some(self.scope.node(member))), outline)
                .map(|read| read.computed)
                .unwrap_or_default()
        };
        let any = outline.outputs.iter().any(|output| output.value.is_some());
        let computed: Vec<_> =
            results.iter().map(|(member, _)| if any { compute(member) } else { Default::default() }).collect();
        self.scope.learn(step, outline, results, &computed);
    }

    fn step(&self, step: usize, node: &Member) -> Result<Rendered, Problem> {
        let mut reader = self.stack.reader(&self.scope, step, Some(self.scope.node(node)));
        let rendered = step::read(&mut reader, &self.stack.outline.steps[step])?.rendered;
        Ok(Rendered { is_same_for_all: !reader.has_read_own_node(), ..rendered })
    }

    fn applies(&self, step: usize, node: &Member) -> bool {
        let mut reader = self.stack.reader(&self.scope, step, Some(Scope::outsider(node)));
        step::applies(&mut reader, &self.stack.outline.steps[step]).unwrap_or(false) && !reader.seen.uncertain
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem> {
        self.stack.outputs(&mut self.stack.reader(&self.scope, self.stack.outline.steps.len(), None))
    }
}

#[cfg(test)]
mod release_tests;
#[cfg(test)]
pub(crate) mod tests;
