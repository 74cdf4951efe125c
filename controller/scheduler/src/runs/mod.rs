//! The runs that have not ended. [`launch`] and [`maintenance`] start them, and [`finish`] ends them. All three change the stack's record as
//! [`transitions`] says.

mod finish;
mod launch;
mod maintenance;
mod transitions;

use std::collections::BTreeMap;
use std::time::Duration;

use stoker_model::names::RunId;

pub(crate) use self::launch::Start;
use crate::access_scope::AccessScope;
use crate::effects::Refusal;
use crate::records::Verdict;
use crate::run::Run;
use crate::snapshot::UnfinishedRun;
use crate::stack::Stack;
use crate::{World, traffic};

/// How long an ended run stays in memory.
const KEPT_AFTER_END: Duration = Duration::from_secs(2);

pub(crate) struct Runs {
    active: BTreeMap<RunId, Run>,
    /// That of the latest run, ended or not.
    last_sequence: i64,
    /// The last run to end, with when it did, for those who follow it. Reading a large run from the store is slow.
    just_ended: Option<(Run, Duration)>,
}

impl Runs {
    pub fn restore(unfinished: Vec<UnfinishedRun>, last_sequence: i64, world: &mut World) -> Self {
        let restore = |run: UnfinishedRun| (run.record.id.clone(), Run::restore(run.record, run.tasks, world));
        let mut runs = Self { active: unfinished.into_iter().map(restore).collect(), last_sequence, just_ended: None };
        runs.each(world, Run::form_groups);
        runs
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Run> {
        self.active.values()
    }

    pub fn get(&self, id: &RunId) -> Option<&Run> {
        self.active.get(id)
    }

    pub fn just_ended(&self) -> Option<&Run> {
        self.just_ended.as_ref().map(|(run, _)| run)
    }

    pub fn tick(&mut self, world: &mut World) {
        self.just_ended.take_if(|(_, ended)| world.now.steady >= *ended + KEPT_AFTER_END);
        self.each(world, Run::tick);
    }

    /// For a change that can start no task and end no run. Any other goes through [`Self::with`].
    pub fn get_mut(&mut self, id: &RunId) -> Option<&mut Run> {
        self.active.get_mut(id)
    }

    /// A stack has one run at a time.
    pub fn of_stack(&self, stack: &Stack) -> Option<&Run> {
        self.get(&stack.record.last_run)
    }

    /// Gives a run an event. Then it starts what can start, and finishes the run if that has ended.
    pub fn with<T>(
        &mut self,
        id: &RunId,
        world: &mut World,
        event: impl FnOnce(&mut Run, &mut World) -> T,
    ) -> Option<T> {
        let run = self.active.get_mut(id)?;
        let answer = event(run, world);
        run.proceed(world);
        if run.record().ended_at.is_some()
            && let Some(run) = self.active.remove(id)
        {
            self.finish(run, world);
        }
        Some(answer)
    }

    /// The urgent runs come first.
    pub fn each(&mut self, world: &mut World, event: impl Fn(&mut Run, &mut World)) {
        let mut ids = Vec::from_iter(self.active.keys().cloned());
        ids.sort_by_key(|id| !self.active[id].policy.is_urgent);
        for id in ids {
            self.with(&id, world, &event);
        }
    }

    /// Lets runs and balancers go on that have waited for each other. Call it after every command.
    pub fn spread_news(&mut self, world: &mut World) {
        loop {
            let ended = world.disruptions.take_ended();
            let has_slot_news = world.disruptions.take_news();
            let with_traffic_news = traffic::work(&ended, world);
            let concerns_other_runs = self.active.len() > 1 && !ended.is_empty();
            if with_traffic_news.is_empty() && !has_slot_news && !concerns_other_runs {
                return;
            }
            self.each(world, |run, _| {
                run.wake(ended.union(&with_traffic_news));
                if !with_traffic_news.is_empty() {
                    run.hasten_rounds_that_await_traffic();
                }
            });
        }
    }

    pub fn cancel(
        &mut self,
        id: &RunId,
        operator: &str,
        access: &AccessScope,
        world: &mut World,
    ) -> Result<(), Refusal> {
        let has_ended = || Refusal::NotNow(format!("there is nothing to cancel: the run {id} has ended"));
        if let Some(stack) =
            world.stacks.values().find(|stack| stack.record.candidate.as_ref().is_some_and(|it| it.run.id == *id))
        {
            let name = &stack.record.name;
            return Err(Refusal::NotNow(format!(
                "the run {id} awaits promotion; abandon it with `controller rollback {name}`"
            )));
        }
        if let Some(stack) = self.get(id).ok_or_else(has_ended)?.record().subject.stack() {
            self.may_change(access, stack, world)?;
        }
        self.with(id, world, |run, world| run.halt(Verdict::Cancelled, format!("cancelled by {operator}"), world));
        Ok(())
    }

    /// Whether the operator may start a run of a stack of this name. A name that no stack has is free.
    pub fn may_change(&self, access: &AccessScope, name: &str, world: &World) -> Result<(), Refusal> {
        match world.stacks.get(name) {
            Some(stack) if !self.is_gone_and_idle(stack) => access.may_change(stack, &world.fleet),
            _ => Ok(()),
        }
    }

    fn is_gone_and_idle(&self, stack: &Stack) -> bool {
        stack.is_gone() && self.of_stack(stack).is_none()
    }
}
