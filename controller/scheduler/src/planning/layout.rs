//! A plan laid over its nodes: which tasks there are, and the job of each. A run and a preview share it.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use stoker_model::job::{DeclaredUnit, Handover, Job, Recurrence, ServiceAction, Work};
use stoker_model::names::{NodeName, StackName};
use stoker_model::protocol::Outputs;
use stoker_model::step::{Claim, Step};
use stoker_plan::{
    OutputPlan, Plan, Rehearsal, RemovalGuard, RenderContext, RenderRequest, RenderTarget, Rendered, Rollout,
    StepResults, Traffic,
};
use stoker_redaction::{Secret, SecretSet};

use crate::World;
use crate::node_map::NodeMap;
use crate::placement::claims::{Owner, Register};
use crate::policy::{Applies, RunPolicy};
use crate::records::{Placement, Removal, RunRecord};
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
    pub is_removal: bool,
    /// It is a removal that only stops the step's services.
    pub only_stops: bool,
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
    /// It only acts on services, and is not from the plan.
    pub service_action: Option<ServiceAction>,
    pub waits_for: Vec<usize>,
    pub outputs: Vec<OutputPlan>,
    pub rollout: Rollout,
    pub targets: Vec<Target>,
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

/// What a run does about a step on a node that is no longer to have it.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fate {
    /// Its services are stopped, since the node has been replaced.
    Stop,
    /// Its services are stopped, and the rest waits for an operator.
    StopAndKeep,
    Remove,
}

/// A task, rendered.
pub struct Assignment {
    pub job: Job,
    /// As in [`Rendered`]. It is empty unless the job applies what was rendered.
    pub work_digest: String,
    pub retries: u32,
    pub removal_guard: RemovalGuard,
    pub traffic: Option<Traffic>,
    pub claims: Vec<Claim>,
    /// What goes to later steps, by their position.
    pub handed_over: Vec<(usize, Claim)>,
    pub secrets: Option<Arc<SecretSet>>,
    /// As in [`Rendered`].
    pub reads_secret_results: bool,
}

impl Assignment {
    /// Identifies what the job does. A node gives it back with the result, so that a result which it has kept cannot
    /// answer another job, as one of a restored controller might be. It is stored when the attempt starts.
    pub fn digest(&self) -> String {
        let Job { stack, step, work, .. } = &self.job;
        match &self.work_digest {
            digest if digest.is_empty() => stoker_model::digest::of_value(&(stack, step, work)),
            digest => stoker_model::digest::of(format!("{stack} {step} {digest}")),
        }
    }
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
            let rules = || step.groups.iter().map(|group| &plan.groups[*group]);
            layout.push(RunStep {
                is_quorum: rules().any(|rule| rule.grow.is_some()),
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

    /// The steps that leave nodes, last first: the placements that have no task, each by its `fate`. That is also told
    /// whether the step leaves only because its condition is false.
    pub fn removals(
        &self,
        stack: &Stack,
        fate: impl Fn(&NodeName, &str, &Placement, bool) -> Option<Fate>,
    ) -> Vec<Removal> {
        let targets: HashMap<_, _> = self
            .steps
            .iter()
            .filter(|run_step| run_step.once_per.is_none())
            .flat_map(|run_step| run_step.targets.iter().map(move |target| ((&target.node, &run_step.id), target)))
            .collect();
        let mut removals: BTreeMap<(Fate, &String), (usize, Removal)> = BTreeMap::new();
        for (node, id, placement) in stack.placements.iter() {
            let target = targets.get(&(node, id));
            if target.is_some_and(|target| !target.absent) {
                continue;
            }
            let Some(fate) = fate(node, id, placement, target.is_some()) else { continue };
            // A step whose condition has turned false is removed in its own turn, unless it has an `undo`. No
            // rollback can take that back, so it waits until all else has succeeded.
            if target.is_some() && fate == Fate::Remove && placement.undo.is_empty() && !placement.state.is_kept() {
                continue;
            }
            let removal = Removal {
                id: id.clone(),
                name: placement.name.clone(),
                nodes: Vec::new(),
                only_stops: fate != Fate::Remove,
                keeps: fate == Fate::StopAndKeep,
            };
            let first = (placement.position, removal);
            removals.entry((fate, id)).or_insert(first).1.nodes.push(node.clone());
        }
        let mut removals: Vec<_> = removals.into_values().collect();
        removals.sort_by_key(|(position, removal)| (!removal.only_stops, std::cmp::Reverse(*position)));
        removals.into_iter().map(|(_, removal)| removal).collect()
    }

    /// Nothing is removed until all that stays is up, and then one step at a time across the fleet. But a quorum's
    /// replaced member is stopped at once, since its spare has the same index.
    pub fn with_removals(mut self, removals: &[Removal]) -> Self {
        let steps = self.steps.len();
        let is_quorum = |id: &String| self.steps.iter().any(|run_step| run_step.is_quorum && run_step.id == *id);
        let stops_at_once =
            removals.iter().any(|removal| removal.only_stops && !removal.keeps && is_quorum(&removal.id));
        for (number, removal) in removals.iter().enumerate() {
            let nothing = Arc::new(Rendered::default());
            let target = |node| Target::new(node, Some(nothing.clone()));
            let starts_at_once = removal.only_stops && stops_at_once;
            let mut waits_for = if starts_at_once { Vec::new() } else { Vec::from_iter(0..steps) };
            waits_for.extend(number.checked_sub(1).map(|before| steps + before));
            self.push(RunStep {
                title: format!("{} {}", if removal.only_stops { "stop" } else { "remove" }, removal.name),
                only_stops: removal.only_stops,
                id: removal.id.clone(),
                is_removal: true,
                waits_for,
                targets: removal.nodes.iter().map(target).collect(),
                ..RunStep::default()
            });
        }
        self
    }

    /// Adds what the run's record asks for beside the plan and the removals.
    pub(crate) fn for_run(mut self, record: &RunRecord, stack: Option<&Stack>) -> Self {
        let is_job = RunPolicy::of(&record.subject).applies == Applies::OneOffSteps;
        for run_step in self.steps.iter_mut().filter(|run_step| !run_step.is_removal) {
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
                service_action: Some(step.action),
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

    /// Refuses a path or a unit that has two owners on a node.
    pub(crate) fn check_claims(&self, world: &World) -> Result<(), String> {
        self.lanes.keys().try_for_each(|node| self.check_claims_on(node, world))
    }

    fn check_claims_on(&self, node: &NodeName, world: &World) -> Result<(), String> {
        let Some(name) = &self.stack else { return Ok(()) };
        let mut register = Register::default();
        for (stack, other) in world.stacks.iter().filter(|(other, _)| *other != name) {
            let placed = other.placements.on(node).map(|placement| (&placement.name, &placement.claims));
            let intended = other.intents.get(node).into_iter().flatten().map(|(step, claims)| (step, claims));
            placed.chain(intended).for_each(|(step, claims)| register.grant(Owner { stack, step }, claims));
        }
        let mut certain = self.lanes.get(node).into_iter().flatten().filter(|id| !self.target(**id).provisional);
        certain.try_for_each(|id| {
            register.apply(Owner { stack: name, step: &self.steps[id.step].title }, &self.target(*id).claims, node)
        })
    }

    /// Takes in a rendered task's claims. Those that waited for outputs are checked now.
    pub(crate) fn settle_claims(&mut self, id: TaskId, work: Option<&Assignment>, world: &World) -> Result<(), String> {
        let run_step = &mut self.steps[id.step];
        let target = &mut run_step.targets[id.target];
        let claims = work.map_or(&[][..], |work| &work.claims);
        let applies =
            work.is_some_and(|work| matches!(work.job.work, Work::Apply(_) | Work::Command(_) | Work::Services(_)));
        target.absent = !run_step.is_removal && !applies;
        if !target.provisional && target.claims == claims {
            return Ok(());
        }
        target.claims = claims.into();
        target.provisional = false;
        self.check_claims_on(&self.target(id).node, world)
    }

    /// By node and step, what is going to be claimed.
    pub(crate) fn intents(&self) -> BTreeMap<NodeName, Vec<(String, Vec<Claim>)>> {
        let intent = |id: &TaskId| {
            Some(self.target(*id))
                .filter(|target| !target.provisional && !target.claims.is_empty())
                .map(|target| (self.steps[id.step].title.clone(), target.claims.clone()))
        };
        self.lanes.iter().map(|(node, lane)| (node.clone(), lane.iter().filter_map(intent).collect())).collect()
    }

    /// Hands a step's results to the templates: for each of its nodes, its outputs if the task succeeded.
    pub fn learn<'a>(&mut self, step: usize, results: impl Iterator<Item = Option<&'a Outputs>>) {
        let run_step = &self.steps[step];
        if !run_step.is_removal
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

    /// Whether the task's own turn would take the step off the node, as its condition is false there.
    pub fn removes_in_turn(&self, id: TaskId, rendered: &Rendered) -> bool {
        let run_step = &self.steps[id.step];
        rendered.work.is_none()
            && self.target(id).recurrence != Recurrence::OneOff
            && !run_step.is_removal
            && self.later(id).all(|later| self.steps[later.step].id != run_step.id)
    }

    /// Makes a task's job. `placement` is what the node has of the step. Gives `None` if there is nothing to do.
    pub fn work(
        &self,
        id: TaskId,
        rendered: &Rendered,
        placement: Option<&Placement>,
    ) -> Result<Option<Assignment>, String> {
        let run_step = &self.steps[id.step];
        if rendered.incomplete {
            return Err("the step reads a step that it did not wait for".into());
        }
        let recurrence = self.target(id).recurrence;
        // What the node has under a one-off step's name is from an earlier revision, and has a removal of its own.
        let placement = placement.filter(|_| recurrence != Recurrence::OneOff);
        let job = match (rendered.work.clone(), placement) {
            (None, None) => return Ok(None),
            (None, Some(_)) if !run_step.is_removal && !self.removes_in_turn(id, rendered) => return Ok(None),
            (None, Some(placement))
                if !run_step.is_removal && placement.state.is_kept() && placement.state.is_stopped() =>
            {
                return Ok(None);
            }
            (None, Some(placement)) if run_step.only_stops || (!run_step.is_removal && placement.state.is_kept()) => {
                Job { work: Work::Retire, timeout: placement.timeout, ..Job::default() }
            }
            (None, Some(placement)) => Job {
                work: Work::Remove(placement.shell.clone()),
                timeout: placement.timeout,
                undo: placement.undo.clone(),
                drain: placement.drain.clone(),
                ..Job::default()
            },
            (Some(Work::Services(_)), None) => return Ok(None),
            (Some(work @ Work::Services(_)), Some(placement)) => {
                Job { work, timeout: placement.timeout, drain: placement.drain.clone(), ..Job::default() }
            }
            (Some(work), _) => Job {
                work,
                recurrence,
                disclosure: rendered.disclosure.clone(),
                prerequisites: rendered.prerequisites.clone(),
                timeout: rendered.timeout,
                settle: rendered.settle,
                confirm: rendered.confirm,
                reboot: rendered.reboot,
                undo: rendered.undo.clone(),
                drain: rendered.drain.clone(),
                ..Job::default()
            },
        };
        let claims = job.work.claims();
        let handed_over = match placement {
            Some(placement) if !matches!(job.work, Work::Retire | Work::Services(_)) => {
                self.handed_over(id, &placement.claims, &claims)
            }
            _ => Vec::new(),
        };
        let job = Job {
            stack: self.stack.as_ref().map(ToString::to_string).unwrap_or_default(),
            step: self.steps[id.step].id.clone(),
            incarnation: self.incarnation.clone(),
            handovers: handed_over
                .iter()
                .map(|(to, claim)| Handover { to: self.steps[*to].id.clone(), what: claim.into() })
                .collect(),
            other_units: self.other_units(id, &job, &claims),
            ..job
        };
        Ok(Some(Assignment {
            job,
            work_digest: rendered.work_digest.clone(),
            retries: rendered.retries,
            removal_guard: rendered.removal_guard,
            traffic: rendered.traffic.clone(),
            claims,
            handed_over,
            secrets: SecretSet::new(rendered.secrets.iter().cloned()),
            reads_secret_results: rendered.reads_secret_results,
        }))
    }

    /// What a node needs to keep a package from starting another step's service, and to see through an alias.
    fn other_units(&self, id: TaskId, job: &Job, claims: &[Claim]) -> Vec<DeclaredUnit> {
        let starts_others = job.work.step().is_some_and(Step::may_start_other_units);
        if !starts_others && !claims.iter().any(|claim| matches!(claim, Claim::InstalledUnit { .. })) {
            return Vec::new();
        }
        let mut units = Vec::new();
        for other in self.lanes.get(&self.target(id).node).into_iter().flatten().filter(|other| **other != id) {
            for claim in &self.target(*other).claims {
                let (unit, stopped) = match claim {
                    Claim::InstalledUnit { name, stopped } => (name.clone(), *stopped),
                    Claim::OwnUnit(name) if starts_others => (name.clone(), false),
                    _ => continue,
                };
                let step = self.steps[other.step].id.clone();
                units.push(DeclaredUnit { step, unit, stopped, is_later: other.step > id.step });
            }
        }
        units
    }

    /// The tasks that follow one on its node.
    fn later(&self, id: TaskId) -> impl Iterator<Item = TaskId> {
        self.lanes.get(&self.target(id).node).into_iter().flatten().copied().filter(move |later| later.step > id.step)
    }

    /// What a step had, no longer has, and a later step on the node will. Removing that in between would be an outage.
    fn handed_over(&self, id: TaskId, had: &[Claim], has: &[Claim]) -> Vec<(usize, Claim)> {
        let mut leaving: HashMap<_, _> = had.iter().map(|claim| (claim.place(), claim)).collect();
        for claim in has {
            leaving.remove(&claim.place());
        }
        if leaving.is_empty() {
            return Vec::new();
        }
        let claimed =
            self.later(id).flat_map(|later| self.target(later).claims.iter().map(move |claim| (later.step, claim)));
        claimed.filter_map(|(step, claim)| Some((step, leaving.remove(&claim.place())?.clone()))).collect()
    }
}

/// The values of those outputs that are declared secret.
pub fn secret_values<'a>(declared: &'a [OutputPlan], outputs: &'a Outputs) -> impl Iterator<Item = Secret> + 'a {
    let values = declared.iter().filter(|output| output.secret).filter_map(|output| outputs.get(&output.name));
    values.cloned().map(Secret::Text)
}
