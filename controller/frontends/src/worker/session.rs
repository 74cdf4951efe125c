//! A compiled stack inside a worker, and the answers to the requests to render it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde_json::Value as Json;
use stoker_model::facts::Facts;
use stoker_model::problem::{Location, Problem};
use stoker_plan::{
    Member, Plan, Recipe, Rehearsal, Render, RenderContext, RenderReply, RenderTarget, Rendered, RenderedTasks,
    StackOutput, StepResults,
};

use crate::limits;

/// About so many bytes of rendered work go into one reply. What is past that is rendered again when its turn comes.
const REPLY_SIZE: usize = 64 << 20;

/// How deep a stack's output may be nested. The store could not read a much deeper one back.
const MAX_OUTPUT_DEPTH: usize = 64;

/// How many free indexes a condition is tried with.
const FREE_INDEXES: usize = 64;

pub struct Session {
    plan: Plan,
    recipe: Arc<dyn Recipe>,
    bound: Option<(Arc<RenderContext>, Box<dyn Render>)>,
}

impl Session {
    pub fn new(plan: Plan, recipe: Arc<dyn Recipe>) -> Self {
        Self { plan, recipe, bound: None }
    }

    /// A new `context` starts afresh. `results` are those that the session has not had yet.
    pub fn render(
        &mut self,
        context: Option<Arc<RenderContext>>,
        results: &[Arc<StepResults>],
        target: RenderTarget,
    ) -> Result<RenderReply, Problem> {
        if let Some(context) = context {
            let render = self.recipe.clone().bind(&context);
            self.bound = Some((context, render));
        }
        let (context, render) = self.bound.as_mut().ok_or_else(|| Location::default().problem("no nodes are given"))?;
        for finished in results {
            limits::restart_clock();
            let nodes = self.plan.steps[finished.step].nodes(&context.members);
            let results = Vec::from_iter(nodes.into_iter().zip(finished.outputs.iter().map(Option::as_ref)));
            render.learn(finished.step, &results);
        }
        let bound = Bound { plan: &self.plan, context, render: &**render };
        match target {
            RenderTarget::Rehearsal => bound.rehearse().map(RenderReply::Rehearsal),
            RenderTarget::Tasks { step, nodes } => Ok(RenderReply::Tasks(bound.tasks(step, &nodes))),
            RenderTarget::Pause { step } => bound.render.pause(step).map(RenderReply::Pause),
            RenderTarget::Outputs => bound.outputs().map(RenderReply::Outputs),
        }
    }
}

struct Bound<'a> {
    plan: &'a Plan,
    context: &'a RenderContext,
    render: &'a dyn Render,
}

impl Bound<'_> {
    fn rehearse(&self) -> Result<Rehearsal, Problem> {
        let mut secrets: HashSet<_> = self.plan.secrets.iter().cloned().collect();
        let mut steps = Vec::new();
        let mut room = REPLY_SIZE;
        for (position, step) in self.plan.steps.iter().enumerate() {
            let nodes = step.nodes(&self.context.members);
            let meant_for = self.missing_member(position, &nodes);
            let mut tasks = RenderedTasks::default();
            for node in &nodes {
                let on_node =
                    |problem: Problem| problem.at.problem(format!("{} (for the node {})", problem.message, node.name));
                let mut rendered = self.task(position, node, &meant_for).map_err(on_node)?;
                secrets.extend(rendered.secrets.iter().cloned());
                if room == 0 || step.reads_steps {
                    rendered.leave_blank();
                    rendered.secrets.clear();
                }
                let is_same_for_all = rendered.is_same_for_all;
                let size = size_of(&rendered);
                if tasks.push(Ok(rendered)) {
                    room = room.saturating_sub(size);
                }
                if is_same_for_all {
                    tasks.repeat_last(nodes.len());
                    break;
                }
            }
            steps.push(tasks);
        }
        self.outputs()?;
        Ok(Rehearsal { steps, secrets: secrets.into_iter().collect() })
    }

    fn tasks(&self, step: usize, positions: &[usize]) -> RenderedTasks {
        let nodes = self.plan.steps[step].nodes(&self.context.members);
        let meant_for = self.missing_member(step, &nodes);
        let mut tasks = RenderedTasks::default();
        let mut total = 0;
        for position in positions {
            let rendered = self.task(step, nodes[*position], &meant_for);
            let size = rendered.as_ref().map_or(0, size_of);
            let is_same_for_all = rendered.as_ref().is_ok_and(|rendered| rendered.is_same_for_all);
            if tasks.push(rendered) {
                total += size;
            }
            if is_same_for_all {
                tasks.repeat_last(positions.len());
            }
            if is_same_for_all || total >= REPLY_SIZE {
                break;
            }
        }
        tasks
    }

    fn task(&self, step: usize, node: &Member, meant_for: &Option<String>) -> Result<Rendered, Problem> {
        limits::restart_clock();
        let mut rendered = self.render.step(step, node)?;
        if rendered.work.is_none() {
            rendered.meant_for.clone_from(meant_for);
        }
        Ok(rendered)
    }

    /// Describes a member that has left, and that the step's condition picks by its index, by its name, or as the only one.
    fn missing_member(&self, step: usize, nodes: &[&Member]) -> Option<String> {
        if !self.plan.steps[step].picks_nodes {
            return None;
        }
        let model = *nodes.first()?;
        let applies = |node: Member| {
            limits::restart_clock();
            self.render.applies(step, &node)
        };
        let taken: BTreeSet<_> = nodes.iter().map(|node| node.index).collect();
        let mut free = (0..*taken.last()?).filter(|index| !taken.contains(index)).take(FREE_INDEXES);
        if let Some(index) = free.find(|index| applies(Member { index: *index, ..model.clone() })) {
            return Some(format!("the member with the index {index}"));
        }
        if let Some(sole) = self.context.ids.get(step).and_then(|id| self.context.sole_members.get(id))
            && nodes.iter().all(|node| node.name != sole.name)
            && applies(sole.clone())
        {
            return Some(sole.name.to_string());
        }
        let named = |name: &str| {
            let facts = Arc::new(Facts { hostname: name.into(), ..Facts::clone(&model.facts) });
            name.parse().is_ok_and(|name| applies(Member { name, facts, ..model.clone() }))
        };
        let mut former = self.context.former_members.iter();
        // A condition such as `node.name != 'n1'` is true for any name, and so picks no member.
        let picked = former.find(|name| nodes.iter().all(|node| node.name != **name) && named(name));
        let picked = picked?;
        if named("no-such-node") { None } else { Some(picked.to_string()) }
    }

    fn outputs(&self) -> Result<Vec<StackOutput>, Problem> {
        limits::restart_clock();
        let outputs = self.render.outputs()?;
        match outputs.iter().find(|output| depth(&output.value) > MAX_OUTPUT_DEPTH) {
            Some(output) => Err(Location::new("outputs", 0)
                .problem(format!("`{}` is nested more than {MAX_OUTPUT_DEPTH} deep", output.name))),
            None => Ok(outputs),
        }
    }
}

fn size_of(rendered: &Rendered) -> usize {
    crate::limits::encoded_size(&rendered.work)
}

fn depth(value: &Json) -> usize {
    match value {
        Json::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Json::Object(entries) => 1 + entries.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
