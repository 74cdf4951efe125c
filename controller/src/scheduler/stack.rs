//! What the scheduler knows of one stack between its runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::claims::Claim;
use super::health::Condition;
use super::reconcile::Pacing;
use super::records::{Membership, Placement, ReconcileState, Record, RunInputs, StackRecord};
use super::{Effects, Now, Refusal, membership};
use crate::names::{NodeName, RunId, StackName, StepName};
use crate::plan::{GroupRule, Plan};

/// A stack keeps this many of its latest revisions, and as many of the good ones that led to its present state.
const REVISIONS_KEPT: usize = 20;

/// How many of the nodes that have left a stack it remembers.
const FORMER_MEMBERS: usize = 32;

pub struct Stack {
    pub record: StackRecord,
    /// Those of the current and the last good revision.
    pub(super) plans: BTreeMap<u32, Plan>,
    /// By node, and then by what the node calls the step.
    pub placements: BTreeMap<NodeName, BTreeMap<String, Placement>>,
    /// What its run is going to claim on each node, by step. Other stacks must keep off that too.
    pub(super) intents: BTreeMap<NodeName, Vec<(String, Vec<Claim>)>>,
    /// As each node last reported it: the step's id, and what differs.
    pub drift: BTreeMap<NodeName, Vec<(String, String)>>,
    /// Likewise, what is not up. A node has no entry until it has reported.
    pub(super) troubles: BTreeMap<NodeName, Vec<(String, String)>>,
    pub conditions: BTreeMap<NodeName, Condition>,
    pub(super) pacing: Pacing,
}

impl ReconcileState {
    /// Whether the node may be a member of the group at all.
    pub(super) fn admits(&self, rule: &GroupRule, node: &NodeName, dismissed: &BTreeSet<NodeName>) -> bool {
        !self.replaced.contains(node) && (rule.count.is_none() || !dismissed.contains(node))
    }

    /// What [`Self::former_members`] is once these nodes have left too.
    pub(super) fn former_members_with<'a>(&self, leavers: impl IntoIterator<Item = &'a NodeName>) -> Vec<NodeName> {
        let leavers: BTreeSet<_> = leavers.into_iter().collect();
        let earlier = self.former_members.iter().filter(|node| !leavers.contains(node));
        let mut former: Vec<_> = earlier.chain(leavers.iter().copied()).cloned().collect();
        former.split_off(former.len().saturating_sub(FORMER_MEMBERS))
    }

    /// Keeps only what is about these nodes.
    fn retain_members(&mut self, is_member: impl Fn(&NodeName) -> bool) {
        [&mut self.newcomers, &mut self.on_probation, &mut self.pending_replacement]
            .into_iter()
            .for_each(|nodes| nodes.retain(&is_member));
    }
}

impl Stack {
    pub(super) fn new(name: StackName, first_run: RunId) -> Self {
        Self::restore(StackRecord {
            name,
            incarnation: first_run.clone(),
            revisions: BTreeMap::new(),
            generation: 0,
            ahead: BTreeMap::new(),
            current: 0,
            good_revisions: Vec::new(),
            membership: BTreeMap::new(),
            good_membership: BTreeMap::new(),
            ids: BTreeMap::new(),
            steady: false,
            behind: BTreeSet::new(),
            last_run: first_run,
            outputs: None,
            reconcile: ReconcileState::default(),
            scope: Default::default(),
        })
    }

    pub(super) fn restore(record: StackRecord) -> Self {
        let (plans, placements, intents, drift, troubles, conditions, pacing) = Default::default();
        Self { record, plans, placements, intents, drift, troubles, conditions, pacing }
    }

    /// Destroyed, with nothing left on any node.
    pub fn is_gone(&self) -> bool {
        self.record.current == 0 && self.placements.is_empty()
    }

    pub(super) fn plan(&self, revision: u32) -> Option<Plan> {
        if revision == 0 { Some(Plan::empty()) } else { self.plans.get(&revision).cloned() }
    }

    pub(super) fn placement(&self, node: &str, step: &str) -> Option<&Placement> {
        self.placements.get(node)?.get(step)
    }

    pub(super) fn place(&mut self, node: &NodeName, step: &str, placement: Option<Placement>, effects: &mut Effects) {
        if self.placement(node, step) == placement.as_ref() {
            return;
        }
        let on_node = self.placements.entry(node.clone()).or_default();
        match &placement {
            Some(placement) => drop(on_node.insert(step.into(), placement.clone())),
            None => drop(on_node.remove(step)),
        }
        if on_node.is_empty() {
            self.placements.remove(node);
        }
        effects.records.push(Record::Placement {
            stack: self.record.name.clone(),
            node: node.clone(),
            step: step.into(),
            placement,
        });
    }

    pub(super) fn is_member(&self, node: &NodeName) -> bool {
        self.record.membership.values().any(|members| members.contains_key(node))
    }

    /// Whether the node is a member, or has something of the stack.
    pub(super) fn has(&self, node: &NodeName) -> bool {
        self.placements.contains_key(node) || self.is_member(node)
    }

    /// A node that `runs_on` may still vote, so a quorum must agree on its leaving before another takes its index.
    pub(super) fn forget(&mut self, node: &NodeName, runs_on: bool, effects: &mut Effects) {
        let (was_member, before) = (self.is_member(node), self.record.reconcile.clone());
        for step in self.placements.get(node).into_iter().flat_map(BTreeMap::keys).cloned().collect::<Vec<_>>() {
            self.place(node, &step, None, effects);
        }
        self.pacing.doubtful.remove(node);
        self.intents.remove(node);
        self.drift.remove(node);
        self.troubles.remove(node);
        effects.records.extend(
            self.conditions.remove(node).map(|_| Record::Condition(self.record.name.clone(), node.clone(), None)),
        );
        let StackRecord { membership, good_membership, reconcile, behind, ahead, .. } = &mut self.record;
        reconcile.retain_members(|other| other != node);
        reconcile.replaced.remove(node);
        reconcile.dismissed.remove(node);
        reconcile.allowed_losses.remove(node);
        if was_member {
            reconcile.former_members = reconcile.former_members_with([node]);
        }
        reconcile.stale = was_member.then(|| format!("{node} was removed")).or(reconcile.stale.take());
        let members = [membership, good_membership, &mut reconcile.proposed]
            .into_iter()
            .chain((!runs_on).then_some(&mut reconcile.agreed))
            .flat_map(|members| members.values_mut())
            .filter_map(|members| members.remove(node));
        if (members.count() > 0) | behind.remove(node) | ahead.remove(node).is_some() | (*reconcile != before) {
            effects.records.push(Record::Stack(self.record.clone()));
        }
    }

    /// When a run begins. A rollback goes back to the membership that an automatic run has left, so that is good at once.
    pub(super) fn set_membership(&mut self, membership: Membership, inputs: &RunInputs, is_automatic: bool) {
        let StackRecord { membership: current, good_membership, reconcile, .. } = &mut self.record;
        reconcile.former_members =
            reconcile.former_members_with(membership::difference(current, &membership).map(|(_, node)| node));
        if !is_automatic {
            reconcile.allowed_losses.clone_from(&inputs.allowed_losses);
        }
        if is_automatic {
            reconcile.newcomers.extend(membership::difference(&membership, current).map(|(_, node)| node.clone()));
            good_membership.clone_from(&membership);
        }
        if let Some((member, spare)) = &inputs.replacement {
            reconcile.replaced.insert(member.clone());
            reconcile.on_probation.insert(spare.clone());
            for (group, agreed) in &mut reconcile.agreed {
                let index = agreed
                    .remove(member)
                    .filter(|_| membership.get(group).is_some_and(|members| members.contains_key(spare)));
                agreed.extend(index.map(|index| (spare.clone(), index)));
            }
        }
        reconcile.retain_members(|node| membership.values().any(|members| members.contains_key(node)));
        let is_member = |node: &NodeName| membership.values().any(|members| members.contains_key(node));
        reconcile.replaced.retain(|node| !is_member(node));
        self.pacing.doubtful.retain(|node| !is_member(node));
        let steps = membership
            .iter()
            .filter(|(group, membership)| reconcile.agreed.get(*group).is_some_and(|agreed| agreed != *membership));
        reconcile.proposed.extend(steps.map(|(group, membership)| (group.clone(), membership.clone())));
        reconcile.spread = if is_automatic { reconcile.spread.max(inputs.spread) } else { Duration::ZERO };
        (reconcile.stale, *current) = (None, membership);
    }

    /// When a run has ended. `left_out` has the nodes that did not finish all of their tasks.
    pub(super) fn record_outcome(
        &mut self,
        plan: &Plan,
        left_out: &BTreeSet<NodeName>,
        succeeded: bool,
        is_automatic: bool,
    ) {
        let StackRecord { membership, reconcile, .. } = &mut self.record;
        reconcile.unfinished = is_automatic && !succeeded;
        reconcile.newcomers.retain(|node| left_out.contains(node));
        reconcile.replaced.retain(|node| self.placements.contains_key(node));
        reconcile.secret_outputs.retain(|id, _| self.placements.values().any(|placements| placements.contains_key(id)));
        reconcile.allowed_losses.retain(|node, ids| {
            ids.retain(|id| self.placements.get(node).is_some_and(|placements| placements.contains_key(id)));
            !ids.is_empty()
        });
        if left_out.is_subset(&reconcile.newcomers) || succeeded {
            reconcile.spread = Duration::ZERO;
        }
        if succeeded {
            reconcile.good_feeds.clone_from(&reconcile.feeds);
        }
        if succeeded && !is_automatic {
            reconcile.on_probation.clear();
        }
        let quorums = plan.groups.iter().filter(|_| succeeded).filter_map(|rule| membership.get_key_value(&rule.name));
        let agreed = quorums.filter(|(group, membership)| {
            !reconcile.agreed.contains_key(*group) || membership.keys().all(|node| !left_out.contains(node))
        });
        let agreed: Membership = agreed.map(|(group, membership)| (group.clone(), membership.clone())).collect();
        reconcile
            .proposed
            .retain(|group, _| !agreed.contains_key(group) && (!succeeded || membership.contains_key(group)));
        reconcile.agreed.extend(agreed);
        reconcile.agreed.retain(|group, _| !succeeded || membership.contains_key(group));
    }

    /// For an operator's run. It leaves room for a rollback of the last, and the time of day makes it later than the
    /// generations that a restore has lost.
    pub(super) fn next_generation(&mut self, now: Now) {
        let latest = std::mem::take(&mut self.record.ahead).into_values().fold(self.record.generation, i64::max);
        self.record.generation = latest.saturating_add(2).max(now.wall);
    }

    pub fn keeps(&self, revision: u32) -> Result<(), Refusal> {
        let StackRecord { name, revisions, .. } = &self.record;
        match revisions.range(revision..).next() {
            Some((kept, _)) if *kept == revision => Ok(()),
            Some(_) if revision > 0 => Err(Refusal::Unknown(format!(
                "revision {revision} of {name} is no longer kept, as only the last {REVISIONS_KEPT} are; deploy its files again"
            ))),
            _ => Err(Refusal::Unknown(format!(
                "{name} has no revision {revision}; `controller history {name}` lists them"
            ))),
        }
    }

    /// Gives the numbers of the revisions that are no longer kept.
    pub(super) fn drop_old_revisions(&mut self) -> Vec<u32> {
        let StackRecord { revisions, good_revisions, current, .. } = &mut self.record;
        good_revisions.drain(..good_revisions.len().saturating_sub(REVISIONS_KEPT));
        let oldest = revisions.keys().nth_back(REVISIONS_KEPT - 1).copied().unwrap_or(0);
        let old = revisions.extract_if(..oldest, |number, _| number != current && !good_revisions.contains(number));
        old.map(|(number, _)| number).collect()
    }

    pub(super) fn set_drift(&mut self, node: &NodeName, update: impl FnOnce(&mut Vec<(String, String)>)) {
        let drift = self.drift.entry(node.clone()).or_default();
        update(drift);
        if drift.is_empty() {
            self.drift.remove(node);
        }
    }

    /// What the nodes will call the steps of a new revision. A step keeps what it, or the step that it `was`, is called.
    pub(super) fn name_steps(&self, plan: &Plan) -> Vec<String> {
        let known = &self.record.ids;
        let in_plan = |name: &StepName| plan.steps.iter().any(|step| step.name == *name);
        let placed: BTreeSet<_> = self.placements.values().flat_map(BTreeMap::keys).collect();
        let mut ids: Vec<Option<String>> = vec![None; plan.steps.len()];
        let mut taken = BTreeSet::new();
        let mut assign = |pick: &dyn Fn(&crate::plan::StepPlan, &BTreeSet<String>) -> Option<String>| {
            for (step, id) in plan.steps.iter().zip(&mut ids).filter(|(_, id)| id.is_none()) {
                *id = pick(step, &taken).filter(|id| taken.insert(id.clone()));
            }
        };
        // Once the rename has happened, the old name may belong to another step.
        assign(&|step, _| {
            let was = step.was.as_ref().filter(|was| !known.contains_key(&step.name) || !in_plan(was))?;
            known.get(was).filter(|id| !known.contains_key(&step.name) || placed.contains(id)).cloned()
        });
        assign(&|step, _| known.get(&step.name).cloned());
        assign(&|step, taken| {
            let numbered = (2..).map(|number| format!("{}.{number}", step.name)).filter(|id| !placed.contains(id));
            [step.name.to_string()].into_iter().chain(numbered).find(|id| !taken.contains(id))
        });
        ids.into_iter().flatten().collect()
    }

    /// What the nodes call the steps of a revision that the stack has had.
    pub(super) fn ids_of(&self, revision: u32, plan: &Plan) -> Vec<String> {
        let renamed = self.record.revisions.get(&revision).map(|revision| &revision.renamed);
        plan.steps
            .iter()
            .map(|step| {
                renamed.and_then(|renamed| renamed.get(&step.name).cloned()).unwrap_or_else(|| step.name.to_string())
            })
            .collect()
    }

    /// The revision that `rollback` goes to when it is not told one: after a failure the last good one, and
    /// otherwise the one before that.
    pub fn revision_before(&self) -> Option<u32> {
        match self.record.good_revisions.as_slice() {
            [.., good] if !self.record.steady => Some(*good),
            [.., before, _] => Some(*before),
            _ => None,
        }
    }
}
