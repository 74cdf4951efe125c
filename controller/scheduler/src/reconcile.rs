//! The runs that nobody asks for. From time to time each stack is held against the fleet and the feeds, and what
//! differs starts an ordinary run of its current revision. So nothing is queued, and nothing can be lost.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use stoker_model::names::{NodeName, RunId, StackName};
use stoker_model::problem::Problem;
use stoker_plan::{GroupRule, Plan, RenderReply, RenderRequest};

use super::healing::{Notice, Replacement};
use super::launch::Start;
use super::pacing::RunProposal;
use super::records::{Cause, RunInputs};
use super::stack::Stack;
use super::ticket::Owner;
use super::{Node, Now, Refusal, Rehearsals, RunRequest, Scheduler, World, membership};

/// A review looks at every node, so a large fleet is reviewed less often.
const MIN_REVIEW_INTERVAL: Duration = Duration::from_millis(500);
const REVIEW_INTERVAL_PER_NODE: Duration = Duration::from_micros(500);

/// If a review is later than this, the controller was as good as down.
const LOOKED_AWAY: Duration = Duration::from_secs(10);

/// How long a run that cannot be laid out, or the newcomer that was the cause, is left alone.
const AFTER_REFUSAL: Duration = Duration::from_secs(60);

impl Stack {
    /// Whether automatic runs are paused.
    pub fn is_paused(&self) -> bool {
        !self.record.steady || !self.record.ahead.is_empty()
    }

    fn may_reconcile(&self, now: Now) -> bool {
        !self.is_paused() && self.pacing.yields_until <= now.steady
    }

    /// Whether an automatic run may add the node to the group.
    pub(super) fn may_join(&self, rule: &GroupRule, node: &Node) -> bool {
        let reconcile = &self.record.reconcile;
        let name = &node.record.name;
        node.offline_since.is_none()
            && reconcile.admits(rule, name, &reconcile.dismissed)
            && !reconcile.pending_replacement.contains(name)
            && !self.pacing.unfit.contains_key(name)
    }

    /// The membership that the fleet calls for, before any `grow`. Only the newcomers that `may_come` are thought of.
    pub(super) fn wanted_membership(
        &self,
        plan: &Plan,
        world: &World,
        may_come: impl Fn(&NodeName) -> bool,
    ) -> membership::Selection {
        let membership = &self.record.membership;
        let reconcile = &self.record.reconcile;
        membership::choose(&plan.groups, membership, world, |rule, node| {
            let name = &node.record.name;
            match membership.get(&rule.name).is_some_and(|members| members.contains_key(name)) {
                true => reconcile.admits(rule, name, &reconcile.dismissed),
                false => self.may_join(rule, node) && may_come(name),
            }
        })
    }

    fn proposal(&self, cause: Cause, what: String) -> RunProposal {
        let reconcile = &self.record.reconcile;
        let inputs = RunInputs {
            dismissed: reconcile.dismissed.clone(),
            feeds: reconcile.feeds.clone(),
            ..RunInputs::default()
        };
        RunProposal { cause, what, membership: self.record.membership.clone(), inputs }
    }

    fn propose_replacement(&self, rule: &GroupRule, Replacement { member, spare, reason }: Replacement) -> RunProposal {
        let mut proposal = self.proposal(Cause::Replace, format!("{spare} replaces {member}: {reason}"));
        for (group, membership) in &mut proposal.membership {
            let index = membership.remove(&member).filter(|_| *group == rule.name);
            membership.extend(index.map(|index| (spare.clone(), index)));
        }
        proposal.inputs.replacement = Some((member, spare));
        proposal
    }

    pub(super) fn propose_scaling(&self, plan: &Plan, world: &World, notices: &mut Vec<Notice>) -> Option<RunProposal> {
        let current = &self.record.membership;
        let mut wanted = self.wanted_membership(plan, world, |_| true);
        for (rule, lacking) in plan.groups.iter().zip(&wanted.lacking).filter(|(rule, _)| rule.count.is_some()) {
            let members = wanted.membership.get(&rule.name).into_iter().flat_map(BTreeMap::keys);
            let lacking = lacking + members.filter(|node| self.pacing.doubtful.contains(*node)).count();
            let message = || format!("the group {} lacks {lacking} of its nodes", rule.name);
            notices.extend((lacking > 0).then(|| Notice::needs_spare(rule, None, message())));
        }
        if let Some(count) = self.pacing.admitted {
            let first: BTreeSet<_> =
                membership::difference(&wanted.membership, current).map(|(_, node)| node.clone()).take(count).collect();
            wanted = self.wanted_membership(plan, world, |node| first.contains(node));
        }
        let mut membership = wanted.membership;
        let partial =
            membership::limit_quorum_step(&plan.groups, &self.record.reconcile, &mut membership, &world.fleet);
        // A quorum does not change while a member that stays could not be told.
        for (group, present) in
            plan.groups.iter().filter(|rule| rule.grow.is_some()).filter_map(|rule| current.get_key_value(&rule.name))
        {
            let stays = |node: &&NodeName| membership.get(group).is_some_and(|members| members.contains_key(*node));
            if present.keys().filter(stays).any(|node| !world.fleet.is_online(node)) {
                membership.insert(group.clone(), present.clone());
            }
        }
        let joins = membership::difference(&membership, current).map(|(group, node)| format!("{node} joins {group}"));
        let mut moves: Vec<_> = joins
            .chain(membership::difference(current, &membership).map(|(group, node)| format!("{node} leaves {group}")))
            .collect();
        let more = moves.drain(moves.len().min(5)..).count();
        moves.extend((more > 0).then(|| format!("and {more} more")));
        let what: Vec<_> = self.record.reconcile.stale.iter().cloned().chain(moves).collect();
        let proposal = self.proposal(Cause::Scale, what.join(", "));
        (!what.is_empty()).then_some(RunProposal {
            membership,
            inputs: RunInputs { partial, ..proposal.inputs },
            ..proposal
        })
    }

    fn propose_feed_update(&self, world: &World) -> Option<RunProposal> {
        let mut proposal = self.proposal(Cause::Feed, String::new());
        let mut news = Vec::new();
        for (name, pinned) in &mut proposal.inputs.feeds {
            if let Some(feed) = world.feeds.get(name)
                && let Some((latest, _)) = feed.good.as_ref().filter(|(latest, _)| latest != pinned)
            {
                pinned.clone_from(latest);
                proposal.inputs.spread = proposal.inputs.spread.max(feed.max_random_wait);
                news.push(format!("the feed {name} changed to {}", &latest[..8]));
            }
        }
        (!news.is_empty()).then(|| RunProposal { what: news.join(", "), ..proposal })
    }

    fn propose_repeat(&self, plan: &Plan, world: &World) -> Option<RunProposal> {
        let drifted = self.drift.iter().filter(|(node, _)| plan.repairs_drift && world.fleet.is_online(node));
        let mut drift = drifted
            .filter(|(node, _)| self.is_member(node))
            .flat_map(|(node, drift)| drift.iter().map(move |(_, what)| (node, what)));
        let runs_on = |node: &&NodeName| {
            let mut placements = self.placements.get(*node).into_iter().flat_map(BTreeMap::values);
            world.fleet.is_online(node) && placements.any(|placement| !placement.stopped)
        };
        let replaced = self.record.reconcile.replaced.iter().find(runs_on);
        let is_urgent = replaced
            .and_then(|node| world.fleet.node(node))
            .is_some_and(|node| node.online_since > self.pacing.quiet_since);
        match replaced.or_else(|| self.record.behind.iter().find(|node| world.fleet.is_online(node))) {
            _ if world.now.steady < self.pacing.quiet_until && !is_urgent => None,
            _ if self.record.reconcile.unfinished => {
                let mut proposal =
                    self.proposal(Cause::CatchUp, format!("another try after the run {}", self.record.last_run));
                proposal.inputs.spread = self.record.reconcile.spread;
                Some(proposal)
            }
            Some(node) => Some(self.proposal(Cause::CatchUp, format!("{node} returned"))),
            None => drift.next().map(|(node, what)| self.proposal(Cause::Repair, format!("on {node}, {what}"))),
        }
    }

    /// The runs that are due, the most urgent first.
    fn proposals(&self, plan: &Plan, world: &World, notices: &mut Vec<Notice>) -> Vec<RunProposal> {
        let mut proposals = Vec::new();
        for rule in &plan.groups {
            let replacement = self.replacement(rule, plan, world, notices);
            proposals.extend(replacement.map(|replacement| self.propose_replacement(rule, replacement)));
        }
        proposals.extend(
            [
                self.propose_scaling(plan, world, notices),
                self.propose_feed_update(world),
                self.propose_repeat(plan, world),
            ]
            .into_iter()
            .flatten(),
        );
        proposals
    }
}

impl Scheduler {
    pub(super) fn review(&mut self) {
        let now = self.world.now;
        let pause = MIN_REVIEW_INTERVAL.max(REVIEW_INTERVAL_PER_NODE * self.world.fleet.nodes().len() as u32);
        let Some(late) = now.steady.checked_sub(self.reviewed + pause) else { return };
        self.reviewed = now.steady;
        for name in self.world.stacks.keys().cloned().collect::<Vec<_>>() {
            let running =
                self.world.stacks.get(&name).is_some_and(|stack| self.runs.contains_key(&stack.record.last_run));
            self.world.update_health(&name, running);
            let Some(stack) = self.world.stacks.get_mut(&name) else { continue };
            let Some(plan) = stack.plan(stack.record.current) else { continue };
            stack.hold_timers(&plan, |node| late > LOOKED_AWAY || self.world.disrupted.contains_key(node), now);
            stack.pacing.unfit.retain(|_, until| *until > now.steady);
            stack.pacing.refused.retain(|_, until| *until > now.steady);
            if !running && stack.may_reconcile(now) && stack.pacing.rehearsing.is_none() {
                self.reconcile_stack(&name, &plan);
            }
        }
    }

    fn reconcile_stack(&mut self, name: &StackName, plan: &Plan) {
        let Some(stack) = self.world.stacks.get(name) else { return };
        let mut notices = Vec::new();
        let mut proposals = stack.proposals(plan, &self.world, &mut notices);
        let now = self.world.now.steady;
        // Just after a start, neither the members' failures nor the spares are known.
        if self.world.fleet.has_had_time_to_dial(self.world.now) {
            self.publish_notices(name, notices);
        }
        let Some(stack) = self.world.stacks.get_mut(name) else { return };
        let scaling = proposals.iter().find(|proposal| proposal.cause == Cause::Scale);
        let newcomers = scaling
            .map_or(0, |proposal| membership::difference(&proposal.membership, &stack.record.membership).count());
        let gathered = stack.pacing.has_gathered(newcomers, now);
        proposals.retain(|proposal| {
            (gathered || proposal.cause != Cause::Scale) && !stack.pacing.refused.contains_key(&proposal.what)
        });
        if let Some(proposal) = proposals.into_iter().next() {
            self.start_proposed(name, proposal, Start::AfterRehearsal, Rehearsals::default());
        }
    }

    /// Starts the run that has been rehearsed, if it is still due.
    pub(super) fn proposal_rehearsed(&mut self, name: &StackName, reply: Result<RenderReply, Problem>) {
        let rehearsing = self.world.stacks.get_mut(name).and_then(|stack| stack.pacing.rehearsing.take());
        let Some((_, context, proposal)) = rehearsing else { return };
        let Some(stack) = self.world.stacks.get(name) else { return };
        let Some(plan) = stack.plan(stack.record.current) else { return };
        // Further nodes may have come meanwhile. But a member that is to stay after all must not lose its steps.
        let leavers = BTreeSet::from_iter(membership::difference(&stack.record.membership, &proposal.membership));
        let is_same = |due: &RunProposal| {
            due.cause == proposal.cause
                && due.inputs.replacement == proposal.inputs.replacement
                && membership::difference(&due.membership, &proposal.membership)
                    .all(|member| !leavers.contains(&member))
        };
        if stack.may_reconcile(self.world.now)
            && stack.proposals(&plan, &self.world, &mut Vec::new()).iter().any(is_same)
        {
            let mut rehearsals = Rehearsals::default();
            rehearsals.add(context, reply);
            self.start_proposed(name, proposal, Start::AfterRehearsal, rehearsals);
        }
    }

    /// Gives the run's id, if it has started.
    pub(super) fn start_proposed(
        &mut self,
        name: &StackName,
        proposal: RunProposal,
        start: Start,
        rehearsals: Rehearsals,
    ) -> Option<RunId> {
        let is_rehearsed = rehearsals.latest().is_some();
        let record = &self.world.stacks.get(name)?.record;
        let newcomers: BTreeSet<_> =
            membership::difference(&proposal.membership, &record.membership).map(|(_, node)| node.clone()).collect();
        let request = self.world.request_after(&record.last_run, proposal.what.clone());
        let revision = record.current;
        let what = proposal.what.clone();
        let id = request.id.clone();
        let until = self.world.now.steady + AFTER_REFUSAL;
        let refusal =
            match self.launch_again(RunRequest { rehearsals, ..request }, name, revision, proposal.clone(), start) {
                // The members have changed meanwhile, so the next review starts from the fleet as it is then.
                Err(Refusal::Unrehearsed(_)) if is_rehearsed => return None,
                Err(Refusal::Unrehearsed(context)) => {
                    let render = RenderRequest::rehearsal(context.clone());
                    let ticket = self.world.request_render(Owner::Stack(name.clone()), render);
                    self.world.stacks.get_mut(name)?.pacing.rehearsing = Some((ticket, context, proposal));
                    return None;
                }
                launched => launched.err(),
            };
        let pacing = &mut self.world.stacks.get_mut(name)?.pacing;
        pacing.admitted = Some(newcomers.len() / 2).filter(|half| *half > 0 && refusal.is_some());
        let Some(refusal) = refusal else {
            pacing.gathering = None;
            return Some(id);
        };
        if pacing.admitted.is_none() {
            pacing.doubtful.extend(newcomers.iter().cloned());
            pacing.unfit.extend(newcomers.into_iter().map(|node| (node, until)));
            pacing.refused.insert(what.clone(), until);
            let message = format!("{name}: no run can start for this: {what}; {refusal}");
            if std::mem::replace(&mut pacing.last_refusal, message.clone()) != message {
                self.world.emit("run.refused", &[("stack", name)], message);
            }
        }
        None
    }

    fn publish_notices(&mut self, name: &StackName, notices: Vec<Notice>) {
        let Some(known) = self.world.stacks.get(name).map(|stack| stack.record.reconcile.notices.clone()) else {
            return;
        };
        let messages: BTreeSet<_> = notices.iter().map(|notice| notice.message.clone()).collect();
        if messages != known {
            self.world.update_stack(Some(name), |stack| stack.record.reconcile.notices = messages);
        }
        for Notice { kind, about, message } in notices.into_iter().filter(|notice| !known.contains(&notice.message)) {
            let about: Vec<_> =
                about.iter().map(|(key, value)| (*key, value.as_str())).chain([("stack", &**name)]).collect();
            self.world.emit(kind, &about, format!("{name}: {message}"));
        }
    }
}
