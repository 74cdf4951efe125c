//! How runs start, and what follows at once when one ends: a rollback, or a quorum's next step.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::preview::Preview;
use super::records::{Cause, Record, Revision, RevisionRecord, RunRecord, Seats, Shift, Subject, Verdict};
use super::run::{self, Run};
use super::stack::Stack;
use super::unasked::Wish;
use super::{Reach, Refusal, Scheduler, World, reach, seating, status, team};
use crate::digest;
use crate::names::{NodeName, RunId, StackName};
use crate::plan::Plan;

/// How long an unasked run keeps out of the way of an operator who has had to wait for one.
const RIGHT_OF_WAY: Duration = Duration::from_secs(10);

/// What every run starts from.
#[derive(Clone, Debug)]
pub struct Order {
    pub id: RunId,
    pub operator: String,
    pub reach: Reach,
    pub timeout: Option<Duration>,
    pub skip_offline: bool,
    /// Steps that have `undo` or `once` may be dropped.
    pub allow_removal: bool,
    /// Members, by name or address, that leave their counted groups.
    pub remove: Vec<String>,
    /// For the history.
    pub what: String,
}

impl Order {
    pub fn new(id: RunId, operator: String) -> Self {
        Self {
            id,
            operator,
            reach: Reach::default(),
            timeout: None,
            skip_offline: false,
            allow_removal: false,
            remove: Vec::new(),
            what: String::new(),
        }
    }
}

impl World {
    /// An order that the controller gives itself. Its id follows from the run before, so it takes no randomness.
    pub(super) fn order_after(&self, before: &RunId, what: String) -> Order {
        let id = digest::of(format!("{}{before}", self.salt))[..12].parse().unwrap_or_else(|_| before.clone());
        Order { what, allow_removal: true, ..Order::new(id, team::UNASKED.into()) }
    }
}

/// What a stack's run is to reach.
struct Target {
    revision: u32,
    plan: Plan,
    ids: Vec<String>,
    cause: Cause,
    /// For a run that the controller gives itself. An operator's seats the fleet anew, and reads the latest feeds.
    given: Option<(Seats, Shift)>,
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
        order.reach.may_deploy(&plan)?;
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
        revisions.insert(number, RevisionRecord { digest, renamed, scope: Default::default() });
        if before.current == 0 {
            stack.record.incarnation = order.id.clone();
        }

        let launched = self.launch(
            order,
            &name,
            Target { revision: number, plan, ids, cause: Cause::Deploy { roll_back }, given: None },
        );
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
        order.reach.may_return_to(self.stack(name)?, revision)?;
        if self.is_under_way(&order, name)? {
            return Ok(());
        }
        let stack = self.stack(name)?;
        stack.keeps(revision)?;
        let ids = stack.ids_of(revision, &plan);
        self.launch(order, name, Target { revision, plan, ids, cause: Cause::Rollback, given: None })
    }

    pub fn destroy(&mut self, order: Order, name: &StackName) -> Result<(), Refusal> {
        if self.is_under_way(&order, name)? {
            return Ok(());
        }
        let target = Target { revision: 0, plan: Plan::empty(), ids: Vec::new(), cause: Cause::Destroy, given: None };
        self.launch(Order { allow_removal: true, ..order }, name, target)
    }

    pub fn exec(&mut self, order: Order, subject: Subject, plan: Plan) -> Result<(), Refusal> {
        if !self.runs.contains_key(&order.id) {
            order.reach.may_deploy(&plan)?;
            let ids = plan.steps.iter().map(|step| step.name.to_string()).collect();
            let record =
                RunRecord { scope: reach::scope(&plan).unwrap_or_default(), ..self.run_record(order, subject, ids) };
            let run = Run::accept(record, plan, None, &self.world);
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
        order.reach.may_deploy(&plan)?;
        self.may_change(&order.reach, &name)?;
        let fresh = Stack::new(name.clone(), order.id.clone());
        let stack = self.world.stacks.get(&name).filter(|stack| !stack.is_gone()).unwrap_or(&fresh);
        let (ids, allow_removal) = (stack.name_steps(&plan), order.allow_removal);
        let warning = guard_removals(stack, &ids).err().filter(|_| !allow_removal);
        let shift = self.shift(&order, &plan, stack)?;
        let mut record = self.run_record(
            order,
            Subject::Stack { name, revision: 0, cause: Cause::Deploy { roll_back: false } },
            ids,
        );
        record.shift = shift;
        let arranged = run::arrange(&mut record, &plan, Some(stack), &self.world)?;
        Ok(Preview::new(
            record.id,
            plan,
            arranged,
            stack.placements.clone(),
            warning.map(|refusal| refusal.to_string()),
        ))
    }

    /// A stack has one run at a time. Tells whether this very order is that run, if the order may be given at all.
    fn is_under_way(&mut self, order: &Order, name: &StackName) -> Result<bool, Refusal> {
        self.may_change(&order.reach, name)?;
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
        stack.pacing.yields_until = self.world.now.steady + RIGHT_OF_WAY;
        run.halt(Verdict::Failed, format!("it gave way to {}", order.operator), &mut self.world);
        self.proceed(&id);
        if self.runs.contains_key(&id) {
            Err(Refusal::Soon(format!("the unasked run {id} is finishing its tasks")))
        } else {
            Ok(false)
        }
    }

    /// That of an operator's run.
    fn shift(&self, order: &Order, plan: &Plan, stack: &Stack) -> Result<Shift, Refusal> {
        let member = |given: &String| {
            let counted = plan.groups.iter().filter(|rule| rule.count.is_some());
            let members = counted.flat_map(|rule| stack.record.seats.get(&rule.name)).flat_map(BTreeMap::keys);
            let address = given.parse::<std::net::IpAddr>().map(|address| address.to_string());
            let is_meant = |name: &&NodeName| {
                ***name == **given
                    || self.world.fleet.node(name).is_some_and(|node| Ok(&node.record.address) == address.as_ref())
            };
            // The same command may be given again, after it has had its effect.
            match Vec::from_iter(
                members.chain(&stack.record.standing.dismissed).filter(is_meant).collect::<BTreeSet<_>>(),
            )[..]
            {
                [member] => Ok(member.clone()),
                [] => Err(format!(
                    "--remove {given}: no group with a `count` has that member; a group without one is left by `controller node label`"
                )),
                _ => Err(format!("--remove {given}: several members have that address; name one")),
            }
        };
        let dismissed = order.remove.iter().map(member).collect::<Result<_, _>>().map_err(Refusal::Invalid)?;
        Ok(Shift { dismissed, feeds: self.world.pin_feeds(plan, &BTreeMap::new())?, ..Shift::default() })
    }

    fn launch(
        &mut self,
        order: Order,
        name: &StackName,
        Target { revision, plan, ids, cause, given }: Target,
    ) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        if !order.allow_removal {
            guard_removals(stack, &ids)?;
        }
        let (id, unasked, own_rollback) =
            (order.id.clone(), cause.is_unasked(), matches!(cause, Cause::AutomaticRollback { .. }));
        let (members, shift) = match given {
            Some((seats, shift)) => {
                let feeds = self.world.pin_feeds(&plan, &shift.feeds)?;
                (Some(seating::members(&plan.groups, &seats, &self.world.fleet)), Shift { feeds, ..shift })
            }
            None => (None, self.shift(&order, &plan, stack)?),
        };
        let subject = Subject::Stack { name: name.clone(), revision, cause };
        let (is_fresh, is_deploy) = (self.is_free(stack), matches!(subject.cause(), Some(Cause::Deploy { .. })));
        let inherited = if is_fresh { &order.reach.0 } else { &stack.record.scope };
        let scope = reach::scope(&plan).unwrap_or_else(|| inherited.clone());
        let record = RunRecord {
            members,
            shift: shift.clone(),
            scope: scope.clone(),
            ..self.run_record(order, subject, ids.clone())
        };
        let run = Run::accept(record, plan.clone(), Some(stack), &self.world)?;

        plan.secrets.iter().for_each(|secret| self.world.keep_secret(secret.clone()));
        let (now, mut dropped) = (self.world.now, Vec::new());
        self.world.update_stack(Some(name), |stack| {
            stack.record.standing.pauses.retain(|id, _| ids.contains(id));
            stack.record.ids.retain(|_, id| !ids.contains(id));
            stack.record.ids.extend(plan.steps.iter().map(|step| step.name.clone()).zip(ids));
            stack.record.steady &= unasked;
            stack.record.outputs.take_if(|_| is_fresh);
            if let Some(deployed) = stack.record.revisions.get_mut(&revision).filter(|_| is_deploy) {
                deployed.scope.clone_from(&scope);
            }
            (stack.record.standing.dismissed, stack.record.standing.feeds) = (shift.dismissed, shift.feeds);
            (stack.record.current, stack.record.last_run, stack.record.scope) = (revision, id, scope);
            if revision == 0 {
                stack.record.trail.clear();
                stack.record.standing.notices.clear();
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
        self.world.drop_unused_documents();
        if let Some((member, spare)) = &shift.replacement {
            let about = [("stack", &**name), ("node", member), ("spare", spare)];
            self.world.emit("member.replaced", &about, format!("{name}: {}", run.record().what));
        }
        self.tell("run.started", run.record());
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
            continued_by: None,
            shift: Shift::default(),
            scope: Default::default(),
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
    pub(super) fn launch_again(
        &mut self,
        order: Order,
        name: &StackName,
        revision: u32,
        wish: Wish,
    ) -> Result<(), Refusal> {
        let stack = self.stack(name)?;
        let plan =
            stack.plan(revision).ok_or_else(|| Refusal::Invalid(format!("revision {revision} no longer compiles")))?;
        let ids = stack.ids_of(revision, &plan);
        self.launch(
            order,
            name,
            Target { revision, plan, ids, cause: wish.cause, given: Some((wish.seats, wish.shift)) },
        )
    }

    fn tell(&mut self, kind: &'static str, record: &RunRecord) {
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
    pub(super) fn wind_up(&mut self, run: Run) {
        let (missed, left_out) = (run.missed(), run.left_out());
        let (mut record, plan, now) = (run.record, run.plan, self.world.now);
        let Subject::Stack { name, revision, cause } = record.subject.clone() else {
            return self.world.store(Record::Run(record));
        };
        let succeeded = record.verdict == Some(Verdict::Succeeded);
        self.tell("run.ended", &record);
        self.world.update_stack(Some(&name), |stack| {
            stack.intents.clear();
            if matches!(cause, Cause::CatchUp | Cause::Repair) || (cause.is_unasked() && !succeeded) {
                stack.pacing.back_off(now);
            }
            stack.take_stock(&plan, &left_out, succeeded, cause.is_unasked());
            let stack = &mut stack.record;
            stack.steady &= record.verdict != Some(Verdict::Cancelled);
            if succeeded {
                (stack.steady, stack.behind, stack.good_seats) = (true, missed, stack.seats.clone());
                let retraced = stack.trail.iter().rposition(|good| *good == revision);
                stack.trail.truncate(
                    retraced.filter(|at| cause == Cause::Rollback || at + 1 == stack.trail.len()).unwrap_or(usize::MAX),
                );
                stack.trail.extend((revision > 0).then_some(revision));
            }
        });
        self.world.update_health(&name, false);
        match record.verdict {
            Some(Verdict::Succeeded) if record.shift.partial => self.continue_after(&mut record, &name, &plan),
            Some(Verdict::Failed | Verdict::TimedOut) if cause == (Cause::Deploy { roll_back: true }) => {
                self.roll_back(&mut record, &name, revision)
            }
            _ => {}
        }
        self.world.store(Record::Run(record));
    }

    fn continue_after(&mut self, record: &mut RunRecord, name: &StackName, plan: &Plan) {
        let stack = self.world.stacks.get(name).filter(|stack| {
            stack.pacing.yields_until <= self.world.now.steady || !record.subject.cause().is_some_and(Cause::is_unasked)
        });
        let wish = stack.and_then(|stack| stack.wish_to_scale(plan, &self.world, &mut Vec::new()));
        record.continued_by = wish.and_then(|wish| self.grant(name, wish));
        if record.continued_by.is_none() {
            record.message =
                "a group with `grow` has yet to reach its size, and goes on when its nodes are online".into();
        }
    }

    fn roll_back(&mut self, record: &mut RunRecord, name: &StackName, failed: u32) {
        let Some(stack) = self.world.stacks.get(name).map(|stack| &stack.record) else { return };
        let Some(good) = stack.trail.last().copied().filter(|good| *good != failed) else { return };
        let order = self.world.order_after(&record.id, format!("revision {failed} failed"));
        let (id, shift) = (order.id.clone(), Shift { feeds: stack.standing.good_feeds.clone(), ..Shift::default() });
        let cause = Cause::AutomaticRollback { of: record.id.clone() };
        // A newcomer that has never come through would stop the rollback too. It is seated again afterwards.
        let mut seats = stack.good_seats.clone();
        seats.values_mut().for_each(|seats| seats.retain(|node, _| !stack.standing.newcomers.contains(node)));
        let wish = Wish { cause, what: order.what.clone(), seats, shift };
        match self.launch_again(order, name, good, wish) {
            Ok(()) => record.rolled_back_by = Some(id),
            Err(refusal) => record.message += &format!("; it cannot be rolled back: {refusal}"),
        }
    }
}

/// Refuses to drop a step whose removal runs a script or whose history matters: it may only have been renamed.
fn guard_removals(stack: &Stack, ids: &[String]) -> Result<(), Refusal> {
    let ids: std::collections::HashSet<_> = ids.iter().collect();
    let mut placements = stack.placements.values().flatten();
    match placements.find(|(id, placement)| {
        !ids.contains(id)
            && !placement.doomed
            && !placement.expendable
            && (placement.once || !placement.undo.is_empty())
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
