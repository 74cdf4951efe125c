//! Starts runs. [`super::finish`] ends them.
//!
//! Each command first makes its run without changing anything, so that a refusal leaves no trace. Only then does the
//! stack's record change. `deploy` has to register its revision first, and puts the record back if the run is refused.

use std::time::Duration;

use stoker_model::names::StackName;
use stoker_plan::Plan;

use super::arrange::arrange;
use super::pacing::RunProposal;
use super::preview::Preview;
use super::records::{Cause, Membership, NO_REVISION, Record, Revision, RunInputs, RunRecord, Subject, Verdict};
use super::run::Run;
use super::stack::Stack;
use super::{Refusal, RunRequest, Scheduler, access_scope};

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
pub(super) enum Start {
    /// The run is refused unless its rehearsal has succeeded.
    AfterRehearsal,
    /// The run follows another in the same commit, so that it is not lost. It fails if its rehearsal does.
    BeforeRehearsal,
}

impl Scheduler {
    pub fn deploy(
        &mut self,
        request: RunRequest,
        name: StackName,
        revision: &Revision,
        digest: &str,
        plan: Plan,
        roll_back: bool,
    ) -> Result<(), Refusal> {
        request.access.may_deploy(&plan)?;
        self.may_read_feeds(&request.access, &plan)?;
        self.take_turn(&request, &name, |scheduler| {
            scheduler.launch_revision(request.clone(), name.clone(), revision, digest, plan.clone(), roll_back)
        })
    }

    fn launch_revision(
        &mut self,
        request: RunRequest,
        name: StackName,
        revision: &Revision,
        digest: &str,
        plan: Plan,
        roll_back: bool,
    ) -> Result<(), Refusal> {
        let record_before = self.world.stacks.get(&name).map(|stack| stack.record.clone());
        let stack =
            self.world.stacks.entry(name.clone()).or_insert_with(|| Stack::new(name.clone(), request.id.clone()));
        let ids = stack.name_steps(&plan);
        let registered = stack.register_revision(digest.into(), &plan, &ids);
        // A stack that is new, or has been destroyed, begins a new incarnation.
        if stack.record.current == NO_REVISION {
            stack.record.incarnation = request.id.clone();
        }

        let cause = Cause::Deploy { roll_back };
        let goal = Goal { revision: registered.number, plan, ids, cause, origin: Origin::Operator };
        if let Err(refusal) = self.launch(request, &name, goal) {
            match (record_before, self.world.stacks.get_mut(&name)) {
                (Some(record), Some(stack)) => stack.record = record,
                _ => drop(self.world.stacks.remove(&name)),
            }
            return Err(refusal);
        }
        if registered.is_new {
            self.world.store(Record::Revision { stack: name, number: registered.number, revision: revision.clone() });
        }
        Ok(())
    }

    /// A deployment of an earlier revision, whose plan this is.
    pub fn rollback(
        &mut self,
        request: RunRequest,
        name: &StackName,
        revision: u32,
        plan: Plan,
    ) -> Result<(), Refusal> {
        request.access.may_return_to(self.stack(name)?, revision)?;
        self.may_read_feeds(&request.access, &plan)?;
        self.take_turn(&request, name, |scheduler| {
            let stack = scheduler.stack(name)?;
            stack.keeps(revision)?;
            let ids = stack.ids_of(revision, &plan);
            let goal = Goal { revision, plan: plan.clone(), ids, cause: Cause::Rollback, origin: Origin::Operator };
            scheduler.launch(request.clone(), name, goal)
        })
    }

    pub fn destroy(&mut self, request: RunRequest, name: &StackName) -> Result<(), Refusal> {
        self.take_turn(&request, name, |scheduler| {
            let goal = Goal {
                revision: NO_REVISION,
                plan: Plan::empty(),
                ids: Vec::new(),
                cause: Cause::Destroy,
                origin: Origin::Operator,
            };
            scheduler.launch(RunRequest { allow_removal: true, ..request.clone() }, name, goal)
        })
    }

    pub fn exec(&mut self, request: RunRequest, subject: Subject, plan: Plan) -> Result<(), Refusal> {
        if self.runs.contains_key(&request.id) {
            return Ok(());
        }
        request.access.may_deploy(&plan)?;
        let ids = plan.steps.iter().map(|step| step.name.to_string()).collect();
        let scope = access_scope::scope(&plan).unwrap_or_default();
        let record = RunRecord { scope, ..self.run_record(&request, subject, &plan, ids) };
        let run = Run::accept(record, plan, None, &self.world, &request.rehearsals)
            .map_err(|_| Refusal::Invalid("no enrolled node is selected; `controller nodes` lists them".into()))?;
        self.start(run);
        Ok(())
    }

    /// Lays out what [`Self::deploy`] would run, and changes nothing.
    pub fn preview(&self, request: RunRequest, name: StackName, plan: Plan) -> Result<Preview, Refusal> {
        request.access.may_deploy(&plan)?;
        self.may_read_feeds(&request.access, &plan)?;
        self.may_change(&request.access, &name)?;
        let fresh = Stack::new(name.clone(), request.id.clone());
        let stack = self.world.stacks.get(&name).filter(|stack| !stack.is_gone()).unwrap_or(&fresh);
        let subject = Subject::Stack { name, revision: NO_REVISION, cause: Cause::Deploy { roll_back: false } };
        let mut record = self.run_record(&request, subject, &plan, stack.name_steps(&plan));
        record.inputs = self.world.operators_inputs(&request, &plan, stack)?;
        let arranged = arrange(&mut record, &plan, Some(stack), &self.world, &request.rehearsals)?;
        Ok(Preview::new(record.id, plan, arranged, stack.placements.clone(), request.allow_removal))
    }

    /// A stack has one run at a time. An automatic run gives way to an operator's, but only once `launch` has found
    /// nothing else to refuse. So only a command that will be carried out stops any healing. While the automatic run
    /// finishes its tasks, the answer is [`Refusal::Soon`], and the server asks again.
    fn take_turn(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        launch: impl Fn(&mut Self) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.may_change(&request.access, name)?;
        let Some(run) = self.run_of(name) else { return launch(self) };
        let id = run.record().id.clone();
        if id == request.id {
            return Ok(());
        }
        if !run.policy.is_automatic() {
            let operator = &run.record().operator;
            let advice =
                format!("follow it with `controller status {name} --wait`, or stop it with `controller cancel {name}`");
            return Err(Refusal::NotNow(format!("{name} already has a run, {id}, which {operator} started; {advice}")));
        }
        let soon = match launch(self) {
            Err(soon @ Refusal::Soon(_)) => soon,
            other => return other,
        };
        if let (Some(stack), Some(run)) = (self.world.stacks.get_mut(name), self.runs.get_mut(&id)) {
            stack.pacing.yields_until = self.world.now.steady + RIGHT_OF_WAY;
            run.halt(Verdict::Failed, format!("it gave way to {}", request.operator), &mut self.world);
        }
        self.proceed(&id);
        if self.runs.contains_key(&id) { Err(soon) } else { launch(self) }
    }

    pub(super) fn run_of(&self, stack: &StackName) -> Option<&Run> {
        self.runs.get(&self.world.stacks.get(stack)?.record.last_run)
    }

    fn launch(&mut self, request: RunRequest, name: &StackName, goal: Goal) -> Result<(), Refusal> {
        let revision = goal.revision;
        let starts_afresh = self.is_gone_and_idle(self.stack(name)?);
        let run = self.make_run(&request, name, goal)?;
        if let Some(other) = self.run_of(name) {
            return Err(Refusal::Soon(format!("the automatic run {} is finishing its tasks", other.record().id)));
        }

        // Nothing can refuse the run from here on.
        let now = self.world.now;
        let mut dropped_revisions = Vec::new();
        self.world.update_stack(Some(name), |stack| {
            if starts_afresh {
                stack.record.outputs = None;
            }
            dropped_revisions = stack.accept_run(&run, revision, now);
        });
        for number in dropped_revisions {
            self.world.store(Record::RevisionDropped { stack: name.clone(), number });
        }
        self.world.drop_unused_documents();
        if let Some((member, spare)) = &run.record().inputs.replacement {
            let about = [("stack", &**name), ("node", member), ("spare", spare)];
            self.world.emit("member.replaced", &about, format!("{name}: {}", run.record().what));
        }
        self.emit_run_event("run.started", run.record());
        self.start(run);
        Ok(())
    }

    /// Changes nothing.
    fn make_run(&self, request: &RunRequest, name: &StackName, goal: Goal) -> Result<Run, Refusal> {
        let Goal { revision, plan, ids, cause, origin } = goal;
        let stack = self.stack(name)?;
        let subject = Subject::Stack { name: name.clone(), revision, cause };
        let mut record = self.run_record(request, subject, &plan, ids);
        // A plan without groups, as that of `destroy`, has no scope of its own.
        let inherited_scope = if self.is_gone_and_idle(stack) { &request.access.0 } else { &stack.record.scope };
        record.scope = access_scope::scope(&plan).unwrap_or_else(|| inherited_scope.clone());
        match origin {
            Origin::Operator => record.inputs = self.world.operators_inputs(request, &plan, stack)?,
            Origin::Proposal { membership, inputs, start } => {
                record.membership = Some(membership);
                record.inputs = RunInputs { feeds: self.world.pin_feeds(&plan, &inputs.feeds)?, ..*inputs };
                if start == Start::BeforeRehearsal {
                    return Ok(Run::unrehearsed(record, plan, &self.world));
                }
            }
        }
        Run::accept(record, plan, Some(stack), &self.world, &request.rehearsals)
    }

    fn run_record(&self, request: &RunRequest, subject: Subject, plan: &Plan, ids: Vec<String>) -> RunRecord {
        RunRecord {
            id: request.id.clone(),
            sequence: self.last_sequence + 1,
            subject,
            operator: request.operator.clone(),
            started_at: self.world.now.wall,
            timeout: request.timeout,
            spent: Duration::ZERO,
            skip_offline: request.skip_offline,
            allow_removal: request.allow_removal,
            what: request.what.clone(),
            steps: plan.steps.iter().map(|step| step.name.to_string()).collect(),
            ids,
            removals: Vec::new(),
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

    fn start(&mut self, mut run: Run) {
        let id = run.record().id.clone();
        self.last_sequence = run.record().sequence;
        run.begin(&mut self.world);
        if run.record().membership.is_some() {
            run.form_groups(&mut self.world);
        }
        self.runs.insert(id.clone(), run);
        self.proceed(&id);
    }

    /// Runs a revision that the stack has had, on the controller's own account.
    pub(super) fn launch_again(
        &mut self,
        request: RunRequest,
        name: &StackName,
        revision: u32,
        proposal: RunProposal,
        start: Start,
    ) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        let plan =
            stack.plan(revision).ok_or_else(|| Refusal::Invalid(format!("revision {revision} no longer compiles")))?;
        let ids = stack.ids_of(revision, &plan);
        let RunProposal { cause, membership, inputs, .. } = proposal;
        let origin = Origin::Proposal { membership, inputs: Box::new(inputs), start };
        self.launch(request, name, Goal { revision, plan, ids, cause, origin })
    }

    pub(super) fn emit_run_event(&mut self, kind: &'static str, record: &RunRecord) {
        let Subject::Stack { name, cause, .. } = &record.subject else { return };
        let (state, detail) = match record.verdict.zip(record.ended_at) {
            Some((verdict, _)) => (verdict.to_string(), &record.message),
            None => ("running".into(), &record.what),
        };
        let id = record.id.to_string();
        let message = format!("{name}: {cause} {id}, {state}{}{detail}", if detail.is_empty() { "" } else { ": " });
        let about = [("stack", &**name), ("run", &id), ("cause", &cause.to_string()), ("state", &state)];
        self.world.emit(kind, &about, message);
    }
}
