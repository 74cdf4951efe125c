//! What the scheduler knows of one stack between its runs.

mod health;
mod pacing;
mod revisions;

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use stoker_model::job::TRAFFIC;
use stoker_model::names::{NodeName, RunId, StackName, some_of};
use stoker_model::step::Claim;
use stoker_plan::{GroupRule, Plan, Rollout, StepPlan};

pub(crate) use self::health::update_health;
use self::pacing::Pacing;
pub(crate) use self::pacing::RunProposal;
use crate::effects::{Effects, Refusal};
use crate::membership::Members;
use crate::placement::Placements;
use crate::records::{
    Candidate, Condition, MemberState, NO_REVISION, Placement, ReconcileState, Record, RemovalState, StackRecord,
};
use crate::{Fleet, Now};

/// How many of the nodes that have left a stack it remembers.
const FORMER_MEMBERS: usize = 32;

pub struct Stack {
    pub record: StackRecord,
    pub members: Members,
    pub placements: Placements,
    /// Each member's health.
    pub conditions: BTreeMap<NodeName, Condition>,
    /// As each node last reported it: the step's id, and what differs.
    pub drift: BTreeMap<NodeName, Vec<(String, String)>>,
    /// Likewise, what is not up. See [`Self::troubles_on`].
    pub(crate) troubles: HashMap<NodeName, Vec<(String, String)>>,
    /// Those of the current and the last good revision.
    pub(crate) plans: BTreeMap<u32, Plan>,
    /// What its run is going to claim on each node, by step. Other stacks must keep off that too.
    pub(crate) intents: BTreeMap<NodeName, Vec<(String, Vec<Claim>)>>,
    pub(crate) pacing: Pacing,
}

impl Stack {
    pub(crate) fn new(name: StackName, first_run: RunId) -> Self {
        Self::restore(StackRecord {
            name,
            incarnation: first_run.clone(),
            revisions: BTreeMap::new(),
            generation: 0,
            current: NO_REVISION,
            good_revisions: Vec::new(),
            candidate: None,
            once_per: Default::default(),
            ids: BTreeMap::new(),
            allows_automatic_runs: false,
            has_unfinished_rollback: false,
            last_run: first_run,
            outputs: None,
            neighbours: BTreeMap::new(),
            reconcile: ReconcileState::default(),
            scope: Default::default(),
        })
    }

    pub(crate) fn restore(record: StackRecord) -> Self {
        Self {
            members: Members::default(),
            placements: Placements::new(record.name.clone()),
            conditions: BTreeMap::new(),
            drift: BTreeMap::new(),
            troubles: HashMap::default(),
            plans: BTreeMap::new(),
            intents: BTreeMap::new(),
            pacing: Pacing::default(),
            record,
        }
    }

    /// Stores its record, and those of its members that have changed.
    pub(crate) fn store(&mut self, effects: &mut Effects) {
        self.store_members(effects);
        effects.store(Record::Stack(self.record.clone()));
    }

    pub(crate) fn store_members(&mut self, effects: &mut Effects) {
        for (node, member) in self.members.take_unstored() {
            effects.store(Record::Member(self.record.name.clone(), node, member));
        }
    }

    /// Destroyed, with nothing left on any node.
    pub fn is_gone(&self) -> bool {
        self.record.current == NO_REVISION && self.placements.is_empty()
    }

    /// Whether automatic runs are paused.
    pub fn is_paused(&self) -> bool {
        !self.record.allows_automatic_runs || self.members.ahead().next().is_some()
    }

    pub(crate) fn may_reconcile(&self, now: Now) -> bool {
        !self.is_paused() && self.pacing.yields_until <= now.steady
    }

    /// Those of its current and its last good revision, by number.
    pub fn plans(&self) -> &BTreeMap<u32, Plan> {
        &self.plans
    }

    pub(crate) fn plan(&self, revision: u32) -> Option<Plan> {
        if revision == NO_REVISION { Some(Plan::empty()) } else { self.plans.get(&revision).cloned() }
    }

    pub fn current_plan(&self) -> Option<&Plan> {
        self.plans.get(&self.record.current)
    }

    /// The rollout rules of a step of the current revision. A step that has left the revision has the defaults.
    pub(crate) fn rollout_of(&self, id: &str) -> Rollout {
        self.current_step(id).map(|(_, step)| step.rollout()).unwrap_or_default()
    }

    /// Whether the step's groups are all without `count` and `grow`. That holds of a step that has left the revision.
    pub(crate) fn is_elastic(&self, id: &str) -> bool {
        self.current_step(id).is_none_or(|(plan, step)| plan.is_elastic(step))
    }

    /// Whether one of the step's groups has `grow`.
    pub(crate) fn is_quorum(&self, id: &str) -> bool {
        self.current_step(id).is_some_and(|(plan, step)| plan.is_quorum(step))
    }

    fn current_step(&self, id: &str) -> Option<(&Plan, &StepPlan)> {
        let plan = self.current_plan()?;
        let step = plan.steps.iter().find(|step| self.record.ids.get(&step.name).is_some_and(|known| known == id))?;
        Some((plan, step))
    }

    /// Gives `None` if the node has neither reported nor finished a task yet.
    pub(crate) fn troubles_on(&self, node: &str, fleet: &Fleet) -> Option<&[(String, String)]> {
        match self.troubles.get(node) {
            Some(troubles) => Some(troubles),
            None => fleet.node(node)?.has_reported.then_some(&[]),
        }
    }

    /// For a node's report, which covers every stack. Most stacks are not on most nodes, and keep no entry for those.
    pub(crate) fn set_troubles(&mut self, node: &NodeName, troubles: Vec<(String, String)>) {
        if troubles.is_empty() {
            self.troubles.remove(node);
        } else {
            self.troubles.insert(node.clone(), troubles);
        }
    }

    /// Whether the node has said that the step is not healthy. Gives `None` as [`Self::troubles_on`] does.
    pub(crate) fn is_reported_unhealthy(&self, node: &str, id: &str, fleet: &Fleet) -> Option<bool> {
        Some(self.troubles_on(node, fleet)?.iter().any(|(step, _)| step == id))
    }

    /// Whether a job is running under the stack's name.
    pub fn is_job(&self) -> bool {
        self.record.revisions.get(&self.record.current).is_some_and(|revision| revision.is_job)
    }

    /// The revision that awaits promotion. It must be the `expected` one, if there is such.
    pub fn candidate(&self, expected: Option<u32>) -> Result<&Candidate, Refusal> {
        let name = &self.record.name;
        let none = || Refusal::NotNow(format!("no revision of {name} awaits promotion"));
        let candidate = self.record.candidate.as_deref().ok_or_else(none)?;
        let waiting = candidate.run.subject.revision();
        match expected {
            Some(expected) if expected != waiting => Err(Refusal::NotNow(format!(
                "revision {waiting} of {name} awaits promotion, and not revision {expected}"
            ))),
            _ => Ok(candidate),
        }
    }

    /// The revision that an operator has last deployed, or gone back to.
    pub fn latest_revision(&self) -> u32 {
        self.record.candidate.as_ref().map_or(self.record.current, |candidate| candidate.run.subject.revision())
    }

    /// The node's steps that are from the revision which awaits promotion.
    pub fn canary_steps(&self, node: &str) -> Option<&BTreeSet<String>> {
        self.record.candidate.as_ref()?.canary_steps.get(node)
    }

    pub(crate) fn is_canary_step(&self, node: &str, id: &str) -> bool {
        self.canary_steps(node).is_some_and(|steps| steps.contains(id))
    }

    /// Whether the step's services are meant to run on the node, at least once a maintenance is over.
    pub(crate) fn is_meant_to_run(&self, node: &str, placement: &Placement) -> bool {
        !placement.state.is_stopped() || (self.is_member(node) && !placement.state.is_kept())
    }

    pub(crate) fn is_member(&self, node: &str) -> bool {
        self.members.state(node).is_member()
    }

    /// Whether the node is a member, or has something of the stack.
    pub fn has(&self, node: &str) -> bool {
        self.placements.has_node(node) || self.is_member(node)
    }

    /// A node is in at most one group with a `count`.
    pub(crate) fn counted_group_of(&self, node: &str) -> Option<&GroupRule> {
        let mut rules = self.current_plan()?.groups.iter();
        rules.find(|rule| rule.count.is_some() && self.members.group(&rule.name).contains_key(node))
    }

    /// Whether an automatic run may have the node in the group.
    pub(crate) fn admits(&self, rule: &GroupRule, node: &str) -> bool {
        let is_dismissed = rule.count.is_some() && self.record.reconcile.dismissed.contains(node);
        !is_dismissed && self.members.state(node) != MemberState::Replaced
    }

    /// What [`ReconcileState::former_members`] is once these nodes have left too.
    pub(crate) fn former_members_with<'a>(&self, leavers: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeName> {
        let leavers: BTreeSet<_> = leavers.into_iter().collect();
        let earlier = self.record.reconcile.former_members.iter().filter(|node| !leavers.contains(node));
        let mut former: Vec<_> = earlier.chain(leavers.iter().copied()).cloned().collect();
        former.split_off(former.len().saturating_sub(FORMER_MEMBERS))
    }

    /// The ids of the stack's own sets of secrets, apart from what only some node has.
    pub fn own_secrets(&self) -> impl Iterator<Item = &String> {
        let of_revisions = self.record.revisions.values().filter_map(|revision| revision.secrets.as_ref());
        of_revisions.chain(self.record.reconcile.secret_outputs.values()).chain(&self.record.reconcile.one_off_secrets)
    }

    /// Why a member is not replaced or a place not filled, and what waits for an operator.
    pub(crate) fn notices(&self, fleet: &Fleet) -> Vec<String> {
        let mut notices = Vec::from_iter(self.record.reconcile.notices.iter().cloned());
        notices.extend(self.pacing.standing_refusal().map(String::from));
        let balancers = self.placements.balancers().map(|(node, ..)| &**node);
        let outdated = some_of(balancers.filter(|node| !fleet.has_ability(node, TRAFFIC)));
        if !outdated.is_empty() {
            notices.push(format!("the agent on {outdated} is too old to take members out of traffic; upgrade it with the module upgrade-agent"));
        }
        let kept = || self.placements.iter().filter(|(.., placement)| placement.state.removal == RemovalState::Kept);
        if kept().next().is_some() {
            let steps = some_of(kept().map(|(.., placement)| placement.name.as_str()));
            let nodes = some_of(kept().map(|(node, ..)| &**node));
            notices.push(format!(
                "waiting for an operator: {steps} should leave {nodes}; the services are stopped and the rest is kept until a deploy with --allow-removal"
            ));
        }
        notices
    }

    /// Tells an operator what the stack will do about a command.
    pub(crate) fn consequence(&self, what: &str) -> String {
        let later = if self.is_paused() { " (once a deploy has succeeded)" } else { "" };
        format!("{}: {what}{later}", self.record.name)
    }

    pub(crate) fn set_drift(&mut self, node: &NodeName, update: impl FnOnce(&mut Vec<(String, String)>)) {
        let mut drift = self.drift.remove(node).unwrap_or_default();
        update(&mut drift);
        if !drift.is_empty() {
            self.drift.insert(node.clone(), drift);
        }
    }

    /// For a node that has been removed from the fleet. `runs_on` says that it was online then.
    pub(crate) fn forget(&mut self, node: &NodeName, runs_on: bool, effects: &mut Effects) {
        self.placements.update_node(node, effects, |_| None);
        self.pacing.doubtful.remove(node);
        self.intents.remove(node);
        let had_neighbours = self.record.neighbours.remove(node).is_some();
        self.drift.remove(node);
        self.troubles.remove(node);
        if self.conditions.remove(node).is_some() {
            effects.store(Record::Condition(self.record.name.clone(), node.clone(), None));
        }

        if self.is_member(node) {
            self.record.reconcile.former_members = self.former_members_with([node]);
            self.record.reconcile.stale = Some(format!("{node} was removed"));
        }
        let was_dismissed = self.record.reconcile.dismissed.remove(node);
        let was_canary = self.record.candidate.as_mut().is_some_and(|it| it.canary_steps.remove(node).is_some());
        let had_losses = self.record.reconcile.allowed_losses.remove(node).is_some();
        self.members.forget(node, runs_on);
        if was_dismissed || was_canary || had_losses || had_neighbours || self.members.has_unstored() {
            self.store(effects);
        }
    }
}
