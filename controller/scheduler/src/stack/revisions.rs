//! A stack's revisions: their numbers, which are kept, and what the nodes call their steps.

use stoker_model::names::StepName;
use stoker_plan::{Plan, StepPlan};

use super::Stack;
use crate::effects::Refusal;
use crate::records::{RevisionRecord, StackRecord};
use crate::stack::BTreeSet;
use crate::{AccessScope, BTreeMap};

/// A stack keeps this many of its latest revisions, and as many of the good ones that led to its present state.
const REVISIONS_KEPT: usize = 20;

pub(crate) struct Registered {
    pub number: u32,
    pub is_new: bool,
}

impl Stack {
    /// Gives the revision its number. Files that are those of the current or the latest revision keep its number.
    pub(crate) fn register_revision(&mut self, digest: String, plan: &Plan, ids: &[String]) -> Registered {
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
        revisions.insert(
            latest + 1,
            RevisionRecord { digest, renamed, secrets: None, scope: Default::default(), is_job: false },
        );
        Registered { number: latest + 1, is_new: true }
    }

    pub fn keeps(&self, revision: u32) -> Result<(), Refusal> {
        let StackRecord { name, revisions, .. } = &self.record;
        match revisions.range(revision..).next() {
            Some((kept, record)) if *kept == revision && record.is_job => Err(Refusal::Invalid(format!(
                "revision {revision} of {name} is a job; repeat it with `controller run`"
            ))),
            Some((kept, _)) if *kept == revision => Ok(()),
            Some(_) if revision > 0 => Err(Refusal::Unknown(format!(
                "revision {revision} of {name} is no longer kept, as only the last {REVISIONS_KEPT} are; deploy its files again"
            ))),
            _ => Err(Refusal::Unknown(format!(
                "{name} has no revision {revision}; `controller history {name}` lists them"
            ))),
        }
    }

    /// The kept ones in the access scope, from its oldest good revision on, or only the latest if none is good. The oldest comes first.
    pub fn revisions_since_destroy(&self, access: &AccessScope) -> Vec<u32> {
        let StackRecord { revisions, good_revisions, .. } = &self.record;
        let first = good_revisions.iter().min().or(revisions.keys().next_back()).copied().unwrap_or_default();
        revisions
            .range(first..)
            .filter(|(_, revision)| !revision.is_job && access.covers(&revision.scope))
            .map(|(number, _)| *number)
            .collect()
    }

    /// Gives the numbers of the revisions that are no longer kept.
    pub(crate) fn drop_old_revisions(&mut self) -> Vec<u32> {
        let StackRecord { revisions, good_revisions, current, .. } = &mut self.record;
        good_revisions.drain(..good_revisions.len().saturating_sub(REVISIONS_KEPT));
        let oldest = revisions.keys().nth_back(REVISIONS_KEPT - 1).copied().unwrap_or(0);
        let old = revisions.extract_if(..oldest, |number, _| number != current && !good_revisions.contains(number));
        old.map(|(number, _)| number).collect()
    }

    /// What the nodes will call the steps of a new revision. A step keeps what it, or the step that it `was`, is called.
    pub(crate) fn name_steps(&self, plan: &Plan) -> Vec<String> {
        let known = &self.record.ids;
        let in_plan = |name: &StepName| plan.steps.iter().any(|step| step.name == *name);
        let placed: BTreeSet<_> = self.placements.iter().map(|(_, id, _)| id).collect();
        let mut ids: Vec<Option<String>> = vec![None; plan.steps.len()];
        let mut taken = BTreeSet::new();
        let mut assign = |pick: &dyn Fn(&StepPlan, &BTreeSet<String>) -> Option<String>| {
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
    pub(crate) fn ids_of(&self, revision: u32, plan: &Plan) -> Vec<String> {
        let renamed = self.record.revisions.get(&revision).map(|revision| &revision.renamed);
        plan.steps
            .iter()
            .map(|step| {
                renamed.and_then(|renamed| renamed.get(&step.name).cloned()).unwrap_or_else(|| step.name.to_string())
            })
            .collect()
    }

    /// As [`Self::revision_before`], with the reason if there is none.
    pub fn revision_to_roll_back_to(&self) -> Result<u32, Refusal> {
        let StackRecord { name, revisions, .. } = &self.record;
        if revisions.values().next_back().is_some_and(|latest| latest.is_job) {
            return Err(Refusal::Invalid(format!("{name} is a job, and a job cannot be rolled back")));
        }
        if let (true, Some(live)) = (self.record.has_unfinished_rollback, self.record.good_revisions.last()) {
            let target = self.record.current;
            return Err(Refusal::NotNow(format!(
                "the rollback of {name} from revision {live} to {target} has not succeeded; \
                 repeat it with `controller rollback {name} {target}`, or give it up with `controller rollback {name} {live}`"
            )));
        }
        let none = || format!("{name} has no earlier good revision; name one of those in `controller history {name}`");
        self.revision_before().ok_or_else(|| Refusal::NotNow(none()))
    }

    /// The revision that `rollback` goes to when it is not told one: after a failure or before a promotion the last good one, and
    /// otherwise the one before that.
    pub fn revision_before(&self) -> Option<u32> {
        match self.record.good_revisions.as_slice() {
            [.., good] if !self.record.allows_automatic_runs || self.record.candidate.is_some() => Some(*good),
            [.., before, _] => Some(*before),
            _ => None,
        }
    }
}
