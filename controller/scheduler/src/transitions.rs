//! How a stack's record changes in the course of a run: when the run is accepted, when it has its members, and when it
//! has ended.
//!
//! Each group keeps two more memberships. *Agreed* is the last one that every member has been given. *Proposed* is the
//! next one, which only some may have. They limit how a group with `grow` may change, in
//! [`super::membership::limit_quorum_step`].

use std::collections::BTreeSet;
use std::time::Duration;

use stoker_model::names::NodeName;
use stoker_plan::Plan;

use super::policy::Initiator;
use super::records::{Membership, NO_REVISION, Verdict};
use super::run::Run;
use super::stack::Stack;
use super::{Now, membership};

impl Stack {
    /// Makes the run's revision the current one. Gives the numbers of the revisions that are no longer kept.
    pub(super) fn accept_run(&mut self, run: &Run, revision: u32, now: Now) -> Vec<u32> {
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
                record.steady = false;
                // It does not jump to the clock as an operator's run does. After a restore, this rollback must rank
                // below the runs that the backup lacks.
                record.generation = record.generation.saturating_add(1);
                Vec::new()
            }
            Initiator::Operator => {
                record.steady = false;
                record.reconcile.operator = run.record.operator.clone();
                self.next_generation(now);
                self.drop_old_revisions()
            }
        }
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

    /// When a run's groups are full.
    pub(super) fn set_membership(&mut self, new: Membership, run: &Run) {
        let inputs = &run.record.inputs;
        let record = &mut self.record;
        let leavers = membership::difference(&record.membership, &new).map(|(_, node)| node);
        record.reconcile.former_members = record.reconcile.former_members_with(leavers);
        record.reconcile.stale = None;

        if run.policy.is_automatic() {
            let joiners = membership::difference(&new, &record.membership).map(|(_, node)| node.clone());
            record.reconcile.newcomers.extend(joiners);
            // A later rollback must not undo the scaling or the healing.
            record.good_membership = new.clone();
            record.reconcile.spread = record.reconcile.spread.max(inputs.spread);
        } else {
            record.reconcile.allowed_losses = inputs.allowed_losses.clone();
            record.reconcile.spread = Duration::ZERO;
        }
        record.membership = new;

        if let Some((member, spare)) = &inputs.replacement {
            self.note_replacement(member, spare);
        }
        self.forget_what_the_membership_outdates();
        self.note_proposed_groups();
    }

    /// The spare takes the member's index, so to a quorum it is the same voter, and no change has to be agreed.
    fn note_replacement(&mut self, member: &NodeName, spare: &NodeName) {
        let record = &mut self.record;
        record.reconcile.replaced.insert(member.clone());
        record.reconcile.on_probation.insert(spare.clone());
        for (group, agreed) in &mut record.reconcile.agreed {
            let Some(index) = agreed.remove(member) else { continue };
            if record.membership.get(group).is_some_and(|members| members.contains_key(spare)) {
                agreed.insert(spare.clone(), index);
            }
        }
    }

    fn forget_what_the_membership_outdates(&mut self) {
        let record = &mut self.record;
        let is_member = |node: &NodeName| record.membership.values().any(|members| members.contains_key(node));
        record.reconcile.retain_members(is_member);
        record.reconcile.replaced.retain(|node| !is_member(node));
        self.pacing.doubtful.retain(|node| !is_member(node));
    }

    fn note_proposed_groups(&mut self) {
        let reconcile = &mut self.record.reconcile;
        for (group, members) in &self.record.membership {
            if reconcile.agreed.get(group).is_some_and(|agreed| agreed != members) {
                reconcile.proposed.insert(group.clone(), members.clone());
            }
        }
    }

    /// When a run of `revision` has ended.
    pub(super) fn record_outcome(&mut self, run: &Run, revision: u32, now: Now) {
        let succeeded = run.record.verdict == Some(Verdict::Succeeded);
        let left_out = run.left_out();
        self.intents.clear();
        self.forget_what_has_left_the_nodes();

        let reconcile = &mut self.record.reconcile;
        reconcile.unfinished = run.policy.is_automatic() && !succeeded;
        if reconcile.unfinished || run.policy.backs_off_after_success {
            self.pacing.back_off(now);
        }
        reconcile.newcomers.retain(|node| left_out.contains(node));
        // Once the established members have the feeds' documents, there is no load left to spread.
        if succeeded || left_out.is_subset(&reconcile.newcomers) {
            reconcile.spread = Duration::ZERO;
        }

        // An operator's run clears `ahead` when it begins. If that run has failed, or this is its rollback, those nodes
        // are still ahead of the restored controller.
        if !succeeded || run.policy.initiator == Initiator::RollbackAfterFailure {
            for node in run.record.inputs.ahead.keys().filter(|node| !run.record.removed.contains(*node)) {
                self.record.ahead.insert(node.clone(), self.record.generation);
            }
        }
        if succeeded {
            self.record_success(run, revision);
            self.agree_on_groups(&run.plan, &left_out);
        } else if run.record.verdict == Some(Verdict::Cancelled) {
            self.record.steady = false;
        }
    }

    fn forget_what_has_left_the_nodes(&mut self) {
        let placements = &self.placements;
        let reconcile = &mut self.record.reconcile;
        reconcile.replaced.retain(|node| placements.contains_key(node));
        reconcile.secret_outputs.retain(|step, _| placements.values().any(|steps| steps.contains_key(step)));
        for (node, losses) in &mut reconcile.allowed_losses {
            losses.retain(|step| placements.get(node).is_some_and(|steps| steps.contains_key(step)));
        }
        reconcile.allowed_losses.retain(|_, losses| !losses.is_empty());
    }

    /// What the run has reached is from now on what a rollback goes back to.
    fn record_success(&mut self, run: &Run, revision: u32) {
        let record = &mut self.record;
        record.steady = true;
        record.behind = run.missed();
        record.good_membership = record.membership.clone();
        record.reconcile.good_feeds = record.reconcile.feeds.clone();
        run.note_sole_members(&mut record.reconcile.sole_members);
        if !run.policy.is_automatic() {
            record.reconcile.on_probation.clear();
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

    /// After a success. A group has agreed on its members if they have all finished the run, or if it is new.
    fn agree_on_groups(&mut self, plan: &Plan, left_out: &BTreeSet<NodeName>) {
        let membership = &self.record.membership;
        let reconcile = &mut self.record.reconcile;
        for (group, members) in plan.groups.iter().filter_map(|rule| membership.get_key_value(&rule.name)) {
            let is_new = !reconcile.agreed.contains_key(group);
            if is_new || members.keys().all(|node| !left_out.contains(node)) {
                reconcile.agreed.insert(group.clone(), members.clone());
                reconcile.proposed.remove(group);
            }
        }
        reconcile.agreed.retain(|group, _| membership.contains_key(group));
        reconcile.proposed.retain(|group, _| membership.contains_key(group));
    }
}
