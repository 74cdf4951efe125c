//! Starts runs. [`super::finish`] ends them.
//!
//! Each command first makes its run without changing anything, so that a refusal leaves no trace. Only then does the
//! stack's record change. `deploy` has to register its revision first, and puts the record back if the run is refused.

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::names::{RunId, StackName, some_of};
use stoker_plan::{Plan, RenderRequest, SecretValues, stand_in};

use super::Runs;
use crate::effects::{Owner, Refusal};
use crate::planning::arrange::arrange;
use crate::planning::preview::Preview;
use crate::policy::{Applies, RunPolicy};
use crate::records::{
    Cause, CommandLine, EventKind, Membership, NO_REVISION, Record, RunInputs, RunRecord, Subject, Verdict,
};
use crate::rehearsals::Rehearsals;
use crate::request::{Deployment, RunGoal, RunRequest};
use crate::run::Run;
use crate::stack::{RunProposal, Stack};
use crate::{Now, World, access_scope, membership, reservation, sharing};

/// How long an automatic run keeps out of the way of an operator who has had to wait for one.
const RIGHT_OF_WAY: Duration = Duration::from_secs(10);

/// What a stack's run is to reach.
struct Goal {
    revision: u32,
    plan: Plan,
    /// What the nodes call each of the plan's steps.
    ids: Vec<String>,
    cause: Cause,
    origin: Origin,
}

enum Origin {
    /// The run picks its members anew, and reads the latest feeds.
    Operator,
    /// The controller has chosen the members and the inputs already.
    Proposal { membership: Membership, inputs: Box<RunInputs>, start: Start },
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    /// The run is refused unless its rehearsal has succeeded.
    AfterRehearsal,
    /// The run follows another in the same commit, so that it is not lost. It fails if its rehearsal does.
    BeforeRehearsal,
}

impl Runs {
    pub fn start_for_operator(&mut self, request: RunRequest, goal: RunGoal, world: &mut World) -> Result<(), Refusal> {
        match goal {
            RunGoal::Deploy(deployment) => {
                self.deploy(&request, &deployment, Cause::Deploy { roll_back: deployment.roll_back }, world)
            }
            RunGoal::Job(job) => self.deploy(&request, &job, Cause::Job, world),
            RunGoal::Promote { stack, revision, plan } => self.promote(request, &stack, revision, &plan, world),
            RunGoal::Restart { stack, steps } => self.restart(&request, &stack, &steps, world),
            RunGoal::Rollback { stack, revision, plan } => self.rollback(&request, &stack, revision, &plan, world),
            RunGoal::Destroy(stack) => self.destroy(&RunRequest { allow_removal: true, ..request }, &stack, world),
            RunGoal::Exec(command) => self.exec(&request, command, world),
        }
    }

    fn deploy(
        &mut self,
        request: &RunRequest,
        deployment: &Deployment,
        cause: Cause,
        world: &mut World,
    ) -> Result<(), Refusal> {
        request.access.may_deploy(&deployment.plan)?;
        request.access.may_read_feeds(&deployment.plan, &world.feeds)?;
        sharing::may_read(&deployment.stack, &deployment.plan, &request.access, world)?;
        self.take_turn(request, &deployment.stack, world, |runs, world| {
            runs.launch_revision(request, deployment, cause.clone(), world)
        })
    }

    fn launch_revision(
        &mut self,
        request: &RunRequest,
        deployment: &Deployment,
        cause: Cause,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let Deployment { stack: name, revision, digest, plan, .. } = deployment;
        if cause == Cause::Job && world.stacks.get(name).is_some_and(|stack| !stack.is_gone()) {
            return Err(Refusal::Invalid(format!(
                "{name} is a deployed stack; give the job another `name`, or pass --name"
            )));
        }
        let record_before = world.stacks.get(name).map(|stack| stack.record.clone());
        let stack = world.stacks.entry(name.clone()).or_insert_with(|| Stack::new(name.clone(), request.id.clone()));
        let ids = stack.name_steps(plan);
        let registered = stack.register_revision(digest.clone(), plan, &ids);
        // A stack that is new, or has been destroyed, begins a new incarnation.
        if stack.record.current == NO_REVISION {
            stack.record.incarnation = request.id.clone();
            stack.record.once_per = Default::default();
        }
        let goal = Goal { revision: registered.number, plan: plan.clone(), ids, cause, origin: Origin::Operator };
        let launched =
            refuse_lost_secrets(deployment, &goal.cause, world).and_then(|()| self.launch(request, name, goal, world));
        if let Err(refusal) = launched {
            if let Some((record, stack)) = record_before.zip(world.stacks.get_mut(name)) {
                stack.record = record;
            } else {
                world.stacks.remove(name);
            }
            return Err(refusal);
        }
        if registered.is_new {
            let revision = Some(revision.clone());
            world.effects.store(Record::Revision { stack: name.clone(), number: registered.number, revision });
        }
        Ok(())
    }

    fn rollback(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        revision: u32,
        plan: &Plan,
        world: &mut World,
    ) -> Result<(), Refusal> {
        request.access.may_return_to(world.stack(name)?, revision)?;
        request.access.may_read_feeds(plan, &world.feeds)?;
        sharing::refuse_cycle(name, plan, world)?;
        self.take_turn(request, name, world, |runs, world| {
            let stack = world.stack(name)?;
            stack.keeps(revision)?;
            let ids = stack.ids_of(revision, plan);
            let goal = Goal { revision, plan: plan.clone(), ids, cause: Cause::Rollback, origin: Origin::Operator };
            runs.launch(request, name, goal, world)
        })
    }

    /// Goes on with what the run that awaits promotion was asked to do.
    fn promote(
        &mut self,
        mut request: RunRequest,
        name: &StackName,
        revision: u32,
        plan: &Plan,
        world: &mut World,
    ) -> Result<(), Refusal> {
        if self.active.contains_key(&request.id) {
            return Ok(());
        }
        let stack = world.stack(name)?;
        let earlier = &stack.candidate(Some(revision))?.run;
        request.access.may_deploy(plan)?;
        request.access.may_read_feeds(plan, &world.feeds)?;
        let ids = stack.ids_of(revision, plan);
        let reruns = plan.steps.iter().zip(&ids).filter(|(_, id)| earlier.inputs.rerun.contains(*id));
        request.rerun = reruns.map(|(step, _)| step.name.to_string()).collect();
        request.remove =
            earlier.inputs.dismissed.iter().filter(|node| stack.is_member(node)).map(ToString::to_string).collect();
        request.allow_removal |= earlier.allow_removal;
        request.skip_offline |= earlier.skip_offline;
        request.what.clone_from(&earlier.what);
        let cause = Cause::Promote { roll_back: RunPolicy::of(&earlier.subject).rolls_back_on_failure };
        self.take_turn(&request, name, world, |runs, world| {
            let goal =
                Goal { revision, plan: plan.clone(), ids: ids.clone(), cause: cause.clone(), origin: Origin::Operator };
            runs.launch(&request, name, goal, world)
        })
    }

    fn destroy(&mut self, request: &RunRequest, name: &StackName, world: &mut World) -> Result<(), Refusal> {
        self.take_turn(request, name, world, |runs, world| {
            sharing::may_destroy(name, world)?;
            let goal = Goal {
                revision: NO_REVISION,
                plan: Plan::empty(),
                ids: Vec::new(),
                cause: Cause::Destroy,
                origin: Origin::Operator,
            };
            runs.launch(request, name, goal, world)
        })
    }

    fn exec(&mut self, request: &RunRequest, command: CommandLine, world: &mut World) -> Result<(), Refusal> {
        if self.active.contains_key(&request.id) {
            return Ok(());
        }
        let plan = command.plan();
        request.access.may_deploy(&plan)?;
        let ids = plan.steps.iter().map(|step| step.name.to_string()).collect();
        let scope = access_scope::scope(&plan).unwrap_or_default();
        let named = request.limit.resolve(&request.access, &world.fleet)?;
        let membership = named.map(|nodes| {
            let mut nodes = Vec::from_iter(nodes);
            nodes.sort_by(|one, other| one.natural().cmp(&other.natural()));
            Membership::from([(plan.groups[0].name.clone(), nodes.into_iter().zip(0..).collect())])
        });
        let record = RunRecord {
            scope,
            membership,
            ..self.run_record(request, Subject::Command(command), &plan, ids, world.now)
        };
        let run = Run::accept(record, plan, None, world, &request.rehearsals)
            .map_err(|_| Refusal::Invalid("no enrolled node is selected; `controller nodes` lists them".into()))?;
        self.start(run, world);
        Ok(())
    }

    /// Lays out what a deployment would run, and changes nothing.
    pub fn preview(
        &self,
        request: &RunRequest,
        name: StackName,
        plan: Plan,
        world: &World,
    ) -> Result<Preview, Refusal> {
        request.access.may_deploy(&plan)?;
        request.access.may_read_feeds(&plan, &world.feeds)?;
        self.may_change(&request.access, &name, world)?;
        sharing::may_read(&name, &plan, &request.access, world)?;
        let fresh = Stack::new(name.clone(), request.id.clone());
        let stack = world.stacks.get(&name).filter(|stack| !stack.is_gone()).unwrap_or(&fresh);
        let subject = Subject::Stack { name, revision: NO_REVISION, cause: Cause::Deploy { roll_back: false } };
        let mut record = self.run_record(request, subject, &plan, stack.name_steps(&plan), world.now);
        record.inputs = request.inputs(&plan, &record.ids, stack, world)?;
        if plan.secret_values() == SecretValues::StandIns {
            let shared = record.inputs.shared.values_mut().flat_map(|outputs| outputs.values_mut());
            for output in shared.filter(|output| output.secret || output.from_scripts) {
                output.value = stand_in(&output.value);
            }
        }
        let arranged = arrange(&mut record, &plan, Some(stack), world, &request.rehearsals)?;
        Ok(Preview::new(&record, plan, arranged, stack, &world.fleet))
    }

    /// A stack has one run at a time. An automatic run gives way to an operator's, but only once `launch` has found
    /// nothing else to refuse. So only a command that will be carried out stops any healing. While the automatic run
    /// finishes its tasks, the answer is [`Refusal::Soon`], and the server asks again.
    pub(super) fn take_turn(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        world: &mut World,
        launch: impl Fn(&mut Self, &mut World) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.may_change(&request.access, name, world)?;
        // The same request has arrived again, and its run has already started.
        if self.active.contains_key(&request.id) {
            return Ok(());
        }
        self.refuse_beside_operators_run(name, world)?;
        // While an automatic run is active, `launch` only checks the command. `Soon` says that every other check has passed.
        match launch(self, world) {
            Err(Refusal::Soon(_)) => self.make_way(name, &request.operator, world)?,
            other => return other,
        }
        launch(self, world)
    }

    pub(super) fn refuse_beside_operators_run(&self, name: &StackName, world: &World) -> Result<(), Refusal> {
        let run = world.stacks.get(name).and_then(|stack| self.of_stack(stack));
        let Some(RunRecord { id, operator, .. }) = run.filter(|run| !run.policy.is_automatic()).map(Run::record) else {
            return Ok(());
        };
        let advice =
            format!("follow it with `controller status {name} --wait`, or stop it with `controller cancel {name}`");
        Err(Refusal::NotNow(format!("{name} already has a run, {id}, which {operator} started; {advice}")))
    }

    /// Stops the stack's automatic run, if it has one. One with no running task ends at once.
    pub(super) fn make_way(&mut self, name: &StackName, operator: &str, world: &mut World) -> Result<(), Refusal> {
        if let Some(stack) = world.stacks.get_mut(name)
            && self.of_stack(stack).is_some()
        {
            stack.pacing.yields_until = world.now.steady + RIGHT_OF_WAY;
            let id = stack.record.last_run.clone();
            self.with(&id, world, |run, world| run.halt(Verdict::Failed, format!("it gave way to {operator}"), world));
        }
        self.await_automatic_run(name, world)
    }

    fn await_automatic_run(&self, name: &StackName, world: &World) -> Result<(), Refusal> {
        match world.stacks.get(name).and_then(|stack| self.of_stack(stack)) {
            Some(run) => Err(Refusal::Soon(format!("the automatic run {} is finishing its tasks", run.record().id))),
            None => Ok(()),
        }
    }

    /// Starts an automatic run of the stack's current revision, and gives its id. If it lacks a rehearsal, that is asked
    /// for, and the run starts when the reply comes.
    pub fn start_proposed(
        &mut self,
        name: &StackName,
        proposal: RunProposal,
        start: Start,
        rehearsals: Rehearsals,
        world: &mut World,
    ) -> Option<RunId> {
        let stack = world.stacks.get(name)?;
        let newcomers = membership::difference(&proposal.membership, stack.members.current());
        let newcomers: BTreeSet<_> = newcomers.map(|(_, node)| node.clone()).collect();
        let request =
            RunRequest { rehearsals, ..RunRequest::after(&stack.record.last_run, proposal.what.clone(), world) };
        let refusal = match self.launch_again(&request, name, stack.record.current, proposal.clone(), start, world) {
            Ok(()) => {
                world.stacks.get_mut(name)?.pacing.note_start();
                return Some(request.id);
            }
            // The members have changed meanwhile, so the next review starts from the fleet as it is then.
            Err(Refusal::Unrehearsed(_)) if request.rehearsals.latest().is_some() => return None,
            Err(Refusal::Unrehearsed(context)) => {
                let ticket =
                    world.request_render(Owner::Stack(name.clone()), RenderRequest::rehearsal(context.clone()));
                world.stacks.get_mut(name)?.pacing.rehearsing = Some((ticket, context, proposal));
                return None;
            }
            Err(refusal) => refusal,
        };
        let message = format!("no run can start for this: {}; {refusal}", proposal.what);
        if world.stacks.get_mut(name)?.pacing.note_refusal(proposal.what, newcomers, &message, world.now) {
            world.emit(EventKind::RunRefused, &[("stack", name)], format!("{name}: {message}"));
        }
        None
    }

    /// Runs a revision that the stack has had, on the controller's own account.
    pub(super) fn launch_again(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        revision: u32,
        proposal: RunProposal,
        start: Start,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let stack = world.stack(name)?;
        let plan =
            stack.plan(revision).ok_or_else(|| Refusal::Invalid(format!("revision {revision} no longer compiles")))?;
        let ids = stack.ids_of(revision, &plan);
        let RunProposal { cause, membership, inputs, .. } = proposal;
        let origin = Origin::Proposal { membership, inputs: Box::new(inputs), start };
        self.launch(request, name, Goal { revision, plan, ids, cause, origin }, world)
    }

    fn launch(&mut self, request: &RunRequest, name: &StackName, goal: Goal, world: &mut World) -> Result<(), Refusal> {
        let run = self.make_run(request, world.stack(name)?, goal, world)?;
        self.accept(run, name, world)
    }

    /// Makes it the stack's run, and starts it.
    pub(super) fn accept(&mut self, run: Run, name: &StackName, world: &mut World) -> Result<(), Refusal> {
        self.await_automatic_run(name, world)?;
        let starts_afresh = self.is_gone_and_idle(world.stack(name)?);

        // Nothing can refuse the run from here on.
        reservation::note_machines(name, world);
        let stack = world.stack(name)?;
        if run.policy.applies == Applies::Revision
            && !run.policy.is_automatic()
            && let Some(earlier) = stack.superseded_by(run.record())
        {
            world.effects.store(Record::RunAmended(earlier));
        }
        let now = world.now;
        let mut dropped_revisions = Vec::new();
        world.update_stack(Some(name), |stack| {
            if starts_afresh {
                stack.record.outputs = None;
            }
            dropped_revisions = stack.accept_run(&run, now);
        });
        for number in dropped_revisions {
            world.effects.store(Record::Revision { stack: name.clone(), number, revision: None });
        }
        world.drop_unused_documents();
        if let Some((member, spare)) = &run.record().inputs.replacement {
            let about = [("stack", &**name), ("node", member), ("spare", spare)];
            world.emit(EventKind::MemberReplaced, &about, format!("{name}: {}", run.record().what));
        }
        emit_run_event(EventKind::RunStarted, run.record(), world);
        self.start(run, world);
        Ok(())
    }

    /// Changes nothing.
    fn make_run(&self, request: &RunRequest, stack: &Stack, goal: Goal, world: &World) -> Result<Run, Refusal> {
        let Goal { revision, plan, ids, cause, origin } = goal;
        let subject = Subject::Stack { name: stack.record.name.clone(), revision, cause };
        let mut record = self.run_record(request, subject, &plan, ids, world.now);
        if RunPolicy::of(&record.subject).applies == Applies::OneOffSteps {
            record.what = some_of(plan.steps.iter().map(|step| &*step.name));
        }
        // A plan without groups, as that of `destroy`, has no scope of its own.
        let inherited_scope = if self.is_gone_and_idle(stack) { &request.access.0 } else { &stack.record.scope };
        record.scope = access_scope::scope(&plan).unwrap_or_else(|| inherited_scope.clone());
        match origin {
            Origin::Operator => record.inputs = request.inputs(&plan, &record.ids, stack, world)?,
            Origin::Proposal { membership, inputs, start } => {
                record.membership = Some(membership);
                let feeds = world.feeds.pin(&plan, &inputs.feeds)?;
                let shared = sharing::pin(&plan, &stack.record.reconcile.shared, world)?;
                record.inputs = RunInputs { feeds, shared, ..*inputs };
                if start == Start::BeforeRehearsal {
                    return Ok(Run::unrehearsed(record, plan, world));
                }
            }
        }
        Run::accept(record, plan, Some(stack), world, &request.rehearsals)
    }

    pub(super) fn run_record(
        &self,
        request: &RunRequest,
        subject: Subject,
        plan: &Plan,
        ids: Vec<String>,
        now: Now,
    ) -> RunRecord {
        RunRecord {
            id: request.id.clone(),
            sequence: self.last_sequence + 1,
            subject,
            operator: request.operator.clone(),
            started_at: now.wall,
            timeout: request.timeout,
            spent: Duration::ZERO,
            skip_offline: request.skip_offline,
            allow_removal: request.allow_removal,
            what: request.what.clone(),
            steps: plan.steps.iter().map(|step| step.name.to_string()).collect(),
            ids,
            removals: Vec::new(),
            service_steps: Vec::new(),
            membership: None,
            members: None,
            removed: Default::default(),
            verdict: None,
            message: String::new(),
            ended_at: None,
            rolled_back_by: None,
            continued_by: None,
            inputs: RunInputs::default(),
            scope: Default::default(),
        }
    }

    fn start(&mut self, mut run: Run, world: &mut World) {
        let id = run.record().id.clone();
        self.last_sequence = run.record().sequence;
        run.begin(world);
        self.active.insert(id.clone(), run);
        self.with(&id, world, |run, world| {
            if run.record().membership.is_some() {
                run.form_groups(world);
            }
        });
    }
}

/// A run that a restore has lost may have generated the secret, and data may be encrypted with that value.
fn refuse_lost_secrets(deployment: &Deployment, cause: &Cause, world: &World) -> Result<(), Refusal> {
    let Some(param) = deployment.first_generated.first() else { return Ok(()) };
    let ahead = some_of(world.nodes_ahead(world.stack(&deployment.stack)?).map(|node| &**node));
    if ahead.is_empty() || *cause == Cause::Job {
        return Ok(());
    }
    Err(Refusal::NotNow(format!(
        "{ahead} has had a run of {} that this controller does not know, and may have a value for `{param}` already; \
         give that value, as with --secret-env, or replace it with --rotate {param}",
        deployment.stack
    )))
}

pub(super) fn emit_run_event(kind: EventKind, record: &RunRecord, world: &mut World) {
    let Subject::Stack { name, cause, .. } = &record.subject else { return };
    let (state, detail) = match record.verdict.zip(record.ended_at) {
        Some((verdict, _)) => (verdict.to_string(), &record.message),
        None => ("running".into(), &record.what),
    };
    let id = record.id.to_string();
    let message = format!("{name}: {cause} {id}, {state}{}{detail}", if detail.is_empty() { "" } else { ": " });
    let about = [("stack", &**name), ("run", &id), ("cause", &cause.to_string()), ("state", &state)];
    world.emit(kind, &about, message);
}
