//! Ends runs, and starts what follows at once: a rollback, or a quorum's next step.
//!
//! What follows starts in the same commit as the end, so a crash cannot lose it.

use std::collections::BTreeMap;

use stoker_model::names::{NodeName, StackName};

use super::Runs;
use super::launch::{Start, emit_run_event};
use crate::records::{Cause, EventKind, Record, RunInputs, Subject, Verdict};
use crate::rehearsals::Rehearsals;
use crate::request::RunRequest;
use crate::run::Run;
use crate::stack::RunProposal;
use crate::{World, reconcile, stack};

impl Runs {
    pub(super) fn finish(&mut self, mut run: Run, world: &mut World) {
        world.disruptions.forget_waiting(&run.record.id);
        // They may be secret, and the run is kept for long.
        run.record.inputs.shared.values_mut().for_each(BTreeMap::clear);
        if let Subject::Stack { name, revision, .. } = run.record.subject.clone() {
            let now = world.now;
            emit_run_event(EventKind::RunEnded, &run.record, world);
            world.update_stack(Some(&name), |stack| stack.record_outcome(&run, now));
            stack::update_health(&name, false, world);
            match run.record.verdict {
                Some(Verdict::Succeeded) if run.record.inputs.partial => self.continue_growing(&mut run, &name, world),
                Some(Verdict::Failed | Verdict::TimedOut) if run.policy.rolls_back_on_failure => {
                    self.roll_back(&mut run, &name, revision, world)
                }
                _ => {}
            }
        }
        // Only resuming the run needs them, and in a large fleet they are megabytes.
        run.record.members = None;
        world.effects.store(Record::Run(run.record.clone()));
        self.just_ended = Some((run, world.now.steady));
    }

    /// Starts the next step of a group with `grow` that has yet to reach its size.
    fn continue_growing(&mut self, run: &mut Run, name: &StackName, world: &mut World) {
        let Some(stack) = world.stacks.get(name) else { return };
        let operator_waits = world.now.steady < stack.pacing.yields_until;
        let must_give_way = operator_waits && run.policy.is_automatic();
        if !must_give_way && let Some(proposal) = reconcile::propose_scaling(stack, &run.plan, world, &mut Vec::new()) {
            run.record.continued_by =
                self.start_proposed(name, proposal, Start::BeforeRehearsal, Rehearsals::default(), world);
        }
        if run.record.continued_by.is_none() {
            run.record.message =
                "a group with `grow` has yet to reach its size, and goes on when its nodes are online".into();
        }
    }

    /// Goes back to the last good revision, on the members and with the feeds' documents that it had.
    fn roll_back(&mut self, failed: &mut Run, name: &StackName, failed_revision: u32, world: &mut World) {
        let Some(stack) = world.stacks.get(name) else { return };
        let Some(&good_revision) = stack.record.good_revisions.last() else { return };
        if good_revision == failed_revision {
            return;
        }
        // A newcomer that has never finished a run would stop the rollback too. It joins again afterwards. A quorum
        // that has agreed on it keeps it, since a quorum changes only one step at a time.
        let mut membership = stack.members.good().clone();
        for (group, members) in &mut membership {
            let has_quorum = stack
                .plan(good_revision)
                .is_some_and(|plan| plan.groups.iter().any(|rule| rule.name == *group && rule.grow.is_some()));
            let is_voter = |node: &NodeName| has_quorum && stack.members.has_agreed_on(group, node);
            members.retain(|node, _| is_voter(node) || !stack.members.state(node).is_newcomer());
        }
        let ahead = failed.started_on_nodes_ahead();
        let proposal = RunProposal {
            cause: Cause::AutomaticRollback { of: failed.record.id.clone() },
            what: format!("revision {failed_revision} failed"),
            membership,
            inputs: RunInputs { feeds: stack.record.reconcile.good_feeds.clone(), ahead, ..RunInputs::default() },
        };
        let request = RunRequest::after(&failed.record.id, proposal.what.clone(), world);
        let id = request.id.clone();
        match self.launch_again(&request, name, good_revision, proposal, Start::BeforeRehearsal, world) {
            Ok(()) => failed.record.rolled_back_by = Some(id),
            Err(refusal) => failed.record.message += &format!("; it cannot be rolled back: {refusal}"),
        }
    }
}
