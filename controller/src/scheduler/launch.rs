//! How runs start, and what follows when one ends: a rollback, or later a run that nobody asked for.

use std::time::Duration;

use super::preview::Preview;
use super::records::{Cause, Record, Revision, RevisionRecord, RunRecord, Subject, Verdict};
use super::run::{self, Run};
use super::stack::Stack;
use super::{Refusal, Scheduler};
use crate::digest;
use crate::names::{RunId, StackName};
use crate::plan::Plan;

/// How long an unasked run keeps out of the way of an operator who has had to wait for one.
const RIGHT_OF_WAY: Duration = Duration::from_secs(10);

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct Order {
    pub id: RunId,
    pub operator: String,
    pub timeout: Option<Duration>,
    pub skip_offline: bool,
    /// Steps that have `undo` or `once` may be dropped.
    pub allow_removal: bool,
    /// For the history.
    pub what: String,
}

impl Order {
    pub fn new(id: RunId, operator: String) -> Self {
        Self { id, operator, timeout: None, skip_offline: false, allow_removal: false, what: String::new() }
    }

    /// One that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    fn following(before: &RunId, what: String) -> Self {
        let id = digest::of(before.to_string())[..12].parse().unwrap_or_else(|_| before.clone());
        Self { what, allow_removal: true, ..Self::new(id, "stoker".into()) }
    }
}

/// What a stack's run is to reach.
struct Target {
    revision: u32,
    plan: Plan,
    ids: Vec<String>,
    cause: Cause,
}

impl Scheduler {
    pub fn deploy(
        &mut self,
        order: Order,
        name: StackName,
        revision: Revision,
        plan: Plan,
        roll_back: bool,
    ) -> Result<(), Refusal> {
        if self.is_under_way(&order, &name)? {
            return Ok(());
        }
        let known = self.world.stacks.contains_key(&name);
        let stack = self.world.stacks.entry(name.clone()).or_insert_with(|| Stack::new(name.clone(), order.id.clone()));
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
        revisions.insert(number, RevisionRecord { digest, renamed });
        if before.current == 0 {
            stack.record.incarnation = order.id.clone();
        }

        let launched =
            self.launch(order, &name, Target { revision: number, plan, ids, cause: Cause::Deploy { roll_back } });
        match (&launched, self.world.stacks.get_mut(&name)) {
            (Ok(()), _) => self.world.effects.records.extend(existing.is_none().then_some(Record::Revision {
                stack: name,
                number,
                revision,
            })),
            (Err(_), Some(stack)) if known => stack.record = before,
            (Err(_), _) => drop(self.world.stacks.remove(&name)),
        }
        launched
    }

    /// A deployment of an earlier revision, whose plan this is.
    pub fn rollback(&mut self, order: Order, name: &StackName, revision: u32, plan: Plan) -> Result<(), Refusal> {
        if self.is_under_way(&order, name)? {
            return Ok(());
        }
        let stack = self.stack(name)?;
        stack.keeps(revision)?;
        let ids = stack.ids_of(revision, &plan);
        self.launch(order, name, Target { revision, plan, ids, cause: Cause::Rollback })
    }

    pub fn destroy(&mut self, order: Order, name: &StackName) -> Result<(), Refusal> {
        if self.is_under_way(&order, name)? {
            return Ok(());
        }
        let target = Target { revision: 0, plan: Plan::empty(), ids: Vec::new(), cause: Cause::Destroy };
        self.launch(Order { allow_removal: true, ..order }, name, target)
    }

    pub fn exec(&mut self, order: Order, subject: Subject, plan: Plan) -> Result<(), Refusal> {
        if !self.runs.contains_key(&order.id) {
            let ids = plan.steps.iter().map(|step| step.name.to_string()).collect();
            let run = Run::accept(self.run_record(order, subject, ids), plan, None, &self.world);
            self.start(
                run.map_err(|_| {
                    Refusal::Invalid("no enrolled node is selected; `controller nodes` lists them".into())
                })?,
            );
        }
        Ok(())
    }

    /// Lays out what [`Self::deploy`] would run, and changes nothing.
    pub fn preview(&self, order: Order, name: StackName, plan: Plan) -> Result<Preview, Refusal> {
        let fresh = Stack::new(name.clone(), order.id.clone());
        let stack = self.world.stacks.get(&name).filter(|stack| !stack.is_gone()).unwrap_or(&fresh);
        let (ids, allow_removal) = (stack.name_steps(&plan), order.allow_removal);
        let warning = guard_removals(stack, &ids).err().filter(|_| !allow_removal);
        let mut record = self.run_record(
            order,
            Subject::Stack { name, revision: 0, cause: Cause::Deploy { roll_back: false } },
            ids,
        );
        let arranged = run::arrange(&mut record, &plan, Some(stack), &self.world)?;
        Ok(Preview::new(
            record.id,
            plan,
            arranged,
            stack.placements.clone(),
            warning.map(|refusal| refusal.to_string()),
        ))
    }

    /// A stack has one run at a time. Tells whether this very order is that run.
    fn is_under_way(&mut self, order: &Order, name: &StackName) -> Result<bool, Refusal> {
        let Some(stack) = self.world.stacks.get_mut(name) else { return Ok(false) };
        let Some(run) = self.runs.get_mut(&stack.record.last_run) else { return Ok(false) };
        let RunRecord { id, operator, subject, .. } = run.record().clone();
        if id == order.id {
            return Ok(true);
        }
        if !subject.cause().is_some_and(Cause::is_unasked) {
            let advice =
                format!("follow it with `controller status {name} --wait`, or stop it with `controller cancel {name}`");
            return Err(Refusal::NotNow(format!("{name} already has a run, {id}, which {operator} started; {advice}")));
        }
        stack.quiet_until = stack.quiet_until.max(self.world.now.steady + RIGHT_OF_WAY);
        run.halt(Verdict::Failed, format!("it gave way to {}", order.operator), &mut self.world);
        self.proceed(&id);
        if self.runs.contains_key(&id) {
            Err(Refusal::Soon(format!("the unasked run {id} is finishing its tasks")))
        } else {
            Ok(false)
        }
    }

    fn launch(
        &mut self,
        order: Order,
        name: &StackName,
        Target { revision, plan, ids, cause }: Target,
    ) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        if !order.allow_removal {
            guard_removals(stack, &ids)?;
        }
        let (id, unasked, own_rollback) =
            (order.id.clone(), cause.is_unasked(), matches!(cause, Cause::AutomaticRollback { .. }));
        let record = self.run_record(order, Subject::Stack { name: name.clone(), revision, cause }, ids.clone());
        let run = Run::accept(record, plan.clone(), Some(stack), &self.world)?;

        plan.secrets.iter().for_each(|secret| self.world.keep_secret(secret.clone()));
        let (now, mut dropped) = (self.world.now, Vec::new());
        self.world.update_stack(Some(name), |stack| {
            stack.record.ids.retain(|_, id| !ids.contains(id));
            stack.record.ids.extend(plan.steps.iter().map(|step| step.name.clone()).zip(ids));
            stack.record.steady &= unasked;
            (stack.record.current, stack.record.last_run) = (revision, id);
            if revision == 0 {
                stack.record.trail.clear();
            }
            stack.plans.retain(|kept, _| stack.record.trail.last() == Some(kept));
            stack.plans.insert(revision, plan);
            if own_rollback {
                // No more than one: a restored controller's rollback must stay behind the runs that it has lost.
                stack.record.generation = stack.record.generation.saturating_add(1);
            } else if !unasked {
                stack.next_generation(now);
                dropped = stack.drop_old_revisions();
            }
        });
        dropped
            .into_iter()
            .for_each(|number| self.world.store(Record::RevisionDropped { stack: name.clone(), number }));
        self.start(run);
        Ok(())
    }

    fn run_record(
        &self,
        Order { id, operator, timeout, skip_offline, what, .. }: Order,
        subject: Subject,
        ids: Vec<String>,
    ) -> RunRecord {
        RunRecord {
            id,
            sequence: self.last_sequence + 1,
            subject,
            operator,
            started_at: self.world.now.wall,
            timeout,
            spent: Duration::ZERO,
            skip_offline,
            what,
            steps: Vec::new(),
            ids,
            removals: Vec::new(),
            members: None,
            removed: Default::default(),
            verdict: None,
            message: String::new(),
            ended_at: None,
            rolled_back_by: None,
        }
    }

    fn start(&mut self, mut run: Run) {
        let id = run.record().id.clone();
        self.last_sequence = run.record().sequence;
        run.begin(&mut self.world);
        self.runs.insert(id.clone(), run);
        self.proceed(&id);
    }

    /// Runs a revision that the stack has had, on the controller's own account.
    fn launch_again(&mut self, order: Order, name: &StackName, revision: u32, cause: Cause) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        let plan =
            stack.plan(revision).ok_or_else(|| Refusal::Invalid(format!("revision {revision} no longer compiles")))?;
        let ids = stack.ids_of(revision, &plan);
        self.launch(order, name, Target { revision, plan, ids, cause })
    }

    /// Stores a run that has ended. Its rollback, if it gets one, starts in the same commit, so none is lost.
    pub(super) fn wind_up(&mut self, run: Run) {
        let missed = run
            .lanes
            .iter()
            .filter(|(node, lane)| lane.missed && !run.record.removed.contains(*node))
            .map(|(node, _)| node.clone())
            .collect();
        let (mut record, now) = (run.record, self.world.now);
        let Subject::Stack { name, revision, cause } = record.subject.clone() else {
            return self.world.store(Record::Run(record));
        };
        let mut good = None;
        self.world.update_stack(Some(&name), |stack| {
            stack.intents.clear();
            if cause.is_unasked() {
                stack.back_off(now);
            }
            let stack = &mut stack.record;
            match record.verdict {
                Some(Verdict::Succeeded) => {
                    (stack.steady, stack.behind, stack.good_seats) = (true, missed, stack.seats.clone());
                    let retraced = stack
                        .trail
                        .iter()
                        .rposition(|good| *good == revision)
                        .filter(|at| cause == Cause::Rollback || at + 1 == stack.trail.len());
                    stack.trail.truncate(retraced.unwrap_or(usize::MAX));
                    stack.trail.extend((revision > 0).then_some(revision));
                }
                Some(Verdict::Cancelled) => stack.steady = false,
                _ => {
                    good = stack
                        .trail
                        .last()
                        .copied()
                        .filter(|good| *good != revision && cause == Cause::Deploy { roll_back: true })
                }
            }
        });
        if let Some(good) = good {
            let order = Order::following(&record.id, format!("revision {revision} failed"));
            let id = order.id.clone();
            match self.launch_again(order, &name, good, Cause::AutomaticRollback { of: record.id.clone() }) {
                Ok(()) => record.rolled_back_by = Some(id),
                Err(refusal) => record.message += &format!("; it cannot be rolled back: {refusal}"),
            }
        }
        self.world.store(Record::Run(record));
    }

    /// Lets nodes that missed a run catch up, and repairs drift where a stack asks for that.
    pub(super) fn start_unasked_runs(&mut self) {
        let (world, runs) = (&self.world, &self.runs);
        let idle = world
            .stacks
            .values()
            .filter(|stack| stack.quiet_until <= world.now.steady && !runs.contains_key(&stack.record.last_run));
        let due: Vec<_> =
            idle.filter_map(|stack| Some((stack.wants_run(&world.fleet)?, stack.record.clone()))).collect();
        for ((cause, what), stack) in due {
            if let Err(refusal) =
                self.launch_again(Order::following(&stack.last_run, what), &stack.name, stack.current, cause)
            {
                self.world.effects.warnings.push(format!("cannot bring {} up to date: {refusal}", stack.name));
                let now = self.world.now;
                self.world.stacks.entry(stack.name).and_modify(|stack| stack.back_off(now));
            }
        }
    }
}

/// Refuses to drop a step whose removal runs a script or whose history matters: it may only have been renamed.
fn guard_removals(stack: &Stack, ids: &[String]) -> Result<(), Refusal> {
    let ids: std::collections::HashSet<_> = ids.iter().collect();
    let mut placements = stack.placements.values().flatten();
    match placements.find(|(id, placement)| {
        !ids.contains(id) && !placement.doomed && (placement.once || !placement.undo.is_empty())
    }) {
        Some((_, dropped)) => {
            let (name, key) = (&dropped.name, if dropped.undo.is_empty() { "once" } else { "undo" });
            let advice =
                format!("if it was renamed, give the new step `was: {name}`; to remove it, pass --allow-removal");
            Err(Refusal::NotNow(format!("this drops the step {name}, which has `{key}`; {advice}")))
        }
        None => Ok(()),
    }
}
