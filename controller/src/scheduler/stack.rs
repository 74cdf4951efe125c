//! What the scheduler knows of one stack between its runs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::claims::Claim;
use super::records::{Cause, Placement, Record, StackRecord};
use super::{Effects, Fleet, Now, Refusal};
use crate::names::{NodeName, RunId, StackName, StepName};
use crate::plan::Plan;

/// The pause after an unasked run doubles from the first to the second, and starts over after the third without one.
const UNASKED_PAUSES: (Duration, Duration, Duration) =
    (Duration::from_secs(5), Duration::from_secs(300), Duration::from_secs(900));

/// A stack keeps this many of its latest revisions, and as many of the good ones that led to its present state.
const REVISIONS_KEPT: usize = 20;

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
    /// No unasked run starts before then, on the steady clock.
    pub(super) quiet_until: Duration,
    unasked_runs: u32,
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
            trail: Vec::new(),
            seats: BTreeMap::new(),
            good_seats: BTreeMap::new(),
            ids: BTreeMap::new(),
            steady: false,
            behind: BTreeSet::new(),
            last_run: first_run,
            outputs: None,
        })
    }

    pub(super) fn restore(record: StackRecord) -> Self {
        let (plans, placements, intents, drift) = Default::default();
        Self { record, plans, placements, intents, drift, quiet_until: Duration::ZERO, unasked_runs: 0 }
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

    /// Whether the node is a member, or has something of the stack.
    pub(super) fn has(&self, node: &NodeName) -> bool {
        self.placements.contains_key(node) || self.record.seats.values().any(|seats| seats.contains_key(node))
    }

    pub(super) fn forget(&mut self, node: &NodeName, effects: &mut Effects) {
        for step in self.placements.get(node).into_iter().flat_map(BTreeMap::keys).cloned().collect::<Vec<_>>() {
            self.place(node, &step, None, effects);
        }
        self.intents.remove(node);
        self.drift.remove(node);
        let record = &mut self.record;
        let seated =
            record.seats.values_mut().chain(record.good_seats.values_mut()).filter_map(|seats| seats.remove(node));
        if (seated.count() > 0) | record.behind.remove(node) | record.ahead.remove(node).is_some() {
            effects.records.push(Record::Stack(record.clone()));
        }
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
        let StackRecord { revisions, trail, current, .. } = &mut self.record;
        trail.drain(..trail.len().saturating_sub(REVISIONS_KEPT));
        let oldest = revisions.keys().nth_back(REVISIONS_KEPT - 1).copied().unwrap_or(0);
        let old = revisions.extract_if(..oldest, |number, _| number != current && !trail.contains(number));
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
        match self.record.trail.as_slice() {
            [.., good] if !self.record.steady => Some(*good),
            [.., before, _] => Some(*before),
            _ => None,
        }
    }

    /// Why a run should start unasked, if one should.
    pub(super) fn wants_run(&self, fleet: &Fleet) -> Option<(Cause, String)> {
        let repairs = self.plans.get(&self.record.current).is_some_and(|plan| plan.repairs_drift);
        let returned = self.record.behind.iter().find(|node| fleet.is_online(node));
        let drifted = || {
            self.drift
                .iter()
                .filter(|(node, _)| repairs && fleet.is_online(node))
                .find_map(|(node, drift)| Some((node, drift.first()?)))
        };
        match returned {
            _ if !self.record.steady || !self.record.ahead.is_empty() => None,
            Some(node) => Some((Cause::CatchUp, format!("{node} returned"))),
            None => drifted().map(|(node, (_, what))| (Cause::Repair, format!("on {node}, {what}"))),
        }
    }

    /// After an unasked run, so that something that keeps undoing it is not fought without rest.
    pub(super) fn back_off(&mut self, now: Now) {
        let (first, longest, forget) = UNASKED_PAUSES;
        self.unasked_runs = if now.steady > self.quiet_until + forget { 0 } else { self.unasked_runs };
        self.quiet_until = now.steady + first.saturating_mul(2_u32.saturating_pow(self.unasked_runs)).min(longest);
        self.unasked_runs += 1;
    }
}
