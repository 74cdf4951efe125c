//! How a stack's record changes in the course of a run: when the run is accepted, and when it has ended.

use std::time::Duration;

use stoker_plan::Plan;

use crate::Now;
use crate::policy::Initiator;
use crate::records::{MemberEvent, NO_REVISION, SyncState, Verdict};
use crate::run::Run;
use crate::stack::Stack;

impl Stack {
    /// Makes the run's revision the current one. Gives the numbers of the revisions that are no longer kept.
    pub(crate) fn accept_run(&mut self, run: &Run, revision: u32, now: Now) -> Vec<u32> {
        self.pacing.forget_rehearsal();
        self.remember_step_ids(&run.plan, &run.record.ids);
        self.switch_revision(revision, run.plan.clone());

        let record = &mut self.record;
        record.last_run = run.record.id.clone();
        record.scope = run.record.scope.clone();
        record.reconcile.dismissed = run.record.inputs.dismissed.clone();
        record.reconcile.feeds = run.record.inputs.feeds.clone();
        if run.policy.is_release
            && let Some(released) = record.revisions.get_mut(&revision)
        {
            released.scope = run.record.scope.clone();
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
                record.reconcile.operator = run.record.operator.clone();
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
            self.record.reconcile.notices.clear();
        }
        // A rollback needs the last good revision's plan at once.
        let last_good = self.record.good_revisions.last();
        self.plans.retain(|kept, _| Some(kept) == last_good);
        self.plans.insert(revision, plan);
    }

    /// When a run of `revision` has ended.
    pub(crate) fn record_outcome(&mut self, run: &Run, revision: u32, now: Now) {
        let succeeded = run.record.verdict == Some(Verdict::Succeeded);
        let left_out = run.left_out();
        self.intents.clear();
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
        } else if run.record.verdict == Some(Verdict::Cancelled) {
            self.record.allows_automatic_runs = false;
        }
    }

    fn forget_what_has_left_the_nodes(&mut self) {
        let placements = &self.placements;
        let reconcile = &mut self.record.reconcile;
        self.members.apply_to(MemberEvent::Emptied, |node| !placements.has_node(node));
        reconcile.secret_outputs.retain(|step, _| placements.has_step(step));
        for (node, losses) in &mut reconcile.allowed_losses {
            losses.retain(|step| placements.get(node, step).is_some());
        }
        reconcile.allowed_losses.retain(|_, losses| !losses.is_empty());
    }

    /// What the run has reached is from now on what a rollback goes back to.
    fn record_success(&mut self, run: &Run, revision: u32) {
        let record = &mut self.record;
        record.allows_automatic_runs = true;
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
