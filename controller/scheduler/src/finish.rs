//! Ends runs, and starts what follows at once: a rollback, or a quorum's next step.
//!
//! What follows starts in the same commit as the end, so a crash cannot lose it.

use stoker_model::names::StackName;

use super::launch::Start;
use super::pacing::RunProposal;
use super::records::{Cause, Record, RunInputs, Subject, Verdict};
use super::run::Run;
use super::{Rehearsals, Scheduler};

impl Scheduler {
    pub(super) fn finish_run(&mut self, mut run: Run) {
        if let Subject::Stack { name, revision, .. } = run.record.subject.clone() {
            let now = self.world.now;
            self.emit_run_event("run.ended", &run.record);
            self.world.update_stack(Some(&name), |stack| stack.record_outcome(&run, revision, now));
            self.world.update_health(&name, false);
            self.world.forget_unused_secrets();
            match run.record.verdict {
                Some(Verdict::Succeeded) if run.record.inputs.partial => self.continue_growing(&mut run, &name),
                Some(Verdict::Failed | Verdict::TimedOut) if run.policy.rolls_back_on_failure => {
                    self.roll_back(&mut run, &name, revision)
                }
                _ => {}
            }
        }
        self.world.store(Record::Run(run.record));
    }

    /// Starts the next step of a group with `grow` that has yet to reach its size.
    fn continue_growing(&mut self, run: &mut Run, name: &StackName) {
        let Some(stack) = self.world.stacks.get(name) else { return };
        let operator_waits = self.world.now.steady < stack.pacing.yields_until;
        let must_give_way = operator_waits && run.policy.is_automatic();
        if !must_give_way && let Some(proposal) = stack.propose_scaling(&run.plan, &self.world, &mut Vec::new()) {
            run.record.continued_by =
                self.start_proposed(name, proposal, Start::BeforeRehearsal, Rehearsals::default());
        }
        if run.record.continued_by.is_none() {
            run.record.message =
                "a group with `grow` has yet to reach its size, and goes on when its nodes are online".into();
        }
    }

    /// Goes back to the last good revision, on the members and with the feeds' documents that it had.
    fn roll_back(&mut self, failed: &mut Run, name: &StackName, failed_revision: u32) {
        let Some(stack) = self.world.stacks.get(name).map(|stack| &stack.record) else { return };
        let Some(&good_revision) = stack.good_revisions.last() else { return };
        if good_revision == failed_revision {
            return;
        }
        // A newcomer that has never finished a run would stop the rollback too. It joins again afterwards.
        let mut membership = stack.good_membership.clone();
        for members in membership.values_mut() {
            members.retain(|node, _| !stack.reconcile.newcomers.contains(node));
        }
        let ahead = failed.started_on_nodes_ahead();
        let proposal = RunProposal {
            cause: Cause::AutomaticRollback { of: failed.record.id.clone() },
            what: format!("revision {failed_revision} failed"),
            membership,
            inputs: RunInputs { feeds: stack.reconcile.good_feeds.clone(), ahead, ..RunInputs::default() },
        };
        let request = self.world.request_after(&failed.record.id, proposal.what.clone());
        let id = request.id.clone();
        match self.launch_again(request, name, good_revision, proposal, Start::BeforeRehearsal) {
            Ok(()) => failed.record.rolled_back_by = Some(id),
            Err(refusal) => failed.record.message += &format!("; it cannot be rolled back: {refusal}"),
        }
    }
}
