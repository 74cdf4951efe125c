//! How runs start, and what follows at once when one ends: a rollback, or a quorum's next step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::arrange::arrange;
use super::guard::StepsByNode;
use super::preview::Preview;
use super::reconcile::RunProposal;
use super::records::{Cause, Membership, Record, Revision, RevisionRecord, RunInputs, RunRecord, Subject, Verdict};
use super::run::Run;
use super::stack::Stack;
use super::{AccessScope, Refusal, Rehearsals, Scheduler, World, access_scope, status, team};
use crate::digest;
use crate::names::{NodeName, RunId, StackName};
use crate::plan::Plan;

/// How long an automatic run keeps out of the way of an operator who has had to wait for one.
const RIGHT_OF_WAY: Duration = Duration::from_secs(10);

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct RunRequest {
    pub id: RunId,
    pub operator: String,
    pub access: AccessScope,
    pub timeout: Option<Duration>,
    pub skip_offline: bool,
    /// The run may do what [`super::guard`] forbids.
    pub allow_removal: bool,
    /// Members, by name or address, that leave their counted groups.
    pub remove: Vec<String>,
    /// For the history.
    pub what: String,
    pub rehearsals: Rehearsals,
}

impl RunRequest {
    pub fn new(id: RunId, operator: String) -> Self {
        Self {
            id,
            operator,
            access: AccessScope::default(),
            timeout: None,
            skip_offline: false,
            allow_removal: false,
            remove: Vec::new(),
            what: String::new(),
            rehearsals: Rehearsals::default(),
        }
    }
}

impl World {
    /// An order that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    pub(super) fn request_after(&self, before: &RunId, what: String) -> RunRequest {
        let id = digest::of(format!("{}{before}", self.salt))[..12].parse().unwrap_or_else(|_| before.clone());
        RunRequest { what, ..RunRequest::new(id, team::AUTOMATIC.into()) }
    }
}

/// What a stack's run is to reach.
struct Goal {
    revision: u32,
    plan: Plan,
    ids: Vec<String>,
    cause: Cause,
    /// For a run that the controller gives itself. An operator's picks the members anew, and reads the latest feeds.
    given: Option<(Membership, RunInputs)>,
    start: Start,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    /// The run is refused unless its rehearsal has succeeded.
    Rehearsed,
    /// The run follows another in the same commit, so that it is not lost. It fails if its rehearsal does.
    AtOnce,
}

impl Scheduler {
    pub fn deploy(
        &mut self,
        request: RunRequest,
        name: StackName,
        revision: &Revision,
        plan: Plan,
        roll_back: bool,
    ) -> Result<(), Refusal> {
        request.access.may_deploy(&plan)?;
        self.may_read_feeds(&request.access, &plan)?;
        self.take_turn(&request, &name, |scheduler| {
            scheduler.launch_revision(request.clone(), name.clone(), revision, plan.clone(), roll_back)
        })
    }

    fn launch_revision(
        &mut self,
        request: RunRequest,
        name: StackName,
        revision: &Revision,
        plan: Plan,
        roll_back: bool,
    ) -> Result<(), Refusal> {
        let known = self.world.stacks.contains_key(&name);
        let stack =
            self.world.stacks.entry(name.clone()).or_insert_with(|| Stack::new(name.clone(), request.id.clone()));
        let (ids, digest, before) = (stack.name_steps(&plan), revision.digest(), stack.record.clone());
        let renamed = plan
            .steps
            .iter()
            .zip(&ids)
            .filter(|(step, id)| *step.name != ***id)
            .map(|(step, id)| (step.name.clone(), id.clone()))
            .collect();
        let revisions = &mut stack.record.revisions;
        let latest = revisions.keys().next_back().copied().unwrap_or(0);
        let same = |number: &u32| {
            revisions.get(number).is_some_and(|known| known.digest == digest && known.renamed == renamed)
        };
        let existing = [before.current, latest].into_iter().find(same);
        let number = existing.unwrap_or(latest + 1);
        revisions.entry(number).or_insert(RevisionRecord { digest, renamed, secrets: None, scope: Default::default() });
        if before.current == 0 {
            stack.record.incarnation = request.id.clone();
        }

        let launched = self.launch(
            request,
            &name,
            Goal {
                revision: number,
                plan,
                ids,
                cause: Cause::Deploy { roll_back },
                given: None,
                start: Start::Rehearsed,
            },
        );
        match (&launched, self.world.stacks.get_mut(&name)) {
            (Ok(()), _) => self.world.effects.records.extend(existing.is_none().then(|| Record::Revision {
                stack: name,
                number,
                revision: revision.clone(),
            })),
            (Err(_), Some(stack)) if known => stack.record = before,
            (Err(_), _) => drop(self.world.stacks.remove(&name)),
        }
        launched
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
            let (ids, plan) = (stack.ids_of(revision, &plan), plan.clone());
            let goal = Goal { revision, plan, ids, cause: Cause::Rollback, given: None, start: Start::Rehearsed };
            scheduler.launch(request.clone(), name, goal)
        })
    }

    pub fn destroy(&mut self, request: RunRequest, name: &StackName) -> Result<(), Refusal> {
        self.take_turn(&request, name, |scheduler| {
            let (plan, cause) = (Plan::empty(), Cause::Destroy);
            let goal = Goal { revision: 0, plan, ids: Vec::new(), cause, given: None, start: Start::Rehearsed };
            scheduler.launch(RunRequest { allow_removal: true, ..request.clone() }, name, goal)
        })
    }

    pub fn exec(&mut self, request: RunRequest, subject: Subject, plan: Plan) -> Result<(), Refusal> {
        if !self.runs.contains_key(&request.id) {
            request.access.may_deploy(&plan)?;
            let ids = plan.steps.iter().map(|step| step.name.to_string()).collect();
            let record = RunRecord {
                scope: access_scope::scope(&plan).unwrap_or_default(),
                ..self.run_record(&request, subject, &plan, ids)
            };
            let run = Run::accept(record, plan, None, &self.world, &request.rehearsals);
            self.start(
                run.map_err(|_| {
                    Refusal::Invalid("no enrolled node is selected; `controller nodes` lists them".into())
                })?,
            );
        }
        Ok(())
    }

    /// Lays out what [`Self::deploy`] would run, and changes nothing.
    pub fn preview(&self, request: RunRequest, name: StackName, plan: Plan) -> Result<Preview, Refusal> {
        request.access.may_deploy(&plan)?;
        self.may_read_feeds(&request.access, &plan)?;
        self.may_change(&request.access, &name)?;
        let fresh = Stack::new(name.clone(), request.id.clone());
        let stack = self.world.stacks.get(&name).filter(|stack| !stack.is_gone()).unwrap_or(&fresh);
        let subject = Subject::Stack { name, revision: 0, cause: Cause::Deploy { roll_back: false } };
        let mut record = self.run_record(&request, subject, &plan, stack.name_steps(&plan));
        record.inputs = self.inputs(&request, &plan, stack)?;
        let arranged = arrange(&mut record, &plan, Some(stack), &self.world, &request.rehearsals)?;
        Ok(Preview::new(record.id, plan, arranged, stack.placements.clone(), request.allow_removal))
    }

    /// A stack has one run at a time. An automatic run gives way to an operator's, but only once `launch` has found
    /// nothing else to refuse. So a command that is refused has stopped no healing.
    fn take_turn(
        &mut self,
        request: &RunRequest,
        name: &StackName,
        launch: impl Fn(&mut Self) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.may_change(&request.access, name)?;
        let Some(run) = self.run_of(name) else { return launch(self) };
        let (id, operator) = (run.record().id.clone(), &run.record().operator);
        if id == request.id {
            return Ok(());
        }
        if !run.is_automatic() {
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

    /// That of an operator's run.
    fn inputs(&self, request: &RunRequest, plan: &Plan, stack: &Stack) -> Result<RunInputs, Refusal> {
        let member = |given: &String| {
            let counted = plan.groups.iter().filter(|rule| rule.count.is_some());
            let members = counted.flat_map(|rule| stack.record.membership.get(&rule.name)).flat_map(BTreeMap::keys);
            let address = given.parse::<std::net::IpAddr>().map(|address| address.to_string());
            let is_meant = |name: &&NodeName| {
                ***name == **given
                    || self.world.fleet.node(name).is_some_and(|node| Ok(&node.record.address) == address.as_ref())
            };
            // The same command may be given again, after it has had its effect.
            match Vec::from_iter(
                members
                    .chain(&stack.record.reconcile.dismissed)
                    .chain(&stack.record.reconcile.replaced)
                    .filter(is_meant)
                    .collect::<BTreeSet<_>>(),
            )[..]
            {
                [member] => Ok(member.clone()),
                [] => Err(format!(
                    "--remove {given}: no group with a `count` has that member; a group without one is left by `controller node label`"
                )),
                _ => Err(format!("--remove {given}: several members have that address; name one")),
            }
        };
        let dismissed = request.remove.iter().map(member).collect::<Result<_, _>>().map_err(Refusal::Invalid)?;
        let ahead = stack.record.ahead.keys().map(|node| (node.clone(), BTreeSet::new())).collect();
        Ok(RunInputs { dismissed, ahead, feeds: self.world.pin_feeds(plan, &BTreeMap::new())?, ..RunInputs::default() })
    }

    fn launch(
        &mut self,
        request: RunRequest,
        name: &StackName,
        Goal { revision, plan, ids, cause, given, start }: Goal,
    ) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        let (id, is_automatic, own_rollback) =
            (request.id.clone(), cause.is_automatic(), matches!(cause, Cause::AutomaticRollback { .. }));
        let (membership, inputs) = match given {
            Some((membership, inputs)) => {
                let feeds = self.world.pin_feeds(&plan, &inputs.feeds)?;
                (Some(membership), RunInputs { feeds, ..inputs })
            }
            None => (None, self.inputs(&request, &plan, stack)?),
        };
        let subject = Subject::Stack { name: name.clone(), revision, cause };
        let (is_fresh, is_deploy) = (self.is_free(stack), matches!(subject.cause(), Some(Cause::Deploy { .. })));
        let inherited = if is_fresh { &request.access.0 } else { &stack.record.scope };
        let scope = access_scope::scope(&plan).unwrap_or_else(|| inherited.clone());
        let record = RunRecord {
            membership,
            inputs: inputs.clone(),
            scope: scope.clone(),
            ..self.run_record(&request, subject, &plan, ids.clone())
        };
        let run = match start {
            Start::Rehearsed => Run::accept(record, plan.clone(), Some(stack), &self.world, &request.rehearsals)?,
            Start::AtOnce => Run::unrehearsed(record, plan.clone(), &self.world),
        };
        if let Some(other) = self.run_of(name) {
            return Err(Refusal::Soon(format!("the automatic run {} is finishing its tasks", other.record().id)));
        }

        let (now, mut dropped) = (self.world.now, Vec::new());
        self.world.update_stack(Some(name), |stack| {
            stack.record.reconcile.pauses.retain(|id, _| ids.contains(id));
            stack.record.ids.retain(|_, id| !ids.contains(id));
            stack.record.ids.extend(plan.steps.iter().map(|step| step.name.clone()).zip(ids));
            stack.record.steady &= is_automatic;
            stack.pacing.forget_rehearsal();
            stack.record.outputs.take_if(|_| is_fresh);
            if let Some(deployed) = stack.record.revisions.get_mut(&revision).filter(|_| is_deploy) {
                deployed.scope.clone_from(&scope);
            }
            (stack.record.reconcile.dismissed, stack.record.reconcile.feeds) = (inputs.dismissed, inputs.feeds);
            (stack.record.current, stack.record.last_run, stack.record.scope) = (revision, id, scope);
            if revision == 0 {
                stack.record.good_revisions.clear();
                stack.record.reconcile.notices.clear();
            }
            stack.plans.retain(|kept, _| stack.record.good_revisions.last() == Some(kept));
            stack.plans.insert(revision, plan);
            if own_rollback {
                // No more than one: a restored controller's rollback must stay behind the runs that it has lost.
                stack.record.generation = stack.record.generation.saturating_add(1);
            } else if !is_automatic {
                stack.record.reconcile.operator.clone_from(&request.operator);
                stack.next_generation(now);
                dropped = stack.drop_old_revisions();
            }
        });
        dropped
            .into_iter()
            .for_each(|number| self.world.store(Record::RevisionDropped { stack: name.clone(), number }));
        self.world.drop_unused_documents();
        if let Some((member, spare)) = &inputs.replacement {
            let about = [("stack", &**name), ("node", member), ("spare", spare)];
            self.world.emit("member.replaced", &about, format!("{name}: {}", run.record().what));
        }
        self.emit_run_event("run.started", run.record());
        self.start(run);
        Ok(())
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
        self.launch(
            request,
            name,
            Goal {
                revision,
                plan,
                ids,
                cause: proposal.cause,
                given: Some((proposal.membership, proposal.inputs)),
                start,
            },
        )
    }

    fn emit_run_event(&mut self, kind: &'static str, record: &RunRecord) {
        let run = status::summary(record);
        let word = |name: &str| name.trim_start_matches("CAUSE_").trim_start_matches("RUN_STATE_").to_lowercase();
        let (cause, state) = (word(run.cause().as_str_name()), word(run.state().as_str_name()));
        let detail = if record.ended_at.is_some() { &run.message } else { &run.what };
        let message =
            format!("{}: {cause} {}, {state}{}{detail}", run.stack, run.id, if detail.is_empty() { "" } else { ": " });
        self.world.emit(
            kind,
            &[("stack", &run.stack), ("run", &run.id), ("cause", &cause), ("state", &state)],
            message,
        );
    }

    /// Stores a run that has ended. What follows it starts in the same commit, so that is not lost.
    pub(super) fn finish_run(&mut self, run: Run) {
        let (missed, left_out) = (run.missed(), run.left_out());
        let started_ahead = run.started_on_nodes_ahead();
        if run.record.verdict == Some(Verdict::Succeeded)
            && let Some(stack) = run.record.subject.stack().and_then(|name| self.world.stacks.get_mut(name))
        {
            run.note_sole_members(&mut stack.record.reconcile.sole_members);
        }
        let (mut record, plan, now) = (run.record, run.plan, self.world.now);
        let Subject::Stack { name, revision, cause } = record.subject.clone() else {
            return self.world.store(Record::Run(record));
        };
        let succeeded = record.verdict == Some(Verdict::Succeeded);
        let has_caught_up = succeeded && !matches!(cause, Cause::AutomaticRollback { .. });
        self.emit_run_event("run.ended", &record);
        self.world.update_stack(Some(&name), |stack| {
            stack.intents.clear();
            if matches!(cause, Cause::CatchUp | Cause::Repair) || (cause.is_automatic() && !succeeded) {
                stack.pacing.back_off(now);
            }
            stack.record_outcome(&plan, &left_out, succeeded, cause.is_automatic());
            let stack = &mut stack.record;
            if !has_caught_up {
                let enrolled = started_ahead.keys().filter(|node| !record.removed.contains(*node));
                stack.ahead.extend(enrolled.map(|node| (node.clone(), stack.generation)));
            }
            stack.steady &= record.verdict != Some(Verdict::Cancelled);
            if succeeded {
                (stack.steady, stack.behind, stack.good_membership) = (true, missed, stack.membership.clone());
                let retraced = stack.good_revisions.iter().rposition(|good| *good == revision);
                stack.good_revisions.truncate(
                    retraced
                        .filter(|at| cause == Cause::Rollback || at + 1 == stack.good_revisions.len())
                        .unwrap_or(usize::MAX),
                );
                stack.good_revisions.extend((revision > 0).then_some(revision));
            }
        });
        self.world.update_health(&name, false);
        self.world.forget_unused_secrets();
        match record.verdict {
            Some(Verdict::Succeeded) if record.inputs.partial => self.continue_after(&mut record, &name, &plan),
            Some(Verdict::Failed | Verdict::TimedOut) if cause == (Cause::Deploy { roll_back: true }) => {
                self.roll_back(&mut record, &name, revision, started_ahead)
            }
            _ => {}
        }
        self.world.store(Record::Run(record));
    }

    fn continue_after(&mut self, record: &mut RunRecord, name: &StackName, plan: &Plan) {
        let stack = self.world.stacks.get(name).filter(|stack| {
            stack.pacing.yields_until <= self.world.now.steady
                || !record.subject.cause().is_some_and(Cause::is_automatic)
        });
        let proposal = stack.and_then(|stack| stack.propose_scaling(plan, &self.world, &mut Vec::new()));
        record.continued_by =
            proposal.and_then(|proposal| self.start_proposed(name, proposal, Start::AtOnce, Rehearsals::default()));
        if record.continued_by.is_none() {
            record.message =
                "a group with `grow` has yet to reach its size, and goes on when its nodes are online".into();
        }
    }

    fn roll_back(&mut self, record: &mut RunRecord, name: &StackName, failed: u32, ahead: StepsByNode) {
        let Some(stack) = self.world.stacks.get(name).map(|stack| &stack.record) else { return };
        let Some(good) = stack.good_revisions.last().copied().filter(|good| *good != failed) else { return };
        let request = self.world.request_after(&record.id, format!("revision {failed} failed"));
        let (id, inputs) = (
            request.id.clone(),
            RunInputs { feeds: stack.reconcile.good_feeds.clone(), ahead, ..RunInputs::default() },
        );
        let cause = Cause::AutomaticRollback { of: record.id.clone() };
        // A newcomer that has never finished a run would stop the rollback too. It joins again afterwards.
        let mut membership = stack.good_membership.clone();
        membership.values_mut().for_each(|members| members.retain(|node, _| !stack.reconcile.newcomers.contains(node)));
        let proposal = RunProposal { cause, what: request.what.clone(), membership, inputs };
        match self.launch_again(request, name, good, proposal, Start::AtOnce) {
            Ok(()) => record.rolled_back_by = Some(id),
            Err(refusal) => record.message += &format!("; it cannot be rolled back: {refusal}"),
        }
    }
}
