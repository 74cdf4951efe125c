//! How a stack's record changes in the course of a run: when the run is accepted, and when it has ended.

use std::time::Duration;

use stoker_plan::Plan;

use crate::Now;
use crate::policy::{Applies, Initiator};
use crate::records::{Candidate, Cause, MemberEvent, NO_REVISION, RunRecord, SyncState, Verdict};
use crate::run::Run;
use crate::stack::Stack;

impl Stack {
    /// What becomes of the run that awaits promotion, if there is one, when an operator starts another.
    pub(crate) fn superseded_by(&self, next: &RunRecord) -> Option<RunRecord> {
        let run = self.record.candidate.as_ref()?.run.clone();
        Some(match next.subject.cause() {
            Some(Cause::Promote { .. }) => RunRecord {
                verdict: Some(Verdict::Succeeded),
                message: format!("promoted by {}", next.operator),
                continued_by: Some(next.id.clone()),
                ..run
            },
            _ => RunRecord {
                verdict: Some(Verdict::Cancelled),
                message: format!("not promoted, since {} started the run {}", next.operator, next.id),
                ..run
            },
        })
    }

    /// Makes the run the stack's last one, and its revision the current one. Gives the numbers of the revisions that are no
    /// longer kept.
    pub(crate) fn accept_run(&mut self, run: &Run, now: Now) -> Vec<u32> {
        self.pacing.note_accepted_run();
        self.record.last_run = run.record.id.clone();
        if run.policy.applies == Applies::ServiceActions {
            return Vec::new();
        }
        let revision = run.record.subject.revision();
        self.remember_step_ids(&run.plan, &run.record.ids);
        self.switch_revision(revision, run.plan.clone());

        let record = &mut self.record;
        record.scope = run.record.scope.clone();
        record.reconcile.dismissed = run.record.inputs.dismissed.clone();
        record.reconcile.feeds = run.record.inputs.feeds.clone();
        record.reconcile.shared = run.record.inputs.shared.clone();
        if run.policy.is_release
            && let Some(released) = record.revisions.get_mut(&revision)
        {
            released.scope = run.record.scope.clone();
            released.is_job = run.policy.applies == Applies::OneOffSteps;
        }
        match run.policy.initiator {
            Initiator::Reconciler => Vec::new(),
            Initiator::RollbackAfterFailure => {
                record.allows_automatic_runs = false;
                // It does not jump to the clock as an operator's run does. After a restore, this rollback must rank
                // below the runs that the backup lacks.
                record.generation = record.generation.saturating_add(1);
                Vec::new()
            }
            Initiator::Operator => {
                record.allows_automatic_runs = false;
                record.has_unfinished_rollback = run.policy.rewinds_good_revisions
                    && record.good_revisions.last().is_some_and(|good| *good != revision);
                record.reconcile.operator = run.record.operator.clone();
                record.candidate = None;
                record.reconcile.one_off_secrets.clear();
                self.begin_generation(now);
                self.drop_old_revisions()
            }
        }
    }

    /// For an operator's run. It leaves room for a rollback of the last, and the time of day makes it later than the
    /// generations that a restore has lost.
    fn begin_generation(&mut self, now: Now) {
        let mut latest = self.record.generation;
        for (node, generation) in Vec::from_iter(self.members.ahead().map(|(node, had)| (node.clone(), had))) {
            latest = latest.max(generation);
            self.members.set_sync(&node, SyncState::InSync);
        }
        self.record.generation = latest.saturating_add(2).max(now.wall);
    }

    /// An id belongs to one name, so a renamed step's old name is forgotten.
    fn remember_step_ids(&mut self, plan: &Plan, ids: &[String]) {
        self.record.reconcile.pauses.retain(|id, _| ids.contains(id));
        self.record.ids.retain(|_, id| !ids.contains(id));
        for (step, id) in plan.steps.iter().zip(ids) {
            self.record.ids.insert(step.name.clone(), id.clone());
        }
    }

    fn switch_revision(&mut self, revision: u32, plan: Plan) {
        self.record.current = revision;
        let is_destroy = revision == NO_REVISION;
        if is_destroy {
            self.record.good_revisions.clear();
            self.record.once_per = Default::default();
            self.record.reconcile.notices.clear();
        }
        // A rollback needs the last good revision's plan at once.
        let last_good = self.record.good_revisions.last();
        self.plans.retain(|kept, _| Some(kept) == last_good);
        self.plans.insert(revision, plan);
    }

    /// When a run has ended.
    pub(crate) fn record_outcome(&mut self, run: &Run, now: Now) {
        self.intents.clear();
        match run.policy.applies {
            Applies::Revision => self.record_revision_outcome(run, now),
            Applies::OneOffSteps => self.end_job(),
            Applies::ServiceActions if run.policy.backs_off_after_success => self.pacing.back_off(now),
            Applies::ServiceActions | Applies::Command => {}
        }
    }

    /// Only the job's history and its outputs remain, so nothing can run it again by itself.
    fn end_job(&mut self) {
        self.switch_revision(NO_REVISION, Plan::empty());
        self.record.allows_automatic_runs = true;
        self.record.reconcile.feeds.clear();
        self.record.reconcile.shared.clear();
    }

    fn record_revision_outcome(&mut self, run: &Run, now: Now) {
        let revision = run.record.subject.revision();
        let succeeded = run.record.verdict == Some(Verdict::Succeeded);
        let left_out = run.left_out();
        self.forget_what_has_left_the_nodes();

        let reconcile = &mut self.record.reconcile;
        reconcile.unfinished = run.policy.is_automatic() && !succeeded;
        if reconcile.unfinished || run.policy.backs_off_after_success {
            self.pacing.back_off(now);
        }
        // A run that ended while it waited for nodes has had no tasks, so no member has finished it.
        if run.record.members.is_some() {
            self.members.apply_to(MemberEvent::FinishedARun, |node| !left_out.contains(node));
        }
        // Once the established members have the feeds' documents, there is no load left to spread.
        if succeeded || left_out.iter().all(|node| self.members.state(node).is_newcomer()) {
            self.record.reconcile.spread = Duration::ZERO;
        }

        // An operator's run clears `ahead` when it begins. If that run has failed, or this is its rollback, those nodes
        // are still ahead of the restored controller.
        if !succeeded || run.policy.initiator == Initiator::RollbackAfterFailure {
            for node in run.record.inputs.ahead.keys().filter(|node| !run.record.removed.contains(*node)) {
                self.members.set_sync(node, SyncState::Ahead { generation: self.record.generation });
            }
        }
        if succeeded {
            self.record.neighbours.clear();
        } else if !run.policy.is_automatic() {
            for (node, steps) in run.neighbours() {
                let known = self.record.neighbours.entry(node.clone()).or_default();
                known.extend(steps.iter().cloned());
                known.sort();
                known.dedup();
            }
        }
        if succeeded {
            self.record_success(run, revision);
            self.members.agree(&left_out);
        } else if run.record.verdict == Some(Verdict::AwaitingPromotion) {
            self.await_promotion(run);
        } else if run.record.verdict == Some(Verdict::Cancelled) {
            self.record.allows_automatic_runs = false;
        }
    }

    /// The stack goes back to being at its last good revision, apart from the steps that the run has changed.
    fn await_promotion(&mut self, run: &Run) {
        let earlier = RunRecord { members: None, ..run.record.clone() };
        self.record.candidate = Some(Box::new(Candidate { run: earlier, canary_steps: run.canary_steps() }));
        let Some((good, plan)) = self.record.good_revisions.last().and_then(|good| Some((*good, self.plan(*good)?)))
        else {
            return;
        };
        self.switch_revision(good, plan);
        self.members.set_current(self.members.good().clone(), MemberEvent::Added, None);
        self.record.allows_automatic_runs = true;
        let reconcile = &mut self.record.reconcile;
        reconcile.feeds = reconcile.good_feeds.clone();
        reconcile.allowed_losses.clear();
        reconcile.dismissed.retain(|node| !self.members.state(node).is_member());
    }

    fn forget_what_has_left_the_nodes(&mut self) {
        let placements = &self.placements;
        let reconcile = &mut self.record.reconcile;
        self.members.apply_to(MemberEvent::Emptied, |node| !placements.has_node(node));
        reconcile
            .secret_outputs
            .retain(|step, _| placements.has_step(step) || self.record.once_per.0.contains_key(step));
        for (node, losses) in &mut reconcile.allowed_losses {
            losses.retain(|step| placements.get(node, step).is_some());
        }
        reconcile.allowed_losses.retain(|_, losses| !losses.is_empty());
    }

    /// What the run has reached is from now on what a rollback goes back to.
    fn record_success(&mut self, run: &Run, revision: u32) {
        let record = &mut self.record;
        record.allows_automatic_runs = true;
        record.has_unfinished_rollback = false;
        self.members.set_behind(&run.missed());
        self.members.mark_good();
        record.reconcile.good_feeds = record.reconcile.feeds.clone();
        run.note_sole_members(&mut record.reconcile.sole_members);
        if !run.policy.is_automatic() {
            self.members.apply_to(MemberEvent::PassedProbation, |_| true);
        }

        if run.policy.rewinds_good_revisions
            && let Some(position) = record.good_revisions.iter().rposition(|good| *good == revision)
        {
            record.good_revisions.truncate(position + 1);
        }
        let is_destroy = revision == NO_REVISION;
        if !is_destroy && record.good_revisions.last() != Some(&revision) {
            record.good_revisions.push(revision);
        }
    }
}
