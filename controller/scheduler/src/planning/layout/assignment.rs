//! Makes a task's job from its rendered step, and from what the node has of that step.

use std::sync::Arc;

use foldhash::HashMap;
use stoker_model::job::{DeclaredUnit, Handover, Job, Recurrence, Work};
use stoker_model::step::{Claim, Step};
use stoker_plan::{RemovalGuard, Rendered, Traffic};
use stoker_redaction::SecretSet;

use super::{Layout, TaskId};
use crate::records::Placement;

/// A task, rendered.
pub struct Assignment {
    pub job: Job,
    /// As in [`Rendered`]. It is empty unless the job applies what was rendered.
    pub work_digest: String,
    pub retries: u32,
    pub removal_guard: RemovalGuard,
    pub traffic: Option<Traffic>,
    pub claims: Vec<Claim>,
    /// What goes to later steps, by their position.
    pub handed_over: Vec<(usize, Claim)>,
    pub secrets: Option<Arc<SecretSet>>,
    /// As in [`Rendered`].
    pub reads_secret_results: bool,
}

impl Assignment {
    /// Identifies what the job does. A node gives it back with the result, so that a result which it has kept cannot
    /// answer another job, as one of a restored controller might be. It is stored when the attempt starts.
    pub fn digest(&self) -> String {
        let Job { stack, step, work, .. } = &self.job;
        match &self.work_digest {
            digest if digest.is_empty() => stoker_model::digest::of_value(&(stack, step, work)),
            digest => stoker_model::digest::of(format!("{stack} {step} {digest}")),
        }
    }
}

impl Layout {
    /// Whether the task's own turn would take the step off the node, as its condition is false there.
    pub fn removes_in_turn(&self, id: TaskId, rendered: &Rendered) -> bool {
        let run_step = &self.steps[id.step];
        rendered.work.is_none()
            && self.target(id).recurrence != Recurrence::OneOff
            && !run_step.is_removal()
            && self.later(id).all(|later| self.steps[later.step].id != run_step.id)
    }

    /// Makes a task's job. `placement` is what the node has of the step. Gives `None` if there is nothing to do.
    pub fn assignment(
        &self,
        id: TaskId,
        rendered: &Rendered,
        placement: Option<&Placement>,
    ) -> Result<Option<Assignment>, String> {
        let run_step = &self.steps[id.step];
        if rendered.incomplete {
            return Err("the step reads a step that it did not wait for".into());
        }
        let recurrence = self.target(id).recurrence;
        // What the node has under a one-off step's name is from an earlier revision, and has a removal of its own.
        let placement = if recurrence != Recurrence::OneOff { placement } else { None };
        let job = match (rendered.work.clone(), placement) {
            (None, None) => return Ok(None),
            (None, Some(_)) if !run_step.is_removal() && !self.removes_in_turn(id, rendered) => return Ok(None),
            (None, Some(placement))
                if !run_step.is_removal() && placement.state.is_kept() && placement.state.is_stopped() =>
            {
                return Ok(None);
            }
            (None, Some(placement))
                if run_step.only_stops() || (!run_step.is_removal() && placement.state.is_kept()) =>
            {
                Job { work: Work::Retire, timeout: placement.timeout, ..Job::default() }
            }
            (None, Some(placement)) => Job {
                work: Work::Remove(placement.shell.clone()),
                timeout: placement.timeout,
                undo: placement.undo.clone(),
                drain: placement.drain.clone(),
                ..Job::default()
            },
            (Some(Work::Services(_)), None) => return Ok(None),
            (Some(work @ Work::Services(_)), Some(placement)) => {
                Job { work, timeout: placement.timeout, drain: placement.drain.clone(), ..Job::default() }
            }
            (Some(work), _) => Job {
                work,
                recurrence,
                disclosure: rendered.disclosure.clone(),
                prerequisites: rendered.prerequisites.clone(),
                timeout: rendered.timeout,
                settle: rendered.settle,
                confirm: rendered.confirm,
                reboot: rendered.reboot,
                undo: rendered.undo.clone(),
                drain: rendered.drain.clone(),
                ..Job::default()
            },
        };
        let claims = job.work.claims();
        let handed_over = match placement {
            Some(placement) if !matches!(job.work, Work::Retire | Work::Services(_)) => {
                self.handed_over(id, &placement.claims, &claims)
            }
            _ => Vec::new(),
        };
        let job = Job {
            stack: self.stack.as_ref().map(ToString::to_string).unwrap_or_default(),
            step: self.steps[id.step].id.clone(),
            incarnation: self.incarnation.clone(),
            handovers: handed_over
                .iter()
                .map(|(to, claim)| Handover { to: self.steps[*to].id.clone(), what: claim.into() })
                .collect(),
            other_units: self.other_units(id, &job, &claims),
            ..job
        };
        Ok(Some(Assignment {
            job,
            work_digest: rendered.work_digest.clone(),
            retries: rendered.retries,
            removal_guard: rendered.removal_guard,
            traffic: rendered.traffic.clone(),
            claims,
            handed_over,
            secrets: SecretSet::new(rendered.secrets.iter().cloned()),
            reads_secret_results: rendered.reads_secret_results,
        }))
    }

    /// What a node needs to keep a package from starting another step's service, and to see through an alias.
    fn other_units(&self, id: TaskId, job: &Job, claims: &[Claim]) -> Vec<DeclaredUnit> {
        let starts_others = job.work.step().is_some_and(Step::may_start_other_units);
        if !starts_others && !claims.iter().any(|claim| matches!(claim, Claim::InstalledUnit { .. })) {
            return Vec::new();
        }
        let mut units = Vec::new();
        for other in self.lanes.get(&self.target(id).node).into_iter().flatten().filter(|other| **other != id) {
            for claim in &self.target(*other).claims {
                let (unit, stopped) = match claim {
                    Claim::InstalledUnit { name, stopped } => (name.clone(), *stopped),
                    Claim::OwnUnit(name) if starts_others => (name.clone(), false),
                    _ => continue,
                };
                let step = self.steps[other.step].id.clone();
                units.push(DeclaredUnit { step, unit, stopped, is_later: other.step > id.step });
            }
        }
        units
    }

    /// The tasks that follow one on its node.
    fn later(&self, id: TaskId) -> impl Iterator<Item = TaskId> {
        self.lanes.get(&self.target(id).node).into_iter().flatten().copied().filter(move |later| later.step > id.step)
    }

    /// What a step had, no longer has, and a later step on the node will. Removing that in between would be an outage.
    fn handed_over(&self, id: TaskId, had: &[Claim], has: &[Claim]) -> Vec<(usize, Claim)> {
        let mut leaving: HashMap<_, _> = had.iter().map(|claim| (claim.place(), claim)).collect();
        for claim in has {
            leaving.remove(&claim.place());
        }
        if leaving.is_empty() {
            return Vec::new();
        }
        let claimed =
            self.later(id).flat_map(|later| self.target(later).claims.iter().map(move |claim| (later.step, claim)));
        claimed.filter_map(|(step, claim)| Some((step, leaving.remove(&claim.place())?.clone()))).collect()
    }
}
