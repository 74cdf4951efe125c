//! A plan laid over its nodes: which tasks there are, and the job of each. A run and a preview share it.

mod assignment;
mod claims;
mod removals;

use std::sync::Arc;

use stoker_model::job::{Recurrence, Work};
use stoker_model::names::{NodeName, StackName};
use stoker_model::protocol::Outputs;
use stoker_model::step::Claim;
use stoker_plan::{
    OutputPlan, Plan, Rehearsal, RenderContext, RenderRequest, RenderTarget, Rendered, Rollout, StepResults,
};
use stoker_redaction::{Secret, SecretSet};

pub use self::assignment::Assignment;
pub use self::removals::Fate;
use crate::node_map::NodeMap;
use crate::policy::{Applies, RunPolicy};
use crate::records::RunRecord;
use crate::stack::Stack;

pub struct Layout {
    stack: Option<StackName>,
    incarnation: String,
    /// The plan's steps, and then the removals.
    pub steps: Vec<RunStep>,
    /// Each node's tasks, in order.
    pub lanes: NodeMap<Vec<TaskId>>,
    /// Those that the rehearsal has come across.
    pub secrets: Option<Arc<SecretSet>>,
    context: Arc<RenderContext>,
    /// Those of the steps that have finished. `None` if no template reads any.
    results: Option<Vec<Arc<StepResults>>>,
}

#[derive(Default)]
pub struct RunStep {
    pub title: String,
    /// What the nodes call the step.
    pub id: String,
    pub kind: RunStepKind,
    /// One of its groups has `grow`.
    pub is_quorum: bool,
    /// As [`Plan::is_elastic`] says.
    pub is_elastic: bool,
    pub reads_feeds: bool,
    /// These two are as in a [`stoker_plan::StepPlan`] and in a [`Rendered`].
    pub picks_nodes: bool,
    pub meant_for: Option<String>,
    pub has_script: bool,
    /// Its script is marked `once`.
    pub is_once: bool,
    /// As in a [`stoker_plan::StepPlan`].
    pub once_per: Option<String>,

    pub waits_for: Vec<usize>,
    pub outputs: Vec<OutputPlan>,
    pub rollout: Rollout,
    pub targets: Vec<Target>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum RunStepKind {
    #[default]
    Planned,
    Removal,
    /// A removal that only stops the step's services.
    Stop,
    /// It restarts, stops or starts services, whichever revision those are from.
    ServiceAction,
}

impl RunStep {
    pub fn is_removal(&self) -> bool {
        matches!(self.kind, RunStepKind::Removal | RunStepKind::Stop)
    }

    pub fn only_stops(&self) -> bool {
        self.kind == RunStepKind::Stop
    }
}

pub struct Target {
    pub node: NodeName,
    /// The task, if it need not be rendered again.
    pub rendered: Option<Arc<Rendered>>,
    /// As far as they are known without outputs, until the task has been rendered.
    claims: Vec<Claim>,
    /// The claims may still change.
    provisional: bool,
    /// The step's condition is false here.
    pub absent: bool,
    pub recurrence: Recurrence,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaskId {
    pub step: usize,
    pub target: usize,
}

impl Target {
    fn new(node: &NodeName, rendered: Option<Arc<Rendered>>) -> Self {
        Self {
            node: node.clone(),
            rendered,
            claims: Vec::new(),
            provisional: false,
            absent: false,
            recurrence: Recurrence::OnChange,
        }
    }
}

impl Layout {
    /// What each task claims, and whether its condition holds, is not known before [`Self::take_rehearsal`].
    pub fn new(stack: Option<&Stack>, plan: &Plan, context: Arc<RenderContext>) -> Self {
        let is_read = plan.has_outputs || plan.steps.iter().any(|step| step.reads_steps);
        let mut layout = Self {
            stack: stack.map(|stack| stack.record.name.clone()),
            incarnation: stack.map(|stack| stack.record.incarnation.to_string()).unwrap_or_default(),
            steps: Vec::new(),
            lanes: NodeMap::default(),
            secrets: None,
            context: context.clone(),
            results: is_read.then(Vec::new),
        };
        for (step, id) in plan.steps.iter().zip(&context.ids) {
            layout.push(RunStep {
                is_quorum: plan.is_quorum(step),
                is_elastic: plan.is_elastic(step),
                reads_feeds: step.reads_feeds,
                picks_nodes: step.picks_nodes,
                title: step.name.to_string(),
                id: id.clone(),
                once_per: step.once_per.clone(),
                waits_for: step.waits_for.clone(),
                outputs: step.outputs.clone(),
                rollout: step.rollout(),
                targets: step
                    .nodes(&context.members)
                    .into_iter()
                    .map(|member| Target::new(&member.name, None))
                    .collect(),
                ..RunStep::default()
            });
        }
        layout
    }

    pub fn take_rehearsal(&mut self, rehearsal: &Rehearsal) {
        self.secrets = SecretSet::new(rehearsal.secrets.iter().cloned());
        for (run_step, tasks) in self.steps.iter_mut().zip(&rehearsal.steps) {
            for (target, rendered) in run_step.targets.iter_mut().zip(tasks.iter().flatten()) {
                target.claims = rendered.work.as_ref().map(Work::claims).unwrap_or_default();
                target.provisional = rendered.uncertain;
                target.absent |= rendered.work.is_none();
                target.rendered = (!rendered.incomplete).then(|| rendered.clone());
                run_step.has_script |=
                    rendered.work.as_ref().and_then(Work::step).is_some_and(|step| !step.script.is_empty());
                run_step.is_once |= rendered.work.as_ref().and_then(Work::step).is_some_and(|step| step.script.once);
                run_step.meant_for = run_step.meant_for.take().or_else(|| rendered.meant_for.clone());
            }
        }
    }

    pub fn request(&self, target: RenderTarget) -> RenderRequest {
        RenderRequest {
            context: self.context.clone(),
            results: self.results.clone().unwrap_or_default(),
            target,
            secrets: self.secrets.clone(),
        }
    }

    fn push(&mut self, run_step: RunStep) {
        for (target, Target { node, .. }) in run_step.targets.iter().enumerate() {
            self.lanes.get_or_default(node).push(TaskId { step: self.steps.len(), target });
        }
        self.steps.push(run_step);
    }

    /// Adds what the run's record asks for beside the plan and the removals.
    pub(crate) fn for_run(mut self, record: &RunRecord, stack: Option<&Stack>) -> Self {
        let is_job = RunPolicy::of(&record.subject).applies == Applies::OneOffSteps;
        for run_step in self.steps.iter_mut().filter(|run_step| !run_step.is_removal()) {
            let is_rerun = record.inputs.rerun.contains(&run_step.id);
            for target in &mut run_step.targets {
                if is_job || run_step.once_per.is_some() {
                    target.recurrence = Recurrence::OneOff;
                } else if is_rerun && !record.has_rerun_on_canary(&target.node, &run_step.id) {
                    target.recurrence = Recurrence::Rerun;
                }
            }
        }
        for step in &record.service_steps {
            let work = Arc::new(Rendered { work: Some(Work::Services(step.action)), ..Rendered::default() });
            self.push(RunStep {
                title: step.name.clone(),
                id: step.id.clone(),
                kind: RunStepKind::ServiceAction,
                is_elastic: stack.is_some_and(|stack| stack.is_elastic(&step.id)),
                rollout: stack.map(|stack| stack.rollout_of(&step.id)).unwrap_or_default(),
                waits_for: Vec::from_iter(self.steps.len().checked_sub(1)),
                targets: step.nodes.iter().map(|node| Target::new(node, Some(work.clone()))).collect(),
                ..RunStep::default()
            });
        }
        self
    }

    /// That of a run whose groups are not full.
    pub fn empty() -> Self {
        Self::new(None, &Plan::empty(), Arc::default())
    }

    pub fn target(&self, id: TaskId) -> &Target {
        &self.steps[id.step].targets[id.target]
    }

    /// Hands a step's results to the templates: for each of its nodes, its outputs if the task succeeded.
    pub fn learn<'a>(&mut self, step: usize, results: impl Iterator<Item = Option<&'a Outputs>>) {
        let run_step = &self.steps[step];
        if !run_step.is_removal()
            && let Some(known) = &mut self.results
        {
            let of_target =
                |(target, outputs): (&Target, Option<&Outputs>)| if target.absent { None } else { outputs.cloned() };
            known.push(Arc::new(StepResults {
                step,
                outputs: run_step.targets.iter().zip(results).map(of_target).collect(),
            }));
        }
    }
}

/// The values of those outputs that are declared secret.
pub fn secret_values<'a>(declared: &'a [OutputPlan], outputs: &'a Outputs) -> impl Iterator<Item = Secret> + 'a {
    let values = declared.iter().filter(|output| output.secret).filter_map(|output| outputs.get(&output.name));
    values.cloned().map(Secret::Text)
}
