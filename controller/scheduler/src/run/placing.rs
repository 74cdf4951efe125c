//! Keeps a stack's placements in step with a run's tasks. A placement is stored before the attempt that may
//! make it, so whatever is on a node can always be removed.

use std::collections::{BTreeMap, BTreeSet};

use stoker_model::job::Work;
use stoker_model::names::NodeName;
use stoker_model::protocol::Outputs;
use stoker_model::step::{Claim, KillMode};
use stoker_plan::{Member, RemovalGuard};
use stoker_redaction::SecretSet;

use super::Run;
use crate::World;
use crate::guard::{self, Loss};
use crate::layout::{Assignment, TaskId};
use crate::policy::Removals;
use crate::records::{Placement, Subject, TaskState};
use crate::secrets::secret_values;

impl Run {
    pub(crate) fn placement<'a>(&self, id: TaskId, world: &'a World) -> Option<&'a Placement> {
        self.stack(world)?.placement(self.node(id), &self.layout.stages[id.step].id)
    }

    /// When a task is started, and again with its `outputs` when it has succeeded.
    pub(crate) fn place(&self, id: TaskId, work: &Assignment, outputs: Option<&Outputs>, world: &mut World) {
        let succeeded = outputs.is_some();
        let Subject::Stack { name, revision, .. } = &self.record.subject else { return };
        let secrets = self.secrets_of(id, work, outputs, world);
        let Some(stack) = world.stacks.get_mut(name) else { return };
        let node = self.node(id);
        let stages = &self.layout.stages;
        let blank = |step: usize| Placement {
            name: stages[step].title.clone(),
            position: step,
            revision: *revision,
            succeeded: false,
            added_by: Some(self.record.id.clone()),
            claims: Vec::new(),
            once: false,
            undo: String::new(),
            drain: String::new(),
            env: Default::default(),
            user: String::new(),
            timeout_ms: work.job.timeout.as_millis() as u64,
            lingers: false,
            expendable: work.removal_guard == RemovalGuard::Unguarded,
            pending_removal: false,
            kept: false,
            stopped: false,
            secrets: Default::default(),
            outputs: Outputs::new(),
        };
        for (step, claim) in &work.handed_over {
            let mut taker = stack.placement(node, &stages[*step].id).cloned().unwrap_or_else(|| blank(*step));
            if let Some(giver) = stack.placement(node, &stages[id.step].id) {
                taker.secrets.inherit(&giver.secrets);
            }
            taker.claims = union(taker.claims, std::slice::from_ref(claim));
            stack.place(node, &stages[*step].id, Some(taker), &mut world.effects);
        }

        let step_id = &stages[id.step].id;
        let known = stack.placement(node, &stages[id.step].id).cloned();
        let placement = match (&work.job.work, known) {
            (Work::Apply(step), known) => {
                let shell = step.shell.clone();
                let known = known.unwrap_or_else(|| blank(id.step));
                let mut placed_secrets = known.secrets;
                if succeeded {
                    placed_secrets.succeeded(secrets, step.script.once);
                } else {
                    placed_secrets.add(secrets);
                }
                Some(Placement {
                    succeeded,
                    added_by: known.added_by.filter(|run| !(self.task(id).was_there && *run == self.record.id)),
                    // Until the task has succeeded, the node may have the old ones too.
                    claims: if succeeded { work.claims.clone() } else { union(known.claims, &work.claims) },
                    secrets: placed_secrets,
                    once: step.script.once,
                    outputs: outputs.cloned().unwrap_or_default(),
                    undo: work.job.undo.clone(),
                    drain: work.job.drain.clone(),
                    env: shell.env,
                    user: shell.user,
                    lingers: shell.kill_mode == KillMode::ScriptOnly,
                    ..blank(id.step)
                })
            }
            (Work::Retire, known) => known.map(|known| Placement { stopped: succeeded, ..known }),
            (_, known) => known.filter(|_| !succeeded).map(|known| Placement { succeeded, ..known }),
        };
        stack.place(node, step_id, placement, &mut world.effects);
        if succeeded {
            stack.set_drift(node, |drift| drift.retain(|(step, _)| step != step_id));
            // Only an attempt tries a `run` check, and only after one does the node report anew.
            let checked = self.task(id).record.state == TaskState::Running;
            stack.troubles.entry(node.clone()).or_default().retain(|(step, _)| step != step_id || !checked);
        }
    }

    /// The ids of the sets of secrets that the work, and its outputs, put on the node.
    fn secrets_of(
        &self,
        id: TaskId,
        work: &Assignment,
        outputs: Option<&Outputs>,
        world: &mut World,
    ) -> BTreeSet<String> {
        let declared = &self.layout.stages[id.step].outputs;
        let of_outputs = outputs.and_then(|outputs| SecretSet::new(secret_values(declared, outputs)));
        let mut ids: BTreeSet<_> = work.secrets.iter().chain(&of_outputs).map(|set| world.keep_secrets(set)).collect();
        if work.reads_secret_results {
            ids.extend(self.layout.secrets.as_ref().map(|set| world.keep_secrets(set)));
            ids.extend(
                self.stack(world).into_iter().flat_map(|stack| stack.record.reconcile.secret_outputs.values().cloned()),
            );
        }
        ids
    }

    /// For an attempt that has not succeeded. The node has its secret outputs all the same.
    pub(crate) fn place_secret_outputs(&self, id: TaskId, outputs: &Outputs, world: &mut World) {
        let stage = &self.layout.stages[id.step];
        if let Some(set) = SecretSet::new(secret_values(&stage.outputs, outputs))
            && let Some(mut placement) = self.placement(id, world).cloned()
        {
            placement.secrets.failed(world.keep_secrets(&set));
            self.replace_placement(self.node(id), &stage.id, placement, world);
        }
    }

    /// When a step has finished. Its secret outputs on all nodes are from then on secrets of the whole stack.
    pub(crate) fn keep_secret_outputs(&self, step: usize, world: &mut World) {
        let stage = &self.layout.stages[step];
        let values = self.steps[step].tasks.iter().flat_map(|task| secret_values(&stage.outputs, &task.record.outputs));
        let Some(set) = SecretSet::new(values) else { return };
        let id = world.keep_secrets(&set);
        if self.stack(world).is_some_and(|stack| stack.record.reconcile.secret_outputs.get(&stage.id) != Some(&id)) {
            world.update_stack(self.record.subject.stack(), |stack| {
                stack.record.reconcile.secret_outputs.insert(stage.id.clone(), id);
            });
        }
    }

    /// When the run has been rehearsed, and before its stack's record is stored.
    pub(crate) fn keep_revision_secrets(&self, world: &mut World) {
        let Subject::Stack { name, revision, .. } = &self.record.subject else { return };
        let id = self.layout.secrets.as_ref().map(|set| world.keep_secrets(set));
        if let Some(kept) = world.stacks.get_mut(name).and_then(|stack| stack.record.revisions.get_mut(revision)) {
            kept.secrets = id;
        }
    }

    /// For a step that would be removed in its own turn. Its condition may have read outputs, and so be known only now.
    /// If removing it is a loss that nobody has allowed, an operator's task fails, and any other keeps the step.
    pub(crate) fn guard_removal(&self, id: TaskId, world: &mut World) -> Result<(), String> {
        let node = self.node(id);
        let stage = &self.layout.stages[id.step];
        let (Some(stack), Some(placement)) = (self.stack(world), self.placement(id, world)) else { return Ok(()) };
        let Some(reason) = placement.loss() else { return Ok(()) };
        let is_allowed = match &self.policy.removals {
            Removals::AddedBy(run) => placement.added_by.as_ref() == Some(run),
            _ => self.record.allow_removal || guard::holds(&stack.record.reconcile.allowed_losses, node, &stage.id),
        };
        let placement = match &self.policy.removals {
            _ if is_allowed || placement.pending_removal => Placement { kept: false, ..placement.clone() },
            Removals::Guarded => {
                let loss = Loss { reason, step: stage.title.clone(), id: stage.id.clone(), node: node.clone() };
                let loss = guard::describe(&[loss]).concat();
                return Err(format!(
                    "its `when` has turned false, which would {loss}; to go ahead, pass --allow-removal"
                ));
            }
            _ => Placement { kept: true, ..placement.clone() },
        };
        self.replace_placement(node, &stage.id, placement, world);
        Ok(())
    }

    /// When the run begins, so that a later run stops their services if this one does not get that far.
    pub(crate) fn keep_forbidden_removals(&self, world: &mut World) {
        for removal in self.record.removals.iter().filter(|removal| removal.keeps) {
            for node in &removal.nodes {
                if let Some(placement) = self.stack(world).and_then(|stack| stack.placement(node, &removal.id)) {
                    self.replace_placement(node, &removal.id, Placement { kept: true, ..placement.clone() }, world);
                }
            }
        }
    }

    fn replace_placement(&self, node: &NodeName, step: &str, placement: Placement, world: &mut World) {
        if let Some(stack) = self.record.subject.stack().and_then(|name| world.stacks.get_mut(name)) {
            stack.place(node, step, Some(placement), &mut world.effects);
        }
    }

    /// Notes that a removal is due, so that a later run carries it out if this one does not.
    pub(crate) fn mark_pending_removal(&self, id: TaskId, world: &mut World) {
        let stage = &self.layout.stages[id.step];
        if stage.is_removal
            && !stage.only_stops
            && let Some(placement) = self.placement(id, world)
        {
            self.replace_placement(
                self.node(id),
                &stage.id,
                Placement { pending_removal: true, ..placement.clone() },
                world,
            );
        }
    }
}

fn union(mut claims: Vec<Claim>, more: &[Claim]) -> Vec<Claim> {
    let known: std::collections::HashSet<_> = claims.iter().cloned().collect();
    claims.extend(more.iter().filter(|claim| !known.contains(claim)).cloned());
    claims
}

impl Run {
    /// Notes, for a run that has succeeded, which scripts their conditions give to a single member, as a migration's does.
    /// Only a deploy adds one, since a class of nodes that shrinks by itself has a last member too.
    pub(crate) fn note_sole_members(&self, sole_members: &mut BTreeMap<String, Member>) {
        let Some(members) = &self.record.members else { return };
        let is_release = self.policy.is_release;
        sole_members.retain(|id, _| self.record.ids.contains(id));
        for (step, stage) in self.plan.steps.iter().zip(&self.layout.stages).filter(|(step, _)| step.picks_nodes) {
            let nodes = step.nodes(members).into_iter().zip(&stage.targets);
            match Vec::from_iter(nodes.filter(|(_, target)| !target.absent).take(2))[..] {
                [] => {}
                [(member, _)] if stage.has_script && (is_release || sole_members.contains_key(&stage.id)) => {
                    sole_members.insert(stage.id.clone(), member.clone());
                }
                _ => drop(sole_members.remove(&stage.id)),
            }
        }
    }
}
