//! How a run gets its members and its tasks: when it is accepted, when its groups are full, or after a restart.

use stoker_model::names::{Labels, NodeName, RunId, selects};
use stoker_plan::{Plan, RenderContext, StepKind};

use super::command::CommandClock;
use super::impact::Impact;
use super::neighbours::Neighbours;
use super::probing::Rounds;
use super::rendering::Rendering;
use super::rollout::Gate;
use super::verification::Verification;
use super::{Participation, Phase, Run, StepState, Task};
use crate::effects::Refusal;
use crate::membership::selection::Shortfall;
use crate::node_map::NodeMap;
use crate::planning::arrange::{Readiness, arrange};
use crate::planning::layout::{Layout, RunStepKind, TaskId};
use crate::policy::{Applies, RunPolicy};
use crate::records::{MemberEvent, Membership, Record, RunRecord, Subject, TaskRecord, Verdict};
use crate::rehearsals::{Rehearsals, Rehearsed};
use crate::run::{Arc, BTreeSet, TaskState, VecDeque};
use crate::stack::Stack;
use crate::{BTreeMap, Duration, Now, World, membership};

impl Run {
    /// Makes a run, or says what is wrong with it. It has no effects until [`Self::begin`].
    pub(crate) fn accept(
        mut record: RunRecord,
        plan: Plan,
        stack: Option<&Stack>,
        world: &World,
        rehearsals: &Rehearsals,
    ) -> Result<Self, Refusal> {
        let arranged = arrange(&mut record, &plan, stack, world, rehearsals)?.approved()?;
        let mut run = Self::new(record, plan, world);
        run.take(arranged, world);
        Ok(run)
    }

    /// A run of the record's service steps. It renders nothing, and so needs no rehearsal.
    pub(crate) fn of_services(mut record: RunRecord, stack: &Stack, world: &World) -> Self {
        let layout = Layout::new(Some(stack), &Plan::empty(), Arc::default()).for_run(&record, Some(stack));
        record.steps = layout.steps.iter().map(|run_step| run_step.title.clone()).collect();
        record.members = Some(Vec::new());
        let mut run = Self::new(record, Plan::empty(), world);
        run.lay_out(layout, BTreeMap::new(), world);
        run
    }

    /// A run that must be stored before it can be rehearsed. [`Self::form_groups`] goes on with it.
    pub(crate) fn unrehearsed(record: RunRecord, plan: Plan, world: &World) -> Self {
        Self::new(record, plan, world)
    }

    pub(crate) fn restore(record: RunRecord, tasks: Vec<(u32, NodeName, TaskRecord)>, world: &mut World) -> Self {
        let plan = match &record.subject {
            _ if RunPolicy::of(&record.subject).applies == Applies::ServiceActions => Ok(Plan::empty()),
            Subject::Stack { name, revision, .. } => {
                let lacking =
                    || format!("revision {revision} of {name} no longer compiles; the controller's log says why");
                world.stacks.get(name).and_then(|stack| stack.plan(*revision)).ok_or_else(lacking)
            }
            Subject::Command(command) => Ok(command.plan()),
        };
        let mut run = Self::new(record, plan.clone().unwrap_or_else(|_| Plan::empty()), world);
        if let Err(cause) = plan {
            run.cannot_resume(&cause, world);
        } else if let Some(members) = run.record.members.clone() {
            let stack = run.stack(world);
            let context = Arc::new(RenderContext {
                source: run.plan.source.clone(),
                members,
                former_members: stack.map(|stack| stack.record.reconcile.former_members.clone()).unwrap_or_default(),
                sole_members: stack.map(|stack| stack.record.reconcile.sole_members.clone()).unwrap_or_default(),
                ids: run.record.ids.clone(),
                feeds: world.feeds.documents(&run.record.inputs.feeds),
                shared: run.record.inputs.shared.clone(),
            });
            let layout = Layout::new(stack, &run.plan, context.clone())
                .with_removals(&run.record.removals)
                .for_run(&run.record, stack);
            let tasks = tasks.into_iter().map(|(step, node, task)| ((step as usize, node), task));
            run.lay_out(layout, tasks.collect(), world);
            run.resume_tasks(world);
            match Rehearsed::of_fixed(&run.plan, &context) {
                Some(rehearsed) => run.take_rehearsal(rehearsed, world),
                None => run.rendering.rehearsal = Some(context),
            }
        }
        run
    }

    fn cannot_resume(&mut self, cause: &str, world: &mut World) {
        self.halt(Verdict::Failed, format!("the restarted controller cannot resume the run: {cause}"), world);
    }

    /// The rehearsal is for picking the members or, after a restart, for the members that the run has.
    pub(super) fn take_rehearsal(&mut self, rehearsed: Rehearsed, world: &mut World) {
        if self.record.members.is_none() {
            return self.arrange_with(&rehearsed.into(), world);
        }
        match &rehearsed.result {
            Ok(rehearsal) => {
                self.layout.take_rehearsal(rehearsal);
                self.declare_intents(world);
            }
            Err(problem) => self.cannot_resume(&problem.to_string(), world),
        }
        for id in self.current_tasks() {
            if matches!(self.task(id).phase, Phase::Resuming) {
                self.render(id, world);
            }
        }
        self.woken.extend(self.lanes.keys().cloned());
    }

    fn new(record: RunRecord, plan: Plan, world: &World) -> Self {
        let deadline =
            record.timeout.map(|timeout| world.now.steady.saturating_add(timeout.saturating_sub(record.spent)));
        Self {
            policy: RunPolicy::of(&record.subject),
            command_clock: CommandClock::of(&record, world.now),
            has_changed_a_node: false,
            rounds: Rounds::new(world.now),
            disrupted_in_traffic: BTreeSet::new(),
            verification: Verification::default(),
            record,
            plan,
            deadline,
            shortfall: Shortfall::default(),
            enrolled: 0,
            layout: Layout::empty(),
            steps: Vec::new(),
            lanes: NodeMap::default(),
            woken: VecDeque::new(),
            gating: BTreeSet::new(),
            pauses: BTreeMap::new(),
            open: 0,
            rendering: Rendering::default(),
        }
    }

    /// Stores the run, and the membership if its groups are full.
    pub(crate) fn begin(&mut self, world: &mut World) {
        if let Some(members) = &self.record.members
            && self.policy.applies != Applies::ServiceActions
        {
            self.keep_revision_secrets(world);
            let membership = membership::of_members(&self.plan.groups, members);
            world.update_stack(self.record.subject.stack(), |stack| {
                if self.policy.applies == Applies::Revision {
                    self.set_membership(stack, membership);
                }
            });
        }
        // The membership no longer says who has left, so a later run must be told, should this one not get that far.
        if self.policy.is_automatic() {
            for id in self.layout.lanes.values().flatten() {
                self.mark_pending_removal(*id, world);
            }
        }
        self.keep_forbidden_removals(world);
        self.declare_intents(world);
        world.effects.store(Record::Run(self.record.clone()));
    }

    fn set_membership(&self, stack: &mut Stack, new: Membership) {
        let inputs = &self.record.inputs;
        let leavers = membership::difference(stack.members.current(), &new).map(|(_, node)| node);
        stack.record.reconcile.former_members = stack.former_members_with(leavers);
        stack.record.reconcile.stale = None;
        if self.policy.is_automatic() {
            stack.members.set_current(new, MemberEvent::JoinedByItself, inputs.replacement.as_ref());
            // A later rollback must not undo the scaling or the healing.
            stack.members.mark_good();
            stack.record.reconcile.spread = stack.record.reconcile.spread.max(inputs.spread);
        } else {
            stack.members.set_current(new, MemberEvent::Added, None);
            stack.record.reconcile.allowed_losses = inputs.allowed_losses.clone();
            stack.record.reconcile.spread = Duration::ZERO;
        }
        stack.pacing.doubtful.retain(|node| !stack.members.state(node).is_member());
    }

    fn declare_intents(&self, world: &mut World) {
        if let Some(stack) = self.record.subject.stack().and_then(|name| world.stacks.get_mut(name)) {
            stack.intents = self.layout.intents();
        }
    }

    /// Filling the groups takes a look at all of their nodes. So until enough nodes have come, that waits for a tick.
    pub(crate) fn node_enrolled(&mut self, labels: &Labels, world: &mut World) {
        if self.record.members.is_none() && self.plan.groups.iter().any(|rule| selects(&rule.select, labels)) {
            self.enrolled += 1;
            if self.enrolled >= self.shortfall.nodes {
                self.form_groups(world);
            }
        }
    }

    /// Tries again to fill the groups, if they are not full.
    pub(crate) fn form_groups(&mut self, world: &mut World) {
        self.enrolled = 0;
        if self.rendering.rehearsal.is_none() {
            self.arrange_with(&Rehearsals::default(), world);
        }
    }

    fn arrange_with(&mut self, rehearsals: &Rehearsals, world: &mut World) {
        if self.record.members.is_some() || self.record.verdict.is_some() {
            return;
        }
        let stack = self.stack(world);
        match arrange(&mut self.record, &self.plan, stack, world, rehearsals).and_then(|arranged| arranged.approved()) {
            Ok(arranged) => self.take(arranged, world),
            Err(Refusal::Unrehearsed(context)) => {
                self.shortfall = Shortfall::default();
                self.rendering.rehearsal = Some(context);
            }
            Err(refusal) => self.halt(Verdict::Failed, refusal.to_string(), world),
        }
        if self.record.members.is_some() {
            self.begin(world);
        }
    }

    fn take(&mut self, readiness: Readiness, world: &World) {
        match readiness {
            Readiness::LaidOut(layout) => self.lay_out(*layout, BTreeMap::new(), world),
            Readiness::WaitsForNodes(shortfall) => self.shortfall = shortfall,
        }
    }

    /// Gives the run its tasks. After a restart, `stored` has those that had begun, by step and node.
    fn lay_out(&mut self, layout: Layout, mut stored: BTreeMap<(usize, NodeName), TaskRecord>, world: &World) {
        self.layout = layout;
        self.shortfall = Shortfall::default();
        self.choose_rollouts(world);
        for step in 0..self.layout.steps.len() {
            self.steps.push(StepState {
                tasks: Vec::new(),
                open: 0,
                failures: 0,
                gate: Gate::default(),
                awaits_promotion: false,
                is_withheld: false,
                runner: None,
            });
            let is_pause = self.plan.steps.get(step).is_some_and(|planned| matches!(planned.kind, StepKind::Pause));
            if is_pause && self.record.verdict.is_none() {
                self.pauses.insert(step, None);
                self.steps[step].open += 1;
            }
            for target in 0..self.layout.steps[step].targets.len() {
                let id = TaskId { step, target };
                let record = stored.remove(&(step, self.node(id).clone())).unwrap_or_default();
                self.add_task(id, record, world.now);
            }
            self.open += self.steps[step].open;
            self.learn_if_finished(step);
        }
        self.hold_nodes_back(world);
        self.woken = self.lanes.keys().cloned().collect();
    }

    /// A step may have other rollout rules for as long as no earlier run has put it on any node.
    fn choose_rollouts(&mut self, world: &World) {
        let placements = self.stack(world).into_iter().flat_map(|stack| stack.placements.iter());
        let from_earlier_runs =
            placements.filter(|(.., placement)| placement.added_by.as_ref() != Some(&self.record.id));
        let established: BTreeSet<_> = from_earlier_runs.map(|(_, id, _)| id).collect();
        for (planned, run_step) in self.plan.steps.iter().zip(&mut self.layout.steps) {
            if let StepKind::Tasks { install_rollout: Some(rollout), .. } = planned.kind
                && !established.contains(&run_step.id)
            {
                run_step.rollout = rollout;
            }
        }
    }

    /// Adds the next task of a step, and counts what its record says has happened already.
    fn add_task(&mut self, id: TaskId, record: TaskRecord, now: Now) {
        let run_step = &mut self.layout.steps[id.step];
        let target = &mut run_step.targets[id.target];
        target.absent |= record.is_absent;

        let lane = self.lanes.get_or_default(&target.node);
        if record.state.is_missed() {
            let has_failed = record.state.failed() && run_step.kind != RunStepKind::Stop;
            lane.leave_out(if has_failed { Participation::Failed } else { Participation::Missed });
        }
        lane.is_held_back |= record.state.is_deferred();

        self.has_changed_a_node |= record.attempts > 0;
        if record.attempts > 0 && !std::mem::replace(&mut lane.touched, true) {
            lane.neighbours = Neighbours::Healthy(record.neighbours.clone());
        }
        // A task has begun only if the earlier ones that are still running had begun to settle.
        if record.state != TaskState::Waiting {
            while let Some(earlier) = lane
                .tasks
                .pop_front_if(|earlier| self.steps[earlier.step].tasks[earlier.target].record.state.is_running())
            {
                lane.settling.push(earlier);
            }
        }

        let step = &mut self.steps[id.step];
        if record.state.failed() && !record.state.is_missed() {
            step.failures += 1;
        }
        if run_step.once_per.is_some() && record.attempts > 0 {
            step.runner = Some(id.target);
        }
        if !record.state.is_over() {
            step.open += 1;
            lane.tasks.push_back(id);
        }

        let delay = if record.state.is_waiting() && run_step.reads_feeds {
            // So that the nodes do not all take a new document of a feed at once.
            jitter(self.record.inputs.spread, &self.record.id, &target.node)
        } else if record.has_had_slot && record.state.succeeded() {
            // How much of the rollout's pause had passed before a restart is not known, so it begins again.
            run_step.rollout.pause
        } else {
            Duration::ZERO
        };
        let phase = if delay.is_zero() { Phase::Idle } else { Phase::Resting(now.steady + delay) };
        step.tasks.push(Task {
            record,
            phase,
            was_there: false,
            was_healthy: false,
            proved_at: None,
            impact: Impact::default(),
        });
    }
}

/// A part of `whole` that is as good as random, and the same for all of a node's tasks in a run.
fn jitter(whole: Duration, run: &RunId, node: &NodeName) -> Duration {
    let chance = || u32::from_str_radix(&stoker_model::digest::of(format!("{run} {node}"))[..8], 16).unwrap_or(0);
    if whole.is_zero() { whole } else { whole.mul_f64(f64::from(chance()) / f64::from(u32::MAX)) }
}
