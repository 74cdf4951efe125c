//! What the scheduler knows of one stack between its runs.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::names::{NodeName, RunId, StackName, StepName};
use stoker_model::step::Claim;
use stoker_plan::{GroupRule, Plan};

use super::pacing::Pacing;
use super::records::{Condition, NO_REVISION, Placement, ReconcileState, Record, RevisionRecord, StackRecord};
use super::{Effects, Now, Refusal, membership};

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

pub(super) struct Registered {
    pub number: u32,
    pub is_new: bool,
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
    pub(super) fn retain_members(&mut self, is_member: impl Fn(&NodeName) -> bool) {
        self.newcomers.retain(&is_member);
        self.on_probation.retain(&is_member);
        self.pending_replacement.retain(&is_member);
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
            current: NO_REVISION,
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
        Self {
            record,
            plans: BTreeMap::new(),
            placements: BTreeMap::new(),
            intents: BTreeMap::new(),
            drift: BTreeMap::new(),
            troubles: BTreeMap::new(),
            conditions: BTreeMap::new(),
            pacing: Pacing::default(),
        }
    }

    /// Destroyed, with nothing left on any node.
    pub fn is_gone(&self) -> bool {
        self.record.current == NO_REVISION && self.placements.is_empty()
    }

    pub(super) fn plan(&self, revision: u32) -> Option<Plan> {
        if revision == NO_REVISION { Some(Plan::empty()) } else { self.plans.get(&revision).cloned() }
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
        let steps: Vec<_> = self.placements.get(node).into_iter().flat_map(BTreeMap::keys).cloned().collect();
        for step in steps {
            self.place(node, &step, None, effects);
        }
        self.pacing.doubtful.remove(node);
        self.intents.remove(node);
        self.drift.remove(node);
        self.troubles.remove(node);
        if self.conditions.remove(node).is_some() {
            effects.records.push(Record::Condition(self.record.name.clone(), node.clone(), None));
        }

        let was_member = self.is_member(node);
        let before = self.record.clone();
        let record = &mut self.record;
        if was_member {
            record.reconcile.former_members = record.reconcile.former_members_with([node]);
            record.reconcile.stale = Some(format!("{node} was removed"));
        }
        record.behind.remove(node);
        record.ahead.remove(node);
        record.reconcile.retain_members(|other| other != node);
        record.reconcile.replaced.remove(node);
        record.reconcile.dismissed.remove(node);
        record.reconcile.allowed_losses.remove(node);
        membership::remove(&mut record.membership, node);
        membership::remove(&mut record.good_membership, node);
        membership::remove(&mut record.reconcile.proposed, node);
        if !runs_on {
            membership::remove(&mut record.reconcile.agreed, node);
        }
        if *record != before {
            effects.records.push(Record::Stack(record.clone()));
        }
    }

    /// Gives the revision its number. Files that are those of the current or the latest revision keep its number.
    pub(super) fn register_revision(&mut self, digest: String, plan: &Plan, ids: &[String]) -> Registered {
        let mut renamed = BTreeMap::new();
        for (step, id) in plan.steps.iter().zip(ids) {
            if *step.name != **id {
                renamed.insert(step.name.clone(), id.clone());
            }
        }
        let revisions = &mut self.record.revisions;
        let latest = revisions.keys().next_back().copied().unwrap_or(0);
        for number in [self.record.current, latest] {
            if revisions.get(&number).is_some_and(|known| known.digest == digest && known.renamed == renamed) {
                return Registered { number, is_new: false };
            }
        }
        revisions.insert(latest + 1, RevisionRecord { digest, renamed, secrets: None, scope: Default::default() });
        Registered { number: latest + 1, is_new: true }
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
        let mut assign = |pick: &dyn Fn(&stoker_plan::StepPlan, &BTreeSet<String>) -> Option<String>| {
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
